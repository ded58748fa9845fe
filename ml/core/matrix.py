"""Matrix: a tensor on a device. Its methods are operators, and are written in ml/ops."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.hooks.context import context, recordings
from pumice.engine.ir.dtypes import host_dtype
from pumice.engine.ir.spec import Array, DType, Shape, Spec
from pumice.engine.ir.storage import View
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.ml.core import guards, holders

Scalar: TypeAlias = bool | int | float | np.generic
Operand: TypeAlias = "Matrix | Scalar"
Axes: TypeAlias = int | Sequence[int] | None

_MAX_AXES = 64  # of a NumPy array


class MatrixWatcher(Protocol):
    """What a capture is told about Matrices while it records."""

    @property
    def guards(self) -> guards.Guards: ...

    def note_made(self, x: Matrix) -> None: ...

    def note_used(self, inputs: Sequence[Matrix]) -> None: ...

    def note_grad(self, x: Matrix, read: bool) -> None: ...


def current_tracer() -> MatrixWatcher | None:
    """The capture that this thread is recording, if any."""
    return cast("MatrixWatcher | None", context.tracer)


class Matrix:
    """An array in an Engine's memory, with any number of axes. Make one with `pm.matrix`."""

    __slots__ = ("__weakref__", "_base", "_base_node", "_grad", "_node", "_requires_grad", "_view", "_which")
    __array_ufunc__ = None  # so that NumPy leaves `array + matrix` to us
    # A view keeps here what its base's `_node` was when the view's history was made. A write to the base changes that.
    _base_node: Any

    def __init__(self, view: View) -> None:
        if view.__class__ is not View:
            raise TypeError(f"a Matrix is made with pm.matrix(array), not with Matrix({type(view).__name__})")
        self._view = view
        self._requires_grad = False
        self._grad: Matrix | None = None
        self._node: Any = None  # the autograd Node that made it, and which of that node's outputs it is
        self._which = 0
        self._base: Matrix | None = None  # for a view, the Matrix that owns the memory, itself never a view
        if recordings and context.tracer is not None:
            cast("MatrixWatcher", context.tracer).note_made(self)
            holders.add(self)

    @property
    def shape(self) -> Shape:
        return self._view.spec.shape

    @property
    def dtype(self) -> DType:
        return self._view.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self._view.spec.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._view.spec.size

    @property
    def engine(self) -> Engine:
        engine: Engine = self._view.storage.engine
        return engine

    @property
    def _spec(self) -> Spec:
        return self._view.spec

    @property
    def requires_grad(self) -> bool:
        if self._base is not None and self._base._node is not self._base_node:
            self._follow_base()
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self.dtype.kind != "f":
            raise TypeError(f"requires_grad needs a float dtype, not {self.dtype}. Convert with astype('float32').")
        if self.requires_grad and self._node is not None and not wanted:
            raise ValueError("requires_grad cannot be turned off on the result of an operator. Use detach().")
        if wanted and self._node is None:
            self._base = None  # a leaf has no history to share
        self._requires_grad = bool(wanted)
        guards.changed()

    @property
    def grad(self) -> Matrix | None:
        """The sum of the gradients from every `backward` since it was last set to None."""
        if (capture := current_tracer()) is not None:
            capture.note_grad(self, read=True)
        return self._grad

    @grad.setter
    def grad(self, grad: Matrix | None) -> None:
        if grad is not None and not isinstance(grad, Matrix):
            raise TypeError(f"grad must be a Matrix or None, not {type(grad).__name__}")
        if grad is not None and (grad.shape, grad.dtype, grad.engine) != (self.shape, self.dtype, self.engine):
            raise ValueError(
                f"grad must match its Matrix, {self._spec} on {self.engine}, not {grad._spec} on {grad.engine}"
            )
        if (capture := current_tracer()) is not None:
            capture.note_grad(self, read=False)
        self._grad = grad

    def detach(self) -> Matrix:
        """The same memory, with no gradient history."""
        if (capture := current_tracer()) is not None:
            capture.note_used([self])
        return Matrix(self._view)

    def numpy(self, *, out: Array | None = None) -> Array:
        """A C-contiguous copy on the host. This waits for the device. NumPy has no bfloat16, so that gives float32.

        With `out`, an array of that shape and dtype, the values go there. For a large result that saves time.
        """
        view = self._view
        if out is not None:
            require_out("numpy: out", out, self.shape, host_dtype(self.dtype))
            if not out.flags.c_contiguous or out.dtype != self.dtype:
                np.copyto(out, self.numpy())
                return out
        if not view.spec.is_contiguous and context.tracer is None:
            view = self.detach().contiguous()._view
        return self.engine.download(view, out)

    async def numpy_async(self, *, out: Array | None = None) -> Array:
        """Like `numpy`, but the asyncio event loop goes on while the device works."""
        import asyncio  # slow to import

        if context.tracer is not None:
            return self.numpy()
        return await asyncio.to_thread(self.numpy, out=out)

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(
                f"item: the Matrix has shape {self.shape}, not one element. Use numpy(), or reduce it first."
            )
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Matrix is in device memory, so an array of it is always a copy")
        return np.asarray(self.numpy(), dtype)

    def __array_function__(self, function: Any, types: object, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run NumPy's functions on a host copy. Otherwise np.mean would call our `mean` with NumPy's arguments."""
        if function in (np.shape, np.ndim, np.size):
            return function.__wrapped__(*args, **kwargs)
        return function.__wrapped__(*_on_host(args), **{name: _on_host(value) for name, value in kwargs.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.numpy(), self.requires_grad, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Matrix:
        copy = self.detach().clone()
        copy._requires_grad = self.requires_grad
        return copy

    def __repr__(self) -> str:
        details = f"dtype={self.dtype}" + (", requires_grad=True" if self.requires_grad else "")
        try:
            values = np.array2string(self.numpy(), separator=", ", prefix="Matrix(")
        except RuntimeError:  # inside a capture, or after the engine has closed
            values = f"shape={self.shape}"
        return f"Matrix({values}, {details})"

    def __format__(self, form: str) -> str:
        return format(self.item(), form) if form else repr(self)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Matrix with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Matrix]:
        return (self[i] for i in range(len(self)))

    def __pos__(self) -> Matrix:
        return self

    def __hash__(self) -> int:
        return id(self) >> 4

    @property
    def T(self) -> Matrix:
        return self.permute(range(self.ndim)[::-1])

    # The methods from here on run operators, so they are only declared. ml/ops/methods.py gives them their bodies.

    def backward(self, grad: Matrix | None = None, *, retain_graph: bool = False) -> None:
        """Add this result's gradient to the `grad` of each Matrix that it came from and that requires one."""

    def _follow_base(self) -> None:
        """Bring a view's history up to date with the writes to its base."""

    # Views and copies

    def __getitem__(self, key: Any) -> Matrix: ...

    def reshape(self, *shape: int | Sequence[int]) -> Matrix:
        """A view where the strides allow it, and otherwise a copy. One size may be -1."""

    def permute(self, *axes: int | Sequence[int]) -> Matrix: ...

    def expand(self, *shape: int | Sequence[int]) -> Matrix: ...

    def transpose(self, first: int, second: int) -> Matrix: ...

    def flatten(self, start: int = 0, end: int = -1) -> Matrix: ...

    def squeeze(self, axis: Axes = None) -> Matrix: ...

    def unsqueeze(self, axis: int) -> Matrix: ...

    def flip(self, axis: int | Sequence[int]) -> Matrix:
        """A view with these axes reversed."""

    def astype(self, dtype: DTypeLike) -> Matrix:
        """A copy with that dtype, or the Matrix itself if it has the dtype already."""

    def clone(self) -> Matrix: ...

    def contiguous(self) -> Matrix: ...

    # Writes

    def copy_(self, source: Operand | Array) -> Matrix:
        """Write `source`, broadcast and converted, into this Matrix's memory. Its views see the write."""

    def __setitem__(self, key: Any, source: Operand | Array) -> None: ...

    def __iadd__(self, other: Operand) -> Matrix: ...

    def __isub__(self, other: Operand) -> Matrix: ...

    def __imul__(self, other: Operand) -> Matrix: ...

    def __itruediv__(self, other: Operand) -> Matrix: ...

    def __ifloordiv__(self, other: Operand) -> Matrix: ...

    def __imod__(self, other: Operand) -> Matrix: ...

    def __ipow__(self, other: Operand) -> Matrix: ...

    def __iand__(self, other: Operand) -> Matrix: ...

    def __ior__(self, other: Operand) -> Matrix: ...

    def __ixor__(self, other: Operand) -> Matrix: ...

    # Reductions

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Matrix: ...

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Matrix: ...

    def max(self, axis: Axes = None, keepdims: bool = False) -> Matrix:
        """The largest values, without their indices, as in NumPy."""

    def min(self, axis: Axes = None, keepdims: bool = False) -> Matrix: ...

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Matrix: ...

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Matrix: ...

    # Arithmetic

    def __add__(self, other: Operand) -> Matrix: ...

    def __radd__(self, other: Scalar) -> Matrix: ...

    def __sub__(self, other: Operand) -> Matrix: ...

    def __rsub__(self, other: Scalar) -> Matrix: ...

    def __mul__(self, other: Operand) -> Matrix: ...

    def __rmul__(self, other: Scalar) -> Matrix: ...

    def __truediv__(self, other: Operand) -> Matrix: ...

    def __rtruediv__(self, other: Scalar) -> Matrix: ...

    def __floordiv__(self, other: Operand) -> Matrix: ...

    def __rfloordiv__(self, other: Scalar) -> Matrix: ...

    def __mod__(self, other: Operand) -> Matrix: ...

    def __rmod__(self, other: Scalar) -> Matrix: ...

    def __pow__(self, other: Operand) -> Matrix: ...

    def __rpow__(self, other: Scalar) -> Matrix: ...

    def __eq__(self, other: Operand) -> Matrix: ...  # type: ignore[override]

    def __ne__(self, other: Operand) -> Matrix: ...  # type: ignore[override]

    def __lt__(self, other: Operand) -> Matrix: ...

    def __le__(self, other: Operand) -> Matrix: ...

    def __gt__(self, other: Operand) -> Matrix: ...

    def __ge__(self, other: Operand) -> Matrix: ...

    def __and__(self, other: Operand) -> Matrix: ...

    def __rand__(self, other: Scalar) -> Matrix: ...

    def __or__(self, other: Operand) -> Matrix: ...

    def __ror__(self, other: Scalar) -> Matrix: ...

    def __xor__(self, other: Operand) -> Matrix: ...

    def __rxor__(self, other: Scalar) -> Matrix: ...

    def __contains__(self, value: Operand) -> bool: ...

    def __invert__(self) -> Matrix: ...

    def __neg__(self) -> Matrix: ...

    def __abs__(self) -> Matrix: ...

    def __matmul__(self, other: Matrix) -> Matrix: ...


def require_out(name: str, out: object, shape: Shape, dtype: DType) -> None:
    wanted = f"{name} must be a writable NumPy array of shape {shape} and dtype {dtype}"
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{wanted}, not {type(out).__name__}")
    if (out.shape, out.dtype) != (shape, dtype) or not out.flags.writeable:
        kind = "one" if out.flags.writeable else "a read-only one"
        raise ValueError(f"{wanted}, not {kind} of shape {out.shape} and dtype {out.dtype}")


def _on_host(value: Any, depth: int = 0) -> Any:
    if type(value) in (list, tuple):
        if depth > _MAX_AXES:
            raise ValueError(f"an argument is nested more than {_MAX_AXES} deep, and an array has no more axes")
        return type(value)(_on_host(item, depth + 1) for item in value)
    if isinstance(value, Matrix):
        (value := value.numpy()).flags.writeable = False  # a write to the copy would be lost unseen
    return value


def _unpickle(values: Array, requires_grad: bool, dtype: DType | None = None) -> Matrix:
    made = Matrix(default_engine().upload(values, dtype=dtype))
    if context.tracer is not None:
        made = made.clone()  # so that each call starts from these values, even if the function writes them
    made._requires_grad = requires_grad
    return made
