"""Lowers attention and its gradients to shaders/attention. attention.glsl there explains the passes and the names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from pumice.engine.ir.sizes import are_known, are_zero, hint, largest, same, smallest
from pumice.engine.ir.spec import FLOAT16, FLOAT32, FLOAT64, DType, Spec, ceil_divide, round_up, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import PUSH_WORDS, Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels.attention_tiles import FEW_QUERIES, Pass, Tiling, Work, most_parts, tilings
from pumice.ml.kernels.codegen import Number, Parameters, Walk, glsl_type
from pumice.ml.kernels.reducing import Total, add_up, reduce_elements

_SHORT_CACHE = 640  # keys


@dataclass(frozen=True)
class Problem:
    """Every view but the seed is [*heads, rows, columns], with the same `heads`, and may have any strides."""

    q: View
    k: View
    v: View
    mask: View | None  # [*heads, queries, keys]
    seed: View | None  # of dropout
    scale: float
    causal: bool
    dropout: float
    nan_if_all_hidden: bool = False

    @property
    def sums(self) -> DType:
        return sum_dtype(*(view.dtype for view in (self.q, self.k, self.v, self.mask or self.q)))


class Parts(NamedTuple):
    """Attention over each share of the keys on its own. Only the first parts are `used`."""

    results: View  # [most, *heads, 1, columns], dense
    statistics: View  # [most, heads, 2], as attention.glsl describes
    used: int
    defines: Mapping[str, int]  # for softmax_units.glsl


def dropout_threshold(p: float) -> int:
    """A weight is kept if 24 bits of its hash are at least this."""
    return math.ceil(p * 2**24)


def dropout_boost(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def forward(on: Lowering, problem: Problem, y: View) -> None:
    problem, y = _with_shared_keys_as_queries(problem, y)
    _over_keys(on, problem, Pass.FORWARD, {}, y, None)


def forward_in_parts(on: Lowering, problem: Problem, most: int) -> Parts:
    """Attend with one query in each head, and leave the parts of the split keys for the caller's kernel to join."""
    y = on.scratch(Spec.dense((most, *problem.q.shape[:-1], problem.v.shape[-1]), problem.sums))
    defines = {"FLOAT_MASK": problem.mask is not None and problem.mask.dtype.kind == "f", **_for_empty_rows(problem)}
    problem, one = _with_shared_keys_as_queries(problem, y.restride(y.shape[1:], y.strides[1:]))
    reads = {"own_qk": problem.q, "other_qk": problem.k, "other_v": problem.v}
    work = replace(_work(problem, Pass.FORWARD, reads), other=_SHORT_CACHE // most)
    key = "in parts", bucket(work.heads), bucket(work.own), work.width_qk, work.width_v, work.dtype.name
    tiling = on.choose("attention", key, [way for way in tilings(on.device, work) if way.parts == 1])
    parts = smallest(ceil_divide(problem.k.shape[-2], tiling.step), most)
    statistics = on.scratch(Spec.dense((most, *one.shape[:-1], 2), problem.sums))
    writes = {"out_v": y.restride((most, *one.shape), (y.strides[0], *one.strides)), "statistics": statistics}
    _walk(on, replace(problem, nan_if_all_hidden=False), Pass.FORWARD, tiling, parts, reads, writes)
    return Parts(y, statistics, parts, defines)


def backward(
    on: Lowering, problem: Problem, y: View, grad: View, dq: View, dk: View, dv: View, slopes: View | None
) -> None:
    """`slopes`, the gradient of the scores, is dense. Hidden keys may be left unwritten in it."""
    q, k, v, dtype = problem.q, problem.k, problem.v, problem.sums
    delta = on.scratch(Spec.dense((*q.shape[:-1], 1), dtype))
    totals, last = {"total": Total("add", "real(grad) * y", dtype)}, [y.spec.rank - 1]
    reduce_elements(on, y.shape, last, totals, "delta = total;", reads={"y": y, "grad": grad}, writes={"delta": delta})
    statistics = on.scratch(Spec.dense((*q.shape[:-1], 2), dtype))
    _over_keys(on, problem, Pass.QUERY_GRADIENT, {"own_v": grad, "delta": delta}, dq, statistics)

    reads = {"own_qk": k, "other_qk": q, "own_v": v, "other_v": grad, "delta": delta, "statistics": statistics}
    tiling, parts = _choose(on, problem, Pass.KEY_GRADIENT, reads)
    results, extra = {"out_qk": dk, "out_v": dv}, {"slopes": slopes} if slopes else {}
    if parts == 1:
        _walk(on, problem, Pass.KEY_GRADIENT, tiling, 1, reads, results | extra)
        return
    partial = {name: on.scratch(Spec.dense((parts, *view.shape), dtype)) for name, view in results.items()}
    _walk(on, problem, Pass.KEY_GRADIENT, tiling, parts, reads, partial | extra)
    for name, view in partial.items():
        if view.spec.size:
            add_up(on, view, 0, results[name].broadcast((1, *view.shape[1:])))


def _with_shared_keys_as_queries(problem: Problem, y: View) -> tuple[Problem, View]:
    """Heads that have one query each and share their keys become the queries of one head, which reads them once."""
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    if same(q.shape[-2], 1) and not problem.causal and problem.seed is None:
        for axis in reversed(range(rows := q.spec.rank - 2)):
            if not same(q.shape[axis], 1) and are_zero(k.strides[axis], v.strides[axis]):
                order = list(range(q.spec.rank))
                order[axis], order[rows] = rows, axis
                k, v, mask = k.narrow(axis, 0, 1), v.narrow(axis, 0, 1), mask and mask.permute(order)
                return replace(problem, q=q.permute(order), k=k, v=v, mask=mask), y.permute(order)
    return problem, y


def _over_keys(
    on: Lowering, problem: Problem, kind: Pass, more: Mapping[str, View], result: View, statistics: View | None
) -> None:
    """One of the passes that own queries, and the joining of its parts."""
    reads = {"own_qk": problem.q, "other_qk": problem.k, "other_v": problem.v, **more}
    tiling, parts = _choose(on, problem, kind, reads)
    name, kept = "out_v" if kind == Pass.FORWARD else "out_qk", {"statistics": statistics} if statistics else {}
    if parts == 1:
        _walk(on, problem, kind, tiling, 1, reads, {name: result, **kept})
        return
    partial = on.scratch(Spec.dense((parts, *result.shape), problem.sums))
    partial_statistics = on.scratch(Spec.dense((parts, *result.shape[:-1], 2), problem.sums))
    _walk(on, problem, kind, tiling, parts, reads, {name: partial, "statistics": partial_statistics})
    width = int(result.shape[-1])
    wide = min(bucket(max(width, 4)), 512)
    _dispatch(
        on,
        problem,
        Pass.FORWARD,
        Tiling("join", 512 // wide, 1, wide, 128),
        {"n_own": result.shape[-2], "n_other": 1, "n_parts": 1, "n_joined": parts},
        {"WIDTH_QK": width, "WIDTH_V": width, "RAGGED": width % wide != 0, "CAUSAL": 0, **_for_empty_rows(problem)},
        ceil_divide(max(width, 1), wide),
        {"partial": partial, "partial_statistics": partial_statistics},
        {"out_v": result, **kept},
    )


def _work(problem: Problem, kind: Pass, reads: Mapping[str, View]) -> Work:
    own, other = reads["own_qk"].shape, reads["other_v"].shape
    is_half = all(view.dtype == FLOAT16 for name, view in reads.items() if name.startswith(("own", "other")))
    dtype = FLOAT16 if is_half and problem.sums != FLOAT64 else problem.sums
    lengths = hint((math.prod(own[:-2]), own[-2], other[-2]))
    options = problem.mask is not None, problem.causal, problem.seed is not None
    return Work(kind, *lengths, int(own[-1]), int(other[-1]), dtype, *options)


def _choose(on: Lowering, problem: Problem, kind: Pass, reads: Mapping[str, View]) -> tuple[Tiling, int]:
    """The tiling, and the number of parts, which may be symbolic."""
    work, length = _work(problem, kind, reads), reads["other_v"].shape[-2]
    key = int(kind), *map(bucket, (work.heads, work.own, work.other)), work.width_qk, work.width_v, work.dtype.name
    tiling = on.choose("attention", key, tilings(on.device, work))
    parts = tiling.parts
    if not are_known([length]) and work.own <= FEW_QUERIES and (most := most_parts(on.device, work, tiling)) > 1:
        # A cache may grow far beyond its present length, so the parts grow with it. A short one is quicker without a
        # join, which is worth one more plan once it has grown.
        is_short = on.device.kind != "cpu" and work.other <= _SHORT_CACHE // 2 and length <= _SHORT_CACHE
        parts = 1 if is_short else largest(smallest(ceil_divide(length, 128), most), 2)
    return tiling, largest(parts, ceil_divide(length, tiling.longest)) if tiling.longest else parts


def _walk(
    on: Lowering,
    problem: Problem,
    kind: Pass,
    tiling: Tiling,
    parts: int,
    reads: Mapping[str, View],
    writes: Mapping[str, View],
) -> None:
    work, mask, reads = _work(problem, kind, reads), problem.mask, dict(reads)
    if mask is not None:
        rank = mask.spec.rank
        reads["mask"] = mask = (
            mask.permute((*range(rank - 2), rank - 1, rank - 2)) if kind == Pass.KEY_GRADIENT else mask
        )
    if problem.seed is not None:
        reads["seed"] = problem.seed
    # The columns that the kernel may ask for. If the rows have just as many, it need not check.
    details = dict(tiling.details)
    reach = round_up(work.widest, details.get("BK", 1)), round_up(work.widest, tiling.wide)
    defines = {
        "WIDTH_QK": work.width_qk,
        "WIDTH_V": work.width_v,
        "RAGGED": len({work.width_qk, work.width_v, *reach}) > 1,
        "CAUSAL": problem.causal,
        "SAME_BIAS_FOR_ALL_ROWS": not problem.causal and (mask is None or are_zero(mask.strides[-2])),
    }
    defines |= _for_empty_rows(problem) if same(parts, 1) else {}
    counts = {"n_own": reads["own_qk"].shape[-2], "n_other": reads["other_v"].shape[-2], "n_parts": parts}
    _dispatch(on, problem, kind, tiling, counts, defines, ceil_divide(work.result_width, tiling.wide), reads, writes)


def _for_empty_rows(problem: Problem) -> dict[str, int]:
    """The define that makes a fully masked row NaN. Only the dispatch that stores the final result gets it."""
    return {"NAN_IF_ALL_HIDDEN": 1} if problem.nan_if_all_hidden and problem.mask is not None else {}


def _vector(view: View) -> int:
    """How many neighbouring columns one access can move."""
    sizes = (8, 4) if view.dtype == FLOAT16 else (4,) if view.dtype.kind == "f" else ()
    return next((n for n in sizes if view.spec.size and view.spec.is_aligned(n, -1)), 1)


def _dispatch(
    on: Lowering,
    problem: Problem,
    kind: Pass,
    tiling: Tiling,
    counts: Mapping[str, int],
    defines: Mapping[str, int],
    slices: int,
    reads: Mapping[str, View],
    writes: Mapping[str, View],
) -> None:
    """A view of rows with one more axis than the problem has is in parts."""
    heads, queries = problem.q.shape[:-2], problem.q.shape[-2]
    rank, real = len(heads) + 2, glsl_type(problem.sums)
    by_rows = {n: view for n, view in {**reads, **writes}.items() if n.endswith(("_qk", "_v", "mask", "partial"))}
    strides = {name: view.strides[-rank:] for name, view in by_rows.items()}
    is_numbered = len(by_rows) < len(reads) + len(writes)
    strides["query"] = (*Spec.dense((*heads, queries), FLOAT32).strides, 0) if is_numbered else (0,) * rank
    walk = Walk.over("head", heads, range(len(heads)), {name: own[:-2] for name, own in strides.items()})

    # In the order in which they deserve a push constant: the strides of rows seldom depend on a length.
    numbers: dict[str, tuple[Number, str]] = {name: (count, "uint") for name, count in counts.items()}
    numbers["n_scale"] = problem.scale, real
    numbers["n_queries"] = math.prod(heads) * queries if is_numbered else 0, "uint"
    if "seed" in reads:
        numbers["n_threshold"] = dropout_threshold(problem.dropout), "uint"
        numbers["n_boost"] = dropout_boost(problem.dropout), real
    numbers |= {f"n_heads{i}": (size, "uint") for i, size in enumerate(walk.sizes[:-1])}
    steps = {f"{name}_HEAD{i}": step for name, own in walk.strides.items() for i, step in enumerate(own)}
    for name, view in by_rows.items():
        steps[f"{name}_ORIGIN"] = view.spec.offset - view.spec.low
        steps[f"{name}_PART"] = view.strides[0] if view.spec.rank > rank else 0
        steps[f"{name}_COLUMN"] = view.strides[-1]
    steps |= {f"{name}_ROW": strides[name][-2] for name in sorted(strides, key=lambda name: name != "mask")}
    numbers |= {name: (step % 2**32, "uint") for name, step in steps.items()}

    parameters, macros, symbolic = Parameters(PUSH_WORDS), {}, dict[int, str]()
    for name, (value, glsl) in sorted(numbers.items(), key=lambda item: are_known(item[1][:1])):
        if not are_known([value]):
            macros[name] = symbolic[id(value)] = symbolic.get(id(value)) or parameters.add(f"{name}_", value, glsl)
        else:
            macros[name] = f"{value}u" if name in steps and value in (0, 1) else parameters.add(f"{name}_", value, glsl)
    last = len(walk.sizes) - 1
    lines = [
        parameters.declaration(reads, writes),
        *(f"#define {name} {macros[name]}" for name in numbers),
        *(f"#define {name}_VECTOR {_vector(view)}" for name, view in by_rows.items()),
        "#define query_ORIGIN 0u",
        *(f"uint {name}_start;" for name in strides),
        f"void locate(uint head{last}) {{",
        *(f"uint head{i} = head{last} % n_heads{i}; head{last} /= n_heads{i};" for i in range(last)),
        *(
            f"{name}_start = {name}_ORIGIN{''.join(f' + head{i} * {name}_HEAD{i}' for i in range(last + 1))};"
            for name in strides
        ),
        "}",
    ]
    details = dict(tiling.details)
    on.dispatch(
        f"attention_{tiling.kernel}",
        reads=reads,
        writes=writes,
        push=parameters.values,
        groups=math.prod(heads) * counts["n_parts"] * ceil_divide(counts["n_own"], tiling.rows) * slices,
        defines={
            "PASS": int(kind),
            "THREADS": tiling.threads,
            "BM": tiling.rows,
            "BN": tiling.step,
            "WIDE": tiling.wide,
            "SLICES": slices,
            "FLOAT_MASK": problem.mask is not None and problem.mask.dtype.kind == "f",
            **details,
            **defines,
        },
        generated="\n".join(lines) + "\n",
        subgroup=details.get("SUBGROUP", 0),
    )
