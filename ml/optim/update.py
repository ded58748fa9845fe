"""What the optimizers' contracts share: one dispatch for a parameter, with its master weights and loss scaling."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pumice.engine.ir.spec import FLOAT16, FLOAT32, Array, DType, Spec, sum_dtype
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.formula import Formula, Value
from pumice.ml.operator import apply_all
from pumice.ml.pointwise import Pointwise
from pumice.ml.samples import Draw, constant, draw

_SMALLEST_HALF = float(np.finfo(FLOAT16).tiny)


@dataclass(frozen=True)
class Update(Pointwise):
    """Its inputs are: parameter, [master], buffers..., grad, learning rate, step count, [unscale].

    `unscale` multiplies the gradient; if it is zero, nothing changes. Where the master weight no longer rounds to the
    parameter, the parameter is used instead, so that weights may be loaded or written after the optimizer is made.
    """

    mastered: bool
    scaled: bool
    weight_decay: float

    if TYPE_CHECKING:
        # Each takes the weights, grad, rate, step and buffers, and gives the new weights and buffers.
        stepped: ClassVar[Callable[..., list[Array]]]
        code: ClassVar[Callable[..., list[str]]]  # This one takes the Formula and the working dtype first.

    @property
    def buffers(self) -> int:
        raise NotImplementedError

    @property
    def writes(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(range(1 + self.mastered + self.buffers))

    def infer(self, *inputs: Spec) -> tuple[()]:
        shapes = [x.shape for x in inputs]
        if shapes != [shapes[0]] * (len(self.writes) + 1) + [()] * (2 + self.scaled):
            raise ValueError(f"{self.name}: the parameter, its state and its grad do not fit together: {shapes}")
        return ()

    def tried_on(self, parameter: Matrix, buffers: Sequence[Matrix], *others: Matrix) -> list[Matrix]:
        """Step copies of the parameter and its buffers, and return them. The samples use this."""
        mastered, dtype = parameter.dtype == FLOAT16, sum_dtype(parameter.dtype)
        kept = [x.astype(dtype).clone() for x in (*[parameter] * mastered, *buffers)]
        apply_all(dataclasses.replace(self, mastered=mastered), [parameter := parameter.clone(), *kept, *others])
        return [parameter, *kept[mastered:]]

    @staticmethod
    def sample_operands(buffers: int) -> list[Draw]:
        """A parameter, its buffers, a grad, a learning rate and a step count."""
        tensors = [constant(5, 8, low=0.1 if i == 2 else -2) for i in range(buffers + 2)]
        return [*tensors, constant(dtype="float32", values=(0.125,)), draw(dtype="int32", values=(3,))]

    def _split(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        count = len(self.writes)
        return inputs[0], inputs[self.mastered], inputs[count - self.buffers : count], *inputs[count : count + 3]

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        parameter, master, buffers, grad, rate, step = self._split(inputs)
        unscale, weights = inputs[-1] if self.scaled else 1, parameter
        if self.mastered:
            tiny = (parameter == 0) & (np.abs(master) < _SMALLEST_HALF)
            weights = np.where((master.astype(FLOAT16) == parameter) | tiny, master, parameter)
        new = self.stepped(weights, grad * unscale, rate, step, *buffers) if unscale else [weights, *buffers]
        return (*new[:1] * self.mastered, *new)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        before, after = (super(Update, self).magnitudes(inputs, one) for one in (inputs[: len(expected)], expected))
        return [a + b for a, b in zip(before, after, strict=True)]

    def formula(self, f: Formula, *inputs: Value) -> tuple[str, ...]:
        dtype: DType = sum_dtype(inputs[0].spec.dtype)
        parameter, master, buffers, grad, rate, step = self._split([f.cast(x, dtype) for x in inputs])
        weights = parameter
        if self.mastered:
            # Some devices store a subnormal float16 as zero.
            tiny = f"{parameter} == 0 && abs({master}) < {_SMALLEST_HALF}"
            weights = f.let(f"round_to_half({master}) == {parameter} || {tiny} ? {master} : {parameter}", FLOAT32)
        if self.scaled:
            grad = f.let(f"{grad} * {inputs[-1]}", dtype)
        new = self.code(f, dtype, weights, grad, rate, step, *buffers)
        if self.scaled:
            new = [f"{inputs[-1]} == 0 ? {old} : {one}" for old, one in zip((weights, *buffers), new, strict=True)]
        weights = f.let(new[0], dtype)
        return (*[f"round_to_half({weights})"] * self.mastered, weights, *new[1:])
