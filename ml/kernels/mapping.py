"""Lowers elementwise GLSL to shaders/pointwise/map.comp."""

from collections.abc import Iterable, Mapping, Sequence

from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.codegen import Parameters, Walk, access, origin

_LEAST_BYTES = 32  # An invocation should move this much. With less, starting workgroups takes longer than their work.
_MAX_TURNS = 8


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
    walk.use_lanes()
    share = on.device.threads * _turns(on, walk, views.values())
    parameters.require("runs", walk.runs)
    parameters.require("share", share)
    locate, offsets, steps = walk.code(parameters)
    moves = {
        name: f"({name}, {name}_run, {offsets[name]}{origin(view, name, parameters)}, {steps[name]})"
        for name, view in views.items()
    }
    lines = [
        f"#define LANES {walk.lanes}",
        parameters.declaration(),
        *(f"INPUT({name})" for name in (*reads, *tables)),
        *(f"OUTPUT({name})" for name in writes),
        "void compute(uint run) {",
        locate,
        *(f"VALUE({name}) {name}_run[LANES];" for name in views),
        *(f"FETCH_{access(view, name, walk)}{moves[name]}" for name, view in reads.items()),
        "UNROLLED(at_lane, LANES) {",
        *(f"VALUE({name}) {name} = {name}_run[at_lane];" for name in reads),
        *(f"uint {name} = {offsets[name]} + at_lane * {steps[name]};" for name in indices),
        *(f"VALUE({name}) {name};" for name in writes),
        body,
        *(f"{name}_run[at_lane] = {name};" for name in writes),
        "}",
        *(f"PUT_{access(view, name, walk).replace('ONE', 'EACH')}{moves[name]}" for name, view in writes.items()),
        "}",
    ]
    on.dispatch(
        "map",
        reads={**reads, **tables},
        writes=writes,
        push=parameters.values,
        groups=ceil_divide(walk.runs, share),
        defines={} if on.device.kind == "cpu" else {"IN_TURNS": 1},
        generated="\n".join(lines) + "\n",
    )


def copy(on: Lowering, source: View, target: View) -> None:
    """Copy with broadcasting, converting to the target's dtype."""
    value = "x" if source.dtype == target.dtype else f"to_{target.dtype.name}(x)"
    map_elements(on, f"y = {value};", reads={"x": source}, writes={"y": target})


def fill_zero(on: Lowering, target: View) -> None:
    map_elements(on, "y = VALUE(y)(0);", writes={"y": target})
