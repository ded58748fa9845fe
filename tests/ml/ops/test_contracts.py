"""What must hold for every contract, driven by its samples."""

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.engine.hooks.context import observe
from pumice.engine.traces.checking import Checker
from pumice.ml.samples import BadSample

# Every sample runs in float32, and a share of them in the other dtypes too.
CASES = [case for case in helpers.good_samples() if case.values[1] == "float32"]
CASES += helpers.some((case for case in helpers.good_samples() if case.values[1] != "float32"), 200)


@pytest.mark.parametrize(("sample", "dtype"), CASES)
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
