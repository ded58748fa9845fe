"""A captured function takes many sizes and ints from a few recordings, and its code cannot tell."""

import functools
import json
import numbers

import numpy as np
import pytest
from graphs import counted, launches

import helpers
import pumice as pm
from pumice.engine.hooks.context import observe
from pumice.engine.hooks.hook import Hook
from pumice.engine.runtime import specialization

pytestmark = pytest.mark.host


def rows(n, columns=4):
    return pm.matrix(np.random.default_rng(n).normal(size=(n, columns)), "float32")


def test_forty_lengths_are_recorded_a_few_times():
    w = rows(4, 3)

    def fn(x):
        return pm.softmax(x @ w, 0).sum(1) / x.shape[0] + x.shape[0] ** 0.5, x.shape, x[x.shape[0] // 2 :]

    fast, recordings = counted(fn)
    for n in range(1, 41):
        (y, shape, half), (want, _, wanted_half) = fast(x := rows(n)), fn(x)
        helpers.assert_close(y, want.numpy())
        assert shape == (n, 4) and type(shape[0]) is int and half.tolist() == wanted_half.tolist()
    assert len(recordings) <= 4


def test_forty_positions_are_recorded_a_few_times():
    table = rows(40)

    def step(x, position):
        at = pm.index_select(table, 0, pm.matrix([position]))[0]
        return x * position + table[position] - at + table[: position + 1].sum(0) + (x == position)

    fast, recordings = counted(step)
    for position in range(40):
        x = pm.matrix([1.0, 2.0, 5.0, 7.0])
        helpers.assert_close(fast(x, position), step(x, position).numpy())
    assert len(recordings) <= 4
    with pytest.raises(IndexError, match="40"):
        fast(x, 40)


def test_a_training_step_takes_batches_of_many_sizes():
    losses = []
    for how in (lambda step: step, pm.capture):
        w = pm.matrix(rows(4, 2), requires_grad=True)
        optimizer = pm.optim.SGD([w], lr=0.1, momentum=0.5)

        @how
        def step(x, w=w, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := (pm.tanh(x @ w) ** 2).mean()).backward()
            optimizer.step()
            return loss.detach()

        losses.append([step(rows(n)).item() for n in range(2, 22)])
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-4)
    assert len(list(step.graphs())) <= 3


USES = {
    "isinstance": lambda n: isinstance(n, int) + 2 * isinstance(n, numbers.Integral) + 4 * isinstance(n / 2, float),
    "a set": lambda n: int(n in {5, 9}),
    "a dict": lambda n: {6: 60, 7: 70}.get(n, -1),
    "a cache": functools.cache(lambda n: n * n),
    "a loop": lambda n: sum(range(n)),
    "a branch": lambda n: n if n % 3 else -n,
    "text": lambda n: len(f"{n:b}" + json.dumps([n]) + "-" * n),
    "numpy": lambda n: float(np.sqrt(n) + np.arange(n).sum()),
    "methods": lambda n: n.to_bytes(2, "big")[1] + divmod(n, 4)[1] + round(n / 3) + (n ^ 5) + ~n,
}


@pytest.mark.parametrize("name", USES)
def test_a_size_behaves_as_an_int(name, monkeypatch):
    monkeypatch.delenv("PUMICE_STRICT_SIZES", raising=False)
    fast = pm.capture(lambda x: x.sum() * 0 + USES[name](x.shape[0]))
    lengths = [2, 3, 4, 5, 6, 7, 8, 9, 4, 5]
    assert [fast(pm.ones(n)).item() for n in lengths] == pytest.approx([USES[name](n) for n in lengths])


def test_a_size_that_is_kept_is_the_int_that_it_was():
    seen = []
    fast = pm.capture(lambda x: seen.append(x.shape[0]) or x + 1)
    for n in (2, 3):
        fast(pm.ones(n))
    assert (seen[1] + 1, 2 * seen[1], {3: "found"}[seen[1]], pm.ones(seen[1]).sum().item()) == (4, 6, "found", 3)


def test_sizes_that_keep_coming_get_a_fixed_graph():
    fast = pm.capture(lambda x: x + 1)
    for n in [2, *[3] * (specialization.HOT + 2)]:
        fast(pm.ones(n))
    assert [graph.is_dynamic for graph in fast.graphs()] == [True, False, False]


class Traffic(Hook):
    """Watches without changing how a graph runs."""

    stepwise = False

    def __init__(self):
        self.copied_bytes, self.launches = 0, []

    def copied(self, queue, source, target, size):
        self.copied_bytes += size

    def launched(self, queue, plan, addresses, origins):
        self.launches.append(plan)

    def ran(self, queue, part):
        self.launches += [launch.plan for launch in part.launches]


@pytest.mark.parametrize("positions", [[5] * 12, range(12)])
def test_a_step_that_writes_one_row_of_a_large_argument_moves_that_row_alone(positions):
    @pm.capture
    def step(cache, row, position):
        cache[position] = row

    caches, row = [pm.zeros((4096, 64)) for _ in positions], pm.ones(64)
    for cache, position in zip(caches, positions, strict=True):
        with observe(Traffic()) as traffic:
            step(cache, row, position)
        assert traffic.copied_bytes <= 256 and sum(plan.bytes for plan in traffic.launches) <= 4 * 256
        assert cache.sum().item() == cache[position].sum().item() == 64


def test_a_trace_records_the_dynamic_graph_that_runs_without_one(tmp_path):
    w = rows(4, 3)
    fast, recordings = counted(lambda x: pm.relu(x @ w + 1).sum(0))
    untraced = [fast(rows(n)).numpy() for n in (5, 9, 11)][-1]
    for data in (False, True):
        with pm.trace(tmp_path / "t.pmtrace", data=data):
            traced = fast(rows(11)).numpy()
        trace = pm.Trace.load(tmp_path / "t.pmtrace")
        assert [one.contract for one in trace] == ["matmul", "add", "relu", "sum"] and trace[0].inputs[0].shape == (
            11,
            4,
        )
        assert traced.tobytes() == untraced.tobytes() and len(recordings) == 2
    assert trace.check().ok
    assert [launch.plan.label for launch in next(fast.graphs()).launches] == ["matmul+add+relu", "sum"]
    assert len(launches(fast)) == 2


def test_a_formula_that_changes_its_type_or_raises_does_so_in_a_replay_too():
    x, fast = pm.matrix([1, 2]), pm.capture(lambda x, n: x + 2**n)
    assert [fast(x, n).tolist() for n in (1, 2, 3, -1)] == [[3, 4], [5, 6], [9, 10], [1.5, 2.5]]

    def guarded(x, n):
        try:
            1 / n
        except ZeroDivisionError:
            return x * 0
        return x * 2

    fast = pm.capture(guarded)
    assert [fast(x, n).tolist() for n in (2, 3, 0)] == [[2, 4], [2, 4], [0, 0]]
