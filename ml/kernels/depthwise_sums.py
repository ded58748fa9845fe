"""The Python half of depthwise_sums.glsl: how the sums of a depthwise weight gradient come together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pumice.engine.ir.spec import DType, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.reducing import add_up

_SHARED_BYTES = 100  # the most shared memory for each invocation; with more, fewer workgroups would run at once


def depth(on: Lowering, across: int, threads: int) -> int:
    """How many invocations of a workgroup sum the same channels. On a CPU driver, barriers would double the time."""
    return 1 if on.device.kind == "cpu" else threads // across


def defines(on: Lowering, sums: int, across: int, threads: int, dtype: DType) -> dict[str, int]:
    """The macros of depthwise_sums.glsl, for invocations that each have `sums` sums of that dtype."""
    threads = across if depth(on, across, threads) == 1 else threads
    most = min(_SHARED_BYTES, on.device.limits.shared_memory // (threads + 1)) // dtype.itemsize
    return {"THREADS": threads, "ACROSS": across, "SUMS": sums, "ROUND": ceil_divide(sums, ceil_divide(sums, most))}


@contextlib.contextmanager
def partial(on: Lowering, dw: View, parts: int, dtype: DType) -> Iterator[View]:
    """Yield the tensor for a kernel's partial sums, and add them into dw after the block. With one part, that tensor
    is dw itself if its layout allows."""
    if parts == 1 and dw.spec.is_in_order(range(dw.spec.rank)):
        yield dw
        return
    yield (terms := on.scratch(Spec.dense((*dw.shape, parts), dtype)))
    add_up(on, terms, dw.spec.rank, dw.unsqueeze(-1))
