"""Complex tensors inside a graph, as pairs of real Matrices. An operator on them has "complex." before its name."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import arithmetic, contraction, copies, creation, fourier, padding, parts
from pumice.ml.ops.logic import where
from pumice.ml.torch.aten import elementwise, indices, reductions, shapes
from pumice.ml.torch.table import OPERATORS, implements

__all__ = ["Complex", "indices", "reductions"]  # the last two fill the table that this module reads


class Complex(NamedTuple):
    real: Any
    imag: Any


def _pair(x: Any) -> Complex:
    if isinstance(x, Matrix):
        return Complex(real := elementwise.as_floats(x), creation.zeros_like(real))
    return x if isinstance(x, Complex) else Complex(x.real, x.imag)


def _on_each_part(function: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator that is linear in its first argument, which may be a list."""

    @functools.wraps(function)
    def run(x: Any, *rest: Any, **keywords: Any) -> Any:
        both = zip(*map(_pair, x), strict=True) if type(x) is list else _pair(x)
        real, imag = (function(list(part) if type(x) is list else part, *rest, **keywords) for part in both)
        return Complex(real, imag) if isinstance(real, Matrix) else list(map(Complex, real, imag))

    return run


_LINEAR = (
    "alias clone contiguous detach resolve_conj lift_fresh_copy view.default reshape _unsafe_view flatten.using_ints "
    "unflatten.int permute transpose.int t mT unsqueeze squeeze expand flip roll repeat select.int slice.Tensor "
    "narrow.default split split_with_sizes chunk unbind.int cat stack index.Tensor index_select gather neg "
    "sum mean cumsum"
)
OPERATORS.update({f"complex.{name}": _on_each_part(OPERATORS[name]) for name in _LINEAR.split()})


def _times(a: Any, b: Any, product: Callable[[Any, Any], Any] = arithmetic.mul) -> Complex:
    if not isinstance(b, Complex | complex):
        return Complex(product(a.real, b), product(a.imag, b))
    if not isinstance(a, Complex | complex):
        return Complex(product(a, b.real), product(a, b.imag))
    return Complex(product(a.real, b.real) - product(a.imag, b.imag), product(a.real, b.imag) + product(a.imag, b.real))


def _add(a: Any, b: Any, alpha: float = 1) -> Complex:
    return Complex(*(elementwise.add(x, y, alpha) for x, y in zip(_pair(a), _pair(b), strict=True)))


def _divided(a: Any, b: Any) -> Complex:
    if isinstance(b, Complex | complex):
        a, b = _times(a, Complex(b.real, -b.imag)), b.real * b.real + b.imag * b.imag
    return Complex(a.real / b, a.imag / b)


def _polar(size: Matrix, angle: Matrix) -> Complex:
    return Complex(size * arithmetic.cos(angle), size * arithmetic.sin(angle))


implements("complex.complex")(lambda a, b: Complex(a + creation.zeros_like(b), b + creation.zeros_like(a)))
implements("complex.view_as_complex complex.view_as_complex_copy")(lambda x: Complex(x[..., 0], x[..., 1]))
implements("complex.view_as_real complex.view_as_real_copy")(lambda x: copies.stack(list(x), -1))
implements("complex.real")(lambda x: x.real)
implements("complex.imag")(lambda x: x.imag)
implements("complex.sym_size.int")(lambda x, axis: x.real.shape[axis])
implements("complex.conj complex._conj complex.conj_physical")(lambda x: Complex(x.real, -x.imag))
implements("complex.abs")(lambda x: elementwise.hypot(*x))
implements("complex.angle")(lambda x: elementwise.atan2(x.imag, x.real))
implements("complex.polar")(_polar)
implements("complex.exp")(lambda x: _polar(arithmetic.exp(x.real), x.imag))
implements("complex.add")(_add)
implements("complex.sub")(lambda a, b, alpha=1: _add(a, b, -alpha))
implements("complex.mul")(lambda a, b: _times(a, b))
implements("complex.div.Tensor complex.div.Scalar")(_divided)
implements("complex.matmul complex.mm complex.bmm")(lambda a, b: _times(a, b, contraction.any_matmul))
implements("pumice.as_complex")(lambda x, *others, dtype: Complex(*(part.astype(dtype) for part in _pair(x))))


def _transformed(x: Any, axis: int, n: int | None, norm: str | None, inverse: bool, half: bool = False) -> Complex:
    """Along one axis, which is first padded or cut to n. With `half`, only the frequencies from 0 to n / 2."""
    given = [elementwise.as_floats(part).transpose(axis, -1) for part in (x if isinstance(x, Complex) else [x])]
    if n is not None and n != given[0].shape[-1]:
        given = [padding.pad(part, (0, n - part.shape[-1])) for part in given]
    n, sign = given[0].shape[-1], -1 if inverse else 1
    real, imag = fourier.transform(given[0], given[1] * sign if given[1:] else None, n // 2 + 1 if half else None)
    scale = 1 / math.sqrt(n) if norm == "ortho" else 1 / n if inverse != (norm == "forward") else 1
    return Complex((real * scale).transpose(axis, -1), (imag * (scale * sign)).transpose(axis, -1))


def _from_half(x: Any, axis: int, n: int | None, norm: str | None) -> Matrix:
    """Each frequency but 0 and n / 2 also stands for its mirror image."""
    x = _pair(x)
    n = 2 * (x.real.shape[axis] - 1) if n is None else n
    x = Complex(*(shapes.sliced(part, axis, 0, n // 2 + 1) for part in x))
    bins = parts.along(x.real, axis)
    y: Matrix = _transformed(_times(x, where(bins * 2 % n == 0, 1.0, 2.0)), axis, n, norm, True).real
    return y


def _over_axes(name: str, x: Any, lengths: Sequence[int] | None, axes: Sequence[int] | None, norm: str | None) -> Any:
    rank = (x.real if isinstance(x, Complex) else x).ndim
    axes = range(rank - len(lengths or range(rank)), rank) if axes is None else axes
    *others, (last, n) = zip(axes, [None if m == -1 else m for m in lengths or [-1] * len(axes)], strict=True)
    if name != "irfft":
        x = _transformed(x, last, n, norm, name == "ifft", half=name == "rfft")
    for axis, m in others:
        x = _transformed(x, axis, m, norm, name[0] == "i")
    return _from_half(x, last, n, norm) if name == "irfft" else x


def _over_axis(name: str, x: Any, n: int | None, axis: int, norm: str | None) -> Any:
    return _over_axes(name, x, None if n is None else [n], [axis], norm)


for _name in ("fft", "ifft", "rfft", "irfft"):
    implements(f"complex.fft_{_name} fft_{_name}")(functools.partial(_over_axis, _name))
    implements(f"complex.fft_{_name}2 complex.fft_{_name}n fft_{_name}2 fft_{_name}n")(
        functools.partial(_over_axes, _name)
    )


def _hermitian(inverse: bool, x: Any, lengths: Any, axes: Any, norm: str | None) -> Any:
    """hfft is irfft of the conjugate, and ihfft the conjugate of rfft, each scaled as for the other direction."""
    norm = {"forward": "backward", "ortho": "ortho"}.get(norm or "", "forward")
    lengths, axes = ([n] if isinstance(n, int) else n for n in (lengths, axes))
    y = _over_axes("rfft", x, lengths, axes, norm) if inverse else _pair(x)
    return Complex(y.real, -y.imag) if inverse else _over_axes("irfft", Complex(y.real, -y.imag), lengths, axes, norm)


for _ending in ("", "2", "n"):
    implements(f"complex.fft_hfft{_ending} fft_hfft{_ending}")(functools.partial(_hermitian, False))
    implements(f"complex.fft_ihfft{_ending}")(functools.partial(_hermitian, True))


@implements("stft.default complex.stft.default")
def short_time_transform(x: Any, n: int, hop: int | None, length: int | None, window: Any, *settings: Any) -> Any:
    is_normalized, is_onesided, is_complex = settings[:3]
    frames = (_on_each_part(shapes.unfold) if isinstance(x, Complex) else shapes.unfold)(x, -1, n, hop or n // 4)
    window = creation.ones(length or n, _pair(x).real.dtype) if window is None else window
    gap = n - _pair(window).real.shape[0]
    window = (_on_each_part(padding.pad) if isinstance(window, Complex) else padding.pad)(
        window, (gap // 2, gap - gap // 2)
    )
    is_real = isinstance(x, Matrix) and isinstance(window, Matrix)
    frames, half = (
        frames * window if is_real else _times(frames, window),
        is_real if is_onesided is None else is_onesided,
    )
    y = [
        part.transpose(-2, -1) for part in _transformed(frames, -1, n, "ortho" if is_normalized else None, False, half)
    ]
    return Complex(*y) if (not is_real if is_complex is None else is_complex) else copies.stack(y, -1)
