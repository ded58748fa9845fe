"""Published networks through ONNX, beside PyTorch's CUDA graphs, onnxruntime's WebGPU provider and torch.compile.

Each network has a process of its own, and another for WebGPU. They prepare side by side, and are timed one at a time.
"""

import contextlib
import copy
import functools
import importlib.util
import multiprocessing
import os
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import choices
import measure
import numpy as np
import peer
import published_networks as zoo
import torch
from filelock import FileLock

import pumice as pm

Row = dict[str, Any]
DTYPES = "float32", "float16"


class Contest:
    """One network in Pumice and in PyTorch."""

    def __init__(self, name: str, folder: Path) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(2)
        torch.set_grad_enabled(False)
        self.name, self.folder = name, folder
        self.module, self.x = zoo.seeded(name)
        self.feed = {"x": self.x.numpy()}
        free = {"dynamic_axes": {"x": {0: "batch"}}} if len(self.x) > 1 else {}
        torch.onnx.export(
            self.module, self.x[:2], folder / "float32.onnx", input_names=["x"], opset_version=17, dynamo=False, **free
        )
        np.save(folder / "x.npy", self.x.numpy())

    def load_ours(self) -> None:
        self.models = {dtype: pm.load_onnx(self.folder / "float32.onnx", dtype) for dtype in DTYPES}
        self.results = {dtype: model.run(None, self.feed)[0] for dtype, model in self.models.items()}

    def load_theirs(self) -> None:
        self.peers, self.truths = {dtype: [] for dtype in DTYPES}, {}
        layouts = measure.LAYOUTS if self.x.ndim == 4 else measure.LAYOUTS[:1]
        calls = [(dtype, functools.partial(*self._typed(dtype, layout))) for dtype in DTYPES for layout in layouts]
        cudnn = torch.backends.cudnn
        cudnn.benchmark, cudnn.deterministic = False, True  # Choices for this setting are cached apart.
        for _, call in calls:
            call()  # loads the libraries, which needs no lock
        cudnn.benchmark, cudnn.deterministic = True, False
        with FileLock(self.folder.parent / "gpu.lock"):  # cuDNN times its algorithms
            for dtype, call in calls:
                measure.use_precision(dtype)
                self.truths[dtype] = call()
                self.peers[dtype].append((call, measure.graphed(call)))

    def _typed(self, dtype: str, layout: torch.memory_format) -> tuple[torch.nn.Module, torch.Tensor]:
        kind = measure.use_precision(dtype)
        given = self.x.to(measure.DEVICE, kind if self.x.is_floating_point() else self.x.dtype, memory_format=layout)
        return copy.deepcopy(self.module.to(measure.DEVICE)).to(kind, memory_format=layout), given

    def _check(self, what: str, dtype: str, y: Any) -> float:
        """Allows three times the distance from PyTorch's result in this dtype to its float32 one."""
        error = measure.error(y, truth := self.truths["float32"])
        measure.require_close(f"{self.name} {what}", error, 2e-3 + 3 * measure.error(self.truths[dtype], truth))
        return error

    def _our_ms(self, dtype: str) -> float:
        model = self.models[dtype]
        with pm.no_grad():
            return measure.timed(functools.partial(model, pm.matrix(self.feed["x"])), model.engine.synchronize)[0]

    def row(self, dtype: str) -> Row:
        model, error = self.models[dtype], self._check(dtype, dtype, self.results[dtype])
        graph_ms = min(measure.timed(graph, measure.synchronize, 0.1)[0] for _, graph in self.peers[dtype])
        ms, profile = self._our_ms(dtype), measure.profile(model)
        return {
            "ms": ms,
            "× graphs": graph_ms / ms,
            "dispatches": sum(len(launch.plan.dispatches) for launch in list(model.graphs())[-1].launches),
            "error": error,
            "arrays ms": measure.timed(functools.partial(model.run, None, self.feed), seconds=0.1)[0],
            "_profile": profile,
        }

    def compile(self) -> None:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
        module, given = self._typed("float16", measure.LAYOUTS[self.x.ndim == 4])
        self.compiled = functools.partial(torch.compile(module, options={"freezing": True}), given)
        self._check("by torch.compile", "float16", self.compiled())

    def compiled_row(self) -> Row:
        theirs = measure.timed(measure.graphed(self.compiled), measure.synchronize)[0]
        return {"float16 ms": (ms := self._our_ms("float16")), "× torch.compile": theirs / ms}


class WebGpu:
    def __init__(self, folder: Path) -> None:
        import onnx
        from onnxruntime.transformers.float16 import convert_float_to_float16

        narrow = convert_float_to_float16(onnx.load(folder / "float32.onnx"), keep_io_types=True, op_block_list=[])
        onnx.save(narrow, folder / "float16.onnx")
        x = np.load(folder / "x.npy")
        self.calls = {one: list(peer.webgpu_calls(folder / f"{one}.onnx", {"x": x}, batch=len(x))) for one in DTYPES}
        self.results = {dtype: [call() for call in calls] for dtype, calls in self.calls.items()}

    def row(self, dtype: str) -> Row:
        times = [measure.timed(call, seconds=0.1)[0] for call in self.calls[dtype]]
        error = np.abs(self.results[dtype][np.argmin(times)] - (truth := self.results["float32"][0]))
        return {"WebGPU ms": min(times), "_WebGPU error": float(error.max() / np.abs(truth).max())}


_held: list[Any] = []


def _hold(kind: Callable[..., Any], *arguments: Any) -> None:
    _held.append(kind(*arguments))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_held[0], method)(*arguments)


class Remote(ProcessPoolExecutor):
    """An object in a process of its own."""

    def __init__(self, kind: Callable[..., Any], *arguments: Any) -> None:
        super().__init__(1, multiprocessing.get_context("forkserver"))
        self.submit(_hold, kind, *arguments).result()

    def __call__(self, method: str, *arguments: Any) -> Future[Any]:
        return self.submit(_call, method, *arguments)


def _prepared(name: str, folder: Path) -> tuple[Remote, Future[Remote] | None]:
    folder.mkdir()
    contest = Remote(Contest, name, folder)
    with ThreadPoolExecutor() as beside:
        webgpu = beside.submit(Remote, WebGpu, folder) if importlib.util.find_spec("onnxruntime_ep_webgpu") else None
        contest("load_theirs").result()
        contest("load_ours").result()
    return contest, webgpu


@contextlib.contextmanager
def _noting(failed: list[str], what: str) -> Iterator[None]:
    """After one failure, the other figures are still worth having."""
    try:
        yield
    except (Exception, SystemExit):
        traceback.print_exc(-1)
        failed.append(what)


def _means(rows: list[Row], ratio: str) -> Iterator[Row]:
    groups: dict[tuple[str, str, str], list[float]] = {}
    for row in filter(lambda row: row.get(ratio), rows):
        for part in ("all", "held out" if row["network"] in zoo.HELD_OUT else "tuned on"):
            key = zoo.NETWORKS[row["network"]].family, row.get("dtype", "float16"), part
            groups.setdefault(key, []).append(row[ratio])
    for (family, dtype, part), found in sorted(groups.items()):
        mean = measure.geometric_mean(found)
        yield {"family": family, "dtype": dtype, "networks": part, ratio: mean, "at worst": min(found)}


def run() -> Iterator[Row]:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The usual check starts CUDA, which a fork cannot use.
    multiprocessing.set_forkserver_preload(["torch", "torch.onnx", "onnx", "timm", "transformers.modeling_utils"])
    names, failed, rows = list(filter(choices.wanted, zoo.NETWORKS)), [], []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(names)) as threads:
        starting = {name: threads.submit(_prepared, name, Path(scratch, str(i))) for i, name in enumerate(names)}
        wait(starting.values())
        contests = {}
        for name, started in starting.items():
            with _noting(failed, name):
                contests[name], webgpu = started.result()
                for dtype in DTYPES:
                    row = {"network": name, "dtype": dtype, **contests[name]("row", dtype).result()}
                    with _noting([], f"{name} on WebGPU"):
                        row |= webgpu.result()("row", dtype).result() if webgpu else {}
                    theirs = row.pop("WebGPU ms", None)
                    rows.append(row | {"× WebGPU": theirs and theirs / row["arrays ms"]})
                    yield rows[-1]
        yield from (*_means(rows, "× graphs"), *_means(rows, "× WebGPU"))

        compiling = {name: one("compile") for name, one in contests.items() if zoo.NETWORKS[name].shape[0] == 1}
        wait(compiling.values())
        for name, compiled in compiling.items():
            with _noting(failed, f"{name} by torch.compile"):
                compiled.result()
                rows.append({"network": name, **contests[name]("compiled_row").result()})
                yield rows[-1]
        yield from _means(rows, "× torch.compile")
    if failed:
        raise SystemExit(f"no figures for {', '.join(failed)}")
