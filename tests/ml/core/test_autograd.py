"""The tape: what it adds up, what it frees, and what it refuses."""

import gc
import weakref

import numpy as np
import pytest
from graphs import launches

import pumice as pm

pytestmark = pytest.mark.host


def leaf(*values):
    return pm.matrix(np.array(values, "float32"), requires_grad=True)


def test_gradients_add_over_shared_inputs_and_over_calls():
    x = leaf(1, 2)
    for calls in (1, 2):
        square = x * x
        (square * square + square + x).sum().backward()
        assert x.grad.tolist() == [7 * calls, 37 * calls]


def test_each_grad_has_memory_of_its_own():
    a, b, seed = leaf(1, 2), leaf(3, 4), pm.ones(2)
    (a + b).backward(seed)
    (a * 2).backward(seed)
    assert (a.grad.tolist(), b.grad.tolist(), seed.tolist()) == ([3, 3], [1, 1], [1, 1])


def test_a_chain_longer_than_the_recursion_limit_runs_and_is_freed():
    y = x = leaf(1, 2)
    for _ in range(3000):
        y = y.reshape(2)
    y.sum().backward(retain_graph=True)
    del y
    assert x.grad.tolist() == [1, 1]


def test_backward_frees_the_tape_without_the_garbage_collector():
    x = leaf(1, 2)
    gc.disable()
    try:
        hidden = pm.exp(x)
        saved, unsaved = weakref.ref(hidden._view.storage), weakref.ref((hidden := hidden + 1)._view.storage)
        loss = hidden.sum()
        del hidden
        assert saved() is not None and unsaved() is None
        loss.backward()
        assert saved() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_retain_graph_allows_a_second_backward():
    x = leaf(1, 2)
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert x.grad.tolist() == [4, 8]


def test_no_grad_and_detach_record_nothing():
    x = leaf(1, 2)
    with pytest.raises(KeyError), pm.no_grad():
        with pm.no_grad():
            pass
        assert not (x * x).requires_grad and not x[0].requires_grad
        raise KeyError
    (x * x.detach()).sum().backward()
    assert x.grad.tolist() == [1, 2]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.copy_(5),
        lambda x: x[1:].__imul__(2),
        lambda x: pm.capture(lambda y: y.copy_(5))(x),
        lambda x: pm.capture(lambda: x.copy_(5))(),
    ],
)
@pytest.mark.parametrize("which", ["input", "result"])
def test_backward_refuses_a_saved_value_that_has_changed(write, which):
    x, other = leaf(1, 2), leaf(3, 4)
    y = x * x if which == "input" else pm.exp(x)
    loss = (y + other).sum()
    write((x if which == "input" else y).detach())
    with pytest.raises(RuntimeError, match=f"needs its {which}.*written in place"):
        loss.backward()
    assert x.grad is None and other.grad is None


def test_a_write_to_a_value_that_backward_does_not_need_is_allowed():
    x, shift = leaf(1, 2), pm.ones(2)
    loss = (x + shift).sum()
    shift.copy_(0)
    loss.backward()
    assert x.grad.tolist() == [1, 1]


def test_augmented_assignment_keeps_the_gradient():
    x = leaf(1, 2)
    total = pm.zeros(2)
    total += x
    total *= x
    total.sum().backward()
    assert x.grad.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("error", "says", "call"),
    [
        (ValueError, "needs a grad", lambda x: (x * x).backward()),
        (ValueError, "grad has shape", lambda x: (x * x).backward(pm.ones(3))),
        (TypeError, "float Matrix", lambda x: (x * x).backward(np.ones(2))),
        (RuntimeError, "does not require", lambda x: x.detach().sum().backward()),
        (RuntimeError, "no_grad", lambda x: x.copy_(0)),
        (RuntimeError, "no_grad", lambda x: x.__isub__(1)),
        (RuntimeError, "no_grad", lambda x: x.__setitem__(0, 1)),
        (ValueError, "must match", lambda x: setattr(x, "grad", pm.ones(3))),
    ],
)
def test_bad_use_is_refused(error, says, call):
    x = leaf(1, 2)
    with pytest.raises(error, match=says):
        call(x)
    assert x.tolist() == [1, 2] and x.grad is None


def test_a_history_that_saves_nothing_serves_many_backwards():
    w, total = leaf(1, 2), pm.zeros(2)
    first = w[0]
    for _ in range(3):
        total += first
        total.sum().backward()
    assert w.grad.tolist() == [12, 0]


def test_the_gradients_of_slices_share_one_tensor():
    def gradient(x):
        x = pm.nn.Parameter(x)
        y = x * 2
        whole = y + 1  # Its gradient is y's too, and must not be written.
        (sum((row * i).sum() for i, row in enumerate(y)) + y[1:3, ::2].sum() + whole.sum() + x[0].sum()).backward()
        return x.grad

    expected = 2.0 * np.arange(1, 7)[:, None] + np.zeros((6, 4))
    expected[1:3, ::2] += 2
    expected[0] += 1
    fast = pm.capture(gradient)
    np.testing.assert_array_equal(gradient(pm.zeros((6, 4))).numpy(), expected)
    np.testing.assert_array_equal(fast(pm.zeros((6, 4))).numpy(), expected)
    filled = [one for one in launches(fast) if one.plan.label == "fill" and one.plan.outputs[0].shape == (6, 4)]
    assert len(filled) <= 2  # one for x, and one for y


def test_the_zeros_of_a_slices_gradient_take_memory_only_once_they_are_needed():
    def gradient(x):
        y = x = pm.nn.Parameter(x)
        for _ in range(8):
            y = pm.tanh(y.reshape(1, -1).expand(64, -1)[0])
        y.sum().backward()
        return x.grad

    (fast := pm.capture(gradient))(pm.zeros(1024))
    assert sum(arena.nbytes for arena in list(fast.graphs())[-1].arenas) < 3 * 64 * 1024 * 4
