"""Packed 4-bit weights, and the operators that read them."""

import numpy as np
import onnx
import onnxruntime
import pytest

import helpers
import pumice as pm
from pumice.engine.ir.dtypes import UINT4X2
from pumice.engine.ir.spec import ceil_divide
from pumice.ml.ops.quantized import as_uint4x2, quantized_embedding, quantized_linear
from pumice.ml.samples import Sample, draw

KERNELS = {"streaming": "matmul_streaming", "shared": "matmul_tiled", "cooperative": "matmul_tiled"}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def quantize(w, bits=4, block_size=32, symmetric=False):
    """The codes, scales and zero points of a float array [out, in], rounded to nearest on the host, in uint8 arrays."""
    top, blocks = (1 << bits) - 1, ceil_divide(w.shape[1], block_size)
    values = np.pad(w.astype(np.float32), ((0, 0), (0, -w.shape[1] % block_size))).reshape(len(w), blocks, block_size)
    low, high = values.min(-1, initial=0), values.max(-1, initial=0)
    scales = (np.maximum(-low, high) / (top // 2) if symmetric else (high - low) / top).astype(w.dtype)
    steps = np.where(scales > 0, scales, 1).astype(np.float32)
    zeros = np.full_like(steps, (top + 1) // 2) if symmetric else np.rint(-low / steps).clip(0, top)
    codes = (np.rint(values / steps[..., None]) + zeros[..., None]).clip(0, top)

    def packed(numbers):
        if bits == 4:
            numbers = np.pad(numbers, [*[(0, 0)] * (numbers.ndim - 1), (0, numbers.shape[-1] % 2)])
            numbers = numbers[..., ::2] + 16 * numbers[..., 1::2]
        return numbers.astype(np.uint8)

    return packed(codes), scales, None if symmetric else packed(zeros)


def upload(*arrays):
    return [None if array is None else pm.matrix(array) for array in arrays]


def by_onnxruntime(operator, arrays, **attributes):
    names = ["" if array is None else f"x{i}" for i, array in enumerate(arrays)]
    node = onnx.helper.make_node(operator, names, ["y"], domain="com.microsoft", **attributes)
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in zip(names, arrays, strict=True) if name]
    result = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], operator, [], [result], constants), opset_imports=opsets, ir_version=10
    )
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0]


@pytest.mark.parametrize(
    ("bits", "block_size", "depth", "zeros"),
    [(4, 32, 96, None), (4, 16, 75, "packed"), (4, 128, 256, "float"), (8, 32, 80, "packed"), (8, 64, 64, None)],
)
def test_the_product_is_onnxruntimes_matmulnbits(bits, block_size, depth, zeros):
    x, w, bias = normal(2, 2, depth), normal(11, depth), normal(11)
    codes, scales, zero_points = quantize(w, bits, block_size, symmetric=zeros is None)
    if zeros == "float":
        zero_points = normal(*scales.shape) + 8
    sizes = {"K": depth, "N": 11, "bits": bits, "block_size": block_size}
    wanted = by_onnxruntime("MatMulNBits", [x, codes, scales, zero_points, None, bias], **sizes)
    with helpers.checked():
        y = quantized_linear(*upload(x, codes, scales.ravel(), zero_points, bias), bits=bits)
    helpers.assert_close(y, wanted)
    if zeros != "float":
        helpers.assert_close(y, x @ w.T + bias, 2.0 ** (2 - bits))


@pytest.mark.parametrize(("bits", "symmetric"), [(4, False), (8, True)])
def test_the_embedding_is_onnxruntimes_gatherblockquantized(bits, symmetric):
    index, (codes, scales, zeros) = np.array([[3, 0], [-1, 3]]), quantize(normal(6, 64), bits, 16, symmetric)
    given = [codes.reshape(6, -1), index, scales, zeros]
    wanted = by_onnxruntime("GatherBlockQuantized", given, bits=bits, block_size=16, gather_axis=0, quantize_axis=1)
    helpers.assert_close(quantized_embedding(*upload(index, codes, scales, zeros), bits=bits), wanted)


@pytest.mark.parametrize(
    ("core", "dtype", "bits"),
    [
        ("streaming", "float16", 4),
        ("streaming", "float32", 8),
        ("shared", "float32", 4),
        ("shared", "float64", 8),
        ("cooperative", "float16", 4),
        ("cooperative", "float16", 8),
    ],
)
def test_every_kernel_unpacks_in_registers(core, dtype, bits):
    engine = helpers.engine_like("discrete")
    if core == "cooperative" and "cooperative_matrix" not in engine.device.features:
        pytest.skip("the device has no cooperative matrices")
    codes, zeros = (draw(*shape, dtype="uint8", high=255) for shape in ((37, 5, 4 * bits), (37, -(-5 * bits // 8))))
    sample = Sample(quantized_linear, draw(19, 150), codes, draw(37, 5, grad=False), zeros, bits=bits)
    with helpers.forced(f"matmul/{core}", engine=engine):
        plans = [launch.plan for launch in helpers.check(sample, dtype, engine).checker.launches]
    plans = [plan for plan in plans if plan.label.startswith("quantized")]
    assert [helpers.kernels_of(plan)[0] for plan in plans] == [KERNELS[core]] * 2
    assert not any(plan.prepacks or "map" in helpers.kernels_of(plan) for plan in plans)


def test_weights_that_are_views():
    x, (codes, scales, zeros) = pm.matrix(normal(1, 64)), upload(*quantize(normal(12, 64)))
    whole = quantized_linear(x, codes, scales, zeros).numpy()
    for rows in (slice(3, 9), slice(None, None, -2)):
        helpers.assert_close(quantized_linear(x, codes[rows], scales[rows], zeros[rows]), whole[:, rows])


def test_scales_cannot_be_trained():
    x, codes, scales, _ = upload(normal(1, 32), *quantize(normal(4, 32), symmetric=True))
    scales.requires_grad = True
    with pytest.raises(RuntimeError, match="scales requires a gradient"):
        quantized_linear(x, codes, scales)


def test_a_number_takes_half_a_byte(engine):
    codes = quantize(normal(576, 64))[0]
    for packed in (as_uint4x2(pm.matrix(codes)), pm.Matrix(engine.upload(codes.view(UINT4X2)))):
        assert str(packed._spec) == "uint4x2[576, 2, 16]" and packed._spec.extent == 576 * 64 // 2
        assert isinstance(packed.dtype, np.dtype) and np.array_equal(packed.numpy().view("uint8"), codes)


@pytest.mark.parametrize(
    "use_of",
    [
        lambda w: w + 1,
        lambda w: w == w,
        lambda w: w @ w,
        lambda w: w.astype("float32"),
        lambda w: w.clone(),
        lambda w: w.sum(),
        pm.relu,
        pm.exp,
        lambda w: pm.concat([w, w]),
        lambda w: w.max(),
        lambda w: pm.index_select(w, 0, pm.matrix([0])),
        lambda w: pm.zeros((4, 4)).copy_(w),
    ],
)
def test_other_operators_refuse_packed_weights(use_of):
    with pytest.raises(TypeError, match="uint4x2"):
        use_of(as_uint4x2(pm.zeros((4, 4), "uint8")))
    assert (pm.matrix([1.0]) + 1).item() == 2


def test_a_captured_product_is_traced_replayed_and_checked(tmp_path):
    from pumice.cli import main

    x, codes, scales, zeros = upload(normal(1, 64), *quantize(normal(8, 64)))
    step = pm.capture(lambda x: pm.relu(quantized_linear(x, codes, scales, zeros)))
    with pm.trace(path := tmp_path / "quantized.pmtrace", data=True):
        y = step(x)
    helpers.assert_close(y, pm.relu(quantized_linear(x, codes, scales, zeros)))
    product = "quantized_linear" if x.engine.device.kind == "cpu" else "vector_product"
    assert f"{product}+relu" in [launch.plan.label for launch in next(iter(step.graphs())).launches]
    for command in (["show", path], ["check", path], ["replay", path], ["diff", path, path]):
        assert not main(list(map(str, command)))
