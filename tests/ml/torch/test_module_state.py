"""Modules that change themselves, in `forward` or in `train`: each is followed as in PyTorch, or refused."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import pumice as pm
from helpers import assert_close
from pumice.ml.torch.backend import compile_graph

pytestmark = pytest.mark.host


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def module_of(function, **parts):
    module = type("Custom", (nn.Module,), {"forward": function})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def assert_same_state(ours, module):
    for x, want in zip(ours.state_dict().values(), module.state_dict().values(), strict=True):
        assert_close(x.detach(), want, 1e-4)
    for x, want in zip(ours.parameters(), module.parameters(), strict=True):
        assert (x.grad is None) == (want.grad is None)
        if want.grad is not None:
            assert_close(x.grad, want.grad, 1e-4)


def follow(module, ours, call, count=3):
    for x in torch.randn(count, 3, 4):
        y, want = call(x), module(x)
        assert_close(y.detach(), want, 1e-4)
        (y * y).sum().backward(), (want * want).sum().backward()
        assert_same_state(ours, module)


class Changing(nn.Module):
    def __init__(self):
        super().__init__()
        self.masked, self.binary, self.follower, self.judge = (nn.Linear(4, 4) for _ in range(4))
        self.cell, self.norm = nn.GRUCell(4, 4), nn.BatchNorm1d(4, momentum=None)
        self.follower.requires_grad_(False)
        for name in "mask", "last", "before":
            self.register_buffer(name, torch.rand(4))

    def forward(self, x):
        self.masked.weight.data *= self.mask
        self.follower.bias.data = 0.5 * (self.follower.bias.data + self.masked.bias.data)
        real = self.binary.weight.data
        self.binary.weight.data = real.sign()
        y = self.binary(self.masked(x)) * self.last + self.before + self.follower(x)
        self.binary.weight.data = real
        self.last, self.before = y.detach().mean(0), self.last
        fresh = torch.tensor([1.0, 2.0, 3.0, 4.0])
        fresh[1:].mul_(self.mask[1:])
        self.judge.requires_grad_(False)
        z = self.judge(y)
        self.judge.requires_grad_(True)
        return self.cell(z, y.tanh()) * fresh + self.judge(self.norm(x))


def test_from_torch_follows_what_a_forward_does_to_its_weights():
    module = Changing()
    model = pm.from_torch(module, torch.randn(2, 4)).train()
    follow(module, model, lambda x: model(pm.matrix(x)))
    with pm.no_grad():
        for x in torch.randn(2, 3, 4):
            assert_close(model(pm.matrix(x)), module(x), 1e-4)


def test_the_back_end_follows_what_a_forward_does_to_its_weights():
    module = Changing()
    other = copy.deepcopy(module)
    follow(module, other, torch.compile(other, backend=compile_graph))
    torch.compiler.reset()


def test_closures_hooks_plain_tensors_and_what_train_freezes_are_followed():
    def forward(self, x):
        self.cache = self.cache.to(x)
        self.cache[:2] += x[:2].detach()
        if self.length != x.shape[0]:
            self.length, self.table = x.shape[0], torch.arange(x.shape[0]).type_as(x)[:, None]
        with torch.inference_mode():
            features = self.body(x)
        self.calls, self.seen = self.calls + 1, self.patched(self.first(x))
        y = self.seen * self.table + features.clone() + self.cache.sum(0)
        y.data = y.data.round()
        return y * np.sqrt(x.shape[1])

    layers = {name: nn.Linear(4, 4) for name in ("body", "first", "patched")}
    module = module_of(forward, cache=torch.zeros(5, 4), length=0, calls=0, **layers)
    layer, plain, mask = module.patched, module.patched.forward, torch.rand(4, 4)
    layer.forward = lambda x: plain(x) * layer.bias
    layer.weight.register_hook(lambda grad: grad * mask)
    type(module).train = lambda self, mode=True: (self.first.requires_grad_(False), nn.Module.train(self, mode))[1]
    model = pm.from_torch(module, torch.randn(3, 4))
    assert (module.calls, module.training, module.first.bias.requires_grad) == (0, True, True)
    for mode in False, True:
        module.train(mode), model.train(mode)
        follow(module, model, lambda x: model(pm.matrix(x)), 2)


def _recurrent(self, x):
    self.state = x if self.state is None else self.state + x
    return self.state * 2


def _appending(self, x):
    self.past.append(x)
    return torch.cat(self.past)


def _counting(self, x):
    self.step += 1
    return x * self.step


def _advancing(self, x):
    self.rest = self.rest[1:]
    return x * self.rest[0]


def _initializing(self, x):
    if not self.is_ready:
        self.shift.data.copy_(x)
        self.is_ready = True
    return x - self.shift


@pytest.mark.parametrize(
    ("forward", "parts", "message"),
    [
        (_recurrent, {"state": None}, "keeps state between calls in 'state'"),
        (_appending, {"past": []}, "keeps state between calls in 'past.0'"),
        (_advancing, {"rest": torch.arange(9.0)}, "keeps state between calls in 'rest'"),
        (_counting, {"step": 0}, "changes the Python number 'step'"),
        (_initializing, {"is_ready": False, "shift": nn.Parameter(torch.zeros(2))}, "Call it once first"),
        (
            lambda self, x: x * len(x.tolist()[: int(x[0])]),
            {},
            r"cannot export this Custom, at .*test_module_state.py:\d+",
        ),
    ],
)
def test_state_that_a_graph_would_lose_is_refused(forward, parts, message):
    with pytest.raises(ValueError, match=message):
        pm.from_torch(module_of(forward, **parts), torch.ones(2))


def test_containers_that_are_made_again_from_the_same_tensors_are_no_state():
    def forward(self, x):  # as torchvision's detectors keep their anchors
        self.anchors = [one.to(x.dtype) for one in self.anchors]
        self.named = {name: (one.to(x.dtype), 2) for name, (one, _) in self.named.items()}
        return x * self.anchors[0] + self.anchors[1] + self.named["a"][0]

    module = module_of(forward, anchors=list(torch.rand(2, 4)), named={"a": (torch.rand(4), 2)})
    model = pm.from_torch(module, torch.rand(3, 4))
    for x in torch.rand(2, 3, 4):
        assert_close(model(pm.matrix(x)), module(x))


def test_a_container_of_the_users_own_class_may_be_made_again():
    class Settings(dict):
        pass

    def forward(self, x):
        self.settings = Settings(self.settings)
        return x * self.settings["scale"]

    model = pm.from_torch(module_of(forward, settings=Settings(scale=2.0)), torch.ones(2))
    assert model(pm.ones(2)).tolist() == [2, 2]


def test_a_forward_may_move_a_layer_to_where_it_is():
    def forward(self, x):  # as Switch Transformers' router does
        self.layer = self.layer.to(x.dtype).to(x.device)
        return self.layer.float()(x)

    module = module_of(forward, layer=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).eval()
    model = pm.from_torch(module, torch.rand(3, 4))
    follow(module, model, lambda x: model(pm.matrix(x)))
    with pytest.raises(ValueError, match="cannot export"):
        pm.from_torch(module_of(lambda self, x: self.layer.double()(x.double()), layer=nn.Linear(4, 4)), torch.rand(4))


def test_merging_in_train_backward_hooks_and_lazy_layers_are_refused():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -1 if mode else 1
            return super().train(mode)

    module, x = Merging(2, 2), torch.ones(2)
    with pytest.raises(ValueError, match=r"eval\(\) changes 'weight'.*call eval\(\) before"):
        pm.from_torch(module, x)
    model = pm.from_torch(module.eval(), x)
    assert_close(model(pm.matrix(x)), module(x), 1e-5)
    with pytest.raises(ValueError, match=r"train\(\) changes 'weight'"):
        model.train()(pm.matrix(x))
    module.register_full_backward_hook(print)
    with pytest.raises(ValueError, match="the submodule '0' has a backward hook"):
        pm.from_torch(nn.Sequential(module), x)
    with pytest.raises(ValueError, match="weight is lazy"):
        pm.from_torch(nn.LazyLinear(2), x)


def test_the_back_end_takes_a_backward_for_each_head_and_a_look_at_the_weights_before_it():
    module = module_of(lambda self, x: (self.a(x).tanh(), self.b(x).tanh()), a=nn.Linear(4, 2), b=nn.Linear(4, 2))
    other, x = copy.deepcopy(module), torch.randn(3, 4, requires_grad=True)
    for one, call in (module, module), (other, torch.compile(other, backend=compile_graph)):
        first = call(x)
        one.a.weight.detach().numpy().mean()
        for y in *first, *call(x):
            y.sum().backward()
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            y.sum().backward()
    assert_same_state(other, module)
    torch.compiler.reset()
