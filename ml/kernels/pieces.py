"""The input of a convolution that a concat was fused into: several images, side by side along the channels.

A kernel that includes shaders/gemm/pieces.glsl reads them where they are. For any other they are joined first.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pumice.engine.ir.fused import Deferred
from pumice.engine.ir.spec import Spec, channels_last
from pumice.engine.ir.storage import View
from pumice.engine.lowering.binding_packing import MAX_TENSORS
from pumice.engine.lowering.lowering import Lowering

MAX_PIECES = 6  # as many as shaders/gemm/pieces.glsl reads


def are_readable(pieces: Sequence[Spec], whole: Spec) -> bool:
    """Whether each piece is a dense channels-last image that holds some of the channels, in chunks of 8."""
    order = channels_last(whole.rank)
    return (
        1 < len(pieces) <= MAX_PIECES
        and whole.is_in_order(order)
        and all(
            one.dtype == whole.dtype
            and 0 < one.shape[1] < whole.shape[1]
            and one.is_in_order(order)
            and one.is_aligned(8, 1)
            for one in pieces
        )
    )


class ConvInput(NamedTuple):
    """What a dispatch needs in order to read x."""

    x: View  # gives the sizes and strides; if x is in pieces, the strides count pixels
    reads: dict[str, View]
    defines: dict[str, int | str]


def joined(on: Lowering, x: View) -> ConvInput:
    if isinstance(x.storage, Deferred):
        x = View(on.run(x.storage.contract, *x.storage.inputs)[0].storage, x.spec, x.base)
    return ConvInput(x, {"x": x}, {})


def apart(on: Lowering, x: View, others: int) -> ConvInput:
    """Leave x in pieces if possible, for a kernel that includes pieces.glsl and has `others` other tensors."""
    if not isinstance(x.storage, Deferred) or len(x.storage.inputs) + others > MAX_TENSORS:
        return joined(on, x)
    pieces = x.storage.inputs
    ends = list(itertools.accumulate(piece.shape[1] for piece in pieces))
    reads = {f"piece{i}" if i else "x": piece for i, piece in enumerate(pieces)}
    inputs = " ".join(f"INPUT({name})" for name in reads if name != "x")
    defines: dict[str, int | str] = {"PIECES": len(pieces), "PIECE_STEP": math.gcd(*ends), "PIECE_INPUTS": inputs}
    defines |= {f"END_{i}": end for i, end in enumerate(ends)}
    return ConvInput(x.restride(x.shape, [stride // ends[-1] for stride in x.strides]), reads, defines)
