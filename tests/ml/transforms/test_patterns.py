"""Operators that are spelled out become one node, in Python as in a file, and only where that means the same."""

import math

import numpy as np
import pytest
from graphs import N, assert_text, launches, names, traced
from onnx_graphs import load

import helpers
import pumice as pm
from pumice.engine.passes.simplify import simplify
from pumice.ml.transforms.patterns import match_patterns

pytestmark = pytest.mark.host
GAIN, SHIFT = np.linspace(0.5, 2, 8, dtype="float32"), np.linspace(-1, 1, 8, dtype="float32")


def matched(fn, *shapes):
    return match_patterns(simplify(traced(fn, *shapes)))


def standardized(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / pm.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def gelu(x):
    return 0.5 * x * (1 + pm.erf(x / math.sqrt(2)))


def test_spelled_out_rms_norm_is_one_operator():
    assert_text(
        matched(lambda x: x / pm.sqrt((x * x).mean(-1, keepdims=True) + 1e-6), (N, 64)),
        """
        graph(%0: float32[s0, 64])
          %1: float32[s0, 64] = rms_norm(%0, axes=(1,), eps=1e-06, weighted=False, biased=False)
          return %1
        """,
    )


SPELLINGS = {
    "gelu": gelu,
    "gelu_tanh": lambda x: x * 0.5 * (1 + pm.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: pm.sigmoid(x) * x,
    "hardswish": lambda x: x * pm.hardsigmoid(x),
    "layer_norm": lambda x: (x - x.mean(1, True)) * pm.rsqrt(((x - x.mean(1, True)) ** 2).mean(1).unsqueeze(1) + 0.1),
    "rms_norm": lambda x: x * ((x**2).mean((0, 1), True) + 1e-6) ** -0.5,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_one_node_with_the_eager_value(name):
    assert names(matched(SPELLINGS[name], (N, 8))) == [name]
    x = pm.randn((8, 5)).T
    helpers.assert_close(pm.capture(SPELLINGS[name])(x), SPELLINGS[name](x).numpy())


def test_python_and_a_file_give_the_same_dispatches():
    text = "(float[3, 8] x) => (float[3, 8] y) { n = LayerNormalization (x, gain, shift) y = Gelu (n) }"
    model, gain, shift = load(text, 20, gain=GAIN, shift=SHIFT), pm.matrix(GAIN), pm.matrix(SHIFT)
    fast, x = pm.capture(lambda x: gelu(standardized(x) * gain + shift)), pm.randn((3, 8))
    with pm.no_grad():
        np.testing.assert_array_equal(fast(x).numpy(), model(x).numpy())
    ours, files = (
        [(one.kernel, one.workgroups) for y in launches(f) for one in y.plan.dispatches] for f in (fast, model)
    )
    assert ours == files and len(ours) <= 2


def written_between(x):
    gate = pm.sigmoid(x)
    x[0] = 1.0
    return x * gate


NEAR_MISSES = [
    lambda x: x / pm.sqrt((x * x).mean(-1) + 1e-6),  # which broadcasts along the other axis
    lambda x: x * pm.sigmoid(x.T),
    lambda x: 0.5 * x * (1 + pm.erf(x / 1.414)),
    lambda x: ((gate := pm.sigmoid(x)) * x, gate),
    written_between,
]


@pytest.mark.parametrize("fn", NEAR_MISSES)
def test_a_near_miss_is_left_alone(fn):
    assert names(matched(fn, (4, 4))) == names(traced(fn, (4, 4)))


def test_zero_padding_joins_its_convolution():
    w, x = pm.randn((2, 3, 3, 3)), pm.randn((1, 3, 5, 6))

    def padded(x, value=0.0):
        return pm.conv2d(pm.pad(x, (1, 2, 0, 1), value=value), w, padding=1)

    assert names(matched(padded, (1, 3, N, 6))) == ["conv2d"]
    assert names(matched(lambda x: padded(x, 1.0), (1, 3, N, 6))) == ["pad", "conv2d"]
    helpers.assert_close(pm.capture(padded)(x), padded(x).numpy())


def test_nodes_stay_apart_where_the_one_operator_would_refuse_their_operands():
    def rms(x):
        return x / pm.sqrt((x**2.0).mean(-1, keepdims=True) + 1e-5)

    def padded(x):
        return pm.conv2d(pm.pad(x, (2, 2, 2, 2)), weight)

    weight = pm.ones((2, 3, 3, 3))
    for fn, x in (rms, pm.matrix([[1, 2, 3]])), (padded, pm.ones((1, 3, 0, 5))):
        helpers.assert_close(pm.capture(fn)(x), fn(x).numpy())


def test_an_intermediate_value_that_is_also_an_operand_is_still_computed():
    def similar(x):
        q = x * 0.5
        return pm.softmax(q @ q.T, -1) @ x

    def own_values(x):
        q = x * 0.5
        return pm.softmax(q @ x.T, -1) @ q

    def correlated(x):
        padded = pm.pad(x[None, None], (1, 1, 1, 1))
        return pm.conv2d(padded, padded)

    x = pm.matrix(GAIN[:3, None] * SHIFT)
    for fn in (similar, own_values, correlated):
        helpers.assert_close(pm.capture(fn)(x), fn(x).numpy())
    assert names(matched(similar, (3, 8))) == ["mul", "attention"]
