"""Lowers exact products of bytes: to shaders/matmul/integer_product.comp, or if they are thin to one sum per thread."""

import math

from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import Shape, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels import mapping
from pumice.ml.kernels.codegen import Parameters

_ROWS, _COLUMNS = 32, 64  # of a tile
_THIN = 4  # rows or columns that would leave most of a tile empty


def _as_batch(on: Lowering, x: View, batch: Shape, rows: int, columns: int) -> View:
    """[products, rows, columns], with no negative stride."""
    x, shape = x.broadcast((*batch, rows, columns)), (math.prod(batch), rows, columns)
    if (view := x.reshape(shape)) is not None and all(stride >= 0 for stride in view.strides):
        return view
    mapping.copy(on, x, copy := on.scratch(Spec.dense(x.shape, x.dtype)))
    return _as_batch(on, copy, batch, rows, columns)


def multiply(on: Lowering, a: View, b: View, a_zero: View, b_zero: View, y: View) -> None:
    """y, which is contiguous, gets (a - a_zero) @ (b - b_zero)."""
    batch, (rows, columns), depth = y.shape[:-2], y.shape[-2:], a.shape[-1]
    if not depth:
        mapping.fill_zero(on, y)
        return
    a, b = _as_batch(on, a, batch, rows, depth), _as_batch(on, b, batch, depth, columns)
    a_zero, b_zero = _as_batch(on, a_zero, batch, rows, 1), _as_batch(on, b_zero, batch, 1, columns)
    y = _as_batch(on, y, batch, rows, columns)
    if min(hint(rows), hint(columns)) <= _THIN:
        parameters = Parameters()
        count, a_step, b_step = map(parameters.add, ("depth", "astep", "bstep"), (depth, a.strides[2], b.strides[1]))
        mapping.map_elements(
            on,
            f"y = 0; for (uint k = 0; k < {count}; k++) "
            f"y += (a_load(row + k * {a_step}) - azero) * (b_load(column + k * {b_step}) - bzero);",
            reads={"azero": a_zero, "bzero": b_zero},
            writes={"y": y},
            parameters=parameters,
            indices={"row": (*a.strides[:2], 0), "column": (b.strides[0], 0, b.strides[2])},
            tables={"a": a, "b": b},
        )
        return
    tiles = {"row_tiles": ceil_divide(rows, _ROWS), "column_tiles": ceil_divide(columns, _COLUMNS)}
    names = "a_product a_row a_step b_product b_step b_column a_zero_product a_zero_row b_zero_product b_zero_column"
    strides = (*a.strides, *b.strides, *a_zero.strides[:2], *b_zero.strides[::2])
    on.dispatch(
        "integer_product",
        reads={"a": a, "b": b, "a_zero": a_zero, "b_zero": b_zero},
        writes={"y": y},
        push={
            **tiles,
            "rows": rows,
            "columns": columns,
            "depth": depth,
            **dict(zip(names.split(), strides, strict=True)),
        },
        groups=y.shape[0] * math.prod(tiles.values()),
        defines={
            "THREADS": _ROWS * _COLUMNS // 16,
            "ROWS": _ROWS,
            "COLUMNS": _COLUMNS,
            "A_ALONG_DEPTH": hint(a.strides[2]) <= hint(a.strides[1]),
            "B_ALONG_DEPTH": hint(b.strides[1]) <= hint(b.strides[2]),
        },
    )
