"""Recognises operators that an exporter spelled out, and makes each one node again.

One kernel is faster than several, and keeps its intermediate values in float32.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from pumice.ml.onnx.graph import Graph, Node

# A tuple is a node with its inputs, a number is a constant, and a string stands for any value. A tuple's first item
# may be "Op:label", to keep the node under that label.
Pattern: TypeAlias = "tuple[Any, ...] | float | str"
Found: TypeAlias = dict[str, Any]
Rewrite: TypeAlias = "tuple[str, list[str], dict[str, Any]] | None"
Rule: TypeAlias = "Callable[[Matcher, Found], Rewrite]"

_KEEP_SHAPE = {"Cast", "Neg", "Not", "Relu", "Exp", "Softplus", "Softmax", "CumSum", "ScatterND", "ScatterElements"}
_BROADCAST = {"Add", "Sub", "Mul", "Div", "And", "Or", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_RULES: dict[str, list[tuple[Pattern, Rule]]] = {}


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.makers, self.uses = graph, graph.makers(), graph.uses()
        self._like: dict[str, str] = {}
        for node in graph.nodes:
            operands = node.inputs[:1] if node.op in _KEEP_SHAPE else node.inputs if node.op in _BROADCAST else []
            if node.op == "ConstantOfShape" and (reader := self.makers.get(node.inputs[0])):
                operands = reader.inputs if reader.op == "Shape" and not reader.attributes else []
            sources = {self.first_like(name) for name in operands if self.shape(name) != ()}
            if len(sources) == 1:
                self._like[node.outputs[0]] = sources.pop()

    def first_like(self, name: str) -> str:
        """The earliest value that is sure to have the same shape."""
        return self._like.get(name, name)

    def number(self, name: str) -> float | None:
        array = self.graph.constants.get(name)
        is_number = array is not None and array.size == 1 and name not in self.graph.weights and array.ndim <= 1
        return float(array.item()) if array is not None and is_number else None

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.graph.constants[name].shape if name in self.graph.constants else None

    def is_private(self, node: Node) -> bool:
        """Whether only one node reads its result, so that merging the two repeats no work."""
        return self.uses[node.outputs[0]] == 1

    def axes(self, mean: Node) -> list[int] | None:
        """Of a ReduceMean that keeps them."""
        if not mean.attributes.get("keepdims", 1):
            return None
        if len(mean.inputs) == 1:
            return mean.attributes.get("axes")
        return self.graph.constants[mean.inputs[1]].tolist() if mean.inputs[1] in self.graph.constants else None

    def matches(self, pattern: Pattern, name: str, found: Found) -> Iterator[Found]:
        if isinstance(pattern, str):
            if found.get(pattern, name) == name:
                yield {**found, pattern: name}
        elif not isinstance(pattern, tuple):
            if (number := self.number(name)) is not None and math.isclose(number, pattern, rel_tol=1e-4):
                yield found
        else:
            (op, _, label), node = pattern[0].partition(":"), self.makers.get(name)
            if node is None or node.op != op or node.outputs[0] != name or found.get(label, node) is not node:
                return
            for inputs in itertools.permutations(node.inputs) if op in ("Add", "Mul") else [node.inputs]:
                ways = [{**found, label: node} if label else found]
                for part, value in zip(pattern[1:], inputs, strict=False):
                    ways = [more for way in ways for more in self.matches(part, value, way)]
                yield from ways


def _rule(*patterns: tuple[Any, ...]) -> Callable[[Rule], Rule]:
    def register(rewrite: Rule) -> Rule:
        for pattern in patterns:
            _RULES.setdefault(pattern[0].partition(":")[0], []).append((pattern, rewrite))
        return rewrite

    return register


def _halved(gate: Pattern) -> list[tuple[Any, ...]]:
    """x * (1 + gate) / 2, in each order."""
    rest = ("Add", gate, 1.0)
    return [("Mul", ("Mul", a, b), c) for a, b, c in (("x", rest, 0.5), ("x", 0.5, rest), (rest, 0.5, "x"))]


@_rule(*_halved(("Erf", ("Div", "x", 2**0.5))), *_halved(("Erf", ("Mul", "x", 0.5**0.5))))
def _gelu(match: Matcher, found: Found) -> Rewrite:
    return "Gelu", [found["x"]], {}


@_rule(
    *(
        pattern
        for cube in (("Pow", "x", 3.0), ("Mul", "x", ("Pow", "x", 2.0)), ("Mul", "x", ("pumice.Square", "x")))
        for pattern in _halved(("Tanh", ("Mul", ("Add", "x", ("Mul", cube, 0.044715)), (2 / math.pi) ** 0.5)))
    )
)
def _gelu_tanh(match: Matcher, found: Found) -> Rewrite:
    return "Gelu", [found["x"]], {"approximate": "tanh"}


@_rule(("Mul", "x", ("Sigmoid", "x")))
def _silu(match: Matcher, found: Found) -> Rewrite:
    return "Swish", [found["x"]], {}


@_rule(("Mul", "x", ("HardSigmoid:gate", "x")))
def _hardswish(match: Matcher, found: Found) -> Rewrite:
    gate = found["gate"].attributes
    usual = math.isclose(gate.get("alpha", 0.2), 1 / 6, rel_tol=1e-6) and gate.get("beta", 0.5) == 0.5
    return ("HardSwish", [found["x"]], {}) if usual else None


@_rule(("Mul", "x", "x"))
def _square(match: Matcher, found: Found) -> Rewrite:
    return "pumice.Square", [found["x"]], {}


_CENTRED = ("Sub", "x", ("ReduceMean:mean", "x"))


@_rule(
    *(
        ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean:variance", square), "epsilon")))
        for square in (("Pow", _CENTRED, 2.0), ("pumice.Square", _CENTRED))
    )
)
def _normalize(match: Matcher, found: Found) -> Rewrite:
    axes, epsilon = match.axes(found["mean"]), match.number(found["epsilon"])
    if not axes or axes != match.axes(found["variance"]) or epsilon is None or epsilon < 0:
        return None
    return "pumice.Normalize", [found["x"]], {"axes": axes, "epsilon": epsilon}


@_rule(("Add", ("Mul:scaled", ("pumice.Normalize:norm", "x"), "scale"), "shift"))
def _affine(match: Matcher, found: Found) -> Rewrite:
    norm, given = found["norm"], [found["scale"], found["shift"]]
    fits = (
        len(norm.inputs) == 1 and all(map(match.shape, given)) and all(map(match.is_private, (norm, found["scaled"])))
    )
    return (norm.op, [found["x"], *given], norm.attributes) if fits else None


@_rule(("Add", ("MatMul:product", "x", "weight"), "bias"))
def _linear(match: Matcher, found: Found) -> Rewrite:
    weight = match.shape(found["weight"]) or ()
    fits = len(weight) == 2 and match.shape(found["bias"]) == weight[1:] and match.is_private(found["product"])
    return ("Gemm", [found["x"], found["weight"], found["bias"]], {}) if fits else None


@_rule(("Conv:conv", ("Pad:pad", "x", "pads")))
def _padded_conv(match: Matcher, found: Found) -> Rewrite:
    conv, pad, pads = found["conv"], found["pad"], match.graph.constants.get(found["pads"])
    zeros = pad.attributes.get("mode", "constant") == "constant" and all(match.number(n) == 0 for n in pad.inputs[2:])
    if pads is None or not zeros or len(pad.inputs) > 3 or conv.attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    if pads.size not in (6, 8) or (sides := pads.reshape(2, -1))[:, :2].any() or pads.min() < 0:
        return None
    merged = sides[:, 2:].reshape(-1) + conv.attributes.get("pads", 0)
    return "Conv", [found["x"], *conv.inputs[1:]], {**conv.attributes, "pads": merged.tolist()}


@_rule(("Add", "x", ("ConstantOfShape:zeros", ("Shape:shape", "like"))))
def _plus_zeros(match: Matcher, found: Found) -> Rewrite:
    return None if found["zeros"].attributes.get("value", 0) else _own_shape(match, found)


@_rule(("Expand", "x", ("Shape:shape", "like")), ("Reshape", "x", ("Shape:shape", "like")))
def _own_shape(match: Matcher, found: Found) -> Rewrite:
    same = match.first_like(found["x"]) == match.first_like(found["like"]) and not found["shape"].attributes
    return ("Identity", [found["x"]], {}) if same else None


@_rule(("Shape:shape", "x"))
def _earliest_shape(match: Matcher, found: Found) -> Rewrite:
    """Then it waits for less, and equal shapes are read once."""
    return "Shape", [match.first_like(found["x"])], found["shape"].attributes


def recognise(graph: Graph) -> None:
    """The last node of a pattern is changed in place. The others are left for whatever else reads them."""
    match = Matcher(graph)
    for node in graph.nodes:
        rewrites = (
            rewrite(match, found)
            for pattern, rewrite in _RULES.get(node.op, ())
            for found in match.matches(pattern, node.outputs[0], {})
        )
        if made := next(filter(None, rewrites), None):
            if made[0] == "Gemm":  # the product is what a reader of a trace looks for
                node.name = next(match.makers[n] for n in node.inputs if n in match.makers).name
            node.op, node.inputs, node.attributes = made
