"""Follows a view of a copy back to the tensor that was copied."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from pumice.engine.ir.sizes import are_known, are_zero, divides, hint, same
from pumice.engine.ir.spec import Shape
from pumice.engine.ir.storage import View
from pumice.ml.kernels.codegen import Walk

Factors = tuple[Shape, ...]  # for each axis, the sizes that it is split into, slowest first


class Composed(NamedTuple):
    view: View  # has an axis for each factor
    factors: Factors

    @property
    def unsplit(self) -> View | None:
        return self.view if len(self.factors) == self.view.spec.rank else None


def start_of(view: View) -> int:
    """Where its first element lies in its Storage."""
    return view.base // view.dtype.itemsize + view.spec.offset


def compose(view: View, whole: View, source: View) -> Composed | None:
    """The elements of `view` where they lie in `source`, if strides can say that, perhaps with some axes split.

    `whole` is all of the view's Storage, and holds the values of `source`. What is found holds at every symbolic size.
    """
    if view.dtype != whole.dtype or not hint(view.spec.size) or min(hint(view.strides), default=0) < 0:
        return None
    # An address in the copy is a number whose digits are these axes, fastest first.
    walk = Walk.over("", whole.shape, whole.spec.order(), {"unit": whole.strides, "step": source.strides})
    sizes, units, steps = walk.sizes, [1, *walk.strides["unit"][1:]], walk.strides["step"]
    reached, rest = [0] * len(sizes), start_of(view)  # the highest value that each digit takes
    for digit in reversed(range(len(sizes))):
        reached[digit] = hint(rest) // hint(units[digit])
        rest -= reached[digit] * units[digit]
    if not same(rest, 0):
        return None
    offset = sum(value * step for value, step in zip(reached, steps, strict=True))

    axes: list[list[tuple[int, int]]] = []
    for left, stride in zip(view.shape, view.strides, strict=True):
        axes.append([(left, 0)] if are_zero(stride) else [])
        while not are_zero(stride) and not same(left, 1):
            digit = max(i for i, unit in enumerate(units) if hint(unit) <= hint(stride))
            if not divides(units[digit], stride):
                return None
            apart, count = stride // units[digit], left
            if (hint(left) - 1) * hint(apart) >= hint(sizes[digit]):  # It runs on into the next digit.
                if digit + 1 == len(sizes) or not divides(apart, sizes[digit]):
                    return None
                if not divides(count := sizes[digit] // apart, left):
                    return None
            axes[-1].insert(0, (count, apart * steps[digit]))
            reached[digit] += (count - 1) * apart
            left, stride = left // count, stride * count
    room = [size - 1 - value for size, value in zip(sizes, reached, strict=True)]
    if not are_known(room) or min(room) < 0:  # A digit would carry into the next.
        return None
    parts = list(itertools.chain(*axes))
    found = source.restride([count for count, _ in parts], [step for _, step in parts], offset)
    return Composed(found, tuple(tuple(count for count, _ in axis) for axis in axes))


def split(view: View, factors: Factors) -> View:
    """The view broadcast to as many axes as there are factors, with each split into its own."""
    strides = view.spec.broadcast_strides((1,) * len(factors))
    found: list[int] = []
    for sizes, stride in zip(factors[::-1], strides[::-1], strict=True):
        for size in reversed(sizes):
            found.insert(0, stride)
            stride *= size
    return view.restride(list(itertools.chain(*factors)), found)


def split_order(order: Shape, factors: Factors) -> Shape:
    """The same order in memory, for the split axes."""
    starts = list(itertools.accumulate(map(len, factors), initial=0))
    return tuple(i for axis in order for i in range(starts[axis], starts[axis + 1]))
