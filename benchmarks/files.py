"""Files as people download them, from arrays to arrays, beside onnxruntime's CPU and WebGPU providers.

`scripts/check-models --save` writes the files, unless --files names a folder that it has filled already.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import choices
import engines
import file_peer
import measure
import numpy as np
from clock import timed

import pumice as pm

MODELS = [
    "minilm",
    "minilm-int8",
    "minilm-optimized",
    "resnet-18",
    "kokoro",
    "silero-vad",
    "rapidocr",
    "detr",
    "yolov8n-nms",
]
ENGINES = "Pumice", "Pumice float16", "WebGPU", "CPU"


@contextlib.contextmanager
def saved(models: Sequence[str]) -> Iterator[list[Path]]:
    """The paths of the files of these models of scripts/check-models."""
    with tempfile.TemporaryDirectory() as scratch:
        if (folder := choices.FILES) is None:
            script, folder = Path(__file__).parents[1] / "scripts" / "check-models", Path(scratch)
            subprocess.run([sys.executable, script, "--save", folder, *models], check=False)
        yield [path for name in models for path in sorted(folder.glob(f"{name}, *.onnx")) if choices.wanted(path.stem)]


@contextlib.contextmanager
def loaded(kind: str, cases: Iterable[tuple[str, Path]]) -> Iterator[Callable[[str, Path], dict[str, Any]]]:
    """For each engine and path, a function that times it and gives the figures. They are empty if it has failed."""

    def figures(engine: str, path: Path) -> dict[str, Any]:
        if (process := processes.get((engine, path))) is None:
            return {}
        with contextlib.suppress(BrokenPipeError):
            print(file=process.stdin, flush=True)
        if line := next((line for line in process.stdout if line.startswith("{")), None):
            return json.loads(line)
        logs[engine, path].seek(0)
        print(f"{engine} failed on {path.stem}: {logs[engine, path].read()[-400:]}", file=sys.stderr)
        return {}

    with contextlib.ExitStack() as stack:
        logs, processes = {case: stack.enter_context(tempfile.TemporaryFile("w+")) for case in cases}, {}
        for case, log in logs.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
            processes[case] = subprocess.Popen(
                [sys.executable, file_peer.__file__, kind, *case], env=engines.environment(), **pipes
            )
            stack.callback(processes[case].kill)
        deadline = time.perf_counter() + engines.LOAD_SECONDS
        for process in processes.values():
            engines.becomes_ready(process, deadline)
        yield figures


def raise_clocks() -> None:
    """A peer that mostly waits for the host lets them fall again, so this comes before each file."""
    x = pm.ones((64, 64) if measure.is_small() else (2048, 2048))
    timed(lambda: x @ x, x.engine.synchronize, seconds=0.5)


def cases_of(paths: Iterable[Path]) -> list[tuple[str, Path]]:
    return [(engine, path) for path in paths for engine in ENGINES if not ("16" in engine and "int8" in path.stem)]


def run() -> Iterator[dict[str, Any]]:
    with saved(MODELS) as paths, loaded("network", cases_of(paths)) as figures:
        on_cpu = {path: figures("CPU", path) for path in paths}  # first, since an idle GPU lowers its clocks
        raise_clocks()
        for path in paths:
            raise_clocks()
            found = {engine: figures(engine, path) for engine in ENGINES[:-1]} | {"CPU": on_cpu[path]}
            row, ms = {"file": path.stem}, found["Pumice"].get("ms")
            row |= {f"{engine} ms": found[engine].get("ms") for engine in ENGINES}
            row |= {f"× {engine}": found[engine]["ms"] / ms if ms and found[engine] else None for engine in ENGINES[2:]}
            got, want = (found[engine] and np.load(f"{path}.{engine}.npy") for engine in ("Pumice", "CPU"))
            is_alike = ms and found["CPU"] and got.shape == want.shape and got.size
            row |= {"error": measure.error(got, want) if is_alike else None}
            yield row | {key: found["Pumice"].get(key) for key in ("dispatches", "GPU ms")} | {"_found": found}
