"""Lowers the means and variances of groups of channels, in channels-last images, to shaders/reduction/moments.comp."""

import math
from collections.abc import Mapping

from pumice.engine.ir.sizes import are_known, hint
from pumice.engine.ir.spec import FLOAT64, Spec, ceil_divide, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels import pixel_sums

_MAX_GROUP = 128  # channels
_LEAST_PIXELS = 16
_ALONE_BYTES = 256 << 10  # A workgroup reads this much in less time than a second dispatch takes.


def choose(on: Lowering, x: View, split: int, group: int) -> View | None:
    """x as `measure` takes it, unless the general reduction is better. Its channels are axes 1 to `split` - 1."""
    pixels = pixel_sums.as_pixels(x, split) if are_known([group]) and 0 < group <= _MAX_GROUP else None
    if pixels is None or hint(pixels.shape[1]) < _LEAST_PIXELS or math.lcm(group, 4) > 4 * on.device.threads:
        return None
    variants = ["reduce", "pixels"] if on.device.kind == "cpu" else ["pixels", "reduce"]
    return (
        pixels
        if on.choose("moments", (x.dtype.name, group, *map(bucket, pixels.shape)), variants) == "pixels"
        else None
    )


def measure(
    on: Lowering, x: View, group: int, eps: float, reads: Mapping[str, View], writes: Mapping[str, View]
) -> None:
    """Write `mean`, `variance` and `rstd` for each group, or `mean` and `scale` for each channel. A `weight` among
    `reads` multiplies the scale."""
    device, (images, pixels, channels) = on.device, hint(x.shape)
    dtype = sum_dtype(*(view.dtype for view in (x, *writes.values())))

    def quads(least_bytes: int) -> int:
        """Those of one workgroup, which has whole groups."""
        unit = math.lcm(group, 4)
        return min(ceil_divide(least_bytes, unit * x.dtype.itemsize), ceil_divide(channels, unit)) * unit // 4

    across, threads, parts = quads(32), device.threads, 1
    is_few = images * ceil_divide(channels, 4 * across) <= 2 * device.units
    if not is_few or pixels * 4 * across * x.dtype.itemsize > _ALONE_BYTES:
        across = quads(256)
        parts = pixel_sums.parts_for(on, x, across, threads, 4)
    elif pixels * across > 8 * threads and device.limits.invocations >= 512 and dtype != FLOAT64:
        threads = 512
    push, defines = pixel_sums.describe(x, across, threads, parts)
    weight = reads.get("weight")
    finish = {"eps": eps, "w_step": weight.strides[0] % 2**32 if weight else 0}
    finish["w_origin"] = weight.spec.offset - weight.spec.low if weight else 0
    push, defines, count = push | finish, defines | {"GROUP": group}, push["parts"]  # type: ignore[assignment]
    groups = x.shape[0] * push["blocks"] * count
    if parts == 1 and count == 1:
        on.dispatch("moments", reads={"x": x, **reads}, writes=writes, push=push, groups=groups, defines=defines)
        return
    partial = on.scratch(Spec.dense((x.shape[0] * (x.shape[2] // group), count, 2), dtype))
    on.dispatch("moments", reads={"x": x}, writes={"partial": partial}, push=push, groups=groups, defines=defines)
    on.dispatch(
        "moments",
        reads={"partial": partial, **reads},
        writes=writes,
        push=push,
        groups=partial.shape[0],
        defines={"THREADS": min(max(bucket(count), 32), device.threads), "ACROSS": 1, "GROUP": group},
    )
