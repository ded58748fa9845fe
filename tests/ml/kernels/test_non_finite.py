"""NaN and the infinities land where PyTorch puts them, whichever kernel runs, and their neighbours stay right."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import helpers
import pumice as pm
from pumice.engine.ir.spec import channels_last
from pumice.ml.kernels import winograd, winograd_direct


def spoil(array, random):
    """At a corner, on an edge and anywhere, each in a channel of its own where there are enough."""
    last = [n - 1 for n in array.shape]
    array[(0, 0, *last[2:])] = -np.inf
    array[(last[0], last[1], *[0] * (array.ndim - 3), last[-1] // 2)] = np.inf
    if array.size > 200:
        array[tuple(random.integers(array.shape))] = np.nan


def compare(ours, theirs, shapes, spoilt, engine=None, last=True, dtype="float32"):
    """The result and the gradients. `spoilt` numbers the operand with non-finite values; the last is the gradient."""
    random, engine = np.random.default_rng(0), engine or pm.default_engine()

    def operand(number, shape):
        array = random.uniform(-1, 1, shape).astype(dtype)
        if number == spoilt:
            spoil(array, random)
        order = channels_last(len(shape)) if last else None
        return pm.Matrix(engine.upload(array, order)), torch.tensor(array, dtype=torch.float64)

    matrices, tensors = zip(*(operand(*one) for one in enumerate(shapes)), strict=True)
    for one in (*matrices, *tensors):
        one.requires_grad = True
    with helpers.checked():
        y, want = ours(*matrices), theirs(*tensors)
        for result, grad in zip((y, want), operand(len(shapes), y.shape), strict=True):
            result.backward(grad)
    helpers.assert_close(y, want)
    for matrix, tensor in zip(matrices, tensors, strict=True):
        helpers.assert_close(matrix.grad, tensor.grad)


def with_settings(name, **settings):
    return (lambda *operands, module=module: getattr(module, name)(*operands, **settings) for module in (pm, F))


SPOILT = pytest.mark.parametrize("spoilt", [0, 1, 2], ids=["input", "weight", "gradient"])


@SPOILT
@pytest.mark.parametrize(("padding", "dilation"), [(0, 1), ((1, 2), 1), (2, 2)])
@pytest.mark.parametrize("way", ["staged", "fused"])
def test_winograd(way, padding, dilation, spoilt):
    with helpers.forced(helpers.winograd(way), "conv3x3_weights/winograd"):
        compare(*with_settings("conv2d", padding=padding, dilation=dilation), [(2, 16, 15, 21), (24, 16, 3, 3)], spoilt)


@pytest.mark.parametrize("spoilt", [0, 2], ids=["input", "gradient"])
def test_winograd_in_rounds_and_chunks(spoilt, monkeypatch):
    monkeypatch.setattr(winograd, "MAX_SCRATCH", 100_000)
    monkeypatch.setattr(winograd_direct, "CHUNK", 32)
    with helpers.forced("conv3x3/winograd/staged", "conv3x3_weights/winograd"):
        compare(*with_settings("conv2d", padding=1), [(2, 16, 15, 21), (24, 16, 3, 3)], spoilt)


@pytest.mark.parametrize("way", ["staged", "fused"])
def test_winograd_with_a_concat_before_it_and_an_epilogue_after(way, engine):
    """The ReLU turns -infinity into a zero, so the stored values do not show which tiles were spoilt."""

    def network(module, concat, a, b, w, bias):
        return module.relu(module.conv2d(joined := concat([a, b], 1), w, bias, padding=1)) + joined.shape[1]

    random = np.random.default_rng(0)
    shapes = (1, 8, 17, 18), (1, 16, 17, 18), (16, 24, 3, 3), (16,)
    arrays = [random.uniform(-1, 1, shape).astype("float32") for shape in shapes]
    spoil(arrays[1], random)
    given = [pm.Matrix(engine.upload(array, channels_last(array.ndim))) for array in arrays]
    with helpers.forced(helpers.winograd(way)), helpers.checked() as checker:
        y = pm.capture(lambda *operands: network(pm, pm.concat, *operands))(*given)
    assert checker.launches[-1].plan.label == "concat+conv2d+relu+add"
    helpers.assert_close(y, network(F, torch.cat, *(torch.tensor(array).double() for array in arrays)))


@pytest.mark.parametrize("way", ["staged", "fused"])
def test_winograd_at_its_most_channels(way):
    """lavapipe would end the direct sum early if it were any longer."""
    channels = winograd_direct.MAX_TILE_CHANNELS // (4 if way == "fused" else 1)
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, "float32") for shape in ((1, channels, 16, 16), (16, channels, 3, 3)))
    x[0, 0, 5, ::4] = np.inf
    with helpers.forced(helpers.winograd(way)):
        y = pm.conv2d(pm.matrix(x), pm.matrix(w), padding=1)
    helpers.assert_close(y, F.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), padding=1))


def test_winograd_does_not_overflow_where_a_direct_sum_does_not():
    x, w = np.full((1, 16, 16, 16), 3e38, "float32"), np.full((16, 16, 3, 3), 1e-3, "float32")
    with helpers.forced("conv3x3/winograd/staged"):
        y = pm.conv2d(pm.matrix(x), pm.matrix(w), padding=1)
    helpers.assert_close(y, F.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), padding=1))


CONVOLUTIONS = {
    "3 channels": ("conv2d", [(2, 3, 7, 9), (5, 3, 3, 3)], {"padding": 1}),
    "ragged channels": ("conv2d", [(2, 9, 7, 9), (7, 9, 3, 2)], {"padding": 1, "stride": 2}),
    "transposed": ("conv_transpose2d", [(2, 6, 5, 4), (6, 5, 3, 3)], {"padding": 1, "stride": 2}),
}


@pytest.mark.parametrize("kind", ["cpu", "discrete"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_an_implicit_gemm(name, kind):
    function, shapes, settings = CONVOLUTIONS[name]
    for spoilt in (0, 2):
        compare(*with_settings(function, **settings), shapes, spoilt, helpers.engine_like(kind))


@pytest.mark.parametrize("last", [False, True], ids=["plain", "channels-last"])
def test_a_depthwise_convolution(last, engine):
    random = np.random.default_rng(0)
    x, w = (random.uniform(-1, 1, shape).astype("float32") for shape in ((2, 8, 7, 9), (8, 1, 3, 3)))
    spoil(x, random), spoil(w, random)
    y = pm.conv2d(pm.Matrix(engine.upload(x, channels_last(4) if last else None)), pm.matrix(w), padding=1, groups=8)
    helpers.assert_close(y, F.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), padding=1, groups=8))


@pytest.mark.parametrize(
    ("core", "dtype"), [("direct", "float32"), ("shared", "float32"), ("cooperative", "float16"), ("patch", "float16")]
)
def test_channels_that_only_fill_a_tile_meet_no_infinity(core, dtype, engine):
    if dtype == "float16" and "cooperative_matrix" not in engine.device.features:
        pytest.skip("this device has no cooperative matrices")
    with helpers.forced(f"conv/{core}"):
        for spoilt in range(3):
            compare(*with_settings("conv2d"), [(2, 24, 5, 7), (13, 24, 1, 1)], spoilt, last=spoilt != 1, dtype=dtype)


@pytest.mark.parametrize(("kernel", "factor"), [("gather", 3), ("stencil", 3), ("sliding", 2), ("strips", 3)])
def test_a_resize_takes_an_infinity_to_the_outputs_that_give_it_weight(kernel, factor):
    """It keeps the sign of that weight. Each channel has one infinity, at a corner, on an edge or in the middle."""
    marks = np.zeros((1, 4, 12, 16), "float32")
    marks[0, range(4), [0, 11, 4, 7], [0, 5, 15, 7]] = 1
    rest = np.random.default_rng(0).uniform(-1, 1, marks.shape).astype("float32")
    weights, finite = (F.interpolate(torch.tensor(one).double(), None, factor, "bicubic") for one in (marks, rest))
    with helpers.forced(f"window/{kernel}", engine=helpers.engine_like("discrete")) as engine, helpers.checked():
        y = pm.interpolate(pm.matrix(np.where(marks, np.inf, rest), engine=engine), None, factor, "bicubic")
    helpers.assert_close(y, torch.where(weights.abs() > 1e-9, weights * np.inf, finite))
