"""Between dataclasses and JSON. What comes from a file is held to the types of the fields that it fills."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import numpy as np

from pumice.engine.traces.archive import TraceError

Record = TypeVar("Record")
_NOT_FINITE = ("nan", "inf", "-inf")


def plain(value: Any) -> Any:
    """As strict JSON can hold it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return [plain(item) for item in value] if isinstance(value, tuple | list) else str(value)


@functools.cache
def field_types(kind: type) -> dict[str, Any]:
    """Of the fields alone, without the class variables."""
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def build(kind: type[Record], given: Any, where: str, allows: Callable[[str], bool] = lambda text: True) -> Record:
    """A dataclass from a JSON object. `allows` judges the strings that no Literal vouches for."""
    fields = field_types(typing.cast(type, kind))
    if not isinstance(given, dict) or given.keys() != fields.keys():
        raise TraceError(f"{where} must have the fields {', '.join(fields) or '(none)'}")
    return kind(**{name: typed(given[name], field, f"{where}.{name}", allows) for name, field in fields.items()})


def typed(value: Any, kind: Any, where: str, allows: Callable[[str], bool] = lambda text: True) -> Any:
    if isinstance(value, dict) and len(value) == 1 and value.get("float") in _NOT_FINITE:
        value = float(value["float"])
    given = type(value)
    if kind is Any:
        kind = tuple[Any, ...] if given in (list, tuple) else dict[str, Any] if given is dict else given
    if given is kind and given in (type(None), bool, int, float, str):
        if (given is int and abs(value) >= 2**64) or (given is str and not allows(value)):
            raise TraceError(f"{where} cannot be {ascii(value)[:80]}")
        return value
    if kind is float and given is int and abs(value) < 2**64:
        return value
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        for part in parts:
            if type(part) is given and part == value:
                return part
    elif origin in (typing.Union, types.UnionType):
        for part in parts:
            try:
                return typed(value, part, where, allows)
            except TraceError:
                continue
    elif origin is tuple and given in (list, tuple):
        kinds = parts[:1] * len(value) if parts[1:] == (...,) else parts
        if len(kinds) == len(value):
            return tuple([typed(item, one, where, allows) for item, one in zip(value, kinds, strict=True)])
    elif origin is dict and given is dict:
        return {typed(key, str, where, allows): typed(item, parts[1], where, allows) for key, item in value.items()}
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return build(kind, value, where, allows)
    raise TraceError(
        f"{where} must be {getattr(kind, '__name__', kind) if not parts else kind}, not {ascii(value)[:80]}"
    )
