"""What a PyTorch module holds in Python: its attributes, and the containers and objects among them."""

from __future__ import annotations

import collections
import copy
import functools
import gc
import sys
import types
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch

_DEPTH = 2  # of plain objects inside each other, such as a cache and its layers
_TABLES = "_modules", "_parameters", "_buffers"  # whose items are named as attributes


class Change(NamedTuple):
    name: str
    old: Any  # None where there was none
    new: Any


def _is_plain_object(value: Any) -> bool:
    """The standard library's objects, such as loggers and queues, belong to the whole program."""
    if callable(value) or isinstance(value, torch.Tensor) or not hasattr(value, "__dict__"):
        return False
    home = type(value).__module__.partition(".")[0]
    return type(value) is types.SimpleNamespace or home not in sys.stdlib_module_names


def items_of(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def _walk(value: Any, name: str, seen: set[int], depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """Each container and tensor that a value holds, with its name. An object gives the dict of its attributes."""
    if value is None or type(value) in (bool, int, float, str) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, dict | list | tuple | set | collections.deque):
        yield name, value
        for key, item in items_of(value).items():
            yield from _walk(item, name if key in _TABLES else _joined(name, key), seen, depth)
    elif isinstance(value, torch.nn.Module):
        yield from _walk(vars(value), name, seen)
    elif depth and _is_plain_object(value):
        yield from _walk(vars(value), name, seen, depth - 1)


def _joined(name: str, key: Any) -> str:
    return ".".join(filter(None, (name, str(key) if isinstance(key, str | int) else "")))


def tensors_in(value: Any) -> dict[str, Any]:
    return {name: x for name, x in _walk(value, "", set()) if isinstance(x, torch.Tensor)}


class Snapshot:
    """Leaving its `with` puts everything back."""

    def __init__(self, module: Any) -> None:
        found = _walk(module, "", set())
        self._saved = [(name, one, items_of(one)) for name, one in found if not isinstance(one, tuple | torch.Tensor)]

    def _changed(self) -> Iterator[tuple[str, Any, dict[Any, Any], list[Any]]]:
        for name, container, old in self._saved:
            if old or container:
                new = items_of(container)
                if keys := [key for key in old | new if old.get(key, self) is not new.get(key, self)]:
                    yield name, container, old, keys

    def changes(self) -> list[Change]:
        found = []
        for name, container, old, keys in self._changed():
            new = items_of(container)
            found += [Change(_joined(name, key), old.get(key), new.get(key)) for key in keys]
        return found

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *error: object) -> None:
        for _, container, old, _ in self._changed():
            container.clear()
            if isinstance(container, dict | set):
                container.update(old if isinstance(container, dict) else old.values())
            else:
                container.extend(old.values())


def blank_copy(module: Any) -> Any:
    """A copy whose parameters have no values. Exporting reads none, and memory that is never touched costs nothing."""
    blanks = {id(x): torch.nn.Parameter(torch.empty_like(x), x.requires_grad) for x in module.parameters()}
    made = copy.deepcopy(module, blanks)
    parts = {id(x) for x in (*module.modules(), *module.parameters(), *module.buffers())}
    if _reaches([one for _, one in _walk(made, "", set()) if not isinstance(one, torch.Tensor)], parts):
        raise copy.Error("one of its functions would still use the original")
    return made


def _reaches(containers: list[Any], parts: Container[int]) -> bool:
    """Whether a function in these containers refers to one of those ids. A copy shares its functions."""
    waiting, seen = containers, set[int]()
    while waiting:
        if id(value := waiting.pop()) in parts:
            return True
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            waiting += value.__closure__, value.__defaults__, value.__kwdefaults__
            named = map(value.__globals__.get, value.__code__.co_names)
            waiting += [one for one in named if isinstance(one, torch.nn.Module | torch.Tensor)]
        elif isinstance(value, dict | list | tuple | types.CellType | types.MethodType | functools.partial):
            waiting += gc.get_referents(value)
        elif isinstance(value, torch.nn.Module) or _is_plain_object(value):
            waiting.append(vars(value))
    return False
