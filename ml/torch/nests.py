"""Takes the tensors out of a module's arguments or results, and puts others in their places.

Any object with attributes is opened, so a library's caches and output classes need no registration. A layout pickles,
and opens again where that library is missing: a Record or a StandIn then takes the place of each of its objects.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pumice.ml.transforms.nests import fields_of

_PLAIN = type(None), bool, int, float, str


class Record(dict[Any, Any]):
    """Stands for a dict whose class is not imported. Its items are also attributes, and are numbered."""

    __slots__ = ("__dict__", "_stands_for")

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"this result has no {name!r}, only {', '.join(map(repr, self))}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


class StandIn(types.SimpleNamespace):
    """Stands for an object whose class is not imported, such as a cache. It can be passed to the model again."""

    __slots__ = ("_stands_for",)

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (), (vars(self), {"_stands_for": self._stands_for})


class Foreign:
    """A class or a value that may be another library's.

    From a file it has only its name. From a pickle it has only that until the library is imported.
    """

    _value: Any = None
    _pickled: tuple[str, bytes] | None = None

    def __init__(self, value: Any) -> None:
        self._value = value

    @staticmethod
    def named(name: str) -> Foreign:
        made = Foreign(None)
        made.name = name
        return made

    @functools.cached_property
    def name(self) -> str:
        value = self._value
        return f"{value.__module__}.{value.__qualname__}" if hasattr(value, "__qualname__") else repr(value)

    def __repr__(self) -> str:
        return self.name

    def get(self) -> Any:
        """None if it has only its name."""
        if self._pickled is not None and sys.modules.get(self._pickled[0]) is not None:
            try:
                self._value, self._pickled = pickle.loads(self._pickled[1]), None
            except (ImportError, AttributeError):
                self._pickled = None
        return self._value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Foreign):
            return NotImplemented
        a, b = self.get(), other.get()
        if a is None or b is None:
            return self.name == other.name
        return a is b or (type(a) is type(b) and bool(np.all(a == b)))

    def __getstate__(self) -> dict[str, Any]:
        if self._value is None:
            return vars(self)
        home = getattr(self._value, "__module__", None) or type(self._value).__module__
        try:
            return {"name": self.name, "_pickled": (home.partition(".")[0], pickle.dumps(self._value))}
        except (pickle.PicklingError, AttributeError, TypeError):  # such as a class made inside a function
            return {"name": self.name}


class Constant(NamedTuple):
    kind: str  # since 1, 1.0 and True are equal
    value: Any


class Container(NamedTuple):
    """A layout is one of these, a Constant, a Foreign, or the number of a leaf."""

    base: type  # tuple, list, dict or object
    kind: Foreign | None  # the class, if it is not the base itself
    items: tuple[tuple[Any, Any], ...]  # keys and layouts
    attributes: tuple[tuple[str, Any], ...] = ()


def flatten(value: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Any:
    """The layout. The leaves are added to the list."""
    if is_leaf(value):
        leaves.append(value)
        return len(leaves) - 1
    if isinstance(value, _PLAIN) and not isinstance(value, enum.Enum):
        return Constant(value.__class__.__name__, value)
    if isinstance(value, Foreign):
        return value
    base = next((kind for kind in (tuple, list, dict) if isinstance(value, kind)), object)
    attributes = fields_of(value) if dataclasses.is_dataclass(type(value)) else getattr(value, "__dict__", None)
    if base is object and (attributes is None or callable(value) or isinstance(value, enum.Enum | types.ModuleType)):
        return Foreign(value)
    keys = value if base is dict else () if base is object else getattr(value, "_fields", range(len(value)))
    parts = list(zip(keys, value.values() if base is dict else value if keys else (), strict=True))
    items = tuple([(key, flatten(item, is_leaf, leaves)) for key, item in parts])
    if type(value) is base:
        return Container(base, None, items)
    # An output class may hold each tensor both as an item and as an attribute.
    known = {id(item): layout for (_, item), (_, layout) in zip(parts, items, strict=True)}
    own = [(k, known[id(x)] if id(x) in known else flatten(x, is_leaf, leaves)) for k, x in (attributes or {}).items()]
    name = value._stands_for if hasattr(type(value), "_stands_for") else None
    return Container(base, Foreign(type(value)) if name is None else Foreign.named(name), items, tuple(own))


def foreigners(layout: Any) -> dict[Any, Any]:
    """What a caller has passed of other libraries: each value by its name, and each class by its name and base."""
    if type(layout) is Foreign:
        return {layout.name: layout.get()}
    if type(layout) is not Container:
        return {}
    found = {} if layout.kind is None else {(layout.kind.name, layout.base): layout.kind.get()}
    for _, part in (*layout.items, *layout.attributes):
        found |= foreigners(part)
    return found


def rebuild(layout: Any, leaves: Sequence[Any], known: Mapping[Any, Any] = types.MappingProxyType({})) -> Any:
    """`known` comes from `foreigners`, and serves for what the layout has only by name."""
    if type(layout) is int:
        return leaves[layout]
    if type(layout) is Constant:
        return layout.value
    if type(layout) is Foreign:
        return next(
            (value for value in (layout.get(), known.get(layout.name) if known else None) if value is not None), layout
        )
    items = {key: rebuild(part, leaves, known) for key, part in layout.items}
    if layout.kind is None:
        return items if layout.base is dict else layout.base(items.values())
    shared = {id(part): items[key] for key, part in layout.items}
    own = {k: shared[id(x)] if id(x) in shared else rebuild(x, leaves, known) for k, x in layout.attributes}
    if (kind := layout.kind.get() or known.get((layout.kind.name, layout.base))) is None:
        return _stand_in(layout, items, own)
    if layout.base is tuple:
        return getattr(kind, "_make", kind)(items.values())
    made = kind.__new__(kind)  # Its constructor might check for tensors, or copy them.
    _fill(made, items, own)
    return made


def _stand_in(layout: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    if layout.base is tuple and all(isinstance(key, str) for key in items):
        fields = collections.namedtuple("Record", items)  # type: ignore[misc]
        return type("Record", (fields,), {"__slots__": (), "_stands_for": layout.kind.name})(*items.values())
    if layout.base in (tuple, list):
        return layout.base(items.values())
    made = Record() if layout.base is dict else StandIn()
    _fill(made, items, {**attributes, "_stands_for": layout.kind.name})
    return made


def _fill(made: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> None:
    if isinstance(made, list):
        made[:] = items.values()
    elif isinstance(made, dict):
        base: Any = collections.OrderedDict if isinstance(made, collections.OrderedDict) else dict
        base.clear(made)
        for key, item in items.items():
            base.__setitem__(made, key, item)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)


def overwrite(old: Any, new: Any) -> None:
    """Give an argument, such as a cache, the contents that the module left in its copy."""
    if isinstance(old, tuple):
        for one, other in zip(old, new, strict=True):
            overwrite(one, other)
    elif isinstance(old, list | dict) or (hasattr(old, "__dict__") and type(old) is type(new) and old is not new):
        items = dict(new) if isinstance(new, dict) else dict(enumerate(new)) if isinstance(new, list) else {}
        _fill(old, items, getattr(new, "__dict__", {}))


def paths(layout: Any, prefix: tuple[Any, ...] = ()) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Each leaf's number, with the keys that lead to it."""
    if type(layout) is int:
        yield layout, prefix
    elif type(layout) is Container:
        for key, part in (*layout.attributes, *layout.items):
            yield from paths(part, (*prefix, key))
