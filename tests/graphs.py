"""Traces small functions into graphs, for the tests that read a graph's text after a pass."""

import dataclasses
import functools
import textwrap

import numpy as np

import pumice as pm
from pumice.engine.ir.sizes import Symbols
from pumice.engine.ir.spec import Spec
from pumice.ml.transforms.tracer import MatrixTracer

N = None  # in a shape: one symbolic size, which prints as s0


def traced(fn, *shapes, narrowing=None):
    n = Symbols().unknown(7)
    with MatrixTracer().active() as tracer:
        tracer.narrowing = narrowing
        specs = [Spec.dense([n if size is N else size for size in shape], np.dtype("float32")) for shape in shapes]
        results = fn(*(pm.Matrix(tracer.input(pm.default_engine(), spec)) for spec in specs))
        return tracer.graph([y._view for y in (results if isinstance(results, tuple) else (results,))])


def assert_text(graph, text):
    assert str(graph) == textwrap.dedent(text).strip()


def names(graph):
    return [node.contract.name for node in graph.nodes]


def counted(fn):
    """The captured function, and a list that grows each time it is recorded."""
    recordings = []

    def counting(*args, **kwargs):
        recordings.append(None)
        return fn(*args, **kwargs)

    return pm.capture(counting), recordings


def launches(captured):
    """Of its newest executable."""
    return list(captured.graphs())[-1].launches


@functools.cache
def large_gpu():
    """An engine that chooses kernels as an H100 does. It is only for making plans."""
    device = pm.default_engine().device
    limits = dataclasses.replace(device.limits, shared_memory=48 << 10, invocations=1024, bindings=64)
    features = {"float16", "subgroup_operations", *(f"cooperative_matrix{end}" for end in ("", "2", "2_reductions"))}
    details = {"units": 132, "subgroup": 32, "fragment": (16, 16, 16), "registers": 255, "register_file": 65536}
    device = dataclasses.replace(device, kind="discrete", features=device.features | features, limits=limits, **details)
    gpu = pm.Engine(device)
    gpu.tuning.timed.clear()
    return gpu
