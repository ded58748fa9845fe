"""Whole networks with the data on the device, beside PyTorch: eager, and as CUDA graphs with batch norm folded."""

import copy
import functools

import choices
import measure
import torch
from torch.fx.experimental.optimization import fuse

import pumice as pm

CASES = [*((name, 1) for name in measure.SIDES), ("resnet50", 32)]


@functools.cache
def folded(name):
    return fuse(measure.torch_network(name))


def theirs(name, x, precision):
    """The best of both layouts: eager ms, graph ms, and the output."""
    dtype, eager, graphs = measure.use_precision(precision), [], []
    for layout in measure.LAYOUTS:
        model = measure.their_network(name, dtype, layout)
        given = torch.from_numpy(x).to(measure.DEVICE, dtype, memory_format=layout)
        y = model(given)
        eager.append(measure.timed(lambda model=model, given=given: model(given), measure.synchronize, 0.1)[0])
        if name not in ("unet", "rrdb"):
            model = copy.deepcopy(folded(name)).to(measure.DEVICE, dtype, memory_format=layout)
            model(given)
        replay = measure.graphed(lambda model=model, given=given: model(given))
        graphs.append(measure.timed(replay, measure.synchronize, 0.1)[0])
    return min(eager), min(graphs), y


def rows(name, batch):
    engine, x = pm.default_engine(), measure.noise(measure.input_shape(name, batch))
    peers = {precision: theirs(name, x, precision) for precision in measure.PRECISIONS}
    for dtype in ("float32", "float16"):
        fast, given = pm.capture(measure.our_network(name, dtype)), pm.matrix(x, dtype)
        ours, spread = measure.our_time(functools.partial(fast, given), engine.synchronize)
        eager, graph, y = peers[dtype]
        truth = peers["float32"][2]
        error = measure.error(fast(given), truth)
        measure.require_close(f"{name} {dtype}", error, 1e-3 + 2 * measure.error(y, truth))
        yield {
            "network": name,
            "batch": batch,
            "dtype": dtype,
            "ms": ours,
            "spread": spread,
            "eager ms": eager,
            "graph ms": graph,
            "TF32 graph ms": peers["tf32"][1] if dtype == "float32" else None,
            "× eager": eager / ours,
            "× graph": graph / ours,
            "error": error,
            "_profile": measure.profile(fast),
        }


def run():
    measure.forget_tuning()
    for name, batch in CASES:
        if choices.wanted(name):
            with torch.no_grad(), pm.no_grad():
                found = list(rows(name, batch))
            yield from found
