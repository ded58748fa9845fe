"""Bytes between the host and the device."""

import numpy as np
import pytest

import pumice as pm
from pumice.engine import transfers

pytestmark = pytest.mark.host


@pytest.mark.parametrize("size", [2001, 4096 * 3, 100_003, transfers.CHUNK + 5])
def test_bytes_that_several_threads_copy_all_arrive(monkeypatch, size):
    monkeypatch.setattr(transfers, "_BYTES_PER_THREAD", 1000)
    monkeypatch.setattr(transfers, "_MAX_THREADS", 3)
    values = np.random.default_rng(size).integers(0, 256, 2 * size, np.uint8)
    for array in values[:size], values[::2], values[: size - 1 : -1]:
        np.testing.assert_array_equal(pm.matrix(array).numpy(), array)


def test_a_kept_copy_does_not_outlive_its_memory():
    with pm.Engine() as engine:
        for turn in range(3):  # each has the same addresses, in a new block
            assert pm.matrix([turn] * 4).tolist() == [turn] * 4
            engine.trim()
            assert engine.memory().reserved == 0
