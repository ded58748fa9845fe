"""Einstein summation, as views, sums and matrix products, and the product of integers that it needs."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter, mul
from typing import NamedTuple

import numpy as np

from pumice.engine.ir.sizes import all_same, hint
from pumice.engine.ir.spec import INT64, Array, Shape, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.reducing import Total, reduce_elements
from pumice.ml.operator import Operator, apply
from pumice.ml.ops import products
from pumice.ml.samples import BadSample, Sample, draw

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Operand(NamedTuple):
    """A value of the plan, which is made from shapes alone and serves every call with those shapes."""

    compute: Callable[[Sequence[Matrix]], Matrix]  # from einsum's operands
    shape: Shape
    labels: list[str]  # a letter for each axis; an axis under the ellipsis has its distance from the ellipsis's end

    def then(self, step: Callable[[Matrix], Matrix], shape: Sequence[int], labels: list[str]) -> _Operand:
        return _Operand(lambda operands: step(self.compute(operands)), tuple(shape), labels)

    def permuted(self, axes: Sequence[int]) -> _Operand:
        if list(axes) == sorted(axes):
            return self
        return self.then(lambda x: x.permute(axes), [self.shape[a] for a in axes], [self.labels[a] for a in axes])

    def reshaped(self, shape: Sequence[int], labels: list[str]) -> _Operand:
        if all_same(shape, self.shape):
            return self._replace(labels=labels)
        return self.then(lambda x: x.reshape(shape), shape, labels)

    def arranged(self, *groups: Sequence[str]) -> _Operand:
        """Permute and reshape to one axis for each group of labels. A group that the operand lacks gets size 1."""
        axes = [[self.labels.index(label) for label in group if label in self.labels] for group in groups]
        shape = tuple(math.prod(self.shape[axis] for axis in group) for group in axes)
        return self.permuted(tuple(axis for group in axes for axis in group)).reshaped(
            shape, list(map("".join, groups))
        )

    def summed_to(self, wanted: Sequence[str]) -> _Operand:
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        kept = {label: n for label, n in zip(self.labels, self.shape, strict=True) if label in wanted}
        return self.then(lambda x: x.sum(axes), list(kept.values()), list(kept)) if axes else self

    def diagonal(self, pair: tuple[int, int]) -> _Operand:
        moved = self.permuted((*(axis for axis in range(len(self.shape)) if axis not in pair), *pair))
        return moved.then(lambda x: x.flatten(-2)[..., :: x.shape[-1] + 1], moved.shape[:-1], moved.labels[:-1])


def parse(equation: str, count: int) -> tuple[list[str], str]:
    """The terms of the `count` operands, and the result's."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms, letters = left.split(","), left.replace(",", "").replace(".", "")
    if not all(_TERM.fullmatch(term) for term in (*terms, result)):
        raise ValueError(f"einsum: each term of {equation!r} must be letters with at most one '...', as in 'ij,jk->ik'")
    if len(terms) != count:
        raise ValueError(f"einsum: {equation!r} has {len(terms)} terms, but there are {count} operands")
    if any(letter not in letters or result.count(letter) > 1 for letter in result.replace(".", "")):
        raise ValueError(f"einsum: each letter of the result of {equation!r} must come once, and be in an operand")
    return terms, result if arrow else "..." + "".join(sorted(one for one in letters if letters.count(one) == 1))


def _labels(term: str, dotted: int) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *(str(n) for n in range(dotted if dots else 0, 0, -1)), *after]


def einsum(equation: str, *operands: Matrix) -> Matrix:
    """Sums of products of the operands, whose axes `equation` names with letters and "...".

    Operands are multiplied two at a time, the pair with the smallest result first.

    >>> pm.einsum("ij,j->i", pm.matrix([[1.0, 2.0], [3.0, 4.0]]), pm.matrix([1.0, 1.0])).tolist()
    [3.0, 7.0]
    """
    if not isinstance(equation, str):
        raise TypeError(f"einsum: equation must be a string such as 'ij,jk->ik', not {type(equation).__name__}")
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    arguments.matrices("einsum", **{f"operands[{i}]": x for i, x in enumerate(operands)})
    return _plan(tuple([x._spec for x in operands]), equation).compute(operands)


@arguments.remembered
def _plan(specs: tuple[Spec, ...], equation: str) -> _Operand:
    terms, result = parse(equation, len(specs))
    dotted = [x.rank - len(term.replace(".", "")) for term, x in zip(terms, specs, strict=True)]
    given = [_Operand(itemgetter(i), x.shape, _labels(terms[i], dotted[i])) for i, x in enumerate(specs)]
    sizes, wanted = _sizes(equation, given), _labels(result, max(dotted))
    left = [_simplified(one, sizes) for one in given]

    def outside(pair: tuple[int, int]) -> list[str]:
        return [*wanted, *(label for i, one in enumerate(left) if i not in pair for label in one.labels)]

    def result_size(pair: tuple[int, int]) -> int:
        return math.prod(
            hint(sizes[label]) for label in {*left[pair[0]].labels, *left[pair[1]].labels} & {*outside(pair)}
        )

    while len(left) > 1:
        pair = min(itertools.combinations(range(len(left)), 2), key=result_size)
        product = _product(left[pair[0]], left[pair[1]], outside(pair), sizes)
        left = [product, *(one for i, one in enumerate(left) if i not in pair)]
    last = left[0].summed_to(wanted).arranged(*([label] for label in wanted))
    is_given = any(last.compute is one.compute for one in given)  # then the result is still a view of its own
    return last.then(lambda x: x.reshape(x.shape), last.shape, wanted) if is_given else last


def _sizes(equation: str, operands: Sequence[_Operand]) -> dict[str, int]:
    """The size of each label. A size of 1 broadcasts between operands, but not within one."""
    sizes: dict[str, int] = {}
    for i, x in enumerate(operands):
        if len(labels := x.labels) != len(x.shape):
            raise ValueError(f"einsum: {equation!r} names {len(labels)} axes of operands[{i}], which is {x.shape}")
        for label, n in zip(labels, x.shape, strict=True):
            known = sizes.setdefault(label, n)
            if x.shape[labels.index(label)] != n or (known != n and 1 not in (known, n)):
                axis = repr(label) if label.isalpha() else "an axis under '...'"
                raise ValueError(
                    f"einsum: in {equation!r}, {axis} has size {known}, but {n} in operands[{i}] {x.shape}"
                )
            sizes[label] = n if known == 1 else known
    return sizes


def _simplified(x: _Operand, sizes: dict[str, int]) -> _Operand:
    """Take the diagonal for each label that comes twice, and drop the axes that are broadcast."""
    while twice := [axis for axis, label in enumerate(x.labels) if label in x.labels[:axis]]:
        x = x.diagonal((x.labels.index(x.labels[twice[0]]), twice[0]))
    kept = [axis for axis, label in enumerate(x.labels) if x.shape[axis] == sizes[label]]
    return x.reshaped([x.shape[axis] for axis in kept], [x.labels[axis] for axis in kept])


def _product(a: _Operand, b: _Operand, wanted: Sequence[str], sizes: dict[str, int]) -> _Operand:
    a, b = a.summed_to([*wanted, *b.labels]), b.summed_to([*wanted, *a.labels])
    batch, inner = ([one for one in a.labels if one in b.labels and (one in wanted) == kept] for kept in (True, False))
    rows, columns = ([one for one in own.labels if one not in other.labels] for own, other in ((a, b), (b, a)))
    labels = [*batch, *rows, *columns]
    multiply: Callable[[Matrix, Matrix], Matrix]
    if inner:
        each = [[label] for label in batch]
        a, b, multiply = a.arranged(*each, rows, inner), b.arranged(*each, inner, columns), any_matmul
        shape = (*a.shape[:-1], b.shape[-1])
    else:
        each = [[label] for label in labels]
        a, b, multiply, shape = a.arranged(*each), b.arranged(*each), mul, tuple(sizes[label] for label in labels)
    y = _Operand(lambda operands: multiply(a.compute(operands), b.compute(operands)), shape, labels)
    return y.reshaped(tuple(sizes[label] for label in labels), labels)


def any_matmul(a: Matrix, b: Matrix) -> Matrix:
    """A matmul that takes integers too."""
    dtype = arguments.promote([a.dtype, b.dtype])
    if dtype.kind == "f" or not (a.ndim and b.ndim):
        return products.matmul(*(x if x.dtype.kind == "f" else x.astype(dtype) for x in (a, b)))
    y = apply(Int64Matmul(), a.unsqueeze(0) if a.ndim == 1 else a, b.unsqueeze(1) if b.ndim == 1 else b)
    return y.squeeze([axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]).astype(dtype)


class Int64Matmul(Operator, name="int64_matmul"):
    """The exact product of integer matrices, as int64."""

    def infer(self, a: Spec, b: Spec) -> Spec:
        if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2] or "f" in (a.dtype.kind, b.dtype.kind):
            raise ValueError(f"matmul: a {a} must have as many columns as b {b} has rows, and both must be integers")
        batch = arguments.broadcast_shape("matmul", a.shape[:-2], b.shape[:-2])
        return Spec.dense((*batch, a.shape[-2], b.shape[-1]), INT64)

    def terms(self, *inputs: Spec) -> int:
        return inputs[0].shape[-1]

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(a.astype(np.int64) @ b.astype(np.int64))

    def lower(self, on: Lowering, a: View, b: View, y: View) -> None:
        shape = (*y.shape[:-1], a.shape[-1], y.shape[-1])
        reads = {"b": b.unsqueeze(-3), "a": a.unsqueeze(-1)}
        totals = {"total": Total("add", "op_mul(to_int64(a), to_int64(b))", INT64)}
        reduce_elements(on, shape, [len(shape) - 2], totals, "y = total;", reads=reads, writes={"y": y.unsqueeze(-2)})

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        whole, full = {"dtype": "int64", "low": -(2**20), "high": 2**20}, {"dtype": "float32"}
        yield Sample(einsum, "bij,jk", draw(2, 3, 5, **whole), draw(5, 4, **whole))
        yield Sample(einsum, "bhqd,bhkd->bhqk", draw(2, 3, 4, 8), draw(2, 1, 5, 8))
        yield Sample(einsum, "...ii,j,...jk->k...", draw(2, 3, 3, **full), draw(4, **full), draw(5, 1, 4, 2, **full))
        yield BadSample(ValueError, "has 2 terms", einsum, "ij,jk", draw(2, 3))
        yield BadSample(ValueError, "'j' has size 3, but 4", einsum, "ij,jk", draw(2, 3), draw(4, 2))
        yield BadSample(ValueError, "names 1 axes", einsum, "i", draw(2, 3))
        yield BadSample(ValueError, "be in an operand", einsum, "i->j", draw(2))
        yield BadSample(ValueError, "must be letters", einsum, "i..", draw(2))
