"""A TorchModel as plain data and named arrays, and back. docs/model-format.md describes the data.

Whoever wrote the data is not trusted. It can name only the operators of the table, and give them only numbers, dtypes
and single words. It names the classes of a result, but none of them is ever looked up.
"""

from __future__ import annotations

import graphlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pumice.engine.hooks.locations import QuotedFile, line_text
from pumice.engine.ir.dispatch import SourceLocation
from pumice.engine.ir.spec import DTYPES, Array, DType
from pumice.engine.runtime.engine import Engine
from pumice.engine.traces.privacy import relative_path, without_home
from pumice.engine.traces.schema import build, plain, typed
from pumice.ml.core.matrix import Matrix
from pumice.ml.models.feeds import NodeArg
from pumice.ml.nn.parameter import Parameter
from pumice.ml.torch import nests
from pumice.ml.torch.conditions import Conditions
from pumice.ml.torch.graph import Sharing, Slot, Step, TorchGraph
from pumice.ml.torch.model import Part, TorchModel
from pumice.ml.torch.table import OPERATORS
from pumice.ml.torch.variant import Variant

_DTYPES = {dtype.name: dtype for dtype in DTYPES}
_BASES = {kind.__name__: kind for kind in (tuple, list, dict, object)}
_WORD = re.compile(r"\w{0,32}", re.ASCII)
_FREE_TEXT = {"einsum": 0, "_assert_scalar": 1, "pumice.own_gradient": 4}  # the argument that is parsed, or only shown


# These classes are the format: a change needs a new version. A field of type Any is written by `_Writer.value`.


@dataclass(frozen=True)
class _Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    requires_grad: bool | None  # None if it is no parameter


@dataclass(frozen=True)
class _Part:
    kind: str
    modules: dict[str, int]
    parameters: dict[str, int | None]
    buffers: dict[str, int | None]
    unsaved: tuple[str, ...]


@dataclass(frozen=True)
class _Step:
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    slot: int
    source: int
    dtype: Any
    order: Any
    learns: bool
    view_of: int | None
    sharing: Sharing | None
    frees: tuple[int, ...]
    waits: bool


@dataclass(frozen=True)
class _Graph:
    steps: tuple[_Step, ...]
    results: tuple[Any, ...]
    constants: tuple[tuple[int, int], ...]  # slots and tensors
    written: tuple[int, ...]


@dataclass(frozen=True)
class _Argument:
    name: str
    type: str
    shape: tuple[int | str, ...]
    dtype: str


@dataclass(frozen=True)
class _Variant:
    modes: tuple[bool, ...]
    layout: Any
    positional: int
    inputs: tuple[_Argument, ...]
    shapes: Any
    guards: tuple[tuple[Any, str], ...]
    graph: int
    slots: tuple[int, ...]
    weights: tuple[tuple[int, str], ...]
    dtypes: tuple[tuple[int, str], ...]
    results: Any
    outputs: tuple[tuple[int, _Argument], ...]


@dataclass(frozen=True)
class _Model:
    dtype: Literal["float16", "float32"] | None
    parameter_names: tuple[tuple[str, ...], str]
    parts: tuple[_Part, ...]  # the first is the model itself
    tensors: tuple[_Tensor, ...]
    sources: tuple[tuple[str, int, str, str, str], ...]  # a file, a line, a function, a module path, the line's text
    graphs: tuple[_Graph, ...]  # each after those that it calls
    variants: tuple[_Variant, ...]


def described(model: TorchModel) -> tuple[Any, dict[str, Matrix | Array]]:
    """What JSON can hold of the model, and its tensors. A weight has the first of its names in the module."""
    writer = _Writer()
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        writer.tensor(x, name)
    numbers = {id(part): i for i, part in enumerate((model, *model._parts))}
    if replaced := [name for name, part in model.named_modules() if id(part) not in numbers]:
        raise ValueError(f"save_model: {replaced[0]} was replaced. Change the PyTorch module, and convert it again.")
    parts = [
        _Part(
            part._kind,
            {name: numbers[id(child)] for name, child in part._modules.items() if child is not None},
            {name: writer.tensor(x) for name, x in part._parameters.items()},
            {name: writer.tensor(x) for name, x in part._buffers.items()},
            tuple(sorted(part._unsaved)),
        )
        for part in (model, *model._parts)
    ]
    variants = [writer.variant(one) for one in model._all_variants()]
    sources = [
        (relative_path(file), line, function, path, without_home(line_text(file, line)))
        for file, line, function, path in writer.sources
    ]
    fields: Any = (
        getattr(model._dtype, "name", None),
        model._parameter_names,
        parts,
        writer.tensors,
        sources,
        writer.graphs,
        variants,
    )
    return plain(_Model(*fields)), writer.arrays


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, Matrix | Array] = {}
        self.tensors: list[_Tensor] = []
        self.graphs: list[_Graph] = []
        self.sources: dict[SourceLocation, int] = {}
        self._numbers: dict[int, int] = {}  # of the tensors, by id

    def tensor(self, x: Any, name: str = "") -> Any:
        if x is not None and id(x) not in self._numbers:
            self._numbers[id(x)], name = len(self.tensors), name or f".{len(self.tensors)}"
            learns = x.requires_grad if isinstance(x, Parameter) else None
            self.tensors.append(_Tensor(name, x.dtype.name, x.shape, learns))
            self.arrays[name] = x
        return self._numbers.get(id(x))

    def value(self, x: Any) -> Any:
        if x is None or isinstance(x, bool | int | float | str):
            return x
        match x:
            case list():
                return tuple(map(self.value, x))
            case Slot():
                return {"slot": x.number}
            case TorchGraph():
                return {"graph": self.graph(x)}
            case complex():
                return {"complex": (x.real, x.imag)}
            case nests.Constant():
                return {"constant": (x.kind, x.value)}
            case nests.Foreign():
                return {"foreign": x.name}
            case nests.Container():
                return {"container": (x.base.__name__, *map(self.value, x[1:]))}
            case tuple():
                return {"tuple": tuple(map(self.value, x))}
        if (name := getattr(x, "name", "")) in _DTYPES and _DTYPES[name] == x:
            return {"dtype": name}
        raise TypeError(f"save_model: the module's arguments or results hold {x!r}, which a file cannot. Use a string.")

    def graph(self, graph: TorchGraph) -> int:
        steps = [
            _Step(
                step.op,
                self.value(step.args),
                {key: self.value(x) for key, x in step.kwargs.items()},
                step.slot,
                self.sources.setdefault(step.location, len(self.sources)),
                self.value(step.dtype),
                self.value(step.order),
                step.learns,
                step.view_of,
                step.sharing,
                tuple(sorted(step.frees)),
                step.waits,
            )
            for step in graph.steps
        ]
        constants = tuple((slot, self.tensor(x)) for slot, x in graph.constants.items())
        self.graphs.append(_Graph(tuple(steps), self.value(graph.results), constants, tuple(sorted(graph.written))))
        return len(self.graphs) - 1

    def variant(self, one: Variant) -> _Variant:
        def argument(value: Any) -> _Argument:
            return _Argument(value.name, value.type, tuple(value.shape), value.dtype.name)

        return _Variant(
            one.modes,
            self.value(one.layout),
            one.positional,
            tuple(map(argument, one.inputs)),
            self.value(one.conditions.shapes),
            tuple((self.value(formula), text) for formula, text in one.conditions.guards),
            self.graph(one.graph),
            tuple(one.slots),
            tuple(one.weights.items()),
            tuple((slot, dtype.name) for slot, dtype in one.dtypes.items()),
            self.value(one.results),
            tuple((place, argument(value)) for place, value in one.outputs.items()),
        )


def restored(data: Any, array: Callable[[str], Array], engine: Engine) -> TorchModel:
    """`array` gives a tensor by its name. What is malformed raises ValueError, TypeError or LookupError."""
    record = build(_Model, data, "the model")
    reader = _Reader(record, array)
    variants = [reader.variant(one) for one in record.variants]
    graphlib.TopologicalSorter({i: part.modules.values() for i, part in enumerate(record.parts)}).prepare()
    (names, rest), dtype = record.parameter_names, None if record.dtype is None else _DTYPES[record.dtype]
    others = [Part(one.kind) for one in record.parts[1:]]
    model = TorchModel.without_source(record.parts[0].kind, (list(names), rest), others, variants, dtype, engine)
    parts, made = [model, *others], dict[int, Matrix]()

    def weight(number: int | None) -> Matrix | None:
        if number is not None and number not in made:
            values, tensor = reader.array(number), record.tensors[number]
            x = Matrix(engine.upload(values, dtype=_DTYPES[tensor.dtype]))
            made[number] = x if tensor.requires_grad is None else Parameter(x, tensor.requires_grad)
        return None if number is None else made[number]

    for part, one in zip(parts, record.parts, strict=True):
        if min(one.modules.values(), default=1) < 1:
            raise ValueError("a module holds itself")
        part._modules.update({name: parts[number] for name, number in one.modules.items()})
        part._parameters.update({name: weight(number) for name, number in one.parameters.items()})
        part._buffers.update({name: weight(number) for name, number in one.buffers.items()})
        part._unsaved.update(one.unsaved)
    return model


class _Reader:
    def __init__(self, record: _Model, array: Callable[[str], Array]) -> None:
        self._tensors, self._array = record.tensors, array
        self._sources = [(QuotedFile(one[0], one[4]), *one[1:4]) for one in record.sources]
        self._graphs: list[TorchGraph] = []
        for graph in record.graphs:
            self._graphs.append(self._graph(graph))

    def array(self, number: int) -> Array:
        tensor = self._tensors[number]
        if (values := self._array(tensor.name)).shape != tensor.shape:
            raise ValueError(f"{tensor.name!r} has shape {values.shape}, but must have {tensor.shape}")
        return values

    def _value(self, x: Any) -> Any:
        """For an operator or a formula."""
        match x:
            case str() if not _WORD.fullmatch(x):
                raise ValueError(f"an operator cannot be given the text {ascii(x)[:80]}")
            case tuple():
                return list(map(self._value, x))
            case {"tuple": tuple(items)}:
                return tuple(map(self._value, items))
            case {"slot": int(number)}:
                return Slot(number)
            case {"graph": int(number)}:
                return self._graphs[number]
            case {"dtype": str(name)}:
                return _DTYPES[name]
            case {"complex": parts}:
                return complex(*typed(parts, tuple[float, float], "a complex number"))
            case dict():
                raise ValueError(f"{ascii(x)[:80]} is not a value")
        return x

    def _graph(self, graph: _Graph) -> TorchGraph:
        steps = []
        for one in graph.steps:
            if one.op not in OPERATORS:
                raise ValueError(f"it has the operator {ascii(one.op)[:80]}, which this Pumice lacks")
            text = _FREE_TEXT.get(one.op)
            args = [x if i == text and type(x) is str else self._value(x) for i, x in enumerate(one.args)]
            kwargs, location = {key: self._value(x) for key, x in one.kwargs.items()}, self._sources[one.source]
            rest: Any = *self._value((one.dtype, one.order)), one.learns, one.view_of, one.sharing, one.frees, one.waits
            steps.append(Step(one.op, args, kwargs, one.slot, location, *rest))
        constants = {slot: self.array(n).astype(_DTYPES[self._tensors[n].dtype]) for slot, n in graph.constants}
        return TorchGraph(steps, self._value(graph.results), constants, set(graph.written))

    def variant(self, one: _Variant) -> Variant:
        def argument(value: _Argument) -> NodeArg:
            return NodeArg(value.name, value.type, list(value.shape), _DTYPES[value.dtype], True)

        guards = [(self._value(formula), text) for formula, text in one.guards]
        dtypes: dict[int, DType] = {slot: _DTYPES[name] for slot, name in one.dtypes}
        return Variant(
            one.modes,
            _layout(one.layout),
            one.positional,
            list(map(argument, one.inputs)),
            Conditions(self._value(one.shapes), guards),
            self._graphs[one.graph],
            list(one.slots),
            dict(one.weights),
            dtypes,
            _layout(one.results),
            {place: argument(value) for place, value in one.outputs},
        )


def _layout(x: Any) -> Any:
    """A nest of arguments or results, or a key in one. No operator sees it, so it may hold any text."""
    match x:
        case {"tuple": tuple(items)}:
            return tuple(map(_layout, items))
        case {"constant": (str(kind), None | int() | float() | str() as value)}:
            return nests.Constant(kind, value)
        case {"foreign": str(name)}:
            return nests.Foreign.named(name)
        case {"container": (str(base), None | {"foreign": _} as kind, items, attributes)}:
            made = nests.Container(_BASES[base], _layout(kind), _layout(items), _layout(attributes))
            if any(name.startswith("__") for name in map(str, dict(made.attributes))):
                raise ValueError("a result cannot have an attribute whose name starts with two underscores")
            return made
        case dict() | tuple():
            raise ValueError(f"{ascii(x)[:80]} is not a part of a nest")
    return x
