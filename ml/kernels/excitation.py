"""Lowers squeeze-and-excite to two dispatches of shaders/reduction/excite.comp."""

from pumice.engine.ir.spec import Spec, ceil_divide, channels_last, round_up, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels import mapping, pixel_sums
from pumice.ml.kernels.codegen import Parameters, origin
from pumice.ml.kernels.formula import Store

MAX_HIDDEN = 512  # The smallest workgroup has an invocation for each four.
_ACROSS = 8  # fours of channels in a workgroup


def _packed(on: Lowering, w: View) -> View:
    """Prepack a weight, [out, in], as [in, out], with the rows filled with zeros to a multiple of 4."""

    def pack(on: Lowering, w: View, packed: View) -> None:
        parameters = Parameters(live=w.shape[0])
        body = f"y = n < p.live ? w_load(at{origin(w, 'w', parameters)}) : VALUE(y)(0);"
        indices = {"at": w.strides[::-1], "n": (0, 1)}
        mapping.map_elements(on, body, writes={"y": packed}, parameters=parameters, indices=indices, tables={"w": w})

    return on.prepacked("excite", w, Spec.dense((w.shape[1], round_up(w.shape[0], 4)), w.dtype), pack)


def excite(on: Lowering, x: View, w1: View, b1: View | None, activation: str, w2: View, y: View, store: Store) -> None:
    """`activation` is the GLSL for a function of `value`."""
    if (pixels := pixel_sums.as_pixels(x, 2)) is None:
        mapping.copy(on, x, x := on.scratch(Spec.dense(x.shape, x.dtype, channels_last(x.spec.rank))))
        pixels = x.restride(
            (x.shape[0], x.spec.size // x.shape[0] // x.shape[1], x.shape[1]), (x.strides[0], x.shape[1], 1)
        )
    if b1 is not None and not b1.spec.is_dense:
        mapping.copy(on, b1, b1 := on.scratch(b1.spec.like()))
    threads, (outputs, hidden) = on.device.threads, w2.shape
    push, defines = pixel_sums.describe(pixels, _ACROSS, threads, pixel_sums.parts_for(on, pixels, _ACROSS, threads, 2))
    images, shares = x.shape[0], push["blocks"] * push["parts"]
    partial = on.scratch(Spec.dense((images, shares, round_up(hidden, 4)), sum_dtype(y.dtype)))
    push, defines = push | {"shares": shares, "outputs": outputs}, defines | {"HIDDEN": hidden}
    on.dispatch(
        "excite",
        reads={"x": pixels, "w": _packed(on, w1)},
        writes={"partial": partial},
        push=push,
        groups=images * shares,
        defines=defines,
    )
    push["blocks"] = ceil_divide(outputs, 4 * _ACROSS)
    on.dispatch(
        "excite",
        reads={"partial": partial, "w": _packed(on, w2), **({"first_bias": b1} if b1 else {}), **store.reads},
        writes={"y": y},
        push=push,
        groups=images * push["blocks"],
        defines={**defines, "ACTIVATION": activation, "Y_LANES": 4 if outputs % 4 == 0 else 1},
        generated=store.generated,
    )
