"""Lowers a Resampling to tables of taps, which shaders/windows/taps.comp computes."""

from __future__ import annotations

import operator
from fractions import Fraction

from pumice.engine.ir.sizes import apply, are_known
from pumice.engine.ir.spec import ALIGNMENT, INT32, UINT8, DType, Spec, ceil_divide, round_up
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.axes import Resampling
from pumice.ml.kernels.reducing import add_up

_SERIAL_TAPS = 128  # up to this width, each tap's invocation sums the whole filter for itself
_MAX_KEPT_BYTES = 1 << 18


def _fixed_point(value: Fraction) -> tuple[int, ...]:
    """The three words of a fixed-point number. It is rounded up, so that a whole coordinate never falls just short."""
    return tuple(apply(_word, value, shift) for shift in (0, 32, 64))


def _word(value: Fraction, shift: int) -> int:
    return -(-(value.numerator << 64) // value.denominator) >> shift & 0xFFFFFFFF


def tables(on: Lowering, axis: Resampling, transposed: bool, tile: int, dtype: DType) -> tuple[View, View]:
    """Return the tables of spans and of weights. Small ones are kept, since making them can take as long as the
    resize."""
    tiles = ceil_divide(axis.inputs if transposed else axis.outputs, tile)
    spans, weights = Spec.dense((tiles, 2), INT32), Spec.dense((axis.taps(transposed, tile), tiles, tile), dtype)
    base = round_up(spans.extent + on.red_zone, ALIGNMENT)
    both = Spec.dense((base + weights.extent,), UINT8)

    def apart(whole: View) -> tuple[View, View]:
        return View(whole.storage, spans), View(whole.storage, weights, base)

    def build(on: Lowering, whole: View) -> None:
        _compute(on, axis, transposed, *apart(whole))

    is_fixed = are_known((axis.inputs, axis.outputs, axis.scale, axis.offset, axis.stretch))
    if is_fixed and both.size <= _MAX_KEPT_BYTES and 2 * axis.radius <= _SERIAL_TAPS:
        return apart(on.constant((axis, transposed, tile, dtype), both, build))
    build(on, whole := on.scratch(both))
    return apart(whole)


def _compute(on: Lowering, axis: Resampling, transposed: bool, spans: View, weights: View) -> None:
    (_, tiles, tile), dtype = weights.shape, weights.dtype
    scale32, offset32 = axis.float32_terms
    push = {
        "narrowing": 1 / axis.stretch,
        "cubic": axis.cubic,
        "scale": _fixed_point(axis.scale),
        "offset": _fixed_point(axis.offset),
        "last_offset": _fixed_point(apply(operator.add, axis.offset, axis.extent)),
        "scale32": scale32,
        "offset32": offset32,
        "inputs": axis.inputs,
        "outputs": axis.outputs,
        "radius": axis.radius,
        "tile": tile,
        "clamps": axis.clamps,
    }
    reads = {}
    if 2 * axis.radius > _SERIAL_TAPS:
        parts = ceil_divide(2 * axis.radius, _SERIAL_TAPS)
        partial = on.scratch(Spec.dense((parts, axis.outputs, 4), dtype))
        on.dispatch(
            "taps",
            reads={},
            writes={"sums": partial},
            push=push | {"threads": parts * axis.outputs, "targets": axis.outputs},
            threads=parts * axis.outputs,
            defines={"FILTER": axis.filter.upper(), "PARTIAL_SUMS": _SERIAL_TAPS},
        )
        reads["sums"] = on.scratch(Spec.dense((1, axis.outputs, 4), dtype))
        add_up(on, partial, 0, reads["sums"])
    on.dispatch(
        "taps",
        reads=reads,
        writes={"spans": spans, "weights": weights},
        push=push | {"threads": weights.spec.size, "targets": tiles * tile},
        threads=weights.spec.size,
        defines={"FILTER": axis.filter.upper(), "TRANSPOSED": transposed},
    )
