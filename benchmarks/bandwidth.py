"""Resize, pooling and depthwise kernels on tensors of 256 MB, beside a copy and beside PyTorch on CUDA.

    python benchmarks/bandwidth.py [--only WORD ...] [--megabytes N] [--variants N] [--json FILE]

Each byte of an operator's inputs and outputs counts once. Times are GPU timestamps, with the kernels that the rules
choose (or an earlier Engine.tune). PyTorch gets the better of its two layouts. Every result is checked.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import choices
import numpy as np
import torch
from measure import Launches

import pumice as pm
from pumice.engine.hooks.context import observe
from pumice.engine.ir.spec import channels_last
from pumice.engine.lowering.plan import Launch, Plan, make_plan
from pumice.engine.runtime import timing
from pumice.engine.traces.checking import bounds, describe_error
from pumice.ml.ops.copies import in_order
from pumice.ml.transforms.tracer import MatrixTracer

DTYPES = ("float32", "float16")
LAYOUTS = ("channels-last", "plain")
TOLERANCE = {"float32": 2e-4, "float16": 4e-3}  # of the largest magnitude, against PyTorch in float32
CHANNELS = 64


@dataclass(frozen=True)
class Case:
    name: str
    function: str  # of both pumice and torch.nn.functional
    size: tuple[int, ...]  # of the input
    growth: float = 1  # the output's elements for each of the input's, if it has more
    options: dict[str, Any] = field(default_factory=dict)
    kernel: tuple[int, ...] = ()  # of a depthwise weight

    @property
    def in_pytorch(self) -> bool:
        return self.options.get("mode") != "lanczos3"

    def call(self, module: Any, *operands: Any) -> Any:
        return getattr(module, self.function)(*operands, **self.options)


def _resize(name: str, side: int, to: int, mode: str, **options: Any) -> Case:
    return Case(name, "interpolate", (side, side), max(to / side, 1) ** 2, {"size": to, "mode": mode, **options})


def _pool(kind: str, kernel: int, stride: int, padding: int) -> Case:
    options = {"kernel_size": kernel, "stride": stride, "padding": padding}
    return Case(f"{kind} pool {kernel}x{kernel} stride {stride}", f"{kind}_pool2d", (256, 256), 1, options)


def _depthwise(kernel: tuple[int, ...], stride: int) -> Case:
    options = {"stride": stride, "padding": kernel[0] // 2, "groups": CHANNELS}
    name = f"depthwise {'x'.join(map(str, kernel))} stride {stride}"
    return Case(name, f"conv{len(kernel)}d", (256, 256) if len(kernel) == 2 else (65536,), 1, options, kernel)


CASES = (
    _resize("nearest 2x", 128, 256, "nearest"),
    _resize("bilinear 2x", 128, 256, "bilinear"),
    _resize("bicubic 2x", 128, 256, "bicubic"),
    _resize("lanczos3 2x", 128, 256, "lanczos3"),
    _resize("bilinear 1.5x", 160, 240, "bilinear"),
    _resize("bilinear 2x corners", 128, 256, "bilinear", align_corners=True),
    _resize("nearest 152 to 256", 152, 256, "nearest"),
    _resize("bicubic 152 to 256", 152, 256, "bicubic"),
    _resize("bilinear 256 to 128 antialias", 256, 128, "bilinear", antialias=True),
    _resize("bicubic 256 to 104 antialias", 256, 104, "bicubic", antialias=True),
    _pool("max", 2, 2, 0),
    _pool("max", 3, 2, 1),
    _pool("avg", 2, 2, 0),
    _pool("avg", 3, 1, 1),
    Case("adaptive pool 256 to 56", "adaptive_avg_pool2d", (256, 256), 1, {"output_size": 56}),
    Case("global average pool", "adaptive_avg_pool2d", (56, 56), 1, {"output_size": 1}),
    Case("1-D linear 2x", "interpolate", (32768,), 2, {"size": 65536, "mode": "linear"}),
    Case("1-D max pool 3 stride 2", "max_pool1d", (65536,), 1, {"kernel_size": 3, "stride": 2, "padding": 1}),
    _depthwise((3, 3), 1),
    _depthwise((3, 3), 2),
    _depthwise((7, 7), 1),
    _depthwise((7,), 1),
)


def _seconds(launches: Sequence[Launch]) -> float:
    return sum(timing.race(pm.default_engine(), [launch.plan])[0] for launch in launches)


class Copy:
    """The yardstick, timed next to each figure. Running it also brings an idle GPU's clocks back up."""

    def __init__(self, megabytes: int) -> None:
        x = pm.matrix(np.random.default_rng(0).random(1 << 18, np.float32)).expand(megabytes, -1).contiguous()
        with observe(Launches()) as launches:
            x.clone()
        (self.launch,), self.best = launches, 0.0
        for _ in range(10):
            self.rate()

    def rate(self) -> float:
        """Bytes read and written in a second."""
        for _ in range(10):
            runs = timing.time_launches(pm.default_engine(), [(self.launch.plan, self.launch.addresses)] * 20)
            rate = self.launch.plan.bytes / statistics.median(run[0].seconds for run in runs)
            self.best = max(self.best, rate)
            if rate > 0.9 * self.best:
                break
        return rate


@dataclass
class Batch:
    """One random image times a factor for each place in the batch, which is quick to make on either side."""

    image: np.ndarray
    factors: np.ndarray

    @staticmethod
    def draw(shape: Sequence[int], dtype: str, seed: int = 0) -> Batch:
        values = np.random.default_rng(seed).random(1_000_003, np.float32) * 2 - 1
        factors = np.resize(np.array([1, -0.5, 2, -1, 0.5], dtype), shape[0]).reshape(-1, *[1] * (len(shape) - 1))
        return Batch(np.resize(values.astype(dtype), (1, *shape[1:])), factors)

    def matrix(self, layout: str) -> pm.Matrix:
        order = tuple(range(self.image.ndim)) if layout == "plain" else channels_last(self.image.ndim)
        return in_order(pm.matrix(self.image) * pm.matrix(self.factors), order)

    def tensor(self, layout: str, device: str) -> Any:
        whole = torch.tensor(self.image, device=device) * torch.tensor(self.factors, device=device)
        return whole if layout == "plain" else whole.movedim(1, -1).contiguous().movedim(-1, 1)


class Trial:
    """One case in one dtype."""

    def __init__(self, case: Case, dtype: str, megabytes: int) -> None:
        self.case, self.dtype = case, dtype
        image_bytes = CHANNELS * math.prod(case.size) * case.growth * np.dtype(dtype).itemsize
        self.x = Batch.draw((max(round(megabytes * 2**20 / image_bytes), 1), CHANNELS, *case.size), dtype)
        weight = np.random.default_rng(1).uniform(-0.3, 0.3, (CHANNELS, 1, *case.kernel)).astype(dtype)
        self.weights = [weight] if case.kernel else []
        self.grad: Batch | None = None

    def plans(self, layout: str) -> list[Plan]:
        """Of all that `ours` runs. Nothing is compiled or run."""
        with MatrixTracer().active() as recorded:
            operands = [self.x.matrix(layout), *map(pm.matrix, self.weights)]
            self.case.call(pm, *operands)
            for operand in operands:
                operand.requires_grad = True
            y = self.case.call(pm, *operands)
            y.backward(self._grad(y, layout))
            for result in (y, operands[0].grad):
                _corner(result.detach()).clone()
        return [y.engine.plan(one.contract, [view.spec for view in one.inputs]) for one in recorded.nodes]

    def _grad(self, y: pm.Matrix, layout: str) -> pm.Matrix:
        self.grad = self.grad or Batch.draw(y.shape, self.dtype, seed=2)
        return self.grad.matrix(layout)

    def ours(self, layout: str) -> tuple[dict[str, list[Launch]], list[pm.Matrix], dict[str, int]]:
        """The launches of each pass; the result and the gradients; and the bytes that each pass must move."""
        operands = [self.x.matrix(layout), *map(pm.matrix, self.weights)]
        with observe(Launches()) as forward:
            results = [self.case.call(pm, *operands)]
        passes = {"forward": forward}
        for operand in operands:
            operand.requires_grad = True
        with observe(Launches()) as training:
            y = self.case.call(pm, *operands)
        if training[0].plan is not forward[0].plan:
            passes["forward, training"] = training
        grad = self._grad(y, layout)
        with observe(Launches()) as backward:
            y.backward(grad)
        passes["backward"] = backward
        x_bytes, y_bytes = (m.size * m.dtype.itemsize for m in (operands[0], y))
        moved = dict.fromkeys(passes, x_bytes + y_bytes)
        moved["backward"] += x_bytes * len(self.weights)  # a weight's gradient reads x too
        return passes, results + [operand.grad for operand in operands], moved

    def _theirs(self, layout: str, device: str, dtype: str) -> dict[str, Callable[[], Any]]:
        wanted = getattr(torch, dtype)
        plain = [self.x.tensor(layout, device).to(wanted), *(torch.tensor(w).to(device, wanted) for w in self.weights)]
        leaves = [tensor.detach().requires_grad_() for tensor in plain]
        y, grad = self.case.call(torch.nn.functional, *leaves), self.grad.tensor(layout, device).to(wanted)
        return {
            "forward": lambda: self.case.call(torch.nn.functional, *plain),
            "backward": lambda: torch.autograd.grad(y, leaves, grad, retain_graph=True),
        }

    def their_seconds(self) -> dict[str, dict[str, float]]:
        """By layout and pass. Empty without CUDA."""
        if not (self.case.in_pytorch and torch.cuda.is_available()):
            return {}
        return {
            layout: {name: _cuda_seconds(call) for name, call in self._theirs(layout, "cuda", self.dtype).items()}
            for layout in LAYOUTS
        }

    def expected(self) -> list[np.ndarray]:
        calls = self._theirs("plain", "cuda" if torch.cuda.is_available() else "cpu", "float32")
        return [_corner(tensor).cpu().numpy() for tensor in (calls["forward"](), *calls["backward"]())]


def _corner(x: Any) -> Any:
    """The part that is compared: a few channels of the last image, or all of a weight."""
    return x if x.shape[1] == 1 else x[-1:, -9:]


def _cuda_seconds(call: Callable[[], Any]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    call()
    for event in events:  # the first call fills the queue, so that the host's time does not count
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / 1e3


def _check(label: str, results: Sequence[pm.Matrix], expected: Sequence[np.ndarray]) -> None:
    for got, want in zip(results, expected, strict=True):
        error = np.abs(_corner(got).clone().numpy() - want).max() / np.abs(want).max()
        if not error <= TOLERANCE[got.dtype.name]:
            raise AssertionError(f"{label}: a result of shape {got.shape} is off by {error:.2g} of its largest value")


def _check_with_reference(label: str, launches: Sequence[Launch]) -> None:
    for launch in launches:
        x, y = (pm.Matrix(view)[-1:, -1:].clone().numpy() for view in (*launch.inputs, *launch.outputs))
        if error := describe_error([y], bounds(launch.plan.contract, launch.plan.inputs, [x], [y.dtype])):
            raise AssertionError(f"{label}: {error}")


def _trials(only: Sequence[str], megabytes: int) -> Iterator[Trial]:
    for case, dtype in itertools.product(CASES, DTYPES):
        if not only or any(word in case.name for word in only):
            yield Trial(case, dtype, megabytes)


def rows(only: Sequence[str], megabytes: int) -> Iterator[dict[str, Any]]:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    trials = list(_trials(only, megabytes))
    pm.default_engine().link([plan for trial in trials for layout in LAYOUTS for plan in trial.plans(layout)])
    yardstick = Copy(megabytes)
    for trial in trials:
        theirs: dict[str, dict[str, float]] = {}
        expected: list[np.ndarray] = []
        for layout in LAYOUTS:
            passes, results, moved = trial.ours(layout)
            label = f"{trial.case.name}, {trial.dtype}, {layout}"
            if trial.case.in_pytorch:
                expected, theirs = expected or trial.expected(), theirs or trial.their_seconds()
                _check(label, results, expected)
            else:
                _check_with_reference(label, [*passes["forward"], *passes["backward"]])
            for name, launches in passes.items():
                copy, seconds = yardstick.rate(), _seconds(launches)
                peer = {other: times[name.partition(",")[0]] for other, times in theirs.items()}
                yield {
                    "case": trial.case.name,
                    "pass": name,
                    "dtype": trial.dtype,
                    "layout": layout,
                    "µs": round(seconds * 1e6, 1),
                    "GB/s": round(moved[name] / seconds / 1e9),
                    "copy GB/s": round(copy / 1e9),
                    "% of copy": round(100 * moved[name] / seconds / copy),
                    **{f"PyTorch {other} µs": round(peer[other] * 1e6, 1) if peer else None for other in LAYOUTS},
                    "× PyTorch's best": round(min(peer.values()) / seconds, 2) if peer else None,
                    "kernels": " ".join(choice.chosen for launch in launches for choice in launch.plan.choices),
                }


def variant_rows(only: Sequence[str], megabytes: int, count: int) -> Iterator[dict[str, Any]]:
    """The first `count` variants of each kernel, as percentages of a copy. For improving the rules."""
    engine, yardstick = pm.default_engine(), Copy(megabytes)
    for trial, layout in itertools.product(list(_trials(only, megabytes)), LAYOUTS):
        passes, _, moved = trial.ours(layout)
        entries = []
        for name, launches in passes.items():
            for plan in (launch.plan for launch in launches if launch.plan.choices):
                key, names = plan.choices[0].key, plan.choices[0].variants[:count]
                entries.append((name, {v: make_plan(engine, plan.contract, plan.inputs, {key: v}) for v in names}))
        engine.link([plan for _, plans in entries for plan in plans.values()])
        for name, plans in entries:
            copy, seconds = yardstick.rate(), timing.race(engine, list(plans.values()))
            shares = (f"{v}={100 * moved[name] / s / copy:.0f}" for v, s in zip(plans, seconds, strict=True))
            yield {
                "case": trial.case.name,
                "pass": name,
                "dtype": trial.dtype,
                "layout": layout,
                "copy GB/s": round(copy / 1e9),
                "%": " ".join(shares),
            }


def _default_megabytes() -> int:
    return 16 if pm.default_engine().device.kind == "cpu" else 256


def run() -> Iterator[dict[str, Any]]:
    return rows(choices.ONLY, _default_megabytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=(), help="the cases whose names hold one of these")
    parser.add_argument("--megabytes", type=int, help="of the larger tensor: 256, or 16 on a CPU driver")
    parser.add_argument("--variants", type=int, help="time this many variants of each kernel instead")
    parser.add_argument("--json", type=Path, help="also write the rows there")
    options = parser.parse_args()
    device, megabytes = pm.default_engine().device, options.megabytes or _default_megabytes()
    print(f"{device.name}, {device.driver}, {megabytes} MB")
    found = []
    for row in (
        variant_rows(options.only, megabytes, options.variants) if options.variants else rows(options.only, megabytes)
    ):
        if not found:
            print(" | ".join(row))
        print(" | ".join("-" if value is None else str(value) for value in row.values()), flush=True)
        found.append(row)
    if options.json:
        options.json.write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
