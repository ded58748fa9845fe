"""What check, replay and diff share: a group's values, its reference, and limits on an untrusted file."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pumice.engine.ir.contract import Contract, finite
from pumice.engine.ir.dtypes import info, named, rounded_to
from pumice.engine.ir.fused import Fused
from pumice.engine.ir.spec import Array, Spec
from pumice.engine.traces.archive import TraceError
from pumice.engine.traces.checking import bounds, has_reference, within
from pumice.engine.traces.reader import Contents
from pumice.engine.traces.work import Group
from pumice.tracing.reports import printable

Limits = list[tuple[Array, Array]]  # for each result, the reference and the allowed error
_LIBRARY_BYTES = 256 << 20  # for the work buffers of NumPy's BLAS, which aborts if it cannot have them
_KERNEL_EPSILONS = {"bfloat16": 4, "float16": 4, "float32": 256, "float64": 256}


def require_data(contents: Contents, command: str) -> None:
    if not contents.about.data:
        raise TraceError(
            f"{contents.path} was recorded with data=False, and {command} needs tensor values. Record it with "
            "data=True, or run `pumice selftest` on that device."
        )


def group_at(contents: Contents, dispatch: int) -> Group:
    count = len(contents.dispatches)
    if isinstance(dispatch, bool) or not isinstance(dispatch, int | np.integer):
        raise TypeError(f"dispatch must be a dispatch's number, not {dispatch!r}")
    if not 0 <= dispatch < count:
        raise TraceError(f"{contents.path} has {count:,} dispatches, numbered from 0, so none is {dispatch}")
    return contents.dispatches[dispatch].group


def values(contents: Contents, group: Group) -> tuple[list[Array], list[Array]]:
    """There are no results where the trace ends before them."""
    require_data(contents, "this")
    if group.inputs is None:
        raise TraceError(f"{contents.path} ends before the values of dispatch {group.index}")
    inputs = contents.values(group.plan.inputs, group.inputs)
    return inputs, [] if group.outputs is None else contents.values(group.plan.results, group.outputs)


@contextlib.contextmanager
def blamed(contents: Contents, group: Group) -> Iterator[None]:
    """Turn any error into a TraceError that names the dispatch, since forged arguments may cause any."""
    plan = group.plan
    sizes = [sum(layout.size for layout in layouts) for layouts in (plan.inputs, plan.between, plan.results)]
    contents.require(8 * (4 * sizes[0] + 2 * sizes[1] + 8 * sizes[2]), f"dispatch {group.index}")
    try:
        yield
    except MemoryError:
        raise TraceError(
            f"{contents.path}: dispatch {group.index} needs more memory than there is, or than the limit of "
            f"{contents.memory_limit:,} bytes. If you trust the file, raise memory_limit (--memory-limit)."
        ) from None
    except Exception as error:
        problem = f"dispatch {group.index} ({group.name[:200]}): {str(error)[:2000]}"
        raise TraceError(f"{contents.path}: {printable(problem)}") from error


@contextlib.contextmanager
def ceiling(contents: Contents) -> Iterator[None]:
    """Have the system refuse what an attribute, such as a vast padding, asks for beyond the sizes of the tensors.

    The limit is the whole process's, so it is set only while there is no other thread to be hurt by it.
    """
    if sys.platform != "linux" or threading.active_count() > 1 or not (status := Path("/proc/self/statm")).exists():
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(status.read_text().split()[5]) * os.sysconf("SC_PAGE_SIZE")
    wanted = min(used + contents.memory_limit + _LIBRARY_BYTES, sys.maxsize)
    resource.setrlimit(resource.RLIMIT_DATA, (min([wanted, *(n for n in before if n >= 0)]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def limits_of(contents: Contents, group: Group, contract: Contract, inputs: Sequence[Array]) -> Limits | None:
    if not has_reference(contract):
        return None
    plan = group.plan
    with ceiling(contents):
        specs, dtypes = [layout.spec() for layout in plan.inputs], [named(one.dtype) for one in plan.results]
        limits = bounds(contract, specs, inputs, dtypes)
    if isinstance(contract, Fused) and group.outputs is not None:
        recorded = contents.values(plan.results, group.outputs)
        if not all(np.isfinite(y).all() for y in recorded):
            return _with_overflows(contents, contract, contract.specs(specs), inputs, recorded, limits)
    return limits


def _with_overflows(
    contents: Contents,
    fused: Fused,
    specs: Sequence[Spec],
    inputs: Sequence[Array],
    got: Sequence[Array],
    limits: Limits,
) -> Limits:
    """A result inside a group may overflow where the reference's float64 does not. What follows from that is right."""
    values, last = with_parts(contents, fused, specs, inputs), fused.parts[-1]
    results = last.contract.expected([specs[i] for i in last.operands], [values[i] for i in last.operands])
    return [
        (np.where((np.isnan(y) & np.isnan(other)) | (np.isinf(y) & (y == other)), other, want), room)
        for y, other, (want, room) in zip(got, results, limits, strict=True)
    ]


def with_parts(contents: Contents, fused: Fused, specs: Sequence[Spec], inputs: Sequence[Array]) -> list[Array]:
    """The inputs, and then the reference's result for each member but the last. `specs` is `fused.specs(...)`."""
    values = list(inputs)
    with ceiling(contents):
        for part in fused.parts[:-1]:
            (result,) = part.contract.expected([specs[i] for i in part.operands], [values[i] for i in part.operands])
            values.append(rounded_to(result, specs[len(values)].dtype))
    return values


def alike(a: Array, b: Array, dtype: str, room: Array | None = None) -> Array:
    """Which elements two results agree on. By default the tolerance is relative to the largest magnitude."""
    if room is None:
        epsilons = _KERNEL_EPSILONS.get(dtype, 0)
        room = np.asarray(epsilons and epsilons * float(info(named(dtype)).eps) * np.abs(finite(b)).max(initial=0))
    return np.asarray((a == b) | within(a, b, room))
