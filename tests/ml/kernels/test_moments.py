"""The kernel for the statistics of channels-last images."""

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.ml.kernels import moments
from pumice.ml.ops.group_norms import whole_group_norm
from pumice.ml.samples import Sample, draw, image


@pytest.mark.parametrize(
    ("sample", "dtype", "dispatches"),
    [
        (Sample(pm.group_norm, image(2, 40, 7, 9), 4, draw(40), draw(40)), "float32", 1),
        (Sample(pm.group_norm, image(1, 21, 30, 31), 3), "float16", 2),
        (Sample(pm.instance_norm, image(2, 8, 40, 41, low=10, high=11, grad=False)), "float64", 2),
        (Sample(pm.batch_norm, image(3, 12, 5, 7), None, None, training=True), "float32", 1),
    ],
    ids=repr,
)
def test_in_one_part_and_in_several(sample, dtype, dispatches, monkeypatch):
    monkeypatch.setattr(moments, "_ALONE_BYTES", 16 << 10)
    launch = helpers.check(sample, dtype, helpers.engine_like("discrete")).checker.launches[0]
    assert helpers.kernels_of(launch.plan) == ["moments"] * dispatches


@pytest.mark.parametrize(
    ("x", "groups", "dtype", "dispatches"),
    [((2, 40, 13, 15), 4, "float16", 1), ((1, 21, 35, 27), 3, "float32", 2), ((1, 8, 50, 31), 8, "float64", 2)],
)
def test_the_last_dispatch_standardizes_too(x, groups, dtype, dispatches, monkeypatch):
    monkeypatch.setattr(moments, "_REPEATED_BYTES", 16 << 10)
    sample = Sample(whole_group_norm, image(*x, grad=False), groups, *[draw(x[1], grad=False)] * 2)
    (launch,) = helpers.check(sample, dtype, helpers.engine_like("discrete")).checker.launches
    assert helpers.kernels_of(launch.plan) == ["moments"] * dispatches


@pytest.mark.parametrize("norm", [pm.group_norm, whole_group_norm])
def test_a_large_mean_or_an_outlier_costs_no_accuracy(norm, use):
    use(helpers.engine_like("discrete"))
    values = np.random.default_rng(0).normal(1e4, 1, (1, 64, 64, 8)).astype("float32")
    values[0, 32, 0, :4], values[..., 6:] = 1e6, 3.3
    with helpers.checked():
        y = norm(pm.matrix(values).permute(0, 3, 1, 2), 4).numpy()
    assert not y[0, 6:].any()
