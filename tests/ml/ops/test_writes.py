"""Writes in place against PyTorch: who sees them, their gradients, their errors, and what they cost."""

import contextlib
import operator
import types

import numpy as np
import pytest
import torch

import helpers
import pumice as pm
from pumice import nn

pytestmark = pytest.mark.host

A, B = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 4)) * [[[1, -1, 1, -1]], [[1, 1, 1, 1]]]
PUMICE = types.SimpleNamespace(
    nn=nn, f=pm, no_grad=pm.no_grad, zeros=pm.zeros, exp=pm.exp, astype=lambda x, dtype: x.astype(dtype)
)
TORCH = types.SimpleNamespace(
    nn=torch.nn,
    f=torch.nn.functional,
    no_grad=torch.no_grad,
    zeros=lambda shape: torch.zeros(shape, dtype=torch.float64),
    exp=torch.exp,
    astype=lambda x, dtype: x.to(getattr(torch, dtype)),
)
both_ways = pytest.mark.parametrize("how", [lambda f: f, pm.capture], ids=["eager", "captured"])


def agree(program, how):
    """`program(library, a, b)` gives some Matrices. Their values and the gradients of a and b must be PyTorch's."""

    def step(library, a, b):
        results = program(library, a, b)
        sum((y * y * (i + 1)).sum() for i, y in enumerate(results)).backward()
        return [y.detach() for y in results]

    theirs = [torch.tensor(x, requires_grad=True) for x in (A, B)]
    ours = [pm.matrix(x, "float32", requires_grad=True) for x in (A, B)]
    expected, found = step(TORCH, *theirs), how(lambda a, b: step(PUMICE, a, b))(*ours)
    for y, wanted in zip([*found, *(x.grad for x in ours)], [*expected, *(x.grad for x in theirs)], strict=True):
        assert (y is None) == (wanted is None)
        if y is not None:
            np.testing.assert_allclose(y.numpy(), wanted.numpy(), rtol=1e-4, atol=1e-4)


def views_follow_their_base(t, a, b):
    y = a + 1
    row, alias, spread = y[1], y.detach(), y[:, :1].expand(2, 3, 4)
    y *= b
    return y, row, alias, spread


def a_view_changes_its_base_and_its_siblings(t, a, b):
    y = a + 1
    left, row = y[:, :2], y.T[1]
    left *= b[:, 2:]
    y[0] += b[1]
    return y, left, row


def a_constant_gains_a_history(t, a, b):
    y = t.zeros((3, 4))
    early = y.reshape(12)[2:9]
    y[1] = a[0] * b[2]
    y[:, 3] = b[0, 0]
    y[2] = a[:1]
    return y, early


def an_overwritten_value_gets_zeros(t, a, b):
    y = a * 2
    y.copy_(b[0])
    return (y,)


def constants_cut_the_gradient(t, a, b):
    y = a * b
    y[0] = 3
    y[1] = y[1].detach()
    return (y,)


def the_base_has_gaps(t, a, b):
    memory = t.zeros((5, 40))
    y = memory[1:4, 30:38:2].detach()
    y[1:] = a[:2]
    column = y[:, 1]
    column *= b[:, 0]
    return y, column, memory


def a_write_under_no_grad_keeps_the_history(t, a, b):
    y, z = a + b, a - b
    row = z[0]
    with t.no_grad():
        y *= 2
        z *= 2
    return y, row


def a_result_made_under_no_grad_is_written(t, a, b):
    with t.no_grad():
        y = t.f.group_norm(a, 2)
    y += b
    return (y,)


def the_source_is_a_sibling(t, a, b):
    y = a * b
    y[0] = y[2]
    y[1] += y[0]
    return (y,)


def the_result_is_written_where_pytorch_saves_the_input(t, a, b):
    y, z = t.f.leaky_relu(a, 0.2), t.f.relu6(a * 4)
    y -= b
    z.detach()[0] = -1
    return y, z


def the_input_of_a_loss_is_written(t, a, b):
    y = a + 1
    losses = t.f.l1_loss(y, b), t.f.cross_entropy(y, b)
    y[0] *= -1
    return y, *losses


def the_target_is_an_unseen_view(t, a, b):
    y = (a * b).reshape(4, 3)
    y *= b.T
    return (t.f.relu(y, inplace=True),)


@both_ways
@pytest.mark.parametrize(
    "program",
    [
        views_follow_their_base,
        a_view_changes_its_base_and_its_siblings,
        a_constant_gains_a_history,
        an_overwritten_value_gets_zeros,
        constants_cut_the_gradient,
        the_base_has_gaps,
        a_write_under_no_grad_keeps_the_history,
        a_result_made_under_no_grad_is_written,
        the_source_is_a_sibling,
        the_result_is_written_where_pytorch_saves_the_input,
        the_input_of_a_loss_is_written,
        the_target_is_an_unseen_view,
    ],
)
def test_programs_that_write(program, how):
    agree(program, how)


WRITES = {
    **{name: lambda t, y, b, name=name: getattr(operator, name)(y, b) for name in ("iadd", "isub", "imul", "itruediv")},
    "ipow": lambda t, y, b: operator.ipow(y, 2),
    "imod": lambda t, y, b: operator.imod(y, 0.7),
    **{
        name: lambda t, y, b, name=name: getattr(t.nn, name)(inplace=True)(y)
        for name in ("ReLU", "ReLU6", "LeakyReLU", "ELU", "SiLU", "Hardsigmoid", "Hardswish")
    },
    "Dropout": lambda t, y, b: t.nn.Dropout(1.0, inplace=True)(y),
}


@pytest.mark.parametrize("is_seen", [False, True], ids=["alone", "seen"])
@pytest.mark.parametrize("name", WRITES)
def test_every_operator_in_place(name, is_seen):
    def program(t, a, b):
        y = a + 0.25
        others = [y[1], y.detach()] if is_seen else []
        assert WRITES[name](t, y, b) is y
        return y, *others

    agree(program, lambda f: f)


@pytest.mark.parametrize("name", ["ifloordiv", "imod", "ipow", "iand", "ior", "ixor"])
def test_integers_are_written_in_place(name):
    x = pm.matrix([5, 6, 7])
    getattr(operator, name)(x[1:], 3)
    assert x.tolist() == [5, *getattr(operator, name)(np.array([6, 7]), 3)]


@pytest.mark.needs
@both_ways
def test_the_target_keeps_its_dtype(how):
    def program(t, a, b):
        y = t.astype(a, "float32") + 1
        y *= t.astype(b, "float64")
        assert "float32" in str(y.dtype)
        return (y,)

    agree(program, how)


def saved_result(t, a, b):
    y = t.exp(a)
    y += 1
    y.sum().backward()


def saved_input(t, a, b):
    y = a + 1
    z = y * b
    y[0] = 0
    z.sum().backward()


def saved_by_a_write(t, a, b):
    y = t.f.relu(a + 1, inplace=True)
    y += 1
    y.sum().backward()


def saved_by_a_write_to_a_view(t, a, b):
    y = a + 1
    t.f.relu(y[0], inplace=True)
    y += 1
    y.sum().backward()


def view_made_under_no_grad(t, a, b):
    y = a + 1
    with t.no_grad():
        row = y[0]
    row += b[0]


@both_ways
@pytest.mark.parametrize(
    ("program", "says"),
    [
        (saved_result, "written in place"),
        (saved_input, "written in place"),
        (saved_by_a_write, "written in place"),
        (saved_by_a_write_to_a_view, "written in place"),
        (view_made_under_no_grad, "made under no_grad"),
        (lambda t, a, b: t.f.relu(a, inplace=True), "a Matrix made with requires_grad"),
        (lambda t, a, b: a.copy_(a), "a Matrix made with requires_grad"),
        (lambda t, a, b: a.T[0].__imul__(2), "a view of a Matrix made with requires_grad"),
    ],
)
def test_what_pytorch_refuses_is_refused(program, says, how):
    with pytest.raises(RuntimeError):
        program(TORCH, *(torch.tensor(x, requires_grad=True) for x in (A, B)))
    a, b = (pm.matrix(x, "float32", requires_grad=True) for x in (A, B))
    with pytest.raises(RuntimeError, match=says):
        how(lambda a, b: program(PUMICE, a, b))(a, b)
    assert np.array_equal(a.numpy(), A.astype("float32")) and a.grad is None


def test_a_refused_write_changes_nothing():
    w = pm.matrix([1.0, 2.0], requires_grad=True)
    x = pm.zeros(2)
    for target in (x.expand(3, 2), x.expand(3, 2).detach()[0], x[:1]):
        with pytest.raises(ValueError, match=r"share memory|does not fit"):
            target += w
    assert x.tolist() == [0, 0] and not x.requires_grad


def test_a_write_reaches_a_weight_that_only_a_captured_function_holds():
    w = pm.ones(3)
    scaled = pm.capture(lambda x: x * w)
    for factor in (1, 2, 4):
        assert scaled(pm.ones(3)).tolist() == [factor] * 3
        w.__imul__(2)


def test_a_captured_function_writes_its_argument_and_its_weight():
    x, w = pm.ones(2), pm.ones(2)
    step = pm.capture(lambda x: (x.__iadd__(w), w.__imul__(2))[:0])
    step(x), step(x)
    assert (x.tolist(), w.tolist()) == ([4, 4], [4, 4])


def test_the_target_keeps_its_layout():
    x = pm.zeros((3, 2)).T
    spec = x._spec
    x += pm.ones((2, 3))
    assert x._spec is spec and x.tolist() == [[1] * 3] * 2


def test_a_converted_module_is_apart_from_the_views_of_its_old_buffers():
    module, w = nn.Module(), pm.matrix([2.0], requires_grad=True)
    module.register_buffer("state", pm.zeros(2))
    old = module.state[:1]
    module.state._view = module.state.clone()._view  # as astype does, with no need of a second float dtype
    old += w
    assert old.requires_grad and not module.state.requires_grad and module.state.tolist() == [0, 0]


class Block(nn.Module):
    def __init__(self, inplace):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.norm, self.relu, self.inplace = nn.BatchNorm2d(4), nn.ReLU(inplace), inplace
        self.gain = nn.Parameter(pm.full((4, 1, 1), 0.5))

    def forward(self, x):
        identity = self.relu(self.first(x))
        out = self.norm(self.second(identity))
        if self.inplace:
            out *= self.gain
            out += identity
        else:
            out = out * self.gain + identity
        out = self.relu(pm.group_norm(self.relu(out), 2))
        return self.relu(pm.leaky_relu(pm.max_pool2d(out, 2), inplace=self.inplace))


@both_ways
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_writing_in_place_costs_no_dispatch_and_no_memory(how, training, tmp_path):
    def run(inplace):
        pm.manual_seed(0)
        block, x = Block(inplace).train(training), pm.randn((2, 4, 5, 5))

        @how
        def step(x):
            block.zero_grad()
            with contextlib.nullcontext() if training else pm.no_grad():
                y = block(x)
            used = None if how is pm.capture else x.engine.memory().used - before
            if training:
                (y * y).sum().backward()
            return y.detach(), used

        before = x.engine.memory().used
        step(x)
        before = x.engine.memory().used
        with pm.trace(tmp_path / "run.pmtrace", data=False):
            y, used = step(x)
        ran = [dispatch.contract for dispatch in pm.Trace.load(tmp_path / "run.pmtrace")]
        return y.numpy(), ran, used

    (expected, plain, most), (found, ran, used) = run(False), run(True)
    assert ran == plain and (used is None or used <= most)
    helpers.assert_close(found, expected)


def test_state_that_a_captured_function_makes_and_writes_never_starts_again():
    state, totals = {}, []

    @pm.capture
    def add(x):
        if not state:
            state["total"] = pm.zeros(())
        state["total"] += x
        return state["total"] * 1

    try:
        totals += [add(pm.ones(())).item() for _ in range(3)]
    except pm.CaptureError as error:
        assert "keeps state" in str(error)
    else:
        assert totals == [1, 2, 3]
