"""Modules behave as PyTorch's do, and nothing about them freezes under capture."""

import copy
import importlib.util
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import helpers
import pumice as pm
from pumice import nn

IMAGE, SIGNAL = (2, 4, 6, 7), (2, 4, 9)
LAYERS = [
    *((name, (), {}, IMAGE) for name in ("ReLU", "ReLU6", "Sigmoid", "Tanh", "SiLU", "Hardswish", "Softplus")),
    ("Hardsigmoid", (), {}, IMAGE),
    ("LeakyReLU", (0.2, True), {}, IMAGE),
    ("ELU", (0.5,), {}, IMAGE),
    ("GELU", ("tanh",), {}, IMAGE),
    ("PReLU", (4,), {}, IMAGE),
    ("Softmax", (1,), {}, IMAGE),
    ("LogSoftmax", (1,), {}, IMAGE),
    ("Identity", (7,), {}, IMAGE),
    ("Flatten", (), {}, IMAGE),
    ("Linear", (9, 5), {}, SIGNAL),
    ("Conv1d", (4, 6, 4), {"padding": "same", "padding_mode": "replicate", "groups": 2}, SIGNAL),
    ("Conv2d", (4, 6, (3, 2), 2, (1, 0)), {"bias": False}, IMAGE),
    ("Conv2d", (4, 6, 3), {"padding": (2, 1), "padding_mode": "reflect"}, IMAGE),
    ("Conv3d", (4, 6, (2, 3, 3)), {"padding": "same", "groups": 2}, (2, 4, 3, 5, 6)),
    ("Conv3d", (4, 2, 3, 2, 1), {"padding_mode": "reflect"}, (4, 3, 5, 6)),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1), {}, SIGNAL),
    ("ConvTranspose3d", (4, 2, 3, 2, 1, 1), {}, (2, 4, 2, 3, 3)),
    ("ConvTranspose2d", (4, 6, 2, 2), {"groups": 2}, IMAGE),
    ("BatchNorm1d", (4,), {"momentum": None}, SIGNAL),
    ("BatchNorm2d", (4,), {}, IMAGE),
    ("BatchNorm2d", (4,), {"affine": False, "track_running_stats": False}, IMAGE),
    ("InstanceNorm1d", (4,), {}, SIGNAL[1:]),
    ("InstanceNorm2d", (4,), {"affine": True, "track_running_stats": True}, IMAGE),
    ("GroupNorm", (2, 4), {}, IMAGE),
    ("LayerNorm", ((6, 7),), {"bias": False}, IMAGE),
    ("RMSNorm", (7,), {}, IMAGE),
    ("MaxPool1d", (2,), {"ceil_mode": True}, SIGNAL),
    ("MaxPool2d", (3, 2, 1), {}, IMAGE),
    ("AvgPool1d", (3, 2, 1, True, False), {}, SIGNAL),
    ("AvgPool2d", (2,), {}, IMAGE),
    ("AdaptiveAvgPool1d", (4,), {}, SIGNAL),
    ("AdaptiveAvgPool2d", ((None, 3),), {}, IMAGE),
    ("Upsample", (), {"scale_factor": 1.5, "mode": "bilinear", "align_corners": True}, IMAGE),
    ("PixelShuffle", (2,), {}, IMAGE),
    *((f"{kind}Pad1d", (2,), {}, SIGNAL) for kind in ("Zero", "Reflection", "Replication")),
    *((f"{kind}Pad2d", ((1, 2, 0, 3),), {}, IMAGE) for kind in ("Zero", "Reflection", "Replication")),
    ("ConstantPad1d", ((1, -1), 3.5), {}, SIGNAL),
    ("ConstantPad2d", (1, 3.5), {}, IMAGE),
]


def values(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-2, 2, shape).astype(np.float32)


def assert_same_state(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for got, want in zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True):
        helpers.assert_close(got, want)


@pytest.mark.host
@pytest.mark.parametrize(("name", "args", "kwargs", "shape"), LAYERS, ids=[layer[0] for layer in LAYERS])
def test_layer_follows_pytorch_in_training_and_in_eval(name, args, kwargs, shape):
    ours, theirs = (getattr(library, name)(*args, **kwargs) for library in (nn, torch.nn))
    if not name.startswith(("Conv", "Linear")):
        assert_same_state(ours, theirs)
    ours.load_state_dict(theirs.state_dict())
    for seed, training in enumerate((True, True, False)):
        x = values(*shape, seed=seed)
        got, want = ours.train(training)(pm.matrix(x)), theirs.train(training)(torch.tensor(x))
        helpers.assert_close(got, want)
    assert_same_state(ours, theirs)
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    assert repr(ours).startswith(f"{name}(")


@pytest.mark.host
def test_layers_that_pytorch_lacks_or_calls_otherwise():
    x, target = values(*IMAGE), values(*IMAGE, seed=1)
    ours, theirs = pm.matrix(x), torch.tensor(x)
    helpers.assert_close(nn.MinPool2d(2)(ours), -torch.nn.MaxPool2d(2)(-theirs))
    helpers.assert_close(nn.MinPool1d(2)(ours[0]), -torch.nn.MaxPool1d(2)(-theirs[0]))
    for name, kwargs in (("MSELoss", {}), ("L1Loss", {}), ("CrossEntropyLoss", {"label_smoothing": 0.1})):
        got, want = (getattr(library, name)(reduction="none", **kwargs) for library in (nn, torch.nn))
        helpers.assert_close(got(ours, pm.matrix(target)), want(theirs, torch.tensor(target)))
    last, first = (nn.Conv2d(4, 3, 3, padding=1, padding_mode="reflect", channels_last=flag) for flag in (True, False))
    first.load_state_dict({"weight": last.weight.permute(0, 3, 1, 2), "bias": last.bias})
    helpers.assert_close(last(ours.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), first(ours).numpy())
    assert nn.ConvTranspose2d(4, 1, 3, 2)(ours, output_size=(14, 15)).shape == (2, 1, 14, 15)
    with pytest.raises(ValueError, match=r"from \(13, 15\) to \(14, 16\)"):
        nn.ConvTranspose2d(4, 1, 3, 2)(ours, output_size=(15, 15))


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "args"), [("Linear", (50, 80)), ("Conv2d", (8, 64, 3, 1, 0, 1, 2)), ("ConvTranspose2d", (8, 64, 3))]
)
def test_default_initialisation_is_pytorchs_and_is_seeded(name, args):
    def make(seed):
        pm.manual_seed(seed)
        return getattr(nn, name)(*args)

    torch.manual_seed(0)
    ours, theirs = make(1), getattr(torch.nn, name)(*args)
    weight, bound = ours.weight.numpy(), theirs.weight.abs().max().item()
    assert weight.shape == theirs.weight.shape
    assert (weight.min(), weight.max(), weight.std() * 3**0.5) == pytest.approx((-bound, bound, bound), rel=0.03)
    assert 0.8 * bound < np.abs(ours.bias.numpy()).max() < 1.01 * bound
    assert np.array_equal(weight, make(1).weight)
    assert not np.array_equal(weight, make(2).weight)


@pytest.mark.host
@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: nn.Conv2d(4, 6, 3, groups=4), "must divide"),
        (lambda: nn.Conv2d(4, 6, 3, 2, "same"), "needs stride 1, not 2"),
        (lambda: nn.Conv1d(4, 6, 0), "kernel_size"),
        (lambda: nn.GroupNorm(3, 4), "must divide"),
        (lambda: nn.Dropout(2), "from 0 to 1"),
        (lambda: nn.ZeroPad2d((1, 2)), "4 of them"),
        (lambda: nn.BatchNorm2d(3)(pm.zeros((3, 4, 4))), r"\[N, C, H, W\]"),
        (lambda: nn.Sequential(pm.relu), "holds Modules"),
        (lambda: nn.Sequential([nn.ReLU()]), "holds Modules"),
        (lambda: nn.Linear(2, 2, dtype="int32"), "float dtype"),
        (lambda: setattr(nn.PReLU(), "weight", pm.ones(1)), "must be a Parameter"),
        (lambda: nn.PReLU().register_buffer("weight", pm.ones(1)), "already has"),
        (lambda: setattr(nn.PReLU(), "half", nn.ReLU()), "hidden"),
    ],
)
def test_bad_settings_are_refused(make, says):
    with pytest.raises((ValueError, TypeError, AttributeError), match=says):
        make()


def tree(nn, ones):
    class Tree(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(ones(4))
            self.register_buffer("seen", ones(1))
            self.register_buffer("scratch", ones(1), persistent=False)
            self.body = nn.Sequential(nn.BatchNorm1d(4), nn.PReLU())
            self.heads = nn.ModuleList([nn.LayerNorm(4), self.body[1]])
            self.absent = None

    return Tree()


@pytest.mark.host
def test_members_have_pytorchs_names_and_order_even_when_shared():
    ours, theirs = tree(nn, pm.ones), tree(torch.nn, torch.ones)
    for method in ("named_parameters", "named_buffers", "named_modules", "named_children"):
        assert [name for name, _ in getattr(ours, method)()] == [name for name, _ in getattr(theirs, method)()]
    assert_same_state(ours, theirs)
    assert not any(module.training for module in ours.eval().modules())
    assert not any(x.requires_grad for x in ours.requires_grad_(False).parameters())
    assert repr(ours.heads) == (
        "ModuleList(\n  (0): LayerNorm(normalized_shape=(4,), eps=1e-05, elementwise_affine=True, bias=True)\n"
        "  (1): PReLU(num_parameters=1)\n)"
    )


@pytest.mark.host
def test_containers_index_slice_and_grow():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.ELU()
    layers = nn.Sequential(a, b)
    assert list(layers[1:].append(c)) == [b, c]
    assert list(layers.insert(0, c)) == [c, a, b]
    del layers[1]
    layers[-1] = a
    assert list(layers.named_children()) == [("0", c), ("1", a)]
    assert nn.Sequential({"first": a}).first is a
    with pytest.raises(IndexError, match="out of range for 2"):
        layers[2]


@pytest.mark.host
@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"running_var": np.ones(5)}, r"running_var has shape \(5,\)"),
        ({"extra": 1}, "unknown 'extra'"),
        ({"bias": "x"}, "bias"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, says):
    norm = nn.BatchNorm1d(4)
    with pytest.raises((ValueError, TypeError), match=says):
        norm.load_state_dict({**norm.state_dict(), "weight": np.zeros(4), **change})
    assert norm.weight.tolist() == [1] * 4


@pytest.mark.host
def test_loading_is_in_place_and_may_be_partial_or_a_swap():
    norm = nn.LayerNorm(2)
    view = norm.weight.detach()
    norm.load_state_dict({"weight": norm.bias, "bias": norm.weight})
    assert (view.tolist(), norm.bias.tolist()) == ([0, 0], [1, 1])
    with pytest.raises(ValueError, match="lacks 'bias'"):
        norm.load_state_dict({"weight": [2, 3]})
    assert norm.load_state_dict({"weight": [2, 3], "other": 0}, strict=False) == (["bias"], ["other"])
    assert view.tolist() == [2, 3]


@pytest.mark.host
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_memory_and_keeps_what_was_shared(duplicate):
    model = nn.Sequential(nn.PReLU(), nn.PReLU(), nn.BatchNorm1d(2)).eval()
    model[1].weight = model[0].weight
    other = duplicate(model)
    nn.init.zeros_(model[0].weight)
    assert other[0].weight is other[1].weight
    assert isinstance(other[0].weight, nn.Parameter)
    assert (other[0].weight.tolist(), other[0].weight.requires_grad, other.training) == ([0.25], True, False)


@pytest.mark.needs
def test_half_keeps_the_parameters_and_leaves_batch_norm_in_float32():
    model = nn.Sequential(nn.PReLU(), nn.BatchNorm1d(4))
    slope, fast, x = model[0].weight, pm.capture(model), pm.matrix(values(*SIGNAL), "float16")
    model(x).sum().backward()
    assert fast(x).dtype == "float32"
    assert model.half()[0].weight is slope
    assert [str(one.dtype) for one in model.state_dict().values()] == ["float16", *["float32"] * 4, "int64"]
    assert slope.grad.dtype == fast(x).dtype == "float16"
    assert model.float()[0].weight.dtype == "float32"


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.gain, self.calls = nn.ModuleList([nn.PReLU()]), 1.0, []

    def forward(self, x):
        self.calls.append(None)
        self.last_shape = x.shape
        for layer in self.layers:
            x = layer(x)
        return nn.Identity()(x) * self.gain * (1 if self.training else 10)


@pytest.mark.host
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: setattr(model, "gain", 3.0),
        lambda model: model.layers.append(nn.Tanh()),
        lambda model: model.layers.__setitem__(0, nn.ELU()),
        lambda model: model.layers.__delitem__(0),
        lambda model: setattr(model.layers[0], "__class__", nn.Tanh),
        lambda model: setattr(model.layers[0], "weight", nn.Parameter(pm.ones(1))),
        lambda model: model.load_state_dict({"layers.0.weight": [0.5]}),
    ],
)
@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_a_captured_module_sees_every_change_and_otherwise_replays(change, method):
    model, x = Counting(), pm.matrix([-1.0, 2.0])
    fast, _kept = pm.capture(getattr(model, method)), [*model.modules(), *model.parameters()]
    before = [fast(x).tolist() for _ in range(2)][-1]
    calls = len(model.calls)
    assert fast(x).tolist() == before
    assert len(model.calls) == calls
    change(model)
    assert before != fast(x).tolist() == model(x).tolist()


@pytest.mark.host
def test_switching_between_train_and_eval_records_each_once():
    model, x = Counting(), pm.matrix([1.0])
    model(x)
    fast = pm.capture(model)
    assert [fast(x).item() for mode in (True, False) * 3 if model.train(mode)] == [1, 10] * 3
    assert len(model.calls) == 3


@pytest.mark.host
@pytest.mark.parametrize(
    "act",
    [
        lambda norm, x: setattr(norm, "running_mean", norm.running_mean + x),
        lambda norm, x: norm.register_buffer("memory", x),
        lambda norm, x: norm.load_state_dict(norm.state_dict()),
        lambda norm, x: norm.float(),
        lambda norm, x: nn.PReLU(),
    ],
)
def test_what_a_replay_would_not_repeat_is_refused(act):
    norm = nn.BatchNorm1d(2)
    with pytest.raises(pm.CaptureError, match="outside"):
        pm.capture(lambda x: act(norm, x))(pm.ones(2))
    assert norm.running_mean.tolist() == [0, 0]


def test_captured_eval_folds_batch_norm_into_the_convolution_and_follows_training():
    model, x = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), pm.matrix(values(*IMAGE))
    fast = pm.capture(model)
    with pm.no_grad():
        for _ in range(2):
            model.train()(x)
            helpers.assert_close(fast(x) if model.eval() else None, model(x).numpy())
    (graph,) = fast.graphs()
    assert [[one.contract.name for one in launch.semantics][1:] for launch in graph.launches] == [
        ["scale_shift", "relu"]
    ]


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "joins", "count"),
    [
        ("resnet18", False, 11_689_512),
        ("resnet50", False, 25_557_032),
        ("mobilenet_v2", False, 3_504_872),
        ("unet", True, 1_946_947),
        ("rrdb", True, 16_697_987),
    ],
)
def test_benchmark_network_has_its_size_and_the_same_names_in_both_libraries(name, joins, count):
    spec = importlib.util.spec_from_file_location("networks", Path(__file__).parents[3] / "benchmarks/networks.py")
    spec.loader.exec_module(networks := importlib.util.module_from_spec(spec))
    with torch.device("meta"):
        theirs = getattr(networks, name)(torch.nn, *[torch.cat] * joins)
    ours = getattr(networks, name)(nn, *[pm.concat] * joins)
    assert sum(x.size for x in ours.parameters()) == count
    assert [(k, x.shape) for k, x in ours.state_dict().items()] == [
        (k, x.shape) for k, x in theirs.state_dict().items()
    ]
