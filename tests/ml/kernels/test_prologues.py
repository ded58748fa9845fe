"""Under capture, a convolution applies the pointwise work before it as it loads."""

import pytest
from images import images, labels, launches, weights

import helpers
import pumice as pm


def steered(core, engine):
    can_run = core == "shared" or "cooperative_matrix" in engine.device.features
    return helpers.forced(f"conv/{core if can_run else 'shared'}", "conv_prologue/loading")


@pytest.mark.parametrize(
    ("core", "dtype", "per_image"), [("shared", "float32", False), ("cooperative", "float16", True)]
)
def test_each_kernel_applies_it_and_the_padding_stays_zero(core, dtype, per_image, engine):
    w, shift = weights(12, 40, 1, 1, dtype=dtype), weights(40, 1, 1) + 1
    scale = weights(1 + per_image, 40, 1, 1, dtype=dtype)

    def function(x):
        return pm.conv2d(pm.relu(x * scale + shift).astype(dtype), w, padding=int(per_image)) + 1

    with steered(core, engine):
        ((label, kernels),) = launches(function, *images([40], dtype, (5, 7))).items()
    assert label.startswith("mul+add+relu+") and kernels[0] == "gemm_tiled"


@pytest.mark.needs
def test_a_depthwise_convolution_needs_no_conversion():
    w = weights(8, 1, 3, 3, dtype="float16")
    found = launches(lambda x: pm.conv2d(x.astype("float16"), w, groups=8), *images([8]))
    assert list(found) == ["convert+conv2d"] and len(found["convert+conv2d"]) == 1


@pytest.mark.host
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: pm.conv2d(pm.relu(pm.conv2d(x, w)), w), ["conv2d+relu", "conv2d"]),
        (lambda x, w: pm.conv2d(y := pm.relu(x), w) + y, ["relu", "conv2d+add"]),
        (lambda x, w: pm.conv2d(x * x.flip(3), w), ["mul", "conv2d"]),
        (lambda x, w: pm.conv2d(pm.relu(x), w) + x, ["relu+conv2d+add"]),
        (lambda x, w: (y := pm.relu(own := x * 1), own[0].copy_(x[1]), pm.conv2d(y, w) + own)[2], None),
    ],
)
def test_what_becomes_a_prologue(function, expected):
    found = labels(function, *images([8]), weights(8, 8, 1, 1))
    assert expected is None or found == expected


@pytest.mark.host
def test_a_trace_checks_and_replays(tmp_path):
    w, scale = weights(4, 8, 1, 1), weights(8, 1, 1)
    with pm.trace(path := tmp_path / "run.pmtrace"):
        pm.capture(lambda x: pm.conv2d(pm.relu(x * scale), w) * 2)(*images([8]))
    trace = pm.Trace.load(path)
    assert {dispatch.group.name for dispatch in trace if dispatch.contract != "copy"} == {"mul+relu+conv2d+mul"}
    assert trace.check().ok and trace.replay().ok
