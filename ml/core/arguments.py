"""Checks of the arguments that many operators share. Each error names the operator, the argument and its value."""

import functools
import marshal
import math
import numbers
import operator
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from pumice.engine.ir.dtypes import UINT4X2, Format, host_dtype, require_unpacked
from pumice.engine.ir.sizes import Size
from pumice.engine.ir.spec import DTYPES, MAX_ELEMENTS, STORED_DTYPES, DType, Shape, Spec
from pumice.ml.core.matrix import Matrix

_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2}
_USUAL_DTYPES: dict[object, DType] = {key: dtype for dtype in STORED_DTYPES for key in (dtype, dtype.name)}
_MAX_REMEMBERED = 1024  # the most calls that `remembered` keeps for one function
_MAX_DEPTH = 8  # settings that nest deeper are not remembered

Function = TypeVar("Function", bound=Callable[..., Any])

_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxtuple, _brief.maxlist, _brief.maxstring, _brief.maxother = 4, 16, 16, 200, 200


def shown(value: object) -> str:
    """A value's repr for an error message, cut short where it is long or deeply nested."""
    return _brief.repr(value)


def remembered(function: Function) -> Function:
    """Cache a pure function of one hashable and of plain settings. It is for checks that take longer than a launch.

    Unlike lru_cache it takes lists, and tells (1, 1) from (1.0, 1), which may be an error.
    """
    known: dict[tuple[Any, bytes], Any] = {}

    @functools.wraps(function)
    def recall(subject: Any, *settings: Any) -> Any:
        try:
            # Marshal's later versions also depend on reference counts.
            return known[subject, marshal.dumps(settings, 2)]
        except (KeyError, ValueError):
            pass
        result = function(subject, *settings)
        if _is_plain(settings):
            if len(known) >= _MAX_REMEMBERED:
                known.clear()
            known[subject, marshal.dumps(settings, 2)] = result
        return result

    return cast(Function, recall)


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in (tuple, list):
        return depth < _MAX_DEPTH and all(_is_plain(item, depth + 1) for item in value)
    return value is None or type(value) in (int, bool, float, str)


def matrices(name: str, **given: object) -> None:
    for argument, value in given.items():
        if not isinstance(value, Matrix):
            raise TypeError(
                f"{name}: {argument} must be a Matrix, not {type(value).__name__}. Make one with pm.matrix(...)."
            )


def whole(name: str, argument: str, value: Any, least: int | None = None) -> int:
    try:
        number = cast(int, value) if isinstance(value, Size) else operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: {argument} must be a whole number, not {shown(value)}") from None
    if least is not None and not least <= number <= MAX_ELEMENTS:
        raise ValueError(f"{name}: {argument} must be from {least} to {MAX_ELEMENTS:,}, not {shown(value)}")
    return number


def as_shape(name: str, argument: str, value: Any) -> Shape:
    """Check one size or a sequence of sizes, and return them as a tuple."""
    return tuple([whole(name, argument, n, 0) for n in (value if isinstance(value, Sequence) else [value])])


def real(name: str, argument: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    if not isinstance(value, (float, numbers.Real)):  # the first is far quicker to test
        raise TypeError(f"{name}: {argument} must be a number, not {shown(value)}")
    if not (least <= float(value) <= most and math.isfinite(value)):
        floor = f" and at least {least:g}" if math.isfinite(least) else ""
        allowed = f"from {least:g} to {most:g}" if math.isfinite(most) else f"finite{floor}"
        raise ValueError(f"{name}: {argument} must be {allowed}, not {shown(value)}")
    return float(value)


def per_axis(name: str, argument: str, value: Any, count: int, least: int) -> Shape:
    """Check one whole number for all spatial axes, or one for each, and return one for each."""
    values = tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,)
    if len(values) not in (1, count):
        raise ValueError(f"{name}: {argument} must be a whole number or {count} of them, not {shown(value)}")
    return tuple(whole(name, argument, one, least) for one in values) * (count // len(values))


def axis_in(name: str, axis: Any, rank: int) -> int:
    number, count = whole(name, "axis", axis), max(rank, 1)
    if not -count <= number < count:
        raise ValueError(f"{name}: axis {number} is out of range for {rank} axes; use {-count} to {count - 1}")
    return number % count


def axes_in(name: str, axes: Any, rank: int) -> Shape:
    """Check axes, and return them non-negative and sorted. None means all of them."""
    if axes is None:
        return tuple(range(rank))
    found = sorted(axis_in(name, axis, rank) for axis in (axes if isinstance(axes, Sequence) else [axes]))
    if len(set(found)) < len(found):
        raise ValueError(f"{name}: axis {shown(axes)} names an axis twice")
    return tuple(found) if rank else ()


def one_of(name: str, argument: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: {argument} must be one of {', '.join(map(repr, choices))}, not {shown(value)}")


def as_dtype(name: str, given: Any) -> DType:
    if isinstance(given, (str, np.dtype, Format)) and given in _USUAL_DTYPES:
        return _USUAL_DTYPES[given]
    try:
        dtype: DType | None = np.dtype(given).newbyteorder("=")
    except (TypeError, ValueError, RecursionError):
        dtype = None
    if isinstance(given, str) and given == UINT4X2.name:  # a copy passes this dtype by its NumPy name
        require_unpacked(UINT4X2)
    if given is None or dtype is None or dtype not in STORED_DTYPES:
        named = given if dtype is None or given is None else str(dtype)
        raise TypeError(f"{name}: dtype must be one of {', '.join(map(str, DTYPES))}, not {shown(named)}")
    return STORED_DTYPES[STORED_DTYPES.index(dtype)]


def floats(name: str, **given: Spec | None) -> DType:
    """The widest of the dtypes, which must all be floats."""
    for argument, spec in given.items():
        if spec is not None and (spec.dtype.kind != "f" or spec.dtype.itemsize == 1):
            require_unpacked(spec.dtype)
            wanted = "a float dtype" + " of 16 bits or more" * (spec.dtype.kind == "f")
            raise TypeError(f"{name}: {argument} must have {wanted}, not {spec.dtype}. Convert with astype('float32').")
    return promote([spec.dtype for spec in given.values() if spec is not None])


def promote(dtypes: Sequence[DType]) -> DType:
    """Promote as PyTorch does: the highest kind (bool, integer, float) wins, in a dtype that holds all of that kind."""
    highest = max(map(_kind, dtypes))
    first, *others = dict.fromkeys(dtype for dtype in dtypes if _kind(dtype) == highest)
    if not others:
        return first
    common = np.result_type(*map(host_dtype, (first, *others)))
    if _kind(common) != highest:
        raise TypeError(f"no integer dtype holds {first} and {', '.join(map(str, others))}. Convert with astype(...).")
    return DTYPES[DTYPES.index(common)]


def _kind(dtype: DType) -> int:
    require_unpacked(dtype)
    return _KINDS[dtype.kind]


def outranks(dtype: DType, other: DType) -> bool:
    return _kind(dtype) > _kind(other)


def broadcast_shape(name: str, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        others = [n for n in sizes if n != 1]
        if others[1:] != others[:-1]:
            raise ValueError(
                f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast. "
                "Counted from the last axis, sizes must be equal or 1."
            )
        result.append(others[0] if others else 1)
    return tuple(result)
