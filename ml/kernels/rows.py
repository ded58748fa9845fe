"""Lowers operators that reduce each row and then map its elements, such as softmax, to shaders/reduction/rows.comp."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import FLOAT32, FLOAT64, DType, Shape, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.engine.vulkan.devices import Device
from pumice.ml.kernels.codegen import Parameters, Walk, access, origin
from pumice.ml.kernels.formula import Epilogue
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.kernels.reducing import MAX_SERIAL_TERMS, Total, reduce_elements

_MAX_KEPT = 32  # elements of one tensor in the registers of an invocation
_KEPT_RUNS = 1, 2, 3, 4, 6, 8, 16, 32  # few choices, so that a new row length seldom compiles


@dataclass(frozen=True)
class Stage:
    """One pass over a row. All of its GLSL is expressions, and may name the values of earlier stages."""

    combine: Literal["add", "max"]
    terms: Mapping[str, str]  # of each total, from the row's elements
    values: Mapping[str, str]  # that hold for the whole row, from the totals and the values before them


@dataclass(frozen=True)
class RowProgram:
    """One or two stages, then the statements of `body`, which assign each element's result to `value`."""

    axes: Shape
    stages: Sequence[Stage]
    body: str
    reads: Mapping[str, View]  # broadcast to the result's shape; the first sets the order of the walk
    parameters: Parameters = field(default_factory=Parameters)
    statistics: Mapping[str, View] = field(default_factory=dict)  # values to store, with 1 at the axes
    # A matrix whose first row is all that the read named x shows. The read named `entry` says which row to take.
    moved: View | None = None


@dataclass(frozen=True)
class _Layout:
    threads: int
    along: int  # invocations that share a row
    kept: int  # runs that each of them holds in registers
    shuffles: bool = False

    def __str__(self) -> str:
        return "serial" if not self.kept else f"{'shuffle' if self.shuffles else 'tree'}/{self.along}x{self.kept}"


def map_rows(on: Lowering, program: RowProgram, out: View, epilogue: Epilogue | None = None) -> None:
    """One dispatch, unless the rows are so long or so few that several workgroups should share each."""
    epilogue, shape = epilogue or Epilogue(), out.shape
    reads = {**program.reads, **epilogue.reads}
    body = f"real value; {program.body} {epilogue.body} mapped = VALUE(mapped)(value);"
    dtype = FLOAT64 if any(view.dtype == FLOAT64 for view in (out, *reads.values())) else FLOAT32
    order = (out if program.moved else next(iter(reads.values())).broadcast(shape)).spec.order()
    adjoin = next((axis in program.axes for axis in reversed(order) if shape[axis] != 1), True)
    strides = {name: view.spec.broadcast_strides(shape) for name, view in {**reads, "mapped": out}.items()}
    stored = {f"{name}_out": view.strides for name, view in program.statistics.items()}
    rows = Walk.over("row", shape, [axis for axis in order if axis not in program.axes], strides | stored)
    terms = Walk.over("term", shape, [axis for axis in order if axis in program.axes], strides)
    if adjoin:
        terms.use_lanes()
    layouts = _layouts(on.device, hint(rows.runs), hint(terms.runs), terms.lanes, adjoin, dtype)
    # For a symbolic length this is the one guard.
    variants: list[_Layout | str] = [one for one in layouts if 0 < terms.runs <= one.along * MAX_SERIAL_TERMS]
    is_long = bool(layouts[0].kept) and hint(terms.runs) > 2 * layouts[0].along * layouts[0].kept
    is_few = hint(rows.runs) * layouts[0].along < on.device.units * layouts[0].threads
    if not program.moved:
        variants.insert(0 if (is_long and is_few) or layouts[0] not in variants else len(variants), "staged")
    layout = on.choose("rows", (bucket(rows.runs), bucket(terms.runs), terms.lanes, adjoin), variants)
    if isinstance(layout, _Layout):
        _in_one_dispatch(on, program, reads, body, out, rows, terms, layout, adjoin)
    else:
        _in_stages(on, program, reads, body, out, dtype)


def _layouts(device: Device, rows: int, runs: int, lanes: int, adjoin: bool, dtype: DType) -> list[_Layout]:
    """The rule's choice comes first."""
    can_shuffle = adjoin and dtype != FLOAT64 and "subgroup_operations" in device.features
    most_kept = _MAX_KEPT // lanes

    def layout(share: int, shuffles: bool) -> _Layout:
        """A layout that gives each invocation about `share` runs."""
        widest = min(device.limits.invocations, 1024, device.subgroup**2) if shuffles else device.threads
        least = min(bucket(runs), 8) if adjoin else 1
        along = max(min(bucket(ceil_divide(runs, share)), device.threads // (1 if adjoin else 16)), least)
        while adjoin and along * most_kept < runs and 2 * along <= widest:
            along *= 2
        along = min(along, widest)
        kept = next(n for n in _KEPT_RUNS if n * along >= runs or n == most_kept)
        return _Layout(max(along, 128 if adjoin else device.threads), along, kept, shuffles)

    is_full = rows * runs >= device.units * 1024  # otherwise more invocations shorten the wait
    shares = (4 if adjoin else most_kept, 8, 2, 1) if is_full else (1, 2, 4, 8)
    shared = list(dict.fromkeys([*(layout(share, can_shuffle) for share in shares), layout(shares[0], False)]))
    serial = _Layout(device.threads, 1, 0)
    return [serial, *shared] if device.kind == "cpu" else [*shared, serial]


def _named(code: Iterable[str], names: Iterable[str]) -> list[str]:
    words = set(re.findall(r"(?<![.\w])\w+", " ".join(code)))
    return [name for name in names if name in words]


def _in_stages(
    on: Lowering, program: RowProgram, reads: Mapping[str, View], body: str, out: View, dtype: DType
) -> None:
    """A reduction for each stage, which leaves its values in memory, and then a map."""
    per_row = Spec.dense(
        [1 if axis in program.axes else n for axis, n in enumerate(out.shape)], dtype, out.spec.order()
    )
    known = dict(reads)
    for stage in program.stages:
        # Only totals reach the end of a reduction, so an earlier value travels as its own maximum.
        carried = _named(stage.values.values(), known)
        totals = {name: Total(stage.combine, term, dtype) for name, term in stage.terms.items()}
        totals |= {f"{name}_carried": Total("max", name, dtype) for name in carried}
        values = {name: program.statistics.get(name) or on.scratch(per_row) for name in stage.values}
        finish = [f"real {name} = {name}_carried;" for name in carried]
        finish += [f"{name} = {code};" for name, code in stage.values.items()]
        used = {name: known[name] for name in _named([total.term for total in totals.values()], known)}
        reduce_elements(
            on,
            out.shape,
            program.axes,
            totals,
            " ".join(finish),
            reads=used,
            writes=values,
            parameters=program.parameters,
        )
        known |= values
    used = {name: known[name] for name in _named([body], known)}
    map_elements(on, body, reads=used, writes={"mapped": out}, parameters=program.parameters)


def _in_one_dispatch(
    on: Lowering,
    program: RowProgram,
    reads: Mapping[str, View],
    body: str,
    out: View,
    rows: Walk,
    terms: Walk,
    layout: _Layout,
    adjoin: bool,
) -> None:
    parameters, stages = program.parameters.copy(), program.stages
    parameters.require("rows", rows.runs)
    parameters.require("terms", terms.runs)
    locate_row, row_offsets, _ = rows.code(parameters)
    locate_term, term_offsets, steps = terms.code(parameters)
    moves = {}
    for name, view in {**reads, "mapped": out}.items():
        offset = f"{row_offsets[name]} + {term_offsets[name]}{origin(view, name, parameters)}"
        way = access(view, name, terms, rows)
        if program.moved and name == "x":
            count, width = program.moved.shape
            offset += (
                f" + min(uint(run_.entry[0]), {parameters.add('last', count - 1)}) * {parameters.add('width', width)}"
            )
        verb = f"PUT_{way.replace('ONE', 'EACH')}" if name == "mapped" else f"FETCH_{way}"
        moves[name] = f"{verb}({name}, run_.{name}, {offset}, {steps[name]})"
    # What only the result needs, such as a weight, is also fetched at the start if there are registers to spare.
    early = _named(["entry", *(term for stage in stages for term in stage.terms.values())], reads)
    if 0 < layout.kept * terms.lanes * len(reads) <= _MAX_KEPT:
        early = list(reads)

    def by_stage(statements: Iterable[str]) -> str:
        return " ".join(f"if (stage_ == {i}) {{ {statement} }}" for i, statement in enumerate(statements))

    def lane_of(names: Iterable[str]) -> str:
        return " ".join(f"VALUE({name}) {name} = run_.{name}[at_lane];" for name in names)

    def per_stage(expressions: Sequence[object]) -> str:
        return f"return stage_ == 0 ? {expressions[0]} : {expressions[-1]};"

    writes = {"mapped": out, **{f"{name}_out": view for name, view in program.statistics.items()}}
    lines = [
        f"#define LANES {terms.lanes}",
        parameters.declaration(reads, writes),
        *(f"real {name};" for stage in stages for name in stage.values),
        "struct Run { " + " ".join(f"VALUE({name}) {name}[LANES];" for name in moves) + " };",
        f"Run fetch(uint row, uint term) {{ Run run_; {locate_row} {locate_term}",
        *(moves[name] for name in early),
        "return run_; }",
        f"uint total_count(uint stage_) {{ {per_stage([len(stage.terms) for stage in stages])} }}",
        "real nothing(uint stage_) {",
        per_stage(["0.0" if stage.combine == "add" else "-INFINITY" for stage in stages]),
        "} real combine(uint stage_, real a, real b) {",
        per_stage([f"op_{stage.combine}(a, b)" for stage in stages]),
        "} void add_terms(uint stage_, Run run_, inout real totals_[TOTALS]) { UNROLLED(at_lane, LANES) {",
        lane_of(early),
        by_stage(
            " ".join(f"totals_[{k}] = combine(stage_, totals_[{k}], {t});" for k, t in enumerate(stage.terms.values()))
            for stage in stages
        ),
        "} } void conclude(uint stage_, real totals_[TOTALS]) {",
        by_stage(
            " ".join(f"real {name} = totals_[{k}];" for k, name in enumerate(stage.terms))
            + " ".join(f"{name} = {code};" for name, code in stage.values.items())
            for stage in stages
        ),
        f"}} void finish(uint row, uint term, Run run_) {{ {locate_row} {locate_term}",
        *(moves[name] for name in reads if name not in early),
        f"UNROLLED(at_lane, LANES) {{ {lane_of(reads)} VALUE(mapped) mapped; {body} run_.mapped[at_lane] = mapped; }}",
        moves["mapped"],
        f"}} void finish_row(uint row) {{ {locate_row}",
        *(f"{name}_out_store({row_offsets[f'{name}_out']}, {name});" for name in program.statistics),
        "}",
    ]
    subgroup = on.device.subgroup if layout.shuffles else 0
    on.dispatch(
        "rows",
        reads={**reads, "x": program.moved} if program.moved else reads,
        writes=writes,
        push=parameters.values,
        groups=ceil_divide(rows.runs, layout.threads // layout.along),
        defines={
            "THREADS": layout.threads,
            "ALONG": layout.along,
            "KEPT": layout.kept,
            "TERMS_ADJOIN": adjoin,
            "STAGES": len(stages),
            "TOTALS": max(len(stage.terms) for stage in stages),
            **({"SUBGROUP": subgroup} if subgroup else {}),
        },
        generated="\n".join(lines) + "\n",
        subgroup=subgroup,
    )


def can_follow_rows(output: Spec, operands: Sequence[Spec]) -> bool:
    """For Contract.takes_epilogue. Operands may have any strides, but float64 would change the type of the sums."""
    return output.dtype == FLOAT64 or all(operand.dtype != FLOAT64 for operand in operands)
