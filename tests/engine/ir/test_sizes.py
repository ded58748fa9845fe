"""Symbolic sizes: wherever the guards hold, the formulas give what plain ints would have."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from pumice.engine.ir import sizes
from pumice.engine.ir.formulas import compile_formulas
from pumice.engine.ir.spec import FLOAT32, Spec, ceil_divide
from pumice.engine.passes import arena

pytestmark = pytest.mark.host
STEPS = [
    operator.add,
    operator.sub,
    operator.mul,
    lambda a, b: a // (b or 3),
    lambda a, b: a % (b or 3),
    lambda a, b: (a * b + b) // (b or 1),
    lambda a, b: ceil_divide(6 * a + 4 * b - 5, 8),
    lambda a, b: a % 2**32 - (b << 3) + (a >> 1) + (b & 7) + (a | b),
    min,
    max,
    sizes.smallest,
    sizes.largest,
    lambda a, b: a if a == b else b + 1,
    lambda a, b: a if 3 * a + 1 <= -2 * b else -a,
    lambda a, b: abs(a) + (a > b),
    lambda a, b: a + len(range(b % 3)),
    lambda a, b: math.ceil(a / 3 + 0.5 * b) + a.bit_length(),
    lambda a, b: a + int(np.arange(b % 2).sum()) + len(f"{a % 2}"),
]


def program(seed, unknowns):
    choose, values = random.Random(seed).choice, [*unknowns, 2, -3]
    for _ in range(6):
        values.append(choose(STEPS)(choose(values), choose(values)))
    return tuple(values)


def traced(function, *examples):
    symbols = sizes.Symbols()
    return compile_formulas(symbols, function(*map(symbols.unknown, examples)))


def test_formulas_agree_with_plain_arithmetic_wherever_their_guards_hold():
    held = refused = 0
    for seed in range(400):
        examples = random.Random(seed).choices(range(12), k=2)
        formulas = traced(lambda *unknowns, seed=seed: program(seed, unknowns), *examples)
        assert formulas(examples) == program(seed, examples)
        for others in itertools.product(range(0, 14, 3), range(0, 12, 2)):
            got = formulas(others)
            assert got is None or got == program(seed, others), (seed, others)
            held, refused = held + (got is not None), refused + (got is None)
    assert min(held, refused) > 2000


def test_what_needs_an_int_pins_just_that_formula():
    formulas = traced(lambda n, m: [len(range(n % 4)), m], 7, 5)
    assert [formulas(given) for given in ([11, 9], [12, 5])] == [(3, 9), None]


def test_the_questions_for_many_sizes_add_no_guard():
    def ask(n, m):
        return [sizes.divides(4, n), sizes.divides(4, 8 * n + 4), sizes.same(n, m), sizes.are_zero(n - 8)]

    assert traced(ask, 8, 5)([3, 3]) == (False, True, False, False)


def test_sizes_are_the_same_by_a_guard_but_not_by_chance():
    def ask(n, m):
        by_chance = sizes.same(n * m, n // 2 * 2 * m)
        return [by_chance, n == n // 2 * 2, sizes.same(n * m, n // 2 * 2 * m)]

    assert [traced(ask, 8, 5)(given) for given in ([6, 3], [7, 3])] == [(False, True, True), None]


def test_a_reshape_of_symbolic_sizes_holds_for_all_of_them():
    def strides(n):
        return Spec.dense((2, n + 1, 2 * n - 1), FLOAT32).reshaped_strides((2, 2 * n * n + n - 1))

    formulas = traced(strides, 5)
    assert [formulas([n]) for n in range(2, 40)] == [strides(n) for n in range(2, 40)]


def test_restacked_tensors_never_overlap_and_take_no_more_room_at_the_same_sizes():
    draw = random.Random(0).randrange
    spans = [sorted((draw(20), draw(20))) for _ in range(60)]
    before, after = ([arena.Lifetime(1 + draw(99), *span) for span in spans] for _ in range(2))
    needed, places = arena.place(before, 800)
    assert len(needed) > 1 and arena.restack(before, places) == (needed, places)
    needed, places = arena.restack(after, places)
    for (a, (first, start)), (b, (second, other)) in itertools.combinations(zip(after, places, strict=True), 2):
        assert start + a.size <= needed[first]
        if first == second and a.first <= b.last and b.first <= a.last:
            assert start + a.size <= other or other + b.size <= start


def test_squeezing_leaves_room_for_scratch_between_tensors_that_take_turns():
    chain = [arena.Lifetime(4, 3 * i, 3 * i + 3) for i in range(4)]
    lifetimes = [*chain, *(arena.Lifetime(5, 3 * i + 1, 3 * i + 1) for i in range(4))]
    assert (max(arena.live(lifetimes)), arena.place(lifetimes)[0]) == (9, [13])
    assert arena.squeeze(lifetimes, 10)[0] == [9]
    assert arena.squeeze(lifetimes, 8) is None


def test_a_spec_that_dies_in_the_users_code_fixes_no_size():
    symbols = sizes.Symbols()
    dying = Spec._intern((symbols.unknown(7), 3), (3, 1), FLOAT32, 0)
    del dying
    assert not symbols.specialized
