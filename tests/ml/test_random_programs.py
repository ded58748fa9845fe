"""Random programs give PyTorch's float64 values, writes, aliases and gradients: eagerly, captured and through ONNX."""

import functools

import numpy as np
import pytest
import random_programs
import torch
from random_programs import SIZES, tensor

import helpers
import pumice as pm

pytestmark = pytest.mark.host
SEEDS = helpers.some(range(300), 4)
seeds = pytest.mark.parametrize("seed", SEEDS)
generate = functools.cache(random_programs.generate)


def assert_same(found, expected, what):
    """A gradient that is None counts as zeros."""
    for i, (y, wanted) in enumerate(zip(found, expected, strict=True)):
        if y is not None or wanted is not None:
            assert y is None or wanted is None or y.shape == tuple(wanted.shape), f"{what} {i}"
            y, wanted = 0 if y is None else np.asarray(y), 0 if wanted is None else wanted.detach().numpy()
            room = 1e-4 * max(np.abs(wanted).max(), 1)
            np.testing.assert_allclose(y, wanted, rtol=0, atol=room, err_msg=f"{what} {i}")


def identities(values):
    return [[a is b for a in values] for b in values]


def check(program, how):
    """The weights' gradients add up over the sizes."""
    their_weights = [tensor(one, True) for one in random_programs.weights()]
    weights = [pm.matrix(one, requires_grad=True) for one in random_programs.weights()]
    run = how(lambda x, u: program.run(pm, x, u, *weights))
    for size in SIZES:
        arrays, what = program.inputs(size), f"{program} at {size}:"
        their_x, their_whole = tensor(arrays[0], True), tensor(arrays[1])
        x, whole = pm.matrix(arrays[0], requires_grad=True), pm.matrix(arrays[1])
        their_u, u = program.argument(their_whole), program.argument(whole)
        expected = [*program.run(torch, their_x, their_u, *their_weights), their_x, their_u, their_whole]
        found = [*run(x, u), x, u, whole]
        assert_same(found, expected, f"{what} value")
        assert_same(
            *([one.grad for one in side] for side in ([x, *weights], [their_x, *their_weights])), f"{what} grad"
        )
        assert [y.requires_grad for y in found] == [y.requires_grad for y in expected], what
        assert identities(found) == identities(expected), what

        # A write to each result must reach just what it reaches in PyTorch.
        for i, (y, wanted) in enumerate(zip(found, expected, strict=True)):
            if all(stride or n == 1 for n, stride in zip(wanted.shape, wanted.stride(), strict=True)):
                y.detach().copy_(10 + i)
                wanted.detach().fill_(10 + i)
                assert_same(found, expected, f"{what} after a write to value {i}, value")


def check_onnx(program):
    load = functools.cache(pm.load_onnx)
    for size in SIZES:
        model = load(random_programs.as_onnx(program, size).SerializeToString())
        learnt = dict(model.named_parameters())
        (x, whole), what = program.inputs(size), f"{program} at {size}:"
        u = np.ascontiguousarray(program.argument(whole))
        values = random_programs.torch_values(program, size)
        expected = [values[i] for i in (*program.results, 1)]
        assert_same(model.run(None, {"x": x, "u": u}), expected, f"{what} value")
        if not program.cuts_gradients:
            model.zero_grad()
            found = model(x := pm.matrix(x, requires_grad=True), pm.matrix(u))
            assert_same(found, expected, f"{what} value with gradients")
            random_programs.backward(found)
            random_programs.backward(expected)
            grads = [x.grad, *(learnt[name].grad if name in learnt else None for name in "wb")]
            assert_same(grads, [values[i].grad for i in (0, 2, 3)], f"{what} grad")


@seeds
def test_eager(seed):
    check(generate(seed), lambda function: function)


# Programs 22 and 177 give an argument a gradient history, the second through a view.
@pytest.mark.parametrize("seed", sorted({22, 177, *SEEDS}))
def test_captured(seed):
    check(generate(seed), pm.capture)


@seeds
def test_onnx(seed):
    check_onnx(generate(seed))
