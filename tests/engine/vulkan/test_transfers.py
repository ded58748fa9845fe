"""Bytes between the host and the device."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pumice as pm
from pumice.engine.vulkan import transfers

pytestmark = pytest.mark.host


@pytest.fixture(params=["discrete", "integrated"])
def engine(request):
    with pm.Engine(dataclasses.replace(pm.default_engine().device, kind=request.param)) as engine:
        yield engine


@pytest.mark.parametrize("size", [2001, 4096 * 3, 100_003, 2 * transfers.CHUNK + 5, 5 * transfers.CHUNK + 5])
def test_bytes_that_several_threads_copy_all_arrive(engine, monkeypatch, size):
    monkeypatch.setattr(transfers, "_BYTES_PER_THREAD", 1000)
    monkeypatch.setattr(transfers, "_MAX_THREADS", 3)
    values = np.random.default_rng(size).integers(0, 256, 2 * size, np.uint8)
    for array in values[:size], values[::2], values[: size - 1 : -1]:
        np.testing.assert_array_equal(pm.matrix(array).numpy(), array)


def test_a_kept_copy_does_not_outlive_its_memory(engine):
    for turn in range(4):  # each has the same addresses, in a new block
        assert pm.matrix([turn] * 4).tolist() == [turn] * 4
        engine.trim()
        assert engine.memory().reserved == 0


def test_an_idle_device_that_shares_memory_copies_nothing(engine, monkeypatch):
    copies, copy = [], engine.queue.copy
    monkeypatch.setattr(engine.queue, "copy", lambda *how: [copies.append(how), copy(*how)])
    x = pm.matrix([1.0, 2.0])
    mapping = engine.queue.mappings.get(x._view.address >> 32)
    assert (x + 1).tolist() == [2, 3]
    assert len(copies) == (2 if mapping is None else 0 if mapping.is_cached else 1)
    if pm.devices()[engine.device.index].kind == "cpu":
        assert (mapping is None) == (engine.device.kind == "discrete")


def test_an_upload_does_not_overtake_work_that_reads_the_same_memory(engine):
    results = []
    for turn in range(6):
        results.append(pm.matrix(np.full(1000, turn, np.int32)) + 1)  # The operand's memory is free again at once.
    assert [set(y.tolist()) for y in results] == [{turn + 1} for turn in range(6)]


@pytest.mark.parametrize("part", [np.s_[:], np.s_[1:], np.s_[:, ::2], np.s_[2, 3], np.s_[:0]])
@pytest.mark.parametrize("order", "CF")
def test_values_can_go_into_the_callers_array(engine, part, order):
    values = np.arange(35, dtype=np.float32).reshape(5, 7)
    out = np.empty(values[part].shape, np.float32, order)
    assert pm.matrix(values)[part].numpy(out=out) is out
    np.testing.assert_array_equal(out, values[part])


@pytest.mark.parametrize(
    "out", [[0.0, 0.0], np.zeros(3, np.float32), np.zeros(2), np.zeros(2, ">f4"), np.broadcast_to(np.float32(0), 2)]
)
def test_an_array_that_cannot_take_the_values_is_left_alone(out):
    with pytest.raises((TypeError, ValueError), match=r"out must be a writable .* shape \(2,\) and dtype float32, not"):
        pm.matrix([1.0, 2.0]).numpy(out=out)
    assert not np.any(out)


def test_large_reads_on_several_threads_stay_as_they_were_returned(engine, monkeypatch):
    monkeypatch.setattr(transfers, "_MAX_THREADS", 3)
    values = np.arange(transfers.CHUNK // 4 + 5, dtype=np.int32)
    x = pm.matrix(values)
    with ThreadPoolExecutor(3) as threads:
        arrays = list(threads.map(lambda n: (x + n).numpy(), range(6)))
    for n, array in enumerate(arrays):
        assert np.array_equal(array, values + n)


@pytest.mark.parametrize("sizes", [[5] * 4, [5, 6, 7, 8], [transfers.CHUNK * 5 // 4 + 3] * 4])
def test_reading_a_captured_result_does_not_wait_for_later_calls(engine, sizes):
    double, last = pm.capture(lambda x: 2 * x), None
    for turn, size in enumerate(sizes):
        started, values = double(pm.matrix(np.arange(size, dtype=np.int32) + turn)), np.arange(size) + turn
        if last is not None:
            newest = engine.queue.submitted
            assert np.array_equal(last[0].numpy(), 2 * last[1])
            assert engine.queue.finished < newest
        last = started, values


def test_a_captured_result_that_was_written_since_is_read_after_that_write(engine):
    double = pm.capture(lambda x: 2 * x)
    y, _later = double(pm.ones(3)), double(pm.ones(3))
    y[1:] += 1
    assert y.tolist() == [2, 3, 3]
