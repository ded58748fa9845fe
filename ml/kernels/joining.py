"""Lowers concatenation."""

import itertools
import math
from collections.abc import Sequence

from pumice.engine.ir.sizes import divides
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels import mapping

MAX_INPUTS = 6  # as many as shaders/pointwise/concat.comp takes
_CHUNK = 16


def join(on: Lowering, inputs: Sequence[View], y: View, axis: int) -> None:
    """Concatenate the inputs into y. Where layouts allow, one kernel does it, since separate copies into
    neighbouring slices of y would need barriers between them."""
    inputs, order = [x for x in inputs if x.spec.size], y.spec.order()
    inner = math.prod(y.shape[i] for i in order[order.index(axis) + 1 :]) * y.dtype.itemsize
    if y.dtype.kind != "f" or not all(
        x.dtype == y.dtype
        and x.spec.is_in_order(order)
        and divides(_CHUNK, x.shape[axis] * inner)
        and divides(_CHUNK, x.spec.offset * x.dtype.itemsize)
        for x in inputs
    ):
        for x, start in zip(inputs, itertools.accumulate((x.shape[axis] for x in inputs), initial=0), strict=False):
            mapping.copy(on, x, y.narrow(axis, start, x.shape[axis]))
        return
    pitch, first = y.shape[axis] * inner // _CHUNK, 0
    lines = y.spec.extent // _CHUNK // pitch
    for some in (inputs[i : i + MAX_INPUTS] for i in range(0, len(inputs), MAX_INPUTS)):
        starts = list(itertools.accumulate((x.shape[axis] * inner // _CHUNK for x in some), initial=0))
        push = {"line": starts[-1], "lines": lines, "pitch": pitch, "first": first, "starts": (starts + [0] * 6)[:7]}
        reads = {f"x{i}": x for i, x in enumerate(some)}
        on.dispatch(
            "concat", reads=reads, writes={"y": y}, push=push, threads=lines * starts[-1], defines={"COUNT": len(some)}
        )
        first += starts[-1]
