import math

import torch
import torch.nn.functional as F


def upsample2d(x, scale_factor, mode="nearest"):
    return interpolate(x, None, (scale_factor, scale_factor), mode)


def interpolate(x, size=None, scale_factor=None, mode="nearest", align_corners=False, antialias=False):
    given = scale_factor if size is None else size
    pair = isinstance(given, tuple | list) and len(given) == 2
    spatial = 2 if x.ndim == 4 or pair or mode in ("bilinear", "bicubic") else 1
    if x.ndim == spatial + 1:
        return interpolate(x[None], size, scale_factor, mode, align_corners, antialias)[0]
    if mode.startswith("nearest"):
        return _nearest(x, size, scale_factor, mode)
    if antialias and scale_factor is not None:
        # PyTorch's forward leaves an axis alone if its size stays, but its backward still applies the factor.
        factors = zip(x.shape[2:], _each(scale_factor, spatial), strict=True)
        scale_factor = [1.0 if math.floor(n * factor) == n else factor for n, factor in factors]
    if mode.startswith("lanczos"):
        return _lanczos(x, size, scale_factor, align_corners, antialias or mode == "lanczos")
    if (
        antialias
        and F.interpolate(x, size, scale_factor).shape[-1] == 1 < F.interpolate(x, size, scale_factor).shape[-2]
    ):
        # For an output one column wide, PyTorch's CPU kernel repeats the first row. Pillow does not.
        swapped = [value and _each(value, 2)[::-1] for value in (size, scale_factor)]
        return interpolate(x.mT, *swapped, mode, align_corners, antialias).mT
    return F.interpolate(x, size, scale_factor, mode, None if mode == "area" else align_corners, antialias=antialias)


def _each(value, count):
    return list(value) if isinstance(value, tuple | list) else [value] * count


def _nearest(x, size, scale_factor, mode):
    """The indices of PyTorch's float32 channels-last kernel, whose formula CUDA shares.

    Its other CPU kernels disagree with that at a few sizes, such as nearest-exact from 2 to 41.
    """
    for axis, m, factor in zip(range(2, x.ndim), _each(size, x.ndim - 2), _each(scale_factor, x.ndim - 2), strict=True):
        line = torch.arange(x.shape[axis], dtype=torch.float32).expand(1, 4, 1, -1)
        line = line.contiguous(memory_format=torch.channels_last)
        x = x.index_select(axis, F.interpolate(line, m and (1, m), factor and (1.0, factor), mode)[0, 0, 0].long())
    return x


def _lanczos(x, size, scale_factor, align_corners, antialias):
    """From the definition, as a dense matrix for each axis. PyTorch has only the antialiased form, since 2.12."""
    for axis, m, factor in zip(range(2, x.ndim), _each(size, x.ndim - 2), _each(scale_factor, x.ndim - 2), strict=True):
        n = x.shape[axis]
        m = math.floor(n * factor) if m is None else m
        if antialias and m == n:
            continue
        o = torch.arange(m, dtype=x.dtype)
        scale = (
            (n - 1) / (m - 1) if align_corners and m > 1 else 0 if align_corners else 1 / factor if factor else n / m
        )
        centres = o * scale if align_corners else (o + 0.5) * scale - 0.5
        t = (torch.arange(n) - centres[:, None]) / (max(scale, 1) if antialias else 1)
        weights = torch.sinc(t) * torch.sinc(t / 3) * (t.abs() < 3)
        x = (x.movedim(axis, -1) @ (weights / weights.sum(1, keepdim=True)).T).movedim(-1, axis)
    return x
