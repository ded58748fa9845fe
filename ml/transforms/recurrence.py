"""Runs a recurrent step along a sequence, so that one recording serves every length."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.engine.hooks.context import context
from pumice.engine.ir import sizes
from pumice.ml.core import autograd
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import copies, creation, recurrent
from pumice.ml.ops.products import linear

Step = Callable[..., Sequence[Matrix]]
STEPS_IN_A_TURN = 16  # of the loop. The host's work for a turn is about the device's for this many small steps.
MAX_UNROLLED = 32  # steps of a fixed length that go into the caller's own graph
_LEAST_WHOLE = 4  # steps that are worth one dispatch for them all


@dataclass(frozen=True)
class LSTMStep:
    """The usual one, which `recur` knows."""

    order: recurrent.Order

    def __call__(
        self, state: Sequence[Matrix], rows: Sequence[Matrix], weight: Matrix, bias: Matrix | None
    ) -> list[Matrix]:
        return recurrent.lstm_cell(rows[0], linear(state[0], weight, bias), state[1], self.order)


def _suits_one_dispatch(length: int, state: Matrix) -> bool:
    """It needs a GPU with a compute unit for each entry of the batch."""
    device, (batch, units) = state.engine.device, state.shape
    is_worth = device.kind != "cpu" and sizes.hint(length) >= _LEAST_WHOLE and 0 < sizes.hint(batch) <= device.units
    return is_worth and recurrent.LSTMSequence.takes(length, units)


def recur(
    step: Step, state: Sequence[Matrix], sequences: Sequence[Matrix], *weights: Matrix | None, reverse: bool = False
) -> tuple[Matrix, list[Matrix]]:
    """`state = step(state, rows, *weights)` with each row of the sequences, whose first axis is time.

    Returns the first part of the state after each step, stacked in the sequences' order, and the last state.
    """
    length, first = sequences[0].shape[0], state[0]
    if not length:
        return creation.zeros((0, *first.shape), first.dtype, engine=first.engine), list(state)
    learns = autograd.mode.enabled and any(x is not None and x.requires_grad for x in (*state, *sequences, *weights))
    if isinstance(step, LSTMStep) and not learns and _suits_one_dispatch(length, first):
        (weight, bias), (h, c) = weights, state
        assert weight is not None
        sums = sequences[0] if bias is None else sequences[0] + bias
        results, *state = recurrent.lstm_sequence(sums, weight, h, c, step.order, reverse)
        return results, list(state)
    if learns or context.tracer is None or (sizes.are_known([length]) and length <= MAX_UNROLLED):
        return _unrolled(step, state, sequences, weights, reverse)
    from pumice.ml.transforms import control  # so that a program which only uses nn does not load the compiler

    results = creation.zeros((length, *first.shape), first.dtype, engine=first.engine)
    turns, rest = divmod(length, STEPS_IN_A_TURN)
    for count, width, done in ((turns, STEPS_IN_A_TURN, 0), (rest, 1, length - rest)):
        if not sizes.are_zero(count):
            body = functools.partial(_turn, step, width, reverse)
            state = control.loop(count, body, state, done, results, list(sequences), weights)
    return results, list(state)


def _turn(
    step: Step,
    width: int,
    reverse: bool,
    turn: int,
    state: Sequence[Matrix],
    done: int,
    results: Matrix,
    sequences: Sequence[Matrix],
    weights: Sequence[Any],
) -> list[Matrix]:
    start = done + turn * width
    start = results.shape[0] - start - width if reverse else start
    rows = [x[start : start + width] for x in sequences]
    results[start : start + width], state = _unrolled(step, state, rows, weights, reverse)
    return state


def _unrolled(
    step: Step, state: Sequence[Matrix], sequences: Sequence[Matrix], weights: Sequence[Any], reverse: bool
) -> tuple[Matrix, list[Matrix]]:
    order, results = slice(None, None, -1 if reverse else 1), []
    for rows in list(zip(*map(_rows, sequences), strict=True))[order]:
        state = step(state, rows, *weights)
        results.append(state[0])
    return copies.stack(results[order]), list(state)


class _Rows(autograd.Rule):
    """One gradient for all the rows. Indexing would give each row a gradient as large as the sequence."""

    name = "rows"

    def backward(self, node: autograd.Node) -> list[Matrix]:
        like = next(grad for grad in node.grads if grad is not None)
        return [copies.stack([creation.zeros_like(like) if grad is None else grad for grad in node.grads])]


def _rows(x: Matrix) -> list[Matrix]:
    whole = x.detach()
    rows = [whole[i].detach() for i in range(x.shape[0])]
    if x.requires_grad and autograd.mode.enabled:
        autograd.Node(_Rows(), [x], rows)
    return rows
