"""A cache that a function appends to grows in place, and every result that is still held stays right."""

import numpy as np
import pytest
from graphs import counted
from single_nodes import floats

import helpers
import pumice as pm
from pumice.engine.hooks.context import observe
from pumice.engine.hooks.hook import Hook
from pumice.engine.runtime import growth

pytestmark = pytest.mark.host


@pytest.fixture(autouse=True)
def symbolic_sizes_must_work(monkeypatch):
    monkeypatch.setenv("PUMICE_STRICT_SIZES", "1")


class Copies(Hook):
    stepwise, bytes = False, 0

    def copied(self, queue, source, target, size):
        self.bytes += size if source is not None else 0


def step(past, x):
    present = pm.concat([past, x * 2], 2)
    return present.sum(2), present


def grown(fast, shape, steps):
    """Each result with the array that it must equal."""
    past = pm.matrix(want := floats(*shape))
    for i in range(steps):
        x = floats(*shape[:2], 1, shape[3]) + i
        (total, past), want = fast(past, pm.matrix(x)), np.concatenate([want, x * 2], 2)
        helpers.assert_close(total, want.sum(2), 1e-4)
        yield past, want


@pytest.mark.parametrize("shape", [(1, 3, 2, 4), (2, 3, 5, 3), (2, 1, 0, 4)])
def test_steps_copy_nothing_and_record_nothing(shape):
    fast, recordings = counted(step)
    steps = grown(fast, shape, 40)
    held, count = [next(steps) for _ in range(4)], len(recordings)
    held += steps
    assert len(recordings) == count <= 4 and any(one.extends for one in fast.graphs())
    assert len({present._view.address for present, _ in held[4:]}) == 1
    for present, want in held:
        assert np.array_equal(present.numpy(), want)


def test_copies_add_up_to_a_few_times_the_final_length(monkeypatch):
    monkeypatch.setattr(growth, "_LEAST_SPARE", 0)
    fast, past, x = pm.capture(step), pm.zeros((1, 2, 2, 8)), pm.ones((1, 2, 1, 8))
    with observe(Copies()) as copies:
        for _ in range(200):
            _, past = fast(past, x)
    assert copies.bytes <= 4 * 4 * past.size and past.sum().item() == 200 * 32


def test_one_past_is_extended_many_times():
    fast, recordings = counted(step)
    (past, want), count = list(grown(fast, (2, 2, 3, 4), 4))[-1], len(recordings)
    beams = [fast(past, pm.full((2, 2, 1, 4), float(i)))[1] for i in range(20)]
    beams.append(fast(past[:, :, :-2], pm.full((2, 2, 1, 4), 20.0))[1])
    for i, beam in enumerate(beams):
        kept = want[:, :, : beam.shape[2] - 1]
        assert np.array_equal(beam.numpy(), np.concatenate([kept, np.full((2, 2, 1, 4), 2.0 * i)], 2))
    assert np.array_equal(past.numpy(), want) and len(recordings) == count


def _captured_state(x):
    pm.capture(lambda: x.copy_(0))()


@pytest.mark.parametrize("which", [-1, -2])
@pytest.mark.parametrize("clear", [lambda x: x[:].copy_(0), pm.capture(lambda x: x.copy_(0)), _captured_state])
def test_a_write_reaches_only_its_own_result(clear, which):
    fast = pm.capture(step)
    held = list(grown(fast, (1, 2, 3, 4), 6))
    written, _ = held.pop(which)
    view = written[0]
    clear(written)
    assert not view.numpy().any() and not fast(written, pm.zeros((1, 2, 1, 4)))[1].numpy().any()
    for present, want in held:
        assert np.array_equal(present.numpy(), want)


def test_a_function_that_reads_a_result_from_outside_sees_a_later_write():
    (*_, (present, want)) = grown(pm.capture(step), (1, 2, 3, 4), 4)
    doubled = pm.capture(lambda: present.flip(2).max(2))
    assert np.array_equal(doubled().numpy(), want.max(2))
    present[:] = 7
    assert (doubled().numpy() == 7).all()
