"""Operators that read rows in the order that a table gives. A pass makes them of window partitions, rolls and the like.

x is [rows, width] and contiguous. The table is int32, and the result is [*table.shape, width]. Where an entry is not
the number of a row, the result is zeros.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pumice.engine.ir.spec import INT32, Array, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.codegen import Parameters
from pumice.ml.kernels.formula import Epilogue
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.kernels.rows import can_follow_rows, map_rows
from pumice.ml.operator import Operator, apply
from pumice.ml.ops.norms import LayerNorm, RMSNorm
from pumice.ml.ops.row_norms import RowNorm
from pumice.ml.samples import BadSample, Sample, constant, draw

LONGEST_NORM = 4096  # elements. A longer row may take several dispatches, which do not read a table.


class RowMover(Operator):
    fusion = "root"

    def moved(self, x: Spec, table: Spec) -> Spec:
        arguments.floats(self.name, x=x)
        is_plain = all(one.is_contiguous and not one.offset and one.size for one in (x, table))
        if not (is_plain and x.rank == 2 and table.dtype == INT32):
            raise ValueError(f"{self.name}: x {x} must have two axes, the table {table} be int32, and both contiguous")
        return Spec.dense((*table.shape, x.shape[1]), x.dtype)

    def takes_epilogue(self, output: Spec, operands: Sequence[Spec]) -> bool:
        return can_follow_rows(output, operands)


def _nearest(x: Array, table: Array) -> tuple[Array, Array]:
    """The rows, with the last one for an entry that names none, and which entries name one."""
    exists = (table >= 0) & (table < len(x))
    return x[np.where(exists, table, -1)], exists[..., None]


class MoveRows(RowMover, name="move_rows"):
    exact, tolerance = True, 0

    def infer(self, x: Spec, table: Spec) -> Spec:
        return self.moved(x, table)

    def reference(self, x: Array, table: Array) -> Array:
        rows, exists = _nearest(x, table)
        return np.where(exists, rows, 0)

    def lower(self, on: Lowering, x: View, table: View, y: View, epilogue: Epilogue | None = None) -> None:
        epilogue = epilogue or Epilogue()
        body = "real value = uint(entry) < p.rows ? real(x_load(uint(entry) * p.width + column)) : real(0);"
        map_elements(
            on,
            f"{body} {epilogue.body} y = VALUE(y)(value);",
            reads={"entry": table.unsqueeze(-1), **epilogue.reads},
            writes={"y": y},
            parameters=Parameters(rows=x.shape[0], width=x.shape[1]),
            indices={"column": [0] * table.spec.rank + [1]},
            tables={"x": x},
        )

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(move_rows, constant(5, 12), draw(2, 7, dtype="int32", low=-1, high=5))
        yield BadSample(ValueError, "be int32", move_rows, draw(5, 6), draw(7, dtype="int64"))


@dataclass(frozen=True)
class MovedNorm(RowMover, name="moved_norm"):
    """Layer norm, or RMS norm if it is not `centred`, over the last axes of the moved rows. Weight and bias follow."""

    axes: int  # how many
    centred: bool
    eps: float
    weighted: bool
    biased: bool
    tolerance = RowNorm.tolerance

    def _norm(self, rank: int) -> RowNorm:
        kind = LayerNorm if self.centred else RMSNorm
        return kind(tuple(range(rank - self.axes, rank)), self.eps, self.weighted, self.biased)

    def infer(self, x: Spec, table: Spec, *affine: Spec) -> Spec:
        moved = self.moved(x, table)
        if not 0 < self.axes <= moved.rank or self.terms(x, table) > LONGEST_NORM:
            raise ValueError(
                f"{self.name}: the last {self.axes} axes of {moved} must hold 1 to {LONGEST_NORM} elements"
            )
        return self._norm(moved.rank).infer(moved, *affine)

    def terms(self, *inputs: Spec) -> int:
        moved = self.moved(*inputs[:2])
        return self._norm(moved.rank).terms(moved)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return self._norm(outputs[0].rank).flops(outputs, outputs)

    def reference(self, x: Array, table: Array, *affine: Array) -> Array:
        rows, exists = _nearest(x, table)
        return np.where(exists, self._norm(rows.ndim).reference(rows, *affine), 0)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        rows, _ = _nearest(*inputs[:2])
        return self._norm(rows.ndim).magnitudes([rows, *inputs[2:]], expected)

    def lower(self, on: Lowering, x: View, table: View, *operands: View, epilogue: Epilogue | None = None) -> None:
        *affine, y = operands
        program = self._norm(y.spec.rank).program(x.narrow(0, 0, 1).broadcast(y.shape), affine)
        body = f"{program.body} if (uint(entry) >= {program.parameters.add('sources', x.shape[0])}) value = 0;"
        reads = {"entry": table.unsqueeze(-1), **program.reads}
        map_rows(on, replace(program, body=body, reads=reads, moved=x), y, epilogue)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        x, table = constant(5, 12), draw(7, 2, dtype="int32", low=-1, high=5)
        yield Sample(moved_layer_norm, x, table, *[constant(12)] * 2)
        yield Sample(moved_layer_norm, x, draw(3, 4, dtype="int32", low=0, high=4), *[constant(4, 12)] * 2)


def move_rows(x: Matrix, table: Matrix) -> Matrix:
    return apply(MoveRows(), x, table)


def moved_layer_norm(x: Matrix, table: Matrix, weight: Matrix, bias: Matrix) -> Matrix:
    return apply(MovedNorm(weight.ndim, True, 1e-5, True, True), x, table, weight, bias)
