"""Lowers elementwise GLSL to shaders/pointwise/map.comp."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from pumice.engine.ir.sizes import are_known, divides, hint, same
from pumice.engine.ir.spec import Shape, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.codegen import Parameters, Walk, access, origin

_LEAST_BYTES = 32  # An invocation should move this much. With less, starting workgroups takes longer than their work.
_MAX_TURNS = 8
LARGE = 1 << 17  # elements; a smaller map is over too soon for a longer kernel to pay
_TILE_RUNS, _TILE_LINES = 4, 16  # the sides of a tile, in invocations
_WHOLE_SIDE = 24  # A side this short is one tile.


def _turns(on: Lowering, walk: Walk, views: Iterable[View]) -> int:
    """How many runs one invocation computes. It is more than one only if the device would still be full."""
    runs = hint(walk.runs)
    spare = runs // (on.device.units * 8192)
    if spare < 2 or on.device.kind == "cpu":
        return 1
    moved: int = sum(min(hint(view.spec.extent), hint(view.spec.size) * view.dtype.itemsize) for view in views)
    return min(max(round(_LEAST_BYTES * runs / moved), 1), spare, _MAX_TURNS)


def map_elements(
    on: Lowering,
    body: str,
    *,
    reads: Mapping[str, View] = {},
    writes: Mapping[str, View],
    parameters: Parameters | None = None,
    indices: Mapping[str, Sequence[int]] | None = None,
    tables: Mapping[str, View] | None = None,
) -> None:
    """Run GLSL statements for each element of `writes`, which all have one shape.

    In the body, each of `reads` (broadcast to that shape) is a variable of its VALUE type, and each of `writes` is
    one to assign. Each of `indices` is a uint: the element's coordinates times the given strides. `tables` are only
    bound, for the body to call name_load() on. Names with an underscore, and `p`, are taken.
    """
    first = next(iter(writes.values()))
    if not first.spec.size:
        return
    parameters, indices, tables = (parameters or Parameters()).copy(), indices or {}, tables or {}
    views = {**reads, **writes}
    strides = {name: view.spec.broadcast_strides(first.shape) for name, view in views.items()}
    walk = Walk.over("run", first.shape, first.spec.order(), {**strides, **indices})
    ragged = _use_lanes(on, walk)
    parameters.require("runs", walk.runs)
    if _turn_to_crossing(on, walk, views):
        rows, threads, defines = _tiles(walk, parameters)
        groups = ceil_divide(threads, on.device.threads)
    else:
        parameters.require("share", share := on.device.threads * _turns(on, walk, views.values()))
        rows, groups, defines = 1, ceil_divide(walk.runs, share), {} if on.device.kind == "cpu" else {"IN_TURNS": 1}

    def function(title: str, walk: Walk) -> Iterator[str]:
        locate, offsets, steps = walk.code(parameters)
        starts = {name: f"{offsets[name]}{origin(view, name, parameters)}" for name, view in views.items()}
        moves = {name: f"({name}, {name}_run[at_row], {starts[name]}, {steps[name]})" for name in views}
        down = [name for name, view in reads.items() if rows > 1 and _moves_down(view, name, walk)]
        each_row = f"UNROLLED(at_row, {rows}) {{ uint run = first_run{' + at_row * LINE' * (rows > 1)}; {locate}"
        yield from (
            f"#undef LANES\n#define LANES {walk.lanes}\nvoid {title}(uint first_run) {{",
            *(f"VALUE({name}) {name}_run[{rows}][LANES];" for name in views),
            each_row,
            *(f"if (at_row == 0) FETCH_DOWN({name}, {name}_run, {starts[name]}, {steps[name]})" for name in down),
            *(f"FETCH_{access(view, name, walk)}{moves[name]}" for name, view in reads.items() if name not in down),
            f"}} {each_row}" * (rows > 1),
            "UNROLLED(at_lane, LANES) {",
            *(f"VALUE({name}) {name} = {name}_run[at_row][at_lane];" for name in reads),
            *(f"uint {name} = {offsets[name]} + at_lane * {steps[name]};" for name in indices),
            *(f"VALUE({name}) {name};" for name in writes),
            body,
            *(f"{name}_run[at_row][at_lane] = {name};" for name in writes),
            "}",
            *(f"PUT_{access(view, name, walk).replace('ONE', 'EACH')}{moves[name]}" for name, view in writes.items()),
            "} }",
        )

    functions = [*function("compute", walk)]
    if ragged:
        parameters.require("size", walk.sizes[0])
        functions += function("compute_one", replace(walk, lanes=1))
        defines["RAGGED"] = 1
    lines = [parameters.declaration((*reads, *tables), writes), *functions]
    on.dispatch(
        "map",
        reads={**reads, **tables},
        writes=writes,
        push=parameters.values,
        groups=groups,
        defines=defines,
        generated="\n".join(lines) + "\n",
    )


def for_each(
    on: Lowering,
    shape: Shape,
    strides: Mapping[str, Sequence[int]],
    body: str,
    parameters: Parameters,
    reads: Mapping[str, View],
    writes: Mapping[str, View],
    declared: str = "OUTPUT",
) -> None:
    """Like map_elements, but the body loads and stores wherever it likes. Each of `strides` names a uint.
    `declared` is the macro of prelude.glsl that gives `writes` their accessors.
    """
    walk = Walk.over("run", shape, range(len(shape)), strides)
    parameters.require("runs", walk.runs)
    locate, offsets, _ = walk.code(parameters)
    tensors = [f"{declared}({name})" for name in writes]
    statements = [locate, *(f"uint {name} = {offset};" for name, offset in offsets.items()), body]
    lines = [parameters.declaration(reads), *tensors, "void compute(uint run) {", *statements, "}\n"]
    on.dispatch(
        "map", reads=reads, writes=writes, push=parameters.values, threads=walk.runs, generated="\n".join(lines)
    )


def _use_lanes(on: Lowering, walk: Walk) -> bool:
    """A long walk along one axis has runs of four whatever its length. Returns whether elements may be left over."""
    walk.use_lanes()
    is_long = len(walk.sizes) == 1 and hint(walk.sizes[0]) >= LARGE and on.device.kind != "cpu"
    if is_ragged := walk.lanes == 1 and is_long and walk.sizes[0] >= 4:
        walk.lanes = 4
    return is_ragged


def _turn_to_crossing(on: Lowering, walk: Walk, views: Mapping[str, View]) -> bool:
    """If a large operand's elements adjoin along another axis than the walk's first, make that axis its second."""
    if on.device.kind == "cpu" or hint(walk.runs) * walk.lanes < LARGE or hint(walk.sizes[0]) < 16:
        return False
    for name in views:
        strides = hint(tuple(walk.strides[name]))
        if min(strides) == 1 and strides[0] > 2:
            axis = strides.index(1)
            for values in (walk.sizes, *walk.strides.values()):
                values.insert(1, values.pop(axis))
            return True
    return False


def _tiles(walk: Walk, parameters: Parameters) -> tuple[int, int, dict[str, int | str]]:
    """The lines of one invocation, the number of invocations, and the defines."""
    line, lines = walk.sizes[0] // walk.lanes, walk.sizes[1]
    rows = 4 if divides(4, lines) else 1
    deep = lines // rows if are_known([lines]) and lines // rows <= _WHOLE_SIDE else _TILE_LINES
    wide = line if are_known([line]) and line <= _WHOLE_SIDE else _TILE_RUNS
    across, down = ceil_divide(line, wide), ceil_divide(lines // rows, deep)
    parameters.require("tiles_across", across, "Divisor")
    parameters.require("tiles_down", down, "Divisor")
    defines: dict[str, int | str] = {"LINE": parameters.add("line", line), "LINES": parameters.add("lines", lines)}
    defines |= {"ROWS": rows, "TILE_RUNS": wide, "TILE_LINES": deep, "DOWN_FIRST": hint(down) < hint(across)}
    return rows, across * down * wide * deep * math.prod(walk.sizes[2:]), defines


def _moves_down(view: View, name: str, walk: Walk) -> bool:
    """Whether the elements of four lines can be loaded as one vector."""
    across, down, *outer = walk.strides[name]
    is_aligned = all(divides(4, n) for n in (across, *outer, view.spec.offset, view.spec.low))
    return same(down, 1) and is_aligned and view.dtype.kind == "f"


def copy(on: Lowering, source: View, target: View) -> None:
    """Copy with broadcasting, converting to the target's dtype."""
    value = "x" if source.dtype == target.dtype else f"to_{target.dtype.name}(x)"
    map_elements(on, f"y = {value};", reads={"x": source}, writes={"y": target})


def dense_copy(on: Lowering, view: View, order: Sequence[int] | None = None) -> View:
    """A copy in scratch memory, with its axes in that order, slowest first."""
    copy(on, view, target := on.scratch(Spec.dense(view.shape, view.dtype, order)))
    return target


def densely(on: Lowering, view: View) -> View:
    """The view, or if it has gaps or runs backwards a copy."""
    return view if view.spec.is_dense else dense_copy(on, view, view.spec.order())


def padded_weight(
    on: Lowering,
    how: Hashable,
    w: View,
    shape: Sequence[int],
    exists: str,
    place: str,
    indices: Mapping[str, Sequence[int]],
    **numbers: int,
) -> View:
    """Prepack a weight in another shape. An element is the one at `place` in w if it `exists`, and otherwise zero.

    Those two are GLSL, which may name `indices` as the body of map_elements does, and `numbers` as p.name.
    """

    def pack(on: Lowering, w: View, packed: View) -> None:
        parameters = Parameters(**{name: n % 2**32 for name, n in numbers.items()})
        body = f"y = {exists} ? w_load({place}{origin(w, 'w', parameters)}) : VALUE(y)(0);"
        map_elements(on, body, writes={"y": packed}, parameters=parameters, indices=indices, tables={"w": w})

    return on.prepacked(how, w, Spec.dense(shape, w.dtype), pack)


def fill_zero(on: Lowering, target: View) -> None:
    map_elements(on, "y = VALUE(y)(0);", writes={"y": target})
