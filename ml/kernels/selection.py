"""A stable merge sort along the last axis, which keeps only the first k elements of each sorted run.

As in sorting.py, each invocation finds the one element that belongs in its place. A row holds its runs side by side,
and all but the last are equally long.
"""

from pumice.engine.ir.sizes import are_known, hint, smallest
from pumice.engine.ir.spec import FLOAT32, INT32, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.codegen import Parameters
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
index = {widen}(indices_load(source));
"""


def select(on: Lowering, x: View, values: View, indices: View, descending: bool) -> None:
    """Fill `values` with the first elements of each row of x in sorted order. NaN counts as the largest."""
    (*rows, length), k = x.shape, values.shape[-1]
    lesser, greater = "ba" if descending else "ab"
    precedes = f"op_less({lesser}, {greater})"
    precedes += f" || (isnan({greater}) && !isnan({lesser}))" * (x.dtype.kind == "f")
    dtypes = x.dtype if x.dtype.itemsize > 2 else FLOAT32 if x.dtype.kind == "f" else INT32, INT32  # words are quicker
    current, spare = ([on.scratch(Spec.dense(x.shape, dtype)) for dtype in dtypes] for _ in range(2))
    (keys, origins), place = current, [0] * len(rows) + [1]
    writes = {"key": keys, "index": origins}
    map_elements(on, "key = x; index = int(place);", reads={"x": x}, writes=writes, indices={"place": place})
    covered = length if are_known([length]) else 4 * hint(length)  # a pass too many only copies
    width, had, count, is_last = 1, 1, length, False
    while not is_last:
        width *= 2
        is_last = width >= covered and width >= length
        kept = smallest(width, k)
        parameters = Parameters(kept=kept, had=had, count=count)
        had, count = kept, length // width * kept + smallest(length % width, kept)
        left = Spec.dense((*rows, count), INT32)
        key, index = (values, indices) if is_last else (view.restride(left.shape, left.strides) for view in spare)
        map_elements(
            on,
            _MERGE.format(precedes=precedes, widen=f"to_{index.dtype.name}"),
            writes={"key": key, "index": index},
            parameters=parameters,
            indices={"place": place, "row": [*keys.strides[:-1], 0]},
            tables={"keys": keys, "indices": origins},
        )
        keys, origins, current, spare = key, index, spare, current
