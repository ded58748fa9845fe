"""Faults planted in a driver's optional paths. The result must stay right, and the next start must not check again."""

import dataclasses
import logging

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.engine.ir.spec import FLOAT16, Spec
from pumice.engine.runtime import timing, trial
from pumice.engine.vulkan import verdicts
from pumice.ml.ops.integer_products import integer_matmul
from pumice.ml.ops.products import Linear
from pumice.shaders import kernel

pytestmark = pytest.mark.needs

SHUFFLE = "subgroupShuffleXor(totals[k], 1u << level)"
X = np.random.default_rng(0).standard_normal((300, 512)).astype(np.float32)


@pytest.fixture(autouse=True)
def first_use(monkeypatch, tmp_path):
    """The check is on and has no verdicts yet. Compiled kernels are still shared with the other tests."""
    path = verdicts.cache._path
    monkeypatch.setenv("PUMICE_SELF_CHECK", "1")
    monkeypatch.setattr(
        verdicts.cache,
        "_path",
        lambda kind, key: tmp_path / path(kind, key).name if kind == "verdicts" else path(kind, key),
    )


@pytest.fixture
def plant(monkeypatch):
    def plant(file, right, wrong):
        read = kernel.read_source
        assert right in read(file)
        monkeypatch.setattr(
            kernel, "read_source", lambda name: read(name).replace(right, wrong) if name == file else read(name)
        )

    return plant


def gpu(feature="subgroup_operations"):
    device = pm.devices()[pm.default_engine().device.index]
    device = dataclasses.replace(device, kind="discrete", features=device.features | device.emulated)
    if feature not in device.features and not device.verdicts:
        pytest.skip(f"the device lacks {feature}")
    return pm.Engine(device)


def outcomes(engine):
    return {one.path.split()[0]: one.outcome for one in engine.device.verdicts.values() if one.feature}


def assert_right_softmax(call=lambda x: pm.softmax(x, -1)):
    helpers.assert_close(call(pm.matrix(X)).numpy(), np.exp(X) / np.exp(X).sum(-1, keepdims=True))


def test_a_sound_driver_keeps_its_features_and_a_warm_start_checks_nothing(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "pumice")
    with gpu() as engine:
        before = engine.device.features
        assert_right_softmax()
        assert (engine.device.features, outcomes(engine)["rows"]) == (before, "passed")
        assert set(outcomes(engine)) == {"nan_probe", "rows"}  # Nothing else has been needed.
    assert " in rows SUBGROUP" in caplog.text
    tried = []
    monkeypatch.setattr(trial, "make_plan", lambda *given: tried.append(given))
    with gpu():
        assert_right_softmax()
    assert not tried


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [("totals[k]", "wrong"), ("no_such_function()", "failed")],
)
@pytest.mark.parametrize("captured", [False, True])
def test_a_broken_subgroup_operation_is_left_out(plant, caplog, fault, outcome, captured):
    caplog.set_level(logging.WARNING, "pumice")
    plant("rows.comp", SHUFFLE, fault)
    for _ in range(2):
        with gpu() as engine:
            assert_right_softmax((pm.capture if captured else lambda f: f)(lambda x: pm.softmax(x, -1)))
            assert outcomes(engine)["rows"] == outcome
            assert not engine.device.features & {one.feature for one in engine.device.verdicts.values() if one.is_bad}
    assert caplog.text.count("so it is left out") == 1


def test_wrong_matrices_are_left_out_with_what_builds_on_them(plant):
    plant("fragments.glsl", "#extension GL_KHR_memory", "#define coopMatMulAdd(a, b, c) c\n#extension GL_KHR_memory")
    plant(
        "matmul_workgroup.comp",
        "#extension GL_KHR_memory",
        "#define coopMatMulAdd(a, b, c) c\n#extension GL_KHR_memory",
    )
    a = X[:64, :64].astype(np.float16)
    with gpu("cooperative_matrix") as engine:
        helpers.assert_close((pm.matrix(a) @ pm.matrix(a)).numpy(), a.astype(float) @ a.astype(float))
        assert outcomes(engine)["matmul_tiled"] == "wrong"
        assert not [name for name in engine.device.features if "cooperative" in name]


def test_wrong_integer_products_fall_back_one_feature_at_a_time(plant):
    plant("integer_product.comp", "dotPacked4x8EXT(int(a), int(b))", "int(dotPacked4x8EXT(a, b))")  # as if unsigned
    plant("integer_product.comp", "#define Sums ", "#define coopMatMulAdd(a, b, c) c\n#define Sums ")
    a, zero = (X[:64, :64] * 30).astype(np.int8), np.int8(0)
    with gpu("integer_dot_product") as engine:
        got = integer_matmul(*map(pm.matrix, (a, a, zero, zero))).numpy()
        np.testing.assert_array_equal(got, a.astype(np.int32) @ a)
        assert not engine.device.features & {"integer_dot_product", "cooperative_matrix_int8"}
        assert ("cooperative_matrix" in engine.device.features) == bool(engine.device.fragment)


def test_a_far_slower_path_is_left_out_but_not_for_one_bad_race(monkeypatch):
    races = iter([[1e-1], [1e-1, 1e-4], [1e-4, 1e-4], [1e-1], *[[1e-1, 1e-4]] * 3])
    monkeypatch.setattr(timing, "race", lambda *_: next(races))
    with gpu() as engine:
        assert_right_softmax()
        assert outcomes(engine) == {"nan_probe": "passed", "rows": "slow"}


def test_a_driver_that_folds_isnan_gets_tests_of_bits(plant):
    plant("portability.glsl", "#ifndef PRESERVED", "#ifdef PRESERVED\n#define isnan(a) false\n#else")
    with gpu("nan_preservation") as engine:
        for dtype in helpers.present("float32", "float64"):
            x = np.array([np.nan, np.inf, -np.inf, 1], dtype)
            assert pm.isnan(pm.matrix(x)).numpy().tolist() == np.isnan(x).tolist()
            assert pm.isinf(pm.matrix(x)).numpy().tolist() == np.isinf(x).tolist()
        assert outcomes(engine) == {"nan_probe": "wrong"}


def test_a_new_driver_version_is_checked_again(plant):
    plant("rows.comp", SHUFFLE, "totals[k]")
    with gpu():
        assert_right_softmax()
    device = pm.default_engine().device
    with pm.Engine(device) as same, pm.Engine(dataclasses.replace(device, key="a later build")) as updated:
        assert same.device.features < updated.device.features == device.features


def test_a_trace_has_the_verdicts_of_its_own_run_and_of_earlier_ones(plant, tmp_path):
    plant("rows.comp", SHUFFLE, "totals[k]")
    for run in ("first", "later"):
        with gpu(), pm.trace(path := tmp_path / f"{run}.pmtrace"):
            (pm.matrix(X) + 1).numpy()
            assert_right_softmax()
        assert [verdict.outcome for _, verdict in pm.Trace.load(path).verdicts] == ["passed", "wrong"]
        assert len(pm.Trace.load(path).devices) == 1  # The check's own engine is no part of it.


def test_a_check_that_cannot_run_is_not_held_against_the_driver(monkeypatch):
    def no_room(*_):
        raise pm.OutOfMemoryError("no room")

    monkeypatch.setattr(trial.Trial, "judge", no_room)
    with gpu() as engine:
        assert_right_softmax()
        assert "subgroup_operations" in engine.device.features
        assert not verdicts.load_verdicts(engine.device.key)


def test_a_path_that_took_the_process_down_twice_is_left_out(monkeypatch):
    key, now = pm.default_engine().device.key, verdicts.time.time()
    unfinished = []
    for ago in (200, 199, 100):  # The first two are workers that started together.
        with monkeypatch.context() as earlier:
            earlier.setattr(verdicts.time, "time", lambda ago=ago: now - ago)
            unfinished.append(verdicts.attempt(key, "nan_probe"))
            assert not unfinished[-1].__enter__()
    with gpu("nan_preservation") as engine:
        assert pm.isnan(pm.matrix([np.nan])).numpy().all()
        assert outcomes(engine) == {"nan_probe": "crashed"}


def test_the_trial_of_a_large_operator_is_tiny(monkeypatch):
    sizes = []
    monkeypatch.setattr(trial.Trial, "judge", lambda self, _: sizes.append(self.optional.bytes) or ("passed", ""))
    with gpu("cooperative_matrix") as engine:
        specs = [Spec.dense(shape, FLOAT16) for shape in ((32, 197, 768), (3072, 768))]
        engine.plan(Linear(), specs)
        assert len(sizes) == 2
        assert max(sizes) < 1 << 19


def test_only_the_defines_around_an_extension_tell_paths_apart():
    assert kernel.KernelVariant("map", (("FLOAT16", "1"),)).optional_path() is None
    assert kernel.KernelVariant("rows", (("THREADS", "64"),)).optional_path() == "rows"
    assert kernel.KernelVariant("rows", (("THREADS", "64"), ("SUBGROUP", "8"))).optional_path() == "rows SUBGROUP=8"
