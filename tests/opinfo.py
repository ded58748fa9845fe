"""PyTorch's own sample and error inputs for an operator, run through one of our functions.

    for case in helpers.some(opinfo.samples("nn.functional.avg_pool2d"), 8):
        case.check(pm.avg_pool2d)
    for case in opinfo.errors("nn.functional.avg_pool2d"):
        case.check_refused(pm.avg_pool2d)

Importing PyTorch's table takes seconds, so call these inside a test and not in a parametrize. The function gets
PyTorch's arguments, with a Matrix for each tensor; wrap it where our names differ, such as `axis` for `dim`.
"""

import dataclasses
import functools
import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import helpers
import pumice as pm


@dataclasses.dataclass
class Case:
    op: object
    args: tuple  # the input first; float tensors are float64
    kwargs: dict

    @property
    def input(self):
        return self.args[0]

    def __repr__(self):
        shown = tree_map_only(torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}", (self.args, self.kwargs))
        return f"{self.op.name}{shown}"

    def _operands(self, dtype):
        """Our arguments and PyTorch's, which hold the same values, and the pairs of operands among them."""
        pairs = {}

        def pair(tensor):
            if id(tensor) not in pairs:
                floating = tensor.is_floating_point()
                array = tensor.detach().numpy().astype(dtype) if floating else tensor.numpy()
                theirs = torch.tensor(array.astype(np.float64) if floating else array)
                theirs.requires_grad = tensor.requires_grad
                pairs[id(tensor)] = pm.matrix(array, requires_grad=tensor.requires_grad), theirs
            return pairs[id(tensor)]

        given = self.args, self.kwargs
        ours, theirs = (tree_map_only(torch.Tensor, lambda t, side=side: pair(t)[side], given) for side in (0, 1))
        return ours, theirs, list(pairs.values())

    def check(self, function, dtype="float32", peer=None, tolerance=None):
        """Every launch against its reference; then values, and the first result's gradients, against PyTorch."""
        print(self)  # pytest shows the last one when a case fails
        (args, kwargs), (their_args, their_kwargs), pairs = self._operands(dtype)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            wanted = tree_leaves((peer or self.op.op)(*their_args, **their_kwargs))
        with helpers.checked():
            results = tree_leaves(function(*args, **kwargs))
            for got, want in zip(results, wanted, strict=True):
                helpers.assert_close(got, want, tolerance)
            if not wanted[0].requires_grad:
                return
            seed = np.asarray(np.random.default_rng(0).uniform(-1, 1, results[0].shape), results[0].dtype)
            results[0].backward(pm.matrix(seed))
        wanted[0].backward(torch.tensor(seed.astype(np.float64)))
        for ours, theirs in pairs:
            if theirs.grad is not None:
                helpers.assert_close(ours.grad, theirs.grad, tolerance)

    def check_refused(self, function, errors=(ValueError, TypeError)):
        """It raises one of our errors for a wrong argument, before anything is launched."""
        print(self)
        (args, kwargs), _, _ = self._operands("float32")
        with helpers.checked() as checker, pytest.raises(errors) as caught:
            function(*args, **kwargs)
        assert "unexpected keyword" not in str(caught.value)
        assert "positional argument" not in str(caught.value)
        assert not checker.launches


@functools.cache
def find(name, variant=""):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    (op,) = (op for op in op_db if (op.name, op.variant_test_name) == (name, variant))
    return op


def _case(op, sample):
    return Case(op, (sample.input, *sample.args), dict(sample.kwargs))


def samples(name, variant=""):
    op = find(name, variant)
    torch.manual_seed(0)
    return [_case(op, sample) for sample in op.sample_inputs("cpu", torch.float64, requires_grad=True)]


def errors(name, variant=""):
    op = find(name, variant)
    return [_case(op, error.sample_input) for error in op.error_inputs("cpu")] if op.error_inputs_func else []
