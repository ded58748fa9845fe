"""Recurrent layers, with PyTorch's parameters and results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from numpy.typing import DTypeLike

from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn import init
from pumice.ml.nn.module import Layer
from pumice.ml.nn.parameter import Parameter
from pumice.ml.ops import copies, creation, noise
from pumice.ml.ops.products import linear
from pumice.ml.ops.recurrent import gru_cell
from pumice.ml.transforms.recurrence import LSTMStep, recur

__all__ = ["GRU", "LSTM"]


class Recurrent(Layer):
    """Layers of cells, each run along the sequence in one direction or both."""

    gates: ClassVar[int]
    states: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.input_size = arguments.whole(name, "input_size", input_size, 1)
        self.hidden_size = arguments.whole(name, "hidden_size", hidden_size, 1)
        self.num_layers = arguments.whole(name, "num_layers", num_layers, 1)
        self.bias, self.batch_first = bool(bias), bool(batch_first)
        self.dropout, self.bidirectional = arguments.real(name, "dropout", dropout, 0, 1), bool(bidirectional)
        rows = self.gates * self.hidden_size
        for layer in range(self.num_layers):
            columns = self.hidden_size * len(self._directions) if layer else self.input_size
            shapes = {"weight_ih": (rows, columns), "weight_hh": (rows, self.hidden_size)}
            for direction in self._directions:
                for kind, shape in (shapes | ({"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {})).items():
                    values = creation.zeros(shape, dtype, engine=engine)
                    self.register_parameter(f"{kind}_l{layer}{direction}", Parameter(values))
        self.reset_parameters()

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def reset_parameters(self) -> None:
        """PyTorch's default: uniform within one over the root of the hidden size."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters(recurse=False):
            init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Does nothing, since the kernels read each weight where it lies."""

    @staticmethod
    def _step(state: Sequence[Matrix], rows: Sequence[Matrix], weight: Matrix, bias: Matrix | None) -> list[Matrix]:
        raise NotImplementedError

    def _run(self, x: Matrix, given: Sequence[Matrix] | None) -> tuple[Matrix, list[Matrix]]:
        name, count = type(self).__name__, self.num_layers * len(self._directions)
        arguments.matrices(name, x=x)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            axes = "batch, length" if self.batch_first else "length, batch"
            raise ValueError(f"{name}: x {x.shape} must be [{axes}, {self.input_size}] or [length, {self.input_size}]")
        is_batch = x.ndim == 3
        x = x.unsqueeze(1) if not is_batch else x.transpose(0, 1) if self.batch_first else x
        shape = (count, x.shape[1], self.hidden_size) if is_batch else (count, self.hidden_size)
        if given is None:
            given = [creation.zeros(shape, x.dtype, engine=x.engine)] * len(self.states)
        for argument, state in zip(self.states, given, strict=True):
            arguments.matrices(name, **{argument: state})
            if state.shape != shape:
                raise ValueError(f"{name}: {argument} has shape {state.shape}, but this x needs {shape}")
        last: list[list[Matrix]] = []
        for layer in range(self.num_layers):
            x = noise.dropout(x, self.dropout, self.training) if layer and self.dropout else x
            results = []
            for direction in self._directions:
                own, hidden = (self._weights(f"{side}_l{layer}{direction}") for side in ("ih", "hh"))
                sums = linear(x, *own)
                first = [(one[len(last)] if is_batch else one[len(last), None]).astype(sums.dtype) for one in given]
                y, final = recur(self._step, first, [sums], *hidden, reverse=bool(direction))
                results.append(y)
                last.append(final)
            x = copies.concat(results, 2) if self.bidirectional else results[0]
        finals = [copies.stack(states).reshape(shape) for states in zip(*last, strict=True)]
        return x.squeeze(1) if not is_batch else x.transpose(0, 1) if self.batch_first else x, finals

    def _weights(self, ending: str) -> tuple[Any, Any]:
        return getattr(self, f"weight_{ending}"), getattr(self, f"bias_{ending}") if self.bias else None


class LSTM(Recurrent):
    """Long short-term memory. Call it on x and perhaps (h_0, c_0), for the output and (h_n, c_n).

    x is [length, batch, input_size], with the first two swapped if `batch_first`, or has no batch. Each state is
    [layers * directions, batch, hidden_size].
    """

    gates, states = 4, ("h_0", "c_0")
    _step = LSTMStep("ifgo")

    def forward(self, x: Matrix, hx: tuple[Matrix, Matrix] | None = None) -> tuple[Matrix, tuple[Matrix, Matrix]]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"LSTM: hx must be a pair (h_0, c_0) or None, not {arguments.shown(hx)}")
        y, (h, c) = self._run(x, hx)
        return y, (h, c)


class GRU(Recurrent):
    """Gated recurrent units. Call it on x and perhaps h_0, for the output and h_n, whose shapes are as for LSTM."""

    gates, states = 3, ("h_0",)

    @staticmethod
    def _step(state: Sequence[Matrix], rows: Sequence[Matrix], weight: Matrix, bias: Matrix | None) -> list[Matrix]:
        return [gru_cell(rows[0], linear(state[0], weight, bias), state[0])]

    def forward(self, x: Matrix, hx: Matrix | None = None) -> tuple[Matrix, Matrix]:
        y, (h,) = self._run(x, None if hx is None else [hx])
        return y, h
