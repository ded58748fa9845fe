"""A graph holds loops, branches and sizes that depend on data."""

import numpy as np
import pytest
from graphs import N, assert_text, counted, traced

import helpers
import pumice as pm
from pumice.engine.passes.partition import partition
from pumice.ml.ops import sequences
from pumice.ml.transforms import control
from pumice.ml.transforms.function import CompiledFunction

pytestmark = pytest.mark.host


def turn(i, carried, x):
    return [pm.tanh(carried[0] + x[i])]


def recurrence(x):
    return -control.loop(x.shape[0], turn, [pm.zeros(4)], x * 2)[0]


def test_a_loop_cuts_the_graph_into_regions():
    assert_text(
        partition(traced(recurrence, (N, 4))),
        """
        graph(%0: float32[s0, 4])
          %1: float32[4], %2: float32[s0, 4] = region(%0)
            graph(%0: float32[s0, 4])
              %1: float32[4] = fill(shape=(4,), dtype='float32', order=(0,), value='0')
              %2: float32[s0, 4] = mul(%0, scalars=(None, '2'))
              return %1, %2
          %3: float32[4] = loop(%1, %2)
          %4: float32[4] = region(%3)
            graph(%0: float32[4])
              %1: float32[4] = neg(%0)
              return %1
          return %4
        """,
    )


def test_a_loop_of_any_length_is_recorded_a_few_times():
    fast, recordings = counted(recurrence)
    for n in range(3, 12):
        x = pm.randn((n, 4))
        helpers.assert_close(fast(x), recurrence(x).numpy())
    assert len(recordings) == 2
    assert 0 < str(next(fast.graphs()).graph).count("add+tanh") <= 4  # the body's graphs


def test_a_loop_ends_when_its_condition_does_and_its_writes_are_seen():
    def halve(i, carried, log):
        log[i] = carried[1]
        return [carried[1] > 2, carried[1] / 2]

    fast = pm.capture(lambda x, log: control.loop(6, halve, [x > 1, x], log, while_first=True)[1] + log.sum())
    for start, seen in ((8.0, [8, 4, 2]), (0.5, []), (3.0, [3, 1.5])):
        log = pm.zeros(6)
        assert fast(pm.matrix(start), log).item() == start / 2 ** len(seen) + sum(seen)
        assert log.tolist() == seen + [0] * (6 - len(seen))


def test_a_branch_takes_the_side_that_the_data_chooses():
    fast, recordings = counted(lambda x: control.branch(x.sum() > 0, lambda x: [x * 2], lambda x: [x], x + 1)[0] - 1)
    assert [fast(pm.full(n, value)).tolist() for n, value in ((2, 1.0), (2, -3.0), (3, 2.0), (4, -2.0))] == [
        [3] * 2,
        [-3] * 2,
        [5] * 3,
        [-2] * 4,
    ]
    assert len(recordings) == 2
    with pytest.raises(ValueError, match="both sides"):
        pm.capture(lambda x: control.branch(x.sum() > 0, lambda x: [x], lambda x: [x[:1]], x))(-pm.ones(2))


def test_a_size_that_is_read_from_the_data_is_a_symbol_of_the_rest():
    rest = CompiledFunction(lambda read, counts, shape: sequences.nonzero_places(counts, shape, read))

    def places(x):
        counts, count = sequences.count_nonzero_so_far(x)
        return control.with_host_work(lambda count: [count.item()], count, rest, counts, x.shape)

    fast = pm.capture(places)
    for count in range(2, 9):
        values = np.arange(10) % 9 < count
        assert fast(pm.matrix(values)).tolist() == np.argwhere(values).tolist()
    (graph,) = fast.graphs()
    assert "read_sizes" in str(graph.graph) and len(list(rest.graphs())) == 2
