"""check names the dispatch whose kernel was broken, inside a whole network, and no other."""

from unittest import mock

import faults
import numpy as np
import pytest

import pumice as pm
from benchmarks import networks
from pumice.engine.ir.contract import CONTRACTS


def test_off_by_one_edge_is_named_with_its_kernel_module_and_line(faulty, cli):
    status, report = cli("check", faulty.path, "--json")
    (finding,) = report["wrong"]
    place = finding["members"][0]
    assert (status, report["first_wrong"], report["first_non_finite"]) == (1, finding, None)
    assert (place["contract"], place["module"]) == ("conv2d", "Net.layers.1.conv1")
    assert (place["file"], place["text"]) == ("faults.py", "y = self.conv1(x)")
    assert any(name.startswith("gemm") for name in finding["kernels"])
    assert finding["variants"][0].startswith("conv/")
    text = cli("check", faulty.path)[1]
    assert f"First wrong: #{finding['dispatch']} conv2d" in text
    assert f"faults.py:{place['line']}" in text


@pytest.mark.needs
def test_float16_overflow_is_the_first_wrong_and_the_first_infinity(tmp_path):
    def run():
        model = faults.Net().eval().half()
        return faults.record(tmp_path / "t", model, faults.photos(64, "float16", high=8000))

    with pm.no_grad():
        assert run().check().ok
        with faults.half_sum():
            trace = run()
    report = trace.check()
    (mean,) = [one for one in trace if one.contract == "mean"]
    assert report.first_wrong.dispatch == report.first_non_finite.dispatch == mean.index < len(trace) - 1


def test_wrong_fused_epilogue_is_found_in_the_graph_and_not_in_eager_calls(tmp_path):
    with faults.residual_by_channel(), pm.no_grad():
        model, x = faults.Net().eval(), faults.photos()
        eager = faults.record(tmp_path / "eager", model, x)
        captured = faults.record(tmp_path / "captured", pm.capture(model), x)
        findings = captured.check().first_wrong, captured.replay(reference=True).findings[0]
    assert eager.check().ok
    for finding in findings:
        assert (finding.culprit.contract, finding.culprit.text) == ("add", "return pm.relu(y + skipped)")
        assert f"#{finding.culprit.dispatch} add, fused in #{finding.dispatch} conv2d+add+relu" in next(
            finding.lines("")
        )
    report = captured.check()  # with kernels that do not repeat the fault
    first, second = report.wrong
    assert first.culprit is None and "check on a device that repeats the fault" in str(report)
    assert (first.contract, first.members[0].module) == ("conv2d+add+relu", "Net.layers.0.conv2")
    assert second.members[0].module == "Net.layers.1.conv2"


def test_wrong_weight_gradient_is_named_with_its_forward(tmp_path):
    with faults.edge("WEIGHT_GRADIENT != 0 && STRIDE_X == 2 && KERNEL_X == 3"):
        step = pm.capture(faults.trainer(faults.Net()))
        trace = faults.record(tmp_path / "t", step, faults.photos(), pm.matrix([0, 3]))
    (finding,) = trace.check().wrong
    place = finding.members[0]
    assert (place.contract, place.text) == ("conv_weight_gradient", "loss.backward()")
    assert (place.forward.contract, place.forward.text) == ("conv2d", "y = self.conv1(x)")
    assert place.module == place.forward.module == "Net.layers.1.conv1"


def test_wrong_pointwise_backward_is_named(tmp_path):
    with mock.patch.object(CONTRACTS["relu_backward"], "glsl", "{0}"), pm.Engine():
        trace = faults.record(tmp_path / "t", faults.trainer(faults.Net()), faults.photos(), pm.matrix([0, 3]))
    backwards = [one for one in trace if one.contract == "relu_backward"]
    assert [finding.dispatch for finding in trace.check().wrong] == [one.index for one in backwards]
    assert backwards[0].forward is [one for one in trace if one.contract == "relu"][-1]


@pytest.mark.host
def test_clean_resnet18_has_no_finding(tmp_path):
    pm.manual_seed(0)
    with pm.no_grad():
        trace = faults.record(tmp_path / "t", pm.capture(networks.resnet18(pm.nn).eval()), faults.photos(32))
    report = trace.check()
    assert report.ok, report
    assert report.checked == len(trace)
    assert sum(one.contract == "conv2d" for one in trace) == 20


@pytest.mark.needs
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_clean_unet_has_no_finding(tmp_path, dtype):
    pm.manual_seed(0)
    model, x = networks.unet(pm.nn, pm.concat), faults.photos(16, dtype)
    with pm.no_grad():
        trace = faults.record(tmp_path / "t", pm.capture(model.half() if dtype == "float16" else model), x)
    assert (report := trace.check()).ok, report
    assert report.checked == len(trace) > 30


@pytest.mark.parametrize("wrap", [pm.capture, lambda step: step], ids=["captured", "eager"])
def test_clean_training_step_checks_and_replays(tmp_path, wrap):
    trace = faults.record(tmp_path / "t", wrap(faults.trainer(faults.Net())), faults.photos(), pm.matrix([0, 3]))
    assert {"conv_weight_gradient", "sgd_step"} <= {one.contract for one in trace}
    for report in trace.check(), trace.replay():
        assert report.ok, report


def test_a_right_result_that_is_not_finite_is_reported_but_a_mask_is_not(tmp_path):
    x = pm.matrix([1.0, 0.0])
    masked = faults.record(tmp_path / "a", lambda: pm.where(x > 0, x, -np.inf) + 1)
    assert masked.check().ok
    report = faults.record(tmp_path / "b", lambda: pm.log(x * 2) + 1).check()
    assert (report.ok, report.wrong, report.first_non_finite.contract) == (False, (), "log")


@pytest.mark.parametrize(
    ("function", "culprit"),
    [
        (lambda x: pm.relu(pm.log(x - 2) * 3) + 1, "log"),
        (lambda x: pm.exp(x * 200) * 0 + 1, "exp"),
        (lambda x: pm.sqrt(pm.where(x > 0, pm.log(x), -1)) + 1, "sqrt"),
        (lambda x: pm.sqrt(-x), "sqrt"),
        (lambda x: pm.linear(x * 1e30, pm.matrix([[1e30, 0], [1, 1]])) * 0, "linear"),
    ],
)
def test_the_member_of_a_fused_group_that_makes_nan_is_named(tmp_path, function, culprit):
    report = faults.record(tmp_path / "t", pm.capture(function), pm.matrix([[1.0, 0.0]])).check()
    assert len(report.first_non_finite.members) > 1 and not report.wrong
    assert (
        report.first_non_finite.culprit.contract == report.json()["first_non_finite"]["culprit"]["contract"] == culprit
    )


def test_a_wrong_member_of_a_pointwise_chain_is_named(tmp_path):
    function = pm.capture(lambda x: pm.where(x * 2 > 1, pm.sin(x) + 1, pm.cos(x)))
    with mock.patch.object(CONTRACTS["sin"], "glsl", "{0}"), pm.Engine():
        report = faults.record(tmp_path / "t", function, pm.matrix([1.0, 0.0])).check()
    assert report.first_wrong.culprit.contract == "sin"
