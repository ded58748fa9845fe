"""Exact values that tolerances would not notice."""

import operator

import numpy as np
import pytest

import pumice as pm
from pumice.ml.ops import trigonometry
from pumice.ml.torch.aten.elementwise import atan2


def test_whole_quotients_are_exact():
    divisors, quotients = np.arange(1, 300, dtype="float32")[:, None], np.arange(-40, 40, dtype="float32")
    got = pm.matrix(divisors * quotients) / pm.matrix(divisors)
    np.testing.assert_array_equal(got.numpy(), np.broadcast_to(quotients, got.shape))


@pytest.mark.parametrize("combine", [operator.and_, operator.or_, operator.xor])
@pytest.mark.parametrize(("number", "values"), [(True, [True, False]), (6, [3, -5, 12])])
def test_a_number_may_stand_left_of_a_bitwise_operator(combine, number, values):
    got, want = combine(number, pm.matrix(values)).numpy(), combine(number, np.array(values))
    np.testing.assert_array_equal(got, want, strict=True)


def test_in_searches_every_element_and_plus_changes_nothing():
    x = pm.matrix([[1.0, 2.0], [3.0, float("nan")]])
    assert [value in x for value in (3, 2.5, float("nan"), pm.matrix(2.0))] == [True, False, False, True]
    assert 0 not in pm.zeros((0, 2)) and +x is x


def test_angles_and_roots_of_signed_zeros_and_infinities():
    x = np.float32([-0.0, 0.0, -1, 1, -np.inf, np.inf])
    y, across = np.meshgrid(x, x)
    np.testing.assert_allclose(atan2(pm.matrix(y), pm.matrix(across)).numpy(), np.arctan2(y, across), atol=1e-6)
    for ours, theirs in (
        (trigonometry.atan, np.arctan),
        (trigonometry.asin, np.arcsin),
        (trigonometry.acos, np.arccos),
    ):
        np.testing.assert_allclose(ours(pm.matrix(x[:4])).numpy(), theirs(x[:4]), atol=1e-6)
    assert pm.rsqrt(pm.matrix(x[:2])).tolist() == [-np.inf, np.inf]


def test_a_number_keeps_the_sign_of_its_zero():
    x = pm.matrix([1.0])
    assert [np.signbit((x * zero).item()) for zero in (0.0, -0.0)] == [False, True]


@pytest.mark.host
@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod, operator.ifloordiv, operator.imod])
def test_integers_divided_by_the_number_zero_are_refused(divide):
    x = pm.matrix([1, 2])
    with pytest.raises(ZeroDivisionError, match="int64 cannot be divided by zero"):
        divide(x, 0)
    assert x.tolist() == [1, 2] and divide(0, x).tolist() == [0, 0]


@pytest.mark.host
@pytest.mark.parametrize("flat", [pm.floor, pm.sign, lambda x: x**0])
def test_a_flat_function_gives_zeros_for_an_infinite_gradient(flat):
    x = pm.matrix([0.5, 2.5], requires_grad=True)
    flat(x).backward(pm.full(2, float("inf")))
    assert x.grad.tolist() == [0, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_an_angle_of_any_size_keeps_its_digits(name, dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.exp2(np.concatenate([random.uniform(10, 30, 500), random.uniform(30, info.maxexp - 1, 500)]))
    near_zeros = np.arange(5000, 500_000, 997) * (np.pi / 2)
    x = np.concatenate([sizes, -sizes, near_zeros, [info.max, 8192, 8193, np.inf, np.nan]]).astype(dtype)
    with np.errstate(invalid="ignore"):
        wanted = getattr(np, name)(x.astype("float64"))
    np.testing.assert_allclose(getattr(pm, name)(pm.matrix(x)).numpy(), wanted, rtol=8 * info.eps)
