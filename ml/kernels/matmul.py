"""Lowers batches of matrix products to kernels that read both operands where they lie.

shaders/matmul/matmul_problem.glsl states the problem, and matmul_tiles.py chooses the kernel.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from pumice.engine.ir.sizes import all_same, are_known, divides, hint
from pumice.engine.ir.spec import FLOAT16, FLOAT64, Spec, round_up, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.binding_packing import MAX_TENSORS
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels import gemm, mapping, matmul_tiles, quantized
from pumice.ml.kernels.codegen import Walk
from pumice.ml.kernels.convolving import Geometry
from pumice.ml.kernels.formula import Epilogue, Store
from pumice.ml.kernels.matmul_tiles import Product, Streaming
from pumice.ml.kernels.tiles import Problem, Tiling

_BATCH_AXES = 3  # that the kernels can walk


class Operand(NamedTuple):
    """What a dispatch needs in order to read one side of a product."""

    reads: dict[str, View]
    defines: dict[str, Any]
    push: dict[str, Any]


def multiply(on: Lowering, a: View, b: View, y: View, epilogue: Epilogue) -> None:
    """y = a @ b. The axes before the last two broadcast, and b may have fewer."""
    depth, columns = b.shape[-2:]
    if not depth:  # the kernels need something to read
        a, b = (on.scratch(Spec.dense((1, n), x.dtype)) for x, n in ((a, 1), (b, columns)))
        for zeros in (a, b):
            mapping.fill_zero(on, zeros)
        depth = 1
    store, full = epilogue.generate(y.spec, -1), (*y.shape[:-1], depth)
    # Entries of the batch that share their b, as the queries of one key head do, are rows of one product.
    b = b.broadcast((*y.shape[:-2], depth, columns))
    kept = max((axis + 1 for axis, stride in enumerate(b.strides[:-2]) if stride), default=0)
    batch, rows = y.shape[:kept], math.prod(y.shape[kept:-1])
    a = _reshaped(on, a.broadcast(full), (*batch, rows, depth))
    b = b.restride((*batch, depth, columns), (*b.strides[:kept], *b.strides[-2:]))
    y = _reshaped(on, y, (count := math.prod(batch), rows, columns))
    if len(_batch_walk(a, b).sizes) > _BATCH_AXES:
        a, b = (_reshaped(on, x, (count, *x.shape[-2:])) for x in (a, b))
    a_axis, b_axis = _line_axis(a, -1), _line_axis(b, -2)
    product = Product(
        _problem(a, y, store, b.dtype == FLOAT16, FLOAT64 in (a.dtype, b.dtype)),
        b_bits=8 * b.dtype.itemsize,
        b_along_depth=b_axis == -2,
        is_aligned=_is_plane(on, a, a_axis) and _is_plane(on, b, b_axis) and _fits_one_binding(on, y),
        is_worth_packing=not kept and are_known(b.shape) and not _has_runs(b, b_axis, 16 // b.dtype.itemsize),
    )
    way = matmul_tiles.choose(on, product)
    if isinstance(way, str):
        _as_convolution(on, *(_reshaped(on, x, (1, count, 1, *x.shape[-2:])) for x in (a, b, y)), store)
        return

    def right(run: int) -> Operand:
        reads, defines, push = _operand("b", b, b_axis, run)
        walk = _batch_walk(a, b)
        axes = {"batch": walk.sizes[:-1], "a_batch": walk.strides["a"], "b_batch": walk.strides["b"]}
        for name, values in axes.items():
            push[name] = (*(n % 2**32 for n in values), *[0] * (_BATCH_AXES - len(walk.sizes)))
        return Operand(reads, {**defines, "BATCH_AXES": len(walk.sizes)}, push)

    _dispatch(on, product, way, a, right, y, store)


def multiply_quantized(
    on: Lowering, a: View, weights: quantized.Weights, y: View, epilogue: Epilogue, transposed: bool
) -> None:
    """y = a @ weights.T if `transposed`, and otherwise a @ weights."""
    store, rows = epilogue.generate(y.spec, -1), math.prod(y.shape[:-1])
    a, y = _reshaped(on, a, (rows, a.shape[-1])), _reshaped(on, y, (1, rows, y.shape[-1]))
    right = Operand(*quantized.bound(on, weights))
    dtypes = [view.dtype for view in (a, *right.reads.values())]
    problem = _problem(a, y, store, weights.scales.dtype == FLOAT16, FLOAT64 in dtypes)
    product = Product(problem, weights.bits, b_along_depth=transposed)
    way = matmul_tiles.choose(on, product)
    assert not isinstance(way, str), "a convolution cannot read quantized weights"
    _dispatch(on, product, way, a, lambda run: right, y, store)


def _reshaped(on: Lowering, x: View, shape: tuple[int, ...]) -> View:
    """Through a copy if need be."""
    if (view := x.reshape(shape)) is None:
        mapping.copy(on, x, copy := on.scratch(Spec.dense(x.shape, x.dtype)))
        return _reshaped(on, copy, shape)
    return view


def _batch_walk(a: View, b: View) -> Walk:
    return Walk.over("product", a.shape, range(a.spec.rank - 2), {"a": a.strides, "b": b.strides})


def _problem(a: View, y: View, store: Store, b_is_half: bool, reads_float64: bool) -> Problem:
    count, rows, columns = y.shape
    itemsize = 8 if reads_float64 else sum_dtype(y.dtype).itemsize
    halves = a.dtype == FLOAT16 and b_is_half and itemsize == 4
    residual = any(sum(map(bool, view.strides)) > 1 for view in store.reads.values())
    return Problem(rows, columns, a.shape[-1], count, itemsize, halves, residual=halves and residual)


def _line_axis(x: View, depth_axis: int) -> int:
    """Which of the last two axes has its values closer together."""
    along, across = (abs(hint(x.strides[axis])) or math.inf for axis in (depth_axis, -3 - depth_axis))
    return depth_axis if along <= across else -3 - depth_axis


def _has_runs(x: View, axis: int, run: int) -> bool:
    """Whether every line along the axis starts with that many adjoining, aligned values. Its length may be any."""
    others = (stride for i, stride in enumerate(x.strides) if i != axis % x.spec.rank)
    return all_same([x.strides[axis]], [1]) and all(divides(run, n) for n in (x.spec.offset, x.spec.low, *others))


def _fits_one_binding(on: Lowering, x: View) -> bool:
    limits = on.device.limits
    return limits.bindings >= MAX_TENSORS and x.spec.extent + on.red_zone + 4 <= limits.binding_range


def _is_plane(on: Lowering, x: View, axis: int) -> bool:
    """Whether matmul_workgroup.comp can read it."""
    return (
        matmul_tiles.WORKGROUP_FEATURE in on.device.features
        and x.spec.is_aligned(8, axis)
        and x.strides[-3 - axis] >= x.shape[axis]
        and x.spec.offset == x.spec.low
        and _fits_one_binding(on, x)
    )


def _operand(name: str, x: View, axis: int, run: int) -> Operand:
    """Read as lines along that axis, `run` values at a time."""
    defines = {
        "CHUNKED": _has_runs(x, axis, run if x.dtype == FLOAT16 else 4),
        "RAGGED": not divides(run, x.shape[axis]),
        "HALVES": x.dtype == FLOAT16,
    }
    push = {"origin": x.spec.offset - x.spec.low, "pitch": x.strides[-3 - axis], "step": x.strides[axis]}
    return Operand(
        {name: x},
        {f"{name}_{key}": value for key, value in defines.items()},
        {f"{name}_{key}": value % 2**32 for key, value in push.items()},
    )


def _dispatch(
    on: Lowering,
    product: Product,
    way: Streaming | Tiling,
    a: View,
    read_b: Callable[[int], Operand],
    y: View,
    store: Store,
) -> None:
    device, problem = on.device, product.problem
    splits, a_axis, subgroup = way.splits(problem, device), _line_axis(a, -1), 0
    if isinstance(way, Streaming):
        kernel, run, a_axis, defines = "matmul_streaming", way.run, -1, way.defines(product, device)
    else:
        tile = way.tile
        kernel = "matmul_workgroup" if tile.core == "workgroup" else f"gemm_{tile.core}"
        run, defines = 8 if tile.is_cooperative else 4, tile.defines(device, None)
        subgroup = device.subgroup if tile.is_cooperative else 0
    left, right = _operand("a", a, a_axis, run), read_b(run)
    sizes = {
        "rows": problem.rows,
        "columns": problem.columns,
        "depth": problem.depth,
        "products": problem.count,
        "splits": splits,
        "split_depth": way.split_depth(problem, device),
    }
    push = {**sizes, "y_product": y.strides[0], "y_pitch": y.strides[1]}
    common = {"MATMUL": 1, "Y_LANES": 4 if y.spec.is_aligned(4, -1) else 1}
    defines = {**common, **defines, **left.defines, **right.defines}
    defines |= {"A_ALONG_DEPTH": a_axis == -1, "B_ALONG_DEPTH": product.b_along_depth}
    is_split = problem.depth > sizes["split_depth"]
    if is_split:
        shape = splits, problem.count, problem.rows, round_up(problem.columns, 4)
        target = on.scratch(Spec.dense(shape, FLOAT64 if problem.itemsize == 8 else sum_dtype()))
        writes, own = {"partial": target}, Store()
    else:
        writes, own, target, push["splits"] = {"y": y}, store, y, 1
    if kernel == "matmul_workgroup":
        is_aligned = target.spec.is_aligned(8, -1) and divides(8, problem.columns)
        defines |= {"Y_LANES": 1, "RESULT_RUN": 8 if is_aligned else 1, "RESULT_BYTES": target.dtype.itemsize}
    on.dispatch(
        kernel,
        reads={**left.reads, **right.reads, **own.reads},
        writes=writes,
        push={**push, **left.push, **right.push},
        groups=way.tiles(problem) * push["splits"],
        defines=defines,
        generated=own.generated,
        subgroup=subgroup,
    )
    if is_split:
        on.dispatch(
            "gemm_finish",
            reads={"partial": target, **store.reads},
            writes={"y": y},
            push=push,
            threads=math.prod(shape[1:]) // 4,
            defines={**common, "ROWS_ADJOIN": 0, "THREADS": 128},
            generated=store.generated,
        )


def _as_convolution(on: Lowering, a: View, b: View, y: View, store: Store) -> None:
    """A 1×1 convolution with a group for each product, which may pack b. Each is [1, count, 1, rows, columns]."""
    if a.strides[3] == 1 and a.shape[4] > 1 and not store.generated:  # a is transposed, as in a weight's gradient
        x, dy, dw = a.permute((0, 1, 3, 2, 4)), b.permute((0, 1, 4, 2, 3)), y.permute((1, 4, 3, 0, 2))
        gemm.weight_gradient(on, x, dy, dw, Geometry())
    else:
        x, w, out = a.permute((0, 1, 4, 2, 3)), b.permute((1, 4, 3, 0, 2)), y.permute((0, 1, 4, 2, 3))
        gemm.convolve(on, x, w, out, Geometry(), store, shared_channels=True)
