"""Imported ONNX models: against pm.nn, from a cold start, on unseen shapes, and in memory.

    python benchmarks/imported.py [--only resnet start photos sentences] [--piper FILE] [--small] [--json FILE]

ResNet-50 and the U-Net are exported from networks.py with seeded weights. The Piper voice comes from the hub unless
--piper or PUMICE_PIPER names its file. Times are on the host, from arrays to arrays unless a row says otherwise.
onnxruntime runs on every core. Each model's result is checked against onnxruntime's.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

import pumice as pm
from pumice.engine.runtime.specialization import HOT

sys.path.insert(0, str(Path(__file__).parent))

import networks

Row = dict[str, Any]
Feed = dict[str, Any]
PARTS = ("resnet", "start", "photos", "sentences")
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
USUAL_SCALES = 0.667, 1, 0.8  # Piper's defaults: noise in the sound, slowness, and noise in the lengths
REPLAYS, BUSY_SECONDS = 9, 0.8
PEER_CALLS = 5  # onnxruntime's time for the photos is scaled from this many, by their pixels
# The clock starts once the driver is open, and covers what load_onnx imports.
START = """
import sys, time
import numpy as np
import pumice as pm
pm.default_engine()
x = np.zeros((1, 3, int(sys.argv[2]), int(sys.argv[2])), np.float32)
start = time.perf_counter()
model = pm.load_onnx(sys.argv[1])
loaded = time.perf_counter()
model.run(None, {"x": x})
print(loaded - start, time.perf_counter() - loaded)
"""


def row(name: str, value: float, unit: str, limit: float | None = None, note: str = "") -> Row:
    met = None if limit is None else bool(value <= limit)
    return {"name": name, "value": round(value, 3), "unit": unit, "limit": limit, "met": met, "note": note}


def seconds_of(call: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def exported(model: torch.nn.Module, path: Path) -> Path:
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(), (torch.zeros(1, 3, 64, 64),), str(path), input_names=["x"], dynamic_axes=axes, dynamo=False
        )
    return path


def peer(path: Path | str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, min(os.cpu_count() or 1, 16)
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads would slow ours
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def require_close(got: np.ndarray, want: np.ndarray, tolerance: float = 1e-3) -> None:
    if got.shape != want.shape or not np.abs(got - want).max() <= tolerance * np.abs(want).max():
        raise RuntimeError(f"the result, of shape {got.shape}, differs from onnxruntime's, of shape {want.shape}")


def memory_row(name: str, model: Any) -> Row:
    """The live set counts the tensors that launches pass to each other. The arenas hold kernels' scratch too."""
    *_, graph = model.graphs()
    spans, launches = {}, graph.launches
    for i, launch in enumerate(launches):
        for view in (*launch.inputs, *launch.outputs):
            if any(0 <= view.storage.address - arena.address < arena.nbytes for arena in graph.arenas):
                spans.setdefault(view.storage, [i, i])[1] = i
    live = max(sum(s.nbytes for s, (a, b) in spans.items() if a <= i <= b) for i in range(len(launches)))
    held = sum(arena.nbytes for arena in graph.arenas)
    return row(f"{name}, activation memory / largest live set", held / live, "x", 1.3, f"{held / 2**20:.1f} MiB")


def resnet_rows(reference: torch.nn.Module, path: Path, small: bool) -> Iterator[Row]:
    engine, side = pm.default_engine(), 64 if small else 224
    x = np.random.default_rng(0).standard_normal((1, 3, side, side), np.float32)
    want = peer(path).run(None, {"x": x})[0]
    for dtype in ("float32", "float16") if "float16" in engine.device.features and not small else ("float32",):
        written = networks.resnet50(pm.nn).eval()
        written.load_state_dict({name: value.numpy() for name, value in reference.state_dict().items()})
        written.astype(dtype)
        imported = pm.load_onnx(path, dtype)
        captured = pm.capture(lambda x, net=written, dtype=dtype: net(x.astype(dtype)).astype("float32"))
        calls = {
            "imported": lambda model=imported: model.run(None, {"x": x})[0],
            "pm.nn": lambda model=captured: model(pm.matrix(x)).numpy(),
        }
        with pm.no_grad():
            for call in calls.values():
                require_close(call(), want, 1e-3 if dtype == "float32" else 2e-2)
            rounds = [[seconds_of(call) for call in calls.values()] for _ in range(3 if small else 800)]
        ours, theirs = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        yield row(f"ResNet-50 {dtype}, imported / pm.nn", ours / theirs, "x", 1.05, f"{ours:.3f} / {theirs:.3f} ms")
        yield memory_row(f"ResNet-50 {dtype}", imported)


def start_rows(path: Path, small: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        caches = dict.fromkeys(("PUMICE_CACHE", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH"), cache)
        command = [sys.executable, "-c", START, str(path), "64" if small else "224"]
        for state, limit in (("cold", 5), ("warm", 1)):
            done = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, text=True, check=True)
            times = list(map(float, done.stdout.split()))
            note = "load {:.2f}, first run {:.2f}".format(*times)
            yield row(f"ResNet-50, load and first result, {state}", sum(times), "s", limit, note)


def warmed(model: Any, feeds: Sequence[Feed]) -> str:
    """The first shape gets a fixed executable, and the second a dynamic one. With cold caches both compile."""
    return "the first calls took " + ", ".join(f"{seconds_of(model.run, None, feed):.3f}" for feed in feeds) + " s"


def raise_clocks(model: Any, feed: Feed) -> None:
    """A GPU that has been idle, as during a compile, runs several times slower at first."""
    end = time.perf_counter() + BUSY_SECONDS * (model.engine.device.kind != "cpu")
    while time.perf_counter() < end:
        model.run(None, feed)


def replayed_seconds(model: Any, feeds: Sequence[Feed]) -> float:
    """For all the feeds, from the captured graphs of the middle one in each fifth by size."""
    step = len(feeds) // 5
    samples = sorted(feeds, key=lambda feed: sum(x.size for x in feed.values()))[step // 2 :: step]
    for feed in samples:
        before = set(model.graphs())
        for _ in range(HOT):
            model.run(None, feed)
        if before.issuperset(model.graphs()):
            raise RuntimeError("a repeated shape was not captured")
    raise_clocks(model, samples[0])
    count = 1 if model.engine.device.kind == "cpu" else REPLAYS
    return step * sum(statistics.median(seconds_of(model.run, None, feed) for _ in range(count)) for feed in samples)


def first_pass(model: Any, seen: Feed, feeds: Sequence[Feed]) -> tuple[float, str]:
    raise_clocks(model, seen)
    built, kernels = model.engine.pipelines.built, len(model.engine.pipelines.built)
    times = [seconds_of(model.run, None, feed) for feed in feeds]
    spread = f"median {1e3 * statistics.median(times):.1f} ms, longest {1e3 * max(times):.1f}"
    return sum(times), f"{spread}; {len(built) - kernels} new kernels"


def unseen_rows(name: str, unseen: tuple[float, str], replayed: float, peer_seconds: float) -> Iterator[Row]:
    seconds, note = unseen
    yield row(f"{name}, different / replayed", seconds / replayed, "x", 2, f"{seconds:.3f} / {replayed:.3f} s; {note}")
    note = f"{seconds:.3f} / {peer_seconds:.3f} s"
    yield row(f"{name}, different / onnxruntime on the CPU", seconds / peer_seconds, "x", 1, note)


def photo_rows(folder: Path, small: bool) -> Iterator[Row]:
    path, random = exported(networks.unet(torch.nn, torch.cat), folder / "unet.onnx"), np.random.default_rng(0)
    low, high, count, warm = (3, 9, 5, 3) if small else (48, 128, 50, 3)
    sizes = [divmod(n, high - low) for n in random.choice((high - low) ** 2, count + warm, replace=False)]
    feeds = [{"x": random.random((1, 3, 8 * (low + h), 8 * (low + w)), np.float32)} for h, w in sizes]
    model, session = pm.load_onnx(path), peer(path)
    start = warmed(model, feeds[:warm])
    yield memory_row("U-Net", model)
    require_close(model.run(None, feeds[warm - 1])[0], session.run(None, feeds[warm - 1])[0])
    seen, feeds = feeds[0], feeds[warm:]
    seconds, note = first_pass(model, seen, feeds)
    share = sum(feed["x"].size for feed in feeds[:PEER_CALLS]) / sum(feed["x"].size for feed in feeds)
    peer_seconds = sum(seconds_of(session.run, None, feed) for feed in feeds[:PEER_CALLS]) / share
    name = f"{count} photos of {8 * low} to {8 * high} pixels a side"
    yield from unseen_rows(name, (seconds, f"{note}; {start}"), replayed_seconds(model, feeds), peer_seconds)


def sentence_rows(path: str | None, small: bool) -> Iterator[Row]:
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(*VOICE)
    random = np.random.default_rng(0)
    low, count, warm = (4, 5, 3) if small else (30, 50, 3)

    def sentence(phonemes: int) -> Feed:
        """Made-up letters with a blank after each. Only the sound is noisy, so that a repeat has the same length."""
        ids = np.zeros((1, 2 * phonemes + 3), np.int64)
        ids[0, ::2] = [1, *random.integers(14, 39, phonemes), 2]
        return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0.667, 1, 0], np.float32)}

    def with_scales(feed: Feed, *scales: float) -> Feed:
        return feed | {"scales": np.array(scales, np.float32)}

    feeds = [sentence(low + n) for n in random.permutation(count + warm)]
    model, session, silent = pm.load_onnx(path), peer(path), with_scales(feeds[warm - 1], 0, 1, 0)
    start = warmed(model, feeds[:warm])
    require_close(model.run(None, silent)[0], session.run(None, silent)[0])
    seen, feeds, name = feeds[0], feeds[warm:], f"{count} sentences of {low} to {low + count + warm - 1} phonemes"
    seconds, note = first_pass(model, seen, feeds)
    noisy = first_pass(model, seen, [with_scales(feed, *USUAL_SCALES) for feed in feeds])
    replayed, peer_seconds = replayed_seconds(model, feeds), sum(seconds_of(session.run, None, feed) for feed in feeds)
    yield from unseen_rows(name, (seconds, f"{note}; {start}"), replayed, peer_seconds)
    yield next(unseen_rows(f"{name}, with noisy lengths", noisy, replayed, peer_seconds))


def rows(parts: Sequence[str], piper: str | None, small: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if {"resnet", "start"} & set(parts):
            reference = networks.resnet50(torch.nn)
            for parameter in reference.parameters():  # or the exporter would store equal biases once
                parameter.data += 0.01 * torch.randn_like(parameter) * (parameter.ndim == 1)
            path = exported(reference, Path(folder) / "resnet50.onnx")
            yield from resnet_rows(reference, path, small) if "resnet" in parts else ()
            yield from start_rows(path, small) if "start" in parts else ()
        yield from photo_rows(Path(folder), small) if "photos" in parts else ()
    yield from sentence_rows(piper, small) if "sentences" in parts else ()


def run() -> list[Row]:
    return list(rows(PARTS, os.environ.get("PUMICE_PIPER"), pm.default_engine().device.kind == "cpu"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--piper", default=os.environ.get("PUMICE_PIPER"), help="the voice's .onnx file")
    parser.add_argument("--small", action="store_true", help="few and small inputs, as on a CPU driver")
    parser.add_argument("--json", type=Path, help="also write the rows there")
    options = parser.parse_args()
    device, found = pm.default_engine().device, []
    print(f"{device.name}, {device.driver}")
    for one in rows(options.only, options.piper, options.small or device.kind == "cpu"):
        verdict = "" if one["met"] is None else f" ({'within' if one['met'] else 'OVER'} {one['limit']})"
        print(f"{one['name']}: {one['value']} {one['unit']}{verdict}; {one['note']}", flush=True)
        found.append(one)
    if options.json:
        options.json.write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
