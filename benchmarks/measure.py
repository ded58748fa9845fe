"""What the benchmarks share: timing, PyTorch's best settings, and the networks with the same weights in both."""

import contextlib
import copy
import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import choices
import ggml_peer
import networks
import numpy as np
import torch
from clock import timed

import pumice as pm
from pumice.engine.hooks.hook import Hook
from pumice.engine.runtime import timing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYOUTS = torch.contiguous_format, torch.channels_last
# PyTorch's dtype, and whether it may use TF32.
PRECISIONS = {"float32": (torch.float32, False), "tf32": (torch.float32, True), "float16": (torch.float16, True)}
ALLOWED = {"float32": 1e-3, "float16": 0.2}  # a network's error, as a share of its output's scale
SIDES = {"resnet18": 224, "resnet50": 224, "mobilenet_v2": 224, "unet": 512, "rrdb": 256}
torch.backends.cudnn.benchmark = True


class Launches(Hook, list):
    """Those of contracts, without the packing of their weights and tables."""

    def after(self, launch):
        if launch.plan.contract is not None:
            self.append(launch)


def is_small():
    """On a CPU driver the sizes are cut, so that the benchmark can be tried anywhere."""
    return pm.default_engine().device.kind == "cpu"


def input_shape(name, batch=1):
    return (min(batch, 2), 3, 64, 64) if is_small() else (batch, 3, SIDES[name], SIDES[name])


def synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def our_time(call, wait=lambda: None):
    if choices.TUNE:
        call()
        pm.default_engine().tune()
    return timed(call, wait)


def forget_tuning():
    """So that what runs next shows the rule's choices, whatever an earlier run left on disk."""
    engine = pm.default_engine()
    engine.tuning.timed.clear()
    engine.forget_plans()


def use_precision(precision):
    dtype, tf32 = PRECISIONS[precision]
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    return dtype


@functools.cache
def _side_stream():
    return torch.cuda.Stream()


def graphed(call):
    """As a CUDA graph. The call has run before, so cuDNN has chosen its algorithms."""
    if DEVICE != "cuda":
        return call
    synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_side_stream()):  # torch.cuda.graph would also collect garbage, which takes far longer
        graph.capture_begin()
        call()
        graph.capture_end()
    return graph.replay


def build(name, nn, concat):
    if name == "vit":
        library = torch.nn.functional if nn is torch.nn else pm
        return networks.vit(nn, library.scaled_dot_product_attention, *(1, 64, 2) if is_small() else ())
    options = {"blocks": 1} if name == "rrdb" and is_small() else {}
    return getattr(networks, name)(nn, concat, **options) if name in ("unet", "rrdb") else getattr(networks, name)(nn)


@functools.cache
def torch_network(name):
    """Seeded, with batch norm's statistics taken from noise, so that every layer counts in the result."""
    torch.manual_seed(0)
    model = build(name, torch.nn, torch.cat)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model(torch.randn(4, *input_shape(name)[1:]))
    for norm in norms:
        norm.momentum = 0.1
    return model.eval()


def their_network(name, dtype=torch.float32, layout=torch.contiguous_format):
    return copy.deepcopy(torch_network(name)).to(DEVICE, dtype, memory_format=layout)


def our_network(name, dtype):
    model = build(name, pm.nn, pm.concat)
    model.load_state_dict({key: value.numpy() for key, value in torch_network(name).state_dict().items()})
    return model.astype(dtype).eval()


def noise(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def error(got, want):
    """The largest difference, as a share of the largest value."""
    got, want = (
        (x.detach() if isinstance(x, torch.Tensor) else torch.from_numpy(np.asarray(x))).to(DEVICE).float()
        for x in (got, want)
    )
    return float((got - want).abs().max() / want.abs().max())


def require_close(label, found, allowed):
    if not found <= allowed:
        raise SystemExit(f"{label}: the output is off by {found:.2g} of its scale, and {allowed:.2g} is allowed")


def beside_ggml(
    label: object, ours: Sequence[float | None], wanted: torch.Tensor | None, allowed: float, *call: Any
) -> dict[str, float | None]:
    """ggml's times and our ratios to them. `ours` has our microseconds with and without cooperative matrix 2."""
    row = {}
    for (name, peer), took in zip(ggml_peer.peers().items(), ours, strict=False):
        theirs, got = (peer(*call) if call else None) or (None, None)
        if theirs:
            require_close(f"{label} in {name}", error(got, wanted), allowed)
        row |= {f"{name} µs": theirs, f"× {name}": theirs and theirs / took}
    return row


def means_beside_ggml(rows: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for name in ggml_peer.peers():
        if ratios := [row[f"× {name}"] for row in rows if row[f"× {name}"]]:
            yield {"peer": name, "×, geometric mean": geometric_mean(ratios), "at worst": min(ratios)}


def geometric_mean(values):
    return math.exp(statistics.fmean(map(math.log, values)))


def profile(captured):
    """The GPU time of each dispatch of the newest graph."""
    *_, graph = captured.graphs()
    launches = [(launch.plan, launch.addresses) for launch in graph.launches]
    repeats = min(max(2000 // len(launches), 2), 20) if not is_small() else 1
    timings = timing.time_launches(graph.engine, launches * repeats)[-len(launches) :]
    with contextlib.suppress(IndexError, OverflowError):  # The launches ran on whatever the arena held.
        graph.engine.synchronize()
    return [
        f"{1e6 * sum(t.seconds for t in times):8.1f} µs {plan.label} {list(plan.inputs[:2])} "
        + " ".join(f"{d.kernel.name}={1e6 * t.seconds:.1f}" for d, t in zip(plan.dispatches, times, strict=True))
        + "".join(f" {name}" for name in dict.fromkeys(choice.chosen for choice in plan.choices))
        for (plan, _), times in zip(launches, timings, strict=True)
    ]
