"""Forms of nodes that ONNX's own cases leave out, and the patterns that are recognised, against onnxruntime."""

import numpy as np
import pytest
from onnx_graphs import compare, labels, load, proto
from zoo import images

import helpers
import pumice as pm

IMAGE = "(float[N, 4, H, W] x) => (float[?, ?, ?, ?] y)"
WEIGHTS = {"w": images(4, 4, 3, 2, seed=1), "b": images(4, seed=2)}


def ints(name, *values):
    return f"{name} = Constant <value = int64[{len(values)}] {{{', '.join(map(str, values))}}}> ()"


def floats(name, *values):
    return f"{name} = Constant <value = float[{len(values)}] {{{', '.join(map(str, values))}}}> ()"


def number(name, value):
    return f"{name} = Constant <value = float {{{value}}}> ()"


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, 'y = Conv <auto_pad = "SAME_UPPER", strides = [2, 3]> (x, w, b)'),
        (11, 'y = ConvTranspose <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w, b)'),
        (11, 'y = ConvTranspose <auto_pad = "SAME_LOWER", strides = [2, 2]> (x, w, b)'),
        (11, "y = ConvTranspose <strides = [3, 2], pads = [1, 0, 0, 2], output_padding = [2, 1]> (x, w, b)"),
        (11, "y = Softmax <axis = 2> (x)"),
        (11, "s = ReduceSum <axes = [0, 2], keepdims = 0> (x) y = Unsqueeze <axes = [0, -1]> (s)"),
        (11, "y, z = Split <axis = 1, split = [1, 3]> (x)"),
        (13, f'{floats("s", 1, 1, 0.7, 0.3333333333)} y = Resize <mode = "linear"> (x, , s)'),
        (13, f'{floats("s", 1, 2, 3, 1)} y = Resize <mode = "nearest"> (x, , s)'),
        (13, f'{floats("s", 2, 1, 1, 2)} y = Resize <mode = "nearest"> (x, , s)'),
        (13, f"{ints('a', -99)} {ints('e', -100)} {ints('k', 2)} {ints('s', -1)} y = Slice (x, a, e, k, s)"),
        (13, f"{ints('i', 1, 2)} {ints('j', -1, 0)} g = Gather <axis = 1> (x, i) y = Gather <axis = 3> (g, j)"),
        (19, f'{ints("p", 0, 0, 12, -1, 0, 0, 1, 2)} y = Pad <mode = "wrap"> (x, p)'),
        (18, f"{number('m', 0.7)} y = Mod <fmod = 1> (x, m)"),
        (18, f"{number('m', 0.5)} y = Max (m, m, x)"),
    ],
)
def test_node_matches_onnxruntime(opset, body):
    compare(proto(f"{IMAGE} {{ {body} }}", opset, **WEIGHTS), {"x": images(2, 4, 10, 9)})


NORM = f"""
    {number("two", 2)} {number("eps", 1e-5)}
    mean = ReduceMean <axes = [AXIS]> (x) d = Sub (x, mean) sq = Pow (d, two) v = ReduceMean <axes = [AXIS]> (sq)
    ve = Add (v, eps) sd = Sqrt (ve) n = Div (d, sd) scaled = Mul (g, n) y = Add (scaled, g)
"""
GELU = f"""
    {number("root", 1.4142135)} {number("one", 1)} {number("half", 0.5)}
    u = Div (x, root) e = Erf (u) gate = Add (e, one) product = Mul (x, gate) y = Mul (product, half)
"""


@pytest.mark.parametrize(
    ("body", "shape", "gone"),
    [
        (NORM.replace("AXIS", "-1"), (8,), "sqrt"),
        (NORM.replace("AXIS", "1"), (4, 1, 1), "sqrt"),
        (NORM.replace("AXIS", "1"), (8,), "sqrt"),
        (GELU, (), "erf"),
        ("s = Sigmoid (x) y = Mul (s, x)", (), "sigmoid"),
        (f"{ints('p', 0, 0, 1, 0, 0, 0, 2, 1)} q = Pad (x, p) y = Conv <pads = [1, 0, 0, 0]> (q, w)", (), "pad"),
    ],
)
def test_spelled_out_operator_becomes_one(body, shape, gone):
    feed = {"x": images(2, 4, 3, 8)}
    model = compare(proto(f"{IMAGE} {{ {body} }}", 13, g=images(*shape, seed=3), **WEIGHTS), feed)
    with helpers.checked() as checker:
        model.run(None, feed)
    assert gone not in labels(checker)


def test_adding_zeros_of_a_values_own_shape_costs_no_launch():
    body = "s = Shape (x) z = ConstantOfShape (s) r = Relu (x) y = Add (r, z)"
    (graph,) = compare(proto(f"{IMAGE} {{ {body} }}", 13), {"x": images(2, 4, 3, 8)}).graphs()
    assert len(graph.launches) == 1


@pytest.mark.parametrize(
    "body",
    [
        GELU.replace("{0.5}", "{0.4}"),
        NORM.replace("AXIS", "-1", 1).replace("AXIS", "1"),
        f"{ints('p', 0, 0, 1, 0, 0, 0, 2, 1)} {number('c', 3)} q = Pad (x, p, c) y = Conv (q, w)",
        "m = ReduceMean <axes = [1]> (x) s = Shape (x) z = ConstantOfShape (s) y = Add (m, z)",
    ],
)
def test_near_miss_of_a_pattern_keeps_its_meaning(body):
    compare(proto(f"{IMAGE} {{ {body} }}", 13, g=images(8, seed=3), **WEIGHTS), {"x": images(2, 4, 3, 8)})


def test_integer_division_rounds_toward_zero_on_the_host_and_on_the_device():
    text = f"""(int64[N] x) => (int64[N] y, int64[1] z) {{
        {ints("k", -2)} y = Div (x, k) s = Shape (x) z = Div (s, k) }}"""
    y, z = load(text).run(None, {"x": np.array([7, -7, 2**40 + 1])})
    assert (y.tolist(), z.tolist()) == ([-3, 3, -(2**39)], [-1])


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormalLike <mean = 3.0, scale = 2.0> (x)", 3, 2),
        ("RandomNormal <shape = [40000]> ()", 0, 1),
        ("RandomUniformLike <low = -1.0, high = 5.0> (x)", 2, 3**0.5),
        ("RandomUniform <shape = [40000]> ()", 0.5, 12**-0.5),
    ],
)
def test_noise_has_its_statistics_and_is_new_in_each_node_and_replay(node, mean, deviation):
    model = load(f"(float[N] x) => (float[N] y, float[N] z) {{ y = {node} z = {node} }}")
    feed = {"x": np.zeros(40_000, np.float32)}
    pm.manual_seed(1)
    draws = np.array([y for _ in range(3) for y in model.run(None, feed)])
    standard = (draws - mean) / deviation
    # Five standard errors
    assert np.abs(standard.mean(1)).max() < 0.025
    assert np.abs(np.cov(standard) - np.eye(6)).max() < 0.036
    assert np.abs((standard**4).mean(1) - (3 if "Normal" in node else 1.8)).max() < 0.25
    pm.manual_seed(1)
    np.testing.assert_array_equal(model.run(None, feed)[0], draws[0])
