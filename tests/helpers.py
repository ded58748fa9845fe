"""One way to run a call against its references and against PyTorch, and engines that stand for other devices."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import os
import random
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import pumice as pm
from pumice.engine.hooks.context import observe
from pumice.engine.ir.contract import CONTRACTS
from pumice.engine.traces.checking import Checker
from pumice.ml.kernels import winograd_fused
from pumice.ml.samples import BadSample
from pumice.tracing.selfcheck import dtypes_of, run_sample

FLOATS = ("float32", "float16", "float64")
RED_ZONE = 256
FULL = bool(os.environ.get("PUMICE_TEST_FULL"))  # run every case of the long lists
# Against PyTorch in float64, as a share of the largest magnitude in the result. A backward is several dispatches,
# each rounded on store. The contracts' own, tighter, bounds are checked on every launch as well.
TOLERANCE = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-12}


def present(*dtypes):
    """Those that the default device has."""
    features = pm.default_engine().device.features
    return [dtype for dtype in dtypes if dtype in features or dtype not in ("float16", "float64")]


def choose_seed(environment, folder):
    """PUMICE_TEST_SEED if it is set, else the commit, else a checksum of the tests where there is no repository."""
    if seed := environment.get("PUMICE_TEST_SEED"):
        return seed
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "HEAD"]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True).stdout[:8].decode()
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sorted(folder.rglob('*.py')))):08x}"


# Workers of pytest-xdist inherit the variable, so they collect the same cases even if a commit is made meanwhile.
SEED = os.environ["PUMICE_TEST_SEED"] = choose_seed(os.environ, Path(__file__).parent)


def some(cases, count):
    """`count` cases of a long list, which keeps the suite quick. Each commit gets others."""
    cases = list(cases)
    places = range(len(cases))
    return cases if FULL else [cases[i] for i in sorted(random.Random(SEED).sample(places, min(count, len(cases))))]


@functools.cache
def engine_like(kind=None, without=(), emulating=(), **limits):
    """The default device with another kind (which picks other kernels), fewer features, or lower limits.

    `emulating` names features to use even if no hardware accelerates them, where the driver has them at all.
    """
    device = pm.default_engine().device
    engine = pm.Engine(
        dataclasses.replace(
            device,
            kind=kind or device.kind,
            features=device.features - set(without) | device.emulated & set(emulating),
            limits=dataclasses.replace(device.limits, **limits),
        )
    )
    engine.red_zone = RED_ZONE
    return engine


@contextlib.contextmanager
def forced(*variants, engine=None):
    """Use the named kernel variants, such as "conv/shared", wherever they can run.

    The block fails unless each of them was taken, so a misspelt name or a silent fallback cannot pass.
    """
    engine = engine or pm.default_engine()
    engine.tuning.forced, engine.tuning.taken = set(variants), set()
    engine.forget_plans()
    try:
        yield engine
        unused = sorted(set(variants) - engine.tuning.taken)
        assert not unused, f"never taken in this block: {unused}. Each is misspelt, or cannot run these operands."
    finally:
        engine.tuning.forced = set()
        engine.forget_plans()


def winograd(way):
    """The variant "staged" or "fused", for `forced`. A device too small for the fused kernel gets the staged."""
    fits = winograd_fused.can_run(pm.default_engine().device, winograd_fused.STEP)
    return f"conv3x3/winograd/{way if fits else 'staged'}"


@contextlib.contextmanager
def checked():
    """Compare every launch in the block with its contract's reference. Gives the Checker, with its `launches`."""
    with observe(Checker()) as checker:
        yield checker
    assert_no_findings(checker)


def kernels_of(plan):
    """By name, less the copies that a device with few bindings adds."""
    return [dispatch.kernel.name for dispatch in plan.dispatches if dispatch.kernel.name != "bundle"]


def assert_no_findings(checker):
    assert not [f"{launch.plan.label} {launch.plan.inputs}: {text}" for launch, text in checker.findings]


def assert_close(got, want, tolerance=None):
    """Same shape, NaN and infinities in the same places, and the rest within tolerance of the largest magnitude."""
    got, want = np.asarray(got), np.asarray(want.detach() if isinstance(want, torch.Tensor) else want)
    assert got.shape == want.shape
    if got.dtype.kind != "f":
        return np.testing.assert_array_equal(got, want)
    with np.errstate(over="ignore"):
        want = np.where(np.isinf(rounded := want.astype(got.dtype)), rounded, want)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    room = (TOLERANCE[got.dtype.name] if tolerance is None else tolerance) * scale + np.finfo(got.dtype).tiny
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=room)


def peer_of(function):
    """PyTorch's counterpart: from tests/peers/<the operator's module>.py if it is there, else the one of that name."""
    family = f"peers.{function.__module__.rpartition('.')[2]}"
    homes = [importlib.import_module(family)] if importlib.util.find_spec(family) else []
    return next(
        getattr(home, function.__name__)
        for home in (*homes, torch.nn.functional, torch)
        if hasattr(home, function.__name__)
    )


def check(sample, dtype="float32", engine=None, peer=None):
    """Run a Sample: each launch against its reference, then values and gradients against PyTorch in float64."""
    outcome = run_sample(sample, np.dtype(dtype), engine or pm.default_engine())
    assert_no_findings(outcome.checker)
    tensors = [
        torch.tensor(array.astype(np.float64) if array.dtype.kind == "f" else array, requires_grad=x.requires_grad)
        for array, x in zip(outcome.arrays, outcome.inputs, strict=True)
    ]
    given = iter(tensors)
    args, kwargs = sample.arguments(lambda _: next(given))
    wanted = (peer or peer_of(sample.function))(*args, **kwargs)
    wanted = list(wanted) if isinstance(wanted, tuple | list) else [wanted]
    floats = [array.dtype.name for array in (*outcome.arrays, *outcome.results) if array.dtype.kind == "f"]
    tolerance = max((TOLERANCE[name] for name in floats), default=0)
    for got, want in zip(outcome.results, wanted, strict=True):
        assert (got.dtype.kind == "f") == want.is_floating_point()
        assert got.dtype.kind == "f" or str(want.dtype) == f"torch.{got.dtype}"
        assert_close(got, want, tolerance)
    assert (outcome.seed is not None) == wanted[0].requires_grad
    if outcome.seed is not None:
        wanted[0].backward(torch.tensor(outcome.seed).to(wanted[0].dtype))
        for x, tensor in zip(outcome.inputs, tensors, strict=True):
            assert (x.grad is None) == (tensor.grad is None)
            if x.grad is not None:
                assert x.grad.dtype == x.dtype
                assert_close(x.grad, tensor.grad, tolerance)
    return outcome


def good_samples(*families):
    """pytest parameters (sample, dtype) of the contracts in these modules of ml/ops, or of all contracts."""
    for sample in samples(*families):
        if not isinstance(sample, BadSample):
            for dtype in FLOATS if any(one.dtype is None for one in sample.draws()) else FLOATS[:1]:
                optional = dtypes_of(sample, np.dtype(dtype)) & {"float16", "float64"}
                family = sample.function.__module__.rpartition(".")[2]
                yield pytest.param(
                    sample, dtype, id=f"{family}-{sample}-{dtype}", marks=[pytest.mark.needs] * bool(optional)
                )


def samples(*families):
    for contract in CONTRACTS.values():
        if "samples" in vars(contract) and (not families or contract.__module__.rpartition(".")[2] in families):
            yield from contract.samples()
