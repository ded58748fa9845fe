"""Finds patterns of nodes in a graph, and replaces them by what a rule computes.

A pattern is a tuple of a contract's name and the patterns of its first operands. "name:label" keeps that node under the
label. A float matches that number. A string matches any Matrix, or any number if it starts with "#", and the same one
wherever it comes again. The operands of add and mul match in either order. A list matches any of its patterns, the
first preferred, and ("reshaped", pattern) matches that pattern's result in any shape that a view can give.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same, same
from pumice.engine.ir.spec import FLOAT16, FLOAT64, Shape
from pumice.engine.ir.storage import Storage, View
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops.reductions import Reduction
from pumice.ml.pointwise import Elementwise
from pumice.ml.transforms.composition import start_of
from pumice.ml.transforms.rewriter import Rewriter

Pattern: TypeAlias = "tuple[Any, ...] | list[Any] | float | str"
Found: TypeAlias = dict[Any, Any]  # operands and labelled nodes by their names, and each matched node as a key


class Match:
    """What a rule is given. Indexing gives the operand of that name."""

    def __init__(self, found: Found, rewriter: Rewriter, search: _Search, result: View) -> None:
        self._found, self._rewriter, self._search, self._result = found, rewriter, search, result

    def __getitem__(self, name: str) -> Any:
        return self._found[name] if name.startswith("#") else self.matrix(self._found[name])

    def has(self, name: str) -> bool:
        return name in self._found

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if self.has(name) else default

    def contract(self, label: str) -> Any:
        return self._found[label].contract

    def shape(self, label: str) -> Shape:
        """Of that node's result."""
        shape: Shape = self._found[label].outputs[0].shape
        return shape

    def operands(self, label: str) -> list[Matrix]:
        return list(map(self.matrix, self._found[label].inputs))

    def matrix(self, view: View) -> Matrix:
        return self._rewriter.matrix(view)

    def nodes(self) -> list[SemanticDispatch]:
        return [key for key in self._found if isinstance(key, SemanticDispatch)]

    def maker(self, view: View) -> SemanticDispatch | None:
        """The node that makes a view's values, whoever else reads them, unless its operands may have changed since."""
        node = self._search.makers.get(view.storage)
        return node if node and self._search.written.isdisjoint(x.storage for x in node.inputs) else None

    def readers(self) -> list[SemanticDispatch]:
        """Of the pattern's result, as they are in the old graph."""
        return [node for node, _ in self._search.readers[self._result.storage]]


Rule: TypeAlias = Callable[[Match], Matrix | None]


class Rules:
    def __init__(self) -> None:
        self._by_root: dict[str, list[tuple[Pattern, Rule, set[str]]]] = defaultdict(list)

    def add(self, *patterns: Any) -> Callable[[Rule], Rule]:
        """A rule calls operators and returns their result, or None. If an operator refuses, the nodes stay."""

        def register(rule: Rule) -> Rule:
            for pattern in patterns:
                needs = {_name(part) for part in pattern[1:] if isinstance(part, tuple)}
                self._by_root[_name(pattern)].append((pattern, rule, needs))
            return rule

        return register

    def rewrite(self, graph: Graph) -> Graph:
        """The nodes that a rule makes may be part of a later match. Those that it replaces are dropped."""
        with Rewriter().active() as rewriter:
            search = _Search(graph, rewriter)
            for node in graph.nodes:
                rules = self._by_root.get(node.contract.name)
                if not (rules and node.outputs[0].dtype.kind == "f" and search.apply(node, rules)):
                    rewriter.keep(node)
                search.index_new_nodes()
            rewriter.nodes = [node for node in rewriter.nodes if node not in search.dropped]
            return rewriter.finish(graph)


def _name(pattern: tuple[Any, ...]) -> str:
    return str(pattern[0]).partition(":")[0]


class _Search:
    """Looks back from one node of the old graph into the nodes of the new one."""

    def __init__(self, graph: Graph, rewriter: Rewriter) -> None:
        self.dropped: set[SemanticDispatch] = set()
        self._graph, self._rewriter, self.written = graph, rewriter, graph.written()
        self.makers: dict[Storage, SemanticDispatch] = {}
        self._places: dict[SemanticDispatch, int] = {}
        self._writes: dict[Storage, list[int]] = defaultdict(list)
        read = (*graph.outputs, *(view for node in graph.nodes for view in node.inputs))
        self._reads = Counter(view.storage for view in read)
        self._tolerance = 0.0

    @functools.cached_property
    def readers(self) -> dict[Storage, list[tuple[SemanticDispatch, View]]]:
        return self._graph.readers()

    def index_new_nodes(self) -> None:
        for node in self._rewriter.nodes[len(self._places) :]:
            self._places[node] = place = len(self._places)
            for view in node.outputs:
                if node.contract.writes:
                    self._writes[view.storage].append(place)
                elif len(node.outputs) == 1 and view.storage not in self.written:
                    self.makers[view.storage] = node

    def apply(self, node: SemanticDispatch, rules: list[tuple[Pattern, Rule, set[str]]]) -> bool:
        rewriter, old = self._rewriter, node.outputs[0]
        makers = (self.makers.get(rewriter.current(view).storage) for view in node.inputs)
        before = {maker.contract.name for maker in makers if maker}
        # Constants are written with as many digits as their dtype needs.
        self._tolerance = 1e-3 if node.narrowing or old.dtype == FLOAT16 else 1e-14 if old.dtype == FLOAT64 else 1e-5
        for pattern, rule, needs in rules if old.storage not in self.written else ():
            for found in self._node(pattern, node, {}) if needs <= before else ():
                matched = [key for key in found if isinstance(key, SemanticDispatch)]
                if self._can_replace(node, matched) and self._replace(node, rule, found, matched):
                    return True
        return False

    def _replace(self, node: SemanticDispatch, rule: Rule, found: Found, matched: list[SemanticDispatch]) -> bool:
        rewriter, old, count = self._rewriter, node.outputs[0], len(self._rewriter.nodes)
        rewriter.speak_for(node)
        try:
            made = rule(Match(found, rewriter, self, old))
        except (TypeError, ValueError):  # The one operator refuses what the several took, such as ints.
            made = None
        # An intermediate value may also be an operand, as `q` is in `softmax(q @ q.T)` with `q = x * scale`.
        inner = {one.outputs[0].storage for one in matched}
        reads_inner = any(view.storage in inner for one in rewriter.nodes[count:] for view in one.inputs)
        if made is None or reads_inner or made.dtype != old.dtype or not all_same(made.shape, old.shape):
            del rewriter.nodes[count:]
            return False
        rewriter.redirect(old, made._view)
        self.dropped.update(matched)
        for view in (view for one in matched for view in one.inputs):
            self._reads[rewriter.current(view).storage] -= 1
        for view in (view for one in rewriter.nodes[count:] for view in one.inputs):
            self._reads[view.storage] += 1
        self._reads[rewriter.current(old).storage] += self._reads[old.storage]
        return True

    def _can_replace(self, last: SemanticDispatch, matched: list[SemanticDispatch]) -> bool:
        """Whether nothing else reads the intermediate values, and nothing has written an operand since it was read."""
        inside: dict[Storage, int] = defaultdict(int)
        for node in matched:
            for view in node.inputs:
                inside[storage := self._rewriter.current(view).storage] += 1
                writes = self._writes.get(storage, [])
                if node is not last and bisect.bisect(writes, self._places[node]) < len(writes):
                    return False
        return all(
            inside[(y := node.outputs[0]).storage] == self._reads[y.storage] for node in matched if node is not last
        )

    def _operand(self, pattern: Pattern, operand: Any, found: Found) -> Iterator[Found]:
        is_view = isinstance(operand, View)
        if isinstance(pattern, list):
            for alternative in pattern:
                yield from self._operand(alternative, operand, found)
        elif isinstance(pattern, str):
            if pattern.startswith("#") != is_view and _are_same(found.get(pattern, operand), operand):
                yield {**found, pattern: operand}
        elif not isinstance(pattern, tuple):
            if type(operand) in (int, float) and math.isclose(
                operand, pattern, rel_tol=self._tolerance if pattern % 0.5 else 0
            ):
                yield found
        elif is_view and (maker := self.makers.get(operand.storage)):
            if pattern[0] == "reshaped":
                if is_reshaped(operand, whole := maker.outputs[0]):
                    yield from self._operand(pattern[1], whole, found)
            elif maker.contract.name == _name(pattern) and _shows(operand, maker):
                yield from self._node(pattern, maker, found)

    def _node(self, pattern: Any, node: SemanticDispatch, found: Found) -> Iterator[Found]:
        name, _, label = pattern[0].partition(":")
        if found.get(label, node) is not node or node.outputs[0].dtype.kind not in "fb":
            return
        operands: list[Any] = [self._rewriter.current(view) for view in node.inputs]
        if isinstance(node.contract, Elementwise):
            operands = node.contract.merge(operands, lambda number: number)
        if len(operands) < len(pattern) - 1:
            return
        for order in (operands, operands[::-1]) if name in ("add", "mul") else (operands,):
            ways = [{**found, node: None, **({label: node} if label else {})}]
            for part, operand in zip(pattern[1:], order, strict=False):
                ways = [more for way in ways for more in self._operand(part, operand, way)]
            yield from ways


def _are_same(a: Any, b: Any) -> bool:
    return a.same(b) if isinstance(a, View) else bool(a == b)


def is_reshaped(view: View, other: View) -> bool:
    """Whether the two show the same elements in the same order."""
    is_alike = view.storage is other.storage and view.dtype == other.dtype and same(view.spec.size, other.spec.size)
    if not (is_alike and same(start_of(view), start_of(other))):
        return False
    if view.spec.is_contiguous and other.spec.is_contiguous:
        return True
    return (strides := other.spec.reshaped_strides(view.shape)) is not None and all_same(strides, view.strides)


def _shows(view: View, maker: SemanticDispatch) -> bool:
    """Whether the view is the node's whole result. That of a reduction must have the reduced axes in place."""
    result = maker.outputs[0]
    if isinstance(maker.contract, Reduction):
        result = maker.contract.with_axes(result, maker.inputs[0])
    return view.same(result)
