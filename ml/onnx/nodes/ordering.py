"""Nodes that sort."""

from pumice.ml.composites import distinct
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import converts
from pumice.ml.onnx.nodes.checks import only
from pumice.ml.ops import ordering


@converts("TopK", sizes=(1,))
def top_k(x: Matrix, k: int | list[int], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Matrix, ...]:
    return (*ordering.topk(x, only(k), axis, bool(largest)),)


converts("pumice.SortSlices")(distinct.sort_slices)
converts("pumice.StartsRun")(distinct.starts_run)
converts("Unique")(distinct.unique)
