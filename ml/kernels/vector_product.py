"""Lowers the product of one row to shaders/matmul/vector_product.comp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pumice.engine.ir.spec import FLOAT16, FLOAT64, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels import mapping, quantized
from pumice.ml.kernels.formula import Epilogue

RUN = 8  # values that one load moves. The depth, the columns and half a rotary head are multiples of it.
_MOST_LOADS = 24  # of weights, that an invocation has in flight


class Side(NamedTuple):
    weight: Sequence[View]  # [columns, depth] of floats, or as quantized.Weights
    bias: View | None


class Problem(NamedTuple):
    x: View
    norm: int  # 1 for RMS norm, 2 for layer norm
    eps: float
    affine: Sequence[View]
    sides: Sequence[Side]
    gate: str  # GLSL in `v`, if there are two sides
    angles: Sequence[View]  # [2, half a head]


class Tiling(NamedTuple):
    threads: int
    parts: int  # invocations that share out the depth
    own_columns: int

    def __str__(self) -> str:
        return f"{self.threads // self.parts}x{self.parts}x{self.own_columns}"


def _tilings(on: Lowering, columns: int, depth: int, sides: int, along_depth: bool, itemsize: int) -> list[Tiling]:
    """The first is the widest tile that still gives each compute unit two workgroups, or else the narrowest."""
    limits, found = on.device.limits, []
    for threads in (256, 128, 64):
        if along_depth:
            parts = min(32 if depth <= 1024 else 64 if depth <= 2048 else 128, threads // 2)
            found = [Tiling(threads, threads // 2, 1), *(Tiling(threads, parts, own) for own in (1, 2, 4))]
            found = found[depth <= 512 :]
        else:
            found = [Tiling(threads, threads // slots, RUN) for slots in (2, 4, 8) if threads // slots >= 2 * RUN]
        if threads <= limits.invocations and threads * (sides * RUN + 4) * itemsize <= limits.shared_memory:
            break
    found = list(dict.fromkeys(found))
    full = [one for one in found if columns * one.parts >= 2 * on.device.units * one.threads * one.own_columns]
    best = full[-1] if full else found[0]
    return [best, *(one for one in found if one != best)]


def _aligned(on: Lowering, x: View, axis: int = -1, run: int = RUN) -> View:
    """With adjoining values along the axis, and no negative stride."""
    is_aligned = x.spec.is_aligned(run, axis) or x.spec.size == 1
    if not (is_aligned and all(stride >= 0 for stride in x.strides)):
        order = sorted(range(x.spec.rank), key=lambda other: other == axis % x.spec.rank)
        mapping.copy(on, x, x := on.scratch(Spec.dense(x.shape, x.dtype, order)))
    return x


def multiply(on: Lowering, problem: Problem, y: View, epilogue: Epilogue) -> None:
    """y is contiguous."""
    first, depth, store = problem.sides[0].weight[0], problem.x.spec.size, epilogue.generate(y.spec, -1)
    along_depth = len(problem.sides[0].weight) > 1 or first.strides[0] != 1
    vectors = dict(zip(("x", "gamma", "beta"), (problem.x, *problem.affine), strict=False))
    reads = {name: _aligned(on, view) for name, view in vectors.items()}
    defines: dict[str, Any] = {"DEPTH": depth, "NORM": problem.norm, "ALONG_DEPTH": along_depth}
    push = dict.fromkeys(("pitch", "up_pitch", "blocks", "block_shift", "cosines_pitch", "sines_pitch"), 0)
    for prefix, (weight, bias) in zip(("", "up_"), problem.sides, strict=False):
        if len(weight) > 1:
            tensors, more, numbers = quantized.bound(on, quantized.Weights(*weight))
            defines, push = defines | more, push | numbers
        else:
            tensors = {"w": _aligned(on, weight[0], along_depth)}
            push[f"{prefix}pitch"] = tensors["w"].strides[not along_depth]
        tensors |= {} if bias is None else {"offsets": _aligned(on, bias, run=1)}
        reads |= {prefix + name: view for name, view in tensors.items()}
    for name, view in zip(("cosines", "sines"), problem.angles, strict=False):
        reads[name] = view = _aligned(on, view, run=1)
        push[f"{name}_pitch"], defines["HALF_HEAD"] = view.strides[0], view.shape[1]
    defines |= {f"{name}_HALVES": view.dtype == FLOAT16 for name, view in reads.items() if view.dtype.kind == "f"}

    columns, sides = y.spec.size // (2 if problem.angles else 1), 2 if problem.angles else len(problem.sides)
    itemsize = 8 if any(view.dtype == FLOAT64 for view in (y, *reads.values())) else 4
    key = columns, depth, sides, along_depth, defines.get("BITS", 8 * first.dtype.itemsize)
    tiling = on.choose("vector_product", key, _tilings(on, columns, depth, sides, along_depth, itemsize))
    turns = ceil_divide(depth, tiling.parts * (RUN if along_depth else 1))
    rounds = ceil_divide(turns * sides * (tiling.own_columns if along_depth else 1), _MOST_LOADS)
    defines |= {"THREADS": tiling.threads, "PARTS": tiling.parts, "TN": tiling.own_columns, "SIDES": sides}
    on.dispatch(
        "vector_product",
        reads=reads | store.reads,
        writes={"y": y},
        push={**push, "columns": columns, "eps": problem.eps},
        groups=ceil_divide(columns, tiling.threads // tiling.parts * tiling.own_columns),
        defines={**defines, "AT_ONCE": ceil_divide(turns, rounds)},
        generated=store.generated + (f"#define GATE(v) {problem.gate}\n" if problem.gate else ""),
    )
