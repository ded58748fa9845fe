"""Under capture, a convolution reads the inputs of a concat where they are."""

import pytest
from images import images, launches, weights

import helpers
import pumice as pm
from pumice.engine.ir.fused import MAX_PARTS, Fused, Part
from pumice.engine.ir.spec import FLOAT32, Spec
from pumice.ml.kernels import winograd_fused
from pumice.ml.ops.arithmetic import Add


@pytest.mark.parametrize("way", ["staged", "fused"])
@pytest.mark.parametrize("widths", [(8, 24), (16, 8, 8, 24, 8, 8)])
def test_winograd_reads_the_pieces(engine, widths, way):
    w, fuses = weights(32, sum(widths), 3, 3), way == "fused" and winograd_fused.can_run(engine.device, sum(widths))
    with helpers.forced("conv3x3/winograd/" + ("fused" if fuses else "staged")):
        found = launches(lambda *xs: pm.relu(pm.conv2d(pm.concat(xs, 1), w, padding=1)), *images(widths, size=(15, 18)))
    assert list(found) == ["concat+conv2d+relu"]
    assert found["concat+conv2d+relu"][0] == ("winograd_fused" if fuses else "winograd_in")


@pytest.mark.needs
@pytest.mark.parametrize(
    ("widths", "operator", "kernel"),
    [((8, 24, 8), pm.conv2d, (3, 3)), ((16, 32), pm.conv2d, (1, 1)), ((8, 8, 16, 8), pm.conv_transpose1d, (3,))],
)
def test_the_patch_kernel_reads_the_pieces(engine, widths, operator, kernel):
    w = weights(sum(widths), sum(widths), *kernel, dtype="float16")
    xs = images(widths, "float16", (9, 18)[-len(kernel) :])
    can_run = "cooperative_matrix" in engine.device.features
    with helpers.forced(*["conv/patch"] * can_run):
        (kernels,) = launches(lambda *xs: operator(pm.concat(xs, 1), w, padding=kernel[0] // 2), *xs).values()
    assert kernels[0] == ("gemm_patch" if can_run else "concat")


def test_other_kernels_join_the_pieces_first():
    w, (a, b) = weights(5, 24, 3, 3), images((8, 8))
    found = launches(lambda a, b: pm.conv2d(pm.concat([a, b, a], 1), w, stride=2), a, b)
    assert found["concat+conv2d"][0] == "concat"


@pytest.mark.host
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, w: pm.conv2d(joined := pm.concat([a, b], 1), w) + joined,
        lambda a, b, w: pm.conv2d(pm.concat([a, b], 1)[..., 1:], w),
        lambda a, b, w: pm.conv2d(pm.concat([a, b], 2), w[:, :8]),
        lambda a, b, w: pm.conv2d(pm.concat([a[:, :3], b, a[:, 3:]], 1), w),
        lambda a, b, w: pm.conv2d(pm.concat([a, b], 1), w[:, :8], groups=2),
        lambda a, b, w: pm.conv2d((pm.concat([own := a * 1, b], 1), own[0].copy_(b[0]))[0], w) + own.sum(),
    ],
    ids=["read twice", "sliced", "along the height", "ragged", "grouped", "a piece is written"],
)
def test_a_concat_that_cannot_be_skipped_runs(function):
    assert "concat" in launches(function, *images((8, 8)), weights(16, 16, 1, 1))


@pytest.mark.host
def test_a_trace_with_a_fused_concat_checks_and_replays(tmp_path):
    w, path = weights(4, 16, 1, 1), tmp_path / "run.pmtrace"
    with pm.trace(path):
        pm.capture(lambda *xs: pm.conv2d(pm.concat(xs, 1), w) * 2)(*images((8, 8)))
    trace = pm.Trace.load(path)
    assert [dispatch.contract for dispatch in trace if dispatch.contract != "copy"] == ["concat", "conv2d", "mul"]
    assert trace.check().ok and trace.replay().ok


@pytest.mark.host
def test_only_a_concat_may_take_a_traces_group_past_the_usual_length():
    def chain(length):
        return Fused(tuple(Part(Add((None, None)), (i, i)) for i in range(length)))

    inputs = [Spec.dense((4,), FLOAT32)]
    assert chain(MAX_PARTS + 1).is_possible(inputs) and not chain(MAX_PARTS + 2).is_possible(inputs)
