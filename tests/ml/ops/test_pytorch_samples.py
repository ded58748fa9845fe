"""Operators that are made of others, or that sort or warp, on PyTorch's own sample inputs."""

from types import SimpleNamespace

import numpy as np
import opinfo
import pytest
import torch

import helpers
import pumice as pm


def with_axis(function):
    return lambda *args, **kwargs: function(*args, **{"axis" if k == "dim" else k: v for k, v in kwargs.items()})


@pytest.mark.parametrize(
    ("name", "variant", "function"),
    [
        ("einsum", "", lambda operands, equation: pm.einsum(equation, operands)),
        ("topk", "", with_axis(pm.topk)),
        ("tril", "", pm.tril),
        ("triu", "", pm.triu),
        ("split", "", with_axis(pm.split)),
        ("split", "list_args", with_axis(pm.split)),
        ("nn.functional.conv3d", "", pm.conv3d),
        ("nn.functional.conv_transpose3d", "", pm.conv_transpose3d),
        ("nn.functional.grid_sample", "", pm.grid_sample),
    ],
)
def test_values_and_gradients_are_pytorchs(name, variant, function):
    for case in helpers.some(opinfo.samples(name, variant), 3):
        case.check(function)


@pytest.mark.parametrize("ends", [(5,), (2, -7, -3), (0.5, 2, 0.25), (3, 3), (2**40, 2**40 + 3)])
def test_arange_is_pytorchs(ends):
    got, want = pm.arange(*ends).numpy(), torch.arange(*ends).numpy()
    assert (got.dtype, got.tolist()) == (want.dtype, want.tolist())


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("ends", [(1e8, 1e8 + 4), (0.5, 5, 1.5), (2.5,)])
def test_an_integer_arange_of_floats_is_exact(ends, dtype):
    assert pm.arange(*ends, dtype=dtype).tolist() == torch.arange(*ends, dtype=getattr(torch, dtype)).tolist()


CORNERS = np.float32([[[[-1, -1], [1, 1], [0.3, -1], [0.2, 0.4], [-3, 0.5]]]])
IMAGE = np.random.default_rng(0).standard_normal((1, 2, 3, 3), np.float32)
AWKWARD = {
    "the maximum of a NaN": (lambda f, x: x.max(), [np.float32([1, np.nan, 3])]),
    "integers clamped by floats": (lambda f, x, low: f.clamp(x, low), [np.int64([1, 5]), np.float32([2.5, 2.5])]),
    "the highest diagonal": (lambda f, x: f.tril(x, 2**63 - 1), [IMAGE]),
    "a selection from no axes": (lambda f, x, i: f.index_select(x, 0, i), [np.float32(2), np.int64([0])]),
    "an infinite embedding": (
        lambda f, i, w: f.embedding(i, w, 2, scale_grad_by_freq=True),
        [np.int64([0, 0, 1, 2]), np.float32([[np.inf], [1], [2]])],
    ),
    "a grid on the border": (lambda f, x, at: f.grid_sample(x, at, "bilinear", "border", True), [IMAGE, CORNERS]),
    "a grid on the mirror": (lambda f, x, at: f.grid_sample(x, at, "bilinear", "reflection", True), [IMAGE, CORNERS]),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_input_gives_pytorchs_values_and_gradients(case):
    (function, arrays), results = AWKWARD[case], []
    functional = SimpleNamespace(**vars(torch) | vars(torch.nn.functional))
    for library, make in ((pm, pm.matrix), (functional, torch.tensor)):
        inputs = [make(x, requires_grad=x.dtype.kind == "f") for x in arrays]
        (y := function(library, *inputs)).sum().backward()
        results.append([y.detach().numpy(), *(x.grad.numpy() for x in inputs if x.requires_grad)])
    for got, want in zip(*results, strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.host
def test_wrong_arguments_say_what_would_work():
    for call, says in [
        (lambda: pm.arange(0, 3, 0), "step 0 does not lead"),
        (lambda: pm.arange(3, 0), "step 1 does not lead"),
        (lambda: pm.arange(np.inf), "end must be finite"),
        (lambda: pm.arange(300, dtype="uint8"), "299 does not fit uint8"),
        (lambda: pm.split(pm.ones(5), [2, 2]), "must add up to 5"),
        (lambda: pm.split(pm.ones(5), 0), "sizes must be from 1"),
        (lambda: pm.tril(pm.ones(5)), "at least 2 axes"),
    ]:
        with pytest.raises(ValueError, match=says):
            call()


@pytest.mark.host
def test_a_vocabulary_is_sorted():
    x = np.random.default_rng(0).integers(0, 1000, 50_257).astype(np.float32)
    order = np.argsort(-x, kind="stable").tolist()
    assert pm.sort(pm.matrix(x), descending=True).indices.tolist() == order
    assert pm.topk(pm.matrix(x), 300).indices.tolist() == order[:300]
