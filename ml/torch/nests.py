"""Takes the tensors out of a module's arguments or results, and puts others in their places.

Any object with attributes is opened, so a library's caches and output classes need no registration. A layout pickles,
and opens again where that library is missing: its classes are then replaced by Record and SimpleNamespace.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pumice.ml.transforms.nests import fields_of

_PLAIN = type(None), bool, int, float, str


class Record(dict[Any, Any]):
    """Stands for a dict whose class is not imported. Its items are also attributes, and are numbered."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"this result has no {name!r}, only {', '.join(map(repr, self))}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


class Foreign:
    """A class or a value that may be another library's. Unpickled, it is None until that library is imported."""

    def __init__(self, value: Any) -> None:
        self._value: Any = value
        self._pickled: tuple[str, bytes] | None = None

    def get(self) -> Any:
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
        return a is b or (type(a) is type(b) and bool(np.all(a == b)))

    def __getstate__(self) -> dict[str, Any]:
        if self._pickled is not None:
            return vars(self)
        home = getattr(self._value, "__module__", None) or type(self._value).__module__
        try:
            return {"_value": None, "_pickled": (home.partition(".")[0], pickle.dumps(self._value))}
        except (pickle.PicklingError, AttributeError, TypeError):  # such as a class made inside a function
            return {"_value": None, "_pickled": None}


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
    return Container(base, Foreign(type(value)), items, tuple(own))


def rebuild(layout: Any, leaves: Sequence[Any]) -> Any:
    if type(layout) is int:
        return leaves[layout]
    if type(layout) is not Container:
        return layout.value if type(layout) is Constant else layout.get()
    items = {key: rebuild(part, leaves) for key, part in layout.items}
    if layout.kind is None:
        return items if layout.base is dict else layout.base(items.values())
    shared = {id(part): items[key] for key, part in layout.items}
    own = {k: shared[id(part)] if id(part) in shared else rebuild(part, leaves) for k, part in layout.attributes}
    kind = layout.kind.get()
    if layout.base is tuple:
        if kind is None and all(isinstance(key, str) for key in items):
            return collections.namedtuple("Record", items)(*items.values())
        return getattr(kind, "_make", kind or tuple)(items.values())
    if kind is None:
        kind = {dict: Record, list: list, object: types.SimpleNamespace}[layout.base]
        own = {} if kind is list else own
    made = kind.__new__(kind)  # Its constructor might check for tensors, or copy them.
    _fill(made, items, own)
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
