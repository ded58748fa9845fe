"""Chooses the kernel for a pooling or resize."""

from __future__ import annotations

from typing import TypeAlias

from pumice.engine.ir.sizes import hint
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels import gathering, mapping, sliding, stencils, strips
from pumice.ml.kernels.planes import WindowWork

_TIMED_STENCILS = 8
_SMALL_ELEMENTS = 1 << 20  # With no more, a network waits longer for a long stencil's code than that stencil gains.
# A stencil runs two to five times as fast on a CPU driver, but one that is long takes seconds to compile there.
_CPU_STENCIL_LENGTH = 600
_CPU_STENCIL_ELEMENTS = 1 << 16


Variant: TypeAlias = gathering.Gathering | sliding.Sliding | stencils.Stencil | strips.Strips


def _variants(on: Lowering, work: WindowWork) -> list[Variant]:
    general = gathering.variants(on, work)
    unrolled = [one for one in stencils.variants(work) if not one.spills(on.device, work)]
    if on.device.kind != "cpu":
        if work.channels_adjoin and hint(work.y.spec.size) <= _SMALL_ELEMENTS:
            unrolled.sort(key=lambda one: one.length)
        variants: list[Variant] = [*general]
        if strip := strips.choose(on, work):
            variants.insert(0 if strips.pays(work) else len(variants), strip)
        place = 0 if unrolled and stencils.suits(unrolled[0], work) else len(variants)
        variants[place:place] = unrolled[:_TIMED_STENCILS]
        if slide := sliding.choose(on, work):
            variants.insert(0 if slide.pays(work) else len(variants), slide)
        return variants
    short = [one for one in unrolled if one.length <= _CPU_STENCIL_LENGTH]
    if short and max(hint((work.x.spec.size, work.y.spec.size))) >= _CPU_STENCIL_ELEMENTS:
        return [short[0], *general]
    return [*general, *(short or unrolled)[:1]]


def lower(on: Lowering, work: WindowWork) -> None:
    if not work.x.spec.size:
        mapping.fill_zero(on, work.y)
        return
    variants = _variants(on, work)
    key = (
        work.operation,
        work.transposed,
        work.places is not None,
        work.x.dtype.name,
        work.channels_adjoin,
        work.taps(),
        str(variants[0]),
        bucket(work.x.spec.size),
        bucket(work.y.spec.size),
    )
    on.choose("window", key, variants).lower(on, work)
