"""ComputeDispatch: one run of a kernel on one device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pumice.engine.ir.sizes import are_known, divides
from pumice.engine.ir.spec import Spec
from pumice.shaders.kernel import KernelVariant

WHOLE = 0, 0, 0


@dataclass(frozen=True)
class BufferBinding:
    name: str
    slot: int  # which of the plan's operands
    offset: int  # bytes from that operand's address; aligned
    size: int
    access: Literal["read", "write"]
    stripes: tuple[int, int, int] = WHOLE


def stripes_of(spec: Spec) -> tuple[int, int, int]:
    """If a view is evenly spaced runs: its first byte, the bytes of a run, and those from one run to the next.

    Two views whose runs do not meet, such as slices of an image's channels, need no barrier between them.
    """
    if spec.is_dense or not are_known([spec.offset, spec.low]) or spec.low != spec.offset:
        return WHOLE
    axes, width = [axis for axis in spec.order() if spec.strides[axis]], 1
    while axes and are_known([width, spec.strides[axes[-1]]]) and spec.strides[axes[-1]] == width:
        width *= spec.shape[axes.pop()]
    if not (axes and are_known([width, pitch := spec.strides[axes[-1]]]) and width < pitch):
        return WHOLE
    first, width, step = (n * spec.dtype.itemsize for n in (spec.offset, width, pitch))
    is_even = all(divides(pitch, spec.strides[axis]) for axis in axes)
    return (first, width, step) if is_even and first % 4 == width % 4 == step % 4 == 0 else WHOLE


@dataclass(frozen=True)
class ComputeDispatch:
    kernel: KernelVariant
    bindings: tuple[BufferBinding, ...]
    push_constants: Mapping[str, Any]
    workgroups: tuple[int, int, int]
