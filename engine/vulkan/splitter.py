"""Fits a dispatch to a device's limits, the same way for every kernel. prelude.glsl is the other half.

A line of workgroups that is too long is folded into rows. A view that is larger than the binding range is cut into
pages, each with a descriptor of its own, so that no kernel or operator has to know about the range.
"""

import itertools
from collections.abc import Sequence

from pumice.engine.ir.spec import ceil_divide
from pumice.engine.vulkan.devices import Limits


def fold(groups: int, limits: Limits) -> tuple[int, int, int]:
    rows = ceil_divide(groups, limits.grid)
    layers = ceil_divide(rows, limits.grid)
    rows = ceil_divide(rows, layers)
    return ceil_divide(groups, rows * layers), rows, layers


def blocks(grid: Sequence[int], limits: Limits) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """For a shader that cannot be folded: the first workgroup and the counts of each dispatch that covers its grid."""
    starts = itertools.product(*(range(0, count, limits.grid) for count in grid))
    return [(start, tuple(min(limits.grid, n - at) for n, at in zip(grid, start, strict=True))) for start in starts]


def page_bytes(limits: Limits) -> int:
    return 1 << (limits.binding_range.bit_length() - 1)


def page_count(size: int, limits: Limits) -> int:
    return 1 if size <= limits.binding_range else ceil_divide(size, page_bytes(limits))


def pages(offset: int, size: int, limits: Limits) -> list[tuple[int, int]]:
    """The offset and size of each descriptor."""
    page, whole = page_bytes(limits), int(page_count(size, limits)) - 1
    return [*((offset + i * page, page) for i in range(whole)), (offset + whole * page, size - whole * page)]
