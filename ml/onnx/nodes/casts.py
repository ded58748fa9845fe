"""Nodes that give their input another element type. Each cast is written once, for arrays and for Matrices."""

from typing import Any, Literal

import numpy as np

from pumice.engine.ir.dtypes import BFLOAT16, SMALL_DTYPES, dtype_of, info, rounded_to
from pumice.engine.ir.spec import BOOL, FLOAT32, UINT8, DType
from pumice.ml.core.matrix import Matrix
from pumice.ml.models.feeds import numpy_dtype
from pumice.ml.onnx.converters import Context, Value, converts
from pumice.ml.onnx.files import ELEMENT_TYPES
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.nodes.elementwise import broadcast_size
from pumice.ml.ops import arithmetic, bits

Rounding = Literal["up", "down", "nearest"]


def _as(x: Value, dtype: DType) -> Any:
    return x.astype(dtype) if isinstance(x, Matrix) else rounded_to(x, dtype).astype(numpy_dtype(dtype), copy=False)


def converted(x: Value, dtype: DType, saturate: int = 1, round_mode: Rounding = "up") -> Any:
    """`saturate` concerns the 8-bit floats, and `round_mode` only the one that holds powers of two."""
    if dtype == x.dtype:
        return x
    if dtype in SMALL_DTYPES and dtype.kind != "f" and dtype_of(x).kind == "f":  # ONNX rounds to these integers
        x = (arithmetic.round if isinstance(x, Matrix) else np.round)(_as(x, FLOAT32))
    if dtype.kind != "f" or dtype.itemsize > 1:
        return _as(x, dtype)
    real, limits = _as(x, FLOAT32), info(dtype)
    if saturate:
        real = (arithmetic.clamp if isinstance(x, Matrix) else np.clip)(real, limits.min, limits.max)
    if limits.min < 0:
        return _as(real, dtype)
    nearest = _as(_as(real if saturate else real / _as(real != 0, FLOAT32), dtype), FLOAT32)  # zero becomes NaN
    if round_mode != "nearest":
        nearest = nearest * (1 + (nearest < real) if round_mode == "up" else 1 - (nearest > real) / 2)
    return _as(nearest, dtype)


def cast(x: Value, *, to: int, saturate: int = 1, round_mode: Rounding = "up", context: Context) -> Any:
    stored = context.stored(ELEMENT_TYPES[to])
    return x if stored == x.dtype else converted(converted(x, stored, saturate, round_mode), context.dtype(to))


def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: Rounding = "up") -> Any:
    return converted(x, dtype_of(like), saturate, round_mode)


converts("Cast", fold=cast, work=broadcast_size)(cast)
converts("CastLike", either=(1,), fold=cast_like, work=lambda x, like: x.size)(cast_like)


def _ambiguous_bits(node: OnnxNode, graph: OnnxGraph) -> str | None:
    """Converters see both kinds of 16-bit float as float32."""
    types = [ELEMENT_TYPES.get(one.attributes.get("to", 0)) for one in graph.nodes if one is not node]
    has_bfloat16 = BFLOAT16 in (*types, *(x.dtype for x in (*graph.inputs, *graph.constants.values())))
    is_short = ELEMENT_TYPES.get(node.attributes.get("to", 0), BOOL).itemsize == 2
    return "to a 16-bit type in a model that has bfloat16" if is_short and has_bfloat16 else None


@converts("BitCast", refuses=_ambiguous_bits)
def bit_cast(x: Matrix, *, to: int, context: Context) -> Matrix:
    dtype = ELEMENT_TYPES[to]
    if x.dtype == FLOAT32 and dtype.itemsize > 1:  # It may stand for a float of another size.
        x = x.astype(f"float{8 * dtype.itemsize}")
    return bits.bit_cast(x, UINT8) != 0 if dtype == BOOL else bits.bit_cast(x, dtype).astype(context.dtype(to))
