"""nn.LSTM and nn.GRU against PyTorch."""

import pytest
import torch
from graphs import counted

import helpers
import pumice as pm

pytestmark = pytest.mark.host


def pair(name, **settings):
    torch.manual_seed(0)
    ours, theirs = getattr(pm.nn, name)(5, 4, **settings), getattr(torch.nn, name)(5, 4, **settings)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    return ours, theirs


def results(layer, x, *state):
    y, last = layer(x, (state if len(state) == 2 else state[0]) if state else None)
    return [y, *(last if isinstance(last, tuple) else [last])]


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize(
    ("settings", "shape", "state"),
    [
        ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (2, 3, 5), (4, 2, 4)),
        ({"bias": False}, (3, 5), (1, 4)),
        ({}, (4, 2, 5), None),
    ],
)
def test_results_and_gradients_are_pytorchs(name, settings, shape, state):
    ours, theirs = pair(name, **settings)
    shapes = [shape, *[state] * (0 if state is None else 2 if name == "LSTM" else 1)]
    tensors = [torch.randn(one, requires_grad=True) for one in shapes]
    matrices = [pm.matrix(one.detach().numpy(), requires_grad=True) for one in tensors]
    got, want = results(ours, *matrices), results(theirs, *tensors)
    for outputs in (got, want):
        sum((y * y).sum() for y in outputs).backward()
    grads = ([x.grad for x in (*xs, *layer.parameters())] for xs, layer in ((matrices, ours), (tensors, theirs)))
    for a, b in (*zip(got, want, strict=True), *zip(*grads, strict=True)):
        helpers.assert_close(a, b)


def test_a_captured_layer_is_not_recorded_for_each_length():
    ours, theirs = pair("GRU", bidirectional=True)
    fast, recordings = counted(ours)
    for length in (6, 20, 5, 37, 9):
        x = torch.randn(length, 2, 5)
        with pm.no_grad():
            helpers.assert_close(fast(pm.matrix(x.numpy()))[0], theirs(x)[0])
    assert len(recordings) == 2


def test_a_training_step_can_be_captured():
    ours, theirs = pair("LSTM")
    x = torch.randn(3, 2, 5)
    pm.capture(lambda x: ours(x)[1][0].sum().backward())(pm.matrix(x.numpy()))
    theirs(x)[1][0].sum().backward()
    helpers.assert_close(ours.weight_ih_l0.grad, theirs.weight_ih_l0.grad)


def test_wrong_shapes_are_named():
    layer = pm.nn.LSTM(5, 4)
    with pytest.raises(ValueError, match=r"x \(3, 2, 6\) must be \[length, batch, 5\]"):
        layer(pm.zeros((3, 2, 6)))
    with pytest.raises(ValueError, match=r"c_0 has shape \(2, 4\), but this x needs \(1, 2, 4\)"):
        layer(pm.zeros((3, 2, 5)), (pm.zeros((1, 2, 4)), pm.zeros((2, 4))))
    with pytest.raises(TypeError, match="hx must be a pair"):
        layer(pm.zeros((3, 2, 5)), pm.zeros((1, 2, 4)))
