"""Nodes that draw random numbers.

A node with a `seed` has a generator of its own, which starts anew each time that the file is loaded. The others draw
from the engine's, which pm.manual_seed sets.
"""

from collections.abc import Sequence
from typing import Any

from pumice.engine.ir.spec import BOOL, FLOAT32, DType
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Context, Value, converts
from pumice.ml.onnx.nodes.checks import not_positive, only
from pumice.ml.ops import arithmetic, creation, noise, sampling, softmax

Seed = noise.Generator | None


def _drawn(
    kind: noise.Distribution, shape: Sequence[int], dtype: DType, seed: Seed, context: Context, p: float = 0.0
) -> Matrix:
    if kind != "mask" and dtype.kind != "f":
        raise TypeError(f"dtype must be a float dtype, not {dtype}")
    contract = noise.Noise(kind, tuple(shape), dtype.name, tuple(range(len(shape))), p)
    # A model that release 0.1 pickled has a number here, which it never used.
    return noise.draw_from(seed if isinstance(seed, noise.Generator) else None, context.engine, contract)


def _stretched(x: Matrix, scale: float, shift: float) -> Matrix:
    return x if (scale, shift) == (1, 0) else arithmetic.multiply_add(x, scale, shift)


@converts("RandomNormal", random=True)
def normal(
    *, shape: list[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: Seed = None, context: Context
) -> Matrix:
    return _stretched(_drawn("normal", shape, context.dtype(dtype), seed, context), scale, mean)


@converts("RandomUniform", random=True)
def uniform(
    *, shape: list[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: Seed = None, context: Context
) -> Matrix:
    return _stretched(_drawn("uniform", shape, context.dtype(dtype), seed, context), high - low, low)


@converts("RandomNormalLike", either=(0,), random=True)
def normal_like(
    x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: Seed = None, context: Context
) -> Matrix:
    return _stretched(_drawn("normal", x.shape, context.dtype(dtype) if dtype else x.dtype, seed, context), scale, mean)


@converts("RandomUniformLike", either=(0,), random=True)
def uniform_like(
    x: Value, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: Seed = None, context: Context
) -> Matrix:
    draws = _drawn("uniform", x.shape, context.dtype(dtype) if dtype else x.dtype, seed, context)
    return _stretched(draws, high - low, low)


@converts("Bernoulli", random=True)
def bernoulli(p: Matrix, *, dtype: int = 0, seed: Seed = None, context: Context) -> Matrix:
    return (_drawn("uniform", p.shape, p.dtype, seed, context) < p).astype(context.dtype(dtype) if dtype else p.dtype)


@converts("Multinomial", random=True, refuses=not_positive("sample_size"))
def multinomial(logits: Matrix, *, dtype: int = 6, sample_size: int = 1, seed: Seed = None, context: Context) -> Matrix:
    if logits.ndim != 2:
        raise ValueError(f"the logits have shape {logits.shape}, but must be [batch, classes]")
    weights = softmax.softmax(logits.detach(), 1)
    found = sampling.with_replacement(
        weights, sample_size, lambda shape: _drawn("uniform", shape, FLOAT32, seed, context)
    )
    return found.astype(context.dtype(dtype))


@converts("Dropout", sizes=(1, 2), random=True)
def dropout(
    x: Matrix,
    ratio: float | list[float] | None = None,
    training_mode: bool | list[bool] = False,
    *,
    is_test: int = 1,
    seed: Seed = None,
    context: Context,
) -> Any:
    """Before opset 12 it is never in training mode, as in onnxruntime."""
    if only(training_mode) and (p := 0.5 if ratio is None else only(ratio)):
        mask = _drawn("mask", x.shape, BOOL, seed, context, arguments.real("Dropout", "ratio", p, 0, 1))
        return noise.masked(x, mask, p), mask
    if context.outputs == 1:
        return x
    return x, creation.ones((), BOOL if context.opset >= 10 else x.dtype, engine=x.engine).expand(x.shape)
