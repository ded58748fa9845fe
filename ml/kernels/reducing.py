"""Lowers reductions of elementwise GLSL to shaders/reduction/reduce.comp."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pumice.engine.ir.dtypes import limits
from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import DType, Shape, Spec, ceil_divide, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels.codegen import Number, Parameters, Walk, access, glsl_type, literal, origin

# This is the most terms that one invocation adds in a row. More would lose accuracy, and lavapipe silently ends an
# invocation's loops after 65,535 iterations.
MAX_SERIAL_TERMS = 2048


@dataclass(frozen=True)
class Total:
    combine: Literal["add", "mul", "max", "min"]
    term: str  # a GLSL expression, of the dtype's VALUE type
    dtype: DType  # float32 or float64 for floats

    @property
    def nothing(self) -> Number:
        if self.combine in ("add", "mul"):
            return int(self.combine == "mul")
        low, high = limits(self.dtype)
        return low if self.combine == "max" else high


def reduce_elements(
    on: Lowering,
    shape: Shape,
    axes: Sequence[int],
    totals: Mapping[str, Total],
    finish: str,
    *,
    reads: Mapping[str, View],
    writes: Mapping[str, View],
    parameters: Parameters | None = None,
    indices: Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Combine each total's terms along `axes` of `shape`, then run `finish` to assign `writes` from the totals.

    Terms see `reads` and `indices` as the body of map_elements does. `writes` have `shape` with 1 at the axes.
    The first of `reads` sets the order of the walk.
    """
    constants, indices = parameters or Parameters(), indices or {}
    strides = {name: view.spec.broadcast_strides(shape) for name, view in reads.items()} | {
        n: tuple(s) for n, s in indices.items()
    }
    order = next(iter(reads.values())).broadcast(shape).spec.order()
    kept, summed = [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
    terms_adjoin = next((axis in axes for axis in reversed(order) if shape[axis] != 1), True)

    def walks(outputs: Mapping[str, View]) -> tuple[Walk, Walk]:
        results = Walk.over("result", shape, kept, strides | {name: view.strides for name, view in outputs.items()})
        terms = Walk.over("term", shape, summed, strides)
        (terms if terms_adjoin else results).use_lanes()
        return results, terms

    results, terms = walks(writes)
    if not results.runs:
        return
    along, parts = _arrange(on, hint(results.runs), hint(terms.runs), terms_adjoin)
    parts = max(parts, ceil_divide(terms.runs, along * MAX_SERIAL_TERMS))
    if parts == 1:
        _dispatch(on, results, terms, totals, finish, reads, writes, indices, constants, along, 1)
        return
    partial_shape = (parts, *(1 if axis in axes else n for axis, n in enumerate(shape)))
    partial_order = (0, *(axis + 1 for axis in order))
    # Partial results may be cut into parts again, and then what is written needs other names than what is read.
    named = {name: f"{name}ss" if f"{name}s" in reads else f"{name}s" for name in totals}
    partials = {named[n]: on.scratch(Spec.dense(partial_shape, t.dtype, partial_order)) for n, t in totals.items()}
    firsts = {name: view.restride(view.shape[1:], view.strides[1:]) for name, view in partials.items()}
    keep = " ".join(f"{named[name]} = {name};" for name in totals)
    _dispatch(on, *walks(firsts), totals, keep, reads, partials, indices, constants, along, parts)
    reduce_elements(
        on,
        partial_shape,
        [0],
        {name: replace(total, term=named[name]) for name, total in totals.items()},
        finish,
        reads=partials,
        writes={name: view.broadcast((1, *view.shape)) for name, view in writes.items()},
        parameters=constants,
    )


def add_up(on: Lowering, x: View, axis: int, y: View) -> None:
    """Write the sum of x's floats along the axis into y, which has 1 there."""
    totals = {"total": Total("add", "x", sum_dtype(x.dtype))}
    reduce_elements(on, x.shape, [axis], totals, "y = VALUE(y)(total);", reads={"x": x}, writes={"y": y})


def average(on: Lowering, x: View, axes: Sequence[int], y: View, name: str = "y") -> None:
    """Write the mean of x along `axes` into y, which has 1 at those and is called `name` in the kernel."""
    dtype, parameters = sum_dtype(x.dtype), Parameters()
    count = parameters.add("count", math.prod(x.shape[axis] for axis in axes), glsl_type(dtype))
    totals, finish = {"total": Total("add", "x", dtype)}, f"{name} = op_div(total, {count});"
    reduce_elements(on, x.shape, axes, totals, finish, reads={"x": x}, writes={name: y}, parameters=parameters)


def _arrange(on: Lowering, results: int, terms: int, terms_adjoin: bool) -> tuple[int, int]:
    """How many invocations of a workgroup share a result, and into how many parts its terms are best cut."""
    device, threads = on.device, on.device.threads
    if terms_adjoin:
        along = threads if terms >= 2 * threads and results < 64 * device.units else 32 if terms >= 32 else 4
    else:
        along = threads // (32 if results > 16 and terms < 4096 else 8 if results > 2 else 1)
    if not terms_adjoin and 64 < terms <= 2048 and 8 < results <= 8 * device.units:  # as in pooling a small image
        along = threads // (8 if terms <= 512 else 4)
    # With two narrower workgroups for each unit the device is busy enough, and a second dispatch would only add time.
    if fills := not terms_adjoin and terms >= 1024 and results >= 2 * 16 * device.units:
        along = threads // 16
    serial_is_best = device.kind == "cpu" or terms <= 8 or (not terms_adjoin and results >= 1024 * device.units)
    if on.takes_first("reduce", (bucket(results), bucket(terms), terms_adjoin), "serial", "tree", serial_is_best):
        along = 1
    wanted = device.units * threads * (1 if device.kind == "cpu" else 8)  # invocations that keep the device busy
    worth_cutting = terms > along * (256 if device.kind == "cpu" or fills else 32)
    parts = min(wanted // (results * along), terms // (along * 16)) if worth_cutting else 1
    return along, max(parts, 1)


def _dispatch(
    on: Lowering,
    results: Walk,
    terms: Walk,
    totals: Mapping[str, Total],
    finish: str,
    reads: Mapping[str, View],
    writes: Mapping[str, View],
    indices: Mapping[str, Sequence[int]],
    constants: Parameters,
    along: int,
    parts: int,
) -> None:
    terms_adjoin = results.lanes == 1 and (terms.lanes > 1 or 1 in (own[0] for own in list(terms.strides.values())[:1]))
    lanes, other = (terms, results) if terms_adjoin else (results, terms)
    tiles = ceil_divide(results.runs, on.device.threads // along) if along > 1 else results.runs
    parameters = constants.copy()
    parameters.require("tiles", tiles, "Divisor")
    counts = {
        "results": results.runs,
        "terms": terms.runs,
        "parts": parts,
        "part_terms": ceil_divide(terms.runs, parts),
    }
    for name, count in counts.items():
        parameters.require(name, count)
    locate_result, result_offsets, result_steps = results.code(parameters)
    locate_term, term_offsets, term_steps = terms.code(parameters)
    steps = term_steps if terms_adjoin else result_steps
    offsets = {name: f"{result_offsets[name]} + {term_offsets[name]}" for name in (*reads, *indices)}
    fetches = [
        f"VALUE({name}) {name}_run[LANES]; FETCH_{access(view, name, lanes, other)}"
        f"({name}, {name}_run, {offsets[name]}{origin(view, name, parameters)}, {steps[name]})"
        for name, view in reads.items()
    ]
    part = f" + part * p.results * {results.lanes}u" if parts > 1 else ""

    def each_total(statement: str) -> str:
        return " ".join(
            statement.format(
                name=name,
                op=f"op_{t.combine}",
                term=t.term,
                type=glsl_type(t.dtype),
                nothing=literal(t.nothing, glsl_type(t.dtype)),
            )
            for name, t in totals.items()
        )

    lines = [
        f"#define LANES {lanes.lanes}\n#define WIDE {results.lanes}",
        parameters.declaration(reads, writes),
        "struct Total { " + each_total("{type} {name}[WIDE];") + " };",
        "Total nothing() { Total t_; UNROLLED(i_, WIDE) { "
        + each_total("t_.{name}[i_] = {nothing};")
        + " } return t_; }",
        "Total combine(Total a_, Total b_) {",
        "UNROLLED(i_, WIDE) { " + each_total("a_.{name}[i_] = {op}(a_.{name}[i_], b_.{name}[i_]);") + " } return a_; }",
        "Total terms(uint result, uint term) {",
        locate_result,
        locate_term,
        *fetches,
        "Total t_; UNROLLED(i_, LANES) {",
        *(f"VALUE({name}) {name} = {name}_run[i_];" for name in reads),
        *(f"uint {name} = {offsets[name]} + i_ * {steps[name]};" for name in indices),
        each_total("{type} {name} = {term}; t_.{name}[i_ % WIDE] = i_ < WIDE ? {name} : {op}(t_.{name}[0], {name});"),
        "} return t_; }",
        "void finish(uint result, uint part, Total t_) {",
        locate_result,
        "UNROLLED(i_, WIDE) {",
        each_total("{type} {name} = t_.{name}[i_];"),
        *(f"VALUE({name}) {name};" for name in writes),
        finish,
        *(f"{name}_store({result_offsets[name]} + i_ * {result_steps[name]}{part}, {name});" for name in writes),
        "} }",
    ]
    on.dispatch(
        "reduce",
        reads=reads,
        writes=writes,
        push=parameters.values,
        groups=tiles * parts if along > 1 else ceil_divide(tiles * parts, on.device.threads),
        defines={"ALONG": along, "TERMS_ADJOIN": terms_adjoin},
        generated="\n".join(lines) + "\n",
    )
