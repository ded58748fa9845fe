"""Runs a kernel that has more tensors than the device has bindings, of which Vulkan promises four.

The smallest tensors are copied into one piece of scratch memory, which takes a single binding. Its first words say
where each of them starts, and prelude.glsl's accessors look that up.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from itertools import accumulate
from typing import Literal, NamedTuple, Protocol

from pumice.engine.ir.sizes import are_zero, hint
from pumice.engine.ir.spec import ALIGNMENT, INT32, Spec, ceil_divide, round_up
from pumice.engine.ir.storage import View
from pumice.engine.vulkan import splitter
from pumice.engine.vulkan.devices import Device

# In one dispatch: prelude.glsl's HEADER has a shift for each. With `can_bind`, more may follow that need no shift.
MAX_TENSORS = 12
NAME = "bundle"  # what the shared binding is called in GLSL and in traces
_COST = {"read": 1, "write": 3}  # how many times packing copies a tensor


class Dispatcher(Protocol):
    """What packing needs of a Lowering."""

    device: Device
    red_zone: int

    def scratch(self, spec: Spec) -> View: ...

    @property
    def dispatch(self) -> Callable[..., None]: ...


class Tensor(NamedTuple):
    name: str
    view: View
    access: Literal["read", "write"]
    size: int  # bytes from the view's base


def can_bind(on: Dispatcher, views: Collection[View]) -> bool:
    """Whether one dispatch can have all of these and an error record, without packing, however many they are."""
    limits = on.device.limits
    pages = sum([splitter.page_count(view.spec.extent + on.red_zone + 4, limits) for view in views])
    return pages < limits.bindings and sum(not are_zero(view.spec.low) for view in views) < MAX_TENSORS


def tensors_to_pack(on: Dispatcher, tensors: Collection[Tensor], unmoved: Collection[str]) -> list[Tensor] | None:
    """Pick the cheapest tensors to pack so that the rest fit. Returns [] if all fit already, and None if no choice
    does. The tensors named in `unmoved` keep their own bindings."""
    limits = on.device.limits
    apart = sum([splitter.page_count(one.size, limits) for one in tensors])
    if apart <= limits.bindings:
        return []
    movable = sorted(
        (one for one in tensors if one.name not in unmoved), key=lambda one: hint(one.size) * _COST[one.access]
    )
    size = ALIGNMENT
    for count, one in enumerate(movable, 1):
        apart -= splitter.page_count(one.size, limits)
        size += round_up(one.size, ALIGNMENT)
        if apart + splitter.page_count(size + on.red_zone, limits) <= limits.bindings:
            return movable[:count]
    return None


def _words(view: View, offset: int, size: int) -> View:
    return View(view.storage, Spec.dense((size // 4,), INT32), view.base + offset)


class PackedBinding:
    """Several tensors in one binding. The constructor adds the dispatches that copy them in."""

    def __init__(self, on: Dispatcher, members: list[Tensor]) -> None:
        self._on = on
        starts = list(accumulate((round_up(one.size, ALIGNMENT) for one in members), initial=ALIGNMENT))
        whole = on.scratch(Spec.dense((starts[-1] // 4,), INT32))
        written = any(one.access == "write" for one in members)
        self.tensor = Tensor(NAME, whole, "write" if written else "read", starts[-1] + on.red_zone)
        places = [at + one.view.spec.low * one.view.dtype.itemsize for at, one in zip(starts, members, strict=False)]
        push = {"count": MAX_TENSORS, "places": (*places, *[0] * (MAX_TENSORS - len(places)))}
        on.dispatch("bundle", reads={}, writes={"target": _words(whole, 0, ALIGNMENT)}, push=push, groups=1)
        self._returns: list[tuple[dict[str, View], View, int]] = []
        for start, one in zip(starts, members, strict=False):
            size = one.size - on.red_zone
            self._move({"source": one.view}, inside := _words(whole, start, size), size)
            if one.access == "write":
                self._move({"source": one.view}, before := on.scratch(inside.spec), size)
                self._returns.append(({"source": inside, "before": before, "present": one.view}, one.view, size))

    def copy_back(self) -> None:
        """Add the dispatches that copy what the kernel wrote back to the original tensors."""
        for arguments in self._returns:
            self._move(*arguments)

    def _move(self, reads: Mapping[str, View], target: View, size: int) -> None:
        """Copy half a page at a time, so that each operand takes one binding even with a red zone."""
        step = splitter.page_bytes(self._on.device.limits) // 2
        for offset in range(0, int(ceil_divide(size, step)) * step, step):
            part = min(step, size - offset)
            self._on.dispatch(
                "bundle",
                reads={name: _words(view, offset, part) for name, view in reads.items()},
                writes={"target": _words(target, offset, part)},
                push={"count": part // 4},
                threads=part // 4,
            )
