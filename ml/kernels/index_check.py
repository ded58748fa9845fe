"""Notes an index that is out of range, for engine/runtime/device_errors.py to raise at the next read.

The check is a small dispatch of its own. It only reads the indices, so it runs beside the operator's kernel with no
barrier between them, and it looks at each index once, however large the slice that the index picks.
"""

from collections.abc import Sequence

from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.codegen import Parameters, origin
from pumice.ml.kernels.mapping import for_each


def check_indices(
    on: Lowering, index: View, sizes: Sequence[int], record: View, *, wraps: bool, ignored: int | None = None
) -> None:
    """The last axis of `index` has a coordinate for each of `sizes`. If it `wraps`, negative ones count from the end.

    The record's details are the low and the high word of the index, and the size.
    """
    if not index.spec.size:
        return
    parameters, strides = Parameters(), {"entry": index.strides[:-1]}
    step = parameters.add("step", index.strides[-1] % 2**32) if len(sizes) > 1 else "0u"
    counts = "true" if ignored is None else f"value != {parameters.add('ignored', ignored, 'uvec2')}"
    statements = [f"uint first = entry{origin(index, 'index', parameters)}; uvec2 value, place;"]
    for k, length in enumerate(sizes):
        size = parameters.add(f"size{k}", length)
        statements += [
            f"place = value = to_int64(index_load(first + {k}u * {step}));",
            f"if (is_negative(value)) place = op_add(value, uvec2({size}, 0));" if wraps else "",
            f"if ({counts} && (place.y != 0 || place.x >= {size})) record_note(uvec3(value, {size}));",
        ]
    body = "\n".join(statements)
    for_each(on, index.shape[:-1], strides, body, parameters, {"index": index}, {"record": record}, "ERROR_RECORD")
