"""The cells of recurrent layers: all that one step does after its two products, in one dispatch. A small LSTM
runs its whole sequence in one.

A cell is given the gates' sums from the input and from the hidden state, each [batch, gates * hidden], and the state
that it updates, [batch, hidden]. `order` has a letter for each gate, as they lie side by side.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import numpy as np

from pumice.engine.ir.contract import finite
from pumice.engine.ir.spec import FLOAT64, Array, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import mapping
from pumice.ml.kernels.codegen import Parameters
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops import creation
from pumice.ml.ops.activations import sigmoid_reference
from pumice.ml.samples import BadSample, Sample, constant, draw

Order = Literal["ifgo", "iofg", "rzn", "zrn"]  # for each cell, PyTorch's and then ONNX's
_MOST_UNITS, _LONGEST, _RUN = 256, 4096, 8  # for lstm_sequence, whose kernel takes _RUN units at a time


def lstm_cell(from_input: Matrix, from_hidden: Matrix, c: Matrix, order: Order = "ifgo") -> list[Matrix]:
    """The next hidden state and cell state. The gates are input, forget, candidate (g) and output."""
    return apply_all(LSTMCell(order), [from_input, from_hidden, c])


def gru_cell(from_input: Matrix, from_hidden: Matrix, h: Matrix, order: Order = "rzn") -> Matrix:
    """The next hidden state. The gates are reset, update (z) and candidate (n), whose hidden part is reset."""
    return apply(GRUCell(order), from_input, from_hidden, h)


@dataclass(frozen=True)
class Cell(Operator):
    """What the cells and their gradients share. A gradient is also given that of each result."""

    order: Order
    tolerance = 32
    gates: ClassVar[str]
    # Statements that read a_x and a_h for each gate a, `state`, and the results' gradients `grad0` and `grad1`.
    glsl: ClassVar[str]

    def result(self, from_input: Spec, from_hidden: Spec, state: Spec, *grads: Spec) -> Spec:
        dtype = arguments.floats(self.name, from_input=from_input, from_hidden=from_hidden, state=state)
        arguments.one_of(self.name, "order", self.order, [one for one in get_args(Order) if self.gates[0] in one])
        wanted = (state.shape[0], len(self.gates) * state.shape[1]) if state.rank == 2 else None
        if from_input.shape != wanted or from_hidden.shape != wanted or any(g.shape != state.shape for g in grads):
            raise ValueError(
                f"{self.name}: the gates {from_input.shape} and {from_hidden.shape} must be "
                f"[batch, {len(self.gates)} * hidden], for a state {state.shape} that is [batch, hidden]"
            )
        return Spec.dense(state.shape, dtype)

    def split(self, sums: Array) -> list[Array]:
        """Split the pre-activations by gate, in the order of `gates`."""
        parts = np.split(sums, len(self.gates), 1)
        return [parts[self.order.index(gate)] for gate in self.gates]

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        """A gate's error is relative to 1, however near 0 its value is."""
        largest = [np.abs(finite(x)).max(initial=0) for x in inputs]
        return [np.asarray((1 + max(largest[:3])) * max(largest[3:], default=1))] * len(expected)

    def _map(self, on: Lowering, inputs: Sequence[View], results: str, writes: dict[str, View]) -> None:
        """The views that are written are [batch, parts, hidden], and `results` may read the number of the `part`."""
        tables, width = {"xs": _contiguous(on, inputs[0]), "hs": _contiguous(on, inputs[1])}, inputs[2].shape[1]
        parameters = Parameters()
        pitch = parameters.add("width", width, "uint")
        loads = [
            f"real {gate}_{side} = real({side}s_load(first + {place}u * {pitch}));"
            for place, gate in enumerate(self.order)
            for side in "xh"
        ]
        names = ("state", "grad0", "grad1")[: len(inputs) - 2]
        reads = {f"{name}In": view.unsqueeze(1) for name, view in zip(names, inputs[2:], strict=True)}
        mapping.map_elements(
            on,
            " ".join([*loads, *(f"real {name} = real({name}In);" for name in names), self.glsl, results]),
            reads=reads,
            writes=writes,
            parameters=parameters,
            indices={"first": (len(self.gates) * width, 0, 1), "part": (0, 1, 0)},
            tables=tables,
        )


def _contiguous(on: Lowering, x: View) -> View:
    return x if x.spec.is_contiguous else mapping.dense_copy(on, x)


def _select_part(parts: Sequence[str]) -> str:
    """GLSL that sets y to the expression whose number is `part`."""
    return "y = " + "".join(f"part == {i}u ? {part} : " for i, part in enumerate(parts[:-1])) + f"{parts[-1]};"


class LSTMCell(Cell, name="lstm_cell"):
    gates, saves = "ifgo", (0, 1, 2)
    glsl = (
        "real i = op_sigmoid(i_x + i_h), f = op_sigmoid(f_x + f_h), g = op_tanh(g_x + g_h), o = op_sigmoid(o_x + o_h);"
        "real c = f * state + i * g, shown = op_tanh(c);"
    )

    def infer(self, *inputs: Spec) -> tuple[Spec, Spec]:
        return (result := self.result(*inputs)), result

    def activations(self, sums: Array) -> list[Array]:
        i, f, g, o = self.split(sums)
        return [sigmoid_reference(i), sigmoid_reference(f), np.tanh(g), sigmoid_reference(o)]

    def reference(self, from_input: Array, from_hidden: Array, c: Array) -> tuple[Array, Array]:
        i, f, g, o = self.activations(from_input + from_hidden)
        return o * np.tanh(c := f * c + i * g), c

    def backward(self, node: Node) -> list[Matrix]:
        grads = [creation.zeros_like(node.input(2)) if grad is None else grad for grad in node.grads]
        parts = apply(LSTMCellBackward(self.order), *map(node.input, range(3)), *grads)
        return [for_gates := parts[:, :4].flatten(1), for_gates, parts[:, 4]]

    def lower(self, on: Lowering, *operands: View) -> None:
        *inputs, h, c = operands
        self._map(on, inputs, "hidden = o * shown; cell = c;", {"hidden": h.unsqueeze(1), "cell": c.unsqueeze(1)})

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(lstm_cell, draw(3, 20), draw(3, 20), draw(3, 5))
        yield Sample(lstm_cell, draw(2, 32, order=(1, 0)), draw(2, 32), draw(2, 8), "iofg")
        yield BadSample(ValueError, r"must be \[batch, 4 \* hidden\]", lstm_cell, draw(3, 15), draw(3, 15), draw(3, 5))
        yield BadSample(ValueError, "order must be", lstm_cell, draw(3, 20), draw(3, 20), draw(3, 5), "iiii")


class LSTMCellBackward(Cell, name="lstm_cell_backward"):
    """[batch, 5, hidden]: the gradients of the gates' sums, and then of the cell state."""

    gates, glsl = LSTMCell.gates, LSTMCell.glsl + "real dc = grad1 + grad0 * o * (1 - shown * shown);"

    def infer(self, from_input: Spec, from_hidden: Spec, c: Spec, for_h: Spec, for_c: Spec) -> Spec:
        dtype = self.result(from_input, from_hidden, c, for_h, for_c).dtype
        return Spec.dense((c.shape[0], 5, c.shape[1]), dtype)

    def reference(self, from_input: Array, from_hidden: Array, c: Array, for_h: Array, for_c: Array) -> Array:
        i, f, g, o = LSTMCell(self.order).activations(from_input + from_hidden)
        shown = np.tanh(f * c + i * g)
        dc = for_c + for_h * o * (1 - shown**2)
        parts = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2), for_h * shown * o * (1 - o)
        return np.stack([*(parts[self.gates.index(gate)] for gate in self.order), dc * f], 1)

    def lower(self, on: Lowering, *operands: View) -> None:
        *inputs, y = operands
        parts = (
            "dc * g * i * (1 - i)",
            "dc * state * f * (1 - f)",
            "dc * i * (1 - g * g)",
            "grad0 * shown * o * (1 - o)",
        )
        self._map(
            on, inputs, _select_part([*(parts[self.gates.index(gate)] for gate in self.order), "dc * f"]), {"y": y}
        )


class GRUCell(Cell, name="gru_cell"):
    gates, saves = "rzn", (0, 1, 2)
    glsl = "real r = op_sigmoid(r_x + r_h), z = op_sigmoid(z_x + z_h), n = op_tanh(n_x + r * n_h);"

    def infer(self, *inputs: Spec) -> Spec:
        return self.result(*inputs)

    def activations(self, from_input: Array, from_hidden: Array) -> list[Array]:
        r, z, _ = map(sigmoid_reference, self.split(from_input + from_hidden))
        return [r, z, np.tanh(self.split(from_input)[2] + r * self.split(from_hidden)[2])]

    def reference(self, from_input: Array, from_hidden: Array, h: Array) -> Array:
        _, z, n = self.activations(from_input, from_hidden)
        return np.asarray(n + z * (h - n))

    def backward(self, node: Node) -> list[Matrix]:
        parts = apply(GRUCellBackward(self.order), *map(node.input, range(3)), node.grad)
        return [parts[:, :3].flatten(1), parts[:, 3:6].flatten(1), parts[:, 6]]

    def lower(self, on: Lowering, *operands: View) -> None:
        *inputs, h = operands
        self._map(on, inputs, "hidden = n + z * (state - n);", {"hidden": h.unsqueeze(1)})

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(gru_cell, draw(3, 15), draw(3, 15), draw(3, 5))
        yield Sample(gru_cell, draw(1, 24), draw(1, 24), draw(1, 8), "zrn")
        yield BadSample(TypeError, "float dtype", gru_cell, draw(3, 15), draw(3, 15), draw(3, 5, dtype="int32"))


class GRUCellBackward(Cell, name="gru_cell_backward"):
    """[batch, 7, hidden]: the gradients of the sums from the input, of those from the hidden state, and of that."""

    gates, glsl = GRUCell.gates, GRUCell.glsl + "real dn = grad0 * (1 - z) * (1 - n * n);"

    def infer(self, from_input: Spec, from_hidden: Spec, h: Spec, grad: Spec) -> Spec:
        dtype = self.result(from_input, from_hidden, h, grad).dtype
        return Spec.dense((h.shape[0], 7, h.shape[1]), dtype)

    def reference(self, from_input: Array, from_hidden: Array, h: Array, grad: Array) -> Array:
        r, z, n = GRUCell(self.order).activations(from_input, from_hidden)
        dn = grad * (1 - z) * (1 - n**2)
        both = {"r": dn * self.split(from_hidden)[2] * r * (1 - r), "z": grad * (h - n) * z * (1 - z)}
        return np.stack([*(both.get(gate, own) for own in (dn, dn * r) for gate in self.order), grad * z], 1)

    def lower(self, on: Lowering, *operands: View) -> None:
        *inputs, y = operands
        both = {"r": "dn * n_h * r * (1 - r)", "z": "grad0 * (state - n) * z * (1 - z)"}
        parts = [both.get(gate, own) for own in ("dn", "dn * r") for gate in self.order]
        self._map(on, inputs, _select_part([*parts, "grad0 * z"]), {"y": y})


def lstm_sequence(
    from_input: Matrix, weight: Matrix, h: Matrix, c: Matrix, order: Order = "ifgo", reverse: bool = False
) -> list[Matrix]:
    """Each step's hidden state, and the last two states, for input sums [length, batch, 4 * hidden]. No gradient."""
    return apply_all(LSTMSequence(order, reverse), [x.detach() for x in (from_input, weight, h, c)])


@dataclass(frozen=True)
class LSTMSequence(Operator, name="lstm_sequence"):
    """One workgroup reads the whole weight in each step. For a small one, that is quicker than a step's dispatches."""

    order: Order
    reverse: bool

    @staticmethod
    def takes(length: int, units: int) -> bool:
        return 0 < units <= _MOST_UNITS and not units % _RUN and length <= _LONGEST

    def infer(self, from_input: Spec, weight: Spec, h: Spec, c: Spec) -> tuple[Spec, ...]:
        dtype = arguments.floats(self.name, from_input=from_input, weight=weight, h=h, c=c)
        arguments.one_of(self.name, "order", self.order, ("ifgo", "iofg"))
        batch, units = h.shape if h.rank == 2 else (0, 0)
        fits = (from_input.shape[1:], weight.shape, c.shape) == ((batch, 4 * units), (4 * units, units), h.shape)
        if not (fits and from_input.size and self.takes(from_input.shape[0], units)):
            raise ValueError(
                f"{self.name}: from_input {from_input.shape}, weight {weight.shape}, h {h.shape} and c {c.shape} "
                f"must be those of up to {_LONGEST} steps and {_MOST_UNITS} units, in a multiple of {_RUN}"
            )
        return Spec.dense((from_input.shape[0], batch, units), dtype), *[Spec.dense(h.shape, dtype)] * 2

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * inputs[0].size * inputs[1].shape[1]

    def reference(self, from_input: Array, weight: Array, h: Array, c: Array) -> tuple[Array, ...]:
        cell, states, way = LSTMCell(self.order), [], slice(None, None, -1 if self.reverse else 1)
        for row in from_input[way]:
            h, c = (x.astype(row.dtype) for x in cell.reference(row, h @ weight.T, c))
            states.append(h)
        return np.stack(states[way]), h, c

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        """The size of one step's sums, plus how much the recurrence magnifies the roundings of a run in float32."""
        sums = np.abs(finite(inputs[0])).max() + np.abs(finite(inputs[1])).sum(1).max()
        pairs = zip(self.reference(*(x.astype(np.float32) for x in inputs)), expected, strict=True)
        drift = max(np.abs(finite(a - b)).max() for a, b in pairs) / float(np.finfo(np.float32).eps)
        return [np.asarray(1 + sums + 4 * drift)] * 3

    def lower(self, on: Lowering, xs: View, weight: View, h: View, c: View, ys: View, *last: View) -> None:
        def pack(on: Lowering, weight: View, packed: View) -> None:
            for place, gate in enumerate(LSTMCell.gates):
                rows = weight.narrow(0, self.order.index(gate) * units, units)
                mapping.copy(on, rows, packed.restride((units, units), (4, 4 * units), place))

        units, limits, itemsize = int(h.shape[1]), on.device.limits, 8 if ys.dtype == FLOAT64 else 4
        room = min(limits.invocations, 1024, (limits.shared_memory // itemsize - 2 * units) // 4)
        parts = max(n for n in (1, 2, 4, 8) if n == 1 or (n * units <= room and not units % (n * _RUN)))
        packed = on.prepacked(self.order, weight, Spec.dense((units, units, 4), weight.dtype), pack)
        on.dispatch(
            "lstm_sequence",
            reads={
                "xs": _contiguous(on, xs),
                "weights": packed,
                "first_h": _contiguous(on, h),
                "first_c": _contiguous(on, c),
            },
            writes={"ys": ys, "last_h": last[0], "last_c": last[1]},
            push={"steps": xs.shape[0], "batch": xs.shape[1]},
            groups=xs.shape[1],
            defines={
                "THREADS": min(parts * units, limits.invocations),
                "UNITS": units,
                "PARTS": parts,
                "REVERSE": self.reverse,
                "GATES": ", ".join(str(self.order.index(gate)) for gate in LSTMCell.gates),
            },
        )

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        weight, h = constant(64, 16, low=-0.4, high=0.4), constant(3, 16)
        yield Sample(lstm_sequence, constant(9, 3, 64), weight, h, h)
        yield Sample(lstm_sequence, constant(5, 3, 64, order=(1, 0, 2)), weight, h, h, "iofg", True)
        yield BadSample(ValueError, "in a multiple of 8", lstm_sequence, draw(2, 1, 12), draw(12, 3), *[draw(1, 3)] * 2)
