"""The same network by from_torch, the back end of torch.compile and ONNX, in float32, from array to array."""

import gc
import io
import itertools
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import choices
import measure
import networks
import published_networks
import torch
from published import Remote

import pumice as pm
from pumice.ml.torch.backend import compile_graph  # A checkout that is not installed has no entry point.

SECONDS = 0.6  # for each row. Its first half raises the GPU's clocks.
TURN = 8  # calls
BATCHES = 1, 32


def _own(name: str, batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
    return measure.torch_network(name), torch.randn(measure.input_shape(name, batch))


def _vit(batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
    return networks.vit(torch.nn, torch.nn.functional.scaled_dot_product_attention), torch.randn(batch, 3, 224, 224)


def _bert(batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
    module, x = published_networks.seeded("BERT-base, 128 tokens")
    return module.model, x.repeat(batch, 1)


NETWORKS = {
    "ResNet-18": lambda batch: _own("resnet18", batch),
    "ResNet-50": lambda batch: _own("resnet50", batch),
    "ViT-B/16": _vit,
    "BERT-base, 128 tokens": _bert,
}


class FrontEnds:
    """One network, in a process of its own, so that all are prepared side by side."""

    @torch.no_grad()
    def __init__(self, name: str, batch: int) -> None:
        torch.set_num_threads(2)
        module, x = NETWORKS[name](batch)
        module, feed, file = published_networks.FirstResult(module).eval(), {"x": x.numpy()}, io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            free = {"dynamic_axes": {"x": {0: "batch"}}} if len(x) > 1 else {}
            torch.onnx.export(module, x[:2], file, input_names=["x"], opset_version=17, dynamo=False, **free)
        imported, converted = pm.load_onnx(file.getvalue()), pm.from_torch(module, x)
        compiled = torch.compile(module, backend=self._timed_back_end, dynamic=False)
        self.calls = {
            "ONNX": lambda: imported.run(None, feed)[0],
            "from_torch": lambda: converted.run(None, feed)[0],
            "back end": lambda: compiled(torch.from_numpy(feed["x"])).numpy(),
        }
        wanted, self.inside = module(x[:2]), []
        for label, call in self.calls.items():
            error = float((torch.from_numpy(call()[:2]) - wanted).abs().max() / wanted.abs().max())
            measure.require_close(f"{name} by {label}", error, measure.ALLOWED["float32"])
        self.title = {"network": name, "batch": len(x)}
        gc.freeze()

    def _timed_back_end(
        self, module: torch.fx.GraphModule, examples: Sequence[torch.Tensor]
    ) -> Callable[..., Sequence[torch.Tensor]]:
        """The rest of a call is Dynamo's: it checks its guards and fetches the weights, whatever the back end."""
        compiled = compile_graph(module, examples)

        def call(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
            start = time.perf_counter()
            results = compiled(*inputs)
            self.inside.append(1e3 * (time.perf_counter() - start))
            return results

        return call

    @torch.no_grad()
    def row(self) -> dict[str, Any]:
        """The front ends take turns, since the host's speed changes. A turn is a short loop, as a program's is."""
        times, end, self.inside = {label: [] for label in self.calls}, time.perf_counter() + SECONDS, []
        while len(times["ONNX"]) < 2 * TURN or time.perf_counter() < end:
            for label, _ in itertools.product(self.calls, range(TURN)):
                start = time.perf_counter()
                self.calls[label]()
                times[label].append(1e3 * (time.perf_counter() - start))
        times["back end less Dynamo"] = self.inside
        first, *others = (statistics.median(own[len(own) // 2 :]) for own in times.values())
        ratios = {f"{label} / ONNX": ms / first for label, ms in zip(list(times)[1:], others, strict=True)}
        return {**self.title, "ONNX, ms": first, **ratios}


def run() -> Iterator[dict[str, Any]]:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The usual check starts CUDA, which a fork cannot use.
    multiprocessing.set_forkserver_preload(["torch", "torch.onnx", "torch._dynamo", "onnx"])
    names = filter(choices.wanted, list(NETWORKS)[: 2 if measure.is_small() else None])
    cases = [(name, batch) for name in names for batch in BATCHES]
    with ThreadPoolExecutor(len(cases) or 1) as pool:
        prepared = list(pool.map(lambda case: Remote(FrontEnds, *case), cases))
    for one in prepared:
        with one:
            yield one("row").result()
