"""bfloat16, the floats and integers of a byte or less, and the wider unsigned integers."""

import operator
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import helpers
import pumice as pm
from pumice.engine.ir.dtypes import BFLOAT16, FORMATS, rounded_to
from pumice.ml.samples import BadSample

FLOATS = [name for name, dtype in FORMATS.items() if dtype.kind == "f"]


def every_value(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    bits = (ml_dtypes.finfo if "float" in name else ml_dtypes.iinfo)(dtype).bits
    return np.arange(2**bits).astype(f"u{dtype.itemsize}").view(dtype)


def normal(values):
    """A device may flush float32's subnormal numbers."""
    return values[~((values != 0) & (np.abs(values) < 2.0**-126))]


@pytest.mark.parametrize("name", FORMATS)
def test_every_code_has_the_value_that_ml_dtypes_gives_it(name):
    with np.errstate(invalid="ignore"):
        want = (codes := every_value(name)).astype(np.float32)
        x = pm.matrix(codes)
        assert x.dtype == name
        np.testing.assert_array_equal(x.numpy(), want)
        np.testing.assert_array_equal(normal(x.astype("float32").numpy())[-len(normal(want)) :], normal(want))


@pytest.mark.parametrize("name", FLOATS)
def test_rounding_is_that_of_ml_dtypes(name):
    with np.errstate(all="ignore"):
        exact = np.unique(every_value(name).astype(np.float32))
        ties = exact[:-1] / 2 + exact[1:] / 2
        beyond = exact[np.isfinite(exact)][-1] * np.float32([1.02, 1.04, 1.07, 1.13, 1.6, 2, 1e4, -1e4, np.inf])
        values = normal(np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), beyond]))
        values = values[~np.isnan(values)] if name == "float4_e2m1fn" else values  # it has no NaN
        values = values[~(np.abs(values) < 2.0**-125)] if name == "float8_e8m0fnu" else values  # and this no zero
        want = values.astype(getattr(ml_dtypes, name)).astype(np.float32)
    np.testing.assert_array_equal(rounded_to(values, FORMATS[name]), want)
    for count in (len(values) // 4 * 4, len(values) // 2 * 2 - 1):  # stored four at a time, and singly
        np.testing.assert_array_equal(pm.matrix(values[-count:]).astype(name).numpy(), want[-count:])


@pytest.mark.parametrize("name", ["int16", "uint16", "uint32", "uint64"])
def test_integers_compute_as_numpys_do(name):
    limits = np.iinfo(name)
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 37), name, endpoint=True)
    b[::3] = b[::3] % 7 + 1
    functions = [getattr(operator, one) for one in ["add", "sub", "mul", "floordiv", "mod", "lt", "xor"]]

    def everything(x, y):
        return *(f(x, y) for f in functions), ~x, x.max(), x.min(), x.argmax(), x - limits.max, x.astype("int64")

    with helpers.checked():
        results = everything(x := pm.matrix(a), pm.matrix(b))
    for got, want in zip(results, everything(a, b), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(pm.sort(x)[0], np.sort(a))
    np.testing.assert_allclose(x.astype("float32"), a.astype("float32"), rtol=2e-7)


@pytest.mark.parametrize(
    "pair", ["bfloat16 float16", "bfloat16 float32", "bfloat16 int64", "int8 uint8", "int16 uint8", "int16 bool"]
)
@pytest.mark.needs
def test_promotion_is_pytorchs(pair):
    a, b = pair.split()
    want = torch.promote_types(getattr(torch, a), getattr(torch, b))
    assert f"torch.{(pm.ones(2, a) + pm.ones(2, b)).dtype}" == str(want)


def test_what_cannot_be_computed_says_what_to_convert():
    with pytest.raises(TypeError, match="no integer dtype holds int64 and uint64"):
        pm.ones(2, "int64") + pm.ones(2, "uint64")
    with pytest.raises(TypeError, match="16 bits or more, not float8_e5m2"):
        pm.softmax(pm.ones(2, "float8_e5m2"), 0)


def test_bfloat16_comes_from_a_tensor_and_survives_a_pickle():
    tensor = torch.linspace(-3e30, 1e38, 7).bfloat16()
    x = pickle.loads(pickle.dumps(pm.matrix(tensor)))
    assert x.dtype is BFLOAT16 and x._view.storage.nbytes == 14
    np.testing.assert_array_equal(x.numpy(), tensor.float())
    assert pm.matrix([1.01], "bfloat16").item() == 1.0078125
    assert pm.rand(4096, dtype="bfloat16").max().item() < 1


def test_bfloat16_needs_no_feature_of_the_device():
    engine = helpers.engine_like(without=("float16", "storage8"))
    x = pm.matrix(np.arange(15.0).reshape(3, 5), "bfloat16", engine=engine)
    with helpers.checked():
        x[:, 1::2] = x[:, :2] * 2
        y = x @ x.T
    assert x[2].tolist() == [10, 20, 12, 22, 14] and y.dtype == "bfloat16"


SAMPLES = [s for s in helpers.samples() if not isinstance(s, BadSample) and any(d.dtype is None for d in s.draws())]


@pytest.mark.parametrize("sample", helpers.some(SAMPLES, 25), ids=repr)
def test_sample_in_bfloat16_matches_its_reference(sample):
    random = np.random.default_rng(0)

    def make(one):
        array = one.array(random, np.dtype("float32"))
        x = pm.Matrix(pm.default_engine().upload(array, one.order, None if one.dtype else BFLOAT16))
        x.requires_grad = one.grad and x.dtype.kind == "f"
        return x

    args, kwargs = sample.arguments(make)
    with helpers.checked():
        result = sample.function(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) else result
        if first is not None and first.requires_grad:
            first.backward(pm.matrix(random.uniform(-1, 1, first.shape), first.dtype))


def test_a_trace_of_bfloat16_replays_and_is_checked(tmp_path):
    layer, x = pm.nn.Linear(6, 4).astype("bfloat16"), pm.randn((3, 6), dtype="bfloat16")
    with pm.trace(path := tmp_path / "run.pmtrace"):
        pm.capture(lambda x: pm.gelu(layer(x)).astype("float8_e4m3fn"))(x).numpy()
        layer(x).sum().backward()
    assert layer.weight.grad.dtype == "bfloat16"
    trace = pm.Trace.load(path)
    assert trace.replay().ok and trace.check().ok


def test_a_kernel_that_stores_runs_is_not_given_a_narrow_float_to_store():
    x, w = pm.randn((1, 4, 8, 8)), pm.randn((4, 1, 3, 3))
    with helpers.checked() as checker:
        pm.capture(lambda x: pm.conv2d(x, w, groups=4).astype("float8_e5m2"))(x)
    assert checker.launches[-1].plan.label == "convert"


@pytest.mark.host
@pytest.mark.parametrize(("numbers", "dtype"), [([2**64 - 1, 2**63 + 5, 1], "uint64"), ([2**53 + 1, -2.0], "int64")])
def test_a_list_of_wide_integers_keeps_every_bit(numbers, dtype):
    assert pm.matrix(numbers, dtype).tolist() == numbers
    with pytest.raises(ValueError, match="does not fit"):
        pm.matrix([2**63, -1], dtype)
