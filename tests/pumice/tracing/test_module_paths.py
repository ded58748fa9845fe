"""Each dispatch has the path of its module and the user's line, whatever modules and threads do meanwhile."""

import copy
import threading
from unittest import mock

import pytest

import pumice as pm
from pumice.engine.hooks.context import context, hooked

pytestmark = pytest.mark.host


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


def test_a_training_loop_is_soon_written_as_references(tmp_path):
    with pm.Engine(), pm.trace(tmp_path / "t", data=False):
        step = training_step()
        for _ in range(30):
            step()
    assert b'["again"' in (tmp_path / "t").read_bytes()
    convolutions = [one for one in pm.Trace.load(tmp_path / "t") if one.contract == "conv2d"]
    assert [(one.module, one.source.function) for one in convolutions] == [("Block.body.0", "forward")] * 30
    assert [len(one.group.packings) for one in convolutions] == [1] * 30


def layer_of(kind):
    """Only an object of the same size takes over an address, and from Python 3.13 on each class has its own."""
    layer = pm.nn.ReLU()
    object.__setattr__(layer, "__class__", kind)  # unseen, or the trace would forget every model
    return layer


@pytest.mark.parametrize("way", ["alone", "as a child"])
def test_a_module_that_takes_a_dead_ones_address_has_its_own_path(tmp_path, way):
    class Holder(pm.nn.Module):
        def forward(self, x):
            return next(self.children())(x)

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


def test_a_module_that_calls_itself_has_one_scope_for_each_call_in_its_code(tmp_path):
    class Tree(pm.nn.Module):
        def forward(self, x, depth):
            scopes.add(context.position.scope)
            return self(x, depth - 1) + self(x, depth - 1) if depth else x

    scopes = set()
    with pm.trace(tmp_path / "t", data=False):
        Tree()(pm.matrix([1.0]), 5)
    assert len(scopes) == 3
    assert [one.module for one in pm.Trace.load(tmp_path / "t")] == ["Tree"] * 31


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
    assert not hooked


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


def test_a_trace_sees_a_forward_that_was_patched_since_the_last(tmp_path, monkeypatch):
    layer, x, lines = pm.nn.ReLU(), pm.matrix([1.0]), []
    for _ in range(2):
        with pm.trace(tmp_path / "t", data=False):
            layer(x)
        lines += [one.source.function for one in pm.Trace.load(tmp_path / "t")]
        monkeypatch.setattr(pm.nn.ReLU, "forward", lambda self, x: x + 1)
    assert lines == ["test_a_trace_sees_a_forward_that_was_patched_since_the_last", "<lambda>"]
