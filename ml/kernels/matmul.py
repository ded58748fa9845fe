"""Lowers batches of matrix products to kernels that read both operands where they lie.

shaders/matmul/matmul_problem.glsl states the problem, and matmul_tiles.py chooses the kernel.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pumice.engine.ir.sizes import all_same, are_known, divides, hint
from pumice.engine.ir.spec import FLOAT16, FLOAT64, Spec, ceil_divide, round_up, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.binding_packing import MAX_TENSORS, can_bind
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels import gemm, mapping, matmul_tiles, quantized
from pumice.ml.kernels.codegen import Parameters, Walk, origin
from pumice.ml.kernels.convolving import Geometry
from pumice.ml.kernels.formula import Epilogue, Store
from pumice.ml.kernels.matmul_tiles import Product, Streaming
from pumice.ml.kernels.tiles import GemmProblem, GemmTiling, SlicedTile

_BATCH_AXES = 3  # that the kernels can walk
# An operand that cannot be read in vectors is first copied into one that can, if the product has this many
# multiplications, and this many for each value of the operand.
_LEAST_PADDED_WORK, _LEAST_PADDED_USES = 1 << 26, 256
_MOST_UNSTACKED_ROWS = 2048
_LEAST_WARMED = 1 << 18  # values of B. Fewer arrive with the first steps anyway.
_ORDINALS = "first", "second", "third"
MOST_SIBLINGS = len(_ORDINALS)


class Operand(NamedTuple):
    """What a dispatch needs in order to read one side of a product."""

    reads: dict[str, View]
    defines: dict[str, Any]
    push: dict[str, Any]


class Result(NamedTuple):
    """Where the sums go: so many matrices with the product's rows, and at most so many columns."""

    products: int
    columns: int
    writes: dict[str, View]
    store: Store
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
    problem = _problem(a, y, store, b.dtype == FLOAT16, FLOAT64 in (a.dtype, b.dtype))
    is_weight = not kept and are_known(b.shape)  # or it looks like one, so a padded copy may serve many launches
    pads_a = _is_worth_padding(on, problem, a, a_axis, columns)
    pads_b = _is_worth_padding(on, problem, b, b_axis, math.inf if is_weight else rows)
    is_aligned = (
        matmul_tiles.WORKGROUP_FEATURE in on.device.features
        and (pads_a or _is_plane(a, a_axis))
        and (pads_b or _is_plane(b, b_axis))
        and y.spec.is_aligned(8, -1)
        and all(_fits_one_binding(on, x) for x in (a, b, y))
    )
    product = Product(
        problem,
        8 * b.dtype.itemsize,
        b_along_depth=b_axis == -2,
        is_aligned=is_aligned,
        a_is_transposed=a_axis == -2,
        b_is_scattered=not _has_runs(b, b_axis, _vector(b)),
        b_skew=_skew(b) if b_axis == -1 else 0,
    )
    way = matmul_tiles.choose(on, product)
    if isinstance(way, str):
        a, b, y = (_reshaped(on, x, (1, count, 1, *x.shape[-2:])) for x in (a, b, y))
        _as_convolution(on, a, b, y, store)
        return
    a = _padded(on, a, a_axis, keep=False) if pads_a else a
    b = _padded(on, b, b_axis, keep=is_weight) if pads_b else b

    def right(run: int) -> Operand:
        reads, defines, push = _operand("b", b, b_axis, run)
        walk = _batch_walk(a, b)
        axes = {"batch": walk.sizes[:-1], "a_batch": walk.strides["a"], "b_batch": walk.strides["b"]}
        for name, values in axes.items():
            push[name] = (*(n % 2**32 for n in values), *[0] * (_BATCH_AXES - len(walk.sizes)))
        return Operand(reads, {**defines, "BATCH_AXES": len(walk.sizes), "WARMS": is_weight and _is_cold(b)}, push)

    _dispatch(on, product, way, a, right, _result(y, store))


def multiply_quantized(
    on: Lowering, a: View, weights: quantized.Weights, y: View, epilogue: Epilogue, transposed: bool
) -> None:
    """y = a @ weights.T if `transposed`, and otherwise a @ weights."""
    store, rows = epilogue.generate(y.spec, -1), math.prod(y.shape[:-1])
    a, y = _reshaped(on, a, (rows, a.shape[-1])), _reshaped(on, y, (1, rows, y.shape[-1]))
    right = Operand(*quantized.bound(on, weights))
    dtypes = [view.dtype for view in (a, *right.reads.values())]
    problem = _problem(a, y, store, weights.scales.dtype == FLOAT16, FLOAT64 in dtypes)
    product = Product(problem, weights.bits, b_along_depth=transposed, a_is_transposed=_line_axis(a, -1) == -2)
    way = matmul_tiles.choose(on, product)
    assert not isinstance(way, str), "a convolution cannot read quantized weights"
    _dispatch(on, product, way, a, lambda run: right, _result(y, store))


def multiply_siblings(
    on: Lowering, a: View, weights: Sequence[Sequence[View]], biases: Sequence[View | None], ys: Sequence[View]
) -> bool:
    """Each y = a @ weight.T + bias, all in one dispatch. Returns False, and does nothing, if that cannot be.

    A weight is one matrix, or the parts of quantized weights.
    """
    widths, tensors = [y.shape[-1] for y in ys], [*(x for own in weights for x in own), *filter(None, biases), *ys]
    some = next(filter(None, biases), None)
    # Besides A and the record of an overflow, it binds a bias for each product if any has one.
    bound = [a, *tensors, *[some for one in biases if some and not one]]
    is_usual = (
        (len(bound) < MAX_TENSORS or can_bind(on, bound))
        and all(x.spec.is_dense for x in tensors)
        and _are_usual(on, a, weights, tensors, widths)
    )
    if not is_usual:
        return False
    product = _as_one_product(a, weights[0], sum(widths), len(ys) if len(set(widths)) == 1 else 1)
    if isinstance(way := matmul_tiles.choose(on, product), str):
        return False
    store = Store()
    if some:
        zeros = Spec.dense((max(widths),), some.dtype)
        reads = [{"bias": one or on.constant("zeros", zeros, mapping.fill_zero)} for one in biases]
        store = replace(Epilogue().with_bias(on, some).generate(ys[0].spec, -1), reads=_numbered(reads))
    push = {"y_product": 0, "y_pitch": 0, "widths": (*widths, *[0] * (MOST_SIBLINGS - len(ys)))}
    writes = _numbered([{"y": y} for y in ys])
    result = Result(len(ys), max(widths), writes, store, {"Y_LANES": 4, "SIBLINGS": len(ys)}, push)
    _dispatch_siblings(on, product, way, a, weights, result)
    return True


def multiply_gated(
    on: Lowering, a: View, weights: Sequence[Sequence[View]], biases: Sequence[View | None], y: View, activation: str
) -> bool:
    """The same for two siblings, of which y gets the first times the activation of the second.

    `activation` is GLSL, with {0} for its operand.
    """
    width, named = y.shape[-1], {name: one for name, one in zip(("bias", "gate_bias"), biases, strict=True) if one}
    is_usual = (
        _are_usual(on, a, weights, [*weights[0], *weights[1], *named.values(), y], [width])
        and all(all_same(first.strides, second.strides) for first, second in zip(*weights, strict=True))
        and all(x.spec.is_dense for x in (*named.values(), y))
        and min(weights[0][0].strides) >= 0
    )
    if not is_usual:
        return False
    way = matmul_tiles.choose(on, product := _as_one_product(a, weights[0], 2 * width, 1))
    if not isinstance(way, GemmTiling) or way.splits(product.problem, on.device) > 1:
        return False
    body = f"real gate = gates[at_lane]{' + gate_bias' * bool(biases[1])};"
    body += f" value = (value{' + bias' * bool(biases[0])}) * {activation.format('gate', T='real')};"
    result = _result(_reshaped(on, y, (1, product.problem.rows, width)), Epilogue(body, named).generate(y.spec, -1))
    _dispatch_siblings(on, product, way, a, weights, result._replace(defines={"Y_LANES": 4, "SIBLINGS": 2, "GATED": 1}))
    return True


def _are_usual(
    on: Lowering, a: View, weights: Sequence[Sequence[View]], tensors: Sequence[View], widths: Sequence[int]
) -> bool:
    """Whether one kernel can read all the siblings' tensors in the same way, and in aligned runs."""
    sizes = a.shape[-1], *widths
    return (
        on.device.limits.bindings >= MAX_TENSORS
        and are_known(sizes)
        and all(n and n % 8 == 0 for n in sizes)
        and all(x.dtype != FLOAT64 and divides(8, x.spec.offset) for x in tensors)
        and a.dtype != FLOAT64
        and len({tuple((x.dtype, x.spec.order(), x.shape[1:]) for x in own) for own in weights}) == 1
    )


def _as_one_product(a: View, weight: Sequence[View], columns: int, count: int) -> Product:
    """Siblings with such weights and so many columns in all, as the rule sees them."""
    rows, depth = math.prod(a.shape[:-1]), a.shape[-1]
    packed, b, lines = quantized.Weights(*weight) if len(weight) > 1 else None, weight[0], a.reshape((rows, depth))
    halves = a.dtype == (packed.scales if packed else b).dtype == FLOAT16
    return Product(
        GemmProblem(rows, columns // count, depth, count, 4, halves),
        packed.bits if packed else 8 * b.dtype.itemsize,
        b_along_depth=bool(packed) or _line_axis(b, -1) == -1,
        a_is_transposed=lines is not None and _line_axis(lines, -1) == -2,
    )


def _dispatch_siblings(
    on: Lowering,
    product: Product,
    way: Streaming | GemmTiling,
    a: View,
    weights: Sequence[Sequence[View]],
    result: Result,
) -> None:
    def right(run: int) -> Operand:
        if is_packed := len(weights[0]) > 1:
            each = [Operand(*quantized.bound(on, quantized.Weights(*own))) for own in weights]
        else:
            each = [_operand("b", one, -1 if product.b_along_depth else -2, run) for (one,) in weights]
        defines = {**each[0].defines, "WARMS": not is_packed and _is_cold(weights[0][0])}
        return Operand(_numbered([one.reads for one in each]), defines, each[0].push)

    _dispatch(on, product, way, _reshaped(on, a, (product.problem.rows, product.problem.depth)), right, result)


def _numbered(tensors: Sequence[Mapping[str, View]]) -> dict[str, View]:
    """The tensors of all siblings, under the names that matmul_siblings.glsl expects."""
    return {f"{ordinal}_{name}": own[name] for ordinal, own in zip(_ORDINALS, tensors, strict=False) for name in own}


def _result(y: View, store: Store) -> Result:
    defines, push = (
        {"Y_LANES": 4 if y.spec.is_aligned(4, -1) else 1},
        {"y_product": y.strides[0], "y_pitch": y.strides[1]},
    )
    return Result(y.shape[0], y.shape[2], {"y": y}, store, defines, push)


def _is_cold(weight: View) -> bool:
    """Whether waiting for main memory would be much of the time of a product with it. In float32 it is not."""
    return weight.dtype == FLOAT16 and weight.spec.is_dense and weight.spec.size >= _LEAST_WARMED


def _reshaped(on: Lowering, x: View, shape: tuple[int, ...]) -> View:
    """Reshape x, by way of a copy if its strides do not allow a view."""
    if (view := x.reshape(shape)) is None:
        return _reshaped(on, mapping.dense_copy(on, x), shape)
    return view


def _batch_walk(a: View, b: View) -> Walk:
    return Walk.over("product", a.shape, range(a.spec.rank - 2), {"a": a.strides, "b": b.strides})


def _problem(a: View, y: View, store: Store, b_is_half: bool, reads_float64: bool) -> GemmProblem:
    count, rows, columns = y.shape
    itemsize = 8 if reads_float64 else sum_dtype(y.dtype).itemsize
    halves = a.dtype == FLOAT16 and b_is_half and itemsize == 4
    residual = any(sum(map(bool, view.strides)) > 1 for view in store.reads.values())
    return GemmProblem(rows, columns, a.shape[-1], count, itemsize, halves, residual=halves and residual)


def _line_axis(x: View, depth_axis: int) -> int:
    """Which of the last two axes has its values closer together."""
    along, across = (abs(hint(x.strides[axis])) or math.inf for axis in (depth_axis, -3 - depth_axis))
    return depth_axis if along <= across else -3 - depth_axis


def _has_runs(x: View, axis: int, run: int) -> bool:
    """Whether every line along the axis starts with that many adjoining, aligned values. Its length may be any."""
    others = (stride for i, stride in enumerate(x.strides) if i != axis % x.spec.rank)
    return all_same([x.strides[axis]], [1]) and all(divides(run, n) for n in (x.spec.offset, x.spec.low, *others))


def _skew(x: View) -> int:
    """The distance between its rows modulo 8, if nothing else keeps them from being aligned. Otherwise 0."""
    pitch, first_rows = x.strides[-2], x.narrow(x.spec.rank - 2, 0, 1)
    return (
        pitch % 8
        if are_known([pitch, x.shape[-1]]) and pitch >= x.shape[-1] >= 16 and _has_runs(first_rows, -1, 8)
        else 0
    )


def _fits_one_binding(on: Lowering, x: View) -> bool:
    limits = on.device.limits
    return limits.bindings >= MAX_TENSORS and x.spec.extent <= limits.binding_range // 2  # padded or not


def _is_plane(x: View, axis: int) -> bool:
    """Whether matmul_workgroup.comp can read it."""
    return x.spec.is_aligned(8, axis) and x.strides[-3 - axis] >= x.shape[axis] and x.spec.offset == x.spec.low


def _is_worth_padding(on: Lowering, problem: GemmProblem, x: View, axis: int, uses: float) -> bool:
    if on.device.kind == "cpu" or problem.rows <= matmul_tiles.FEW_ROWS or _has_runs(x, axis, _vector(x)):
        return False
    work = hint(problem.count) * hint(problem.rows) * hint(problem.columns) * hint(problem.depth)
    has_room = uses == math.inf or hint(x.spec.size) * x.dtype.itemsize <= matmul_tiles.workspace(on)
    return work >= _LEAST_PADDED_WORK and hint(uses) >= _LEAST_PADDED_USES and hint(x.shape[axis]) >= 8 and has_room


def _padded(on: Lowering, x: View, axis: int, keep: bool) -> View:
    """A copy whose lines along the axis are filled with zeros to a multiple of 8. It may be kept with x."""
    rank, length = x.spec.rank, x.shape[axis]
    shape = [*x.shape]
    shape[axis] = round_up(length, 8)
    distinct = [n if stride else 1 for n, stride in zip(shape, x.strides[:-2], strict=False)]
    spec = Spec.dense((*distinct, *shape[-2:]), x.dtype, (*range(rank - 2), rank - 3 - axis, rank + axis))

    def pad(on: Lowering, x: View, padded: View) -> None:
        parameters = Parameters()
        body = f"y = i < {parameters.add('live', length)} ? x_load(at{origin(x, 'x', parameters)}) : VALUE(y)(0);"
        indices = {"at": x.strides, "i": [int(i == rank + axis) for i in range(rank)]}
        mapping.map_elements(on, body, writes={"y": padded}, parameters=parameters, indices=indices, tables={"x": x})

    if keep:
        return on.prepacked("padded", x, spec, pad)
    pad(on, x, copy := on.scratch(spec))
    return copy.broadcast(tuple(shape))


def _vector(x: View) -> int:
    """The most values that one load moves."""
    return 8 if x.dtype == FLOAT16 else 4


def _operand(name: str, x: View, axis: int, run: int) -> Operand:
    """Read as lines along that axis, `run` values at a time."""
    defines = {
        "CHUNKED": _has_runs(x, axis, min(run, _vector(x))),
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
    way: Streaming | GemmTiling,
    a: View,
    read_b: Callable[[int], Operand],
    result: Result,
) -> None:
    device, problem, store = on.device, product.problem, result.store
    splits, split_depth = way.splits(problem, device), way.split_depth(problem, device)
    a_axis, subgroup = _line_axis(a, -1), 0
    if isinstance(way, Streaming):
        kernel, run, a_axis, defines = "matmul_streaming", way.run, -1, way.defines(product, device)
    else:
        tile = way.tile
        kernel, run, defines = "matmul_workgroup", 8 if tile.is_cooperative else 4, tile.defines(device, None)
        subgroup = device.subgroup if tile.is_cooperative else 0
        if isinstance(tile, SlicedTile):
            kernel = "matmul_tiled"
            defines |= {"ROUND": tile.round(device, a_axis == -1), "WHOLE_STEPS": divides(tile.depth, problem.depth)}
    left, right = _operand("a", a, a_axis, run), read_b(run)
    is_split = problem.depth > split_depth
    push = {
        "rows": problem.rows,
        "columns": result.columns,
        "depth": problem.depth,
        "products": result.products,
        "splits": splits if is_split else 1,
        "split_depth": split_depth,
        **result.push,
    }
    down = ceil_divide(problem.rows, defines["BM"])
    across = ceil_divide(result.columns, defines["BN"] // (2 if "GATED" in result.defines else 1))
    defines = {"WARMS": False, **result.defines, **defines, **left.defines, **right.defines}
    defines |= {"A_ALONG_DEPTH": a_axis == -1, "B_ALONG_DEPTH": product.b_along_depth}
    if kernel == "matmul_tiled" and "PIECE" in defines:  # Longer pieces would leave most invocations without one.
        defines["PIECE"] = math.gcd(defines["PIECE"], defines["BK" if product.b_along_depth else "BN"], 4 * run)
    defines["STACKED"] = hint(problem.rows) > _MOST_UNSTACKED_ROWS
    writes, own = result.writes, store
    if is_split:
        shape = splits, result.products, problem.rows, round_up(result.columns, 4)
        partial = on.scratch(Spec.dense(shape, FLOAT64 if problem.itemsize == 8 else sum_dtype()))
        writes, own = {"partial": partial}, Store()
    if kernel == "matmul_workgroup":
        defines |= {"Y_LANES": 1, "RESULT_BYTES": next(iter(writes.values())).dtype.itemsize}
    on.dispatch(
        kernel,
        reads={**left.reads, **right.reads, **own.reads},
        writes=writes,
        push={**push, "down": down, "across": across, **left.push, **right.push},
        groups=down * across * result.products * push["splits"],
        defines=defines,
        generated=own.generated,
        subgroup=subgroup,
    )
    if is_split:
        on.dispatch(
            "gemm_finish",
            reads={"partial": partial, **store.reads},
            writes=result.writes,
            push=push,
            threads=math.prod(shape[1:]) // 4,
            defines={**result.defines, "MATMUL": 1, "ROWS_ADJOIN": 0, "THREADS": 128},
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
