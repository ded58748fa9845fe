"""Attention in each of its kernels, forward and backward, against its references and PyTorch."""

import random

import numpy as np
import opinfo
import pytest
from graphs import large_gpu

import helpers
import pumice as pm
from pumice.engine.ir import sizes
from pumice.engine.ir.formulas import compile_formulas
from pumice.engine.ir.spec import FLOAT32, Spec
from pumice.engine.lowering.plan import make_plan
from pumice.ml.kernels.attention_tiles import Pass, Work, tilings
from pumice.ml.ops.attention import Attention, attend_with_seed
from pumice.ml.samples import Draw, Sample, draw

attend = pm.scaled_dot_product_attention
SEED = draw(2, dtype="float32", low=0, high=1, grad=False)
CALLS = {
    "plain": Sample(attend, draw(2, 9, 16, low=-6, high=6), draw(2, 150, 16), draw(2, 150, 16)),
    "ragged": Sample(attend, draw(11, 5), draw(70, 5, order=(1, 0)), draw(70, 7), draw(11, 70), is_causal=True),
    "dropout": Sample(attend_with_seed, draw(2, 3, 8), *[draw(2, 36, 8)] * 2, draw(2, 1, 36, grad=False), SEED, 0.3),
}
# lavapipe takes seconds to compile a tiled kernel, so there the quick suite runs some of them only forward.
ON_GPU = "llvmpipe" not in pm.default_engine().device.name and pm.default_engine().device.kind != "cpu"
THOROUGH = helpers.FULL or ON_GPU


def without_gradients(sample):
    args, kwargs = sample.arguments(lambda one: Draw(**{**vars(one), "grad": False}))
    return Sample(sample.function, *args, **kwargs)


def check_with(kernel, sample, dtype):
    with helpers.forced(f"attention/{kernel}"):
        outcome = helpers.check(sample, dtype)
    assert outcome.checker.launches[0].plan.choices[0].chosen.startswith(kernel)


@pytest.mark.parametrize("kernel", ["direct", "few", "shared/16x32-t64-across8-bk16"])
@pytest.mark.parametrize("call", CALLS)
def test_portable_kernel_matches_pytorch(call, kernel):
    is_slow = call == "plain" and kernel.startswith("shared") and not THOROUGH
    check_with(kernel, without_gradients(CALLS[call]) if is_slow else CALLS[call], "float32")


@pytest.mark.needs
@pytest.mark.parametrize(
    ("call", "which"), [("plain", 0), ("dropout", 1), ("ragged", 2), ("plain", -1), ("ragged", -1)]
)
def test_cooperative_kernel_matches_pytorch(call, which):
    sample = CALLS[call] if THOROUGH or call == "dropout" else without_gradients(CALLS[call])
    names = cooperative_variants(*(one.shape for one in sample.draws()[:3]))
    check_with(names[which], sample, "float16")


def cooperative_variants(*shapes):
    specs = [Spec.dense(shape, np.dtype("float16")) for shape in shapes]
    variants = make_plan(pm.default_engine(), Attention(1.0), specs).choices[0].variants
    names = list(dict.fromkeys(one.rpartition("/")[0] for one in variants if one.startswith("cooperative")))
    if not names:
        pytest.skip("the device has no cooperative matrices")
    return names


@pytest.mark.needs
def test_quick_steps_give_way_to_scores_that_outgrow_float16():
    """The first head's scores keep rising, the second's jump once, and the third's are huge and all equal."""
    q, k, v = (np.random.default_rng(0).uniform(-1, 1, (3, n, 16)).astype("float16") for n in (40, 400, 400))
    k[0] *= np.linspace(1, 60, 400, dtype="float16")[:, None]
    k[1, 250], q[2], k[2] = 20 * q[1, 3], 3001, 2999
    ways = tilings(pm.default_engine().device, Work(Pass.FORWARD, 3, 40, 400, 16, 16, q.dtype))
    if not (quick := [way for way in ways if way.parts == 1 and ("QUICK", 1) in way.details]):
        pytest.skip("the device has no cooperative matrices, or too few registers")
    for way in quick[: None if ON_GPU else 1]:
        with helpers.forced(f"attention/{way}"):
            got = attend(*map(pm.matrix, (q, k, v)))
        helpers.assert_close(got, Attention(0.25).expected([], (q, k, v))[0], 2e-3)


@pytest.mark.needs
def test_subgroups_share_out_a_wide_head():
    sample = Sample(attend, draw(11, 140), draw(50, 140), draw(50, 132))
    names = cooperative_variants(*(one.shape for one in sample.draws()))
    check_with(names[-1], sample if THOROUGH else without_gradients(sample), "float16")


@pytest.mark.parametrize("kernel", ["direct", "few"])
def test_a_part_with_no_keys_counts_for_nothing(kernel):
    sample = Sample(attend, draw(2, 1, 8, grad=False), *[draw(2, 1, 8, grad=False)] * 2)
    variants = make_plan(pm.default_engine(), Attention(1.0), [Spec.dense((2, 1, 8), FLOAT32)] * 3).choices[0].variants
    check_with(next(one for one in variants if one.startswith(kernel) and one.endswith("/2")), sample, "float32")


def drawn_call(seed, lengths, widths):
    pick = random.Random(seed)
    queries, keys, width = pick.choice(lengths), pick.choice(lengths), pick.choice(widths)
    batch, shared, group = pick.choice((1, 2)), pick.choice((1, 2)), pick.choice((1, 1, 3))

    def rows(heads, length, columns, batch=batch):
        return Draw(
            (batch, heads, length, columns), order=pick.choice((None, (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)))
        )

    spread = [pick.choice((1, n)) for n in (batch, shared * group, queries, keys)][pick.choice((0, 2)) :]
    mask = pick.choice((None, None, draw(*spread, dtype="bool"), draw(*spread, grad=spread[-1] > 1)))
    q, k = rows(shared * group, queries, width), rows(shared, keys, width, pick.choice((1, batch)))
    v = rows(shared, keys, pick.choice((width, pick.choice(widths))))
    causal = pick.random() < 0.3 and queries > 1
    return Sample(attend, q, k, v, mask, is_causal=causal, enable_gqa=True)


@pytest.mark.parametrize("seed", range(24 if THOROUGH else 4))
@pytest.mark.parametrize("dtype", ["float32", "float16"][: 1 + THOROUGH])
def test_drawn_call_matches_pytorch(seed, dtype):
    lengths, widths = ((3, 70, 197, 300), (3, 24, 64, 80, 128, 200)) if ON_GPU else ((2, 9, 40), (3, 8))
    helpers.check(drawn_call(seed, lengths, widths), dtype)


@pytest.mark.needs
def test_pytorchs_own_inputs():
    """In float64, since their scores saturate the softmax, and its small gradients are then mostly rounding."""
    cases = opinfo.samples("nn.functional.scaled_dot_product_attention")
    for case in helpers.some([case for case in cases if not case.kwargs.get("dropout_p")], 3):
        case.check(attend, "float64", tolerance=1e-9)


@pytest.mark.parametrize("kernel", ["direct", "few", "shared/16x32-t64-across8-bk16"])
def test_a_query_that_sees_no_key_gives_zeros_and_the_lowest_float_hides_none(kernel):
    mask = np.repeat(np.array([[-np.inf], [np.finfo(np.float32).min]], np.float32), 200, 1)
    q, v = (
        pm.matrix(np.ones((2, 4), np.float32), requires_grad=True),
        pm.matrix(np.arange(200, dtype=np.float32)[:, None]),
    )
    with helpers.forced(f"attention/{kernel}"), helpers.checked():
        y = attend(q, pm.ones((200, 4)), v, pm.matrix(mask))
    y.sum().backward()
    helpers.assert_close(y, [[0], [99.5]])
    assert q.grad.tolist()[0] == [0] * 4


def test_grouped_heads_with_one_query_read_their_keys_once():
    sample = Sample(
        attend, draw(2, 6, 1, 8), *[draw(2, 2, 50, 8)] * 2, draw(2, 6, 1, 50, dtype="bool"), enable_gqa=True
    )
    plan = helpers.check(sample).checker.launches[0].plan
    assert next(one for one in plan.dispatches if one.kernel.name != "bundle").push_constants["n_own_"] == 3


@pytest.mark.host
def test_views_are_read_where_they_lie_and_merging_the_heads_is_a_view():
    def of_packed(attend):
        def call(packed):
            q, k, v = (packed[:, 1:, i].transpose(1, 2) for i in range(3))
            return attend(q, k.flip((2,)), v).transpose(1, 2).reshape(2, 6, 12)

        return call

    sample = without_gradients(Sample(of_packed(attend), draw(2, 7, 3, 3, 4)))
    (launch,) = helpers.check(sample, peer=of_packed(helpers.peer_of(attend))).checker.launches
    assert len(helpers.kernels_of(launch.plan)) == 1


@pytest.mark.host
@pytest.mark.parametrize(("queries", "keys"), [(2, 70_000), (70_000, 2)])
def test_a_walk_of_more_than_65535_rows(queries, keys):
    helpers.check(Sample(attend, draw(queries, 4), draw(keys, 4), draw(keys, 4)))


@pytest.mark.host
def test_more_causal_heads_than_a_band_in_operands_beyond_one_binding():
    sample = Sample(attend, draw(19, 40, 8), *[draw(19, 40, 8)] * 2, is_causal=True)
    helpers.check(sample, engine=helpers.engine_like(binding_range=1 << 14))


@pytest.mark.parametrize("kernel", ["direct", "shared/16x32-t64-across8-bk16"])
def test_heads_wider_than_a_slice(kernel):
    sample = Sample(attend, draw(3, 140), draw(5, 140), draw(5, 132))
    check_with(kernel, sample if THOROUGH or kernel == "direct" else without_gradients(sample), "float32")


@pytest.mark.host
def test_dropout_keeps_its_share_and_draws_anew():
    def kept():
        return attend(pm.zeros((8, 500, 4)), pm.zeros((8, 16, 4)), pm.matrix(np.eye(16, dtype=np.float32)), None, 0.25)

    pm.manual_seed(0)
    first, second = kept().numpy(), kept().numpy()
    pm.manual_seed(0)
    assert np.array_equal(first, kept().numpy())
    np.testing.assert_allclose(first[first != 0], 1 / 16 / 0.75, rtol=1e-6)
    assert abs((first != 0).mean() - 0.75) < 0.01
    pairs = (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]), (first[..., 1:], first[..., :-1])
    assert all(abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02 for a, b in pairs)


@pytest.mark.host
@pytest.mark.parametrize("kind", ["cpu", "discrete"])
@pytest.mark.parametrize("one_query", [True, False])
def test_one_plan_serves_every_length(kind, one_query):
    symbols = sizes.Symbols()
    keys, queries = symbols.unknown(400 if one_query else 40), 1 if one_query else symbols.unknown(30)
    q, k = Spec.dense((2, 8, queries, 64), FLOAT32, (0, 2, 1, 3)), Spec.dense((2, 2, keys, 64), FLOAT32)
    mask = Spec.dense((2, 1, queries, keys), FLOAT32)
    plan = make_plan(helpers.engine_like(kind), Attention(0.125, masked=True), [q, k, k, mask])
    formulas = compile_formulas(symbols, [plan.dispatches[0].push_constants["groups"]])
    assert all(formulas([n, m][: 2 - one_query]) for n, m in ((2, 3), (41, 64), (64, 64), (3001, 200)))


@pytest.mark.host
def test_a_short_cache_takes_one_dispatch_until_it_has_grown():
    symbols = sizes.Symbols()
    q, k = Spec.dense((1, 3, 1, 64), FLOAT32), Spec.dense((1, 1, symbols.unknown(40), 64), FLOAT32)
    plan = make_plan(large_gpu(), Attention(0.125), [q, k, k])
    holds = compile_formulas(symbols, [1])
    assert helpers.kernels_of(plan) == ["attention_few"] and holds([2]) and holds([600]) and not holds([5000])


@pytest.mark.host
def test_a_growing_cache_compiles_nothing_new_and_memory_is_linear():
    engine = helpers.engine_like("discrete")

    def plan(queries, keys):
        q, k = Spec.dense((1, 8, queries, 64), FLOAT32), Spec.dense((1, 8, keys, 64), FLOAT32)
        return make_plan(engine, Attention(0.125), [q, k, k])

    assert len({tuple(one.kernel for one in plan(1, keys).dispatches) for keys in range(600, 5000, 37)}) == 1
    assert plan(50_000, 50_000).scratch[0] == 0


def test_many_equal_keys_add_no_more_than_the_allowed_error():
    """As in the silence that pads Whisper's input. Equal terms round the same way each time that they are added."""
    noise = np.random.default_rng(0)
    q, k, v = (noise.standard_normal((64, n, 16), np.float32) for n in (32, 2, 2))
    with helpers.checked():
        pm.scaled_dot_product_attention(pm.matrix(q), *(pm.matrix(x.repeat([1, 2999], 1)) for x in (k, v)))
