"""Chooses the kernel for a pooling or resize."""

from __future__ import annotations

from pumice.engine.lowering import Lowering
from pumice.engine.tuning import bucket
from pumice.ml.kernels import gathering, mapping, stencils, strips
from pumice.ml.kernels.planes import Work


def lower(on: Lowering, work: Work) -> None:
    if not work.x.spec.size:
        mapping.fill_zero(on, work.y)
        return
    general, unrolled = gathering.variants(on, work), stencils.variants(work)
    variants: list[gathering.Gather | stencils.Stencil | strips.Strips]
    # A CPU driver takes longer to compile a large stencil than it saves.
    variants = (
        [*general, *unrolled[:1]] if on.device.kind == "cpu" else [*unrolled, *strips.variants(on, work), *general]
    )
    key = (
        work.operation,
        type(work.columns).__name__,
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
