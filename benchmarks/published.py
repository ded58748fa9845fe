"""Networks as transformers defines them, with seeded weights, through ONNX and beside PyTorch's CUDA graphs."""

import copy
import functools
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import choices
import measure
import numpy as np
import torch

import pumice as pm

IMAGE = 1, 3, 224, 224
SMALL_VIT = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
# For each: the model's name in transformers, its settings, and its input's shape.
NETWORKS: dict[str, tuple[str, dict[str, Any], tuple[int, ...]]] = {
    "ViT-B/16": ("ViT", {}, IMAGE),
    "ViT-B/16, batch 32": ("ViT", {}, (32, *IMAGE[1:])),
    "DINOv2-S, 1,370 tokens": ("Dinov2", SMALL_VIT, (1, 3, 518, 518)),
    "Swin-T": ("Swin", {}, IMAGE),
    "BERT-base, 128 tokens": ("Bert", {}, (1, 128)),
    "Whisper-tiny's encoder": ("Whisper", {}, (1, 80, 3000)),
    "wav2vec2-base, 4 s": ("Wav2Vec2", {}, (1, 64_000)),
    "ConvNeXt-T": ("ConvNext", {}, IMAGE),
    "RegNetY-4GF": ("RegNet", {}, IMAGE),
    "MobileViT-S": ("MobileViT", {}, (1, 3, 256, 256)),
}


class Hidden(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).last_hidden_state


def network(name: str) -> torch.nn.Module:
    import transformers

    kind, settings, _ = NETWORKS[name]
    model = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**settings))
    return Hidden(model.encoder if kind == "Whisper" else model)


def export(name: str, stem: str) -> None:
    """In a process of its own, so that all are exported side by side."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    torch.manual_seed(0)
    (kind, _, shape), model = NETWORKS[name], network(name)
    x = torch.randint(1000, shape) if kind == "Bert" else torch.randn(shape)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:  # statistics from the input keep the activations in float16's range
        norm.momentum = 1.0
    with torch.no_grad():
        if norms:
            model.train()(torch.randn(4, *shape[1:]))
        options = {"dynamic_axes": {"x": {0: "batch"}}} if shape[0] > 1 else {}
        torch.onnx.export(
            model.eval(), x[:2], f"{stem}.onnx", input_names=["x"], opset_version=17, dynamo=False, **options
        )
    torch.save((model.state_dict(), x), f"{stem}.pt")


def theirs(name: str, stem: Path) -> tuple[np.ndarray, dict[str, tuple[float, torch.Tensor]]]:
    state, x = torch.load(f"{stem}.pt")
    with torch.device(measure.DEVICE):
        model = network(name).eval()
    model.load_state_dict(state)
    found = {}
    for precision in ("float32", "float16"):
        dtype, best = measure.use_precision(precision), np.inf
        for layout in measure.LAYOUTS if x.ndim == 4 else measure.LAYOUTS[:1]:
            typed = copy.deepcopy(model).to(measure.DEVICE, dtype, memory_format=layout)
            given = x.to(measure.DEVICE, dtype if x.is_floating_point() else x.dtype, memory_format=layout)
            y = typed(given)
            best = min(
                best, measure.timed(measure.graphed(functools.partial(typed, given)), measure.synchronize, 0.1)[0]
            )
        found[precision] = best, y
    return x.numpy(), found


def rows(name: str, stem: Path) -> Iterator[dict[str, Any]]:
    x, peers = theirs(name, stem)
    for dtype, (graph_ms, y) in peers.items():
        model, given = pm.load_onnx(f"{stem}.onnx", dtype), pm.matrix(x)
        error = measure.error(model.run(None, {"x": x})[0], truth := peers["float32"][1])
        measure.require_close(f"{name} {dtype}", error, 2e-3 + 3 * measure.error(y, truth))
        ms = measure.timed(functools.partial(model, given), model.engine.synchronize, 0.4)[0]
        yield {
            "network": name,
            "dtype": dtype,
            "ms": ms,
            "graph ms": graph_ms,
            "× graph": graph_ms / ms,
            "dispatches": sum(len(launch.plan.dispatches) for launch in list(model.graphs())[-1].launches),
            "error": error,
            "_profile": measure.profile(model),
        }


def run() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), pm.no_grad():
        stems = {name: Path(folder, str(i)) for i, name in enumerate(NETWORKS) if choices.wanted(name)}
        exports = [subprocess.Popen([sys.executable, __file__, name, stem]) for name, stem in stems.items()]
        import transformers  # noqa: F401  # meanwhile, since it takes seconds

        for process in exports:
            process.wait()
        failed = []
        for name, stem in stems.items():
            try:
                yield from rows(name, stem)
            except (Exception, SystemExit):  # the other networks' figures are still worth having
                traceback.print_exc(-2)
                failed.append(name)
        if failed:
            raise SystemExit(f"no figures for {', '.join(failed)}")


if __name__ == "__main__":
    export(*sys.argv[1:])
