"""Runs a contract's samples, forward and backward, with every launch compared with its reference."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pumice.engine.hooks.context import observe
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.spec import FLOAT16, FLOAT32, FLOAT64, Array, DType
from pumice.engine.runtime.engine import Engine
from pumice.engine.traces.checking import Checker
from pumice.ml.capture import capture
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import pieces
from pumice.ml.ops.activations import relu
from pumice.ml.ops.copies import concat
from pumice.ml.samples import BadSample, Draw, Sample


@dataclass
class Outcome:
    checker: Checker
    arrays: list[Array]  # that stood for the sample's Draws
    inputs: list[Matrix]
    results: list[Matrix]
    seed: Array | None  # the gradient that the first result was given


def dtypes_of(sample: Sample, floats: DType) -> set[str]:
    """The dtypes that a device must have to run the sample."""
    named = [value for value in (*sample.args, *sample.kwargs.values()) if isinstance(value, str)]
    return {one.dtype or floats.name for one in sample.draws()} | {name for name in named if name.startswith("float")}


def cases_of(contract: type[Contract]) -> Iterator[tuple[Sample, DType]]:
    """Each of its good samples, with each dtype that the sample's floats may have."""
    for sample in contract.samples():
        if not isinstance(sample, BadSample):
            for floats in (FLOAT32, FLOAT16, FLOAT64)[: 3 if any(one.dtype is None for one in sample.draws()) else 1]:
                yield sample, floats


def run_all_ways(sample: Sample, floats: DType, engine: Engine, checker: type[Checker]) -> list[Checker]:
    """Forward and backward, and then fused if it reaches a fusion root."""
    checkers = [run_sample(sample, floats, engine, checker).checker]
    if any(launch.plan.contract and launch.plan.contract.fusion == "root" for launch in checkers[0].launches):
        checkers.append(run_fused(sample, floats, engine, checker))
    return checkers


def run_sample(sample: Sample, floats: DType, engine: Engine, checker: type[Checker] = Checker) -> Outcome:
    """Draws with no dtype of their own get `floats`. A sample with no Draws runs on the default engine."""
    random = np.random.default_rng(zlib.crc32(repr(sample).encode()))
    outcome = Outcome(checker(), [], [], [], None)

    def make(one: Draw) -> Matrix:
        outcome.arrays.append(array := one.array(random, floats))
        outcome.inputs.append(x := Matrix(engine.upload(array, one.order)))
        x.requires_grad = one.grad and array.dtype.kind == "f"
        return x

    args, kwargs = sample.arguments(make)
    with observe(outcome.checker):
        result = sample.function(*args, **kwargs)
        outcome.results = list(result) if isinstance(result, tuple | list) else [result]
        if (first := outcome.results[0]) is not None and first.requires_grad:
            outcome.seed = np.asarray(random.uniform(-1, 1, first.shape), first.dtype)
            first.backward(Matrix(engine.upload(outcome.seed, first._spec.order())))
    return outcome


def run_fused(sample: Sample, floats: DType, engine: Engine, checker: type[Checker] = Checker) -> Checker:
    """The sample's forward, captured with pointwise operators after it, which a fusion root applies as it stores.

    If its input could have come from a concat, which a convolution reads in place, it runs once more in that way.
    """
    random = np.random.default_rng(zlib.crc32(repr(sample).encode()))
    args, kwargs = sample.arguments(lambda one: Matrix(engine.upload(one.array(random, floats), one.order)))
    y = sample.function(*args, **kwargs)
    with observe(checker()) as used:
        if isinstance(y, Matrix) and y.dtype.kind == "f":
            residual = Matrix(engine.upload(np.asarray(random.uniform(-1, 1, y.shape), y.dtype), y._spec.order()))
            capture(lambda: relu(sample.function(*args, **kwargs) * 0.5 + residual))()
            x, *rest = args
            if isinstance(x, Matrix) and x.ndim > 2 and x.shape[1] > 8:
                parts = [x[:, :8].clone(), x[:, 8:].clone()]
                if pieces.are_readable([part._spec for part in parts], x._spec):
                    capture(lambda *parts: sample.function(concat(parts, 1), *rest, **kwargs))(*parts)
    return used
