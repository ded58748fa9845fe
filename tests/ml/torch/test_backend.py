"""torch.compile with Pumice as its back end."""

import copy
import ctypes
import gc
import importlib.metadata
import io
import re
import sys
from pathlib import Path

import numpy as np
import own_backwards
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pumice as pm
from helpers import assert_close
from pumice.ml.torch import residents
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


ALIASES = {
    "itself": lambda w: w,
    "data": lambda w: w.data,
    "state_dict": lambda w: w.detach().data,
    "numpy": lambda w: w.detach().numpy(),
    "numpy and back": lambda w: torch.from_numpy(w.numpy()),
    "dlpack": lambda w: torch.from_dlpack(w),
    "dlpack of an alias": lambda w: torch.from_dlpack(w.detach()),
    "storage": lambda w: torch.empty(0).set_(w.untyped_storage()[:]).view_as(w),
}


def compiled_layer(module, **options):
    """A function that calls it through the back end, and compares with what its weights are then."""
    compiled, x = torch.compile(lambda x: module(x), backend=compile_graph, options=options), torch.ones(1, 300)

    @torch.no_grad()
    def check():
        for _ in range(2):  # The second call leaves a Glance, which must then see the next write.
            assert_close(compiled(x), x @ module.weight.T + module.bias, 1e-4)

    return check


@pytest.fixture
def hashed(monkeypatch):
    """The shapes of the weights that have been hashed."""
    shapes, hashes_of = [], residents._hashes_of
    monkeypatch.setattr(residents, "_hashes_of", lambda some: shapes.extend(x.kind[0] for x in some) or hashes_of(some))
    return shapes


@pytest.mark.parametrize("is_early", [False, True])
def test_a_write_through_any_alias_is_seen(is_early):
    for alias in ALIASES.values():
        module = nn.Linear(300, 4000).requires_grad_(False)
        check, kept = compiled_layer(module), alias(module.weight) if is_early else None
        check()
        for row in (1, 2000, 3999):  # one in each piece that is hashed
            (kept := alias(module.weight) if kept is None else kept)[row, 7] = 100
            check()
        del kept
        check()
        alias(module.weight)[5, 5] = 100
        check()
        torch.compiler.reset()


@pytest.mark.parametrize("hash_weights", [True, False])
def test_hashing_can_be_forced_or_left_out(hash_weights, hashed):
    module = nn.Linear(300, 2).requires_grad_(False)
    check, raw = compiled_layer(module, hash_weights=hash_weights), module.weight.data_ptr()
    check()
    if hash_weights:
        ctypes.c_float.from_address(raw).value = 100
    else:
        module.weight[0, 0] = 100
    check()
    assert bool(hashed) == hash_weights


def test_weights_are_not_read_until_something_may_have_written_them(hashed):
    module, other = nn.Linear(300, 300), nn.Linear(300, 300)
    check, check_other = compiled_layer(module), compiled_layer(other)

    def swap():
        module.weight.data, other.weight.data = other.weight.data, module.weight.data

    for change in (
        lambda: module.weight.data.mul_(2),
        lambda: module.weight.detach().numpy().fill(1),
        lambda: torch.save(module.weight, io.BytesIO()),
        lambda: module.load_state_dict(nn.Linear(300, 300).state_dict()),
        lambda: (swap(), other.weight.data.add_(1), check_other(), swap()),
        lambda: (swap(), check_other()),
        lambda: setattr(module.weight, "data", module.weight.data.T),
    ):
        check(), change()
        check(), hashed.clear(), check()
        assert not hashed


def test_a_glance_stands_for_the_search_until_a_small_buffer_is_written(monkeypatch):
    module, x, searches, changed = nn.BatchNorm1d(2).eval(), torch.ones(3, 2), [], residents.changed
    monkeypatch.setattr(residents, "changed", lambda *given: searches.append(1) or changed(*given))
    compiled, mean = torch.compile(lambda x: module(x), backend=compile_graph), module.running_mean.numpy()
    with torch.no_grad():
        for value in (1, 2):
            mean[0] = value
            assert_close(compiled(x), module(x))
            compiled(x), searches.clear(), compiled(x)
            assert not searches


def test_memory_that_is_not_the_weights_own_is_followed():
    module, other, array = nn.Linear(300, 2), nn.Linear(300, 2), np.ones((2, 300), "f")
    check = compiled_layer(module)
    for share, write in (
        (lambda: setattr(module.weight, "data", other.weight.data), lambda: other.weight.data.add_(1)),
        (lambda: setattr(module.weight, "data", torch.from_numpy(array)), lambda: array.fill(2)),
        (lambda: module.bias.share_memory_(), lambda: module.bias.data.zero_()),
    ):
        check(), share(), check(), write(), check()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_weights_from_a_safetensors_file_are_not_hashed_but_a_mapped_array_is(tmp_path, hashed):
    module = nn.Linear(300, 2)
    safetensors.torch.save_file({"weight": torch.ones(2, 300)}, tmp_path / "blob")
    np.save(tmp_path / "bias.npy", np.ones(2, "f"))
    bias = np.load(tmp_path / "bias.npy", "c")
    module.load_state_dict(
        safetensors.torch.load_file(tmp_path / "blob") | {"bias": torch.from_numpy(bias)}, assign=True
    )
    (check := compiled_layer(module))()
    bias[1] = 100
    check()
    assert set(hashed) == {(2,)}


def test_tensors_stay_sound_when_they_are_resized():
    module, x = nn.BatchNorm1d(2).eval(), torch.ones(3, 2)
    with torch.no_grad():
        torch.compile(lambda x: module(x), backend=compile_graph)(x)
    assert x.resize_(99).fill_(1).sum() == module.running_mean.resize_(99).fill_(1).sum() == 99
    with pytest.raises(RuntimeError, match="not resizable"):
        module.weight.data.resize_(99)
    assert module.weight.data.fill_(2).sum() == 4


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


def test_pytorchs_generator_decides_the_random_numbers_and_only_drawing_moves_it():
    compiled, x = torch.compile(nn.Dropout(0.5), backend=compile_graph, mode="max-autotune"), torch.ones(64)
    y = checkpoint(compiled, x.requires_grad_(), use_reentrant=True)
    y.sum().backward()
    assert x.grad.equal(y) and not compiled(x).equal(y)
    state = torch.get_rng_state()
    assert compiled.eval()(x).equal(x) and torch.get_rng_state().equal(state)


def test_a_whole_training_step_compiles():
    ours, x = nn.Linear(3, 2), torch.randn(4, 3)
    theirs = copy.deepcopy(ours)

    def step(module, optimizer):
        optimizer.zero_grad()
        module(x).square().sum().backward()
        optimizer.step()

    for call, module in ((torch.compile(step, backend=compile_graph), ours), (step, theirs)):
        optimizer = torch.optim.AdamW(module.parameters(), 0.1)
        for _ in range(3):
            call(module, optimizer)
    assert_close(ours.weight.detach(), theirs.weight, 1e-4)


def test_a_hook_changes_the_gradient_and_a_second_order_is_refused():
    def function(x):
        (y := x * 2).register_hook(lambda grad: -3 * grad)
        return y.sin()

    compiled, x = torch.compile(function, backend=compile_graph), torch.rand(3, requires_grad=True)
    assert_close(*(torch.autograd.grad(call(x).sum(), x)[0] for call in (compiled, function)), 1e-4)
    with pytest.raises(RuntimeError, match="no gradients of gradients"):
        torch.autograd.grad(compiled(x).sum(), x, create_graph=True)


def test_tensors_whose_values_are_not_in_their_memory():
    compiled, x = torch.compile(lambda x: x * 2, backend=compile_graph), torch.ones(3, requires_grad=True)
    compiled(x).backward(torch._efficientzerotensor(3))
    negated = torch.tensor([1j]).conj().imag
    compiled(x[:1]).backward(negated)
    assert x.grad.tolist() == [-2, 0, 0]


def test_results_have_pytorchs_layouts_and_dtypes():
    def function(x):
        return x.permute(2, 0, 1) * 2, torch.view_as_complex(x)

    x = torch.rand(3, 4, 2, requires_grad=True)
    for got, want in zip(torch.compile(function, backend=compile_graph)(x), function(x), strict=True):
        assert got.equal(want) and got.stride() == want.stride() and got.requires_grad


@pytest.mark.parametrize(("norm_first", "mask"), [(False, "src_mask"), (True, "src_key_padding_mask")])
def test_an_encoder_layer_on_pytorchs_fast_path(norm_first, mask):
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0, "gelu" if norm_first else "relu", 1e-3, True, norm_first).eval()
    x, masks = torch.randn(3, 3, 8), {mask: torch.ones(3, 3).triu(1).bool()}
    with torch.no_grad():
        assert_close(torch.compile(layer, backend=compile_graph)(x, **masks), layer(x, **masks), 1e-4)


def test_a_deleted_module_frees_the_devices_memory():
    module, engine = nn.Sequential(nn.Linear(500, 500)), pm.default_engine()
    with torch.no_grad():
        torch.compile(module, backend=compile_graph)(torch.ones(1, 500))
    gc.collect()
    used = engine.memory().used
    del module
    gc.collect()
    assert engine.memory().used <= used - 500 * 500 * 4


def test_a_bad_index_names_the_line_of_the_call():
    with pytest.raises(IndexError, match=r"call was at \S+test_backend\.py"):
        torch.compile(nn.Embedding(5, 3), backend=compile_graph)(torch.tensor([9]))


def test_an_unsupported_operator_is_named_with_its_line():
    def function(x):
        return torch.lgamma(x)

    with pytest.raises(Exception, match=rf"lgamma.*test_backend.py:{function.__code__.co_firstlineno + 1}"):
        torch.compile(function, backend=compile_graph)(torch.ones(2))
    with pytest.raises(Exception, match=r"fractional_max_pool2d.*pooling.py:\d+ in 1"):
        torch.compile(nn.Sequential(nn.ReLU(), nn.FractionalMaxPool2d(2, 2)), backend=compile_graph)(
            torch.ones(1, 4, 4)
        )
