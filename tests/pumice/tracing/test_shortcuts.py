"""The native stand-ins give what their Python gives, take a loop's work off it, and cannot be told from it."""

import copy
import gc
import json
import sys
import threading
import zlib
from unittest import mock

import numpy as np
import pytest

import pumice as pm
from pumice.engine.hooks.context import context, listening, observing
from pumice.engine.traces import log
from pumice.ml.core import module_paths

pytestmark = pytest.mark.host

WANDERING = """\
import random, sys, threading
{prelude}
import pumice as pm
from pumice.engine.hooks import origins

class Net(pm.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = pm.nn.ReLU(), pm.nn.Tanh(), pm.nn.Sequential(pm.nn.PReLU(), pm.nn.Sigmoid())

    def first(self, x):
        return self.a(x)

    def second(self, x):
        return self.a(x)

    def forward(self, x, depth):
        for _ in range(3):
            x = dice.choice([self.a, self.b, self.c, self.first, self.second, pm.relu, loose, lambda x: x * 2])(x)
        if depth and dice.random() < 0.5:
            x = self(x, depth - 1) + self(x, 0)
        if dice.random() < 0.1:
            raise KeyError
        return x

dice, net, loose, x = random.Random(0), Net(), pm.nn.Tanh(), pm.matrix([1.0, -1.0], requires_grad=True)
with pm.trace("t", data=False):
    for turn in range(120):
        try:
            y = net(x, 2).sum()
        except KeyError:
            y = x.sum()
        y.backward()
        y.item()
        if turn % 25 == 24:
            net.a, net.b = net.b, pm.nn.Sequential(net.a)
            loose = pm.nn.ReLU()
print(type(origins.note_launch).__name__)
for one in pm.Trace.load("t"):
    print(one.contract, one.serial, one.module, one.source.line, one.source.function, one.forward and one.forward.index)
"""


def test_a_wandering_program_has_the_same_trace_without_them(python):
    native = python(WANDERING.format(prelude=""))
    as_gevent = "import _thread, _threading_local; threading.local = _thread._local = _threading_local.local"
    general = python(WANDERING.format(prelude=as_gevent))
    (kind, *found), (other, *wanted) = native.stdout.splitlines(), general.stdout.splitlines()
    assert (kind, other) == ("builtin_function_or_method", "function"), native.stderr + general.stderr
    assert len(wanted) > 1500 and found == wanted


class Block(pm.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = pm.nn.Sequential(pm.nn.Conv2d(4, 4, 3, padding=1), pm.nn.BatchNorm2d(4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return pm.relu(self.body(x) + x)


def training_step():
    model, x = Block(), pm.ones((2, 4, 6, 6))
    optimizer = pm.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        loss = model(x).mean()
        loss.backward()
        optimizer.step()
        loss.item()

    return step


def test_a_training_loop_soon_looks_for_no_line_and_spells_out_no_launch(tmp_path):
    called = set()
    with pm.Engine(), pm.trace(tmp_path / "t", data=False):
        step = training_step()
        for _ in range(6):
            step()
        sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_name))
        try:
            step()
        finally:
            sys.setprofile(None)
    assert "noted" in called  # of a weight that is packed again
    assert not called & {"_scope_of", "site_from", "note_launch", "settle", "launched"}
    convolutions = [one for one in pm.Trace.load(tmp_path / "t") if one.contract == "conv2d"]
    assert [(one.module, one.source.function) for one in convolutions] == [("Block.body.0", "forward")] * 7
    assert [len(one.group.helpers) for one in convolutions] == [1] * 7


def test_no_reference_is_gained_or_lost(tmp_path):
    class Failing(pm.nn.Sequential):
        def forward(self, x, *, fails):
            scopes.append(context.place.scope)
            y = pm.exp(super().forward(x))
            return y[fails] if fails else y.sum().backward()

    def counts(turns):
        for turn in range(turns):
            with pytest.raises(IndexError):
                model(x, fails=9)
            model(x, fails=0)
            x.grad.numpy()
            if turn % 10 == 0:
                model.append(pm.nn.Identity())
                del model[-1]
        del scopes[:-1]
        gc.collect()
        watched = model, model[0], x, context.place, context.place.scope, scopes[0], Failing.forward.__code__
        return [sys.getrefcount(one) for one in watched], sys.getallocatedblocks()

    model, x, scopes = Failing(pm.nn.ReLU()), pm.matrix([1.0], requires_grad=True), []
    with pm.trace(tmp_path / "t", data=False):
        (before, blocks), (after, more_blocks) = [counts(turns) for turns in (95, 95, 395)][1:]
    assert before == after and more_blocks - blocks < 300


def layer_of(kind):
    """Only an object of the same size takes over an address, and from Python 3.13 on each class has its own."""
    layer = pm.nn.ReLU()
    object.__setattr__(layer, "__class__", kind)  # unseen, or the trace would forget every model
    return layer


@pytest.mark.parametrize("way", ["alone", "as a child", "while another thread builds a model"])
def test_a_module_that_takes_a_dead_ones_address_has_its_own_path(tmp_path, monkeypatch, way):
    class Holder(pm.nn.Module):
        def forward(self, x):
            return next(self.children())(x)

    def interrupted(*arguments):
        module_paths.forget_models()
        remember(*arguments)

    if way.startswith("while"):
        remember = module_paths.remember
        monkeypatch.setattr(module_paths, "remember", interrupted)
    kinds, x, holder, addresses = (pm.nn.ReLU, pm.nn.Tanh) * 10, pm.matrix([1.0]), Holder(), set()
    with pm.trace(tmp_path / "t", data=False):
        for kind in kinds:
            layer = holder._modules[kind.__name__] = layer_of(kind)  # as code from PyTorch may, unseen by the holder
            addresses.add(id(layer))
            (holder if way == "as a child" else layer)(x)
            del layer, holder._modules[kind.__name__]
    assert len(addresses) < len(kinds)
    paths = [one.module.removeprefix("Holder.") for one in pm.Trace.load(tmp_path / "t")]
    assert paths == [kind.__name__ for kind in kinds]


def test_a_module_may_die_while_another_thread_is_half_way_through_forgetting(tmp_path, monkeypatch):
    def call(kind):
        layers[:] = [None]
        layers[0] = layer_of(kind)
        layers[0](x)
        return id(layers[0])

    def interrupted():
        monkeypatch.undo()
        addresses.append(call(pm.nn.Tanh))
        module_paths.forget()

    x, layers, addresses = pm.matrix([1.0]), [], []
    with pm.trace(tmp_path / "t", data=False):
        for _ in range(10):
            addresses.append(call(pm.nn.Sigmoid))
            monkeypatch.setattr(module_paths, "forget", interrupted)
            module_paths.forget_models()
    assert any(map(int.__eq__, addresses[::2], addresses[1::2]))
    assert [one.module for one in pm.Trace.load(tmp_path / "t")] == ["Sigmoid", "Tanh"] * 10


def test_more_lines_than_are_remembered(tmp_path):
    layer, x = type("Idle", (pm.nn.Module,), {"forward": lambda self, x: x})(), pm.matrix([1.0])
    program = compile("layer(x)\n" * 17_000 + "relu(x)", "long.py", "exec")
    with pm.trace(tmp_path / "t", data=False):
        for _ in range(2):
            exec(program, {"layer": layer, "x": x, "relu": pm.nn.ReLU()})
    assert [(one.module, one.source.line) for one in pm.Trace.load(tmp_path / "t")] == [("ReLU", 17_001)] * 2


def test_threads_that_take_turns_keep_their_own_lines(tmp_path):
    def work(name):
        with pm.trace(tmp_path / name, data=False):
            for _ in range(50):
                turn.wait(60)
                (model(x) if name == "a" else model[0](x) + 1).item()

    model, x, turn = pm.nn.Sequential(pm.nn.ReLU()), pm.matrix([1.0]), threading.Barrier(2)
    threads = [threading.Thread(target=work, args=name) for name in "ab"]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [one.module for one in pm.Trace.load(tmp_path / "a")] == ["Sequential.0"] * 50
    assert [one.module for one in pm.Trace.load(tmp_path / "b")] == ["ReLU", ""] * 50
    assert not listening and not observing


def test_another_threads_trace_gives_a_gradient_no_forward(tmp_path):
    def traced():
        with pm.trace(tmp_path / "other", data=False):
            started.set()
            ended.wait(60)

    x, started, ended = pm.matrix(1.0, requires_grad=True), threading.Event(), threading.Event()
    with pm.trace(tmp_path / "t", data=False):
        pm.nn.Tanh()(x)
    (thread := threading.Thread(target=traced)).start()
    started.wait(60)
    y = pm.exp(x)
    ended.set()
    thread.join()
    with pm.trace(tmp_path / "t", data=False):
        y.backward()
    assert {one.module for one in pm.Trace.load(tmp_path / "t")} == {""}


def test_a_daemon_thread_may_be_inside_a_traced_module_at_exit(python):
    program = """\
import threading, time
import pumice as pm

class Busy(pm.nn.Module):
    def forward(self, turn):
        if turn == 9:
            inside.release()
        while turn == 9:
            time.sleep(0)

model, inside = pm.nn.Sequential(Busy()), threading.Semaphore(0)
for _ in range(3):
    threading.Thread(target=lambda: [model(turn) for turn in range(10)], daemon=True).start()
    inside.acquire()
"""
    result = python(program, PUMICE_TRACE="t", PUMICE_TRACE_DATA="0")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_layer_that_no_python_calls_is_traced(tmp_path, python):
    program = "import atexit, pumice as pm\natexit.register(pm.nn.ReLU(), pm.matrix([1.0]))"
    done = python(program, PUMICE_TRACE="t", PUMICE_TRACE_DATA="0")
    assert [one.module for one in pm.Trace.load(tmp_path / "t")] == ["ReLU"], done.stderr


def test_call_is_a_plain_method_that_can_be_overridden_mocked_and_copied(tmp_path):
    class Twice(pm.nn.ReLU):
        def __call__(self, x):
            return super().__call__(x=x) * 2

    layer, x, call = Twice(), pm.matrix([1.0]), pm.nn.Module.__call__
    spy = mock.patch.object(pm.nn.Module, "__call__", autospec=True, side_effect=call)
    with pm.trace(tmp_path / "t", data=False), spy as seen:
        assert [layer(x).item() for _ in range(3)] == [2.0] * 3
    assert [one.args for one in seen.call_args_list] == [(layer,)] * 3
    assert [one.module for one in pm.Trace.load(tmp_path / "t")] == ["Twice", ""] * 3
    model = pm.nn.Tanh()
    model.predict = model.__call__
    assert (other := copy.deepcopy(model)).predict.__self__ is other


def test_a_second_import_traces_without_them(python):
    program = """\
import os, sys
for turn in range(2):
    import pumice as pm
    with pm.trace("t", data=False):
        pm.nn.Sequential(pm.nn.ReLU())(pm.matrix([1.0])) + 1
    print([one.module for one in pm.Trace.load("t")], flush=True)
    pm.default_engine().close()
    for name in [name for name in sys.modules if name.split(".")[0] == "pumice"]:
        del sys.modules[name]
"""
    assert python(program).stdout == "['Sequential.0', '']\n" * 2


def test_a_trace_sees_a_forward_that_was_patched_since_the_last(tmp_path, monkeypatch):
    layer, x, lines = pm.nn.ReLU(), pm.matrix([1.0]), []
    for _ in range(2):
        with pm.trace(tmp_path / "t", data=False):
            layer(x)
        lines += [one.source.function for one in pm.Trace.load(tmp_path / "t")]
        monkeypatch.setattr(pm.nn.ReLU, "forward", lambda self, x: x + 1)
    assert lines == ["test_a_trace_sees_a_forward_that_was_patched_since_the_last", "<lambda>"]


def test_a_line_of_the_log_has_its_events_and_their_checksum():
    random = np.random.default_rng(0)
    for device in (None, 0, 12):
        for count in (0, 1, 2, 300):
            events = [["copy", *map(int, random.integers(0, 1 << 62, 3)), "ü\n"] for _ in range(count)]
            micros = int(random.integers(0, 1 << 50))
            line = log.line(device, 1000 * micros + 999, [json.dumps(event, ensure_ascii=False) for event in events])
            content, checksum = line.rsplit(b" ", 1)
            assert json.loads(content) == {"device": device, "time": float(f"{micros}e-6"), "events": events}
            assert checksum == b"%08x\n" % zlib.crc32(content)
