"""Chooses the kernel for a pooling or resize."""

from __future__ import annotations

from pumice.engine.lowering import Lowering
from pumice.engine.tuning import bucket
from pumice.ml.kernels import gathering, mapping
from pumice.ml.kernels.planes import Work


def lower(on: Lowering, work: Work) -> None:
    if not work.x.spec.size:
        mapping.fill_zero(on, work.y)
        return
    variants = gathering.variants(on, work)
    key = (
        work.operation,
        type(work.columns).__name__,
        work.transposed,
        work.places is not None,
        work.x.dtype.name,
        work.channels_adjoin,
        work.taps(),
        bucket(work.x.spec.size),
        bucket(work.y.spec.size),
    )
    on.choose("window", key, variants).lower(on, work)
