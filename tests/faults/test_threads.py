"""Threads that share an engine, and use after close."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import helpers
import pumice as pm

THREADS = 8


def on_threads(work):
    """They start together and switch often, so that races have their chance."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as workers:
            list(workers.map(lambda number: (start.wait(), work(number)), range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def whole(seed, *shape):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype("float32")


def test_threads_share_an_engine_its_weights_and_a_captured_function():
    with pm.Engine() as engine:
        weights = whole(0, 16, 16)
        w = pm.matrix(weights)
        fast = pm.capture(lambda x: pm.relu(x @ w).sum(0))

        def work(number):
            for turn in range(12):
                array = whole([number, turn], 8 + 4 * (turn % 3), 16)
                x = pm.matrix(array, requires_grad=True, engine=engine)
                pm.relu(x @ w).sum().backward()
                np.testing.assert_array_equal(fast(x.detach()).numpy(), np.maximum(array @ weights, 0).sum(0))
                np.testing.assert_array_equal(x.grad.numpy(), (array @ weights > 0) @ weights.T)
                if number == 0 and turn % 6 == 0:
                    engine.trim()

        on_threads(work)
        assert sum(not graph.is_dynamic for graph in fast.graphs()) <= 3 and len(list(fast.graphs())) <= 5


def test_threads_share_a_loaded_model():
    weights = whole(0, 8, 4, 3, 3)
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["c"], pads=[1] * 4), helper.make_node("Relu", ["c"], ["y"])],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 4, "h", 8])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 8, "h", 8])],
        [numpy_helper.from_array(weights, "w")],
    )
    model = pm.load_onnx(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString())

    def work(number):
        for turn in range(12):
            x = whole([number, turn], 1, 4, 8 + 2 * ((number + turn) % 11), 8)
            wanted = torch.relu(torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(weights), padding=1))
            helpers.assert_close(model.run(None, {"x": x})[0], wanted)

    on_threads(work)


@pytest.mark.host
def test_grad_mode_capture_tracing_and_the_default_engine_are_per_thread(engine, tmp_path):
    x = pm.matrix([1.0, 2.0], requires_grad=True)

    def elsewhere():
        with ThreadPoolExecutor(1) as worker:
            seen = worker.submit(lambda: ((y := x + 1).requires_grad, y.tolist(), pm.default_engine())).result()
        assert seen == (True, [2, 3], engine)

    for block in (pm.no_grad, pm.Engine):
        with block():
            elsewhere()
    meeting = threading.Barrier(2, timeout=20)
    fast = pm.capture(lambda x: (meeting.wait(), meeting.wait(), -x)[2])
    with ThreadPoolExecutor(1) as other:
        while_recording = other.submit(lambda: (meeting.wait(), elsewhere(), meeting.wait()))
        assert fast(x).tolist() == [-1, -2] and len(next(fast.graphs()).launches) == 1
        while_recording.result()
    with pm.trace(tmp_path / "run.pmtrace"):
        elsewhere()
        pm.neg(x)
    assert len(list(pm.Trace.load(tmp_path / "run.pmtrace"))) == 1


@pytest.mark.host
def test_closing_under_busy_threads_gives_each_an_error():
    engine, errors = pm.Engine(), []
    x = pm.matrix([1.0, 2.0], engine=engine)

    def work(number):
        with pytest.raises(RuntimeError, match="closed") as error:
            for turn in range(10**9):
                assert (x + 1).tolist() == [2, 3]
                if (number, turn) == (0, 5):
                    engine.close()
        errors.append(error)

    on_threads(work)
    assert len(errors) == THREADS


@pytest.mark.host
def test_use_after_close_is_an_error():
    fast = pm.capture(lambda x: x + 1)
    with pm.Engine() as engine:
        x = pm.matrix([1.0, 2.0], requires_grad=True)
        loss = (fast(x.detach()) * x).sum()
    engine.close()
    uses = [x.numpy, loss.backward, engine.synchronize, engine.memory, engine.trim, lambda: x + 1, lambda: pm.exp(x)]
    uses += [lambda: fast(x.detach()), lambda: pm.capture(pm.neg)(x), lambda: pm.matrix(1, engine=engine)]
    for use in uses:
        with pytest.raises(RuntimeError, match="this Engine is closed"):
            use()
    assert repr(x) == "Matrix(shape=(2,), dtype=float32, requires_grad=True)"
    assert fast(pm.matrix([1.0, 2.0])).tolist() == [2, 3]
