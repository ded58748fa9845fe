"""The helpers that other tests rely on can fail."""

import os

import pytest

import helpers
import pumice as pm

pytestmark = pytest.mark.host


@pytest.mark.parametrize("variant", ["conv/drect", "cnv/direct", "conv/dir", "conv3x3/winograd"])
def test_forced_fails_for_a_variant_that_is_misspelt_or_cannot_run(variant, engine):
    with pytest.raises(AssertionError, match=f"never taken.*'{variant}'"), helpers.forced("conv/direct", variant):
        pm.conv2d(pm.ones((1, 3, 4, 4)), pm.ones((5, 3, 2, 2)))
    assert not engine.tuning.forced


def test_each_seed_samples_its_own_cases(monkeypatch):
    def sampled(seed):
        monkeypatch.setattr(helpers, "SEED", seed)
        return helpers.some(range(240), 16)

    monkeypatch.setattr(helpers, "FULL", False)
    assert sampled("a") == sampled("a") != sampled("b")


def test_the_seed_comes_from_the_environment_or_else_needs_no_git(tmp_path):
    assert os.environ["PUMICE_TEST_SEED"] == helpers.SEED  # which the workers of pytest-xdist inherit
    assert helpers.choose_seed({"PUMICE_TEST_SEED": "abc"}, tmp_path) == "abc"
    seeds = []
    for text in ("first", "second"):
        (tmp_path / "test_something.py").write_text(text)
        seeds.append(helpers.choose_seed({"PATH": str(tmp_path)}, tmp_path))
    assert all(seeds) and seeds[0] != seeds[1]
