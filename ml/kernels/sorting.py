"""A stable sort along the last axis, which keeps only the first k elements of each sorted run.

shaders/ordering/sort_runs.comp sorts short runs. Each later pass merges pairs of runs, and in it each invocation finds
the one element that belongs in its place. A row holds its runs side by side, and all but the last are equally long.
"""

from collections.abc import Mapping

from pumice.engine.ir.sizes import are_known, hint, smallest
from pumice.engine.ir.spec import FLOAT32, INT32, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.codegen import Parameters, Walk, glsl_type, origin
from pumice.ml.kernels.mapping import map_elements

# The search finds how many of the elements before this place come from the left run.
_MERGE = """
uint run = place / p.kept, before = place - run * p.kept;
uint left = 2 * run * p.had, right = min(left + p.had, p.count);
uint lefts = right - left, rights = min(p.had, p.count - right);
left += row; right += row;
uint low = before - min(before, rights), high = min(before, lefts);
while (low < high) {{
    uint middle = (low + high) / 2;
    VALUE(keys) a = keys_load(right + before - middle - 1), b = keys_load(left + middle);
    if ({precedes}) high = middle; else low = middle + 1;
}}
bool first = low < lefts;
if (first && before - low < rights) {{
    VALUE(keys) a = keys_load(right + before - low), b = keys_load(left + low);
    first = !({precedes});
}}
uint source = first ? left + low : right + before - low;
key = keys_load(source);
index = to_{index}(indices_load(source));
"""


def sort(
    on: Lowering, x: View, values: View, indices: View, descending: bool = False, payload: View | None = None
) -> None:
    """Fill `values` with the first elements of each row of x in sorted order. NaN counts as the largest.

    `indices` gets their places in the row, or what `payload` holds there. That is int32, and laid out as x is.
    """
    (*rows, length), k = x.shape, values.shape[-1]
    reads, results = {"x": x} if payload is None else {"x": x, "payload": payload}, {"key": values, "index": indices}
    covered = length if are_known([length]) else 4 * hint(length)  # a pass too many only copies
    width = _first_width(on, x, covered)

    def left_after(width: int) -> tuple[int, int]:
        """How many elements a run of that width keeps, and a row."""
        kept = smallest(width, k)
        return kept, length // width * kept + smallest(length % width, kept)

    had, count = left_after(width)
    if width >= covered and width >= length:
        _sort_runs(on, reads, results, width, had, descending)
        return
    lesser, greater = "ba" if descending else "ab"
    precedes = f"op_less({lesser}, {greater})"
    precedes += f" || (isnan({greater}) && !isnan({lesser}))" * (x.dtype.kind == "f")
    word = FLOAT32 if x.dtype.kind == "f" else INT32  # which is quicker to write than less
    dtypes = {"key": x.dtype if x.dtype.itemsize > 2 else word, "index": INT32}
    current, spare = ({n: on.scratch(Spec.dense((*rows, count), dtypes[n])) for n in results} for _ in range(2))
    _sort_runs(on, reads, runs := current, width, had, descending)
    while runs is not results:
        width *= 2
        parameters = Parameters(had=had, count=count)
        had, count = left_after(width)
        parameters.add("kept", had)
        left = Spec.dense((*rows, count), INT32)
        is_last = width >= covered and width >= length
        merged = results if is_last else {n: view.restride(left.shape, left.strides) for n, view in spare.items()}
        map_elements(
            on,
            _MERGE.format(precedes=precedes, index=merged["index"].dtype.name),
            writes=merged,
            parameters=parameters,
            indices={"place": [0] * len(rows) + [1], "row": [*runs["key"].strides[:-1], 0]},
            tables={"keys": runs["key"], "indices": runs["index"]},
        )
        runs, current, spare = merged, spare, current


def _first_width(on: Lowering, x: View, length: int) -> int:
    """Shared memory holds 2,048 ranks and places, or half as many of 64 bits. Barriers are slow on a CPU."""
    if on.takes_first("sort", length.bit_length(), "merges", "bitonic", on.device.kind == "cpu"):
        return 1
    return min(1 << (length - 1).bit_length(), 2048 if glsl_type(x.dtype) in ("int", "float") else 1024)


def _sort_runs(
    on: Lowering, reads: Mapping[str, View], writes: Mapping[str, View], width: int, kept: int, descending: bool
) -> None:
    x = reads["x"]
    views, length = {"x": x, **writes}, x.shape[-1]
    walk = Walk.over("row", x.shape, range(x.spec.rank - 1), {name: view.strides for name, view in views.items()})
    runs, tile = ceil_divide(length, width), max(width, 2 * on.device.threads)
    steps = {f"{name}_step": view.strides[-1] % 2**32 for name, view in views.items()}
    parameters = Parameters(rows=walk.runs, count=length, kept=kept, **steps)
    parameters.add("runs", runs, "Divisor")
    start = origin(x, "x", parameters)
    locate, offsets, _ = walk.code(parameters)
    firsts = f"uvec3({offsets['x']}{start}, {offsets['key']}, {offsets['index']})"
    rank = "uint" if glsl_type(x.dtype) in ("int", "float") else "ivec2"
    keep = next((n for n in (16, 64, 256) if n < width and hint(kept) <= n and kept <= n), width)
    on.dispatch(
        "sort_runs",
        reads=reads,
        writes=writes,
        push=parameters.values,
        groups=ceil_divide(walk.runs * runs, tile // width),
        defines={"RUN": width, "TILE": tile, "KEEP": keep, "RANK": rank, "DESCENDING": descending},
        generated=f"{parameters.declaration(reads, writes)}\nuvec3 locate(uint row) {{ {locate} return {firsts}; }}\n",
    )
