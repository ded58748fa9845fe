"""Channels-last operands, and what a captured function of them launches, for the tests of convolutional graphs."""

import numpy as np

import helpers
import pumice as pm


def images(widths, dtype="float32", size=(9, 18), batch=2):
    random = np.random.default_rng(0)
    arrays = [random.uniform(-1, 1, (batch, *size, width)).astype(dtype) for width in widths]
    return [pm.matrix(array).permute(0, -1, *range(1, array.ndim - 1)) for array in arrays]


def weights(*shape, dtype="float32"):
    return pm.matrix(np.random.default_rng([1, *shape]).uniform(-1, 1, shape).astype(dtype))


def plans(function, *inputs):
    """Those of one captured call. The results must be those of an eager call, and every launch within its bound."""
    captured = pm.capture(function)
    with helpers.checked():
        got = captured(*inputs)
    for one, want in zip(*((y if isinstance(y, tuple) else (y,)) for y in (got, function(*inputs))), strict=True):
        helpers.assert_close(one.numpy(), want.numpy())
    return [launch.plan for launch in list(captured.graphs())[-1].launches if launch.semantics]


def labels(function, *inputs):
    return [plan.label for plan in plans(function, *inputs)]


def launches(function, *inputs):
    """Each launch's label and kernels."""
    return {plan.label: helpers.kernels_of(plan) for plan in plans(function, *inputs)}


def agree_at_every_size(function, widths, sizes=((6, 4), (8, 6), (10, 14), (4, 12))):
    """Returns the labels of the executable for any size."""
    captured = pm.capture(function)
    for size in sizes:
        inputs = images(widths, size=size)
        helpers.assert_close(captured(*inputs).numpy(), function(*inputs).numpy())
    (_, dynamic) = captured.graphs()
    return [launch.plan.label for launch in dynamic.launches if launch.semantics]
