"""Optimizers follow PyTorch's, eagerly and captured, in float32 and in mixed precision."""

import copy
import pickle

import numpy as np
import pytest
import torch

import helpers
import pumice as pm

SETTINGS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.3}),
]
SHAPES = (3, 8), ()


def leaves(dtype="float32"):
    arrays = [np.asarray(np.random.default_rng(0).normal(size=shape), dtype) for shape in SHAPES]
    theirs = [torch.tensor(array.astype(np.float64), requires_grad=True) for array in arrays]
    return [pm.matrix(array, requires_grad=True) for array in arrays], theirs


def give_grads(ours, theirs, step):
    """The second parameter has none at first, so that its count of steps lags."""
    for i, (x, tensor) in enumerate(zip(ours, theirs, strict=True)):
        grad = np.asarray(np.random.default_rng(step).normal(size=x.shape), x.dtype)
        x.grad, tensor.grad = (None, None) if i > step else (pm.matrix(grad), torch.tensor(grad.astype(np.float64)))


@pytest.mark.parametrize("dtype", helpers.FLOATS)
@pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)
def test_steps_match_their_reference_and_pytorch(name, settings, dtype):
    ours, theirs = leaves(dtype)
    optimizers = getattr(pm.optim, name)(ours, **settings), getattr(torch.optim, name)(theirs, **settings)
    for step in range(4):
        give_grads(ours, theirs, step)
        with helpers.checked() as checker:
            for optimizer in optimizers:
                optimizer.step()
    for x, tensor in zip(ours, theirs, strict=True):
        helpers.assert_close(x, tensor)
        helpers.assert_close(optimizers[0].state[x].get("master", x), tensor)
    updates = [launch for launch in checker.launches if launch.plan.label.endswith("_step")]
    assert [len(helpers.kernels_of(launch.plan)) for launch in updates] == [1, 1]


def network(nn):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(72, 5),
    )


def train(library, model, name, settings, wrap=lambda step: step):
    make = pm.matrix if library is pm else torch.tensor
    optimizer = getattr(library.optim, name)(model.parameters(), **settings)
    schedule = library.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    random, losses = np.random.default_rng(0), []

    @wrap
    def step(x, classes):
        optimizer.zero_grad()
        loss = library.nn.CrossEntropyLoss()(model(x), classes)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(20):
        x = random.normal(size=(8, 3, 6, 6)).astype(np.float32)
        losses.append(step(make(x), make(x[:, 0, 0, :5].argmax(1))).item())
        schedule.step()
    return np.float32(losses), step


@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {"lr": 0.05, "momentum": 0.9}), ("AdamW", {"lr": 0.01})], ids=str
)
def test_twenty_captured_steps_with_a_schedule_equal_eager_ones_and_follow_pytorch(name, settings):
    torch.manual_seed(0)
    theirs, eager, captured = network(torch.nn), network(pm.nn), network(pm.nn)
    for model in (eager, captured):
        model.load_state_dict(theirs.state_dict())
    losses, step = train(pm, captured, name, settings, pm.capture)
    helpers.assert_close(losses, train(pm, eager, name, settings)[0], 2e-6)
    helpers.assert_close(losses, train(torch, theirs, name, settings)[0], 1e-4)
    for key, value in captured.state_dict().items():
        helpers.assert_close(value, eager.state_dict()[key].numpy())
        helpers.assert_close(value, theirs.state_dict()[key], 1e-3)
    assert len(list(step.graphs())) == 1


def descent(optimizer, x, inside=lambda: None):
    """A captured step with a gradient of 1."""

    @pm.capture
    def step():
        inside()
        optimizer.zero_grad()
        x.sum().backward()
        optimizer.step()

    return step


@pytest.mark.host
def test_a_captured_step_sees_every_changed_setting():
    x, late = (pm.matrix([0.0], requires_grad=True) for _ in range(2))
    optimizer = pm.optim.SGD([x], lr=1)
    step, group, path = descent(optimizer, x), optimizer.param_groups[0], []
    for change in (lambda: None, lambda: setattr(optimizer, "lr", 2), lambda: group.update(lr=4)):
        change()
        step()
        path.append(x.item())
    assert (path, optimizer.lr, len(list(step.graphs()))) == ([-1, -3, -7], 4, 1)
    group["momentum"] = 0.5
    step()
    step()
    assert x.item() == -7 - 4 - 6
    late.grad = pm.ones(1)
    optimizer.add_param_group({"params": late})
    step()
    assert late.grad is None


@pytest.mark.host
def test_inside_a_capture_the_rate_is_a_matrix_and_numbers_are_refused():
    x = pm.matrix([0.0], requires_grad=True)
    optimizer = pm.optim.SGD([x], lr=8)
    schedule = pm.optim.lr_scheduler.StepLR(optimizer, 1)
    for inside in (
        lambda: setattr(optimizer, "lr", 0.1),
        lambda: optimizer.param_groups[0].update(momentum=0.1),
        lambda: pm.optim.Adam([x]),
        schedule.step,
    ):
        with pytest.raises(pm.CaptureError, match="outside"):
            descent(optimizer, x, inside)()
    step = descent(optimizer, x, lambda: setattr(optimizer, "lr", optimizer.lr / 2))
    for _ in range(3):
        step()
    assert (x.item(), optimizer.lr, schedule.last_epoch) == (-7, 1, 0)


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "args"), [("StepLR", (3, 0.5)), ("CosineAnnealingLR", (7, 0.01)), ("LambdaLR", (lambda n: 1 / (n + 2),))]
)
def test_schedule_gives_pytorchs_rates_and_resumes(name, args):
    def start(library, params):
        optimizer = library.optim.SGD([{"params": params[:1]}, {"params": params[1:], "lr": 0.5}], lr=0.1)
        optimizer.step()
        return getattr(library.optim.lr_scheduler, name)(optimizer, *args)

    ours, theirs = map(start, (pm, torch), leaves())
    for _ in range(9):
        assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr())
        theirs.optimizer.step()
        ours.step()
        theirs.step()
    resumed = start(pm, leaves()[0])
    resumed.load_state_dict(ours.state_dict())
    assert [group.rate.item() for group in resumed.optimizer.param_groups] == pytest.approx(theirs.get_last_lr())


@pytest.mark.host
@pytest.mark.parametrize("way", ["ours", "pytorch", "deepcopy"])
@pytest.mark.parametrize(("name", "settings"), SETTINGS[1:4:2], ids=str)
def test_training_resumes_from_a_state(name, settings, way):
    ours, theirs = leaves()
    optimizer, peer = getattr(pm.optim, name)(ours, **settings), getattr(torch.optim, name)(theirs, **settings)
    for step in range(4):
        give_grads(ours, theirs, step)
        optimizer.step()
        peer.step()
        if step < 2 and way == "deepcopy":
            ours, optimizer = copy.deepcopy((ours, optimizer))
        elif step < 2:
            state = pickle.loads(pickle.dumps(optimizer.state_dict())) if way == "ours" else peer.state_dict()
            optimizer = getattr(pm.optim, name)(ours)
            optimizer.load_state_dict(state)
    for x, tensor in zip(ours, theirs, strict=True):
        helpers.assert_close(x, tensor)


@pytest.mark.host
@pytest.mark.parametrize(
    ("act", "says"),
    [
        (lambda x: pm.optim.SGD([]), "empty"),
        (lambda x: pm.optim.SGD(x), "in a list"),
        (lambda x: pm.optim.SGD([x, x]), "twice"),
        (lambda x: pm.optim.SGD([x * 2]), "result of an operator"),
        (lambda x: pm.optim.SGD([x], lr=-1), "lr must be"),
        (lambda x: pm.optim.SGD([x], lr=float("nan")), "lr must be"),
        (lambda x: pm.optim.SGD([x], nesterov=True), "nesterov needs"),
        (lambda x: pm.optim.Adam([x], betas=(0.9, 1)), "betas"),
        (lambda x: pm.optim.Adam([{"params": x, "amsgrad": True}]), "not supported"),
        (lambda x: setattr(pm.optim.SGD([x]), "momentum", 0.9), "param_groups"),
        (lambda x: pm.optim.Adam([x]).load_state_dict(pm.optim.SGD([x]).state_dict()), "lacks betas"),
        (lambda x: pm.optim.Adam([x]).load_state_dict(pm.optim.Adam([pm.ones(3)]).state_dict()), "has shape"),
    ],
)
def test_bad_arguments_are_refused(act, says):
    with pytest.raises((ValueError, TypeError, AttributeError), match=says):
        act(pm.matrix([1.0, 2.0], requires_grad=True))


@pytest.mark.needs
def test_master_weights_gather_small_steps_and_give_way_to_loaded_weights():
    layer = pm.nn.PReLU(init=1.0).half()
    step = descent(pm.optim.SGD(layer.parameters(), lr=2**-14), layer.weight)
    for _ in range(32):
        step()
    assert layer.weight.item() == 1 - 2**-9
    layer.load_state_dict({"weight": [3.0]})
    step()
    assert layer.weight.item() == 3
    layer.float()
    with pytest.raises(RuntimeError, match="Convert the model first"):
        step()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("wrap", [lambda step: step, pm.capture], ids=["eager", "captured"])
def test_scaler_skips_steps_that_overflow_and_adapts_as_pytorchs_does(wrap, dtype):
    ours, theirs = leaves(dtype)
    theirs = [tensor.detach().float().requires_grad_() for tensor in theirs]

    def stepper(library, params, scaler):
        optimizer = library.optim.Adam(params, 0.1, eps=1e-9)

        def step(gain):
            optimizer.zero_grad()
            scaler.scale((params[0] * gain).sum() + params[1]).backward()
            scaler.step(optimizer)
            scaler.update()

        return step

    scaler, peer = pm.optim.GradScaler(growth_interval=2), torch.amp.GradScaler("cpu", 2.0**15, growth_interval=2)
    step, their_step = wrap(stepper(pm, ours, scaler)), stepper(torch, theirs, peer)
    for gain in (np.inf, 2**-27, np.nan, 2**-26, -(2**-25), 2**-26):  # unscaled, each is zero in float16
        gains = np.full(SHAPES[0], 2**-27, np.float32)
        gains[2, 7] = gain
        with helpers.checked():
            step(pm.matrix(gains))
        their_step(torch.tensor(gains))
        assert scaler.get_scale() == peer.get_scale()
        for x, tensor in zip(ours, theirs, strict=True):
            helpers.assert_close(x, tensor)
    resumed = pm.optim.GradScaler()
    resumed.load_state_dict(peer.state_dict())
    assert resumed.get_scale() == scaler.get_scale() == 2**14


SCHEDULES = {
    "step": ("StepLR", 3, 0.5),
    "cosine": ("CosineAnnealingLR", 4, 0.01),
    "warm": ("LambdaLR", lambda n: n + 1),
}


def scheduled(library, params, names):
    optimizer = library.optim.SGD(params[:1], lr=0.1)
    chosen = [SCHEDULES[name] for name in names]
    return optimizer, [getattr(library.optim.lr_scheduler, kind)(optimizer, *args) for kind, *args in chosen]


@pytest.mark.host
@pytest.mark.parametrize("names", ["step step", "step cosine", "cosine step", "warm step", "step warm", "warm cosine"])
def test_schedules_combine_as_in_pytorch_and_resume(names):
    (ours, schedules), (theirs, peers) = map(scheduled, (pm, torch), leaves(), [names.split()] * 2)
    for step in range(14):
        if step == 2:
            ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 0.3
        if step == 7:
            states = [schedule.state_dict() for schedule in schedules]
            ours, schedules = scheduled(pm, leaves()[0], names.split())
            for schedule, state in zip(schedules[::-1], states[::-1], strict=True):
                schedule.load_state_dict(state)
        assert ours.param_groups[0].rate.item() == pytest.approx(theirs.param_groups[0]["lr"])
        theirs.step()
        for schedule in (*schedules, *peers):
            schedule.step()


@pytest.mark.host
@pytest.mark.parametrize(("name", "rate"), [("step", 0.025), ("cosine", 0.055), ("warm", 0.7)])
def test_a_schedules_state_from_release_0_1_loads(name, rate):
    optimizer, (schedule,) = scheduled(pm, leaves()[0], [name])
    schedule.load_state_dict({"last_epoch": 6, "base_lrs": [0.1]})
    assert optimizer.lr == pytest.approx(rate)


@pytest.mark.host
def test_a_group_added_later_is_scheduled():
    params = leaves()[0]
    optimizer, (schedule, warm) = scheduled(pm, params, ["step", "warm"])
    optimizer.add_param_group({"params": params[1], "lr": 1.0})
    for _ in range(3):
        schedule.step()
    assert schedule.get_last_lr() == [0.05, 0.5]
    with pytest.raises(ValueError, match="group 1 was added later"):
        warm.step()


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *(("clip_grad_norm_", args) for args in [(1.0,), (100.0,), (0.5, 1), (0.5, 3.5), (0.5, np.inf), (np.inf,)]),
        ("clip_grad_value_", (0.5,)),
    ],
    ids=str,
)
def test_clipping_matches_pytorch_and_writes_in_place(name, args):
    ours, theirs = leaves()
    give_grads(ours, theirs, 1)
    grads = [x.grad for x in ours]
    norm, expected = (
        getattr(pm.nn.utils, name)([*ours, pm.ones(2)], *args),
        getattr(torch.nn.utils, name)(theirs, *args),
    )
    if expected is not None:
        helpers.assert_close(norm, expected)
    for grad, tensor in zip(grads, theirs, strict=True):
        helpers.assert_close(grad, tensor.grad)


@pytest.mark.host
def test_clipping_scales_a_gradient_that_two_parameters_got_once():
    a, b = (pm.matrix([1.0, 1.0], requires_grad=True) for _ in range(2))
    ((a + b) * 3).sum().backward()
    assert pm.nn.utils.clip_grad_norm_(iter([a, b]), 2).item() == pytest.approx(6)
    assert a.grad.tolist() == b.grad.tolist() == pytest.approx([1, 1])
    a.grad[0] = np.inf
    with pytest.raises(RuntimeError, match="is inf"):
        pm.nn.utils.clip_grad_norm_(a, 1, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="runs only once"):
        pm.nn.utils.clip_grad_norm_(iter([]), 1)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("wrap", [lambda step: step, pm.capture], ids=["eager", "captured"])
@pytest.mark.parametrize("clip", [False, True])
def test_unscaled_gradients_match_pytorchs_even_below_the_range_of_float16(clip, wrap, dtype):
    ours, theirs = leaves(dtype)
    theirs = [tensor.detach().float().requires_grad_() for tensor in theirs]

    def stepper(library, params, scaler):
        optimizer = library.optim.SGD(params, 2.0**20, momentum=0.5)

        def step(gain):
            optimizer.zero_grad()
            scaler.scale((params[0] * gain).sum() + params[1] * gain[0, 0]).backward()
            norm = gain.sum()
            if clip:
                scaler.unscale_(optimizer)
                norm = library.nn.utils.clip_grad_norm_(params, 2e-6)
            scaler.step(optimizer)
            scaler.update()
            return norm

        return step

    scaler, peer = pm.optim.GradScaler(), torch.amp.GradScaler("cpu", 2.0**15)
    step, their_step = wrap(stepper(pm, ours, scaler)), stepper(torch, theirs, peer)
    for gain in (2**-26, np.inf, 2**-12, 2**-27):
        gains = np.full(SHAPES[0], 2**-27, np.float32)
        gains[2, 7] = gain
        norm, expected = step(pm.matrix(gains)), their_step(torch.tensor(gains))
        assert (norm.item(), scaler.get_scale()) == (pytest.approx(expected.item(), 1e-5), peer.get_scale())
        for x, tensor in zip(ours, theirs, strict=True):
            helpers.assert_close(x, tensor)
            if np.isfinite(gain):
                floor = float(np.finfo(dtype).tiny)
                np.testing.assert_allclose(x.grad.numpy(), tensor.grad, 1e-3 if dtype == "float16" else 1e-5, floor)
    if wrap is pm.capture:
        assert len(list(step.graphs())) == 1


@pytest.mark.needs
def test_a_write_to_an_unscaled_float16_gradient_is_honoured():
    x = pm.matrix([1.0, 1.0], "float16", requires_grad=True)
    optimizer, scaler = pm.optim.SGD([x], 1), pm.optim.GradScaler()
    scaler.scale((x / 4).sum()).backward()
    scaler.unscale_(optimizer)
    x.grad[0] = 0
    scaler.step(optimizer)
    assert x.tolist() == [1, 0.75]


@pytest.mark.host
def test_gradients_are_never_unscaled_twice():
    x = pm.matrix([0.0], requires_grad=True)
    optimizer, scaler = pm.optim.SGD([x], 1), pm.optim.GradScaler()
    step = pm.capture(lambda: scaler.step(optimizer))
    scaler.scale(x.sum()).backward()
    step()
    optimizer.zero_grad()
    scaler.scale(x.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    with pytest.raises(pm.CaptureError, match="same captured function"):
        step()
    scaler.step(optimizer)
    assert x.item() == -2


@pytest.mark.host
def test_a_captured_step_that_clears_its_gradients_does_not_store_them_unscaled():
    def dispatches(clear):
        x = pm.matrix([1.0, 2.0], requires_grad=True)
        optimizer, scaler = pm.optim.SGD([x], 1), pm.optim.GradScaler()

        @pm.capture
        def step():
            scaler.scale((x * x).sum()).backward()
            scaler.step(optimizer)
            if clear:
                optimizer.zero_grad()

        step()
        return sum(len(launch.semantics) for graph in step.graphs() for launch in graph.launches)

    assert dispatches(clear=True) < dispatches(clear=False)


@pytest.mark.host
def test_adam_follows_a_loaded_state_that_decouples_weight_decay():
    ours, theirs = leaves()
    optimizer, peer = pm.optim.Adam(ours), torch.optim.Adam(theirs, 0.1, weight_decay=0.5, decoupled_weight_decay=True)
    optimizer.load_state_dict(peer.state_dict())
    give_grads(ours, theirs, 1)
    optimizer.step()
    peer.step()
    helpers.assert_close(ours[0], theirs[0])
