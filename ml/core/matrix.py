"""Matrix: a tensor on a device. Its methods are operators, and are written in ml/ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.hooks.context import context, recordings
from pumice.engine.ir.spec import Array, DType, Shape, Spec
from pumice.engine.ir.storage import View
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import guards

if TYPE_CHECKING:
    from pumice.ml.core.autograd import Node
    from pumice.ml.core.recorder import Recorder

Scalar: TypeAlias = bool | int | float | np.generic
Operand: TypeAlias = "Matrix | Scalar"
Axes: TypeAlias = int | Sequence[int] | None


def recorder() -> Recorder | None:
    """Of the capture that this thread is recording."""
    return cast("Recorder | None", context.recording)


class Matrix:
    """An array in an Engine's memory, with any number of axes. Make one with `pm.matrix`."""

    __slots__ = ("__weakref__", "_grad", "_node", "_requires_grad", "_view", "_which")
    __array_ufunc__ = None  # so that NumPy leaves `array + matrix` to us

    def __init__(self, view: View) -> None:
        if view.__class__ is not View:
            raise TypeError(f"a Matrix is made with pm.matrix(array), not with Matrix({type(view).__name__})")
        self._view = view
        self._requires_grad = False
        self._grad: Matrix | None = None
        self._node: Node | None = None  # what made it, and which of that node's outputs it is
        self._which = 0
        if recordings and context.recording is not None:
            cast("Recorder", context.recording).note_made(self)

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
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self.dtype.kind != "f":
            raise TypeError(f"requires_grad needs a float dtype, not {self.dtype}. Convert with astype('float32').")
        if self._node is not None and not wanted:
            raise ValueError("requires_grad cannot be turned off on the result of an operator. Use detach().")
        self._requires_grad = bool(wanted)
        guards.changed()

    @property
    def grad(self) -> Matrix | None:
        """The sum of the gradients from every `backward` since it was last set to None."""
        if (capture := recorder()) is not None:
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
        if (capture := recorder()) is not None:
            capture.note_grad(self, read=False)
        self._grad = grad

    def backward(self, grad: Matrix | None = None, *, retain_graph: bool = False) -> None:
        """Add this result's gradient to the `grad` of each Matrix that it came from and that requires one."""
        autograd.backward(self, grad, retain_graph)

    def detach(self) -> Matrix:
        """The same memory, with no gradient history."""
        if (capture := recorder()) is not None:
            capture.note_used([self])
        return Matrix(self._view)

    def numpy(self) -> Array:
        """A C-contiguous copy on the host. This waits for the device."""
        view = self._view
        if not view.spec.is_contiguous and context.recording is None:
            view = self.detach().contiguous()._view
        return self.engine.download(view)

    async def numpy_async(self) -> Array:
        """As `numpy`, for asyncio: the event loop goes on while the device works."""
        import asyncio  # slow to import

        if context.recording is not None:
            return self.numpy()
        return await asyncio.to_thread(self.numpy)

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
        """NumPy's functions work on a copy. Left alone, np.mean would call our `mean` with NumPy's arguments."""
        if function in (np.shape, np.ndim, np.size):
            return function.__wrapped__(*args, **kwargs)
        return function.__wrapped__(*_on_host(args), **{name: _on_host(value) for name, value in kwargs.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.numpy(), self._requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Matrix:
        copy = self.detach().clone()
        copy._requires_grad = self._requires_grad
        return copy

    def __repr__(self) -> str:
        details = f"dtype={self.dtype}" + (", requires_grad=True" if self._requires_grad else "")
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

    def __hash__(self) -> int:
        return id(self) >> 4

    # Views and copies

    def __getitem__(self, key: Any) -> Matrix:
        return views.index(self, key)

    def reshape(self, *shape: int | Sequence[int]) -> Matrix:
        """A view where the strides allow it, and otherwise a copy. One size may be -1."""
        return views.reshape(self, _unpacked(shape))

    def permute(self, *axes: int | Sequence[int]) -> Matrix:
        return views.permute(self, _unpacked(axes))

    def expand(self, *shape: int | Sequence[int]) -> Matrix:
        return views.expand(self, _unpacked(shape))

    def transpose(self, first: int, second: int) -> Matrix:
        return views.transpose(self, first, second)

    @property
    def T(self) -> Matrix:
        return views.permute(self, range(self.ndim)[::-1])

    def flatten(self, start: int = 0, end: int = -1) -> Matrix:
        return views.flatten(self, start, end)

    def squeeze(self, axis: Axes = None) -> Matrix:
        return views.squeeze(self, axis)

    def unsqueeze(self, axis: int) -> Matrix:
        return views.unsqueeze(self, axis)

    def flip(self, axis: int | Sequence[int]) -> Matrix:
        """A view."""
        return views.flip(self, axis)

    def astype(self, dtype: DTypeLike) -> Matrix:
        """Itself, if it has that dtype."""
        return copies.astype(self, dtype)

    def clone(self) -> Matrix:
        return copies.clone(self)

    def contiguous(self) -> Matrix:
        return copies.contiguous(self)

    # Writes

    def copy_(self, source: Operand | Array) -> Matrix:
        """Write `source`, broadcast and converted, into this Matrix's memory."""
        return copies.copy_into(self, source)

    def __setitem__(self, key: Any, source: Operand | Array) -> None:
        copies.copy_into(views.index(self, key), source)

    def __iadd__(self, other: Operand) -> Matrix:
        return copies.update(self, arithmetic.add, other)

    def __isub__(self, other: Operand) -> Matrix:
        return copies.update(self, arithmetic.sub, other)

    def __imul__(self, other: Operand) -> Matrix:
        return copies.update(self, arithmetic.mul, other)

    def __itruediv__(self, other: Operand) -> Matrix:
        return copies.update(self, arithmetic.div, other)

    # Reductions

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Matrix:
        return reductions.sum(self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Matrix:
        return reductions.mean(self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Matrix:
        """The values alone, as in NumPy."""
        return reductions.amax(self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Matrix:
        return reductions.amin(self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Matrix:
        return reductions.argmax(self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Matrix:
        return reductions.argmin(self, axis, keepdims)

    # Arithmetic

    def __add__(self, other: Operand) -> Matrix:
        return arithmetic.add(self, other)

    def __radd__(self, other: Scalar) -> Matrix:
        return arithmetic.add(other, self)

    def __sub__(self, other: Operand) -> Matrix:
        return arithmetic.sub(self, other)

    def __rsub__(self, other: Scalar) -> Matrix:
        return arithmetic.sub(other, self)

    def __mul__(self, other: Operand) -> Matrix:
        return arithmetic.mul(self, other)

    def __rmul__(self, other: Scalar) -> Matrix:
        return arithmetic.mul(other, self)

    def __truediv__(self, other: Operand) -> Matrix:
        return arithmetic.div(self, other)

    def __rtruediv__(self, other: Scalar) -> Matrix:
        return arithmetic.div(other, self)

    def __floordiv__(self, other: Operand) -> Matrix:
        return arithmetic.floor_divide(self, other)

    def __rfloordiv__(self, other: Scalar) -> Matrix:
        return arithmetic.floor_divide(other, self)

    def __mod__(self, other: Operand) -> Matrix:
        return arithmetic.remainder(self, other)

    def __rmod__(self, other: Scalar) -> Matrix:
        return arithmetic.remainder(other, self)

    def __pow__(self, other: Operand) -> Matrix:
        return arithmetic.pow(self, other)

    def __rpow__(self, other: Scalar) -> Matrix:
        return arithmetic.pow(other, self)

    def __eq__(self, other: Operand) -> Matrix:  # type: ignore[override]
        return logic.eq(self, other) if isinstance(other, Matrix | Scalar | np.ndarray) else NotImplemented

    def __ne__(self, other: Operand) -> Matrix:  # type: ignore[override]
        return logic.ne(self, other) if isinstance(other, Matrix | Scalar | np.ndarray) else NotImplemented

    def __lt__(self, other: Operand) -> Matrix:
        return logic.lt(self, other)

    def __le__(self, other: Operand) -> Matrix:
        return logic.le(self, other)

    def __gt__(self, other: Operand) -> Matrix:
        return logic.gt(self, other)

    def __ge__(self, other: Operand) -> Matrix:
        return logic.ge(self, other)

    def __and__(self, other: Operand) -> Matrix:
        return logic.bitwise_and(self, other)

    def __or__(self, other: Operand) -> Matrix:
        return logic.bitwise_or(self, other)

    def __xor__(self, other: Operand) -> Matrix:
        return logic.bitwise_xor(self, other)

    def __invert__(self) -> Matrix:
        return logic.bitwise_not(self)

    def __neg__(self) -> Matrix:
        return arithmetic.neg(self)

    def __abs__(self) -> Matrix:
        return arithmetic.abs(self)

    def __matmul__(self, other: Matrix) -> Matrix:
        return products.matmul(self, other)


def _unpacked(given: tuple[Any, ...]) -> Sequence[int]:
    return given[0] if len(given) == 1 and isinstance(given[0], (tuple, list, Sequence)) else given


def _on_host(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_on_host, value))
    if isinstance(value, Matrix):
        (value := value.numpy()).flags.writeable = False  # a write to the copy would be lost unseen
    return value


def _unpickle(values: Array, requires_grad: bool) -> Matrix:
    return creation.matrix(values, requires_grad=requires_grad)


# These need the class above, and its methods need them.
from pumice.ml.core import autograd  # noqa: E402
from pumice.ml.ops import arithmetic, copies, creation, logic, products, reductions, views  # noqa: E402
