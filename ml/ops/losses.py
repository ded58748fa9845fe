"""Losses. Each is summed in float32 (float64 for float64) and rounded once."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from pumice.engine.ir.contract import finite
from pumice.engine.ir.spec import INT64, Array, DType, Shape, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.runtime.device_errors import is_record
from pumice.ml.core import arguments
from pumice.ml.core.arguments import real
from pumice.ml.core.autograd import Node, mode
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.codegen import Parameters, glsl_type
from pumice.ml.kernels.formula import Formula, Value
from pumice.ml.kernels.index_check import check_indices
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.kernels.reducing import Total, reduce_elements
from pumice.ml.operator import Operator, apply
from pumice.ml.ops.indexing import index_record, require_record
from pumice.ml.ops.reductions import Max
from pumice.ml.ops.softmax import log_softmax, log_softmax_reference
from pumice.ml.ops.standardize import narrowed, present, working
from pumice.ml.pointwise import Pointwise, broadcast_spec, require_fits
from pumice.ml.samples import BadSample, Sample, constant, draw, image

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = get_args(Reduction)


def mse_loss(x: Matrix, target: Matrix, reduction: Reduction = "mean") -> Matrix:
    """The squares of x - target: their "mean", their "sum", or, with "none", all of them.

    >>> pm.mse_loss(pm.matrix([1.0, 3.0]), pm.matrix([1.0, 1.0])).item()
    2.0
    """
    return SquaredError.call(x, target, reduction)


def l1_loss(x: Matrix, target: Matrix, reduction: Reduction = "mean") -> Matrix:
    """The magnitudes of x - target: their "mean", their "sum", or, with "none", all of them."""
    return AbsoluteError.call(x, target, reduction)


@dataclass(frozen=True)
class Distance(Operator):
    reduction: Reduction
    power: ClassVar[int]
    saves, survives_writes = (0, 1), True

    @classmethod
    def call(cls, x: Matrix, target: Matrix, reduction: Reduction) -> Matrix:
        arguments.matrices(cls.name, x=x, target=target)
        arguments.one_of(cls.name, "reduction", reduction, REDUCTIONS)
        loss = apply(cls(reduction), x, target)
        if x.shape != target.shape:
            message = f"{cls.name}: x {x.shape} and target {target.shape} differ in shape, and are broadcast"
            warnings.warn(message, stacklevel=3)
        return loss

    def infer(self, x: Spec, target: Spec) -> Spec:
        each = broadcast_spec(self.name, [x, target], arguments.floats(self.name, x=x, target=target))
        return each if self.reduction == "none" else Spec.dense((), each.dtype)

    def terms(self, *inputs: Spec) -> int:
        return 1 if self.reduction == "none" else broadcast_spec(self.name, inputs, inputs[0].dtype).size

    def reference(self, x: Array, target: Array) -> Array:
        each = np.abs(x - target) ** self.power
        return np.asarray(each if self.reduction == "none" else each.sum() / self._divisor(each.size))

    def _divisor(self, terms: int) -> int:
        return terms if self.reduction == "mean" else 1

    def backward(self, node: Node) -> list[Matrix | None]:
        divisor = max(self._divisor(self.terms(*node.specs)), 1)
        return [
            apply(DistanceBackward(self.power, divisor), node.input(i), node.input(1 - i), node.grad) if need else None
            for i, need in enumerate(node.needs)
        ]

    def lower(self, on: Lowering, x: View, target: View, y: View) -> None:
        term, reads = ("abs(x - target)", "(x - target) * (x - target)")[self.power - 1], {"x": x, "target": target}
        if self.reduction == "none":
            map_elements(on, f"y = {term};", reads=reads, writes={"y": y})
            return
        shape, dtype = arguments.broadcast_shape(self.name, x.shape, target.shape), sum_dtype(y.dtype)
        parameters = Parameters()
        divisor = parameters.add("divisor", self._divisor(math.prod(shape)), glsl_type(dtype))
        reduce_elements(
            on,
            shape,
            range(len(shape)),
            {"total": Total("add", term, dtype)},
            f"y = op_div(total, {divisor});",
            reads=reads,
            writes={"y": y.broadcast((1,) * len(shape))},
            parameters=parameters,
        )


class SquaredError(Distance, name="mse_loss"):
    power = 2

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(mse_loss, image(2, 4, 30, 50, high=200), constant(2, 4, 30, 50, dtype="float32"))
        yield Sample(mse_loss, draw(3, 5), draw(3, 5), reduction="none")
        yield BadSample(ValueError, "do not broadcast", mse_loss, draw(3), draw(4))
        yield BadSample(ValueError, "reduction must be one of", mse_loss, draw(3), draw(3), "average")
        yield BadSample(TypeError, "target must have a float dtype", mse_loss, draw(3), draw(3, dtype="int64"))


class AbsoluteError(Distance, name="l1_loss"):
    power = 1

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(l1_loss, draw(3, 5), draw(3, 5))
        yield Sample(l1_loss, draw(3, 5, values=(1, 2)), draw(3, 5, values=(1, 0, 3)), reduction="sum")


@dataclass(frozen=True)
class DistanceBackward(Pointwise, name="distance_backward"):
    """The gradient of |x - other| ** power / divisor with respect to x."""

    power: int
    divisor: int

    def infer(self, x: Spec, other: Spec, grad: Spec) -> Spec:
        return broadcast_spec(self.name, [x, other], x.dtype)

    def reference(self, x: Array, other: Array, grad: Array) -> Array:
        return np.asarray((np.sign(x - other) if self.power == 1 else 2 * (x - other)) * grad / self.divisor)

    def formula(self, f: Formula, *inputs: Value) -> str:
        dtype, (x, other, grad) = working(f, *inputs)
        slope = f"op_sign({x} - {other})" if self.power == 1 else f"2 * ({x} - {other})"
        return narrowed(f"{slope} * ({grad} * {f.constant(1 / self.divisor, dtype)})", inputs[0].spec.dtype)


def cross_entropy(
    x: Matrix,
    target: Matrix,
    weight: Matrix | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Matrix:
    """The cross-entropy of logits x, [C] or [N, C, ...], with class indices, [] or [N, ...], or with probabilities.

    `weight`, [C], weighs the classes. An index that is neither a class nor `ignore_index` raises an IndexError
    at the next read or synchronize.

    >>> round(pm.cross_entropy(pm.matrix([[0.0, 0.0]]), pm.matrix([1])).item(), 4)
    0.6931
    """
    arguments.matrices("cross_entropy", x=x, target=target, **({} if weight is None else {"weight": weight}))
    arguments.one_of("cross_entropy", "reduction", reduction, REDUCTIONS)
    if weight is not None and weight.requires_grad and mode.enabled:
        raise ValueError("cross_entropy: weight has no gradient. Pass it detach()ed.")
    ignored = arguments.whole("cross_entropy", "ignore_index", ignore_index)
    smoothing = real("cross_entropy", "label_smoothing", label_smoothing, 0, 1)
    if weight is not None:
        arguments.floats("cross_entropy", weight=weight._spec)
    record = None if target.dtype.kind == "f" else index_record("cross_entropy", x)
    return apply(CrossEntropy(ignored, reduction, smoothing), x, target, *present(weight, record))


@dataclass(frozen=True)
class ClassLoss(Operator):
    """An item's loss is the sum over classes of -share * log_softmax(x).

    Kernels compare an index with each class in turn, and never use it as an address. An index that is no class makes
    its item NaN, and is noted in the error record. The optional inputs are the class weights, then that record.
    """

    ignore_index: int
    reduction: Reduction
    label_smoothing: float
    tolerance = 32

    @staticmethod
    def axis(rank: int) -> int:
        return min(rank - 1, 1)

    def items(self, shape: Shape) -> Shape:
        return tuple(n for axis, n in enumerate(shape) if axis != self.axis(len(shape)))

    def dtype(self, x: Spec, target: Spec, weight: Spec | None = None) -> DType:
        """Check the dtypes and return the result's. Class weights do not widen it."""
        arguments.floats("cross_entropy", weight=weight or x)
        return arguments.floats("cross_entropy", x=x, target=target if target.dtype.kind == "f" else None)

    def terms(self, *inputs: Spec) -> int:
        return inputs[0].size

    def shares(self, x: Array, target: Array, *optional: Array) -> tuple[Array, Any]:
        """Each class's share of each item's loss, and what the sum of the losses is divided by."""
        axis, weight = self.axis(x.ndim), next((one for one in optional if one.dtype.kind == "f"), None)
        classes = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
        weights = 1.0 if weight is None else weight.reshape(classes.shape)
        if target.dtype.kind == "f":
            chance, kept, counted = target, np.ones(()), math.prod(self.items(x.shape))
        else:
            index = np.expand_dims(target, axis).astype(np.int64)
            chance, stray = index == classes, (index < 0) | (index >= classes.size)
            kept = np.where(index == self.ignore_index, 0, np.where(stray, np.nan, 1))
            counted = (chance * weights * (index != self.ignore_index)).sum()
        smoothed = chance * (1 - self.label_smoothing) + self.label_smoothing / classes.size
        return smoothed * weights * kept, np.float64(counted if self.reduction == "mean" else 1)


class _ClassLossCode:
    """The GLSL and the per-item sums that the forward and the backward share."""

    def __init__(self, on: Lowering, contract: ClassLoss, x: View, target: View, optional: Sequence[View]) -> None:
        weight = [view for view in optional if not is_record(view.spec)]
        self.on, self.contract, self.x = on, contract, x
        self.axis, rank = contract.axis(x.spec.rank), x.spec.rank
        self.item_shape = tuple(1 if axis == self.axis else n for axis, n in enumerate(x.shape))
        self.dtype = sum_dtype(x.dtype, target.dtype, *(view.dtype for view in weight))
        self.parameters, self.kind = Parameters(), glsl_type(self.dtype)
        self.indices = {"category": [int(axis == self.axis) for axis in range(rank)]}
        classes, indexed = x.shape[self.axis], target.dtype.kind != "f"
        for record in optional[len(weight) :] if indexed else ():
            coordinates = target.unsqueeze(-1)
            check_indices(on, coordinates, [classes], record, wraps=False, ignored=contract.ignore_index)
        (top,) = on.run(Max((self.axis,), True), x)
        self.reads = {"x": x, "top": top, "target": self.per_item(target) if indexed else target}
        for view in weight:
            self.reads["weight"] = view.restride(
                (classes, *[1] * (rank - self.axis - 1)), view.strides * (rank - self.axis)
            )
        factor = f"{self.kind}({'weight' if weight else 1})"
        chance = f"{self.kind}({'to_int64(target) == uvec2(category, 0)' if indexed else 'target'})"
        sure = self.parameters.add("sure", 1 - contract.label_smoothing, self.kind)
        spread = self.parameters.add("spread", contract.label_smoothing / classes, self.kind)
        self.share = f"({factor} * ({chance} * {sure} + {spread}))"
        self.ignored, self.counted = "false", f"{self.kind}(category == 0)"
        self.term = f"op_mul({self.share}, {self.kind}(top) - x)"
        if indexed:
            self.ignored = f"(to_int64(target) == {self.parameters.add('ignored', contract.ignore_index, 'uvec2')})"
            stray = f"to_int64(target).y != 0 || to_int64(target).x >= {self.parameters.add('classes', classes)}"
            self.share = f"({self.ignored} ? 0 : {stray} ? {self.kind}(NAN) : {self.share})"
            self.counted = f"({self.ignored} ? 0 : {chance} * {factor})"
            # A class with no share may have a logit of -infinity.
            self.term = f"(op_equal({self.share}, {self.kind}(0)) ? 0 : {self.share} * (top - x))"

    def per_item(self, view: View) -> View:
        """View a tensor of items with an axis of size 1 where x has its classes."""
        return view.restride(self.item_shape, (*view.strides[: self.axis], 0, *view.strides[self.axis :]))

    def scratch(self) -> View:
        return self.on.scratch(self.x.spec.like(self.item_shape, self.dtype))

    def sum_classes(self, finish: str, writes: dict[str, View], **terms: str) -> None:
        """Sum over the classes, and run `finish`. Besides the given terms, it sees `whole`, the sum of exp(x - top),
        `mass`, that of the shares, and `tally`, that of what a mean divides by."""
        terms |= {"whole": f"op_exp({self.kind}(x) - top)", "mass": self.share, "tally": self.counted}
        reduce_elements(
            self.on,
            self.x.shape,
            [self.axis],
            {name: Total("add", term, self.dtype) for name, term in terms.items()},
            finish,
            reads=self.reads,
            writes=writes,
            parameters=self.parameters,
            indices=self.indices,
        )

    def sum_items(self, finish: str, y: View, **reads: View) -> None:
        """Sum each of `reads` over the items, and run `finish`, which sees each sum as "all" followed by its name."""
        totals = {f"all{name}": Total("add", name, self.dtype) for name in reads}
        rank = len(self.item_shape)
        writes = {"y": y.broadcast((1,) * rank)}
        reduce_elements(self.on, self.item_shape, range(rank), totals, finish, reads=reads, writes=writes)


class CrossEntropy(ClassLoss, name="cross_entropy"):
    saves, survives_writes = (0, 1, 2, 3), True

    def infer(self, x: Spec, target: Spec, weight: Spec | None = None, record: Spec | None = None) -> Spec:
        require_record(self.name, record)
        weight = None if weight is not None and record is None and is_record(weight) else weight
        dtype = self.dtype(x, target, weight)
        if not x.rank or not x.shape[self.axis(x.rank)]:
            raise ValueError(f"cross_entropy: x must be [C] or [N, C, ...] with at least one class, not {x.shape}")
        items, classes = self.items(x.shape), x.shape[self.axis(x.rank)]
        if target.dtype.kind == "b" or target.shape != (x.shape if target.dtype.kind == "f" else items):
            raise ValueError(
                f"cross_entropy: target is {target.dtype}{list(target.shape)}, but x {x.shape} needs class indices "
                f"of shape {items} in an integer dtype, or probabilities of shape {x.shape} in a float dtype"
            )
        if weight is not None and weight.shape != (classes,):
            raise ValueError(f"cross_entropy: weight has shape {weight.shape}, but x {x.shape} needs ({classes},)")
        if target.dtype.kind == "f" and self.ignore_index >= 0:
            raise ValueError(f"cross_entropy: ignore_index={self.ignore_index} needs class indices, not probabilities")
        require_fits("cross_entropy: ignore_index", self.ignore_index, INT64)
        return Spec.dense(items if self.reduction == "none" else (), dtype)

    def reference(self, x: Array, target: Array, *optional: Array) -> Array:
        (shares, divisor), axis = self.shares(x, target, *optional), self.axis(x.ndim)
        terms = -shares * log_softmax_reference(x, (axis,))
        if target.dtype.kind != "f":
            spoilt = np.isnan(log_softmax_reference(x, (axis,))) & np.expand_dims(target != self.ignore_index, axis)
            terms = np.where((shares == 0) & ~spoilt, 0, terms)
        return np.asarray(terms.sum(axis) if self.reduction == "none" else terms.sum() / divisor)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        (shares, divisor), axis = self.shares(*inputs), self.axis(inputs[0].ndim)
        sizes = finite(np.abs(shares) * (1 - finite(log_softmax_reference(inputs[0], (axis,)))))
        return [sizes.sum(axis) if self.reduction == "none" else np.asarray(sizes.sum() / abs(divisor))]

    def lower(self, on: Lowering, x: View, target: View, *rest: View) -> None:
        *optional, y = rest
        code = _ClassLossCode(on, self, x, target, optional)
        loss, count = code.per_item(y) if self.reduction == "none" else code.scratch(), code.scratch()
        finish = "loss = VALUE(loss)(skipped > 0 ? 0 : gap + mass * op_log(whole)); count = tally;"
        code.sum_classes(finish, {"loss": loss, "count": count}, gap=code.term, skipped=f"{code.kind}({code.ignored})")
        if self.reduction != "none":
            total = "op_div(allloss, allcount)" if self.reduction == "mean" else "allloss"
            code.sum_items(f"y = VALUE(y)({total});", y, loss=loss, count=count)

    def backward(self, node: Node) -> list[Matrix | None]:
        x, target, *optional = (node.input(i) for i in range(len(node.specs)))
        dx = dtarget = None
        if node.needs[0]:
            dx = apply(CrossEntropyBackward(**self.attributes), x, target, node.grad, *optional)
        if node.needs[1]:
            axis, items = self.axis(x.ndim), math.prod(self.items(x.shape))
            grad = node.grad.unsqueeze(axis) if self.reduction == "none" else node.grad
            dtarget = log_softmax(x.astype(sum_dtype(grad.dtype)), axis) * grad
            dtarget = dtarget * ((self.label_smoothing - 1) / (max(items, 1) if self.reduction == "mean" else 1))
            for factor in optional:  # probabilities have no error record
                dtarget = dtarget * factor.reshape(-1, *[1] * (x.ndim - axis - 1))
        return [dx, dtarget]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        weight = constant(5, low=0.5)
        yield Sample(cross_entropy, draw(6, 100, low=300, high=310), draw(6, dtype="int64", low=0, high=99))
        classes = draw(2, 3, 4, dtype="int64", low=0, high=4)
        yield Sample(cross_entropy, image(2, 5, 3, 4), classes, weight, ignore_index=2, label_smoothing=0.1)
        yield Sample(cross_entropy, draw(3, 5), draw(3, 5, low=0, high=1), weight, reduction="none")
        yield BadSample(ValueError, r"indices of shape \(3,\)", cross_entropy, draw(3, 5), draw(3))
        yield BadSample(ValueError, r"needs \(4,\)", cross_entropy, draw(3, 4), draw(3, 4), weight)
        yield BadSample(ValueError, "from 0 to 1", cross_entropy, draw(3, 4), draw(3, 4), label_smoothing=2)
        yield BadSample(ValueError, "needs class indices", cross_entropy, draw(3, 4), draw(3, 4), ignore_index=1)


class CrossEntropyBackward(ClassLoss, name="cross_entropy_backward"):
    def infer(self, x: Spec, *others: Spec) -> Spec:
        return x.like()

    def _terms(self, x: Array, target: Array, grad: Array, *optional: Array) -> tuple[Array, Array]:
        (shares, divisor), axis = self.shares(x, target, *optional), self.axis(x.ndim)
        factor = (np.expand_dims(grad, axis) if self.reduction == "none" else grad) / divisor
        pushed = np.exp(log_softmax_reference(x, (axis,))) * shares.sum(axis, keepdims=True)
        kept = target.dtype.kind == "f" or np.expand_dims(target != self.ignore_index, axis)
        return np.where(kept, pushed * factor, 0), np.where(kept, shares * factor, 0)

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(np.subtract(*self._terms(*inputs)))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [np.asarray(max(np.abs(finite(term)).max(initial=0) for term in self._terms(*inputs)))]

    def lower(self, on: Lowering, x: View, target: View, grad: View, *rest: View) -> None:
        *optional, dx = rest
        code = _ClassLossCode(on, self, x, target, optional)
        ratio, count = code.scratch(), code.scratch()
        code.sum_classes("ratio = op_div(mass, whole); count = tally;", {"ratio": ratio, "count": count})
        reads = code.reads | {"ratio": ratio, "grad": code.per_item(grad) if self.reduction == "none" else grad}
        factor = "grad"
        if self.reduction == "mean":
            reads["divisor"], factor = on.scratch(Spec.dense((), code.dtype)), f"op_div({code.kind}(grad), divisor)"
            code.sum_items("y = allcount;", reads["divisor"], count=count)
        slope = f"(op_exp({code.kind}(x) - top) * ratio - {code.share}) * {factor}"
        body = f"dx = VALUE(dx)({code.ignored} ? 0 : {slope});"
        map_elements(on, body, reads=reads, writes={"dx": dx}, parameters=code.parameters, indices=code.indices)
