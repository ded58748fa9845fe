"""Tensors that are live together never share bytes, and placing them takes about linear work."""

import itertools
import random
import sys

import pytest

from pumice.engine.passes import arena

pytestmark = pytest.mark.host


def drawn(seed):
    draw = random.Random(seed)
    firsts = [draw.randrange(30) for _ in range(40)]
    return [arena.Lifetime(256 * draw.randint(1, 9), at, at + draw.choice([0, 1, 2, 20])) for at in firsts]


def assert_apart(lifetimes, sizes, places):
    assert all(offset + one.size <= sizes[which] for one, (which, offset) in zip(lifetimes, places, strict=True))
    for (a, (i, at_a)), (b, (j, at_b)) in itertools.combinations(zip(lifetimes, places, strict=True), 2):
        if i == j and a.first <= b.last and b.first <= a.last:
            assert at_a + a.size <= at_b or at_b + b.size <= at_a


@pytest.mark.parametrize("seed", range(20))
def test_live_tensors_lie_apart(seed):
    lifetimes = drawn(seed)
    peak, (sizes, places) = max(arena.live(lifetimes)), arena.place(lifetimes)
    assert_apart(lifetimes, sizes, places)
    assert sum(sizes) <= 1.5 * peak
    assert_apart(lifetimes, *arena.place(lifetimes, 4096))
    assert_apart(lifetimes, *arena.squeeze(lifetimes, 2 * peak))
    others = [arena.Lifetime(other.size, one.first, one.last) for one, other in zip(lifetimes, drawn(-1), strict=True)]
    assert_apart(others, *arena.restack(others, places))


def lines_run(function, *arguments):
    count = itertools.count()

    def tracer(*_):
        next(count)
        return tracer

    outer = sys.gettrace()
    sys.settrace(tracer)
    try:
        function(*arguments)
    finally:
        sys.settrace(outer)
    return next(count)


def test_a_training_step_ten_times_as_deep_takes_about_ten_times_the_work():
    def step(depth):
        saved = [arena.Lifetime(256 << i % 3, i, 2 * depth - i) for i in range(depth)]
        return [*saved, *(arena.Lifetime(512, i, i + 1) for i in range(2 * depth))]

    def plan(lifetimes):
        arena.restack(lifetimes, arena.place(lifetimes)[1])

    assert lines_run(plan, step(1000)) < 16 * lines_run(plan, step(100))
