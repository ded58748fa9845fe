"""Exact values that tolerances would not notice."""

import numpy as np

import pumice as pm


def test_whole_quotients_are_exact():
    divisors, quotients = np.arange(1, 300, dtype="float32")[:, None], np.arange(-40, 40, dtype="float32")
    got = pm.matrix(divisors * quotients) / pm.matrix(divisors)
    np.testing.assert_array_equal(got.numpy(), np.broadcast_to(quotients, got.shape))


def test_a_number_keeps_the_sign_of_its_zero():
    x = pm.matrix([1.0])
    assert [np.signbit((x * zero).item()) for zero in (0.0, -0.0)] == [False, True]
