"""The Python half of shaders/windows/planes.glsl: what the pooling and resize kernels share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pumice.engine.ir.spec import ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import PUSH_WORDS, Lowering
from pumice.ml.kernels.axes import AxisMap
from pumice.ml.kernels.codegen import Parameters, longest_run

Operation: TypeAlias = Literal["sum", "max", "min", "route"]
CHANNEL, COLUMN = 1, 3
_REQUIRED_WORDS = 7  # the count of invocations, and three Divisors


@dataclass(frozen=True)
class WindowWork:
    """One pooling or resize, which computes y from x, both [N, C, H, W]. If it is `transposed`, x is the gradient of
    the maps' outputs, and y that of their inputs."""

    operation: Operation
    rows: AxisMap
    columns: AxisMap
    transposed: bool
    x: View
    y: View
    places: View | None = None  # which tap of each window won: written by max and min, and read by route

    @property
    def channels_adjoin(self) -> bool:
        return self.y.shape[CHANNEL] > 1 and self.y.strides[CHANNEL] == 1

    def taps(self, tile: int = 1) -> tuple[int, int]:
        return self.rows.taps(self.transposed, tile), self.columns.taps(self.transposed)

    def runs(self, lanes: int, x_columns: int, y_columns: int) -> tuple[int, int]:
        """How many elements of x and of y one access moves, in tiles of that many channels and columns."""
        if lanes > 1:
            return lanes, lanes
        return longest_run(self.x.spec, COLUMN, x_columns), longest_run(self.y.spec, COLUMN, y_columns)


def as_planes(view: View, spatial: int) -> View:
    """View as [N, C, H, W], with size 1 for the axes that it lacks."""
    shape, strides = list(view.shape), list(view.strides)
    if spatial == 1:
        shape.insert(-1, 1)
        strides.insert(-1, 0)
    return view.restride([1] * (4 - len(shape)) + shape, [0] * (4 - len(shape)) + strides)


class Launcher:
    """Collects one kernel's defines and push constants."""

    def __init__(
        self,
        work: WindowWork,
        lanes: int,
        tile: tuple[int, int],
        runs: tuple[int, int],
        run_axis: int,
        reserved: int = 0,
    ) -> None:
        """`reserved` words of push constants are kept for the caller to `require`."""
        self.work = work
        self.parameters = parameters = Parameters(PUSH_WORDS - _REQUIRED_WORDS - reserved)
        images, channels, height, width = work.y.shape
        counts = {
            "channels": channels // lanes,
            "rows": ceil_divide(height, tile[0]),
            "columns": ceil_divide(width, tile[1]),
        }
        self.threads = images * counts["channels"] * counts["rows"] * counts["columns"]
        for name, count in counts.items():
            parameters.require(name, count, "Divisor")
        origin = work.x.spec.offset - work.x.spec.low
        self.defines: dict[str, int | str] = {
            "OPERATION": work.operation.upper(),
            "CHANNELS_FIRST": work.channels_adjoin,
            "LANES": lanes,
            "X_ORIGIN": parameters.add("x_origin", origin) if origin else "0u",
        }
        for name, view, run in zip("xy", (work.x, work.y), runs, strict=True):
            own: dict[str, int | str] = {"RUN": run, "RUN_BYTES": run * view.dtype.itemsize}
            for axis, (word, stride) in enumerate(
                zip(("image", "channel", "row", "column"), view.strides, strict=True)
            ):
                if run > 1 and axis == run_axis:
                    own[word.upper()] = "1u"
                else:
                    # With the factor in plain sight, the compiler cancels it against the division by the run.
                    runs_apart = parameters.add(f"{name}_{word}", stride // run % 2**32)
                    own |= {word.upper(): f"({runs_apart} * {run}u)", f"{word.upper()}_RUNS": runs_apart}
            own["HEIGHT"] = parameters.add(f"{name}_height", view.shape[2], "int")
            own["WIDTH"] = parameters.add(f"{name}_width", view.shape[3], "int")
            self.defines |= {f"{name.upper()}_{key}": value for key, value in own.items()}
        if work.places is not None:
            self.defines["PLACES_BYTES"] = work.places.dtype.itemsize

    def dispatch(
        self,
        on: Lowering,
        kernel: str,
        reads: Mapping[str, View] | None = None,
        writes: Mapping[str, View] | None = None,
        parts: int = 1,
        groups: int | None = None,
    ) -> None:
        work = self.work
        places = {} if work.places is None else {"places": work.places}
        reads = {"x": work.x, **(places if work.operation == "route" else {}), **(reads or {})}
        writes = writes or {"y": work.y, **({} if work.operation == "route" else places)}
        self.parameters.require("threads", self.threads * parts)
        on.dispatch(
            kernel,
            reads=reads,
            writes=writes,
            push=dict(self.parameters.values),
            groups=groups,
            threads=self.threads * parts,
            defines=self.defines,
            generated=self.parameters.declaration(reads, writes) + "\n",
        )
