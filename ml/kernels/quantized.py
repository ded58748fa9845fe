"""Binds block-quantized weights for the kernels that include shaders/matmul/quantized.glsl."""

from typing import Any, NamedTuple

from pumice.engine.ir.dtypes import UINT4X2
from pumice.engine.ir.sizes import divides
from pumice.engine.ir.spec import INT32, UINT8, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels import mapping


class Weights(NamedTuple):
    """Laid out as ml/ops/quantized.py describes."""

    codes: View
    scales: View
    zero_points: View | None = None

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == UINT4X2 else 8

    @property
    def block_size(self) -> int:
        return self.codes.shape[2] * 8 // self.bits


def _in_order(on: Lowering, x: View, alignment: int = 1) -> View:
    """Contiguous, and with packed pairs as the bytes that they are."""
    if x.dtype == UINT4X2:
        x = View(x.storage, Spec(x.shape, x.strides, UINT8, x.spec.offset), x.base)
    return x if x.spec.is_contiguous and divides(alignment, x.spec.offset) else mapping.dense_copy(on, x)


def bound(on: Lowering, weights: Weights) -> tuple[dict[str, View], dict[str, Any], dict[str, Any]]:
    """The tensors, defines and push constants of a dispatch."""
    codes, zeros = _in_order(on, weights.codes, 4), weights.zero_points
    words = View(codes.storage, Spec((codes.spec.size // 4,), (1,), INT32, codes.spec.offset // 4), codes.base)
    reads = {"codes": words, "scales": _in_order(on, weights.scales)}
    if zeros is not None:
        reads["zeros"] = _in_order(on, zeros)
    # The most codes of one block that a kernel may fetch at once.
    piece = min(weights.block_size, (128 if divides(16, codes.spec.offset) else 64) // weights.bits)
    return (
        reads,
        {"BITS": weights.bits, "PIECE": piece, "FLOAT_ZEROS": zeros is not None and zeros.dtype.kind == "f"},
        {"blocks": codes.shape[1], "block_shift": weights.block_size.bit_length() - 1},
    )


def gather(on: Lowering, index: View, weights: Weights, y: View) -> None:
    """y, which is contiguous, gets the line of weights that each element of `index` names."""
    reads, defines, push = bound(on, weights)
    width, picks = y.shape[-1], index.spec.size
    fours = ceil_divide(width, 4)
    on.dispatch(
        "quantized_embedding",
        reads={"index": _in_order(on, index), **reads},
        writes={"y": y},
        push={**push, "fours": fours, "picks": picks, "lines": weights.codes.shape[0], "width": width},
        threads=picks * fours,
        defines=defines,
    )
