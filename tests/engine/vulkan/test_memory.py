"""The pool, the arenas of captured graphs, and running out of memory."""

import gc
import itertools
import sys

import numpy as np
import pytest

import pumice as pm
from pumice.engine.ir.spec import ALIGNMENT
from pumice.engine.passes import arena
from pumice.engine.vulkan.pool import footprint
from pumice.ml.ops.indexing import scatter_nd

pytestmark = pytest.mark.host
MIB = 1 << 20


def megabytes(count, value=1.0):
    return pm.full(int(count * MIB) // 4, value)


def test_storage_returns_to_the_pool_when_its_last_view_dies():
    with pm.Engine() as engine:
        x = megabytes(1)
        view, address = x[5:9], x._view.address
        del x
        assert engine.memory().used == MIB
        del view
        assert engine.memory().used == 0
        assert megabytes(1)._view.address == address


def test_memory_that_is_handed_out_again_does_not_disturb_work_in_flight():
    x = pm.zeros(1 << 16)
    results = [((x + 1) + pm.matrix(np.full(1 << 16, i, "float32")))[:4].clone() for i in range(100)]
    assert [y.tolist() for y in results] == [[i + 1] * 4 for i in range(100)]


def test_the_pool_never_hands_out_a_byte_twice_and_merges_what_comes_back():
    random, live = np.random.default_rng(0), []
    with pm.Engine() as engine:
        for _ in range(2000):
            if live and random.random() < len(live) / 60:
                live.pop(random.integers(len(live)))
            else:
                live.append(engine.allocate(int(2 ** random.uniform(0, 22.5))))
            spans = sorted((storage.address, storage.address + storage.pooled) for storage in live)
            assert all(start % ALIGNMENT == 0 for start, _ in spans)
            assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
            if random.random() < 0.05:
                assert engine.memory().used == sum(storage.pooled for storage in live)
        live.clear()
        engine.trim()
        memory = engine.memory()
        assert (memory.used, memory.reserved) == (0, 0) and memory.peak > 4 * MIB


@pytest.mark.parametrize("seed", range(5))
def test_an_arena_shares_bytes_only_between_tensors_that_are_never_live_together(seed):
    random = np.random.default_rng(seed)
    lives = [arena.Lifetime(int(random.integers(1, 99)), t, t + int(random.integers(6))) for t in range(60)]
    sizes, places = arena.place(lives, limit=200)
    for (a, (home, at)), (b, (other_home, other_at)) in itertools.combinations(zip(lives, places, strict=True), 2):
        assert at + a.size <= sizes[home] <= 200
        assert home != other_home or a.last < b.first or at + a.size <= other_at or other_at + b.size <= at
    assert sum(sizes) < sum(life.size for life in lives) / 4


def test_a_full_engine_says_the_sizes_and_goes_on():
    with pm.Engine(memory_limit=10 * MIB) as engine:
        kept = megabytes(6)
        says = "no room for 6,291,456 bytes .* 6,291,456 are in use.* memory_limit is 10,485,760"
        for attempt in (lambda: kept + 1, lambda: pm.matrix(np.ones(6 * MIB, "uint8"))):
            with pytest.raises(MemoryError, match=says):
                attempt()
        assert kept[-1].item() == megabytes(3)[-1].item() == 1
        kept = None
        assert megabytes(10, 3.0)[-1].item() == 3
        assert engine.memory().peak == 10 * MIB


def test_a_capture_that_does_not_fit_has_no_effects_and_works_once_there_is_room():
    with pm.Engine(memory_limit=12 * MIB):
        count, ballast, x = pm.zeros(4), megabytes(7), megabytes(2)
        fast = pm.capture(lambda x: (count.copy_(count + 1), x + 1)[1])
        with pytest.raises(pm.OutOfMemoryError):
            fast(x)
        del ballast
        assert fast(x)[0].item() == 2 and count.tolist() == [1] * 4


def test_packed_weights_and_garbage_are_freed_before_memory_runs_out():
    with pm.Engine(memory_limit=4 * MIB) as engine:
        x, w = pm.ones((1, 128, 3, 3)), pm.ones((192, 128, 3, 3))
        assert pm.conv2d(x, w).numpy().max() == 128 * 9
        assert w._view.storage.prepacked
        gc.disable()
        try:
            cycle = [megabytes(1)]
            cycle.append(cycle)
            del cycle
            assert megabytes(3)[-1].item() == 1
        finally:
            gc.enable()
        assert engine.memory().used < MIB
        assert pm.conv2d(x, w).numpy().max() == 128 * 9


@pytest.mark.parametrize("limit", [0, -1, 1.5, "1GB", True])
def test_a_bad_memory_limit_is_refused(limit):
    with pytest.raises(ValueError, match="memory_limit must be a positive whole number"):
        pm.Engine(memory_limit=limit)


@pytest.mark.parametrize("is_tight", [False, True])
def test_scratch_memory_disturbs_no_matrix_whether_or_not_a_gap_holds_it(is_tight):
    values = np.random.default_rng(0).uniform(1, 2, (4, 1024)).astype("float32")
    with pm.Engine() as engine:
        x, results = pm.matrix(values), []
        rows = pm.arange(3, -1, -1)[:, None]
        for _ in range(3):
            memory = engine.memory()
            room = max(memory.reserved - memory.used - values.nbytes, 4)
            ballast = pm.full(room // 4, 7.0) if is_tight else x
            results.append((scatter_nd(x, rows, x, "add"), ballast))
        assert any(plan.scratch[0] for plan in engine.plans.values())
        for y, ballast in results:
            np.testing.assert_allclose(y.numpy(), values + values[::-1], 1e-5)
            assert (ballast.numpy() == (7 if is_tight else values)).all()


def test_freeing_runs_no_python_code_in_which_ctrl_c_would_be_lost():
    with pm.Engine() as engine:
        x, w = pm.ones((1, 8, 8, 8)), pm.ones((8, 8, 3, 3))
        doomed = [x, w, pm.conv2d(x, w), engine.queue.record([(next(iter(engine.plans.values())).program, [0])])]
        assert w._view.storage.prepacked
        del x, w
        engine.synchronize()
        called = []
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
        doomed.clear()
        sys.setprofile(None)
        assert (called, engine.memory().used, len(engine.queue.forgotten)) == ([], 0, 1)


def test_an_empty_tensor_has_room_for_its_word_before_the_red_zone():
    assert footprint(0, 256) >= 4 + 256
