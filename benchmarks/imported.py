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

sys.path.insert(0, str(Path(__file__).parent))

import networks

Row = dict[str, Any]
Feed = dict[str, Any]
PARTS = ("resnet", "start", "photos", "sentences")
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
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
    spans = {slot.storage: [0, 0] for slot in graph.slots}
    for i, launch in enumerate(graph.launches):
        for view in (*launch.inputs, *launch.outputs):
            if not view.storage.pooled:
                spans.setdefault(view.storage, [i, i])[1] = i
    live = max(sum(s.nbytes for s, (a, b) in spans.items() if a <= i <= b) for i in range(len(graph.launches)))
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
            rounds = [[seconds_of(call) for call in calls.values()] for _ in range(3 if small else 200)]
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


def unseen_rows(name: str, model: Any, feeds: Sequence[Feed], peer_seconds: float) -> Iterator[Row]:
    """Each feed once; then the same list again; then each over and over, so that its graph is replayed."""
    built, kernels = model.engine.pipelines.built, len(model.engine.pipelines.built)
    times = [seconds_of(model.run, None, feed) for feed in feeds]
    unseen, kernels, repeated = sum(times), len(built) - kernels, 0.0
    again = sum(seconds_of(model.run, None, feed) for feed in feeds)
    for feed in feeds[:: (step := max(len(feeds) // 10, 1))]:
        repeated += step * min(seconds_of(model.run, None, feed) for _ in range(4))
    count = len(feeds)
    note = f"{unseen:.3f} / {repeated:.3f} s; median {1e3 * statistics.median(times):.1f} ms; {kernels} new kernels"
    yield row(f"{count} {name}, different / replayed", unseen / repeated, "x", 2, note)
    yield row(f"{count} {name}, different / a second pass", unseen / again, "x", 2, f"{unseen:.3f} / {again:.3f} s")
    note = f"{unseen:.3f} / {peer_seconds:.3f} s"
    yield row(f"{count} {name}, different / onnxruntime on the CPU", unseen / peer_seconds, "x", 1, note)


def photo_rows(folder: Path, small: bool) -> Iterator[Row]:
    path, random = exported(networks.unet(torch.nn, torch.cat), folder / "unet.onnx"), np.random.default_rng(0)
    low, high, count, warm = (3, 9, 5, 2) if small else (48, 128, 50, 6)
    sizes = [divmod(n, high - low) for n in random.choice((high - low) ** 2, count + warm, replace=False)]
    feeds = [{"x": random.random((1, 3, 8 * (low + h), 8 * (low + w)), np.float32)} for h, w in sizes]
    model, session = pm.load_onnx(path), peer(path)
    require_close(model.run(None, feeds[0])[0], session.run(None, feeds[0])[0])
    yield memory_row("U-Net", model)
    for feed in feeds[1:warm]:
        model.run(None, feed)
    feeds = feeds[warm:]
    share = sum(feed["x"].size for feed in feeds[:PEER_CALLS]) / sum(feed["x"].size for feed in feeds)
    peer_seconds = sum(seconds_of(session.run, None, feed) for feed in feeds[:PEER_CALLS]) / share
    yield from unseen_rows(f"photos of {8 * low} to {8 * high} pixels a side", model, feeds, peer_seconds)


def sentence_rows(path: str | None, small: bool) -> Iterator[Row]:
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(*VOICE)
    random = np.random.default_rng(0)
    low, count, warm = (4, 5, 2) if small else (30, 50, 10)

    def sentence(phonemes: int) -> Feed:
        """Made-up letters with a blank after each. Only the sound is noisy, so that a repeat has the same length."""
        ids = np.zeros((1, 2 * phonemes + 3), np.int64)
        ids[0, ::2] = [1, *random.integers(14, 39, phonemes), 2]
        return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0.667, 1, 0], np.float32)}

    feeds = [sentence(low + n) for n in random.permutation(count + warm)]
    model, session, silent = pm.load_onnx(path), peer(path), feeds[0] | {"scales": np.array([0, 1, 0], np.float32)}
    require_close(model.run(None, silent)[0], session.run(None, silent)[0])
    for feed in feeds[1:warm]:
        model.run(None, feed)
    peer_seconds = sum(seconds_of(session.run, None, feed) for feed in feeds[warm:])
    yield from unseen_rows(f"sentences of {low} to {low + count + warm} phonemes", model, feeds[warm:], peer_seconds)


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
