"""Graph: the one form of a program, which every front end builds and every pass rewrites.

A value is a View: a shape of ints and symbolic sizes, strides and a dtype, on a Storage. A node's results are on new
Storage, which has no memory until the graph runs. Storage that has an address is a weight, or other state that outlives
a call. Slices and transposes are other Views of the same Storage, and need no node. A node whose contract `writes`
changes its operand in place, and the nodes after it read the new values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pumice.engine.ir import sizes
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.dtypes import name_of
from pumice.engine.ir.formulas import text_of
from pumice.engine.ir.spec import Shape, Spec
from pumice.engine.ir.storage import NOWHERE, Storage, View


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[View, ...]
    nodes: tuple[SemanticDispatch, ...]
    outputs: tuple[View, ...]
    hoisted: tuple[SemanticDispatch, ...] = ()  # work on weights, which runs again only after a write to them

    def written(self) -> set[Storage]:
        """What the nodes write in place."""
        return {view.storage for node in self.nodes if node.contract.writes for view in node.outputs}

    def kept(self) -> set[Storage]:
        return {view.storage for view in self.outputs}

    def readers(self) -> dict[Storage, list[tuple[SemanticDispatch, View]]]:
        """For any Storage, the nodes that read it, in order, each with the View that it reads."""
        readers = defaultdict(list)
        for node in self.nodes:
            for view in node.inputs:
                readers[view.storage].append((node, view))
        return readers

    def __str__(self) -> str:
        return "\n".join(_Printer().lines(self))


@dataclass(frozen=True, eq=False)
class Region(Contract):
    """Nodes that run with no wait between them. The graph's inputs and outputs match the node's, one for one."""

    name = "region"
    graph: Graph


@dataclass(frozen=True, eq=False)
class HostStep(Contract):
    """A node that the host runs between two regions: a branch, a loop, or the reading of a size that depends on data.

    It may read and write any of its inputs. `numbers` are ints or symbolic sizes, which `run` is given as ints.
    """

    numbers: tuple[int, ...]
    is_last: ClassVar[bool] = False  # it ends its graph, and gives that graph's result

    def run(self, inputs: Sequence[View], numbers: Sequence[int], like: Sequence[Spec]) -> Any:
        """A View of new memory for each of the node's outputs, whose Specs are `like`, unless the step is last."""
        raise NotImplementedError

    def bodies(self) -> Iterable[str]:
        """The graphs that it runs, as text."""
        raise NotImplementedError


@dataclass(frozen=True)
class Extend(Contract):
    """Lengthens its input along the slowest axis. Later nodes write the new part.

    It has no dispatch: an executable gives the result memory that already starts with the input's bytes.
    """

    name = "extend"
    axis: int
    length: int

    def infer(self, x: Spec) -> Spec:
        shape = [self.length if axis == self.axis else n for axis, n in enumerate(x.shape)]
        return Spec.dense(shape, x.dtype, slowest(self.axis, x))

    def lower(self, on: object, x: View, y: View) -> None:
        pass


def slowest(axis: int, x: Spec) -> Shape:
    """The order of x's axes in memory, with that one moved to the front."""
    return axis, *(other for other in x.order() if other != axis)


def map_regions(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """Apply a pass to each region of a partitioned graph."""
    nodes = (
        replace(node, contract=Region(rewrite(node.contract.graph))) if isinstance(node.contract, Region) else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def moved(view: View, storage: Storage, spec: Spec) -> View:
    """The same elements of another Storage, whose own tensor `spec` has the same layout and perhaps another dtype."""
    if spec.dtype == view.dtype:
        return View(storage, view.spec, view.base)
    return View(storage, spec).restride(view.shape, view.strides, view.base // view.dtype.itemsize + view.spec.offset)


class _Printer:
    """Values are %0, %1 and so on, and weights @0, @1. A value's type is shown where it is made, and with a view."""

    def __init__(self) -> None:
        self._names: dict[Storage, str] = {}
        self._whole: dict[Storage, View] = {}
        self._counts = {"%": 0, "@": 0}

    def lines(self, graph: Graph) -> Iterator[str]:
        if len(graph.nodes) == 1 and isinstance(region := graph.nodes[0].contract, Region):
            graph = region.graph
        yield f"graph({', '.join(map(self._value, graph.inputs))})"
        for node in graph.hoisted:
            yield f"  hoisted {self._node(node)}"
        for node in graph.nodes:
            yield f"  {self._node(node)}"
            contract = node.contract
            bodies = [str(contract.graph)] if isinstance(contract, Region) else []
            for body in contract.bodies() if isinstance(contract, HostStep) else bodies:
                yield from (f"    {line}" for line in body.splitlines())
        yield f"  return {', '.join(map(self._value, graph.outputs))}".rstrip()

    def _node(self, node: SemanticDispatch) -> str:
        operands = [self._value(view) for view in node.inputs]
        if not node.parts and not isinstance(node.contract, Region | HostStep):
            attributes = node.contract.attributes
            operands += [f"{name}={text_of(value)}" for name, value in attributes.items() if not is_blank(value)]
        call = f"{node.contract.name}({', '.join(operands)})"
        return f"{', '.join(map(self._value, node.results))} = {call}" if node.results else call

    def _value(self, view: View) -> str:
        storage = view.storage
        if storage not in self._names:
            sigil = "%" if storage.address == NOWHERE else "@"
            self._names[storage], self._whole[storage] = f"{sigil}{self._counts[sigil]}", view
            self._counts[sigil] += 1
            return f"{self._names[storage]}: {_type(view)}"
        return self._names[storage] if view.same(self._whole[storage]) else f"{self._names[storage]} as {_type(view)}"


def is_blank(attribute: Any) -> bool:
    """Whether this is a tuple of only None, like the `scalars` of an operator whose operands are all Matrices."""
    return type(attribute) is tuple and bool(attribute) and all(item is None for item in attribute)


def _type(view: View) -> str:
    spec = view.spec
    text = f"{name_of(spec.dtype)}[{', '.join(map(text_of, spec.shape))}]"
    if sizes.hint(spec.strides) != Spec.dense(sizes.hint(spec.shape), spec.dtype).strides:
        text += f" strides {text_of(spec.strides)}"
    start = view.base // spec.dtype.itemsize + spec.offset
    return text if sizes.are_zero(start) else f"{text} from {text_of(start)}"
