"""What the passes share that put one node in the place of several."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from pumice.engine.ir.dispatch import Narrowing, SemanticDispatch
from pumice.engine.ir.graph import Graph


@dataclass(frozen=True)
class _AllOf:
    """The Narrowing of a merged node, which cannot tell whose store overflowed."""

    each: tuple[Narrowing, ...]
    is_wide = False

    def overflowed(self) -> Exception | None:
        return [one.overflowed() for one in self.each][-1]


def narrowing_of(nodes: Iterable[SemanticDispatch]) -> Narrowing | None:
    narrowings = tuple(node.narrowing for node in nodes if node.narrowing)
    return _AllOf(narrowings) if narrowings else None


def graph_with(graph: Graph, replaced: Mapping[SemanticDispatch, SemanticDispatch | None]) -> Graph:
    """None stands for a node that is dropped."""
    return replace(graph, nodes=tuple(filter(None, (replaced.get(node, node) for node in graph.nodes))))
