"""Bytes between the host and the device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pumice as pm
from pumice.engine.vulkan import transfers

pytestmark = pytest.mark.host


@pytest.mark.parametrize("size", [2001, 4096 * 3, 100_003, 2 * transfers.CHUNK + 5])
def test_bytes_that_several_threads_copy_all_arrive(monkeypatch, size):
    monkeypatch.setattr(transfers, "_BYTES_PER_THREAD", 1000)
    monkeypatch.setattr(transfers, "_MAX_THREADS", 3)
    values = np.random.default_rng(size).integers(0, 256, 2 * size, np.uint8)
    for array in values[:size], values[::2], values[: size - 1 : -1]:
        np.testing.assert_array_equal(pm.matrix(array).numpy(), array)


def test_a_kept_copy_does_not_outlive_its_memory():
    with pm.Engine() as engine:
        for turn in range(4):  # each has the same addresses, in a new block
            assert pm.matrix([turn] * 4).tolist() == [turn] * 4
            engine.trim()
            assert engine.memory().reserved == 0


def test_large_reads_on_several_threads_stay_as_they_were_returned(monkeypatch):
    monkeypatch.setattr(transfers, "_MAX_THREADS", 3)
    values = np.arange(transfers.CHUNK // 4 + 5, dtype=np.int32)
    x = pm.matrix(values)
    with ThreadPoolExecutor(3) as threads:
        arrays = list(threads.map(lambda n: (x + n).numpy(), range(6)))
    for n, array in enumerate(arrays):
        assert np.array_equal(array, values + n)
