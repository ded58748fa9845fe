"""A fused kernel may compute in a dtype that none of its tensors has."""

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.engine.ir.fused import Fused, Part
from pumice.ml.core.matrix import Matrix

ROOTS = {
    "alone": lambda x, w: x,
    "after a convolution": lambda x, w: pm.conv2d(x, w, padding=1),
    "after a depthwise convolution": lambda x, w: pm.conv2d(x, w[:, :1], padding=1, groups=16),
    "after a product": lambda x, w: x.reshape(-1, 16) @ w[:, :, 0, 0],
}


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("dtype", ["float64", "float16", "int64", "int32", "uint8", "bool"])
def test_a_dtype_that_is_only_inside_a_kernel(dtype, root):
    def function(x, w):
        return (abs(ROOTS[root](x, w)).astype(dtype) * 3 + 1).astype("float32")

    random = np.random.default_rng(0)
    x, w = (pm.matrix(random.integers(-1, 2, shape), "float32") for shape in ((1, 16, 4, 5), (16, 16, 3, 3)))
    with helpers.checked() as checker:
        got = pm.capture(function)(x, w)
    assert got.tolist() == function(x, w).tolist()
    assert not [spec for one in checker.launches for spec in one.plan.outputs if spec.dtype == dtype]


@pytest.mark.needs
@pytest.mark.parametrize("root", ROOTS)
def test_float64_inside_a_kernel_keeps_its_range_and_precision(root):
    def function(x, w):
        wide = ROOTS[root](x, w).astype("float64")
        return (pm.log(pm.exp(wide * 0 + 200)) + ((wide * 0 + 1e12) + 0.25 - 1e12)).astype("float32")

    got = pm.capture(function)(pm.ones((1, 16, 4, 5)), pm.ones((16, 16, 3, 3)))
    assert set(got.numpy().flat) == {200.25}


@pytest.mark.needs
@pytest.mark.parametrize("root", ["after a convolution", "after a depthwise convolution"])
def test_float64_inside_an_epilogue(root, engine):
    x, w = pm.ones((1, 16, 4, 5)), pm.ones((16, 16, 3, 3))
    with helpers.checked() as checker:
        want = pm.log(ROOTS[root](x, w).astype("float64") * 1e300).astype("float32")
        first, *rest = (one for one in checker.launches if one.semantics)
        parts = [Part(one.plan.contract, (2 + i,)) for i, one in enumerate(rest)]
        (got,) = engine.run(Fused((Part(first.plan.contract, (0, 1)), *parts)), first.inputs)
    helpers.assert_close(Matrix(got), want.numpy())


@pytest.mark.needs
@pytest.mark.parametrize("outer", ["float32", "float16", "int32", "bool"])
def test_float64_between_other_dtypes(outer):
    x = pm.matrix([0, 1, 1], outer)
    assert pm.capture(lambda x: x.astype("float64") * 1e300 > 1e299)(x).tolist() == [False, True, True]
