"""Float16, asked for or in the file, gives the float32 answer to float16's precision, or an error."""

import numpy as np
import pytest
import zoo
from onnx_graphs import load, proto
from single_nodes import Stored, floats, model_of

import helpers
import pumice as pm

pytestmark = pytest.mark.needs


def halves(*shape, scale=1, seed=0):
    return (zoo.images(*shape, seed=seed) * scale).astype(np.float16)


def assert_like_onnxruntime(text, feed, tolerance, dtype=None, **weights):
    data = proto(text, **weights).SerializeToString()
    model, want = pm.load_onnx(data, dtype), zoo.session(data).run(None, feed)
    assert all(np.isfinite(y).all() for y in want)
    assert zoo.error_of(model.run(None, feed), want) <= tolerance
    assert zoo.error_of([model(*map(pm.matrix, feed.values())).numpy()], want) <= tolerance  # on the tape
    return model


@pytest.mark.parametrize(
    "body",
    [
        "sq = Pow (x, two) m = ReduceMean (sq, last) e = Add (m, eps) r = Sqrt (e) y = Div (x, r)",
        "sq = Mul (x, x) s = ReduceSum (sq, last) r = Sqrt (s) y = Div (x, r)",
        "r = ReduceL2 (x, last) y = Div (x, r)",
    ],
)
def test_squares_in_a_float16_file_do_not_overflow(body):
    x = halves(3, 64)
    x[:, 5] = 800
    text = f"(float16[3, 64] x) => (float16[3, 64] y) <int64[1] last = {{-1}}> {{ {body} }}"
    assert_like_onnxruntime(text, {"x": x}, 2e-3, two=np.float16(2), eps=np.float16(1e-5))


def test_a_fully_masked_row_in_a_float16_file_is_finite():
    mask = np.zeros((2, 8), np.float16)
    mask[1] = -65504
    text = "(float16[2, 8] x, float16[2, 8] mask) => (float16[2, 8] y) { s = Add (x, mask) y = Softmax (s) }"
    assert_like_onnxruntime(text, {"x": halves(2, 8) - 20, "mask": mask}, 5e-3)


def test_a_float16_file_runs_its_products_in_float16_and_its_float32_part_in_float32():
    text = """(float16[2, 8] x) => (float[2, 2] y) {
        p = MatMul (x, w) r = Relu (p) wide = Cast <to = 1> (r) t = Transpose (wide) y = MatMul (wide, t) }"""
    model = assert_like_onnxruntime(text, {"x": halves(2, 8, scale=100)}, 2e-3, w=halves(8, 8, seed=1))
    first, last = (one for one in next(model.graphs()).launches if "matmul" in one.plan.label)
    assert [{spec.dtype.name for spec in one.plan.inputs} for one in (first, last)] == [{"float16"}, {"float32"}]


@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("Attention", [(1, 5, 16), (16, 48), (48,)], {"num_heads": 2}),
        ("FusedConv", [(1, 8, 5, 5), (8, 8, 3, 3), (8,)], {"activation": "Relu"}),
        ("FusedMatMul", [(5, 16), (8, 16)], {"transB": 1}),
    ],
)
def test_the_products_that_onnxruntimes_optimizers_write_run_in_float16(op, shapes, attributes):
    x, *weights = (floats(*shape, scale=0.3) for shape in shapes)
    data = model_of(f"com.microsoft::{op}", [x, *map(Stored, weights)], **attributes)
    model = pm.load_onnx(data, "float16")
    assert zoo.error_of(model.run(None, {"x0": x}), zoo.session(data).run(None, {"x0": x})) <= 3e-3
    assert {weight.dtype.name for weight in model.parameters()} == {"float16"}


def test_rotary_angles_keep_their_fractions():
    text = """(int64[1, N] positions) => (float[16, N] y) {
        f = Cast <to = 1> (positions) angles = MatMul (rates, f) y = Cos (angles) }"""
    rates = np.logspace(0, -4, 16, dtype=np.float32)[:, None]
    assert_like_onnxruntime(text, {"positions": np.arange(4096)[None]}, 2e-3, "float16", rates=rates)


def test_a_log_spectrum_keeps_its_quiet_bins():
    text = """(float[1, 1, N] x) => (float[1, 8, ?] y) <float floor = {1e-10}> {
        a = Conv <strides = [32]> (x, cosines) b = Conv <strides = [32]> (x, sines)
        aa = Mul (a, a) bb = Mul (b, b) power = Add (aa, bb) mel = MatMul (bank, power)
        kept = Add (mel, floor) y = Log (kept) }"""
    phases, window = 2 * np.pi * np.outer(np.arange(32), np.arange(64)) / 64, np.hanning(64)
    weights = {"cosines": np.cos(phases) * window, "sines": np.sin(phases) * window}
    weights = {name: w[:, None].astype(np.float32) for name, w in weights.items()}
    tone, bank = np.sin(0.3 * np.arange(256, dtype=np.float32))[None, None], np.eye(8, dtype=np.float32).repeat(4, 1)
    assert_like_onnxruntime(text, {"x": tone}, 5e-3, "float16", bank=bank, **weights)


LOUD = """(float[N, 8] x) => (float[N, 8] y) {
    p = MatMul (x, w) r = Relu (p) q = MatMul (r, w) n = LayerNormalization (q, gain) y = MatMul (n, w) }"""
LOUD_WEIGHTS = {"w": 50 * zoo.images(8, 8, seed=1), "gain": np.ones(8, np.float32)}


@pytest.mark.parametrize("scale", [30, 3e3, 3e5])  # the second product overflows; the first too; the input too
def test_run_repeats_a_call_that_overflowed_and_keeps_the_rest_narrow(scale):
    model, exact = load(LOUD, dtype="float16", **LOUD_WEIGHTS), load(LOUD, **LOUD_WEIGHTS)
    for rows, size in ((3, 0.01), (3, scale), (4, scale), (5, scale), (3, 0.01)):
        feed = {"x": size * zoo.images(rows, 8)}
        assert zoo.error_of(model.run(None, feed), exact.run(None, feed)) < 5e-3
    last = next(model.graphs()).launches[-1]
    assert {spec.dtype.name for spec in last.plan.inputs} == {"float16"}


@pytest.mark.parametrize("how", [lambda model: model, pm.capture])
def test_a_call_on_matrices_raises_at_the_next_read_and_is_right_afterwards(how):
    model, x = how(load(LOUD, dtype="float16", **LOUD_WEIGHTS)), 30 * zoo.images(3, 8)
    with pm.no_grad():
        y = model(pm.matrix(x))
        with pytest.raises(OverflowError, match=r"MatMul_2.*call the model again"):
            y.numpy()
        y = model(pm.matrix(x)).numpy()
    assert zoo.error_of([y], load(LOUD, **LOUD_WEIGHTS).run(None, {"x": x})) < 5e-3


@pytest.mark.parametrize("kind", ["cpu", "discrete"])
@pytest.mark.parametrize(
    ("node", "weight"),
    [
        ("Conv <pads = [1, 1, 1, 1]>", (16, 16, 3, 3)),
        ("Conv <group = 16, pads = [1, 1, 1, 1]>", (16, 1, 3, 3)),
        ("ConvTranspose <strides = [2, 2]>", (16, 8, 2, 2)),
        ("MatMul", (32, 32)),
    ],
)
def test_every_kind_of_product_notices_an_overflow(node, weight, kind, use):
    use(helpers.engine_like(kind))
    text = (
        f"(float[1, 16, 16, 32] x) => (float[?, ?, ?, ?] y) {{ p = {node} (x, w) y = ReduceMean <keepdims = 1> (p) }}"
    )
    feed = {"x": np.abs(300 * zoo.images(1, 16, 16, 32))}
    model = load(text, dtype="float16", w=np.full(weight, 300, np.float32))
    assert zoo.error_of(model.run(None, feed), load(text, w=np.full(weight, 300, np.float32)).run(None, feed)) < 2e-3


def test_an_infinity_that_the_model_means_is_no_overflow():
    text = "(float[N] x) => (float16[N] y, bool[N] z) { y = Cast <to = 10> (x) z = IsInf (y) }"
    with pm.no_grad():
        y, z = load(text, 20)(pm.matrix([1e6, 1.0]))
    assert (y.tolist(), z.tolist()) == ([np.inf, 1], [True, False])


def test_an_input_that_starts_inside_its_storage_is_narrowed_from_its_own_start():
    model = load("(float[n,4] x) => (y) { y = MatMul (x, w) }", dtype="float16", w=np.eye(4, dtype="float32"))
    x, fast = pm.matrix(np.arange(24, dtype="float32").reshape(6, 4)), pm.capture(lambda x: (model(x), x))
    with pm.no_grad():
        for start in (1, 2, 3):
            assert fast(x[start:])[0].tolist() == x[start:].tolist()


@pytest.mark.parametrize("kind", [np.asarray, pm.matrix])
def test_loaded_weights_that_do_not_fit_are_stored_in_float32(kind):
    ones = np.ones((4, 4), "float32")
    model = load("(float[4,4] x) => (y) { a = MatMul (x, v) y = MatMul (a, w) }", dtype="float16", v=ones, w=ones)
    assert model.run(None, {"x": ones})[0].tolist() == (16 * ones).tolist()
    model.load_state_dict({"v": kind(2 * ones), "w": kind(1e5 * ones)})
    assert model.run(None, {"x": ones})[0].tolist() == (32e5 * ones).tolist()
    assert {name: x.dtype.name for name, x in model.named_parameters()} == {"v": "float16", "w": "float32"}


def test_a_norm_that_feeds_a_product_and_a_residual_is_stored_once():
    text = """(float[12, 8] x) => (float[12, 8] y) {
        n = LayerNormalization (x, g) p = MatMul (n, w) y = Add (p, n) }"""
    weights = {"g": zoo.images(8, seed=1), "w": zoo.images(8, 8, seed=2)}
    model = assert_like_onnxruntime(text, {"x": zoo.images(12, 8)}, 2e-3, "float16", **weights)
    assert [launch.plan.label.partition("+")[0] for launch in next(model.graphs()).launches] == ["layer_norm", "matmul"]
