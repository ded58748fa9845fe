"""Copies that only reorder rows become a table, with the same result."""

import functools
import random

import numpy as np
import pytest
from graphs import launches

import helpers
import pumice as pm

pytestmark = pytest.mark.host
WIDTH = 16


def rolled(x, axis):
    return pm.concat([x[(slice(None),) * axis + (part,)] for part in (slice(1, None), slice(1))], axis)


def merged_patches(x):
    return pm.concat([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1)


@functools.cache
def weight(width):
    return pm.matrix(np.linspace(-1, 2, width, dtype="float32"))


def norm(x):
    return pm.layer_norm(x, x.shape[-1:], *[weight(x.shape[-1])] * 2)


def labels(fn, *shape):
    fast, x = pm.capture(fn), pm.randn(shape)
    want = fn(x).numpy()
    with helpers.checked():
        helpers.assert_close(fast(x), want)
    return [launch.plan.label for launch in launches(fast)]


@pytest.mark.parametrize(
    ("fn", "wanted"),
    [
        (lambda x: rolled(rolled(norm(x), 1), 2), ["moved_norm"]),
        (lambda x: rolled(pm.pad(norm(x), (0, 0, 0, 2, 0, 1)), 2), ["moved_norm"]),
        (lambda x: rolled(pm.rms_norm(x, (WIDTH,)), 1), ["moved_norm"]),
        (lambda x: norm(merged_patches(x)), ["moved_norm"]),
        (lambda x: rolled(rolled(x, 1), 2) + x, ["move_rows+add"]),
        (lambda x: norm(pm.pad(x, (0, 0, 0, 2))), ["pad", "layer_norm"]),  # a row of zeros becomes the bias
        (lambda x: rolled(rolled(x, 3), 1), ["concat", "concat"]),
    ],
)
def test_the_copies_are_read_through(fn, wanted):
    assert labels(fn, 2, 4, 6, WIDTH) == wanted


STEPS = [
    lambda x: rolled(x, 1),
    lambda x: rolled(x, 2),
    lambda x: x.transpose(1, 2).contiguous(),
    lambda x: x.transpose(0, 2),
    lambda x: pm.pad(x, (0, 0, 1, 1)),
    lambda x: pm.pad(x, (0, 0, 1, 0), value=2.0),
    lambda x: pm.concat([x, x.flip(1)], 0),
    lambda x: pm.concat([x, -x], 1),
    lambda x: x[:, ::2].clone(),
    lambda x: x.clone().copy_(x.flip(2)),
    norm,
]


@pytest.mark.parametrize("seed", helpers.some(range(200), 12))
def test_drawn_chains(seed):
    steps = random.Random(seed).choices(STEPS, k=4)

    def fn(x):
        for step in steps:
            x = step(x)
        return x * 2

    labels(fn, 2, 3, 4, WIDTH)
