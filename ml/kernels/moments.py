"""Lowers the means and variances of groups of channels, in channels-last images, to shaders/reduction/moments.comp."""

import math
from collections.abc import Mapping
from typing import Any

from pumice.engine.ir.sizes import are_known, hint
from pumice.engine.ir.spec import FLOAT64, DType, Spec, ceil_divide, round_up, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels import pixel_sums
from pumice.ml.kernels.formula import Store

_MAX_GROUP = 128  # channels
_LEAST_PIXELS = 16
_ALONE_BYTES = 256 << 10  # A workgroup reads this much in less time than a second dispatch takes.
_REPEATED_BYTES = 104 << 10  # the same, if every unit of the device does so
_LARGE_BYTES = 48 << 10  # for each unit; with more, bandwidth matters more than the wait for each load


def choose(on: Lowering, x: View, split: int, group: int) -> View | None:
    """x as `measure` takes it, unless the general reduction is better. Its channels are axes 1 to `split` - 1."""
    pixels = pixel_sums.as_pixels(x, split) if are_known([group]) and 0 < group <= _MAX_GROUP else None
    if pixels is None or hint(pixels.shape[1]) < _LEAST_PIXELS or math.lcm(group, 4) > 4 * on.device.threads:
        return None
    key = x.dtype.name, group, *map(bucket, pixels.shape)
    return pixels if on.takes_first("moments", key, "pixels", "reduce", on.device.kind != "cpu") else None


def _quads(x: View, group: int, least_bytes: int) -> int:
    """The fours of channels in one workgroup, which has whole groups."""
    unit = math.lcm(group, 4)
    return min(ceil_divide(least_bytes, unit * x.dtype.itemsize), ceil_divide(hint(x.shape[2]), unit)) * unit // 4


def _begin(
    on: Lowering, x: View, group: int, eps: float, dtype: DType, across: int, threads: int, parts: int
) -> tuple[dict[str, Any], dict[str, int], dict[str, View]]:
    """Measure each part, if there are several. Returns the last dispatch's push constants, defines and `partial`."""
    sizes, defines = pixel_sums.describe(x, across, threads, parts)
    push: dict[str, Any] = {**sizes, "group": group, "eps": eps, "w_origin": 0, "w_step": 0}
    if parts == 1 and push["parts"] == 1:
        return push, defines | {"SPLITS": 0, "JOINS": 0}, {}
    partial = {"partial": on.scratch(Spec.dense((x.shape[0], push["parts"], 2, round_up(x.shape[2], 4)), dtype))}
    groups, first = x.shape[0] * push["blocks"] * push["parts"], defines | {"SPLITS": 1, "JOINS": 0}
    on.dispatch("moments", reads={"x": x}, writes=partial, push=push, groups=groups, defines=first)
    return dict(push), defines | {"SPLITS": 0, "JOINS": 1}, partial


def measure(
    on: Lowering, x: View, group: int, eps: float, reads: Mapping[str, View], writes: Mapping[str, View]
) -> None:
    """Write `mean`, `variance` and `rstd` for each group, or `mean` and `scale` for each channel. A `weight` among
    `reads` multiplies the scale."""
    device, (images, pixels, channels) = on.device, hint(x.shape)
    dtype = sum_dtype(*(view.dtype for view in (x, *writes.values())))
    across, threads, parts = _quads(x, group, 32), device.threads, 1
    is_few = images * ceil_divide(channels, 4 * across) <= 2 * device.units
    if not is_few or pixels * 4 * across * x.dtype.itemsize > _ALONE_BYTES:
        across = _quads(x, group, 256)
        parts = pixel_sums.parts_for(on, x, across, threads, 4)
    elif pixels * across > 8 * threads and device.limits.invocations >= 512 and dtype != FLOAT64:
        threads = 512
    push, defines, partial = _begin(on, x, group, eps, dtype, across, threads, parts)
    if weight := reads.get("weight"):
        push |= {"w_step": weight.strides[0] % 2**32, "w_origin": weight.spec.offset - weight.spec.low}
    if partial:
        push["blocks"] = ceil_divide(x.shape[2], 4)
        defines |= {"THREADS": min(max(bucket(push["parts"]), 32), device.threads), "ACROSS": 1}
    reads, groups = {**(partial or {"x": x}), **reads}, x.shape[0] * push["blocks"]
    on.dispatch("moments", reads=reads, writes=writes, push=push, groups=groups, defines=defines)


def standardize(on: Lowering, x: View, group: int, eps: float, y: View, store: Store) -> None:
    """Standardize x into y, which is dense and channels-last.

    For a small image that is one dispatch, in which the workgroups that share a block of channels each measure it all.
    """
    (images, pixels, channels), threads, size = hint(x.shape), on.device.threads, x.dtype.itemsize
    is_many = images * channels * size >= 128 * on.device.units
    across, parts, per_unit = _quads(x, group, 128 if is_many else 32), 1, 1
    if pixels * 4 * across * size > _REPEATED_BYTES:
        is_large = images * pixels * channels * size > _LARGE_BYTES * on.device.units
        across, per_unit = _quads(x, group, 128 if is_large else 64), 4 if is_large else 2
        parts = pixel_sums.parts_for(on, x, across, threads, per_unit // 2)
    push, defines, partial = _begin(on, x, group, eps, sum_dtype(x.dtype, y.dtype), across, threads, parts)
    more_push, more_defines = pixel_sums.scaling(on, x, across, threads, per_unit)
    push, defines = push | more_push, defines | more_defines
    groups = x.shape[0] * push["blocks"] * push["pieces"]
    store.dispatch(on, "moments", {"x": x, **partial}, y, push=push, groups=groups, defines=defines)
