"""Lowers pooling and resizing of any geometry to shaders/windows/window.comp."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pumice.engine.ir.sizes import are_known, divides, hint
from pumice.engine.ir.spec import INT32, MAX_ELEMENTS, Spec, ceil_divide, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels import taps
from pumice.ml.kernels.axes import AxisMap, Resampling, Window
from pumice.ml.kernels.codegen import longest_run
from pumice.ml.kernels.planes import CHANNEL, Launcher, WindowWork
from pumice.ml.kernels.reducing import MAX_SERIAL_TERMS, Total, reduce_elements

_UNROLLED_TAPS = (1, 2, 3, 4, 6, 8, 12)  # only a few counts, so that a new scale seldom needs a new kernel
_LEAST_CHUNK = 128
_COMPILED_IN = 8  # larger windows and strides often follow the input's size, so they are push constants


@dataclass(frozen=True)
class Gathering:
    lanes: int
    rows: int = 1

    def __str__(self) -> str:
        return f"gather/{self.lanes}x{self.rows}"

    def lower(self, on: Lowering, work: WindowWork) -> None:
        row_taps, column_taps = work.taps(self.rows)
        chunk = _chunk(on, work)
        split = chunk < work.taps()[0] * column_taps
        whole = work
        if split:  # each part of the partial results is laid out as y is, in the dtype of sums
            work = replace(work, y=View(work.y.storage, work.y.spec.like(dtype=sum_dtype(work.y.dtype))))
        runs = [self.lanes if longest_run(v.spec, CHANNEL, self.lanes) == self.lanes else 1 for v in (work.x, work.y)]
        launcher = Launcher(work, self.lanes, (self.rows, 1), (runs[0], runs[1]), CHANNEL)
        if split:
            chunk_columns = min(column_taps, chunk)
            sizes = {"chunk_rows": chunk // chunk_columns, "chunk_columns": chunk_columns}
            sizes["column_chunks"] = ceil_divide(column_taps, chunk_columns)
            for name, size in {**sizes, "first_chunk": 0}.items():
                launcher.parameters.add(name, size)
            launcher.parameters.add("part_threads", launcher.threads, "Divisor")
        reads = _describe(on, launcher, "row", work.rows, self.rows) | _describe(
            on, launcher, "column", work.columns, 1
        )
        # A symbolic count of taps gets one guard, that it is at most the unrolled count.
        unrolled = 0 if split else next((n for n in _UNROLLED_TAPS if n >= hint(column_taps) and n >= column_taps), 0)
        launcher.defines |= {"ROWS": self.rows, "TAPS": unrolled, "SPLIT": split}
        if split:
            _in_chunks(on, launcher, whole, reads, ceil_divide(row_taps, sizes["chunk_rows"]) * sizes["column_chunks"])
        else:
            launcher.dispatch(on, "window", reads)


def variants(on: Lowering, work: WindowWork) -> list[Gathering]:
    """The variants that can do this work, with the default first."""
    channels = work.y.shape[CHANNEL]
    packed = max(longest_run(view.spec, CHANNEL) for view in (work.x, work.y))
    lanes = packed if packed >= 4 else next(n for n in (4, 3, 2, 1) if divides(n, channels))
    row_taps, column_taps = work.taps()
    if _chunk(on, work) < row_taps * column_taps:
        return [Gathering(min(lanes, 4))]
    if isinstance(work.rows, Window):
        return [Gathering(lanes)]
    return [
        Gathering(lanes, rows)
        for rows in (4, 8, 1)
        if rows == 1 or work.taps(rows)[0] * column_taps <= MAX_SERIAL_TERMS
    ]


def _busy(on: Lowering) -> int:
    """How many results must be computed at once to keep the device busy."""
    return on.device.units * (1024 if on.device.kind == "cpu" else 4096)


def _chunk(on: Lowering, work: WindowWork) -> int:
    """The most terms that one invocation sums. It is lower where the results alone would leave the device idle."""
    row_taps, column_taps = work.taps()
    if on.device.kind == "cpu":
        return MAX_SERIAL_TERMS
    return min(max(hint(row_taps * column_taps * work.y.spec.size) // _busy(on), _LEAST_CHUNK), MAX_SERIAL_TERMS)


def _describe(on: Lowering, launcher: Launcher, name: str, axis: AxisMap, tile: int) -> dict[str, View]:
    """Tell the kernel about one axis. Returns the tables that it must read."""
    work, key = launcher.work, name.upper()
    if isinstance(axis, Resampling):
        spans, weights = taps.tables(on, axis, work.transposed, tile, sum_dtype(work.x.dtype))
        launcher.defines |= {f"{key}_KIND": "TABLE", f"{key}_WINDOW": "1, 1, 1, 0, 0, 0"}
        return {f"{name}_spans": spans, f"{name}_weights": weights}
    numbers = {
        "kernel": axis.kernel,
        "stride": axis.stride if axis.outputs > 1 else 1,
        "dilation": axis.dilation,
        "before": axis.before,
        "after": axis.after if axis.counts_padding and work.operation == "sum" else 0,
    }
    kernel, stride, dilation, before, after = (
        str(n) if are_known([n]) and n <= _COMPILED_IN else launcher.parameters.add(f"{name}_{word}", n, "int")
        for word, n in numbers.items()
    )
    inputs = f"{'Y' if work.transposed else 'X'}_{'HEIGHT' if name == 'row' else 'WIDTH'}"
    low = f"-{before}" if axis.counts_padding else "0"
    launcher.defines[f"{key}_KIND"] = "COVERING" if work.transposed else "WINDOW"
    launcher.defines[f"{key}_WINDOW"] = f"{kernel}, {stride}, {dilation}, {before}, {low}, {inputs} + {after}"
    return {}


def _in_chunks(on: Lowering, launcher: Launcher, work: WindowWork, reads: dict[str, View], chunks: int) -> None:
    """Reduce a long window in chunks. The partial results take no more memory than y or a fixed amount, however long
    the window is."""
    y, dtype = work.y, sum_dtype(work.y.dtype)
    parts = min(chunks, max(2 * _busy(on) // y.spec.size, 1))
    shape, order = (parts, *y.shape), (0, *(axis + 1 for axis in y.spec.order()))
    partial = {"y": on.scratch(Spec.dense(shape, dtype, order))}
    reads = reads | {"carried": partial["y"]}
    finds_places = work.places is not None and work.operation != "route"
    if finds_places:
        reads["carried_places"] = partial["places"] = on.scratch(Spec.dense(shape, INT32, order))
        launcher.defines["PLACES_BYTES"] = INT32.itemsize
    for first in range(0, chunks, parts):
        launcher.parameters.require("first_chunk", first)
        launcher.dispatch(on, "window", reads, partial, min(parts, chunks - first))
    result = y.broadcast((1, *y.shape))
    total = Total("max" if work.operation == "max" else "min" if work.operation == "min" else "add", "x", dtype)
    reduce_elements(on, shape, [0], {"total": total}, "y = total;", reads={"x": partial["y"]}, writes={"y": result})
    if finds_places and work.places is not None:
        # The first of equal values wins, but the last NaN.
        key = f"place < 0 ? {MAX_ELEMENTS} : isnan(x) ? -place : op_equal(x, best) ? place : {MAX_ELEMENTS}"
        reduce_elements(
            on,
            shape,
            [0],
            {"first": Total("min", key, INT32)},
            f"y = first == {MAX_ELEMENTS} ? -1 : abs(first);",
            reads={"x": partial["y"], "place": partial["places"], "best": result},
            writes={"y": work.places.broadcast(result.shape)},
        )
