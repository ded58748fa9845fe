"""Lowers gathers and scatters. ml/ops/indexing.py says how an index is laid out; `axis` is the first indexed axis."""

import math
from collections.abc import Sequence

from pumice.engine.ir.sizes import same
from pumice.engine.ir.spec import INT32, Shape, Spec, ceil_divide, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.codegen import Parameters, origin
from pumice.ml.kernels.mapping import for_each, map_elements
from pumice.ml.kernels.sorting import sort

_MAX_CPU_TERMS = 8192  # for each of four lanes: lavapipe silently ends an invocation's loops after 65,535 iterations


def around(axis: int, own: Shape, index: Shape, picks: Sequence[int] | None = None) -> Shape:
    """Turn the sizes or strides of x into those of the picked elements. The new axes get `picks`, or zeros."""
    after = own[axis + index[-1] :]
    count = len(index) - 1 - axis - len(after)
    return (*own[:axis], *((0,) * count if picks is None else picks[axis:][:count]), *after)


def _locate(axis: int, x: Spec, index: View, parameters: Parameters, tag: str = "") -> str:
    """GLSL that reads the coordinates at `entry` of the index. It sets `inside`, and sets `place` to the
    element's position in x, counted from `base`. `tag` tells the strides of two such in one kernel apart."""
    lines = ["bool inside = true; uint place = base; uvec2 wide; int i;"]
    first = f"entry{origin(index, 'index', parameters)}"
    step = parameters.add("step", index.strides[-1] % 2**32) if index.shape[-1] > 1 else "0u"
    for k in range(index.shape[-1]):
        size = parameters.add(f"size{k}", x.shape[axis + k])
        stride = parameters.add(f"stride{tag}{k}", x.strides[axis + k] % 2**32)
        lines.append(
            f"wide = to_int64(index_load({first} + {k}u * {step})); i = int(wide.x);"
            f"inside = inside && wide == to_int64(i); if (i < 0) i += int({size});"
            f"inside = inside && uint(i) < {size}; place += uint(i) * {stride};"
        )
    return "\n".join(lines)


def gather(on: Lowering, axis: int, x: View, index: View, y: View) -> None:
    parameters = Parameters()
    body = _locate(axis, x.spec, index, parameters)
    body += f"y = VALUE(y)(0); if (inside) y = x_load(place{origin(x, 'x', parameters)});"
    indices = {"entry": index.strides[:-1], "base": around(axis, x.strides, index.shape)}
    tables = {"x": x, "index": index}
    map_elements(on, body, writes={"y": y}, parameters=parameters, indices=indices, tables=tables)


def _slices(axis: int, x: Spec, index: View, updates: View) -> tuple[Spec, list[int | None], int]:
    """The elements of x that share an index entry are a slice.

    Gives a dense Spec with an element for each slice; for each axis of x that runs through a slice, that axis of
    the updates; and how many entries may name one slice.
    """
    shift, indexed = updates.spec.rank - x.rank, range(axis, axis + index.shape[-1])
    theirs = [None if a in indexed else a + shift * (a > axis) for a in range(x.rank)]
    together = [a if a is not None and index.shape[a] == 1 else None for a in theirs]
    targets = Spec.dense([n if a is None else 1 for n, a in zip(x.shape, together, strict=True)], INT32)
    return targets, together, math.prod(index.shape[a] for a in range(updates.spec.rank) if a not in theirs)


def overwrite(on: Lowering, axis: int, index: View, updates: View, y: View) -> None:
    """Lower a scatter with no reduction. If several entries name one slice, the last writes it: an atomic maximum of
    the entries' numbers, with an integer for each slice, finds that one."""
    targets, _, repeats = _slices(axis, y.spec, index, updates)
    strides = {"entry": index.strides[:-1], "base": around(axis, y.strides, index.shape), "own": updates.strides}
    reads, parameters, body = {"index": index, "updates": updates}, Parameters(), "bool is_last = true;"
    if not same(repeats, 1) and y.spec.size:
        entries, reads["last"] = Spec.dense(index.shape[:-1], INT32), on.scratch(targets)
        strides |= {"number": entries.strides, "slices": around(axis, targets.strides, index.shape)}
        marks = {"entry": strides["entry"], "base": strides["slices"], "number": entries.strides}
        for declared, mark in (("OUTPUT", "last_store(place, 0)"), ("MAXIMUM", "last_raise(place, int(number))")):
            code = f"{_locate(axis, targets, index, own := Parameters())} if (inside) {mark};"
            for_each(on, entries.shape, marks, code, own, {"index": index}, {"last": reads["last"]}, declared)
        find = _locate(axis, targets, index, parameters, "_of_slices")
        body += f"{{ uint base = slices; {find} is_last = inside && last_load(place) == int(number); }}"
    value = f"updates_load(own{origin(updates, 'updates', parameters)})"
    body += _locate(axis, y.spec, index, parameters)
    body += f"if (inside && is_last) y_store(place{origin(y, 'y', parameters)}, {value});"
    for_each(on, updates.shape, strides, body, parameters, reads, {"y": y})


# The updates are sorted by target, so an element's lie side by side, from its start to the next target's.
_FIND_START = """
uint low = row, high = row + p.count;
while (low < high) {
    uint middle = (low + high) / 2;
    if (uint(places_load(middle)) < target) low = middle + 1; else high = middle;
}
start = int(low);
"""
# One pass skips the first `skipped` of an element's updates, and combines up to `most`.
_COMBINE = """
y = x;
for (uint i = starts_load(target) + p.skipped, end = min(starts_load(target + 1), i + p.most); i < end; i++)
    y = op_{reduction}(y, updates_load(uint(sources_load(i)) + rest{origin}));
"""


def _sorted_updates(on: Lowering, axis: int, targets: Spec, index: View, updates: View) -> tuple[View, View]:
    """Each entry of the index has a place in `targets` and one in `updates`. Give both, sorted by the first.

    The axes before the indexed ones make rows, which are sorted apart.
    """
    entries, parameters = index.shape[:-1], Parameters()
    rows = Spec.dense([*entries[:axis], math.prod(entries[axis:])], INT32)
    places, sources, sorted_places, sorted_sources = (on.scratch(rows) for _ in range(4))
    shaped, in_row = Spec.dense(entries, INT32), (0,) * axis + targets.strides[axis:]
    map_elements(
        on,
        _locate(axis, targets, index, parameters) + "target = int(inside ? place : 0x7fffffffu); source = int(own);",
        writes={"target": View(places.storage, shaped), "source": View(sources.storage, shaped)},
        parameters=parameters,
        indices={"entry": index.strides[:-1], "base": around(axis, in_row, index.shape), "own": updates.strides},
        tables={"index": index},
    )
    sort(on, places, sorted_places, sorted_sources, payload=sources)
    return sorted_places, sorted_sources


def combine(on: Lowering, axis: int, reduction: str, x: View, index: View, updates: View, y: View) -> None:
    """Lower a reduction, in which each element collects its own updates in a fixed order. The elements of a
    slice that share an index entry are sorted as one."""
    targets, together, repeats = _slices(axis, x.spec, index, updates)
    places, sources = _sorted_updates(on, axis, targets, index, updates)
    starts = on.scratch(Spec.dense([*places.shape[:-1], math.prod(targets.shape[axis:]) + 1], INT32))
    map_elements(
        on,
        _FIND_START,
        writes={"start": starts},
        parameters=Parameters(count=places.shape[-1]),
        indices={"target": [0] * axis + [1], "row": [*places.strides[:-1], 0]},
        tables={"places": places},
    )
    indices = {
        "target": [*starts.strides[:-1], *targets.strides[axis:]],
        "rest": [0 if own is None else updates.strides[own] for own in together],
    }
    most = _MAX_CPU_TERMS if on.device.kind == "cpu" else repeats
    passes = range(ceil_divide(repeats, most))
    between = y.spec.like(dtype=sum_dtype(y.dtype) if y.dtype.kind == "f" else y.dtype)
    spare = [on.scratch(between) for _ in passes[1:3]]
    for number in passes:
        result = y if number == passes[-1] else spare[number % 2]
        parameters = Parameters(skipped=number * most, most=most)
        body = _COMBINE.format(reduction=reduction, origin=origin(updates, "updates", parameters))
        map_elements(
            on,
            body + ("y = to_bool(y);" if y.dtype.kind == "b" else ""),
            reads={"x": x},
            writes={"y": result},
            parameters=parameters,
            indices=indices,
            tables={"starts": starts, "sources": sources, "updates": updates},
        )
        x = result
