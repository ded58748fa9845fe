import numpy as np
import opinfo
import pytest
from peers import noise as peer

import helpers
import pumice as pm
from pumice.ml.ops import noise


@pytest.mark.host
@pytest.mark.parametrize(
    ("word", "answer"),
    [(0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"), (0xFFFFFFFF, "408f276d 41c83b0e a20bc7c6 6d5451fd")],
)
def test_references_give_philoxs_known_answers(word, answer):
    for philox in (noise.philox, peer.philox):
        assert " ".join(f"{n:08x}" for n in philox([word] * 4, word << 32 | word)) == answer


def test_a_seed_gives_the_same_numbers_on_every_device():
    pm.manual_seed(0)
    assert (pm.rand(4).numpy() * 2**24).tolist() == [0x6627E8, 0xE169C5, 0xBC57AC, 0x9B00DB]
    with pm.Engine() as closed:
        pm.rand(1, engine=closed)
    pm.manual_seed(-5)
    engines = pm.default_engine(), helpers.engine_like(without=("storage8",))
    first, second = ([pm.dropout(pm.ones(50, engine=engine)).tolist() for _ in range(2)] for engine in engines)
    assert first == second
    assert first[0] != first[1]


@pytest.mark.host
def test_numbers_have_their_distribution():
    pm.manual_seed(1)
    uniform, normal = pm.rand(100_000).numpy(), pm.randn(100_000).numpy()
    assert 0 <= uniform.min() <= uniform.max() < 1
    assert np.histogram(uniform, 10, (0, 1))[0] == pytest.approx([10_000] * 10, abs=400)
    assert [np.mean(normal**power) for power in (1, 2, 4)] == pytest.approx([0, 1, 3], abs=0.02, rel=0.04)
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 0.02


@pytest.mark.needs
def test_float16_never_rounds_up_to_one():
    assert pm.rand(100_000, "float16").max().item() == 1 - 2**-11


def test_captured_calls_draw_what_eager_ones_do():
    def noisy(x):
        return pm.dropout(x, 0.25) + pm.rand(x.shape)

    results = []
    for function in (noisy, pm.capture(noisy)):
        pm.manual_seed(3)
        results.append([function(pm.ones(40)).tolist() for _ in range(3)])
    assert results[0] == results[1]
    assert len({tuple(one) for one in results[1]}) == 3
    pm.manual_seed(3)
    assert function(pm.ones(40)).tolist() == results[0][0]
    with pytest.raises(pm.CaptureError, match="outside"):
        pm.capture(lambda: pm.manual_seed(0))()


@pytest.mark.host
def test_dropout_drops_its_share_and_its_gradient_has_the_same_mask():
    pm.manual_seed(0)
    x, layer = pm.matrix(np.ones((200, 100), np.float32), requires_grad=True), pm.nn.Dropout(0.2)
    with helpers.checked():
        (y := layer(x.T)).sum().backward()
    assert set(y.numpy().flat) == {0, 1.25}
    assert (y.numpy() == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert np.array_equal(x.grad.T, y)
    assert layer.eval()(x) is x


@pytest.mark.host
def test_dropout_on_pytorchs_own_inputs():
    """Where the result is random, PyTorch is given the mask that was drawn."""
    for case in helpers.some(opinfo.samples("nn.functional.dropout"), 4):

        def with_our_mask(x, **settings):
            pm.manual_seed(0)
            factors = pm.dropout(pm.ones(x.shape), **settings).numpy()
            pm.manual_seed(0)
            return x * x.new_tensor(factors)

        random = case.kwargs.get("training", True) and 0 < case.kwargs.get("p", 0.5) < 1
        case.check(pm.dropout, peer=with_our_mask if random else None)
    for case in opinfo.errors("nn.functional.dropout"):
        case.check_refused(pm.dropout)
