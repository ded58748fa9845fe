"""Lowers rotary embeddings to shaders/pointwise/rotary.comp."""

from collections.abc import Sequence
from typing import NamedTuple

from pumice.engine.ir.sizes import all_same, are_known, divides
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.codegen import Number, Parameters, Walk, literal, origin


class _OnlySymbolic(Parameters):
    """Writes known numbers into the code, which leaves the push constants for those that come at launch."""

    def add(self, name: str, value: Number, kind: str = "uint") -> str:
        return literal(value, kind) if are_known([value]) else super().add(name, value, kind)


class Operands(NamedTuple):
    x: View
    cos: View  # [..., 2, pairs], as the sines are
    sin: View
    y: View


def rotate(on: Lowering, each: Sequence[Operands], is_interleaved: bool, axis: int, skipped: int) -> None:
    """Lower rotary embeddings. The first `skipped` rows along `axis` stay as they are, and the tables start after
    them."""
    width, turned = int(each[0].x.shape[-1]), 2 * int(each[0].cos.shape[-1])
    lanes = 4 if width % 4 == 0 and turned % (4 if is_interleaved else 8) == 0 else 1
    parameters = Parameters() if all(are_known(own.x.shape) for own in each) else _OnlySymbolic()
    reads, writes, declared, body, runs = dict[str, View](), dict[str, View](), [], [], 0
    for i, own in enumerate(each):
        views, rank = {f"{name}{i}": view for name, view in own._asdict().items()}, own.x.spec.rank - 1
        strides = {"place": tuple(int(one == axis and skipped > 0) for one in range(rank))}
        for name, view in views.items():
            is_table = name.startswith(("cos", "sin"))
            strides[name] = (*[0] * (rank + 1 + is_table - view.spec.rank), *view.strides)
            (writes if name.startswith("y") else reads)[name] = view
            declared += _declarations(name, view, is_table, is_interleaved, lanes, parameters)
        walk = Walk.over(f"row{i}", own.x.shape[:-1], [one for one in own.y.spec.order() if one < rank], strides)
        locate, offsets, _ = walk.code(parameters)
        starts = {name: offsets[name] + origin(view, name, parameters) for name, view in views.items()}
        for name in (f"cos{i}", f"sin{i}") if skipped else ():  # A row that is skipped reads the tables' first.
            starts[name] += f" - min(place, {skipped}u) * {parameters.add(f'{name}_row', strides[name][axis] % 2**32)}"
        end = parameters.add(f"runs{i}", count := walk.runs * (width // lanes))
        body += [
            f"if (run < {end}) {{ uint row{i} = run / RUNS; {locate} uint place = {offsets['place']};",
            f"TURN({', '.join(views)}, run, place < {skipped}u, {', '.join(starts.values())}) return; }}",
            f"run -= {end};",
        ]
        runs += count
    parameters.require("runs", runs)
    on.dispatch(
        "rotary",
        reads=reads,
        writes=writes,
        push=parameters.values,
        threads=runs,
        defines={"WIDTH": width, "TURNED": turned, "LANES": lanes, "INTERLEAVED": is_interleaved},
        generated="\n".join([parameters.declaration(), *declared, "void compute(uint run) {", *body, "}\n"]),
    )


def _declarations(
    name: str, view: View, is_table: bool, is_interleaved: bool, lanes: int, parameters: Parameters
) -> list[str]:
    """The tensor, its steps within a row, and whether a run of it is one access."""
    steps = dict(zip(("SIDE", "PAIR") if is_table else ("STEP",), view.strides[-1 - is_table :], strict=True))
    within = (1, 2) if is_table and is_interleaved else (1,)
    others = *view.strides[: -len(within)], view.spec.offset, view.spec.low
    is_packed = lanes == 4 and all_same(view.strides[-len(within) :], within) and all(divides(4, n) for n in others)
    lines = [f"{'OUTPUT' if name.startswith('y') else 'INPUT'}({name})", f"#define {name}_PACKED {int(is_packed)}"]
    for key, step in steps.items():
        code = f"{step}u" if step in (0, 1, 2) else parameters.add(f"{name}_{key.lower()}", step % 2**32)
        lines.append(f"#define {name}_{key} {code}")
    return lines
