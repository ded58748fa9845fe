"""Lowers squeeze-and-excite to two dispatches of shaders/reduction/excite.comp."""

import math
from typing import NamedTuple

from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import Spec, ceil_divide, channels_last, round_up, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels import mapping, pixel_sums
from pumice.ml.kernels.formula import Store

MAX_HIDDEN = 512  # The smallest workgroup has an invocation for each four.
_ACROSS = 8  # fours of channels in a workgroup


class Layer(NamedTuple):
    weight: View  # [out, in]
    bias: View | None
    activation: str  # GLSL for a function of `value`


def _packed(on: Lowering, w: View) -> View:
    """Prepack a weight, [out, in], as [in, out], with the rows filled with zeros to a multiple of 4."""
    shape, indices = (w.shape[1], round_up(w.shape[0], 4)), {"at": w.strides[::-1], "n": (0, 1)}
    return mapping.padded_weight(on, "excite", w, shape, "n < p.live", "at", indices, live=w.shape[0])


def excite(on: Lowering, x: View, first: Layer, second: Layer, y: View, store: Store) -> None:
    """If the second layer has an activation, y is x times that gate, in the channels-last layout."""
    if (pixels := pixel_sums.as_pixels(x, 2)) is None:
        x = mapping.dense_copy(on, x, channels_last(x.spec.rank))
        pixels = x.restride(
            (x.shape[0], x.spec.size // x.shape[0] // x.shape[1], x.shape[1]), (x.strides[0], x.shape[1], 1)
        )
    biases = {"first_bias": first.bias, "second_bias": second.bias}
    reads = {name: mapping.densely(on, bias) for name, bias in biases.items() if bias}
    threads, (outputs, hidden) = on.device.threads, second.weight.shape
    bound = max(bucket(hidden), 64) if hidden <= 256 else round_up(hidden, 64)
    # More parts give each first workgroup fewer pixels to read, but each second one more shares.
    block_bytes = hint(pixels.shape[1]) * 4 * _ACROSS * x.dtype.itemsize
    shares_bytes = hint(x.shape[1]) * bound / _ACROSS
    parts = min(pixel_sums.parts_for(on, pixels, _ACROSS, threads, 2), math.ceil((block_bytes / shares_bytes) ** 0.5))
    push, defines = pixel_sums.describe(pixels, _ACROSS, threads, parts)
    images, shares = x.shape[0], push["blocks"] * push["parts"]
    partial = on.scratch(Spec.dense((images, shares, round_up(hidden, 4)), sum_dtype(y.dtype)))
    sizes = {"shares": shares, "hidden": hidden, "outputs": outputs}
    on.dispatch(
        "excite",
        reads={"x": pixels, "w": _packed(on, first.weight)},
        writes={"partial": partial},
        push=push | sizes,
        groups=images * shares,
        defines=defines | {"HIDDEN": bound},
    )
    reads |= {"partial": partial, "w": _packed(on, second.weight), **store.reads}
    if second.activation:
        more_push, more_defines = pixel_sums.scaling(on, pixels, _ACROSS, threads, 2)
        push, defines, reads["x"] = push | more_push, defines | more_defines, pixels
    else:
        push["blocks"] = ceil_divide(outputs, 4 * _ACROSS)
    on.dispatch(
        "excite",
        reads=reads,
        writes={"y": y},
        push=push | sizes,
        groups=images * push["blocks"] * push["pieces"],
        defines={
            **defines,
            "HIDDEN": bound,
            "ACTIVATION": first.activation,
            **({"GATE": second.activation} if second.activation else {}),
            "Y_LANES": 4 if outputs % 4 == 0 else 1,
        },
        generated=store.generated,
    )
