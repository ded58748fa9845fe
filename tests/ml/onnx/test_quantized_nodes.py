"""The nodes of 8-bit and 4-bit models, against onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_graphs import compare, proto
from single_nodes import Stored, agree, floats, model_of, whole

import helpers
import pumice as pm

pytestmark = pytest.mark.host
LENGTHS = 2, 7, 9


def integer_kernel():
    return "integer_direct" if pm.default_engine().device.kind == "cpu" else "integer_product"


@pytest.fixture(autouse=True)
def symbolic_sizes_must_work(monkeypatch):
    monkeypatch.setenv("PUMICE_STRICT_SIZES", "1")


def codes(dtype, *shape, part=1):
    limits = ml_dtypes.iinfo(dtype)
    return whole(*shape, low=limits.min // part, high=limits.max // part + 1, dtype=dtype)


def scales(*shape):
    """Powers of two, so that no device's division can round a code the other way."""
    return (2.0 ** whole(*shape, low=-7, high=-3, dtype=np.int32)).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("shape", "details"), [((), {}), ((5,), {"axis": 0}), ((5, 3), {"axis": 1, "block_size": 4})])
def test_quantize_and_dequantize(dtype, shape, details):
    rest = Stored(scales(*shape)), Stored(codes(dtype, *shape))
    lengths = (9, 10, 12)
    agree("QuantizeLinear", *([floats(5, n), *rest] for n in lengths), tolerance=0, **details)
    agree("DequantizeLinear", *([codes(dtype, 5, n), *rest] for n in lengths), tolerance=0, **details)


def test_dynamic_quantization():
    inputs = floats(2, 5), abs(floats(3, 5)), np.zeros((4, 5), np.float32), -abs(floats(6, 5))
    agree("DynamicQuantizeLinear", *([x] for x in inputs), outputs=3, tolerance=1e-6)


@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])
def test_integer_product_is_exact(left, right):
    """The weights have 7 bits, since onnxruntime's own sums saturate on some CPUs."""
    rest = Stored(codes(right, 300, 66, part=2)), codes(left), Stored(codes(right, 66))
    agree("MatMulInteger", *([codes(left, 2, n, 300), *rest] for n in (1, *LENGTHS)), tolerance=0)


def test_quantized_product():
    weight = Stored(codes(np.int8, 20, 6, part=2)), Stored(scales(6)), Stored(np.zeros(6, np.int8))
    ends = [Stored(np.float32(1 / 64)), Stored(np.uint8(100))], [Stored(np.float32(0.25)), Stored(np.uint8(120))]
    agree("QLinearMatMul", *([codes(np.uint8, n, 20), *ends[0], *weight, *ends[1]] for n in LENGTHS), tolerance=0)


@pytest.mark.parametrize(
    ("shape", "details"),
    [
        ((6, 4, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}),
        ((4, 1, 3, 3), {"group": 4, "auto_pad": "SAME_UPPER"}),
        ((6, 2, 3), {"group": 2}),
    ],
)
def test_integer_convolutions(shape, details):
    images = [codes(np.uint8, 2, 4, *[n] * (len(shape) - 2)) for n in (5, 6, 8)]
    w, zero = Stored(codes(np.uint8, *shape, part=2)), Stored(np.uint8(77))
    agree("ConvInteger", *([x, w, zero, zero] for x in images), tolerance=0, **details)
    each = Stored(scales(shape[0])), Stored(np.full(shape[0], 60, np.uint8))
    rest = (
        Stored(np.float32(1 / 64)),
        zero,
        w,
        *each,
        Stored(np.float32(0.125)),
        zero,
        Stored(whole(shape[0], dtype=np.int32)),
    )
    agree("QLinearConv", *([x, *rest] for x in images), tolerance=0, **details)


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes", "product", "is_packed"),
    [
        (np.int8, (6,), "<axis = 1>", "MatMul (x, w)", True),
        (np.uint8, (), "", "Gemm (x, w, b)", True),
        (ml_dtypes.int4, (3, 6), "<axis = 0, block_size = 16>", "MatMul (x, w)", True),
        (ml_dtypes.uint4, (6, 3), "<axis = 1, block_size = 16>", "Gemm <transB = 1> (x, w, b)", True),
        (ml_dtypes.int4, (40,), "<axis = 0>", "MatMul (x, w)", False),
    ],
)
def test_a_product_reads_a_quantized_weight_as_it_is_packed(dtype, shape, attributes, product, is_packed):
    weights = {
        "q": codes(dtype, *((6, 40) if "transB" in product else (40, 6))),
        "s": scales(*shape),
        "z": codes(dtype, *shape),
    }
    text = f"(float[N, 40] x) => (float[N, 6] y) {{ w = DequantizeLinear {attributes} (q, s, z) y = {product} }}"
    model = pm.load_onnx(proto(text, 21, b=floats(6), **weights).SerializeToString())
    q, s, z = (x.astype(np.float32) for x in weights.values())
    q, s, z = (x.T if "transB" in product else x for x in (q, s, z))
    s, z = (x.repeat(16, 0)[:40] if x.ndim == 2 else x[:, None] if x.size == 40 else x for x in (s, z))
    for x in (floats(n, 40) for n in LENGTHS):
        np.testing.assert_allclose(
            model.run(None, {"x": x})[0], x @ ((q - z) * s) + ("b)" in product) * floats(6), atol=1e-4
        )
    assert {"quantized_linear" in str(one.graph) for one in model.graphs()} == {is_packed}


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_rows_of_a_table_of_4_bit_numbers(dtype, has_zeros):
    rest = Stored(scales(7, 3)), Stored(codes(dtype, 7, 3)) if has_zeros else None
    calls = ([Stored(codes(dtype, 7, 41)), whole(n, high=7, dtype=np.int64), *rest] for n in LENGTHS)
    agree("com.microsoft::GatherBlockQuantized", *calls, block_size=16)


def coded(x):
    return [x, Stored(np.float32(0.031)), Stored(np.uint8(121))]


@pytest.mark.parametrize(
    ("op", "count", "details"),
    [
        ("Add", 2, {}),
        ("Mul", 2, {}),
        ("Sigmoid", 1, {}),
        ("LeakyRelu", 1, {"alpha": 0.2}),
        ("Softmax", 1, {"axis": 1, "opset": 13}),
        ("GlobalAveragePool", 1, {}),
        ("AveragePool", 1, {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}),
        ("Concat", 2, {"axis": 1}),
    ],
)
def test_onnxruntimes_own_nodes_are_within_one_code(op, count, details):
    def call(n):
        x = codes(np.uint8, 2, 3, n, 4)
        given = [*coded(x), *coded(x[::-1].copy())][: 3 * count]
        result = [Stored(np.float32(1 / 256 if op[0] == "S" else 0.047)), Stored(np.uint8(0 if op[0] == "S" else 130))]
        return [*result, *given] if op == "Concat" else [*given, *result]

    agree(f"com.microsoft::QLinear{op}", *map(call, LENGTHS), tolerance=1 / 128, **details)


def test_onnxruntimes_own_products():
    w, each = codes(np.uint8, 20, 6, part=2), [Stored(scales(6)), Stored(codes(np.uint8, 6, part=2))]
    rest = [Stored(w.T.copy()), *each, Stored(whole(6, dtype=np.int32))]
    agree("com.microsoft::QGemm", *([*coded(codes(np.uint8, n, 20)), *rest] for n in LENGTHS), transB=1, alpha=0.5)
    agree("com.microsoft::DynamicQuantizeMatMul", *([floats(n, 20), Stored(w), *each, floats(6)] for n in LENGTHS))


def test_4_bit_numbers_may_be_in_external_data(tmp_path):
    text = "(float[N, 33] x) => (float[N, 5] y) { w = DequantizeLinear (q, s) y = MatMul (x, w) }"
    q, x = codes(ml_dtypes.int4, 33, 5), floats(2, 33)
    onnx.save(proto(text, 21, q=q, s=scales()), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    (y,) = pm.load_onnx(tmp_path / "m.onnx").run(None, {"x": x})
    np.testing.assert_allclose(y, x @ q.astype(np.float32) * scales(), atol=1e-5)


def test_int8_passes_through_other_nodes():
    text = """(int8[N, 1, 4, 4] x) => (int8[N, ?, ?, ?] y, float[N, 1, 4, 4] z) {
        p = MaxPool <kernel_shape = [2, 2]> (x) a = Abs (p) m = Min (a, p) y = Concat <axis = 1> (m, a)
        z = Cast <to = 1> (x)
    }"""
    compare(proto(text), {"x": codes(np.int8, 2, 1, 4, 4)}, tolerance=0)


def test_other_element_types_are_refused_at_load():
    with pytest.raises(ValueError, match="QuantizeLinear with output_dtype=float16"):
        pm.load_onnx(model_of("QuantizeLinear", [floats(2), floats()], output_dtype=10))


@pytest.mark.parametrize(
    ("product", "shapes", "axis"),
    [
        ("Conv <pads = [1, 1, 1, 1]> (real, w, b)", [(2, 16, 5, 4), (8, 16, 3, 3)], 0),
        ("Gemm <transB = 1> (real, w, b)", [(5, 32), (8, 32)], 0),
        ("MatMul (real, w)", [(2, 5, 20), (20, 8)], 1),
    ],
)
def test_a_product_between_dequantizing_and_quantizing_is_one_dispatch_on_the_codes(product, shapes, axis):
    unknown = ", ".join("?" * len(shapes[0]))
    text = f"""(uint8[{unknown}] x) => (uint8[{unknown}] y) {{
        real = DequantizeLinear (x, step, zero) w = DequantizeLinear <axis = {axis}> (q, s, z)
        sums = {product} positive = Relu (sums) codes = QuantizeLinear (positive, coarse, zero)
        y = {"Transpose <perm = [0, 2, 3, 1]>" if "Conv" in product else "Identity"} (codes) }}"""
    weights = {"q": codes(np.int8, *shapes[1], part=2), "s": scales(8), "z": np.zeros(8, np.int8)}
    numbers = {
        "step": np.float32(1 / 64),
        "coarse": np.float32(1 / 4),
        "zero": np.uint8(100),
        "b": np.arange(8, dtype="f"),
    }
    with helpers.checked():
        model = compare(proto(text, 21, **weights, **numbers), {"x": codes(np.uint8, *shapes[0])}, tolerance=0)
    (launch,) = next(model.graphs()).launches
    assert helpers.kernels_of(launch.plan)[-1] == integer_kernel()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "tail",
    [
        "last = Add (rounded, real)",
        """gate = Sigmoid (rounded) g = QuantizeLinear (gate, fine, least) h = DequantizeLinear (g, fine, least)
        last = Mul (rounded, h)""",
    ],
    ids=["residual", "silu"],
)
def test_a_convolution_on_codes_takes_in_what_is_quantized_again_after_it(tail, dtype):
    name, least = np.dtype(dtype).name, np.iinfo(dtype).min
    text = f"""({name}[2, 16, ?, ?] x) => ({name}[2, ?, ?, 16] y) {{
        w = DequantizeLinear (q, fine, none) given = DequantizeLinear (x, step, zero) first = Conv (given, w, b)
        a = QuantizeLinear (first, step, odd) real = DequantizeLinear (a, step, odd) second = Conv (real, w, b)
        c = QuantizeLinear (second, coarse, zero) rounded = DequantizeLinear (c, coarse, zero) {tail}
        codes = QuantizeLinear (last, coarser, low) y = Transpose <perm = [0, 2, 3, 1]> (codes) }}"""
    weights = {"q": codes(np.int8, 16, 16, 1, 1, part=2), "none": np.int8(0), "b": np.arange(16, dtype="f") / 16}
    weights |= {key: np.float32(1 / n) for key, n in {"fine": 256, "step": 64, "coarse": 32, "coarser": 16}.items()}
    weights |= {key: dtype(least + n) for key, n in {"least": 0, "low": 90, "zero": 100, "odd": 121}.items()}
    feeds = [{"x": codes(dtype, 2, 16, *sides)} for sides in ((5, 4), (3, 6))]
    model = compare(proto(text, 21, **weights), *feeds, tolerance=0)
    for graph in model.graphs():
        assert [helpers.kernels_of(one.plan)[-1] for one in graph.launches] == [integer_kernel()] * 2


def test_an_epilogue_sees_sums_that_no_float_holds():
    text = """(uint8[5, 999] x) => (float[5, 8] y) <int32 ten = {10}> {
        sums = MatMulInteger (x, w) last = Mod (sums, ten) y = Cast <to = 1> (last) }"""
    model = pm.load_onnx(proto(text, w=np.full((999, 8), 255, np.uint8)).SerializeToString())
    assert (model.run(None, {"x": np.full((5, 999), 255, np.uint8)})[0] == 999 * 255 * 255 % 10).all()
