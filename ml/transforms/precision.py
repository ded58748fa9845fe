"""Runs in float16 what can be, among the float32 nodes that a front end has given a `narrowing`.

Convolutions and products take float16 and give it, unless one of their weights is stored in float32. Other nodes keep
the dtype that reaches them, so masks, embeddings and the sums that they join stay in float32. A norm's result that a
product has taken in float16 is stored only so. Operators that can leave float16's range widen their inputs, and so does
the work that leads to an operator which magnifies rounding errors.
What no rule foresees is found on the device: see engine/runtime/region.py, which watches each narrowed store.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import Graph, moved
from pumice.engine.ir.sizes import are_zero, hint
from pumice.engine.ir.spec import FLOAT16, FLOAT32, DType
from pumice.engine.ir.storage import NOWHERE, Storage, View
from pumice.ml.kernels.attention_tiles import FEW_QUERIES
from pumice.ml.ops.copies import Convert
from pumice.ml.pointwise import Elementwise
from pumice.ml.transforms.rewriter import Rewriter, can_stand_for

SMALLEST, LARGEST = 2.0**-11, 2.0**12  # of a constant's scale, with room for what it is multiplied by

PRODUCTS = {
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "matmul",
    "linear",
    "quantized_linear",
    "attention",
}
LEAVE_RANGE = {"exp", "expm1", "log", "pow", "sum", "prod", "cumsum"}
# These compute in float32 whatever they are given, and store in the dtype of their first operand.
_NORMS = {"layer_norm", "rms_norm", "batch_norm", "scale_shift", "moments", "standardize", "rotary"}
# An angle of 4,000 has no fraction left in float16, and the logarithm of a spectrum shows its quietest bins. For each
# such operator: how many products before it stay in float32, as a Fourier transform and a mel filter bank do.
_MAGNIFY = {"sin": 1, "cos": 1, "log": 2}
_PASS_ERRORS_ON = {
    *("add", "sub", "mul", "div", "multiply_add", "neg", "abs", "sqrt", "pow", "maximum", "minimum", "clamp"),
    *("sum", "mean", "cumsum", "convert", "concat", "pad"),
}


class Flow(NamedTuple):
    """A node, as far as `need_precision` cares."""

    name: str  # of its contract
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]


def fits(scale: float) -> bool:
    """Whether a constant of this size can be used in float16."""
    return scale == 0 or SMALLEST <= scale <= LARGEST or not math.isfinite(scale)


def need_precision(nodes: Sequence[Flow]) -> set[int]:
    """The places of the nodes that must compute in float32 for the sake of a later one."""
    products_left: dict[Hashable, int] = {}  # for each value that must be precise
    scores: set[Hashable] = set()  # where a mask of -65,504 is added, a float16 sum would be infinite
    wide = set()
    for place, (name, inputs, outputs) in reversed(list(enumerate(nodes))):
        left = max((products_left.get(value, -1) for value in outputs), default=-1) - (name in PRODUCTS)
        left = max(_MAGNIFY.get(name, -1), left if name in PRODUCTS or name in _PASS_ERRORS_ON else -1)
        if left >= 0:
            products_left.update({value: max(left, products_left.get(value, -1)) for value in inputs})
        is_score = not scores.isdisjoint(outputs)
        if name in ("softmax", "log_softmax") or (is_score and name == "convert"):
            scores.update(inputs)
        if left >= 0 or (is_score and name in ("add", "sub")):
            wide.add(place)
    return wide


def choose_precision(graph: Graph) -> Graph:
    if not any(node.narrowing for node in graph.nodes):
        return graph
    flows = [
        Flow(node.contract.name, [view.storage for view in node.inputs], [view.storage for view in node.outputs])
        for node in graph.nodes
    ]
    wide, fixed = need_precision(flows), graph.written()
    with _Narrower(graph).active() as narrower:
        for place, node in enumerate(graph.nodes):
            narrower.speak_for(node)
            is_cast = isinstance(node.contract, Convert) and node.contract.dtype != "float32"
            is_free = not is_cast and fixed.isdisjoint(flows[place].outputs)
            source = node.inputs[0] if isinstance(node.contract, Convert) and is_free else None
            if source and source.dtype == FLOAT16 and source.storage.address != NOWHERE and not node.narrowing:
                narrower.rewrite(node, True)  # A front end has widened a weight that it stores in float16.
                continue
            if node.narrowing and node.inputs and is_free:
                narrower.rewrite(node, place in wide or node.narrowing.is_wide)
                continue
            narrower.narrowing = None  # The program's own cast to float16 may give infinity.
            operand = narrower.current if isinstance(node.contract, Convert) else narrower.restored
            narrower.keep(replace(node, narrowing=None), [operand(view) for view in node.inputs])
        narrower.narrowing = None
        return narrower.finish(graph, narrower.restored)


class _Narrower(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._kept, self._written = graph.kept(), graph.written()
        self._wholes = {view.storage: view for view in (*graph.inputs, *(y for n in graph.nodes for y in n.results))}
        self._half_arguments = {view.storage for view in graph.inputs if view.dtype == FLOAT16}
        self._converted: dict[Storage, View] = {}
        self._normed: set[Storage] = set()

    def restored(self, old: View) -> View:
        """In the dtype that it had in the old graph."""
        return self._as(self.current(old), old.dtype)

    def _as(self, view: View, dtype: DType) -> View:
        if view.dtype == dtype or view.dtype not in (FLOAT16, FLOAT32):
            return view
        whole = self._wholes.get(view.storage)
        # Converting the whole result, and not a view of it, fuses into the kernel that computes it.
        if whole is None or view.storage in self._written or not _is_worth_converting(whole, view):
            return self.emit(Convert(dtype.name, view.spec.order()), view)[0]
        if view.storage not in self._converted:
            (self._converted[view.storage],) = self.emit(Convert(dtype.name, whole.spec.order()), whole)
        return moved(view, (converted := self._converted[view.storage]).storage, converted.spec)

    def rewrite(self, node: SemanticDispatch, is_wide: bool) -> None:
        contract, inputs = node.contract, [self.current(view) for view in node.inputs]
        if isinstance(contract, Convert) and contract.dtype == "float32" and inputs[0].dtype == FLOAT16:
            source, result = inputs[0], node.outputs[0]
            is_copy = node.inputs[0].dtype == FLOAT32 or result.storage in self._kept or source.storage in self._written
            if not is_copy and can_stand_for(source, result):
                return self.redirect(result, source)
            contract = contract if is_wide or result.storage in self._kept else replace(contract, dtype="float16")
        elif contract.name == "attention" and hint(inputs[0].shape[-2]) <= FEW_QUERIES and inputs[1].dtype == FLOAT32:
            pass  # It reads a cache once, which is quicker than converting that.
        elif contract.name == "concat" and inputs[0].storage in self._half_arguments and not is_wide:
            inputs = [self._as(view, FLOAT16) for view in inputs]  # a cache keeps its dtype
        elif contract.name in PRODUCTS:
            inputs = self._factors(inputs, is_wide)
        elif is_wide or (contract.name not in _NORMS and self._needs_float32(node, inputs)):
            inputs = [self._as(view, FLOAT32) for view in inputs]
        elif isinstance(contract, Elementwise):
            inputs = [
                self._as(v, FLOAT16) if v.storage in self._normed and v.storage in self._converted else v
                for v in inputs
            ]
        for old, new in zip(node.outputs, self.emit(contract, *inputs), strict=True):
            self.redirect(old, new)
            self._wholes[self.current(old).storage] = self.current(old)
            self._normed.update([new.storage] if contract.name in ("layer_norm", "rms_norm") else [])

    def _factors(self, inputs: list[View], is_wide: bool) -> list[View]:
        """Those after the third, such as attention's mask, stay as they are."""
        is_weight = [view.storage.address != NOWHERE for view in inputs[:3]]
        if is_wide or any(weight and view.dtype == FLOAT32 for weight, view in zip(is_weight, inputs, strict=False)):
            # A product promotes its weights by itself, as it loads them.
            widen = [not weight or (i == 0 and all(is_weight)) for i, weight in enumerate(is_weight)]
            return [*(self._as(v, FLOAT32) if w else v for w, v in zip(widen, inputs, strict=False)), *inputs[3:]]
        return [*(self._as(view, FLOAT16) for view in inputs[:3]), *inputs[3:]]

    def _needs_float32(self, node: SemanticDispatch, inputs: Sequence[View]) -> bool:
        contract, wide = node.contract, [view for view in inputs if view.dtype == FLOAT32]
        if contract.name in LEAVE_RANGE:
            return True
        if not isinstance(contract, Elementwise):
            return bool(wide) or not fits(abs(float(getattr(contract, "value", 0))))
        if any(view.spec.rank for view in wide):  # then it promotes by itself
            return False
        is_square = contract.name == "mul" and len(inputs) == 2 and inputs[0].same(inputs[1])
        is_reciprocal = contract.name == "div" and contract.scalars[0] is not None
        return bool(wide) or is_square or is_reciprocal or not all(fits(abs(hint(n))) for n in contract.numbers())


def _is_worth_converting(whole: View, view: View) -> bool:
    """Whether each element keeps its place in a converted copy of `whole`, and the view is no small part of it."""
    return whole.spec.is_dense and are_zero(whole.spec.offset) and 4 * hint(view.spec.size) >= hint(whole.spec.size)
