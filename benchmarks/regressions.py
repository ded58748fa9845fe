"""Times Pumice's side of the benchmarks in this checkout and in another, in turns, and lists what has become slower.

    python benchmarks/regressions.py ../last-release [SECTION ...]

Each checkout runs its own benchmark code in a process of its own. A figure is the best of a few turns' medians, since a
shared host's speed drifts.
"""

import argparse
import functools
import gc
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

Rows = dict[str, Callable[[], float]]  # prepared together; lower is better
SECTIONS = "networks", "host", "training", "layers", "bandwidth"
ALLOWED = 1.05


def networks() -> Iterator[Rows]:
    import inference
    import measure

    import pumice as pm

    wait = pm.default_engine().synchronize

    def rows(name: str, batch: int, dtype: str) -> Rows:
        model, x = measure.our_network(name, dtype), measure.noise(measure.input_shape(name, batch)).astype(dtype)
        fast, given = pm.capture(model), pm.matrix(x)
        calls = {"captured": (lambda: fast(given), wait)}
        if batch == 1:
            calls["array to array"] = lambda: fast(pm.matrix(x)).numpy(), lambda: None
        if batch == 1 and measure.SIDES[name] == 224:
            calls["eager"] = lambda: model(given), wait
        for call, _ in calls.values():
            call()
        return {
            f"{name}×{batch} {dtype} {way}, ms": lambda how=how: measure.timed(*how, 0.08)[0]
            for way, how in calls.items()
        }

    with pm.no_grad():
        for (name, batch), dtype in itertools.product(inference.CASES, measure.ALLOWED):
            yield rows(name, batch, dtype)


def host() -> Iterator[Rows]:
    import host
    import measure

    import pumice as pm

    def start(part: int) -> float:
        return 1e3 * float(subprocess.check_output([sys.executable, "-c", host.START], text=True).split()[part])

    w, c = pm.ones((8, 8, 3, 3)), pm.ones(8)
    x, large = pm.conv2d(pm.ones((1, 8, 8, 8)), w, padding=1), measure.noise(3 << 20)
    on_device = pm.matrix(large)
    calls = {
        "x + x": lambda: x + x,
        "relu": lambda: pm.relu(x),
        "conv2d": lambda: pm.conv2d(x, w, padding=1),
        "batch_norm": lambda: pm.batch_norm(x, c, c, c, c),
        "max_pool2d": lambda: pm.max_pool2d(x, 3, 2, 1),
        "interpolate": lambda: pm.interpolate(x, scale_factor=2.0, mode="bilinear"),
    }
    with pm.no_grad():
        yield {f"eager {name}, µs": functools.partial(host.microseconds, call, 192) for name, call in calls.items()}
        for name in ("resnet18", "resnet50"):
            fast, given = pm.capture(measure.our_network(name, "float32")), pm.ones(measure.input_shape(name))
            fast(given)
            yield {f"launch {name}, µs": lambda fast=fast, given=given: host.launches(fast, given)[0]}
    yield {
        "12 MB up, ms": lambda: measure.timed(lambda: pm.matrix(large), x.engine.synchronize, 0.05)[0],
        "12 MB down, ms": lambda: measure.timed(on_device.numpy, lambda: None, 0.05)[0],
    }
    start(0)
    yield {f"{part}, ms": functools.partial(start, i) for i, part in enumerate(("import", "open", "first result"))}


def training() -> Iterator[Rows]:
    import measure
    import training

    import pumice as pm

    cases = [case for case in training.CASES if case[0] in ("unet", "resnet18")]  # which both checkouts have
    for (name, batch, side), dtype in itertools.product(cases, measure.ALLOWED):
        with pm.Engine() as engine:
            x, target = training.data(name, batch, side)
            step = functools.partial(training.our_step(name, dtype), pm.matrix(x, dtype), pm.matrix(target))
            step()
            yield {
                f"train {name} {dtype}, ms": lambda step=step: measure.timed(step, engine.synchronize, 0.15)[0],
                f"train {name} {dtype}, peak MiB": lambda: engine.memory().peak / 2**20,
            }
    for (name, batch), dtype in itertools.product((("resnet50", 32), ("unet", 1)), measure.ALLOWED):
        with pm.Engine() as engine, pm.no_grad():
            pm.capture(measure.our_network(name, dtype))(pm.ones(measure.input_shape(name, batch), dtype))
            yield {f"run {name} {dtype}, peak MiB": lambda: engine.memory().peak / 2**20}


def layers() -> Iterator[Rows]:
    import layers
    import measure
    import torch

    groups = {"large": [layers.LARGE], "vocoder": layers.VOCODER, "networks": layers.network_shapes()}
    if measure.is_small():
        groups = {"networks": groups["networks"][1:2]}
    for (group, shapes), dtype in itertools.product(groups.items(), measure.ALLOWED):
        if (group, dtype) == ("vocoder", "float16"):
            continue
        layers.compile_all([(group, shape, dtype, group == "networks") for shape in shapes])
        for shape in shapes:
            x, w = (torch.randn(size, device=measure.DEVICE).to(getattr(torch, dtype)) / 8 for size in shape[:2])
            y = layers.convolve(torch.nn.functional, shape, x.to("meta"), w.to("meta"))
            grad = torch.randn_like(y, device=measure.DEVICE) / 16 if group == "networks" else None
            yield {
                f"{group} {dtype} {name}: {shape}": functools.partial(layers.our_ms, launch, 10)
                for name, launch in zip(
                    ("forward", "input gradient", "weight gradient"), layers.ours(shape, x, w, grad), strict=False
                )
            }


def bandwidth() -> Iterator[Rows]:
    import bandwidth

    import pumice as pm

    trials = list(bandwidth._trials((), bandwidth._default_megabytes()))
    pm.default_engine().link([plan for one in trials for layout in bandwidth.LAYOUTS for plan in one.plans(layout)])
    for trial, layout in itertools.product(trials, bandwidth.LAYOUTS):
        yield {
            f"memory-bound: {trial.case.name} {name} {trial.dtype} {layout}": functools.partial(
                bandwidth._seconds, launches
            )
            for name, launches in trial.ours(layout)[0].items()
        }


def serve(section: str) -> None:
    """Answers an empty line with the names of the next rows, and a name with that row's figure."""
    sys.path[0] = str(Path.cwd() / "benchmarks")
    units, rows = globals()[section](), Rows()
    for line in sys.stdin:
        if name := line.strip():
            print(json.dumps(rows[name]()), flush=True)
        else:
            print(json.dumps(list(rows := next(units, {}))), flush=True)
            gc.freeze()  # PyTorch's millions of objects would make each collection slow


def compare(checkouts: list[Path], section: str, turns: int) -> Iterator[tuple[str, float, float]]:
    def ask(workers: list[subprocess.Popen[str]], line: str) -> list:
        for worker in workers:
            print(line, file=worker.stdin, flush=True)
        return [json.loads(worker.stdout.readline()) for worker in workers]

    workers = [
        subprocess.Popen(
            [sys.executable, Path(__file__).resolve(), "--serve", section],
            cwd=root,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(root), os.environ.get("PYTHONPATH", "")])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for root in checkouts
    ]
    try:
        while names := ask(workers, "")[0]:
            for name in names:
                best = [math.inf] * 2
                for turn in range(3 * turns):  # a row that looks slower gets more turns, on both sides
                    for side in (turn % 2, 1 - turn % 2):
                        best[side] = min(best[side], ask([workers[side]], name)[0])
                    if turn + 1 >= turns and best[1] <= 1.03 * best[0]:
                        break
                yield name, *best
    finally:
        for worker in workers:
            worker.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="a built checkout to compare with")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--turns", type=int, default=2)
    options, ratios = parser.parse_args(), {}
    for section in options.sections or SECTIONS:
        for name, theirs, ours in compare(
            [options.other.resolve(), Path(__file__).resolve().parents[1]], section, options.turns
        ):
            ratios.setdefault(name.partition(":")[0], []).append(ours / theirs)
            if ":" not in name or ours > ALLOWED * theirs:
                print(f"{name}: {theirs:.4g} there, {ours:.4g} here, {ours / theirs:.3f}", flush=True)
    for group, found in ratios.items():
        if len(found) > 1 or group.startswith("large"):
            print(f"{group}: geometric mean {statistics.geometric_mean(found):.3f}, at worst {max(found):.3f}")
    return int(any(ratio > ALLOWED for found in ratios.values() for ratio in found))


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main())
