"""The input of a convolution that pointwise work was fused into, such as a batch norm and a ReLU.

A kernel that includes shaders/gemm/prologue.glsl applies that work as it loads. For any other it is computed first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pumice.engine.ir.fused import Deferred, Fused
from pumice.engine.ir.sizes import all_same, are_known, are_zero, divides, same
from pumice.engine.ir.spec import FLOAT16, FLOAT32, FLOAT64, Spec, channels_last
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.codegen import Parameters
from pumice.ml.kernels.convolving import GROUP, grouped
from pumice.ml.kernels.formula import Formula, Value

MAX_FACTORS = 3  # each takes up to 8 registers of an invocation


def source_among(operands: Sequence[Spec], x: Spec) -> int | None:
    """Which operand has an element for each of x's, if a kernel could read it, and the others as its factors.

    A factor is the same at every pixel of an image.
    """
    place = next((i for i, one in enumerate(operands) if all_same(one.shape, x.shape)), None)
    if place is None or any(one.dtype not in (FLOAT16, FLOAT32) for one in (x, *operands)):
        return None
    source, factors = operands[place], [*operands[:place], *operands[place + 1 :]]
    is_readable = source.is_aligned(8 if x.dtype == FLOAT16 else 4, 1) and min(source.strides) >= 0
    return place if is_readable and len(factors) <= MAX_FACTORS and all(_is_factor(one, x) for one in factors) else None


def _is_factor(operand: Spec, x: Spec) -> bool:
    image, channel, *pixel = operand.broadcast_strides(x.shape)
    is_aligned = same(channel, 1) and divides(4, image) and divides(4, operand.offset)
    return are_zero(*pixel) and are_known([image]) and image >= 0 and (is_aligned or are_zero(channel))


@dataclass(frozen=True)
class Prologue:
    source: View  # with five axes
    factors: dict[str, View]  # broadcast to [batch, channel, ...]
    body: str  # GLSL that turns `value`, an element of the source, into one of the input
    only_converts: bool

    @property
    def is_per_image(self) -> bool:
        return any(view.strides[0] for view in self.factors.values())

    def defines(self) -> dict[str, int | str]:
        fetches = []
        for name, view in self.factors.items():
            at = f"image * {view.strides[0]}u"
            fetches.append(
                f"factors.{name} = vec4({name}_load{f'4(({at} + channel) / 4)' if view.strides[1] else f'({at})'});"
            )
        return {
            "PROLOGUE_INPUTS": " ".join(f"INPUT({name})" for name in self.factors),
            "PROLOGUE_FIELDS": " ".join(f"vec4 {name};" for name in self.factors),
            "PROLOGUE_FETCH": " ".join(fetches),
            "PROLOGUE_LANE": "".join(f"float {name} = factors.{name}[at_lane]; " for name in self.factors) + self.body,
            "PER_IMAGE": self.is_per_image,
        }


def of(x: View) -> Prologue | None:
    """The prologue that x, which has five axes, stands for, if a kernel could apply it."""
    if not (isinstance(x.storage, Deferred) and isinstance(fused := x.storage.contract, Fused)):
        return None
    inputs = x.storage.inputs
    specs = fused.specs([view.spec for view in inputs])
    if (place := source_among(specs[: len(inputs)], specs[-1])) is None or any(one.dtype == FLOAT64 for one in specs):
        return None
    f, names = Formula(Parameters(words=0)), ["value" if i == place else f"factor{i}" for i in range(len(inputs))]
    (result,) = f.chain(fused, list(map(Value, names, specs)))
    only_converts = all(part.contract.name == "convert" for part in fused.parts)
    return Prologue(
        grouped(inputs[place], x.shape[GROUP]),
        {name: view.broadcast(specs[-1].shape) for name, view in zip(names, inputs, strict=True) if name != "value"},
        " ".join([*f.statements, f"value = {result};"]),
        only_converts and all(one.dtype in (FLOAT16, FLOAT32) for one in specs),
    )


def computed(on: Lowering, x: View) -> View:
    """x itself, or if it stands for a pointwise prologue, that prologue's result in the channels-last layout."""
    if not (isinstance(x.storage, Deferred) and isinstance(fused := x.storage.contract, Fused)):
        return x
    (spec,) = fused.infer(*(view.spec for view in x.storage.inputs))
    fused.lower(on, *x.storage.inputs, y := on.scratch(Spec.dense(spec.shape, spec.dtype, channels_last(spec.rank))))
    return grouped(y, x.shape[GROUP])


def unconverted(on: Lowering, x: View) -> View:
    """x with its prologue applied. One that only converts is skipped, since the kernel loads any float as float32."""
    prologue = of(x)
    return prologue.source if prologue and prologue.only_converts else computed(on, x)
