"""Linear layers on one input become one dispatch, which reads each weight where it lies."""

import numpy as np
import pytest
from graphs import counted, launches, names, traced

import helpers
import pumice as pm
from pumice.ml.kernels import matmul_tiles
from pumice.ml.kernels.matmul_tiles import Streaming
from pumice.ml.kernels.tiles import GemmTiling, SlicedTile
from pumice.ml.ops.quantized import quantized_linear
from pumice.ml.transforms.siblings import merge_gates, merge_siblings

SHARED, COOPERATIVE = (
    SlicedTile("shared", 16, 24, 16, 4, 4, slices=2),
    SlicedTile("cooperative", 16, 16, 32, 16, 16, slices=2),
)


def run_merged(fn, x, way, monkeypatch, label="sibling_linears"):
    """The kernels of the one launch, which has been checked."""
    want = [y.numpy() for y in fn(x)]
    monkeypatch.setattr(matmul_tiles, "every", lambda product, device: [way])
    with helpers.forced("matmul"), helpers.checked():
        for got, one in zip((fast := pm.capture(fn))(x), want, strict=True):
            helpers.assert_close(got, one)
    (launch,) = launches(fast)
    assert launch.plan.label == label
    return helpers.kernels_of(launch.plan)


@pytest.mark.needs
@pytest.mark.parametrize(
    ("way", "dtype", "is_transposed"),
    [
        (GemmTiling(SHARED, 0), "float32", False),
        (GemmTiling(SHARED, 4096), "float32", True),
        (GemmTiling(COOPERATIVE, 0), "float16", False),
        (Streaming(4, 4, 4, 4, 8), "float32", True),
    ],
    ids=str,
)
def test_layers_of_different_widths_with_and_without_a_bias(way, dtype, is_transposed, monkeypatch, engine):
    if dtype == "float16" and "cooperative_matrix" not in engine.device.features:
        pytest.skip("the device has no cooperative matrices")
    monkeypatch.setattr("pumice.ml.kernels.matmul._LEAST_WARMED", 0)
    weights = [pm.randn((n, 40), dtype).T if is_transposed else pm.randn((40, n), dtype) for n in (56, 8, 32)]
    first, last = pm.randn(56, dtype), pm.randn((1, 32), dtype)

    def fn(x):
        return pm.linear(x, weights[0].T, first), x @ weights[1], last + x @ weights[2]

    kernels = run_merged(fn, pm.randn((3, 7, 40), dtype), way, monkeypatch)
    assert len(kernels) == 1 + bool(getattr(way, "fill", 0))


@pytest.mark.needs
@pytest.mark.parametrize(("way", "count"), [(GemmTiling(SHARED, 0), 3), (Streaming(4, 4, 8, 4, 8), 2)], ids=str)
def test_quantized_layers(way, count, monkeypatch):
    random = np.random.default_rng(0)

    def codes(*shape):
        return pm.matrix(random.integers(0, 256, shape, np.uint8))

    layers = [
        (codes(n, 2, 16), pm.randn((n, 2)), codes(n, 1), pm.randn(n))[: 2 * count - 2] for n in (32, 8, 8)[:count]
    ]
    kernels = run_merged(lambda x: [quantized_linear(x, *one) for one in layers], pm.randn((5, 64)), way, monkeypatch)
    assert len(kernels) == 1


@pytest.mark.needs
@pytest.mark.parametrize(
    ("way", "dtype", "is_transposed", "dispatches"),
    [
        (GemmTiling(SHARED, 0), "float32", False, 1),
        (GemmTiling(SHARED, 0), "float32", True, 1),
        (GemmTiling(COOPERATIVE, 0), "float16", False, 1),
        (Streaming(4, 4, 4, 4, 8), "float32", True, 2),
    ],
    ids=str,
)
def test_a_gate_and_its_value(way, dtype, is_transposed, dispatches, monkeypatch, engine):
    if dtype == "float16" and "cooperative_matrix" not in engine.device.features:
        pytest.skip("the device has no cooperative matrices")
    monkeypatch.setattr("pumice.ml.kernels.matmul._LEAST_WARMED", 0)
    gate, up = (pm.randn((56, 40), dtype).T if is_transposed else pm.randn((40, 56), dtype) for _ in range(2))
    bias, x = pm.randn(56, dtype), pm.randn((3, 7, 40), dtype) / 4
    kernels = run_merged(lambda x: [pm.silu(x @ gate + bias) * (x @ up)], x, way, monkeypatch, "gated_linear")
    assert len(kernels) == dispatches


@pytest.mark.needs
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_gate_that_is_half_of_one_layer(is_quantized, monkeypatch):
    codes = pm.matrix(np.random.default_rng(0).integers(0, 256, (80, 2, 16), np.uint8))
    scales, weight, bias = pm.randn((80, 2)) / 16, pm.randn((64, 80)), pm.randn(80)

    def fn(x):
        both = quantized_linear(x, codes, scales) if is_quantized else x @ weight + bias
        return [both[:, :40] * pm.gelu(both[:, 40:])]

    assert len(run_merged(fn, pm.randn((9, 64)), GemmTiling(SHARED, 0), monkeypatch, "gated_linear")) == 1


@pytest.mark.host
@pytest.mark.parametrize(
    ("fn", "merged"),
    [
        (lambda x, w: pm.silu(x @ w[:8]) * (x @ w[8:].clone()), True),
        (lambda x, w: pm.relu((x @ w[:8]).reshape(2, 4, 8)) * (x @ w[8:]).reshape(2, 4, 8), True),
        (lambda x, w: pm.silu(x @ w[:8]) * (x @ w[8:]).T, False),
        (lambda x, w: pm.silu(x @ w[:8]) * (x @ w[8:])[:, :1], False),
        (lambda x, w: pm.silu(x @ w[:8]) * (-x @ w[8:]), False),
        (lambda x, w: (pm.silu(y := x @ w[:8]) * (x @ w[8:]), y), False),
        (lambda x, w: (pm.silu(y := x @ w[:8]) * (x @ w[8:]), -y), False),
        (lambda x, w: ((y := pm.silu(x @ w[:8])) * (x @ w[8:]), -y), False),
        (lambda x, w: pm.silu(x @ w[:8]) * (x.copy_(-x) @ w[8:]), False),
    ],
)
def test_which_gates_are_merged(fn, merged):
    assert ("gated_linear" in names(merge_gates(traced(fn, (8, 8), (16, 8))))) == merged


@pytest.mark.host
def test_rows_may_vary_and_a_write_to_a_weight_is_seen(use):
    use(helpers.engine_like("discrete"))
    first, second = pm.randn((8, 16)), pm.randn((8, 16))
    fast, recordings = counted(lambda x: (x @ first, x @ second))
    for rows in 20, 21, 30, 25:
        second *= -1
        for y, weight in zip(fast(x := pm.randn((rows, 8))), (first, second), strict=True):
            helpers.assert_close(y, x.numpy() @ weight.numpy())
    assert len(recordings) == 2 and len(launches(fast)) == 1


@pytest.mark.host
@pytest.mark.parametrize(
    ("fn", "rows", "merged"),
    [
        (lambda x, w: pm.silu(x @ w[:8]) * (x @ w[8:].clone()), 4, 0),  # the second weight is not there yet
        (lambda x, w: pm.silu(x @ w[:8]) * (x @ w[8:]), 4, 1),
        (lambda x, w: pm.silu(x @ w[:8]) * (x @ w[8:]), 1 << 17, 0),  # an epilogue saves more
        (lambda x, w: (pm.relu(x @ w[:8]), pm.tanh(x @ w[8:])), 4, 0),
        (lambda x, w: (x @ w[:8], x @ w[8:]), 1, 0),
        (lambda x, w: tuple(x @ w[i : i + 8] for i in range(5)), 4, 2),
        (lambda x, w: (x @ w[:8], x.copy_(-x) @ w[8:]), 4, 0),
        (lambda x, w: (x @ w[:8], x @ w.copy_(-w)[8:]), 4, 0),
    ],
)
def test_what_is_merged(fn, rows, merged):
    graph = merge_siblings(traced(fn, (rows, 8), (16, 8)))
    assert names(graph).count("sibling_linears") == merged
