"""Recognizes group norm and squeeze-and-excite, however they were spelled.

Both span reshapes, which the patterns of matcher.py do not. A match is rewritten only if nothing else reads its
intermediate values, as a backward pass does. This runs once precisions are chosen, so the dtypes stay as they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same, are_known, are_zero, hint, same
from pumice.engine.ir.spec import sum_dtype
from pumice.engine.ir.storage import View
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import excitation
from pumice.ml.operator import apply, apply_all
from pumice.ml.ops.convolution import Conv
from pumice.ml.ops.excitation import ACTIVATIONS, GATES, GatedByExcitation, SqueezeExcite
from pumice.ml.ops.group_norms import GroupMoments, GroupNorm
from pumice.ml.ops.products import Linear, Matmul
from pumice.ml.ops.reductions import Mean
from pumice.ml.ops.standardize import Moments, Standardize, present
from pumice.ml.transforms.matcher import is_reshaped
from pumice.ml.transforms.rewriter import Rewriter

# With this many elements, it pays to leave an image's scaling to a 1×1 convolution, which saves a trip through memory.
_LARGE = 1 << 21


class _Match(NamedTuple):
    nodes: Sequence[SemanticDispatch]
    build: Callable[[Rewriter], Matrix]  # gives the result of the last node


def match_image_patterns(graph: Graph) -> Graph:
    starts = [node for node in graph.nodes if isinstance(node.contract, Moments | Mean)]
    if not starts:
        return graph
    uses, matches = _Uses(graph), dict[SemanticDispatch, _Match]()
    for node in starts:
        match = (_group_norm if isinstance(node.contract, Moments) else _squeeze_excite)(node, uses)
        views = (view for one in match.nodes for view in (*one.inputs, *one.outputs)) if match else ()
        if match and matches.keys().isdisjoint(match.nodes) and uses.written.isdisjoint(x.storage for x in views):
            matches |= dict.fromkeys(match.nodes, match)
    with Rewriter().active() as rewriter:
        for node in graph.nodes:
            if (match := matches.get(node)) is None:
                rewriter.keep(node)
            elif node is match.nodes[-1]:
                rewriter.speak_for(node)
                rewriter.redirect(node.outputs[0], match.build(rewriter).reshape(node.outputs[0].shape)._view)
        return rewriter.finish(graph)


class _Uses:
    def __init__(self, graph: Graph) -> None:
        self.written, self._kept, self._reads = graph.written(), graph.kept(), graph.readers()

    def views(self, y: View) -> list[View]:
        """All in which it is read."""
        return [view for _, view in self._reads[y.storage]] + [y] * (y.storage in self._kept)

    def only(self, y: View) -> tuple[SemanticDispatch, View] | None:
        """The one node that reads y, if it reads all of it, in y's own shape or reshaped, and has one result."""
        if len(reads := self._reads[y.storage]) != 1 or y.storage in self._kept:
            return None
        node, view = reads[0]
        return (node, view) if len(node.results) == 1 and is_reshaped(view, y) else None

    def per_channel(self, y: View, shape: Sequence[int], names: Sequence[str]) -> tuple[SemanticDispatch, View] | None:
        """The add or mul that alone reads y, in that shape, and its other operand: a value for each channel."""
        if not (found := self.only(y)):
            return None
        node, view = found
        others = [one for one in node.inputs if one is not view]
        result = node.outputs[0]
        is_alike = all_same(view.shape, shape) and all_same(result.shape, shape) and result.dtype == y.dtype
        if node.contract.name not in names or len(others) != 1 or not is_alike or others[0].dtype.kind != "f":
            return None
        image, channel, *pixel = others[0].spec.broadcast_strides(view.shape)
        return (node, others[0].restride(shape[1:2], [channel])) if are_zero(image, *pixel) else None


def _could_be_prologue(y: View, uses: _Uses) -> bool:
    """Whether y is large, and leads only to a 1×1 convolution, perhaps through an activation."""
    while hint(y.spec.size) >= _LARGE and (found := uses.only(y)):
        if (node := found[0]).contract.fusion != "pointwise" or len(node.inputs) > 1:
            return isinstance(node.contract, Conv) and same(math.prod(node.inputs[1].shape[2:]), 1)
        y = node.outputs[0]
    return False


def _group_norm(moments: SemanticDispatch, uses: _Uses) -> _Match | None:
    """Moments and their use on [N, groups, ...], then the products and sums for each channel of [N, C, ...]."""
    (x,), (mean, variance, rstd) = moments.inputs, moments.outputs
    settings, found = moments.contract.attributes, uses.only(mean)
    if not found or settings["axes"] != tuple(range(2, x.spec.rank)) or uses.views(variance):
        return None
    node = found[0]
    if not isinstance(norm := node.contract, Standardize) or not all(map(View.same, node.inputs, (x, mean, rstd))):
        return None
    if len(uses.views(rstd)) != 1 or not (views := uses.views(y := node.outputs[0])):
        return None
    shape, groups = views[0].shape, x.shape[1]
    if len(shape) < 3 or not (are_known([groups, shape[1]]) and hint(x.spec.size) and same(shape[0], x.shape[0])):
        return None
    if not is_reshaped(views[0], y) or shape[1] % groups or (image := x.reshape(shape)) is None:
        return None
    split = groups, shape[1] // groups
    affine = [_by_channel(view, x, split) for view in node.inputs[3:]]
    steps = list(zip(["mul"] * norm.weighted + ["add"] * norm.biased, affine, strict=True))
    if None in affine:
        return None
    nodes = [moments, node]
    while step := uses.per_channel(nodes[-1].outputs[0], shape, ("add", "mul")):
        nodes.append(step[0])
        steps.append((step[0].contract.name, step[1].reshape(split)))

    def build(rewriter: Rewriter) -> Matrix:
        narrowing, rewriter.narrowing = rewriter.narrowing, None
        weight = bias = None
        for name, view in steps:
            assert view is not None
            operand = rewriter.matrix(view)
            if len(steps) > 2 or steps[0][0] == "add" or steps[-1][0] == "mul":  # Some will be combined.
                operand = operand.astype(sum_dtype(x.dtype, view.dtype))
            if name == "mul":
                weight, bias = operand if weight is None else weight * operand, None if bias is None else bias * operand
            else:
                bias = operand if bias is None else bias + operand
        weights = [one.reshape(-1) for one in present(weight)]
        biases = [one.reshape(-1, *[1] * (len(shape) - 2)) for one in present(bias)]
        rewriter.narrowing, given = narrowing, rewriter.matrix(image)
        if not _could_be_prologue(nodes[-1].outputs[0], uses):
            whole = GroupNorm(groups, settings["eps"], bool(weights), bool(biases))
            return apply(whole, given, *weights, *(one.reshape(-1) for one in biases))
        statistics = apply_all(GroupMoments(groups, settings["eps"]), [given, *weights])
        return apply(Standardize(tuple(range(2, len(shape))), False, bool(biases)), given, *statistics, *biases)

    return _Match(nodes, build)


def _by_channel(operand: View, x: View, split: tuple[int, int]) -> View | None:
    """As [groups, channels in each], if it has a value for each group of x, or for each of the channels on axis 2."""
    image, group, channel, *pixel = operand.spec.broadcast_strides(x.shape)
    fits = are_zero(image, *pixel) and (are_zero(channel) or same(x.shape[2], split[1]))
    return operand.restride(split, (group, channel)) if fits else None


class _Layer(NamedTuple):
    nodes: list[SemanticDispatch]
    weight: View  # [out, in]
    bias: list[View]  # one or none


def _squeeze_excite(mean: SemanticDispatch, uses: _Uses) -> _Match | None:
    """The mean over an image's pixels, a linear layer, an activation and another linear layer."""
    (x,), (means,) = mean.inputs, mean.outputs
    if x.spec.rank < 3 or mean.contract.attributes["axes"] != tuple(range(2, x.spec.rank)) or not hint(x.spec.size):
        return None
    if not (same(x.strides[1], 1) and (first := _layer(means, x.shape[0], uses))):
        return None
    found = uses.only(first.nodes[-1].outputs[0])
    if not found or (activation := found[0]).contract.name not in ACTIVATIONS:
        return None
    if not (second := _layer(activation.outputs[0], x.shape[0], uses)) or first.weight.shape[0] > excitation.MAX_HIDDEN:
        return None
    y, views = second.nodes[-1].outputs[0], [x, first.weight, *first.bias, second.weight, *second.bias]
    contract = SqueezeExcite(activation.contract.name, bool(first.bias), bool(second.bias), y.spec.rank)  # type: ignore[arg-type]
    if contract.infer(*(view.spec for view in views)).dtype != y.dtype:
        return None
    nodes = [mean, *first.nodes, activation, *second.nodes]
    if gating := _gating(x, y, uses):
        settings: dict[str, Any] = {**contract.attributes, "rank": x.spec.rank, "gate": gating[0].contract.name}
        contract = GatedByExcitation(**settings)
    return _Match(nodes + gating, lambda rewriter: apply(contract, *map(rewriter.matrix, views)))


def _gating(x: View, excited: View, uses: _Uses) -> list[SemanticDispatch]:
    """The gate and its product with x, if those are best computed with the rest."""
    if not (found := uses.only(excited)) or (gate := found[0]).contract.name not in GATES:
        return []
    if not (found := uses.only(gate.outputs[0])) or (product := found[0]).contract.name != "mul":
        return []
    (y,), shape = product.outputs, (*x.shape[:2], *[1] * (x.spec.rank - 2))
    if not (any(map(x.same, product.inputs)) and all_same(found[1].shape, shape) and y.dtype == excited.dtype):
        return []
    return [] if _could_be_prologue(y, uses) else [gate, product]


def _layer(x: View, images: int, uses: _Uses) -> _Layer | None:
    """The linear layer that alone reads x, which has a vector for each image."""
    if not (found := uses.only(x)) or found[1] is not found[0].inputs[0]:
        return None
    node, view = found
    if not isinstance(contract := node.contract, Conv | Linear | Matmul):
        return None
    _, w, *bias = node.inputs
    if isinstance(contract, Conv):
        is_linear = contract.groups == 1 and are_zero(*(n for pair in contract.padding for n in pair))
        weight = w.reshape(w.shape[:2]) if is_linear and same(math.prod(w.shape[2:]), 1) else None
    else:
        weight = (
            None if not w.spec.rank == view.spec.rank == 2 else w.permute((1, 0)) if isinstance(contract, Matmul) else w
        )
    y = node.outputs[0]
    if weight is None or not are_known(weight.shape) or not all(weight.shape):
        return None
    if not all_same(view.shape, (images, weight.shape[1], *[1] * (view.spec.rank - 2))):
        return None
    added = None if bias else uses.per_channel(y, y.shape, ("add",))
    return _Layer([node, added[0]], weight, [added[1]]) if added else _Layer([node], weight, bias)
