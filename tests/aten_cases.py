"""PyTorch's OpInfo samples, traced and run through the front end's table of operators."""

import functools
import warnings

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import pumice as pm
from pumice.ml.torch import tracing
from pumice.ml.torch.program import TorchProgram
from pumice.ml.torch.translate import Translator, array_of

# They may give the place of any of several equal elements, so integer samples are made distinct.
_TIES_UNSPECIFIED = "topk", "kthvalue"


class Untraceable(Exception):
    """PyTorch cannot trace the sample."""


class Refused(Exception):
    """The conversion names an operator as unsupported."""


@functools.cache
def table():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}


def samples(op, dtype=torch.float32):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    found = list(op.sample_inputs("cpu", dtype, requires_grad=dtype in op.supported_backward_dtypes("cpu")))
    for sample in found if op.name in _TIES_UNSPECIFIED and dtype == torch.int64 else ():
        sample.input = sample.input * (count := sample.input.numel()) + torch.arange(count).view_as(sample.input)
    for sample in found if op.name in ("sort", "argsort") and dtype == torch.bool else ():
        if not sample.args:  # A long sort leaves equal elements in any order unless it is asked to be stable.
            sample.kwargs["stable"] = True
    return found


def assert_near(got, want, what):
    got, want = np.asarray(got), array_of(want) if isinstance(want, torch.Tensor) else np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), (
        f"{what}: {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    )
    scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=(2e-4 * scale + 1e-5) * (want.dtype.kind == "f"), err_msg=what)


def check(op, sample):
    """Values and gradients against PyTorch. Gives the entries of the table that were used."""
    leaves, layout = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], layout)
        return tree_leaves(op.op(*args, **kwargs))

    def traced(*tensors):
        with tracing.faithfully():
            return call(*tensors)

    try:
        theirs = [leaves[i].detach().contiguous().clone().requires_grad_(leaves[i].requires_grad) for i in places]
        arrays = [array_of(x).copy() for x in theirs]
        with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True) as mode:
            module = make_fx(traced, pre_dispatch=True)(*(mode.from_tensor(x) for x in theirs))
        wanted = call(*theirs)
    except Exception as error:
        raise Untraceable(str(error)) from error
    try:
        graph = Translator(mode, None, str).translate(module)
    except NotImplementedError as error:
        raise Refused(str(error).partition("\n")[2].partition(": at")[0].strip()) from error
    ours = [pm.matrix(array, requires_grad=x.requires_grad) for array, x in zip(arrays, theirs, strict=True)]
    results = TorchProgram(graph, range(len(ours)), dict, {}, pm.default_engine(), "").run_eagerly(ours)
    seeds = {}
    for place, (y, want) in enumerate(zip(results, wanted, strict=True)):
        if graph.draws or "empty" in op.name:  # The values are random or unset.
            assert y.shape == array_of(want).shape
        elif not isinstance(want, torch.Tensor):
            assert y == want
        else:
            assert_near(y, want, "a result")
            if want.requires_grad:
                seeds[place] = np.random.default_rng(0).uniform(0.5, 1, y.shape).astype(y.dtype)
    if seeds:
        if (total := sum((results[place] * pm.matrix(seed)).sum() for place, seed in seeds.items())).requires_grad:
            total.backward()
        try:
            _assert_gradients(ours, theirs, wanted, seeds)
        except AssertionError:
            # PyTorch's own float32 gradient can be further off than the tolerance, as logcumsumexp's is near 10,000.
            exact = [
                x.detach().to(torch.promote_types(x.dtype, torch.float64)).requires_grad_(x.requires_grad)
                if x.is_floating_point() or x.is_complex()
                else x
                for x in theirs
            ]
            _assert_gradients(ours, exact, call(*exact), seeds)
    return {step.op for step in graph.steps}


def _assert_gradients(ours, theirs, results, seeds):
    reals = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in map(results.__getitem__, seeds)]
    sum((y * torch.tensor(seed)).sum() for y, seed in zip(reals, seeds.values(), strict=True)).backward()
    for i, (x, want) in enumerate(zip(ours, theirs, strict=True)):
        if want.grad is not None:
            grad = pm.zeros_like(x) if x.grad is None else x.grad
            assert_near(grad, array_of(want.grad.clone()).astype(x.dtype), f"the gradient of input {i}")
