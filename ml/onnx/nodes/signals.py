"""Fourier transforms, windows and mel filters. A last axis of 2 holds the real and the imaginary part."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pumice.engine.ir.spec import FLOAT32, FLOAT64
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Context, converts, upload
from pumice.ml.onnx.nodes.checks import only
from pumice.ml.ops import arithmetic, copies, fourier, logic, padding, sequences, volumes


def _parts(x: Matrix) -> tuple[Matrix, Matrix | None]:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(f"the signal has shape {x.shape}, but its last axis must be 1 if it is real, or else 2")
    return x[..., 0], x[..., 1] if x.shape[-1] == 2 else None


def _with_length(x: Matrix, length: int) -> Matrix:
    """Cut, or padded with zeros, along the axis before the last."""
    return x[..., :length, :] if length <= x.shape[-2] else padding.pad(x, (0, 0, 0, length - x.shape[-2]))


@converts("DFT", sizes=(1, 2))
def dft(
    x: Matrix,
    length: int | list[int] | None = None,
    axis: int | list[int] | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    context: Context,
) -> Matrix:
    along = arguments.axis_in("DFT", (1 if context.opset < 20 else -2) if axis is None else only(axis), x.ndim)
    if along == x.ndim - 1:
        raise ValueError(f"axis {axis} of {x.shape} holds the real and imaginary parts. Name an earlier one.")
    x, halved = x.transpose(along, -2), inverse and onesided
    n = (2 * (x.shape[-2] - 1) if halved else x.shape[-2]) if length is None else only(length)
    n = arguments.whole("DFT", "the length", n, 1)
    if halved:  # the missing half mirrors the given one, so each frequency between 0 and n / 2 counts twice
        frequencies = sequences.arange(0, 1, n // 2 + 1, "int64", x.engine).unsqueeze(1)
        x = _with_length(x, n // 2 + 1) * (((frequencies > 0) & (frequencies * 2 < n)) + 1)
    parts = _parts(_with_length(x, n))
    y = fourier.inverse(*parts) if inverse else fourier.transform(*parts, n // 2 + 1 if onesided else None)
    return copies.stack(y[:1] if halved else y, -1).transpose(along, -2)


@converts("STFT", sizes=(1, 3))
def stft(
    x: Matrix,
    step: int | list[int],
    window: Matrix | None = None,
    length: int | list[int] | None = None,
    *,
    onesided: int = 1,
) -> Matrix:
    x = x.unsqueeze(-1) if x.ndim == 2 else x  # as PyTorch exports a real signal
    n = only(length) if length is not None else x.shape[1] if window is None else window.size
    if x.ndim != 3 or (window is not None and window.shape != (n,)):
        raise ValueError(f"the signal {x.shape} must be [batch, length, 1 or 2], and the window a vector of {n}")
    frames = volumes.unfold(x, 1, 2, n, only(step))
    frames = frames if window is None else frames * window.unsqueeze(1)
    return copies.stack(fourier.transform(*_parts(frames), n // 2 + 1 if onesided else None), -1)


@converts("pumice.PhaseTangent")
def phase_tangent(imaginary: Matrix, real: Matrix) -> Matrix:
    """Their quotient, but the phase of zero is zero, as in PyTorch."""
    return imaginary / logic.where((real == 0) & (imaginary == 0), 1, real)


def _cosines(factors: Sequence[float], size: int | list[int], periodic: int, to: int, context: Context) -> Matrix:
    """The sum of factors[k] × cos(2πk × i / period)."""
    n, dtype = only(size), context.dtype(to)
    period = max(n - (not periodic), 1)
    angles = sequences.arange(0, 1, n, FLOAT64 if dtype == FLOAT64 else FLOAT32, context.engine) * (math.tau / period)
    terms = [arithmetic.cos(angles * k) * factor for k, factor in enumerate(factors) if k]
    return (sum(terms[1:], terms[0]) + factors[0]).astype(dtype)


@converts("HannWindow", sizes=(0,))
def hann(size: int | list[int], *, periodic: int = 1, output_datatype: int = 1, context: Context) -> Matrix:
    return _cosines((0.5, -0.5), size, periodic, output_datatype, context)


@converts("HammingWindow", sizes=(0,))
def hamming(
    size: int | list[int],
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = 1,
    context: Context,
) -> Matrix:
    factors = (alpha, -beta) if context.opset >= 29 else (25 / 46, -21 / 46)
    return _cosines(factors, size, periodic, output_datatype, context)


@converts("BlackmanWindow", sizes=(0,))
def blackman(size: int | list[int], *, periodic: int = 1, output_datatype: int = 1, context: Context) -> Matrix:
    return _cosines((0.42, -0.5, 0.08), size, periodic, output_datatype, context)


@converts("MelWeightMatrix", sizes=(0, 1, 2, 3, 4))
def mel_weights(
    bands: Any, length: Any, rate: Any, lowest: Any, highest: Any, *, output_datatype: int = 1, context: Context
) -> Matrix:
    """A triangle for each band. Its corners lie on whole bins, which follow from the five numbers."""
    bands, length, rate = (int(only(n)) for n in (bands, length, rate))
    low, high = (math.log1p(only(hertz) / 700) for hertz in (lowest, highest))
    hertz = 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False))
    dtype = context.dtype(output_datatype)
    corners = upload(context.engine, ((length + 1) * hertz // rate).astype(FLOAT64 if dtype == FLOAT64 else FLOAT32))
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = sequences.arange(0, 1, length // 2 + 1, corners.dtype, context.engine).unsqueeze(1)
    slopes = logic.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return logic.where(bins == peak, 1, arithmetic.clamp(slopes, 0)).astype(dtype)
