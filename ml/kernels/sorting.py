"""A merge sort in which each invocation finds the one element that belongs in its place."""

from pumice.engine.ir.sizes import are_known, hint
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.codegen import Parameters
from pumice.ml.kernels.mapping import map_elements

# The search finds how many of the elements before this place come from the left run.
_MERGE = """
uint left = place & ~(2 * p.width - 1), right = min(left + p.width, p.count), before = place - left;
uint lefts = right - left, rights = min(p.width, p.count - right);
uint low = before - min(before, rights), high = min(before, lefts);
while (low < high) {
    uint middle = (low + high) / 2;
    if (op_less(x_load(right + before - middle - 1), x_load(left + middle))) high = middle; else low = middle + 1;
}
uint a = left + low, b = right + before - low;
bool first = low < lefts;
if (first && before - low < rights) first = !op_less(x_load(b), x_load(a));
y = x_load(first ? a : b);
"""


def sort(on: Lowering, x: View) -> View:
    """Sort the integers of a dense scratch vector in ascending order. `x` is overwritten, and may be the result."""
    count, other, width = x.spec.size, on.scratch(x.spec), 1
    # An extra pass only copies, so a symbolic count gets enough passes to grow fourfold.
    covered = count if are_known([count]) else 4 * hint(count)
    while width < covered or width < count:
        parameters = Parameters(width=width, count=count)
        map_elements(on, _MERGE, writes={"y": other}, parameters=parameters, indices={"place": (1,)}, tables={"x": x})
        x, other, width = other, x, 2 * width
    return x
