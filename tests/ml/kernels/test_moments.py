"""The kernel for the statistics of channels-last images."""

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.ml.kernels import moments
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


def test_a_large_mean_or_an_outlier_costs_no_accuracy(use):
    use(helpers.engine_like("discrete"))
    values = np.random.default_rng(0).normal(1e4, 1, (1, 64, 64, 8)).astype("float32")
    values[0, 32, 0, :4], values[..., 6:] = 1e6, 3.3
    with helpers.checked():
        y = pm.group_norm(pm.matrix(values).permute(0, 3, 1, 2), 4).numpy()
    assert not y[0, 6:].any()
