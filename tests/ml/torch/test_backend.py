"""torch.compile with Pumice as its back end."""

import copy
import importlib.metadata
import re
from pathlib import Path

import own_backwards
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pumice as pm
from helpers import assert_close
from pumice.ml.torch.backend import compile_graph

pytestmark = pytest.mark.host


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(True)), nn.Linear(4, 2)

    def forward(self, x):
        y = self.body(x)
        first = y[:, 0]
        torch._dynamo.graph_break()
        y *= 2  # which `first` must see
        return checkpoint(self.head, (y + y.detach()).mean(-1), use_reentrant=False), first


def test_the_entry_point_names_the_back_end():
    settings = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    (value,) = re.findall(r'\[project.entry-points.torch_dynamo_backends\]\npumice = "(.*)"', settings)
    assert importlib.metadata.EntryPoint("pumice", value, "torch_dynamo_backends").load() is compile_graph


def test_training_across_a_graph_break_follows_pytorch():
    torch.manual_seed(0)
    ours = Network()
    ours.body[2] = nn.Hardtanh()
    theirs, compiled = copy.deepcopy(ours), torch.compile(ours, backend=compile_graph, dynamic=True)
    for length in (5, 7, 8):
        x, results = torch.randn(3, 2, length), []
        for call, module in ((compiled, ours), (theirs, theirs)):
            y, first = call(given := x.clone().requires_grad_())
            module.zero_grad()
            ((y * y).sum() + first.sin().sum()).backward()
            torch.optim.SGD(module.parameters(), 0.01).step()
            results.append([y, first, given.grad, *module.state_dict().values()])
        for got, want in zip(*results, strict=True):
            assert_close(got.detach(), want, 1e-4)


def test_weights_stay_on_the_device_and_follow_the_module(monkeypatch):
    module, uploaded, upload = Network().eval(), [], pm.Engine.upload
    compiled = torch.compile(module, backend=compile_graph)
    monkeypatch.setattr(pm.Engine, "upload", lambda self, x, **how: uploaded.append(x.shape) or upload(self, x, **how))

    def sends_head(length):
        uploaded.clear()
        x = torch.randn(3, 2, length)
        with torch.no_grad():
            for got, want in zip(compiled(x), module(x), strict=True):
                assert_close(got, want, 1e-4)
        return (2, 4) in uploaded

    assert [sends_head(length) for length in (5, 5, 6, 9)] == [True, False, False, False]
    module.head.weight.data.mul_(2)
    assert sends_head(5) and not sends_head(5)
    module.load_state_dict(Network().state_dict())
    assert sends_head(5)
    module.head.weight = nn.Parameter(torch.ones(2, 4))
    assert sends_head(5)


@pytest.mark.parametrize("write", ["data", "numpy", "counted"])
def test_a_write_to_one_element_of_a_weight_is_seen(write):
    module, x = nn.Linear(300, 4000).requires_grad_(False), torch.ones(1, 300)
    options = {"hash_weights": False} if write == "counted" else None
    compiled = torch.compile(lambda x: module(x), backend=compile_graph, options=options)
    target = {"data": module.weight.data, "numpy": module.weight.numpy(), "counted": module.weight}[write]
    for row in (1, 2000, 3999):  # one in each piece that is hashed
        target[row, 7] = 100
        assert_close(compiled(x), module(x), 1e-4)


def test_weights_that_are_swapped_turned_or_moved_are_followed():
    module, other, x = nn.Linear(3, 3), nn.Linear(3, 3), torch.rand(1, 3)
    compiled = torch.compile(lambda x: module(x), backend=compile_graph)
    with torch.no_grad():
        for change in (
            lambda: setattr(module.weight, "data", other.weight.data),
            lambda: other.weight.data.add_(1),
            lambda: setattr(module.weight, "data", module.weight.data.T),
            lambda: module.share_memory().bias.data.zero_(),
        ):
            compiled(x), change()
            assert_close(compiled(x), module(x), 1e-4)


def test_bfloat16_weights_that_are_tied_follow_training():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 5)).bfloat16()
    ours[2].weight = ours[0].weight
    theirs, ids = copy.deepcopy(ours), torch.tensor([1, 4, 1])
    for call, module in ((torch.compile(ours, backend=compile_graph), ours), (theirs, theirs)):
        for _ in range(2):
            call(ids).sin().sum().backward()
            torch.optim.SGD(module.parameters(), 0.05).step()
    assert_close(ours[0].weight.detach().float(), theirs[0].weight.float(), 3e-2)


def test_a_custom_backward_gives_the_gradients():
    ours, results = own_backwards.Network(), []
    theirs, x = copy.deepcopy(ours), torch.randn(4, 3)
    for call, module in ((torch.compile(ours, backend=compile_graph), ours), (theirs, theirs)):
        given = x.clone().requires_grad_()
        sum((y * y).sum() for y in call(given) if y.requires_grad).backward()
        results.append([given.grad, *(weight.grad for weight in module.parameters())])
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-4)


def test_an_unsupported_operator_is_named_with_its_line():
    def function(x):
        return torch.lgamma(x)

    with pytest.raises(Exception, match=rf"lgamma.*test_backend.py:{function.__code__.co_firstlineno + 1}"):
        torch.compile(function, backend=compile_graph)(torch.ones(2))
