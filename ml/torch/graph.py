"""A traced module as plain data, which pickles and runs without PyTorch."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pumice.engine.hooks.context import Scope, context, hooked
from pumice.engine.ir.dispatch import Narrowing, SourceLocation
from pumice.engine.ir.errors import CaptureError
from pumice.engine.ir.spec import DType
from pumice.ml.core import autograd
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import copies
from pumice.ml.torch import aten as aten
from pumice.ml.torch.aten.complex_numbers import Complex
from pumice.ml.torch.table import OPERATORS, implements

Sharing = Literal["new", "view", "apart"]  # new memory in PyTorch's layout, an operand's memory, or no operand's
_RANDOM = re.compile("rand|uniform|normal|bernoulli|multinomial")
# These operators draw only if none of the arguments in these places is zero or false.
_DRAWS_IF = {
    "dropout": (1, 2), "feature_dropout": (1, 2), "rrelu": (3,), "scaled_dot_product_attention": (4,),
    "pumice.recurrent": (6, 7),
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a value: an input, or the result of a step."""

    number: int


@dataclass(eq=False, slots=True)
class Step:
    op: str  # a key of OPERATORS
    args: list[Any]  # Slots and plain values, alone or in lists
    kwargs: dict[str, Any]
    slot: int
    location: SourceLocation
    dtype: Any = None  # of the result, or a list with that of each
    order: Any = None  # likewise, the order of its axes in PyTorch's memory
    learns: bool = True  # False inside torch.no_grad()
    view_of: int | None = None  # the operand whose memory the result shares in PyTorch
    sharing: Sharing | None = None  # what a write in place elsewhere asks of its result; see aliasing.py
    frees: tuple[int, ...] = ()  # the values that no later step reads
    waits: bool = False  # whether the host must have values for it, so that it runs between compiled stages

    def operands(self) -> list[int]:
        return list(slots_in([self.args, list(self.kwargs.values())]))


@dataclass(eq=False)
class TorchGraph:
    """Its first values are its inputs."""

    steps: list[Step]
    results: list[Any]
    constants: dict[int, Any] = field(default_factory=dict)  # arrays
    written: set[int] = field(default_factory=set)  # the inputs that it changes

    @functools.cached_property
    def reads_values(self) -> bool:
        """Whether the host waits for a size or a branch, so that it cannot be compiled in one piece."""
        return any(step.waits for step in self.steps)

    @functools.cached_property
    def draws(self) -> bool:
        """Whether it uses random numbers."""
        return any(map(_draws, self.steps))

    def run(
        self, values: dict[int, Any], root: str = "", narrowing: Callable[[Step], Narrowing] | None = None
    ) -> list[Any]:
        """On the tape, or into a capture. `values` has the inputs and the constants. `root` starts each module path."""
        position, tracer, enabled = context.position, context.tracer, autograd.mode.enabled
        outer, is_watched = position.scope, tracer is not None or bool(hooked)
        try:
            for step in self.steps:
                if is_watched:
                    path = ".".join(filter(None, (root, step.location[3])))
                    position.scope = Scope(path, {}, (*step.location[:3], path))
                    if tracer is not None and narrowing is not None:
                        tracer.narrowing = narrowing(step)
                autograd.mode.enabled = enabled and step.learns
                values[step.slot] = _evaluate(step, values)
                for slot in step.frees:
                    del values[slot]
        except CaptureError:
            raise
        except (ValueError, TypeError, IndexError) as error:
            if type(error) not in (ValueError, TypeError, IndexError):  # found on the device, for an earlier step
                raise
            raise type(error)(f"{step.op}, {described(step.location)}: {error}") from error
        finally:
            position.scope, autograd.mode.enabled = outer, enabled
            if tracer is not None and narrowing is not None:
                tracer.narrowing = None
        results: list[Any] = _filled(self.results, values)
        return results

    def __call__(self, *inputs: Any) -> list[Any]:
        """As the body of a branch or a loop."""
        return self.run(dict(enumerate(inputs)))


def _draws(step: Step) -> bool:
    if step.op in _DRAWS_IF:
        return all(step.args[i] for i in _DRAWS_IF[step.op])
    return bool(_RANDOM.search(step.op)) or any(x.draws for x in step.args if isinstance(x, TorchGraph))


def described(location: SourceLocation) -> str:
    file, line, _, path = location
    return f"at {file}:{line}" + (f" in {path}" if path else "")


def slots_in(value: Any) -> Iterator[int]:
    if type(value) is Slot:
        yield value.number
    elif type(value) is list:
        for item in value:
            yield from slots_in(item)


def renumbered(step: Step, number: Callable[[int], int]) -> Step:
    """A copy with other slots."""

    def moved(x: Any) -> Any:
        return Slot(number(x.number)) if type(x) is Slot else list(map(moved, x)) if type(x) is list else x

    kwargs, view_of = {key: moved(x) for key, x in step.kwargs.items()}, step.view_of
    view_of = None if view_of is None else number(view_of)
    return replace(step, args=moved(step.args), kwargs=kwargs, slot=number(step.slot), view_of=view_of)


def _filled(items: list[Any], values: dict[int, Any]) -> list[Any]:
    return [values[x.number] if type(x) is Slot else _filled(x, values) if type(x) is list else x for x in items]


def _evaluate(step: Step, values: dict[int, Any]) -> Any:
    args, kwargs = _filled(step.args, values), step.kwargs
    if kwargs:
        kwargs = dict(zip(kwargs, _filled(list(kwargs.values()), values), strict=True))
    y = OPERATORS[step.op](*args, **kwargs)
    if step.dtype is not None and (type(y) is not Matrix or y.dtype != step.dtype):
        y = each_tensor(_converted, y, step.dtype)
    if not step.learns and step.view_of is None:  # since a copy may have been left out
        y = each_tensor(lambda x, _: x.detach() if x.requires_grad else x, y, step.dtype)
    return y if step.sharing is None else _shared(step, y, [values[slot] for slot in step.operands()])


def _converted(x: Matrix, dtype: DType | None) -> Matrix:
    return x if dtype is None else x.astype(dtype)


def each_tensor(function: Callable[[Matrix, Any], Matrix], y: Any, setting: Any) -> Any:
    """Apply a function to the Matrices of a step's result, each with its own dtype or order."""
    if isinstance(y, Matrix):
        return function(y, setting)
    if isinstance(y, Complex):
        return Complex(*(function(part, setting) for part in y))
    if isinstance(y, list | tuple) and isinstance(setting, list):
        if len(y) != len(setting):
            raise ValueError(f"it gives {len(y)} tensors at these sizes, but gave {len(setting)} when it was traced")
        return [each_tensor(function, one, own) for one, own in zip(y, setting, strict=True)]
    return y


def matrices_in(value: Any) -> list[Matrix]:
    if isinstance(value, list | tuple | Complex):
        return [x for item in value for x in matrices_in(item)]
    return [value] if isinstance(value, Matrix) else []


def _shared(step: Step, y: Any, operands: list[Any]) -> Any:
    if step.sharing == "new":  # so that the same reshapes of it are views
        return each_tensor(lambda x, order: copies.in_order(x, order, copy=True), y, step.order)
    taken = {x._view.storage for x in matrices_in(operands)}
    if step.sharing == "apart":
        return each_tensor(lambda x, _: x.clone() if x._view.storage in taken else x, y, step.order)
    if any(x._view.storage not in taken for x in matrices_in(y)):
        raise ValueError(
            "its result is a view in PyTorch but a copy here, and the module writes to one of the two. "
            "Write to a clone(), or pass a contiguous input."
        )
    return y


@implements("cond")
def branch(condition: Any, then: TorchGraph, otherwise: TorchGraph, operands: Sequence[Any]) -> list[Any]:
    return (then if condition else otherwise)(*operands)


@implements("while_loop")
def loop(goes_on: TorchGraph, body: TorchGraph, carried: list[Any], operands: Sequence[Any]) -> list[Any]:
    while goes_on(*carried, *operands)[0]:
        carried = body(*carried, *operands)
    return carried


@implements("scan")
def scan(body: TorchGraph, carried: list[Any], rows: Sequence[Matrix], operands: Sequence[Any]) -> list[Any]:
    outputs = []
    for row in zip(*rows, strict=True):
        results = body(*carried, *row, *operands)
        carried = results[: len(carried)]
        outputs.append(results[len(carried) :])
    return [*carried, *(copies.stack(column) for column in zip(*outputs, strict=True))]


implements("map_impl")(lambda body, rows, operands: scan(body, [], rows, operands))
