"""Draws classes by their weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from pumice.engine.ir.dispatch import SourceLocation
from pumice.engine.ir.spec import FLOAT32, INT64, Array, Shape
from pumice.engine.runtime import device_errors
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix, Operand
from pumice.ml.operator import apply
from pumice.ml.ops import arithmetic, creation, indexing, logic, noise, ordering, sequences
from pumice.ml.pointwise import Elementwise
from pumice.ml.samples import SPECIAL, Sample, constant

_STEPS = 2.0**31  # of the largest weight of a row


def multinomial(weights: Matrix, num_samples: int, replacement: bool = False) -> Matrix:
    """For each row of `weights`, the int64 indices of classes drawn in proportion to those. They need not sum to 1.

    A class of weight zero is never drawn. If a weight is negative or not finite, or too few are positive, the next read
    raises a ValueError.

    >>> pm.multinomial(pm.matrix([[0.0, 3.0, 0.0]]), 2, replacement=True).tolist()
    [[1, 1]]
    """
    arguments.matrices("multinomial", weights=weights)
    arguments.floats("multinomial", weights=weights._spec)
    count = arguments.whole("multinomial", "num_samples", num_samples, 1)
    if weights.ndim not in (1, 2) or not weights.shape[-1]:
        raise ValueError(f"multinomial: weights has shape {weights.shape}, but must be [classes] or [rows, classes]")
    if not replacement and count > weights.shape[-1]:
        raise ValueError(
            f"multinomial: num_samples {count} is more than the {weights.shape[-1]} classes. Pass replacement=True."
        )
    rates = weights.detach().astype(arguments.promote([weights.dtype, FLOAT32]))
    if replacement and count > 1:
        drawn = with_replacement(rates, count, lambda shape: noise.rand(shape, engine=rates.engine))
        return _checked(drawn, speeds(rates, 0.5).max(-1, True))
    scores = speeds(rates, noise.rand(rates.shape, engine=rates.engine))
    best, drawn = (scores.max(-1, True), scores.argmax(-1, True)) if count == 1 else ordering.topk(scores, count)
    return _checked(drawn, best)


def speeds(rates: Matrix, uniform: Operand) -> Matrix:
    """rate / Exp(1) for each class, whose largest is a draw in proportion to the rates. A bad rate gives NaN."""
    return Speed.call(rates, uniform)


class Speed(Elementwise, name="speed"):
    glsl = "(op_less({0}, {T}(0)) || isinf({0}) ? {T}(NAN) : {0} / -op_log(max({1}, {T}(exp2(-25)))))"
    domain = "floats"

    @staticmethod
    def numpy(rates: Array, uniform: Array) -> Array:
        return np.where((rates < 0) | np.isinf(rates), np.nan, rates / -np.log(np.maximum(uniform, 2.0**-25)))

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(speeds, constant(3, 12, values=SPECIAL), constant(3, 12, low=0, high=0.99))


def with_replacement(weights: Matrix, count: int, uniform: Callable[[Shape], Matrix]) -> Matrix:
    """The running sums are of whole numbers, so that they stay exactly level over a class of weight zero."""
    sums = sequences.cumsum(arithmetic.ceil(weights / weights.max(-1, True) * _STEPS).astype(INT64), -1)
    total = sums[..., -1:]
    draws = (uniform((*weights.shape[:-1], count)) * total).astype(INT64)
    return ordering.count_not_above(sums, arithmetic.minimum(draws, total - 1))


def _checked(drawn: Matrix, speed: Matrix) -> Matrix:
    """Unless its speed is positive, a draw picks from beyond a table of one zero, and the device reports that."""
    record = Matrix(device_errors.record_here(drawn.engine, _weights_error, "multinomial"))
    zero = creation.zeros(1, INT64, engine=drawn.engine)
    return drawn + apply(indexing.Gather(0), zero, logic.where(speed > 0, 0, 1).unsqueeze(-1), record)


def _weights_error(identity: tuple[str, SourceLocation], details: device_errors.Details) -> Exception:
    return ValueError(
        "multinomial: weights must be finite and not negative, and each row needs a positive one for each class that "
        f"is drawn. The call was at {device_errors.describe_location(identity[1])}. The device found this later, and "
        "what was computed from that call is wrong."
    )
