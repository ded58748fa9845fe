"""Every public operator and its backward beside PyTorch's, in float32, at a small, a large and an awkward size.

"Eager" is calls from Python, one after the other. "Captured" is the launches of `pm.capture` beside a CUDA graph, each
repeated in one submit, so it holds no time of Python's. Several processes first compile their shares of the cases and
check the results. Then they take turns to time them.
"""

import contextlib
import functools
import multiprocessing
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import choices
import measure
import torch
from clock import timed
from operator_cases import CASES, SIZES, UNTIMED, Case, Operand, Tensor, Torch

import pumice as pm
from pumice.engine.lowering.plan import Launch
from pumice.ml.capture import Captured

TORCH = Torch()
MAX_WORKERS = 14
SECONDS = 0.002  # for one figure, which has at least five timings


@functools.lru_cache(maxsize=24)
def made(operand: Operand, place: int) -> tuple[torch.Tensor, pm.Matrix]:
    """A tensor and a Matrix with the same seeded values."""
    torch.manual_seed(place)
    shape, options = operand.shape, {"device": measure.DEVICE}
    if operand.kind in ("index", "permutation"):
        tensor = torch.randint(operand.limit, shape, **options) if operand.limit else torch.randperm(*shape, **options)
    elif operand.kind == "normal":
        tensor = torch.randn(shape, **options)
    else:
        unit = torch.rand(shape, **options) * 2 - 1
        tensor = {"unit": unit, "mask": unit > 0}.get(operand.kind, unit + 1.5)
    return tensor, pm.matrix(tensor.cpu().numpy())


def first(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def share_wrong(got: pm.Matrix, want: torch.Tensor) -> float:
    """Of the elements. A few may differ where rounding decides, such as a grid's gradient at the edge of a pixel."""
    got, want = torch.from_numpy(got.numpy()).to(want.device).float(), want.detach().float()
    return float((~((got - want).abs() <= 1e-3 * want.abs().max())).float().mean())


class Pair:
    """One case at one size in both libraries. Each call gives the result, and the gradients if it `trains`."""

    def __init__(self, case: Case, size: str, trains: bool) -> None:
        shape = case.shapes[SIZES.index(size)]
        operands = case.operands(tuple(min(n, 8 + n % 4) for n in shape) if measure.is_small() else shape)
        self.case, self.trains, self.seeds = case, trains, None
        self.learn = [trains and one.kind in ("normal", "positive", "unit") for one in operands]
        tensors, matrices = zip(*map(made, operands, range(len(operands))), strict=True)
        self.tensors, self.matrices = self.leaves(tensors), [x.detach() for x in matrices]
        for x, learns in zip(self.matrices, self.learn, strict=True):
            x.requires_grad = learns
        if trains and (y := first(case.call(TORCH, *self.tensors))).requires_grad:
            tensor, matrix = made(type(operands[0])(tuple(y.shape)), -1)
            self.seeds = tensor.to(y.dtype), matrix.astype(str(y.dtype).removeprefix("torch."))

    def leaves(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return [x.detach().requires_grad_(learns) for x, learns in zip(tensors, self.learn, strict=True)]

    def ours(self) -> list[pm.Matrix | None]:
        y = first(self.case.call(pm, *self.matrices))
        if not self.trains:
            return [y]
        for x in self.matrices:
            x.grad = None
        y.backward(self.seeds[1])
        return [y.detach(), *(x.grad for x in self.matrices if x.requires_grad)]

    def theirs(self, tensors: list[torch.Tensor] | None = None) -> list[torch.Tensor]:
        y = first(self.case.call(TORCH, *(tensors := tensors or self.tensors)))
        return [
            y,
            *(torch.autograd.grad(y, [x for x in tensors if x.requires_grad], self.seeds[0]) if self.trains else ()),
        ]

    def captured(self) -> tuple[Captured[[], list[pm.Matrix | None]], list[pm.Matrix | None]] | None:
        """The function and its results, whose memory its launches use. None if it must wait for a size."""
        with contextlib.suppress(pm.CaptureError):
            return (function := pm.capture(self.ours)), function()
        return None

    def check(self) -> None:
        wanted = self.theirs()
        for results in [self.ours(), *(self.captured() or ())[1:]]:
            for got, want in zip(results, wanted, strict=True) if not self.case.is_random else ():
                if (wrong := 0 if got is None else share_wrong(got, want)) > 1e-4:
                    raise ValueError(f"{wrong:.2%} of the elements of {tuple(want.shape)} are not PyTorch's")

    def torch_waits(self) -> bool:
        if measure.DEVICE != "cuda":
            return False
        torch.cuda.set_sync_debug_mode("error")
        try:
            self.theirs()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False


def repeated(call: Callable[[], object], count: int) -> Callable[[], None]:
    def calls() -> None:
        for _ in range(count):
            call()

    return calls


def microseconds(make: Callable[[int], Callable[[], object]], wait: Callable[[], None], most: int) -> float:
    """Of one call. `make(count)` gives a function that starts that many."""
    count = 1 if measure.is_small() else min(max(int(0.4 / timed(make(1), wait, 0)[0]), 1), most)
    return 1e3 * timed(make(count), wait, SECONDS)[0] / count


def submitted(launches: Sequence[Launch], count: int) -> Callable[[], None]:
    queue = pm.default_engine().queue
    with queue.lock:
        recorded = queue.record([(launch.plan.program, launch.addresses) for launch in launches] * count)

    def submit() -> None:
        with queue.lock:
            queue.launch(recorded)

    return submit


def times(pair: Pair) -> dict[str, float | None]:
    wait = pm.default_engine().synchronize
    row = {
        "eager µs": microseconds(functools.partial(repeated, pair.ours), wait, 20),
        "PyTorch eager µs": microseconds(functools.partial(repeated, pair.theirs), measure.synchronize, 20),
        "captured µs": None,
        "CUDA graph µs": None,
    }
    if (kept := pair.captured()) and not pair.torch_waits():
        launches = next(kept[0].graphs()).launches

        def graphed(count: int) -> Callable[[], None]:  # with leaves that belong to the graph's stream
            return measure.graphed(repeated(lambda: pair.theirs(pair.leaves(pair.tensors)), count))

        row["captured µs"] = microseconds(functools.partial(submitted, launches), wait, 20)
        row["CUDA graph µs"] = microseconds(graphed, measure.synchronize, 20)
    row["eager ratio"] = row["PyTorch eager µs"] / row["eager µs"]
    row["captured ratio"] = row["captured µs"] and row["CUDA graph µs"] / row["captured µs"]
    return row


def pairs(name: str) -> Iterator[tuple[str, Pair]]:
    measure.use_precision("float32")
    for size in SIZES:
        for trains in (False, True):
            if (pair := Pair(CASES[name], size, trains)).seeds or not trains:
                yield size, pair


def prepare(name: str) -> None:
    """cuDNN is not tuned while other processes use the GPU. It keeps its choices for deterministic calls apart."""
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    for _, pair in pairs(name):
        pair.check()


def rows_of(name: str) -> list[dict[str, Any]]:
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
    return [
        {"operator": name + ", with backward" * pair.trains, "size": size, **times(pair), "_group": CASES[name].group}
        for size, pair in pairs(name)
    ]


def summary(rows: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """For each group, the geometric means of the ratios, and its worst row."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["_group"]].append(row)
    for group, own in (*groups.items(), ("all", rows)):
        line = {"operators": group, "rows": len(own)}
        for way in ("eager", "captured"):
            for size in SIZES:
                ratios = [row[f"{way} ratio"] for row in own if row["size"] == size and row[f"{way} ratio"]]
                line[f"{way}, {size}"] = statistics.geometric_mean(ratios) if ratios else None
        worst = min(own, key=lambda row: row["captured ratio"] or row["eager ratio"])
        ratio = worst["captured ratio"] or worst["eager ratio"]
        yield line | {"worst": f"{ratio:.2f}: {worst['operator']}, {worst['size']}"}


def run() -> Iterator[dict[str, Any]]:
    names, rows, failures = list(filter(choices.wanted, CASES)), [], []
    count = min(max((os.cpu_count() or 1) - 2, 1), MAX_WORKERS, len(names))
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(count)]
        prepared = [workers[i % count].submit(prepare, name) for i, name in enumerate(names)]
        errors = [future.exception() for future in prepared]
        for i, name in enumerate(names):
            if error := errors[i] or (timing := workers[i % count].submit(rows_of, name)).exception():
                failures.append(f"{name}: {error!r}")
                continue
            rows += timing.result()
            yield from timing.result()
    yield from summary(rows) if rows else ()
    if failures or UNTIMED:
        raise SystemExit("\n".join([*failures, *(f"{name}: it has no case" for name in sorted(UNTIMED))]))
