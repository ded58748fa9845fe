"""The same network by from_torch, the back end of torch.compile and ONNX, in float32, from array to array."""

import gc
import io
import statistics
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import choices
import measure
import published_networks
import torch
from published import Remote

import pumice as pm
from pumice.ml.torch.backend import compile_graph  # A checkout that is not installed has no entry point.

SECONDS = 1.2  # for each network. Its first half raises the GPU's clocks.


def _own(name, batch=1):
    return published_networks.FirstResult(measure.torch_network(name)), torch.randn(measure.input_shape(name, batch))


NETWORKS = {
    "ResNet-50": lambda: _own("resnet50"),
    "ResNet-50, batch 32": lambda: _own("resnet50", 32),
    "U-Net": lambda: _own("unet"),
    "ViT-B/16": lambda: published_networks.seeded("ViT-B/16"),
    "BERT-base, 128 tokens": lambda: published_networks.seeded("BERT-base, 128 tokens"),
}


class FrontEnds:
    """One network, in a process of its own, so that all are prepared side by side."""

    @torch.no_grad()
    def __init__(self, name):
        torch.set_num_threads(2)
        module, x = NETWORKS[name]()
        module, feed, file = module.eval(), {"x": x.numpy()}, io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            free = {"dynamic_axes": {"x": {0: "batch"}}} if len(x) > 1 else {}
            torch.onnx.export(module, x[:2], file, input_names=["x"], opset_version=17, dynamo=False, **free)
        imported, converted = pm.load_onnx(file.getvalue()), pm.from_torch(module, x)
        compiled = torch.compile(module, backend=compile_graph, dynamic=False)
        trusting = torch.compile(module, backend=compile_graph, dynamic=False, options={"hash_weights": False})
        calls = {
            "ONNX": lambda: imported.run(None, feed)[0],
            "from_torch": lambda: converted.run(None, feed)[0],
            "back end": lambda: compiled(torch.from_numpy(feed["x"])).numpy(),
            "back end, no hash": lambda: trusting(torch.from_numpy(feed["x"])).numpy(),
        }
        wanted = module(x[:2])
        for label, call in calls.items():
            error = float((torch.from_numpy(call()[:2]) - wanted).abs().max() / wanted.abs().max())
            measure.require_close(f"{name} by {label}", error, measure.ALLOWED["float32"])
        self.name, self.calls = name, calls
        gc.freeze()

    @torch.no_grad()
    def row(self):
        """The front ends take turns, since the host's speed changes."""
        times, end = {label: [] for label in self.calls}, time.perf_counter() + SECONDS
        while len(times["ONNX"]) < 4 or time.perf_counter() < end:
            for label, call in self.calls.items():
                start = time.perf_counter()
                call()
                times[label].append(1e3 * (time.perf_counter() - start))
        first, *others = (statistics.median(own[len(own) // 2 :]) for own in times.values())
        ratios = {f"{label} / ONNX": ms / first for label, ms in zip(list(self.calls)[1:], others, strict=True)}
        return {"network": self.name, "ONNX, ms": first, **ratios}


def run():
    names = filter(choices.wanted, list(NETWORKS)[: 3 if measure.is_small() else None])
    with ThreadPoolExecutor(len(NETWORKS)) as pool:
        prepared = list(pool.map(lambda name: Remote(FrontEnds, name), names))
    for one in prepared:
        with one:
            yield one("row").result()
