"""Making Matrices: from the host's values, or filled on the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.ir import sizes
from pumice.engine.ir.dtypes import FORMATS, named, rounded_to
from pumice.engine.ir.spec import DTYPES, FLOAT32, Array, DType, Shape, Spec
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix, Scalar, current_tracer
from pumice.ml.kernels.formula import Formula
from pumice.ml.operator import apply_all
from pumice.ml.pointwise import Pointwise, default_dtype, require_fits, rounded, scalar_text, scalar_value
from pumice.ml.samples import BadSample, Sample, image


def matrix(
    array: Any, dtype: DTypeLike | None = None, *, requires_grad: bool = False, engine: Engine | None = None
) -> Matrix:
    """Copy values to the device: an array, a nested list, a number, a Pillow image or a host tensor with DLPack.

    An array or a tensor keeps its dtype, bfloat16 too. Python floats become float32, and Python integers int64.

    >>> pm.matrix([[1.0, 2.0]])
    Matrix([[1., 2.]], dtype=float32)
    """
    if isinstance(array, Matrix) and engine in (None, array.engine):
        made = array.detach().astype(array.dtype if dtype is None else dtype).clone()
    elif current_tracer() is not None and not sizes.are_known(array if type(array) in (list, tuple) else [array]):
        like, wanted = _host_values(sizes.hint(tuple(array) if type(array) is list else array), dtype)
        made = _from_sizes(array, like.shape, wanted, engine)
    else:
        values, wanted = _host_values(array, dtype)
        made = Matrix(chosen_engine(engine).upload(values, dtype=wanted))
        if current_tracer() is not None:
            made = made.clone()  # so that each call starts from these values, even if the function writes them
    if requires_grad:
        made.requires_grad = True
    return made


def _from_sizes(numbers: Any, shape: Shape, dtype: DType, engine: Engine | None) -> Matrix:
    """Make a Matrix from a symbolic size, or from a flat list with some. Each launch passes their values to the
    device."""
    if shape in ((), (1,)):
        return full(shape, numbers[0] if shape else numbers, dtype, engine=engine)
    made = zeros(shape, dtype, engine=engine)
    for i, number in enumerate(numbers):
        made[i] = number
    return made


def chosen_engine(engine: Engine | None, argument: str = "engine") -> Engine:
    if engine is not None and not isinstance(engine, Engine):
        raise TypeError(f"{argument} must be a pm.Engine or None, not {arguments.shown(engine)}")
    return engine or default_engine()


def _host_values(given: Any, dtype: DTypeLike | None) -> tuple[Array, DType]:
    """The values, and the dtype that they get on the device."""
    if not isinstance(given, np.ndarray) or given.dtype.isbuiltin != 1:
        dtype = FORMATS.get(_dtype_name(given)) if dtype is None else dtype
        given = widened(given, dtype)
    foreign = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
    try:
        values = np.from_dlpack(given) if foreign else np.asarray(given)
    except (ValueError, BufferError, RuntimeError) as error:
        fault = "cannot be read as an array in host memory" if foreign else "is not a rectangular array"
        raise ValueError(f"matrix: this {type(given).__name__} {fault}: {error}") from None
    if values.dtype.kind not in "buif":
        raise TypeError(f"matrix: array must hold numbers, not {values.dtype} ({type(given).__name__})")
    if dtype is None:
        plain = type(given) in (list, tuple, float) and values.dtype == np.float64
        dtype = FLOAT32 if plain else values.dtype.newbyteorder("=")
        if dtype not in DTYPES:
            raise TypeError(f"matrix: an array of {dtype} needs dtype= one of {', '.join(map(str, DTYPES))}")
    wanted = arguments.as_dtype("matrix", dtype)
    if values.size and wanted != values.dtype and isinstance(given, list | tuple | int | float):
        extremes = values.min().item(), values.max().item()
        # NumPy reads integers as floats if one is beyond int64 or stands beside a float, which loses their low bits.
        is_rounded = wanted.kind in "iu" and values.dtype.kind == "f" and max(map(abs, extremes)) >= 2**53
        exact = np.array(given, object) if is_rounded else None
        for extreme in extremes if exact is None else (exact.min(), exact.max()):
            require_fits("matrix", extreme, wanted)
        values = values if exact is None else exact.astype(wanted)
    return values, wanted


def _dtype_name(given: Any) -> str:
    return str(getattr(given, "dtype", "")).rpartition(".")[2]


def widened(given: Any, dtype: DTypeLike | None) -> Any:
    """Have another library convert its bfloat16 or float8, which NumPy lacks, to float32, which holds them exactly."""
    name = _dtype_name(given)
    if name not in FORMATS and not name.startswith("float8"):
        return given
    fault = f"matrix: this {type(given).__name__} holds {name}, which Pumice cannot read."
    if dtype is None and name not in FORMATS:
        raise ValueError(f"{fault} Pass dtype='float32' to convert the values exactly.")
    if hasattr(given, "float"):
        return given.float()
    try:
        return given.astype("float32")
    except (AttributeError, TypeError):
        raise ValueError(f"{fault} Convert it to float32 first.") from None


def full(
    shape: int | Sequence[int], value: Scalar, dtype: DTypeLike | None = None, *, engine: Engine | None = None
) -> Matrix:
    """A Matrix with one value everywhere. Without a dtype, a float gives float32 and an integer int64."""
    chosen = None if dtype is None else arguments.as_dtype("full", dtype)
    return apply_all(_full(chosen, shape, value), [], chosen_engine(engine))[0]


@arguments.remembered
def _full(dtype: DType | None, shape: int | Sequence[int], value: Scalar) -> Fill:
    lengths = arguments.as_shape("full", "a size", shape)
    chosen = default_dtype(scalar_value(scalar_text("full", value))) if dtype is None else dtype
    return _fill(Spec.dense(lengths, chosen), value)


def zeros(shape: int | Sequence[int], dtype: DTypeLike = "float32", *, engine: Engine | None = None) -> Matrix:
    """A Matrix of zeros."""
    return full(shape, 0, dtype, engine=engine)


def ones(shape: int | Sequence[int], dtype: DTypeLike = "float32", *, engine: Engine | None = None) -> Matrix:
    """A Matrix of ones."""
    return full(shape, 1, dtype, engine=engine)


def zeros_like(x: Matrix) -> Matrix:
    """Zeros, with the shape, dtype, layout and engine of x."""
    arguments.matrices("zeros_like", x=x)
    return filled(x._spec, 0, x.engine)


def ones_like(x: Matrix) -> Matrix:
    """Ones, with the shape, dtype, layout and engine of x."""
    arguments.matrices("ones_like", x=x)
    return filled(x._spec, 1, x.engine)


def filled(spec: Spec, value: Scalar, engine: Engine) -> Matrix:
    return apply_all(_fill(spec, value), [], engine)[0]


@arguments.remembered
def _fill(spec: Spec, value: Scalar) -> Fill:
    return Fill(spec.shape, spec.dtype.name, spec.order(), scalar_text("full", value))


@dataclass(frozen=True)
class Fill(Pointwise, name="fill"):
    """One value everywhere."""

    shape: Shape
    dtype: str
    order: Shape
    value: str

    def infer(self) -> Spec:
        dtype = arguments.as_dtype("full", self.dtype)
        require_fits("full", scalar_value(self.value), dtype)
        return Spec.dense(self.shape, dtype, self.order)

    def reference(self) -> Array:
        with np.errstate(over="ignore"):
            return rounded_to(np.full(self.shape, scalar_value(self.value)), named(self.dtype))

    def formula(self, f: Formula) -> str:
        return f.constant(rounded(scalar_value(self.value), named(self.dtype)), named(self.dtype))

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield from (Sample(full, (3, 5), value) for value in (-np.inf, 2**40, True))
        yield Sample(zeros_like, image(2, 4, 3, 3, grad=False))
        yield BadSample(ValueError, "does not fit uint8", full, (2,), 300, "uint8")
        yield BadSample(ValueError, "at most 2,147,483,647 elements", full, (65536, 65536), 0.0)
        yield BadSample(ValueError, "must be from 0", full, (-1,), 0.0)
