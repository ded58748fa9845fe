"""Matrix products, on every kernel that can run them and with operands in every layout."""

import random

import numpy as np
import pytest
import torch
from graphs import large_gpu

import helpers
import pumice as pm
from pumice.engine.ir.formulas import compile_formulas
from pumice.engine.ir.sizes import Symbols
from pumice.engine.ir.spec import FLOAT16, FLOAT32, Spec
from pumice.engine.lowering.plan import make_plan
from pumice.ml.kernels import matmul, matmul_tiles, tiles
from pumice.ml.kernels.matmul_tiles import Streaming
from pumice.ml.ops.products import Linear, Matmul
from pumice.ml.samples import Sample, draw

KERNELS = {
    "streaming": "matmul_streaming",
    "shared": "matmul_tiled",
    "cooperative": "matmul_tiled",
    "workgroup": "matmul_workgroup",
}
FEATURES = {"cooperative": "cooperative_matrix", "workgroup": matmul_tiles.WORKGROUP_FEATURE}


def cores(*pairs):
    """Those that the default device has."""
    features = pm.default_engine().device.features
    return [pair for pair in pairs if pair[0] not in FEATURES or FEATURES[pair[0]] in features]


def kernels_of(checker):
    return {name for launch in checker.launches for name in helpers.kernels_of(launch.plan)}


def noise(*shape, dtype="float32"):
    return pm.matrix(np.random.default_rng(shape).uniform(-1, 1, shape), dtype)


@pytest.mark.parametrize(
    ("core", "dtype", "sizes"),
    cores(
        ("streaming", "float32", (37, 45, 19)),
        ("shared", "float32", (37, 45, 19)),
        ("cooperative", "float16", (40, 72, 24)),
        ("workgroup", "float16", (136, 200, 144)),  # It takes no result that is smaller than its tile.
    ),
    ids=str,
)
def test_every_kernel_reads_both_orientations(core, dtype, sizes):
    """The forward reads b across its depth, a's gradient reads it along, and b's gradient reads a transposed."""
    rows, depth, columns = sizes
    with helpers.forced(f"matmul/{core}"):
        checker = helpers.check(Sample(pm.matmul, draw(3, rows, depth), draw(3, depth, columns)), dtype).checker
    assert kernels_of(checker) - {"gemm_finish", "map"} == {KERNELS[core]}
    assert not any(launch.plan.prepacks for launch in checker.launches)


def usable_tiles():
    device = pm.default_engine().device
    problem, is_aligned = tiles.GemmProblem(304, 280, 1176, 1, 4, True), FEATURES["workgroup"] in device.features
    product = matmul_tiles.Product(problem, 16, True, is_aligned)
    found = list({way.tile: None for way in matmul_tiles.tilings(product, device, matmul_tiles.TILES)})
    for tile in helpers.some(found, 2 if device.kind == "cpu" else len(found)):
        yield pytest.param(tile, "float16" if tile.is_cooperative else "float32", id=str(tile))


@pytest.mark.parametrize(("tile", "dtype"), list(usable_tiles()))
def test_every_tile(tile, dtype, monkeypatch, engine):
    """On an output that no tile divides. A GPU also runs the gradients, and a depth that is not split."""
    is_quick = engine.device.kind != "cpu"
    rows, depth, columns = (304, 1176, 280) if is_quick else (70, 264, 40)
    has_gradients = is_quick and (tile.is_cooperative or tile.takes_transposed(4, engine.device))
    x, w, bias = (draw(*shape, grad=has_gradients) for shape in ((rows, depth), (columns, depth), (columns,)))
    for fill in (4096, 0)[: 1 + is_quick]:
        monkeypatch.setattr(matmul_tiles, "every", lambda product, device, fill=fill: [tiles.GemmTiling(tile, fill)])
        with helpers.forced("matmul"):
            kernels = kernels_of(helpers.check(Sample(pm.linear, x, w, bias), dtype).checker)
        assert KERNELS[tile.core] in kernels and ("gemm_finish" in kernels) == bool(fill)


@pytest.mark.parametrize(
    ("way", "along_depth", "dtype"),
    [
        (Streaming(1, 4, 8, 1, 128), True, "float16"),
        (Streaming(8, 4, 4, 4, 32, 3), True, "float32"),
        (Streaming(2, 8, 8, 16, 8, 2), False, "float16"),
        (Streaming(4, 4, 4, 2, 64), False, "float64"),
    ],
    ids=str,
)
def test_invocations_and_workgroups_share_the_depth(way, along_depth, dtype, monkeypatch):
    monkeypatch.setattr(matmul_tiles, "every", lambda product, device: [way])
    a, b = noise(2, 7, 1048, dtype=dtype), noise(2, *(24, 1048)[:: 1 if along_depth else -1], dtype=dtype)
    b = b.transpose(1, 2) if along_depth else b
    with helpers.forced("matmul"), helpers.checked() as checker:
        first, second = (a[..., :1043] @ b[:, :1043, :21] for _ in range(2))
    assert ("gemm_finish" in kernels_of(checker)) == (way.dispatch_splits > 1)
    assert first.numpy().tobytes() == second.numpy().tobytes()


@pytest.mark.parametrize(("batch", "order"), [((), (0, 1)), ((2,), (0, 2, 1))])
def test_operands_that_cannot_be_read_in_vectors_are_padded(batch, order, monkeypatch, use):
    """A copy of what looks like a weight is kept, until that is written."""
    monkeypatch.setattr(matmul, "_LEAST_PADDED_WORK", 0)
    monkeypatch.setattr(matmul, "_LEAST_PADDED_USES", 0)
    engine = use(helpers.engine_like("integrated"))
    core, dtype = cores(*[("workgroup", "float16")] * len(batch), ("shared", "float32"))[0]
    a, b = (
        pm.Matrix(engine.upload(noise(*shape, dtype=dtype).numpy(), order))
        for shape in ((*[1] * len(batch), 139, 203), (*batch, 203, 144 if batch else 141))
    )
    with helpers.forced(f"matmul/{core}"), helpers.checked() as checker:
        first = a @ b
        b *= -1
        helpers.assert_close(a @ b, -first.numpy())
    plan = checker.launches[-1].plan
    assert (helpers.kernels_of(plan).count("map"), len(plan.prepacks)) == ((2, 0) if batch else (1, 1))


def test_the_last_columns_of_a_padded_operand_count_when_the_steps_are_whole(monkeypatch, use):
    monkeypatch.setattr(matmul, "_LEAST_PADDED_WORK", 0)
    use(helpers.engine_like("integrated"))
    a, b = noise(20, 128), noise(128, 41)
    with helpers.forced("matmul/shared"):
        helpers.assert_close(a @ b, a.numpy() @ b.numpy())


def drawn_view(pick, shape, dtype):
    """Of a larger Matrix that is NaN elsewhere, with its axes in any order, and perhaps stepped or reversed."""
    order = pick.sample(range(len(shape)), len(shape))
    steps = [pick.choice((1, 1, 1, 1, 2, -1)) for _ in shape]
    starts = [pick.choice((0, 0, 0, 1, 8)) for _ in shape]
    whole = np.full(
        [-(-(at + n * abs(step)) // 8) * 8 for at, n, step in zip(starts, shape, steps, strict=True)], np.nan
    )
    cut = tuple(slice(at, at + n * abs(step), abs(step)) for at, n, step in zip(starts, shape, steps, strict=True))
    whole[cut] = np.random.default_rng(pick.randrange(99)).uniform(-1, 1, shape)
    view = pm.Matrix(pm.default_engine().upload(whole.astype(dtype), order))[cut]
    return view.flip([axis for axis, step in enumerate(steps) if step < 0])


@pytest.mark.parametrize(
    ("seed", "dtype"), [(seed, helpers.FLOATS[seed % 3]) for seed in range(300 if helpers.FULL else 12)]
)
def test_drawn_views(seed, dtype, use):
    pick = random.Random(seed)
    if seed % 2:
        use(helpers.engine_like("discrete"))
    rows, depth, columns = pick.choice((1, 1, 2, 5, 8, 24)), pick.choice((1, 16, 43, 200)), pick.choice((1, 8, 21, 64))
    batch = [pick.choice((2, 3)) for _ in range(pick.choice((0, 1, 2)))]
    a = drawn_view(pick, (*(pick.choice((n, n, 1)) for n in batch), rows, depth), dtype)
    b = drawn_view(pick, (*(pick.choice((n, n, 1)) for n in batch), depth, columns), dtype)
    with helpers.checked():
        y = a @ b
    helpers.assert_close(y, a.numpy().astype("float64") @ b.numpy().astype("float64"))


@pytest.mark.parametrize("axes", [3, 4])
def test_batch_axes_that_do_not_merge(axes):
    a, b = noise(*[3] * axes, 2, 8)[(slice(2),) * axes], noise(*[2] * axes, 8, 4)
    helpers.assert_close(a @ b, a.numpy() @ b.numpy())


@pytest.mark.parametrize(
    ("core", "dtype"),
    cores(("streaming", "float32"), ("shared", "float32"), ("cooperative", "float16"), ("workgroup", "float16")),
)
def test_every_kernel_applies_an_epilogue(core, dtype):
    x, w, bias, residual = (noise(*shape, dtype=dtype) for shape in ((2, 75, 48), (136, 48), (136,), (2, 75, 136)))
    with helpers.forced(f"matmul/{core}"), helpers.checked() as checker:
        y = pm.capture(lambda: (pm.relu(pm.linear(x, w, bias)) + residual).astype("float32"))()
    assert [KERNELS[core] in helpers.kernels_of(launch.plan) for launch in checker.launches].count(True) == 1
    assert any(launch.plan.label.startswith("linear+relu+add") for launch in checker.launches)
    x, w, bias, residual = (torch.tensor(one.numpy()).double() for one in (x, w, bias, residual))
    helpers.assert_close(y, torch.relu(x @ w.T + bias) + residual, helpers.TOLERANCE[dtype])


@pytest.mark.needs
@pytest.mark.parametrize("core", [core for core, _ in cores(*((core, None) for core in KERNELS))])
def test_float16_sums_in_float32(core):
    """In float16, a running sum of ones stops at 2,048."""
    side = 128 if core == "workgroup" else 64
    with helpers.forced(f"matmul/{core}"), helpers.checked() as checker:
        y = pm.ones((side, 2304), "float16") @ pm.ones((2304, side), "float16")
    assert KERNELS[core] in kernels_of(checker) and y.numpy().ravel().tolist() == [2304] * side**2


@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_a_cache_is_read_where_it_lies(kind, use):
    """With three queries to each head of keys, and NaN in the rows that have not been written."""
    use(helpers.engine_like(kind))
    rows = np.random.default_rng(0).uniform(-1, 1, (2, 1, 13, 16)).astype("float32")
    cache, q = pm.full((2, 1, 32, 16), np.nan), noise(2, 3, 1, 16)
    cache[:, :, :13] = rows
    with helpers.checked() as checker:
        y = q @ cache[:, :, :13].transpose(2, 3) @ cache[:, :, :13]
    assert [(helpers.kernels_of(one.plan), one.plan.extras) for one in checker.launches] == [
        (["matmul_streaming"], ())
    ] * 2
    helpers.assert_close(y, q.numpy() @ rows.swapaxes(2, 3) @ rows)


def test_a_captured_step_splits_a_cache_that_has_grown_long(use):
    use(helpers.engine_like("discrete"))
    q, cache, recordings = noise(2, 1, 16), noise(2, 4096, 16), []

    @pm.capture
    def step(n):
        recordings.append(None)
        return q @ cache[:, :n].transpose(1, 2) @ cache[:, :n]

    lengths = 3, 4, 5, 6, 8, 17, 500, 1024, 1025, 1500, 2049, 3000, 4001
    for n in lengths:
        rows = cache.numpy()[:, :n].astype("float64")
        helpers.assert_close(step(n), q.numpy() @ rows.swapaxes(1, 2) @ rows)
    assert len(recordings) <= 5


@pytest.mark.host
@pytest.mark.parametrize("product", ["keys", "values"])
@pytest.mark.parametrize(("recorded", "lengths"), [(3, (2, 8, 17, 1000)), (2000, (1025, 4095))])
def test_one_plan_serves_a_growing_cache(product, recorded, lengths):
    symbols = Symbols()
    n = symbols.unknown(recorded)
    a = Spec.dense((9, 1, 64 if product == "keys" else n), FLOAT32)
    shape, strides = ((64, n), (1, 64)) if product == "keys" else ((n, 64), (64, 1))
    plan = make_plan(large_gpu(), Matmul(), [a, Spec((9, *shape), (64 * 4096, *strides), FLOAT32)])
    assert not plan.prepacks and "map" not in helpers.kernels_of(plan)
    holds = compile_formulas(symbols, [n])
    assert [holds([length]) for length in lengths] == [(length,) for length in lengths]


@pytest.mark.host
def test_a_long_sum_is_split_even_when_memory_is_short():
    specs = [Spec.dense(shape, FLOAT32) for shape in ((128, 3072), (768, 3072))]
    plan = make_plan(gpu := large_gpu(), Linear(), specs, workspace_limit=1 << 16)
    assert plan.dispatches[0].push_constants["groups"] >= 0.9 * gpu.device.units and not plan.prepacks


@pytest.mark.host
@pytest.mark.parametrize("transposed", [False, True])
def test_the_workgroup_kernel_compiles(transposed):
    """No CPU driver can run it."""
    order = (1, 0) if transposed else (0, 1)
    specs = [Spec.dense(shape, FLOAT16, order) for shape in ((4096, 768), (3072, 768))]
    with helpers.forced("matmul/workgroup", engine=large_gpu()) as gpu:
        (dispatch,) = make_plan(gpu, Linear(), [*specs, Spec.dense((3072,), FLOAT16)]).dispatches
    assert dispatch.kernel.name == "matmul_workgroup" and dispatch.kernel.spirv()


@pytest.mark.parametrize(("dtype", "run"), [("float32", 4), *[("float16", 8)] * len(helpers.present("float16"))])
def test_one_row_reads_an_odd_number_of_columns_in_aligned_runs(dtype, run, monkeypatch):
    monkeypatch.setattr(matmul_tiles, "every", lambda product, device: [Streaming(1, run, run, 4, 2)])
    with helpers.forced("matmul/streaming"):
        checker = helpers.check(Sample(pm.matmul, draw(1, 40, grad=False), draw(40, 43, grad=False)), dtype).checker
    assert dict(checker.launches[0].plan.dispatches[0].kernel.defines)["SKEW"] == "3"


@pytest.mark.host
@pytest.mark.parametrize(("rows", "depth", "columns", "is_large"), [(512, 256, 256, False), (768, 6304, 768, True)])
def test_only_a_large_transposed_product_takes_the_workgroup_tile(rows, depth, columns, is_large):
    specs = Spec.dense((rows, depth), FLOAT16, (1, 0)), Spec.dense((depth, columns), FLOAT16)
    assert make_plan(large_gpu(), Matmul(), specs).choices[0].chosen.startswith("workgroup") == is_large
