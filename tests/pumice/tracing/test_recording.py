"""What a trace holds, and that recording leaves the program and the file whole whatever happens."""

import errno
import gc
import io
import re
import signal
import sys
import tarfile
import threading
import weakref

import faults
import numpy as np
import pytest

import pumice as pm
from pumice.engine.hooks.context import observe, only_hooks
from pumice.engine.hooks.hook import GraphPart
from pumice.engine.hooks.locations import named, serials
from pumice.engine.lowering import encoding
from pumice.engine.traces import track
from pumice.engine.traces.archive import ArchiveWriter
from pumice.engine.traces.writer import DataWriter, Writer
from pumice.engine.vulkan import bridge
from pumice.engine.vulkan.queue import Program, Queue
from pumice.ml.core.autograd import Rule

PROGRAM = """\
import threading
import pumice as pm
x = pm.matrix([1.0, 2.0])
thread = threading.Thread(target=lambda: x * 3)
thread.start()
thread.join()
print((x + x).tolist())
"""


def tensors(path):
    with tarfile.open(path) as archive:
        return [archive.extractfile(one).read() for one in archive if one.name.startswith("tensors/")]


def test_a_dispatch_has_its_contract_source_kernels_and_values(tmp_path, engine):
    x, w = faults.photos(), pm.ones((8, 3, 3, 3))
    with pm.trace(tmp_path / "t"), named("stem"):
        y = pm.conv2d(x, w, stride=2)
    trace = pm.Trace.load(tmp_path / "t")
    (conv,) = trace
    assert (trace.data, trace.complete, trace.devices[0].driver) == (True, True, engine.device.driver)
    assert trace.devices[0].limits["binding_range"] == engine.device.limits.binding_range
    assert (conv.contract, conv.version, conv.attributes["stride"], conv.module) == ("conv2d", 1, (2, 2), "stem")
    assert __file__.replace("\\", "/").endswith(f"/{conv.source.file}")
    assert conv.source.text == "y = pm.conv2d(x, w, stride=2)"
    assert [(one.dtype, one.shape) for one in conv.outputs] == [("float32", y.shape)]
    assert conv.dispatches[0].packs
    kernel = next(one for one in conv.dispatches if one.kernel.startswith("gemm"))
    assert {one.name: one.access for one in kernel.bindings}["x"] == "read"
    assert (kernel.push_constants["x_width"], kernel.specialization["STRIDE_X"]) == (16, "2")
    assert kernel.barrier and min(kernel.workgroups) >= 1 and kernel.seconds >= 0
    assert conv.group.plan.tuning[0].family == "conv"
    inputs, (result,) = trace.values(0)
    np.testing.assert_array_equal(inputs[0], x.numpy())
    np.testing.assert_array_equal(result, y.numpy())


@pytest.mark.parametrize("data", [False, True])
def test_graph_captured_earlier_is_traced_fused_with_its_origins(tmp_path, data):
    step, x, labels = pm.capture(faults.trainer(faults.Net())), faults.photos(), pm.matrix([0, 3])
    step(x, labels)
    trace = faults.record(tmp_path / "t", lambda: [step(x, labels) for _ in range(2)], data=data)
    (graph,) = step.graphs()
    ran = [group.name for group in dict.fromkeys(one.group for one in trace) if group.run == 1]
    assert ran == [launch.plan.label for launch in graph.launches if launch.semantics]
    assert any("+" in name for name in ran)
    gradients = [one for one in trace if one.contract == "conv_weight_gradient" and one.module == "Net.stem"]
    assert [(one.forward.contract, one.forward.group.run) for one in gradients] == [("conv2d", 0), ("conv2d", 1)]
    assert {one.source.file for one in trace} == {"faults.py"}
    assert all(one.group.measured for one in trace)


def test_without_data_a_graph_runs_recorded_and_no_value_is_stored(tmp_path, engine, monkeypatch):
    secret = np.float32(0.1234567)
    fast, x = pm.capture(lambda x: (x * 2 + x).sum()), pm.matrix(np.full(64, secret))
    want = fast(x).item()
    monkeypatch.setattr(engine, "_step", None)
    with pm.trace(tmp_path / "t", data=False):
        assert [fast(x).item() for _ in range(130)] == [want] * 130
    content = (tmp_path / "t").read_bytes()
    assert secret.tobytes() not in content and not tensors(tmp_path / "t")
    assert content.count(b'["baked"') == 1
    sums = [one for one in pm.Trace.load(tmp_path / "t") if one.contract == "sum"]
    assert [one.group.run for one in sums] == list(range(130))
    assert [one.group.run for one in sums if one.group.measured] == [*range(8), 127]
    assert all(one.dispatches[0].seconds is not None for one in sums)
    assert engine.queue.tap is None


def test_lines_are_the_users_through_decorators_and_built_in_layers(tmp_path):
    class Doubled(pm.nn.Module):
        @pm.no_grad()
        def forward(self, x):
            return x * 2

    model, x = pm.nn.Sequential(pm.nn.ReLU(), Doubled(), pm.nn.Tanh()), pm.matrix([1.0])
    with pm.trace(tmp_path / "t", data=False):
        y = model(x)
        y + 1
    assert [(one.module, one.source.text) for one in pm.Trace.load(tmp_path / "t")] == [
        ("Sequential.0", "y = model(x)"),
        ("Sequential.1", "return x * 2"),
        ("Sequential.2", "y = model(x)"),
        ("", "y + 1"),
    ]


@pytest.mark.host
def test_a_layer_has_the_line_and_path_of_each_call_as_the_model_changes_its_way(tmp_path):
    def helper(layer, x):
        return layer(x)

    class Net(pm.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = pm.nn.ReLU(), pm.nn.ReLU()

        def forward(self, x, way):
            if way == 0:
                return self.a(x)
            if way == 1:
                return helper(self.a, x)
            return (self.b if way == 2 else self.a)(x)

    net, x, ways = Net(), pm.matrix([1.0]), [0, 0, 0, 1, 1, 0, 2, 2, 2, 3, 3, 2, 0]
    with pm.trace(tmp_path / "t", data=False):
        for way in ways:
            net(x, way).item()
        net.a = pm.nn.Sequential(pm.nn.ReLU())
        net(x, 0)
    chosen = "return (self.b if way == 2 else self.a)(x)"
    wanted = [("Net.a", "return self.a(x)"), ("Net.a", "return layer(x)"), ("Net.b", chosen), ("Net.a", chosen)]
    found = [(one.module, one.source.text) for one in pm.Trace.load(tmp_path / "t")]
    assert found == [*(wanted[way] for way in ways), ("Net.a.0", "return self.a(x)")]


@pytest.mark.host
def test_the_line_is_the_nearest_however_deep_the_call_and_inside_a_backward(tmp_path):
    def twice(x):
        return x + x

    def nested(call, depth):
        return nested(call, depth - 1) if depth else call()

    x, ones, layer = pm.ones((2, 1)), pm.ones(1), pm.nn.ReLU()
    with pm.trace(tmp_path / "t", data=False):
        for depth in range(4):
            nested(lambda: twice(x), depth)
            nested(lambda: pm.batch_norm(x, ones, ones), depth)
            nested(lambda: x.sum(), depth)
        y = pm.exp(pm.matrix(1.0, requires_grad=True))
        y._node.rule = type("Own", (Rule,), {"backward": lambda _, node: [layer(node.grad)]})()
        y.backward()
    trace = list(pm.Trace.load(tmp_path / "t"))
    lines = ["return x + x", "nested(lambda: pm.batch_norm(x, ones, ones), depth)", "nested(lambda: x.sum(), depth)"]
    assert [one.source.text for one in trace[:12]] == lines * 4
    relu = next(one for one in trace if one.contract == "relu")
    assert (relu.forward.contract, relu.module) == ("exp", "ReLU") and "layer(node.grad)" in relu.source.text


def test_a_built_in_backward_has_the_line_that_started_it_and_a_kernels_has_its_own(tmp_path):
    def backward(grad, output, x):
        return pm.tanh(grad)

    source = """#version 450
        layout(binding = 0) readonly buffer X { float x[]; };
        layout(binding = 1) writeonly buffer Y { float y[]; };
        void main() { y[0] = x[0]; }"""
    x = pm.matrix([1.0], requires_grad=True)
    with pm.trace(tmp_path / "t", data=False):
        y = pm.Kernel(source, backward)(pm.exp(x)).sum()
        y.backward(retain_graph=True)
        y.backward()
    lines = [one.source.text for one in pm.Trace.load(tmp_path / "t") if one.forward and one.forward.contract != "sum"]
    own = "return pm.tanh(grad)"
    assert list(dict.fromkeys(lines)) == [own, "y.backward(retain_graph=True)", "y.backward()"]
    assert lines.count(own) == 2


@pytest.mark.host
def test_a_trace_keeps_no_module_alive_and_needs_none_to_have_a_hash(tmp_path):
    class Equal(pm.nn.Sequential):
        def __eq__(self, other):
            return True

    model, x = Equal(Equal(pm.nn.ReLU()), pm.nn.Tanh()), pm.matrix([1.0])
    with pm.trace(tmp_path / "t", data=False):
        model(x), model(x)
        replaced = weakref.ref(model[1])
        setattr(model, "1", pm.nn.ReLU())
        assert replaced() is None
        model(x)
        layer = weakref.ref(model[1])
        del model
        assert layer() is None
    assert [one.module for one in pm.Trace.load(tmp_path / "t")] == ["Equal.0.0", "Equal.1"] * 3


def test_a_loop_is_written_once_and_reads_as_if_it_had_been_written_out(tmp_path):
    with pm.Engine() as engine:
        x = pm.matrix([1.0, 2.0], requires_grad=True)
        with pm.trace(tmp_path / "t", data=False):
            for _ in range(240):  # Addresses repeat only after some turns, and the first runs of each are all timed.
                x.grad = None
                pm.exp(x * x).sum().backward()
                engine.synchronize()
    assert (tmp_path / "t").read_bytes().count(b'["again"') > 120
    trace = list(pm.Trace.load(tmp_path / "t"))
    step = len(trace) // 240
    assert [one.serial - trace[0].serial for one in trace] == list(range(240 * step))
    assert any(one.forward for one in trace[:step])
    for one, earlier in zip(trace[step:], trace, strict=False):
        assert (one.contract, one.source) == (earlier.contract, earlier.source)
        assert (one.forward and one.forward.index - step) == (earlier.forward and earlier.forward.index)
        makers = [[[group.index for group in groups] for groups in it.group.makers] for it in (one, earlier)]
        assert makers[0] == [[index + step for index in indices] for indices in makers[1]]
        assert [(kernel.barrier, kernel.seconds >= 0) for kernel in one.dispatches] == [
            (kernel.barrier, True) for kernel in earlier.dispatches
        ]
    assert 3 < sum(one.group.measured for one in trace[::step]) < 240


@pytest.mark.host
def test_serials_rise_and_lines_stay_right_when_other_work_shares_the_batch(tmp_path):
    def elsewhere():
        thread = threading.Thread(target=lambda: x - 1)
        thread.start()
        thread.join()

    x, fast = pm.matrix([1.0], requires_grad=True), pm.capture(lambda x: x.detach() / 2)
    with pm.trace(tmp_path / "t", data=False):
        for _ in range(6):
            y = x * 2
            elsewhere()
            pm.matrix([3.0])
            z = x + 1
            elsewhere()
            (y * z).item()
        y = pm.exp(x)
        fast(x)
        y.backward(x)
    *loop, exp, div, gradient = list(pm.Trace.load(tmp_path / "t"))[:21]
    lines = [("mul", "y = x * 2"), ("add", "z = x + 1"), ("mul", "(y * z).item()")]
    assert [(one.contract, one.source.text) for one in loop] == lines * 6
    serials = [one.serial for one in (*loop, exp, div, gradient)]
    assert serials == sorted(set(serials)) and gradient.forward is exp


@pytest.mark.host
def test_the_same_batch_from_another_line_is_no_repeat(tmp_path):
    with pm.Engine(), pm.trace(tmp_path / "t", data=False):
        x = pm.matrix([1.0])
        for turn in range(8):
            if turn % 4 < 3:
                (x + 1).item()
            else:
                float(x + 1)
    assert b'["again"' in (tmp_path / "t").read_bytes()
    assert [one.source.text for one in pm.Trace.load(tmp_path / "t")] == [*["(x + 1).item()"] * 3, "float(x + 1)"] * 2


@pytest.mark.host
def test_a_batch_whose_serials_skip_elsewhere_is_no_repeat(tmp_path):
    skips = [None, None, None, 0, 1, None, 1, 0]
    with pm.Engine() as engine:
        x = pm.matrix([1.0])
        with pm.trace(tmp_path / "t", data=False):
            for skip in skips:
                for step in range(3):
                    x += x
                    if step == skip:
                        next(serials)  # as a capture in another thread does
                engine.synchronize()
    assert b'["again"' in (tmp_path / "t").read_bytes()
    found = np.diff(np.reshape([one.serial for one in pm.Trace.load(tmp_path / "t")], (len(skips), -1)))
    assert found.tolist() == [[1 + (step == skip) for step in range(2)] for skip in skips]


@pytest.mark.host
def test_one_batch_is_shared_out_among_traces_and_engines(tmp_path):
    with pm.Engine(), pm.Engine() as other, pm.Engine():
        x, y = pm.matrix([1.0]), pm.matrix([1.0], engine=other)
        with pm.trace(tmp_path / "outer", data=False):
            x + x, x * x, y - y, y / y, -x, abs(x)
            with pm.trace(tmp_path / "inner", data=False):
                pm.exp(x), pm.log(x)
            pm.sin(x), pm.cos(x)
            with only_hooks():
                pm.tanh(x)
            pm.erf(x)
    outer, inner = (sorted(pm.Trace.load(tmp_path / name), key=lambda one: one.serial) for name in ("outer", "inner"))
    assert " ".join(one.contract for one in outer) == "add mul sub div neg abs exp log sin cos erf"
    assert [one.contract for one in inner] == ["exp", "log"]
    assert all(one.group.measured for one in outer)
    assert [one.group.device is outer[0].group.device for one in outer[:6]] == [True, True, False, False, True, True]


@pytest.mark.host
@pytest.mark.parametrize(("seconds", "timed"), [(0.0, 20), (1.0, 8)])
def test_only_long_work_is_timed_on_every_run(tmp_path, monkeypatch, seconds, timed):
    monkeypatch.setattr(track, "_SHORT_SECONDS", seconds)
    with pm.Engine() as engine:
        x = pm.matrix([1.0])
        with pm.trace(tmp_path / "t", data=False):
            for _ in range(20):
                x.copy_(x + x)
                engine.synchronize()
    assert sum(one.group.measured for one in pm.Trace.load(tmp_path / "t") if one.contract == "add") == timed


@pytest.mark.host
def test_a_file_that_takes_a_few_bytes_at_a_time_gets_them_all():
    class Slow(io.BytesIO):
        def write(self, content):
            return super().write(content[:100])

    files = io.BytesIO(), Slow()
    for file in files:
        archive = ArchiveWriter(file)
        archive.add_tensor(np.arange(250, dtype=np.uint8))
        archive.finish()
    assert files[0].getvalue() == files[1].getvalue()


@pytest.mark.host
def test_ctrl_c_just_after_a_submit_loses_times_and_no_dispatch(tmp_path, monkeypatch):
    def interrupt(queue, timed):
        monkeypatch.undo()
        queue.send(timed)
        raise KeyboardInterrupt

    x = pm.matrix([1.0])
    with pm.trace(tmp_path / "t", data=False):
        monkeypatch.setattr(Queue, "send", interrupt)
        with pytest.raises(KeyboardInterrupt):
            (x + 1 + 2).item()
        assert [(x * 2).item(), (x - 1).item()] == [2, 0]
    found = [(one.contract, one.group.measured) for one in pm.Trace.load(tmp_path / "t")]
    assert found == [("add", False), ("add", False), ("mul", True), ("sub", True)]


def test_runs_of_a_graph_that_are_in_flight_together_each_have_their_own_times(tmp_path):
    fast, x = pm.capture(lambda x: x * 2), pm.matrix([1.0])
    fast(x)
    with pm.trace(tmp_path / "t", data=False):
        for _ in range(8):
            fast(x)
    trace = pm.Trace.load(tmp_path / "t")
    assert [one.group.measured for one in trace] == [True] * 8
    stamps = re.findall(rb'"times",\d+,\[\[\d+,\d+\]\],(\d+),', trace.path.read_bytes())
    assert len(set(stamps)) == 8


def test_barriers_and_makers_follow_the_data(tmp_path):
    with pm.Engine():
        x = pm.matrix(np.ones(8, np.float32))
        with pm.trace(tmp_path / "t", data=False):
            a = x + 1
            b = pm.matrix(np.ones(8, np.float32))
            c = x * 2
            d = a[2:] - b[2:]
        del c, d
    add, mul, sub = pm.Trace.load(tmp_path / "t")
    assert [one.dispatches[0].barrier for one in (mul, sub)] == [False, True]
    assert sub.group.makers == ((add.group,), ())
    assert add.dispatches[0].start <= mul.dispatches[0].start <= sub.dispatches[0].start


def test_each_tensor_is_stored_once(tmp_path):
    x = pm.matrix(np.arange(64, dtype=np.float32).reshape(8, 8))
    trace = faults.record(
        tmp_path / "t", lambda: [(x + 0, x.T + 0, x[4:].flip(0).sum(), x.reshape(-1) + 0) for _ in "ab"]
    )
    assert sorted(map(len, tensors(tmp_path / "t"))) == [4, 256]
    np.testing.assert_array_equal(trace.values(2)[0][0], x.numpy()[:3:-1])


def test_a_write_in_place_has_its_value_before_and_after(tmp_path):
    x = pm.matrix([1.0, 2.0, 3.0])
    trace = faults.record(tmp_path / "t", x[1:].copy_, pm.matrix([7.0, 8.0]))
    (before, _), (after,) = trace.values(0)
    assert (before.tolist(), after.tolist()) == ([2, 3], [7, 8])
    assert trace.check().ok and trace.replay().ok


def test_traces_nest_and_keep_to_their_thread(tmp_path):
    x = pm.matrix([1.0])
    with pm.trace(tmp_path / "outer", data=False):
        x + 1
        thread = threading.Thread(target=lambda: x - 1)
        thread.start()
        thread.join()
        with pm.trace(tmp_path / "inner"):
            x * 2
        with pytest.raises(ValueError, match="another trace"), pm.trace(tmp_path / "outer"):
            pass
        x / 2
    outer = pm.Trace.load(tmp_path / "outer")
    assert [(one.contract, one.group.measured) for one in outer] == [("add", True), ("mul", True), ("div", True)]
    assert [one.contract for one in pm.Trace.load(tmp_path / "inner")] == ["mul"]


def test_engines_may_open_and_close_inside_a_trace(tmp_path):
    with pm.trace(tmp_path / "t", data=False):
        for _ in range(2):
            with pm.Engine():
                pm.matrix([1.0]) + 1
    trace = pm.Trace.load(tmp_path / "t")
    assert (len(trace.devices), [one.group.measured for one in trace]) == (2, [True, True])


@pytest.mark.host
def test_bad_arguments_are_refused(tmp_path):
    for error, arguments in (TypeError, (3,)), (TypeError, (tmp_path / "t", "no")), (OSError, (tmp_path / "a/t",)):
        with pytest.raises(error), pm.trace(*arguments):
            pass
    with pytest.raises(pm.CaptureError, match="around the captured call"):
        pm.capture(lambda: pm.trace(tmp_path / "t").__enter__())()


@pytest.mark.host
@pytest.mark.parametrize("data", [False, True])
def test_an_exception_is_noted_and_its_message_only_with_data(tmp_path, data):
    with pytest.raises(KeyError), pm.trace(tmp_path / "t", data=data):
        raise KeyError("patient 17")
    text = str(pm.Trace.load(tmp_path / "t").show())
    assert ("raised KeyError" in text, "patient" in text) == (True, data)


@pytest.mark.host
@pytest.mark.parametrize("data", ["0", "1"])
def test_environment_traces_every_thread_of_an_unchanged_program(tmp_path, python, data):
    done = python(PROGRAM, PUMICE_TRACE="run.pmtrace", PUMICE_TRACE_DATA=data)
    assert (done.returncode, done.stdout) == (0, "[2.0, 4.0]\n"), done.stderr
    trace = pm.Trace.load(tmp_path / "run.pmtrace")
    assert [(one.contract, one.source.line, one.group.measured) for one in trace] == [
        ("mul", 4, True),
        ("add", 7, True),
    ]
    assert (trace.complete, trace.data) == (True, data == "1")


@pytest.mark.host
def test_environment_spares_a_trace_that_is_being_read_and_gives_a_child_its_own(tmp_path, python):
    (tmp_path / "child.py").write_text(PROGRAM)
    python(PROGRAM + "import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'])", PUMICE_TRACE="run.pmtrace")
    done = python("import pumice as pm\nprint(pm.Trace.load('run.pmtrace').replay().ok)", PUMICE_TRACE="run.pmtrace")
    assert done.stdout == "True\n", done.stderr
    assert [len(pm.Trace.load(path)) for path in tmp_path.glob("run*.pmtrace")] == [2, 2]


@pytest.mark.host
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_environment_keeps_workers_that_run_in_turn_and_the_last_run(tmp_path, python, method):
    program = f"""\
import multiprocessing
import pumice as pm

def work(name):
    getattr(pm, name)(pm.matrix([1.0])).item()

if __name__ == "__main__":
    for name in ("sin", "cos"):
        worker = multiprocessing.get_context({method!r}).Process(target=work, args=[name])
        worker.start()
        worker.join()
    work("exp")
"""
    (tmp_path / "run.pmtrace").write_text("an earlier run")
    done = python(program, PUMICE_TRACE="run.pmtrace")
    previous = tmp_path / "run.previous.pmtrace"
    assert previous.read_text() == "an earlier run"
    traces = {path.name: pm.Trace.load(path) for path in tmp_path.glob("run*.pmtrace") if path != previous}
    assert [one.contract for one in traces["run.pmtrace"]] == ["sin"], done.stderr
    assert sorted(one.contract for trace in traces.values() for one in trace) == ["cos", "exp", "sin"]
    assert all(trace.complete for trace in traces.values())


@pytest.mark.host
@pytest.mark.parametrize("data", ["0", "1"])
def test_a_killed_process_leaves_a_file_that_opens_up_to_the_last_submit(tmp_path, python, data):
    done = python(PROGRAM + "import os\nos.kill(os.getpid(), 9)", PUMICE_TRACE="t", PUMICE_TRACE_DATA=data)
    trace = pm.Trace.load(tmp_path / "t")
    assert (done.returncode, trace.complete, [one.contract for one in trace]) == (
        -signal.SIGKILL,
        False,
        ["mul", "add"],
    )
    assert "cut short" in str(trace.show())


@pytest.mark.host
def test_a_killed_loop_keeps_every_turn(tmp_path, python):
    loop = "import os, pumice as pm\nx = pm.ones(1)\nfor _ in range(700):\n    (x * 2).item()\nos.kill(os.getpid(), 9)"
    assert python(loop, PUMICE_TRACE="t", PUMICE_TRACE_DATA="0").returncode == -signal.SIGKILL
    assert [one.contract for one in pm.Trace.load(tmp_path / "t")] == ["fill", *["mul"] * 700]
    assert (tmp_path / "t").stat().st_size < 700 * 1100


@pytest.mark.host
@pytest.mark.parametrize("data", [False, True])
@pytest.mark.parametrize("call", ["pm_submit", "pm_wait"])
def test_a_lost_device_leaves_a_file_that_names_the_last_dispatch(tmp_path, monkeypatch, cli, data, call):
    with pm.Engine() as engine:
        x = pm.matrix([1.0])
        launch = engine.queue.launch

        def lose(*arguments):
            launch(*arguments)
            monkeypatch.setattr(bridge.library(), call, lambda *_: -4)

        with pytest.raises(pm.DeviceLostError), pm.trace(tmp_path / "t", data=data):
            (x + 1).item()
            monkeypatch.setattr(engine.queue, "launch", lose)
            (x * 2).item()
    monkeypatch.undo()
    trace = pm.Trace.load(tmp_path / "t")
    assert [one.contract for one in trace] == ["add", "mul"]
    assert "device was lost" in str(trace.show())
    if data:
        status, report = cli("check", trace.path, "--json")
        assert (status, report["unfinished"]["contract"]) == (1, "mul")
        assert trace.replay().replayed == 2


@pytest.mark.host
def test_a_full_disk_lets_the_block_finish_and_is_raised_at_its_end(tmp_path, monkeypatch):
    def half_written(archive, content, *_):
        archive._file.write(content[:40])
        raise OSError(errno.ENOSPC, "No space left on device")

    x = pm.matrix([1.0])
    with pytest.raises(OSError, match="No space"), pm.trace(tmp_path / "t"):
        x += 1
        monkeypatch.setattr(ArchiveWriter, "_append", half_written)
        x += 1
    trace = pm.Trace.load(tmp_path / "t")
    assert (x.item(), trace.complete, len(trace), trace.check().ok) == (3, False, 1, True)


@pytest.mark.host
@pytest.mark.parametrize(("data", "count"), [(False, 100_000), (True, 10_000)])
def test_memory_stays_flat(tmp_path, data, count):
    def chain(x):
        for _ in range(24):
            x = x + 1
        return x

    fast, x = pm.capture(chain), pm.matrix([0.0])

    def run(dispatches):
        nonlocal x
        for _ in range(0, dispatches, 25):
            x = fast(x) + 1
        x.item()
        gc.collect()
        return sys.getallocatedblocks()

    with pm.trace(tmp_path / "t", data=data):
        early, late = run(500), run(count)
    assert late - early < 500  # Python's objects: keeping one for each launch would be far more
    assert len(pm.Trace.load(tmp_path / "t")) == count + 500 == x.item()


@pytest.mark.host
@pytest.mark.parametrize("data", [False, True])
def test_ctrl_c_in_the_middle_of_a_write_loses_none_of_the_trace(tmp_path, data):
    class Interrupted(io.FileIO):
        countdown = -1

        def write(self, content):
            self.countdown -= 1
            if self.countdown:
                return super().write(content)
            super().write(content[: len(content) // 2])
            raise KeyboardInterrupt

    x = pm.matrix([1.0])
    with Interrupted(tmp_path / "t", "ab") as file:
        writer = (DataWriter if data else Writer)(lambda: ArchiveWriter(file), "")
        with observe(writer):
            (x + x).item()
            for turn in range(1, 9):
                file.countdown = turn
                with pytest.raises(KeyboardInterrupt):
                    for n in range(9):
                        (x * (10 * turn + n)).item()
                (x - turn).item()
        writer.close()
    trace = pm.Trace.load(tmp_path / "t")
    assert trace.complete and sum(one.contract == "sub" for one in trace) == 8
    assert not data or not trace.check().wrong


def test_a_program_made_for_one_call_is_traced_as_its_launches_with_their_own_times(tmp_path, engine):
    fast, x = pm.capture(lambda x: pm.softmax((x * 2).sum(0), 0)), pm.ones((4, 4))
    fast(x)
    (graph,) = fast.graphs()

    def run():
        words, addresses = [], []
        for launch in graph.launches:
            first = len(addresses)
            for dispatch in launch.plan.dispatches:
                words += encoding.command(engine.pipelines, dispatch, lambda slot, first=first: (first + slot, 0, 0))
            addresses += launch.addresses
        halves, commands = np.array(words, np.uint32), sum(len(one.plan.dispatches) for one in graph.launches)
        with engine.queue.lock:
            handle = engine.queue.make(bridge.library().pm_program, halves.ctypes.data, len(words) // 2, len(addresses))
            engine.launch_graph(
                [GraphPart(Program(engine.queue, handle, "", 0, commands), addresses, graph.launches)], [], []
            )
        engine.synchronize()

    trace = faults.record(tmp_path / "t", lambda: [run() for _ in range(4)], data=False)
    groups = list(dict.fromkeys(one.group for one in trace))
    assert len(graph.launches) > 1
    assert [(group.run, group.name, group.measured) for group in groups] == [
        (number, launch.plan.label, True) for number in range(4) for launch in graph.launches
    ]
    assert trace.path.read_bytes().count(b'["again"') == 3
