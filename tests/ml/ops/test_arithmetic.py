"""Exact values that tolerances would not notice."""

import operator

import numpy as np
import pytest

import pumice as pm


def test_whole_quotients_are_exact():
    divisors, quotients = np.arange(1, 300, dtype="float32")[:, None], np.arange(-40, 40, dtype="float32")
    got = pm.matrix(divisors * quotients) / pm.matrix(divisors)
    np.testing.assert_array_equal(got.numpy(), np.broadcast_to(quotients, got.shape))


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
