"""Lets a cache grow in place although its steps write among the rows of the past, at places that are data.

Someone may still hold that past. So the cache is kept as a log, to which a step only appends, with a table of the row
that stands at each place. A compiled function takes and gives those two for the cache. The rows are put in order only
if something reads the cache itself.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import DTypeLike

from pumice.engine.hooks.context import context
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.spec import DType, Shape
from pumice.engine.ir.storage import Storage, View
from pumice.engine.passes.simplify import simplify
from pumice.engine.runtime.engine import Engine
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import indexing


class Log(NamedTuple):
    """Nothing writes to either part, and the user sees neither."""

    rows: Matrix  # [batch, heads, rows, size]
    table: Matrix  # [batch, 1, places, 1]

    @property
    def shape(self) -> Shape:
        return *self.rows.shape[:2], self.table.shape[2], self.rows.shape[3]

    def in_order(self) -> Matrix:
        return indexing.gather(self.rows, 2, self.table.expand(self.shape))


class LoggedCache(Matrix):
    """It gets its view when that is first asked for, and is like any other Matrix from then on.

    In a recording it gets one at once and keeps its log, since the view's node is dropped if nothing reads it.
    """

    __slots__ = ("_log", "_ordered")
    _ordered: View | None

    def __init__(self, parts: Sequence[Matrix]) -> None:
        log = Log(*parts)
        super().__init__((log.in_order() if context.tracer else log.rows)._view)
        self._log: Log | None = log
        self._ordered = self._ordered if context.tracer else None

    @property
    def _view(self) -> View:
        if (log := self._log) and self._ordered is None:
            tracer, context.tracer = context.tracer, None  # A capture may be the first to ask.
            try:
                self._view = log.in_order()._view
            finally:
                context.tracer = tracer
        assert self._ordered is not None
        return self._ordered

    @_view.setter
    def _view(self, view: View) -> None:
        self._ordered, self._log = view, None

    @property
    def shape(self) -> Shape:
        return log.shape if (log := self._log) else super().shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return log.rows.dtype if (log := self._log) else super().dtype

    @property
    def engine(self) -> Engine:
        return log.rows.engine if (log := self._log) else super().engine

    def astype(self, dtype: DTypeLike) -> Matrix:
        """A step in float16 is recorded with conversions around it, which the precision pass takes out."""
        if context.tracer is None or (log := log_of(self)) is None:
            return super().astype(dtype)
        return self if (rows := log.rows.astype(dtype)) is log.rows else LoggedCache((rows, log.table))


def log_of(x: object) -> Log | None:
    """If its log still says all there is to know of it. A recording uses none but those of its own Matrices."""
    if type(x) is not LoggedCache or x._requires_grad or x._grad is not None:
        return None
    if x._ordered is None:
        return None if context.tracer else x._log
    return None if x._ordered.storage.version else x._log


def returned_logs(graph: Graph, results: Sequence[Matrix]) -> dict[int, Log]:
    """The logs that can stand for the graph's outputs, by their numbers. Tables that are computed alike become one, so
    that all layers share the work on it in the next step.
    """
    uses = Counter(view.storage for view in graph.outputs)
    logs = {i: log for i, y in enumerate(results) if (log := log_of(y)) and uses[y._view.storage] == 1}
    makers = {y.storage: node for node in simplify(graph).nodes for y in node.results} if logs else {}
    tables: dict[Storage, Matrix] = {}
    for i, (rows, table) in logs.items():
        index = makers[graph.outputs[i].storage].inputs[1]
        logs[i] = Log(rows, tables.setdefault(index.storage, table))
    return logs
