"""Forms of nodes that ONNX's own cases leave out, and the patterns that are recognised, against onnxruntime."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx_graphs import compare, labels, load, proto
from torch.nn import functional as F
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
        (19, f'{ints("p", 0, 0, 3, 1, 0, 0, 1, 2)} y = Pad <mode = "wrap"> (x, p)'),
        (18, f"{number('m', 0.7)} y = Mod <fmod = 1> (x, m)"),
        (18, f"{number('m', 0.5)} y = Max (m, m, x)"),
        (7, 'c = Conv (x, w) y = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "linear"> (c)'),
        (9, f"{floats('s', 1, 1, 2.5, 3)} y = Upsample (x, s)"),
        (10, f"{floats('s', 1, 1, 0.6, 1.7)} y = Resize (x, s)"),
        (10, f'{floats("s", 1, 1, 0.6, 1.7)} y = Resize <mode = "linear"> (x, s)'),
        (9, "y = Slice <starts = [1, -4], ends = [3, 99], axes = [1, 3]> (x)"),
        (7, "p = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 9.0> (x) y = Clip <min = -0.5, max = 2.0> (p)"),
        (9, "y, i = TopK <k = 3, axis = 2> (x)"),
        (7, "d, m = Dropout <ratio = 0.3> (x) y = LRN <size = 3, alpha = 0.5> (d)"),
        (8, "y = ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0, 4.0]> (x)"),
        (8, "y = Affine <alpha = 0.5, beta = 2.0> (x)"),
        (11, "y = Hardmax <axis = 2> (x)"),
        (13, "y = ReduceMax <axes = [1, -3, 2]> (x)"),
        (18, "y = LpPool <kernel_shape = [3, 2], strides = [2, 3], pads = [1, 0, 0, 1], ceil_mode = 1, p = 3> (x)"),
    ],
)
def test_node_matches_onnxruntime(opset, body):
    compare(proto(f"{IMAGE} {{ {body} }}", opset, **WEIGHTS), {"x": images(2, 4, 10, 9)})


def test_padding_crops_first_and_wraps_more_than_once():
    """Against NumPy, since onnxruntime 1.30 gives other values here than later releases do."""
    x, body = images(2, 4, 10, 9), f'{ints("p", 0, 0, 12, -1, 0, 0, 1, 2)} y = Pad <mode = "wrap"> (x, p)'
    (y,) = load(f"{IMAGE} {{ {body} }}", 19).run(None, {"x": x})
    np.testing.assert_array_equal(y, np.pad(x[..., 1:], ((0, 0), (0, 0), (12, 1), (0, 2)), "wrap"))


def feed_of(**shapes):
    return {name: images(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}


def compare_body(body, *feeds, opset=20, outputs="y", **initializers):
    """With open sizes, and with the types of the outputs left to onnxruntime."""
    types = {"float32": "float", "int64": "int64", "int32": "int32", "bool": "bool"}
    inputs = ", ".join(f"{types[x.dtype.name]}[{', '.join('?' * x.ndim)}] {name}" for name, x in feeds[0].items())
    model = proto(f"({inputs}) => (float[] y) {{ {body} }}", opset, **initializers)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return compare(model, *feeds)


@pytest.mark.parametrize(
    "node",
    [
        "y = Conv <group = 2, strides = [2, 1, 2], pads = [2, 0, 1, 0, 1, 1], dilations = [2, 1, 1]> (x, w)",
        'y = Conv <group = 2, auto_pad = "SAME_LOWER", strides = [2, 2, 2]> (x, w)',
        "y = ConvTranspose <group = 2, strides = [3, 1, 2], pads = [1, 0, 0, 0, 1, 1]> (x, w)",
        "y, i = MaxPool <kernel_shape = [2, 3, 2], strides = [2, 1, 2], ceil_mode = 1> (x)",
        "m, y = MaxPool <kernel_shape = [3, 2, 2], pads = [1, 0, 1, 1, 1, 0]> (x)",
        "m, y = MaxPool <kernel_shape = [2, 2, 2], storage_order = 1> (x)",
        "y = AveragePool <kernel_shape = [3, 2, 2], pads = [1, 0, 1, 1, 1, 0]> (x)",
        f'{floats("s", 1, 1, 2, 0.5, 2)} y = Resize <mode = "linear"> (x, , s)',
    ],
)
def test_volumes_match_onnxruntime_with_weights_that_are_inputs(node):
    compare_body(node, *(feed_of(x=(2, 4, n, 4, n + 1), w=(4, 2, 3, 2, 2)) for n in (5, 7, 9)))


def test_an_empty_cache_of_any_shape_joins_the_first_step():
    compare_body("y = Concat <axis = 0> (a, b)", *(feed_of(a=a, b=(2, 3)) for a in ((0, 0), (2, 3), (0, 3), (0, 5))))


def test_batch_normalization_of_a_vector_or_with_statistics_for_each_place():
    for opset, how, shape, each in (15, "", (5,), (1,)), (7, "<spatial = 0>", (2, 3, 4), (3, 4)):
        statistics = {name: abs(x) + 0.1 for name, x in feed_of(s=each, b=each, m=each, v=each).items()}
        compare_body(f"y = BatchNormalization {how} (x, s, b, m, v)", feed_of(x=shape), opset=opset, **statistics)


def test_opset_6_broadcasts_from_an_axis():
    """onnxruntime has none of these."""
    x, b = images(2, 4, 3, 4), WEIGHTS["b"][:, None, None]
    for node, want in [
        ("Sub <broadcast = 1, axis = 1> (x, b)", x - b),
        ("Mul <broadcast = 1> (x, b)", x * b.ravel()),
        ("PRelu (x, b)", np.where(x < 0, x * b, x)),
    ]:
        helpers.assert_close(load(f"{IMAGE} {{ y = {node} }}", 6, **WEIGHTS).run(None, {"x": x})[0], want)
    converted = onnx.version_converter.convert_version(proto(f"{IMAGE} {{ y = PRelu (x, b) }}", 6, **WEIGHTS), 7)
    helpers.assert_close(pm.load_onnx(converted.SerializeToString()).run(None, {"x": x[..., :3]})[0], want[..., :3])


@pytest.mark.needs
def test_a_double_that_only_lives_inside_a_kernel():
    compare_body("d = Cast <to = 11> (x) y = IsInf (d)", {"x": np.float32([1, np.inf, -np.inf, np.nan])})


def test_products_of_integers_are_exact():
    a, b = (np.random.default_rng(0).integers(-(2**20), 2**20, shape) for shape in ((2, 3, 5), (5,)))
    (y,) = load("(int64[2, 3, 5] a, int64[5] b) => (int64[2, 3] y) { y = MatMul (a, b) }").run(None, {"a": a, "b": b})
    np.testing.assert_array_equal(y, a @ b)


@pytest.mark.parametrize(("n", "how"), [(1200, "onesided = 1"), (521, "inverse = 1"), (2 * 521, "onesided = 0")])
def test_long_fourier_transforms_take_memory_in_proportion(n, how):
    x = images(2, n, 1 if "onesided = 1" in how else 2)
    model = load(f"(float[2, N, C] x) => (float[2, ?, 2] y) {{ y = DFT <{how}> (x) }}", 20)
    with helpers.checked() as checker:
        (y,) = model.run(None, {"x": x})
    signal = x.astype(np.float64) @ [1, 1j][: x.shape[2]]
    want = (np.fft.ifft if "inverse" in how else np.fft.fft)(signal)[:, : n // 2 + 1 if x.shape[2] == 1 else n]
    helpers.assert_close(y, np.stack([want.real, want.imag], -1))
    assert max(spec.size for launch in checker.launches for spec in launch.plan.outputs) < 20 * n


def test_the_phase_of_an_absent_frequency_is_zero():
    body = f"""{ints("step", 3)} {ints("size", 6)} {ints("first", 0)} {ints("second", 1)}
        spectrum = STFT (x, step, "", size)  turned = Transpose <perm = [0, 2, 1, 3]> (spectrum)
        real = Gather <axis = 3> (turned, first)  imaginary = Gather <axis = 3> (turned, second)
        tangent = Div (imaginary, real)  y = Atan (tangent)  plain = Div (x, x)  z = Atan (plain)"""
    model = load(f"(float[1, 12, 1] x) => (float[1, 4, 3, 1] y, float[1, 12, 1] z) {{ {body} }}", 17)
    x = np.float32([0, 0, 0, 0, 0, 0, 1, 3, 7, 4, -1, 0]).reshape(1, 12, 1)  # Its last frame has no highest frequency.
    y, z = model.run(None, {"x": x})
    spectrum = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x.ravel(), 6)[::3]).T.round(9)
    assert spectrum[3, 2] == 0
    helpers.assert_close(y[0, ..., 0], np.arctan(spectrum.imag / np.where(spectrum == 0, 1, spectrum.real)))
    assert (np.isnan(z) == (x == 0)).all()


def test_a_detector_keeps_the_boxes_that_onnxruntime_does_with_one_graph_for_many_sizes():
    limits = {"most": np.int64([40]), "overlap": np.float32([0.4]), "least": np.float32([-1])}
    feeds = [feed_of(boxes=(2, n, 4), scores=(2, 3, n)) for n in (300, 420, 333, 129, 450)]
    model = compare_body("y = NonMaxSuppression (boxes, scores, most, overlap, least)", *feeds, **limits)
    assert len(list(model._program()._functions[0].graphs())) == 2


def test_a_detector_stops_at_the_most_boxes_for_each_class():
    limits = -5, 1, 60, 128, 129, 250, 2**32, 2**63 - 1
    feeds = [feed_of(boxes=(1, 700, 4), scores=(1, 2, 700)) | {"most": np.int64([most])} for most in limits]
    compare_body("y = NonMaxSuppression (boxes, scores, most, overlap)", *feeds, overlap=np.float32([0.6]))


def test_top_k_keeps_the_first_of_equals_with_one_graph_for_many_sizes():
    feeds = [{"x": images(3, n).round(), "k": np.int64([k])} for n, k in ((50, 7), (70, 9), (64, 33), (33, 5), (99, 8))]
    model = compare_body("y, i = TopK (x, k)", *feeds, outputs="yi")
    # A GPU's kernel is compiled to keep up to 16, 64 or 256 elements, so there k = 33 takes one more.
    assert len(list(model.graphs())) == (2 if model.engine.device.kind == "cpu" else 3)


@pytest.mark.parametrize("how", ["sorted = 0", "axis = 1", "axis = 0, sorted = 0"])
def test_unique_at_changing_sizes(how):
    feeds = ({"x": (images(*shape) > 0).astype(np.int64)} for shape in ((2, 9), (9, 2), (1, 1)))
    compare_body(f"y, i, j, n = Unique <{how}> (x)", *feeds, outputs="yijn")


INDEX = np.int64([[0, 0, 2, 2], [1, 1, 1, 3], [3, 2, 1, 0]])


def scattered(reduction):
    return lambda x: x.scatter_reduce(1, torch.tensor(INDEX), x.flip(1), reduction)


@pytest.mark.parametrize(
    ("body", "peer"),
    [
        (f"n = ReduceL2 <axes = [1]> (x) {number('e', 1e-12)} c = Clip (n, e) y = Div (x, c)", F.normalize),
        ("y = ReduceL2 <axes = [1]> (x)", lambda x: x.norm(dim=1, keepdim=True)),
        ("y = LpNormalization (x)", F.normalize),
        ("y = LpNormalization <p = 1> (x)", lambda x: F.normalize(x, 1)),
        (f"{ints('a', 1)} u = Unsqueeze (x, a) y = GlobalLpPool <p = 3> (u)", lambda x: x[:, None].norm(3, 2, True)),
        (
            f"{ints('a', 1)} u = Unsqueeze (x, a) y = LpPool <kernel_shape = [2]> (u)",
            lambda x: x[:, None].unfold(2, 2, 1).norm(dim=-1),
        ),
        ("y = ReduceProd <axes = [0], keepdims = 0> (x)", lambda x: x.prod(0)),
        *(
            (
                f'f = Gather <axis = 1> (x, back) y = ScatterElements <axis = 1, reduction = "{ours}"> (x, index, f)',
                peer,
            )
            for ours, peer in (("mul", scattered("prod")), ("max", scattered("amax")), ("min", scattered("amin")))
        ),
    ],
)
def test_gradient_is_pytorchs_at_zeros_and_ties(body, peer):
    values = np.float32([[1, -2, 3, 3], [0, 0, 0, 0], [0.5, 0, -4, 2]])
    model = load(f"(float[3, 4] x) => (float[] y) {{ {body} }}", 17, index=INDEX, back=np.int64([3, 2, 1, 0]))
    x, tensor = pm.matrix(values, requires_grad=True), torch.tensor(values, dtype=torch.float64, requires_grad=True)
    y, want = model(x), peer(tensor)
    helpers.assert_close(y, want)
    y.backward(pm.matrix(seed := images(*y.shape)))
    want.backward(torch.tensor(seed, dtype=torch.float64))
    np.testing.assert_allclose(x.grad.numpy(), tensor.grad, rtol=1e-4, atol=1e-6)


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
        ("s = Shape (x) z = ConstantOfShape (s) r = Relu (x) y = Add (r, z)", (), "add"),
    ],
)
def test_spelled_out_operator_becomes_one(body, shape, gone):
    feed = {"x": images(2, 4, 3, 8)}
    model = compare(proto(f"{IMAGE} {{ {body} }}", 13, g=images(*shape, seed=3), **WEIGHTS), feed)
    with helpers.checked() as checker:
        model.run(None, feed)
    assert gone not in labels(checker)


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


SEEDED = "RandomNormalLike <seed = 3.0> (x)", "Bernoulli <seed = 3.0> (x)", "Dropout <seed = 3> (x, ratio, training)"


@pytest.mark.host
@pytest.mark.parametrize("node", [*SEEDED, "Multinomial <seed = 3.0, sample_size = 50> (x)"])
def test_a_seed_gives_each_load_one_sequence_whatever_manual_seed_says(node):
    text, x = f"(float[1, N] x) => (float[] y) {{ y = {node} }}", np.full((1, 64), 0.5, np.float32)

    def loaded(seed=3):
        model = proto(text.replace("seed = 3", f"seed = {seed}"), ratio=np.float32(0.5), training=True)
        model.graph.output[0].ClearField("type")
        return pm.load_onnx(model.SerializeToString())

    first, second, third = loaded(), loaded(), loaded()
    draws = [first.run(None, {"x": x})[0].tolist() for _ in range(3)]
    assert draws[0] != draws[1] != draws[2]
    assert loaded(4).run(None, {"x": x})[0].tolist() != draws[0]
    captured = pm.capture(third)
    for i, want in enumerate(draws):
        pm.manual_seed(i)
        assert second._program().run_eagerly([pm.matrix(x)])[0].tolist() == captured(pm.matrix(x)).tolist() == want
        second = pickle.loads(pickle.dumps(second))


def test_dropout_bernoulli_and_multinomial_have_their_distributions():
    text = """(float[1, N] x, float[1, 5] logits) => (float[1, N] y, bool[1, N] mask, float[1, N] b, int32[1, ?] c) {
        y, mask = Dropout <seed = 1> (x, ratio, training) b = Bernoulli <seed = 2.0> (x)
        c = Multinomial <sample_size = 40000, seed = 3.0> (logits) }"""
    x, shares = np.full((1, 40_000), 0.3, np.float32), np.float32([0.1, 0, 0.5, 0.4, 0])
    with np.errstate(divide="ignore"):
        feed = {"x": x, "logits": np.log(shares)[None] + 7}
    y, mask, b, c = load(text, ratio=np.float32(0.25), training=True).run(None, feed)
    helpers.assert_close(y, x * mask / 0.75)
    counts = np.bincount(c[0], minlength=5)
    np.testing.assert_allclose([mask.mean(), b.mean(), *counts / c.size], [0.75, 0.3, *shares], atol=0.0125)
    assert counts[1] == counts[4] == 0


@pytest.mark.needs
def test_volumes_warping_and_sorting_run_in_float16():
    text = f"""(float[1, 4, 3, 5, 5] x, float[1, 2, 2, 2, 3] grid) => (float[1, 4, 2] y, float[1, 4, 4] z) {{
        c = Conv <pads = [1, 1, 1, 1, 1, 1]> (x, w) t = ConvTranspose <strides = [2, 1, 1]> (c, w)
        p = MaxPool <kernel_shape = [2, 2, 2]> (t) g = GridSample (p, grid) {ints("s", 1, 4, 8)} r = Reshape (g, s)
        {ints("k", 2)} y, i = TopK (r, k) z = Einsum <equation = "bik,bjk->bij"> (r, r) }}"""
    feed, w = feed_of(x=(1, 4, 3, 5, 5), grid=(1, 2, 2, 2, 3)), images(4, 4, 3, 3, 3) / 10
    half, full = (load(text, 20, dtype, w=w) for dtype in ("float16", None))
    assert [x.dtype for x in half.parameters()] == [np.float16]
    for got, want in zip(half.run(None, feed), full.run(None, feed), strict=True):
        helpers.assert_close(got, want, 4e-3)
