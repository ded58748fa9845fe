"""LSTM, GRU and RNN. The input is multiplied once for all steps. The usual forms then run a fused cell."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pumice.engine.ir.spec import INT32
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import converts
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.nodes import elementwise
from pumice.ml.ops import activations, arithmetic, copies, creation, logic, sequences
from pumice.ml.ops.products import linear
from pumice.ml.ops.recurrent import gru_cell
from pumice.ml.transforms.recurrence import LSTMStep, Step, recur

Activation = Callable[[Matrix], Matrix]
Matrices = Sequence[Matrix]


def _affine(x: Matrix, alpha: float = 1.0, beta: float = 0.0) -> Matrix:
    return x * alpha + beta


def _scaled_tanh(x: Matrix, alpha: float = 1.0, beta: float = 1.0) -> Matrix:
    return activations.tanh(x * beta) * alpha


_ACTIVATIONS: dict[str, Callable[..., Matrix]] = {
    "relu": activations.relu,
    "tanh": activations.tanh,
    "sigmoid": activations.sigmoid,
    "affine": _affine,
    "leakyrelu": elementwise.leaky_relu,
    "thresholdedrelu": elementwise.thresholded_relu,
    "scaledtanh": _scaled_tanh,
    "hardsigmoid": elementwise.hard_sigmoid,
    "elu": elementwise.elu,
    "softsign": lambda x: x / (abs(x) + 1),
    "softplus": lambda x: activations.softplus(x),
}
_USUAL = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}


def _bad_gates(node: OnnxNode, graph: OnnxGraph) -> str | None:
    if node.attributes.get("clip", 1) <= 0:
        return f"with clip={node.attributes['clip']}, which must be positive"
    names = node.attributes.get("activations")
    count = len(_USUAL[node.op]) * (2 if node.attributes.get("direction") == "bidirectional" else 1)
    if names and (len(names) < count or any(name.lower() not in _ACTIVATIONS for name in names)):
        return f"with activations={names}"
    return None


@dataclass(kw_only=True)
class RecurrentAttributes:
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    hidden_size: int = 0
    layout: Literal[0, 1] = 0
    output_sequence: int = 0

    def functions(self, op: str, direction: int) -> list[Activation] | None:
        """The activations of one direction, or None if they are the usual ones and nothing is clipped.

        Each that has an alpha or a beta takes the next of those. The clip applies to the gates' sums, so not to an
        LSTM's third activation.
        """
        names, count, clip = [name.lower() for name in self.activations] or _USUAL[op] * 2, len(_USUAL[op]), self.clip
        own = slice(direction * count, (direction + 1) * count)
        if names[own] == _USUAL[op] and clip is None:
            return None
        left, made = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}, list[Activation]()
        for name in names:
            wanted = inspect.signature(function := _ACTIVATIONS[name]).parameters
            given = {key: left[key].pop(0) for key in left if key in wanted and left[key]}
            made.append(functools.partial(function, **given))

        def within(function: Activation) -> Activation:
            return function if clip is None else lambda x: function(arithmetic.clamp(x, -clip, clip))

        return [*map(within, made[own][:2]), *made[own][2:]]


def _usual(op: str) -> list[Activation]:
    return [_ACTIVATIONS[name] for name in _USUAL[op]]


def _gates(sums: Matrix, count: int) -> list[Matrix]:
    width = sums.shape[-1] // count
    return [sums[..., i * width : (i + 1) * width] for i in range(count)]


def _masked(step: Step, state: Matrices, rows: Matrices, *weights: Any) -> list[Matrix]:
    """Past a sequence's length, its state stays as it is."""
    return [logic.where(rows[1], new, old) for new, old in zip(step(state, rows, *weights), state, strict=True)]


def _layer(
    step_for: Callable[[int], Step],
    x: Matrix,
    w: Matrix,
    r: Matrix,
    b: Matrix | None,
    lengths: Matrix | None,
    initial: Sequence[Matrix | None],
    more: Matrices,
    attributes: RecurrentAttributes,
) -> tuple[Matrix, ...]:
    """A step is called with the state, its rows of the input's sums, and its direction's R, bias and `more`."""
    direction, layout = attributes.direction, attributes.layout
    reverses = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    if x.ndim != 3 or w.ndim != 3 or r.ndim != 3 or not w.shape[0] == r.shape[0] == len(reverses):
        raise ValueError(
            f"X {x.shape}, W {w.shape} and R {r.shape} must have 3 axes, and the weights a part for each direction"
        )
    x, masks = x.transpose(0, 1) if layout else x, []
    if lengths is not None:
        masks = [sequences.arange(0, 1, x.shape[0], INT32, x.engine).reshape(-1, 1, 1) < lengths.reshape(-1, 1)]
    results = []
    for i, reverse in enumerate(reverses):
        own_bias, hidden_bias = (None, None) if b is None else _gates(b[i], 2)
        zeros = creation.zeros((x.shape[1], r.shape[2]), x.dtype, engine=x.engine)
        state = [zeros if one is None else one[:, i] if layout else one[i] for one in initial]
        step = functools.partial(_masked, step_for(i)) if masks else step_for(i)
        rows = [linear(x, w[i], own_bias), *masks]
        y, state = recur(step, state, rows, r[i], hidden_bias, *(one[i] for one in more), reverse=reverse)
        if lengths is not None:
            y, state = logic.where(masks[0], y, 0), [logic.where(lengths.reshape(-1, 1) > 0, one, 0) for one in state]
        results.append((y, *state))
    axes = [1 + layout, *[layout] * len(initial)]
    return tuple(
        _stacked([one.transpose(0, 1) if layout and one.ndim == 3 else one for one in parts], axis)
        for parts, axis in zip(zip(*results, strict=True), axes, strict=True)
    )


def _stacked(parts: Matrices, axis: int) -> Matrix:
    return parts[0].unsqueeze(axis) if len(parts) == 1 else copies.stack(parts, axis)


@converts("LSTM", refuses=_bad_gates)
def lstm(
    x: Matrix,
    w: Matrix,
    r: Matrix,
    b: Matrix | None = None,
    sequence_lens: Matrix | None = None,
    initial_h: Matrix | None = None,
    initial_c: Matrix | None = None,
    peepholes: Matrix | None = None,
    *,
    input_forget: Literal[0, 1] = 0,
    attributes: RecurrentAttributes,
) -> tuple[Matrix, ...]:
    def general(
        functions: Sequence[Activation],
        state: Matrices,
        rows: Matrices,
        weight: Matrix,
        bias: Matrix | None,
        peephole: Matrix | None = None,
    ) -> list[Matrix]:
        def opened(sums: Matrix, place: int, c: Matrix) -> Matrix:
            return gate(sums if peephole is None else sums + _gates(peephole, 3)[place] * c)

        (gate, candidate, shown), (h, c) = functions, state
        i, o, f, g = _gates(linear(h, weight, bias) + rows[0], 4)
        i = opened(i, 0, c)
        c = (1 - i if input_forget else opened(f, 2, c)) * c + i * candidate(g)
        return [opened(o, 1, c) * shown(c), c]

    def step_for(number: int) -> Step:
        functions = attributes.functions("LSTM", number)
        if functions is None and peepholes is None and not input_forget:
            return LSTMStep("iofg")
        return functools.partial(general, functions or _usual("LSTM"))

    more = [] if peepholes is None else [peepholes]
    return _layer(step_for, x, w, r, b, sequence_lens, [initial_h, initial_c], more, attributes)


@converts("GRU", refuses=_bad_gates)
def gru(
    x: Matrix,
    w: Matrix,
    r: Matrix,
    b: Matrix | None = None,
    sequence_lens: Matrix | None = None,
    initial_h: Matrix | None = None,
    *,
    linear_before_reset: int = 0,
    attributes: RecurrentAttributes,
) -> tuple[Matrix, ...]:
    def usual(state: Matrices, rows: Matrices, weight: Matrix, bias: Matrix | None) -> list[Matrix]:
        return [gru_cell(rows[0], linear(state[0], weight, bias), state[0], "zrn")]

    def general(
        functions: Sequence[Activation], state: Matrices, rows: Matrices, weight: Matrix, bias: Matrix | None
    ) -> list[Matrix]:
        def product(x: Matrix, part: slice) -> Matrix:
            return linear(x, weight[part], None if bias is None else bias[part])

        (gate, candidate), (h,) = functions, state
        first, last = slice(2 * h.shape[1]), slice(2 * h.shape[1], None)
        z, reset = _gates(gate(product(h, first) + rows[0][:, first]), 2)
        n = candidate(
            rows[0][:, last] + (reset * product(h, last) if linear_before_reset else product(reset * h, last))
        )
        return [n + z * (h - n)]

    def step_for(number: int) -> Step:
        functions = attributes.functions("GRU", number)
        if functions is None and linear_before_reset:
            return usual
        return functools.partial(general, functions or _usual("GRU"))

    return _layer(step_for, x, w, r, b, sequence_lens, [initial_h], [], attributes)


@converts("RNN", refuses=_bad_gates)
def rnn(
    x: Matrix,
    w: Matrix,
    r: Matrix,
    b: Matrix | None = None,
    sequence_lens: Matrix | None = None,
    initial_h: Matrix | None = None,
    *,
    attributes: RecurrentAttributes,
) -> tuple[Matrix, ...]:
    def step_for(number: int) -> Step:
        (function,) = attributes.functions("RNN", number) or _usual("RNN")
        return lambda state, rows, weight, bias: [function(linear(state[0], weight, bias) + rows[0])]

    return _layer(step_for, x, w, r, b, sequence_lens, [initial_h], [], attributes)
