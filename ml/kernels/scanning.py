"""Lowers running sums along an axis to shaders/ordering/scan.comp."""

from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import DType, Spec, ceil_divide, round_up
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.codegen import Parameters, Walk, glsl_type, origin

_MAX_TURNS = 8192  # lavapipe silently ends an invocation's loops after 65,535 iterations


def _slots(on: Lowering, lines: int, length: int, adjoins: bool) -> int:
    """How many invocations share a line. `adjoins` says that its elements lie side by side."""
    threads = on.device.threads
    in_a_row = next((n for n in (4, 32) if 8 * n >= length), threads)
    shared = in_a_row if adjoins else threads // (32 if lines > 8 else 4)
    is_full = on.device.kind == "cpu" or length <= 8 or (not adjoins and lines >= 1024 * on.device.units)
    key = lines.bit_length(), length.bit_length(), adjoins
    return 1 if on.takes_first("scan", key, "serial", "shared", is_full) else shared


def running_sums(on: Lowering, x: View, y: View, axis: int, dtype: DType, exclusive: bool) -> None:
    """The sums are kept in `dtype`. A few long lines are cut into parts, whose totals are summed first."""
    order = [one for one in y.spec.order() if y.shape[one] != 1]
    walk = Walk.over("line", y.shape, [one for one in order if one != axis], {"x": x.strides, "y": y.strides})
    lines, length, adjoins = walk.runs, y.shape[axis], order[-1:] == [axis]
    slots = _slots(on, hint(lines), hint(length), adjoins)
    tiles, turn = ceil_divide(lines, on.device.threads // slots), 4 * slots
    parts = min(4 * on.device.units // hint(tiles), hint(length) // (4 * turn))
    parts = parts if parts > 2 and hint(length) > 16 * turn else 1
    while ceil_divide(length, parts) > turn * _MAX_TURNS:
        parts *= 4

    parameters = Parameters(lines=lines, count=length, parts=parts, span=round_up(ceil_divide(length, parts), turn))
    parameters.add("tiles", tiles, "Divisor")
    parameters.add("x_step", x.strides[axis] % 2**32)
    parameters.add("y_step", y.strides[axis] % 2**32)
    start = origin(x, "x", parameters)
    locate, offsets, _ = walk.code(parameters)
    code = [
        f"#define Sum {glsl_type(dtype)}",
        f"#define to_sum to_{dtype.name}",
        f"uvec2 locate(uint line) {{ {locate} return uvec2({offsets['x']}{start}, {offsets['y']}); }}\n",
    ]
    is_packed = dtype.kind == "f" and x.spec.is_aligned(4, axis) and y.spec.is_aligned(4, axis)
    defines = {"SLOTS": slots, "ADJOIN": adjoins, "PACKED": is_packed, "OWN": not exclusive}

    def dispatch(reads: dict[str, View], result: View) -> None:
        on.dispatch(
            "scan",
            reads=reads,
            writes={"y": result},
            push=parameters.values,
            groups=tiles * parts,
            defines={**defines, "TOTALS": result is not y},
            generated="\n".join([parameters.declaration(reads, ["y"]), *code]),
        )

    if parts == 1:
        dispatch({"x": x}, y)
        return
    totals, before = (on.scratch(Spec.dense((lines, parts), dtype)) for _ in range(2))
    dispatch({"x": x}, totals)
    running_sums(on, totals, before, 1, dtype, True)
    dispatch({"x": x, "before": before}, y)
