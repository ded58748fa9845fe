"""The ways that kernels take on a device with few registers. scripts/check-vendors has the real compilers' counts."""

import dataclasses

import pytest
from images import images, launches, weights

import helpers
import pumice as pm
from pumice.engine.ir.spec import FLOAT32
from pumice.ml.samples import Sample, draw, image
from pumice.tracing.selfcheck import run_fused

pytestmark = pytest.mark.host


def small_gpu(registers=128):
    device = dataclasses.replace(pm.default_engine().device, vendor="Apple", kind="integrated", registers=registers)
    engine = pm.Engine(device)
    engine.red_zone = helpers.RED_ZONE
    return engine


def defines_of(checker):
    dispatches = (one for launch in checker.launches for one in launch.plan.dispatches)
    return {one.kernel.name: dict(one.kernel.defines) for one in dispatches}


@pytest.mark.parametrize(("registers", "first"), [(128, "map"), (256, "gemm_tiled")])
def test_a_prologue_that_would_spill_runs_apart(registers, first):
    with small_gpu(registers):
        w, (mean, scale, shift) = weights(64, 32, 1, 1), (weights(32, 1, 1) + n for n in range(3))
        with helpers.forced("conv/shared/64x64x16-8x4-slices1"):
            (kernels,) = launches(lambda x: pm.conv2d((x - mean) * scale + shift, w), *images([32])).values()
    assert kernels[0] == first


@pytest.mark.parametrize(("kernel", "forward"), [((1, 29), "depthwise"), ((2, 23), "depthwise_rows")])
def test_a_wide_depthwise_filter_loads_late_and_sums_its_gradient_in_bands(kernel, forward):
    sample = Sample(pm.conv2d, image(2, 6, 3, 40), draw(6, 1, *kernel), draw(6), 1, (0, 3), 1, 6)
    with small_gpu() as engine:
        defines = defines_of(helpers.check(sample, "float32", engine).checker)
    assert defines[forward]["LOADS_LATE"] == "1" and int(defines["depthwise_weights"]["TAPS_X"]) <= 14


@pytest.mark.parametrize(
    "sample",
    [
        Sample(pm.conv2d, draw(2, 6, 7, 9), draw(6, 1, 5, 5), draw(6), 1, 2, 1, 6),
        Sample(pm.conv2d, draw(1, 3, 9, 12), draw(6, 1, 5, 5), draw(6), 2, 2, 1, 3),
    ],
    ids=["one channel out", "strided, with two"],
)
def test_a_plain_depthwise_filter_that_does_not_fit_keeps_its_layout(sample):
    with small_gpu(64) as engine:
        outcome = helpers.check(sample, "float32", engine)
        assert outcome.results[0]._spec.is_contiguous and "depthwise_sliding" not in defines_of(outcome.checker)
        helpers.assert_no_findings(fused := run_fused(sample, FLOAT32, engine))
    assert any(defines.get("Y_PLAIN") == "1" for defines in defines_of(fused).values())
