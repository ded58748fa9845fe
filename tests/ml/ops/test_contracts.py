"""What must hold for every contract, driven by its samples."""

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.engine.hooks.context import observe
from pumice.engine.traces.checking import Checker
from pumice.ml.samples import BadSample


@pytest.mark.parametrize(("sample", "dtype"), list(helpers.good_samples()))
def test_sample_matches_its_reference_and_pytorch(sample, dtype):
    helpers.check(sample, dtype)


@pytest.mark.parametrize("sample", [s for s in helpers.samples() if isinstance(s, BadSample)], ids=repr)
def test_bad_sample_is_refused_before_anything_is_recorded(sample):
    random = np.random.default_rng(0)
    args, kwargs = sample.arguments(lambda one: pm.matrix(one.array(random, np.dtype("float32"))))
    with observe(Checker()) as checker, pytest.raises(sample.error, match=sample.says):
        sample.function(*args, **kwargs)
    assert not checker.launches
    assert (pm.matrix([1.0]) + 1).item() == 2
