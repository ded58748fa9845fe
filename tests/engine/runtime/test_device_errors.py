"""An index out of range is noted on the device, and raised by the next read."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

import helpers
import pumice as pm
from pumice.engine.hooks.locations import named
from pumice.engine.runtime import device_errors
from pumice.ml.core.matrix import Matrix
from pumice.ml.operator import apply
from pumice.ml.ops import indexing
from pumice.ml.ops.losses import CrossEntropy, CrossEntropyBackward

# Each takes x of shape (5, 3), and three indices along an axis of size 5.
CALLS = {
    "index_select": lambda x, index: pm.index_select(x, 0, index),
    "gather": lambda x, index: indexing.gather(x, 0, index[None]),
    "gather_nd": lambda x, index: indexing.gather_nd(x.T, pm.stack([index * 0, index], 1)),
    "scatter": lambda x, index: indexing.scatter(x, 0, index[None], x[:1], "add"),
    "scatter in a corner": lambda x, index: indexing.scatter(x, 0, index[:, None], x[:3, :1]),
    "scatter_nd": lambda x, index: indexing.scatter_nd(x, index[:, None], x[:3]),
    "cross_entropy": lambda x, index: pm.cross_entropy(x.T, index),
    "cross_entropy with weights": lambda x, index: pm.cross_entropy(x.T, index, x[:, 0].detach()),
}


def table(**settings):
    return pm.matrix(np.arange(1, 16, dtype=np.float32).reshape(5, 3), **settings)


def pick(index):
    return pm.index_select(pm.matrix([10, 20, 30]), 0, pm.matrix([index]))


@pytest.mark.parametrize("captured", [False, True], ids=["eager", "captured"])
@pytest.mark.parametrize("name", CALLS)
def test_the_next_read_raises_once(name, captured):
    call, x = pm.capture(CALLS[name]) if captured else CALLS[name], table()
    right = call(x, pm.matrix([0, 4, 2])).tolist()
    for stray in (5, -6, 2**32 + 1, -(2**63)):
        result = call(x, pm.matrix([0, stray, 2]))
        with pytest.raises(IndexError, match=rf"^{name.split()[0]}: index {stray} is out of range \D*5\b") as caught:
            result.numpy()
        assert isinstance(caught.value, ValueError)
        assert f"test_device_errors.py, line {CALLS[name].__code__.co_firstlineno}," in str(caught.value)
        assert call(x, pm.matrix([0, 4, 2])).tolist() == right


@pytest.mark.parametrize("name", CALLS)
def test_a_backward_notes_it_too(name, engine):
    """A capture drops a forward whose result nothing reads."""
    x = table(requires_grad=True)
    loss = CALLS[name](x, pm.matrix([0, 7, 2])).sum()
    with pytest.raises(IndexError, match="index 7"):
        engine.synchronize()
    loss.backward()
    with pytest.raises(IndexError, match="index 7"):
        engine.synchronize()
    engine.synchronize()


def test_the_ends_of_the_range(engine):
    assert (pick(-3).item(), pick(2).item()) == (10, 30)
    logits = pm.zeros((2, 3))
    assert pm.cross_entropy(logits, pm.matrix([2, -100]), reduction="none").tolist()[1] == 0
    for target in (pm.matrix([0, -1]), pm.matrix([3, 0], "int32"), pm.matrix([0, 200], "uint8")):
        with pytest.raises(IndexError, match="for 3 classes"):
            pm.cross_entropy(logits, target).item()
    with pytest.raises(IndexError, match=r"index 0 .* size 0"):
        pm.index_select(pm.zeros((0, 2)), 0, pm.matrix([0])).numpy()
    with pytest.raises(IndexError, match="index 9 "):
        pm.index_select(logits, 0, pm.matrix([[9, 0, 0], [1, 9, 0]], "int32").flip(1)[:1]).numpy()


def test_one_error_names_every_line_that_failed(engine):
    with named("encoder"):
        pick(3)
    pick(4)
    with pytest.raises(IndexError) as caught:
        engine.synchronize()
    first, second = sorted(str(caught.value).splitlines())
    assert "index 3 " in first and "in encoder." in first and "index 4 " in second
    engine.synchronize()


def test_an_onnx_node_is_named(tmp_path):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [5, 3])
    index = helper.make_tensor_value_info("index", TensorProto.INT64, [1, "n"])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, "n"])
    graph = helper.make_graph(
        [helper.make_node("GatherElements", ["x", "index"], ["y"], "lookup")], "g", [x, index], [y]
    )
    (tmp_path / "m.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    model, values = pm.load_onnx(tmp_path / "m.onnx"), table().numpy()
    for length in (3, 3, 2, 3, 2):
        with pytest.raises(IndexError, match=r"index 8 .* size 5.*lookup"):
            model.run(None, {"x": values, "index": np.full((1, length), 8)})
        assert model.run(None, {"x": values, "index": np.full((1, length), 1)})[0].tolist() == [[4, 5, 6][:length]]


def test_hooks_and_traces_leave_the_error_to_the_program(tmp_path):
    with helpers.checked(), pm.trace(tmp_path / "t.pmtrace"):
        result = pick(3) + 1
        with pytest.raises(IndexError):
            result.item()
    trace = pm.Trace.load(tmp_path / "t.pmtrace")
    assert trace.check().ok and trace.replay().ok


def test_calls_without_a_record_still_check_and_replay(tmp_path):
    """Traces of earlier versions hold such calls."""
    x, index, classes = table(), pm.matrix([[[7]], [[1]]]), pm.matrix([0, 1, 7, 1, 0])
    with pm.trace(tmp_path / "t.pmtrace"):
        rows = apply(indexing.Gather(0), x, index)
        apply(indexing.Scatter(0, "add"), x, index, rows)
        for weight in ([], [x[0]]):
            loss = apply(CrossEntropy(-100, "sum", 0.0), x, classes, *weight)
            apply(CrossEntropyBackward(-100, "sum", 0.0), x, classes, pm.ones_like(loss), *weight)
    assert rows.tolist() == [[0, 0, 0], [4, 5, 6]]
    trace = pm.Trace.load(tmp_path / "t.pmtrace")
    assert not trace.check().wrong and trace.replay().ok


def test_a_device_with_few_bindings(use):
    use(helpers.engine_like("integrated", bindings=4))
    with pytest.raises(IndexError, match="index 5 "):
        CALLS["cross_entropy with weights"](table(), pm.matrix([0, 5, 2])).item()


def test_threads_that_run_the_same_line_get_their_own_errors():
    with ThreadPoolExecutor(1) as careless, ThreadPoolExecutor(1) as careful:
        for _ in range(2):
            wrong = careless.submit(pick, 3).result()
            assert careful.submit(lambda: pick(1).item()).result() == 20
            assert isinstance(careless.submit(wrong.item).exception(), IndexError)


def test_a_thread_that_hands_its_result_over_hands_over_its_error(engine):
    def load():
        return pm.index_select(pm.matrix([1]), 0, pm.matrix([1]))

    with ThreadPoolExecutor(1) as loader:
        for _ in range(2):
            with pytest.raises(IndexError):
                loader.submit(load).result().item()
            engine.synchronize()
    thread = threading.Thread(target=lambda: (pick(0).item(), pick(3)))
    thread.start(), thread.join()
    with pytest.raises(IndexError):
        engine.synchronize()
    engine.synchronize()


def test_another_kind_of_error_gets_its_identity_and_details(engine):
    seen = []

    def handler(identity, details):
        seen.append((identity, details))
        return OverflowError(identity) if identity == "loud" else None

    for identity in ("quiet", "loud"):
        record = Matrix(device_errors.new_record(engine, handler, identity))
        apply(indexing.Gather(0), pm.matrix([1, 2]), pm.matrix([[7]]), record)
    del record  # what it noted is still raised
    pick(3)
    raised = set()
    for _ in range(2):
        with pytest.raises((OverflowError, IndexError)) as caught:
            engine.synchronize()
        raised.add(caught.type)
    engine.synchronize()
    assert raised == {OverflowError, device_errors.IndexOutOfRangeError}
    assert sorted(seen) == [("loud", (7, 0, 2)), ("quiet", (7, 0, 2))]


def test_records_cost_nothing_until_they_are_used_and_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(device_errors, "MAX_LINE_RECORDS", 300)
    with pm.Engine() as engine:
        assert (pm.ones((2,)) + 1).tolist() == [2, 2] and not engine.after_wait
        kept, x, index = pm.capture(CALLS["index_select"]), table(), pm.matrix([0])
        kept(x, index)
        for number in range(1000):
            with named(f"node{number}"):
                result = pm.index_select(x, 0, index)
            if number % 50 == 0:
                result.numpy()
        gc.collect()
        assert len(engine.state["device_errors"]._entries) < 500
        with pytest.raises(IndexError, match=f"line {CALLS['index_select'].__code__.co_firstlineno},"):
            kept(x, index + 5).numpy()
        with named("last"), pytest.raises(IndexError, match=f"line {sys._getframe().f_lineno + 1}, in last"):
            pm.index_select(x, 0, index + 5).numpy()
