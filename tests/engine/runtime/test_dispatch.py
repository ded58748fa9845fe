"""From a contract to the queue: plans, barriers, batches, the checker, and devices."""

import dataclasses
import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.engine.hooks.context import observe
from pumice.engine.ir.fused import Fused, Part
from pumice.engine.ir.spec import FLOAT32, Spec
from pumice.engine.lowering import lowering
from pumice.engine.runtime import engine as engine_module
from pumice.engine.runtime import timing
from pumice.engine.traces.checking import Checker
from pumice.engine.vulkan import bridge
from pumice.engine.vulkan.queue import MAX_BATCH, Queue
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.operator import Operator, apply
from pumice.ml.ops.copies import Convert

pytestmark = pytest.mark.host
BYTES = 1024


def copying(engine):
    """A linked plan that reads BYTES at one address and writes them at another."""
    plan = engine.plan(Convert("float32", (0,)), [Spec.dense([BYTES // 4], FLOAT32)])
    engine.link([plan])
    return plan


@pytest.mark.parametrize(
    ("moves", "barriers"),
    [
        pytest.param([(0, 4), (8, 12)], [0, 0], id="neighbours"),
        pytest.param([(0, 4), (0, 8)], [0, 0], id="two reads"),
        pytest.param([(0, 4), (4, 8)], [0, 1], id="read after write"),
        pytest.param([(0, 4), (7, 12)], [0, 1], id="read of the last quarter"),
        pytest.param([(0, 4), (8, 0)], [0, 1], id="write after read"),
        pytest.param([(0, 4), (8, 4)], [0, 1], id="write after write"),
        pytest.param([(0, 4), (8, 12), (4, 16), (12, 20)], [0, 0, 1, 0], id="one barrier serves two"),
        pytest.param([(0, 4), (0, 12), (8, 16), (11, 20)], [0, 0, 0, 1], id="the gap between two writes"),
    ],
)
def test_a_barrier_comes_only_where_byte_ranges_conflict(moves, barriers):
    with pm.Engine() as engine:
        plan, memory = copying(engine), engine.allocate(6 * BYTES)
        launches = [(plan, [memory.address + place * BYTES // 4 for place in move]) for move in moves]
        assert [run[0].barrier for run in timing.time_launches(engine, launches)] == barriers


@pytest.mark.parametrize(
    ("pitch", "start", "barrier"), [(16, 4, 0), (16, 12, 0), (16, 3, 1), (16, 13, 1), (16, 16, 1), (12, 4, 1)]
)
def test_slices_that_interleave_need_no_barrier(pitch, start, barrier, monkeypatch):
    """The first copy writes columns 0 to 3 of rows of 16. The second reads four columns from `start` on."""
    monkeypatch.setattr(lowering, "is_validating", lambda: False)
    dense, copy = Spec.dense((64, 4), FLOAT32), Convert("float32", (0, 1))
    with pm.Engine() as engine:
        into = engine.plan(Fused((Part(copy, (0,)),), Spec((64, 4), (16, 1), FLOAT32)), [dense])
        out_of = engine.plan(copy, [Spec((64, 4), (pitch, 1), FLOAT32, start)])
        engine.link([into, out_of])
        a, b, c = (engine.allocate(8 * BYTES) for _ in range(3))
        runs = timing.time_launches(engine, [(into, [a.address, b.address]), (out_of, [b.address, c.address])])
        assert runs[1][0].barrier == barrier
    bridge.validation_messages()  # The layers know only whole ranges.


@pytest.mark.skipif(os.environ.get("PUMICE_VALIDATE", "0") in ("", "0"), reason="needs the validation layers")
def test_validation_notices_a_missing_barrier():
    """A program that calls its output read-only gets no barrier after it."""
    with pm.Engine() as engine:
        plan, memory = copying(engine), engine.allocate(3 * BYTES)
        (dispatch,) = plan.dispatches
        bindings = tuple(dataclasses.replace(binding, access="read") for binding in dispatch.bindings)
        plan.dispatches, plan.program = (dataclasses.replace(dispatch, bindings=bindings),), None
        engine.link([plan])
        timing.time_launches(engine, [(plan, [memory.address + at, memory.address + at + BYTES]) for at in (0, BYTES)])
    assert "READ_AFTER_WRITE" in bridge.validation_messages()


def test_eager_calls_wait_in_a_batch_until_a_read_or_until_it_is_long(engine):
    x = pm.zeros(4) + 1
    engine.synchronize()
    before = engine.queue.submitted
    for _ in range(MAX_BATCH - 1):
        x = x + 1
    assert engine.queue.submitted == before
    assert x.tolist() == [MAX_BATCH] * 4 and engine.queue.submitted == before + 1
    for _ in range(MAX_BATCH + 1):
        x = x + 1
    assert engine.queue.submitted == before + 2


@pytest.mark.host
@pytest.mark.parametrize(("before", "length", "most"), [(0, 1, 1), (0, 5, 5), (0, 101, 5), (60, 101, 5), (0, 307, 13)])
def test_a_loop_that_never_waits_comes_to_repeat_a_few_long_batches(monkeypatch, before, length, most):
    streams, send = [], Queue.send
    monkeypatch.setattr(Queue, "send", lambda queue, **how: streams.append(queue.stream()) or send(queue, **how))
    with pm.Engine():
        xs, turns = [pm.matrix([float(i)]) for i in range(length)], 4000 // length
        for _ in range(before):  # which is where the first batch ends, and never comes again
            xs[0] * 2
        for _ in range(turns):
            for x in xs:
                x.copy_(x + 1)
        assert len(set(streams[-40:])) <= most and len(streams) < 2 * 4000 / MAX_BATCH * 1.25
        assert xs[-1].item() == length - 1 + turns


def test_a_signature_is_planned_once_and_plans_are_bounded(monkeypatch):
    made, make_plan = [], engine_module.make_plan
    monkeypatch.setattr(engine_module, "make_plan", lambda *given: made.append(given[1].name) or make_plan(*given))
    monkeypatch.setattr(engine_module, "MAX_PLANS", 16)
    with pm.Engine() as engine:
        x = pm.matrix(np.ones(400, "float32"))
        assert [(x + 1)[0].item() for _ in range(3)] == [2] * 3 and made == ["add"]
        results = [x[: 4 * n] + 1 for n in range(1, 40)]
        assert len(engine.plans) <= 16
        assert all(y.tolist() == [2] * 4 * n for n, y in enumerate(results, 1))


def test_an_unseen_size_compiles_nothing(engine):
    w = pm.ones((8, 8, 3, 3))

    def network(height, width):
        x = pm.matrix(np.ones((1, 8, height, width), "float32"))
        return pm.upsample2d(pm.max_pool2d(pm.relu(pm.conv2d(x, w)) + 1, 2), 2).mean().item()

    assert network(34, 42) == 73
    kernels = set(engine.pipelines.built)
    assert [network(*size) for size in [(38, 34), (42, 50), (50, 34)]] == pytest.approx([73] * 3)
    assert set(engine.pipelines.built) == kernels


def test_every_launch_belongs_to_semantic_dispatches_or_packs_weights_for_one():
    x, w = pm.ones((1, 8, 6, 6)), pm.matrix(np.ones((8, 8, 3, 3), "float32"), requires_grad=True)
    with helpers.checked() as checker:
        pm.capture(lambda: pm.relu(pm.conv2d(x, w)).sum().backward())()
    names = {semantic.contract.name for launch in checker.launches for semantic in launch.semantics}
    assert names >= {"conv2d", "relu", "relu_backward", "conv_weight_gradient"}
    assert all(launch.semantics or launch.plan.label.endswith(" (packing)") for launch in checker.launches)


@dataclasses.dataclass(frozen=True)
class Faulty(Operator):
    """A copy, with one fault."""

    fault: str
    name = "faulty"

    def infer(self, x):
        return x.like()

    def reference(self, x):
        return x

    def lower(self, on, x, y):
        written = y.restride([y.shape[0] + {"stray": 1, "short": -1}.get(self.fault, 0)], [1])
        map_elements(on, f"y = {2.0 if self.fault == 'value' else 1.375};", reads={}, writes={"y": written})


@pytest.mark.parametrize(
    ("fault", "says"), [("stray", "wrote outside its output"), ("short", "at [8] it is nan"), ("value", "9 of 9")]
)
def test_the_checker_finds_a_faulty_kernel(fault, says):
    x = pm.matrix([1.375] * 9)
    with observe(Checker()) as checker:
        right = apply(Faulty("none"), x)
        apply(Faulty(fault), x)
    ((launch, text),) = checker.findings
    assert launch is checker.launches[1] and says in text and right.tolist() == x.tolist()


def test_operands_from_two_engines_are_refused():
    here = pm.matrix([1.0], requires_grad=True)
    with pm.Engine():
        there = pm.matrix([2.0])
        for mix in (pm.add, lambda a, b: b.copy_(a.detach()), pm.capture(pm.add), pm.capture(lambda a, b: (-a, -b))):
            with pytest.raises(ValueError, match="two engines"):
                mix(here, there)
        with pytest.raises(ValueError, match="two engines"):
            pm.capture(lambda b: (-b, here))(there)
        with pytest.raises(ValueError, match="grad has shape"):
            here.backward(there)
        assert (pm.matrix(here, engine=there.engine) + there).item() == 3


@pytest.mark.parametrize(("dtype", "feature"), [("float16", "storageBuffer16BitAccess"), ("float64", "shaderFloat64")])
def test_a_missing_dtype_names_its_feature(dtype, feature):
    engine = helpers.engine_like(without=("float16", "float64", "cooperative_matrix"))
    x = pm.matrix([1.0], engine=engine)
    for call in (lambda: pm.matrix([1.0], dtype, engine=engine), lambda: x.astype(dtype)):
        with pytest.raises(TypeError, match=feature):
            call()


def test_a_device_is_chosen_by_index_name_or_environment(monkeypatch):
    device = pm.devices()[-1]
    monkeypatch.setenv("PUMICE_DEVICE", "no such device")
    for wanted in (device.index, device.name.upper()[:6]):
        with pm.Engine(wanted) as engine:
            assert engine.device.name == device.name and pm.default_engine() is engine
    with pytest.raises(ValueError, match="PUMICE_DEVICE='no such device' matches no device"):
        pm.Engine()
    with pytest.raises(ValueError, match="device=99 matches no device"):
        pm.Engine(99)
    with pytest.raises(TypeError, match="index or part of a name"):
        pm.Engine(1.5)


def test_import_opens_no_driver_and_loads_nothing_heavy():
    code = """
import sys, pumice
from pumice.engine.vulkan import bridge
heavy = {"asyncio", "onnx", "PIL", "safetensors", "torch", "tqdm"}
print(bridge.library.cache_info().currsize, *heavy & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "0\n"


def test_a_kept_batch_does_not_stand_for_a_new_program_at_the_same_place():
    with pm.Engine() as engine:
        x = pm.matrix([1.0, 2.0])
        for n in range(12):
            assert [(x + n).tolist() for _ in range(4)] == [[1 + n, 2 + n]] * 4
            engine.forget_plans()
            gc.collect(1)
            engine.synchronize()
