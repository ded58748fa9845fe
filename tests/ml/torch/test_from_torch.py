"""pm.from_torch against the module itself. Exporting is slow, so each module here tries many things."""

import collections
import copy
import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import own_backwards
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pumice as pm
from helpers import assert_close

pytestmark = pytest.mark.host


def module_of(function, **parts):
    module = type("Custom", (nn.Module,), {"forward": function})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def check(module, model, *inputs):
    """The results on the tape and compiled, and the gradients of inputs and parameters."""
    theirs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    ours = [pm.matrix(x, requires_grad=x.is_floating_point()) for x in inputs]
    module.zero_grad(), model.zero_grad()
    wanted, got = module(*theirs), model(*ours)
    with pm.no_grad():
        compiled = model(*ours)
    for y, other, want in zip(got, compiled, wanted, strict=True):
        assert_close(y, want, 1e-4), assert_close(other, want, 1e-4)
        assert y.requires_grad == want.requires_grad
    sum((y * y).sum() for y in wanted if y.requires_grad).backward()
    sum((y * y).sum() for y in got if y.requires_grad).backward()
    for x, want in zip([*ours, *model.parameters()], [*theirs, *module.parameters()], strict=True):
        assert (x.grad is None) == (want.grad is None)
        if want.grad is not None:
            assert_close(x.grad, want.grad, 1e-4)


@dataclasses.dataclass
class Cache:
    keys: object


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 9)
        self.head.weight, self.gain = self.table.weight, nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.rand(4), persistent=False)

    def forward(self, ids, *, scale=1.0, cache=None):
        y = self.table(ids) + self.shift
        y = (y + y.detach() * 3 + y.data) * self.gain * scale
        with torch.no_grad():
            copied = y.clone()
        if cache is not None:
            cache.keys = torch.cat([cache.keys, y], 1)
        return {"logits": self.head(y + copied), "halves": y.chunk(2, -1), "cache": Cache(y), "length": ids.shape[1]}


@pytest.fixture(scope="module")
def language():
    torch.manual_seed(0)
    module = Language()
    return module, pm.from_torch(module, torch.tensor([[1, 0, 3]]), {"scale": 2.0})


def test_gradients_and_state_are_pytorchs(language):
    (module, model), ids = language, torch.tensor([[0, 2, 0, 5], [8, 8, 1, 0]])
    got, wanted = model(pm.matrix(ids), scale=2.0), module(ids, scale=2.0)
    assert_close(got["logits"], wanted["logits"])
    got["logits"].sum().backward(), wanted["logits"].sum().backward()
    assert list(model.state_dict()) == list(module.state_dict())
    assert model.head.weight is model.table.weight
    for (name, x), (their_name, want) in zip(model.named_parameters(), module.named_parameters(), strict=True):
        assert name == their_name
        assert_close(x.grad, want.grad)
    model.load_state_dict({name: x for name, x in module.state_dict().items() if name != "head.weight"})


def test_nests_and_names_are_the_modules_and_sizes_stay_free(language):
    module, model = language
    assert [(one.name, one.type) for one in model.get_inputs()] == [("ids", "tensor(int64)")]
    assert [one.name for one in model.get_outputs()] == ["logits", "halves.0", "halves.1", "cache.keys"]
    for shape in (1, 1), (2, 5), (3, 7), (4, 6):
        ids = torch.randint(9, shape)
        with pm.no_grad():
            got, wanted = model(scale=2.0, ids=pm.matrix(ids)), module(ids, scale=2.0)
        assert type(got["halves"]) is tuple and type(got["cache"]) is Cache and got["length"] == shape[1]
        assert_close(got["cache"].keys, wanted["cache"].keys)
        assert_close(model.run(["logits"], {"ids": ids.numpy()})[0], wanted["logits"])
    assert [one.modes for one in model._variants].count(model._variants[0].modes) == 1


def test_other_arguments_are_exported_again_and_a_changed_one_is_changed(language):
    (module, model), ids = language, torch.tensor([[1, 2]])
    ours, theirs = Cache(pm.ones((1, 3, 4))), Cache(torch.ones(1, 3, 4))
    for _ in range(2):
        assert_close(model(pm.matrix(ids), cache=ours)["logits"], module(ids, cache=theirs)["logits"])
    assert_close(ours.keys, theirs.keys)
    with pytest.raises(TypeError, match="input 'ids' must be a Matrix, not Tensor"):
        model(ids)


def test_a_trace_has_the_modules_path_and_line(language, tmp_path):
    from pumice.engine.hooks.context import context
    from pumice.ml.transforms.tracer import MatrixTracer

    ids = pm.matrix([[1, 2]])
    with MatrixTracer().active() as tracer:
        language[1](ids, scale=2.0)
    file, line, _, path = next(node.origin[0] for node in tracer.nodes if node.contract.name == "linear")
    assert (file, line, path) == (__file__, Language.forward.__code__.co_firstlineno + 7, "Language.head")
    assert not context.position.scope.path


def test_a_pickle_runs_and_trains_with_no_pytorch(language, tmp_path):
    module, model = language
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    program = f"""if True:
        import pickle, sys
        sys.modules["torch"] = None
        import pumice as pm
        model = pickle.loads(open({str(tmp_path / "model")!r}, "rb").read()).train()
        result = model(pm.matrix([[1, 2], [3, 4]]), scale=2.0)
        result["cache"].keys.sum().backward()
        try:
            model(pm.matrix([[1]]), scale=3.0)
        except ValueError as error:
            print(result["logits"].sum().item(), error)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "A loaded model runs only" in done.stdout, done.stderr
    wanted = module(torch.tensor([[1, 2], [3, 4]]), scale=2.0)["logits"].sum().item()
    assert float(done.stdout.split()[0]) == pytest.approx(wanted, rel=1e-4)


def test_train_gives_batch_statistics_and_dropout():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))

    def forward(self, x):
        if self.training and torch.rand([]) < 0.0:  # as transformers skips a layer
            return None
        return self.body(x), self.drop(torch.ones_like(x))

    module = module_of(forward, body=body, drop=nn.Dropout())
    model, x = pm.from_torch(module, torch.rand(1, 3, 5, 5)), torch.rand(4, 3, 6, 7)
    assert module.training and not any(one.training for one in model.modules())
    assert model(pm.matrix(x))[1].numpy().min() == 1
    model.train()
    step = pm.capture(lambda x: model(x))
    for call in (model, step, step, pm.no_grad()(model)):
        y, kept = call(pm.matrix(x))
        assert_close(y, module(x)[0], 1e-4)
        assert set(kept.numpy().flat) == {0, 2}
    for name, value in module.state_dict().items():
        assert_close(model.state_dict()[name], value, 1e-4)
    twin = copy.deepcopy(model)
    twin.body[1].eval(), module.body[1].eval()
    assert_close(twin(pm.matrix(x))[0], module(x)[0], 1e-4)


def test_writes_in_place_are_seen_where_pytorch_sees_them():
    def forward(self, x):
        y = self.conv(x)
        before, flat, moved = y.clone(), y.view(-1), y.transpose(1, 2).reshape(-1)
        flat[::2] *= y.flatten()[1::2].clone()
        y[:, 0] = 1
        y.diagonal(0, 2, 3).zero_()
        z = y + 1
        with torch.no_grad():
            z.clamp_(0.5, 1)
        z[z > 0.9] = 0.25
        return before, flat, moved, y, z.mul_(2).unsqueeze_(0).sigmoid_()

    module = module_of(forward, conv=nn.Conv2d(2, 4, 1))
    check(module, pm.from_torch(module, torch.rand(2, 2, 3, 3)), torch.randn(2, 2, 3, 3))


def test_a_branch_on_sizes_is_never_taken_for_the_wrong_ones():
    module = module_of(lambda self, *xs: (xs[0] * 2 if xs[0].shape[1] > 3 else -xs[0], xs[0].squeeze(0).sum(0)))
    model = pm.from_torch(module, torch.rand(1, 5))
    for shape in (1, 6), (2, 5), (2, 3):
        check(module, model, torch.rand(shape))


def test_recurrent_layers_attention_and_decomposed_operators_at_other_lengths():
    def forward(self, x):
        y, (h, c) = self.lstm(x)
        z = self.layer(self.gru(y)[0])
        turned = torch.view_as_complex(z.unflatten(-1, (2, 2))) * torch.polar(x[..., :2].exp(), x[..., 2:])
        return h, c, F.glu(z), F.normalize(z).lerp(x, 0.3), torch.view_as_real(turned), torch.fft.rfft(x).abs()

    torch.manual_seed(0)
    lstm, gru = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), nn.GRU(6, 4, batch_first=True)
    module = module_of(forward, lstm=lstm, gru=gru, layer=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)).eval()
    model = pm.from_torch(module, torch.rand(2, 3, 4))
    check(module, model, torch.randn(3, 5, 4))
    assert len(model._variants) == 1


def test_a_size_whose_formula_keeps_doubling_is_fixed_and_the_batch_stays_free():
    def forward(self, x):
        for window in (3, 7, 5, 11, 13, 3, 7, 5):
            x = F.pad(x, (0, (window - x.shape[1] % window) % window), value=window)
        return x.flatten()

    module = module_of(forward)
    model = pm.from_torch(module, torch.rand(2, 20))
    assert [type(n) for n in model.get_inputs()[0].shape] == [str, int]
    for shape in ((3, 20), (2, 31)):
        check(module, model, torch.rand(shape))


def test_a_guard_that_pytorch_cannot_solve_fixes_no_size():
    module = module_of(lambda self, x: x.sum(1) if ((x.shape[1] - 1) // 16 - 1) // 2 == 6 else x.mean(1))  # as in S3D
    model = pm.from_torch(module, torch.rand(2, 224))
    check(module, model, torch.rand(5, 230))
    assert len(model._variants) == 1
    check(module, model, torch.rand(2, 100))


def test_sizes_and_branches_that_depend_on_values():
    def forward(self, x):
        torch._check(x.lgamma().argmax().item() >= 0)  # An assertion alone is no reason to refuse.
        return x[x > 0], x * x.argmax().item(), torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    model = pm.from_torch(module_of(forward), torch.randn(4))
    for x in np.float32([[1, -2, 3], [-4, 1, -1]]):
        wanted = x[x > 0], x * x.argmax(), np.sin(x) if x.sum() > 0 else np.cos(x)
        for y, want in zip(model.run(None, {"x": x}), wanted, strict=True):
            assert_close(y, want)


def test_a_buffer_that_is_assigned_keeps_its_value_and_the_hosts_random_numbers_are_refused():
    def forward(self, x):
        self.total = self.total * 2 + x.sum()
        return self.total * (np.random.rand() if self.training else 1)

    module = module_of(forward)
    module.register_buffer("total", torch.ones(()))
    model = pm.from_torch(module, torch.ones(2))
    assert [model(pm.ones(2)).item() for _ in range(3)] == [4, 10, 22]
    with pytest.raises(TypeError, match="input 'x' must be float32"):
        model(pm.ones(2, "int32"))
    with pytest.raises(ValueError, match=r"in training mode.*NumPy's random numbers"):
        model.train()(pm.ones(2))


def test_operators_that_have_no_samples_in_opinfo():
    def forward(self, x, ids):
        windows = torch.hann_window(4) * torch.hamming_window(4, False) + torch.blackman_window(4)
        return (
            x * windows,
            (x.bfloat16().float() - x) * 100,
            self.table(ids),
            self.normed(x),
            torch.stft(x, 2, 1, window=torch.ones(2), return_complex=True).real,
        )

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    module = module_of(forward, table=nn.Embedding(5, 3, max_norm=0.5), normed=normed)
    inputs = torch.randn(2, 4), torch.tensor([1, 4, 1])
    check(module, pm.from_torch(module, inputs), *inputs)


def test_a_custom_backward_gives_the_gradients():
    module = own_backwards.Network()
    model = pm.from_torch(module, torch.randn(2, 3))
    check(module, model, x := torch.randn(5, 3))
    assert len(model._variants) == 1
    model.zero_grad()
    pm.capture(lambda x: sum((y * y).sum() for y in model(x) if y.requires_grad).backward())(pm.matrix(x))
    assert_close(model.layer.weight.grad, module.layer.weight.grad, 1e-4)


def test_a_hook_changes_the_gradient_or_is_refused():
    def forward(self, x):
        y = x * 2
        early = y.cos() if self.uses_it_first else x
        y.register_hook(lambda grad: -3 * grad)
        return y.sin(), early * self.weight

    module = module_of(forward, uses_it_first=False, weight=nn.Parameter(torch.ones(3)))
    module.register_forward_pre_hook(lambda self, args: args[0] * self.weight)
    check(module, pm.from_torch(module, x := torch.rand(2, 3)), x)
    module.uses_it_first = True
    with pytest.raises(ValueError, match="register_hook is supported only"):
        pm.from_torch(module, x)


def test_a_transformer_takes_any_mask():
    torch.manual_seed(0)
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 4, 0), 1)
    module = module_of(lambda self, x, mask: [self.decoder(x, x, mask)[..., 0]], decoder=decoder)
    model = pm.from_torch(module, (x := torch.randn(3, 2, 4), mask := torch.ones(3, 3).triu(1).bool()))
    check(module, model, x, mask.T)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_is_no_plain_module_or_call_is_told_what_would_work():
    with pytest.raises(TypeError, match="TorchScript"):
        pm.from_torch(torch.jit.script(nn.ReLU()), torch.ones(2))
    with pytest.raises(ValueError, match="weight is on the meta device"):
        pm.from_torch(nn.Linear(2, 2, device="meta"), torch.ones(2))
    with pytest.raises(ValueError, match="give it as kwargs"):
        pm.from_torch(nn.ReLU(), {"input": torch.ones(2)})


def test_a_backward_that_cannot_be_converted_is_never_replaced_by_the_forwards_gradient():
    def function(name, backward):
        methods = {"forward": staticmethod(lambda ctx, x: x * 1), "backward": staticmethod(backward)}
        return type(name, (torch.autograd.Function,), methods).apply

    reasons = {
        "lgamma": function("A", lambda ctx, grad: torch.lgamma(grad)),
        "data-dependent": function("B", lambda ctx, grad: grad if grad.sum() > 0 else -grad),
        "autograd itself": function("C", lambda ctx, grad: torch.autograd.grad(grad, grad, grad)),
    }
    model = pm.from_torch(module_of(lambda self, x: [apply(x) for apply in reasons.values()]), torch.ones(2))
    for y, reason in zip(model(pm.matrix([1.0, 2.0], requires_grad=True)), reasons, strict=True):
        assert y.tolist() == [1, 2]
        with pytest.raises(NotImplementedError, match=rf"[ABC] is a torch\.autograd\.Function.*{reason}"):
            y.sum().backward()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_the_error_functions_complements_keep_their_precision(dtype, tolerance):
    x = torch.cat([torch.linspace(-5, 8, 53), torch.tensor([30, 1e4, 1e30, torch.inf])]).to(dtype)
    module = module_of(lambda self, x: (torch.special.erfcx(x), torch.erfc(x), torch.special.log_ndtr(-x[:-2])))
    for got, want in zip(pm.from_torch(module, x)(pm.matrix(x)), module(x), strict=True):
        np.testing.assert_allclose(got.numpy(), want, tolerance, 1e-300)


def test_the_work_between_reads_is_compiled_and_not_recorded_for_each_value():
    def forward(self, x):
        y = self.layer(x).tanh() + 1
        first = y[:, 0]
        rows = y[x[:, 0] > 0]
        y.mul_(2).sub_(1)  # which `first` must see
        peak = (self.layer(rows).relu().sum() + 1).item()
        return ((self.layer(y) * peak).sin() + 1).cos() * first[:, None], rows, x

    torch.manual_seed(0)
    module = module_of(forward, layer=nn.Linear(3, 3))
    model = pm.from_torch(module, torch.randn(9, 3))
    for count in range(12):
        x = torch.rand(11, 3) * (2 * (torch.arange(11) < count) - 1)[:, None]
        for got, want in zip(model.run(None, {"x": x.numpy()}), module(x), strict=True):
            assert_close(got, want, 1e-4)
    assert 3 <= len(list(model.graphs())) <= 8


def test_bfloat16_is_computed_in_float32_from_matrices_that_stay_narrow(tmp_path):
    Pair = collections.namedtuple("Pair", "wide narrow")
    module = module_of(lambda self, x: Pair(self.layer(x).float(), x), layer=nn.Linear(3, 2)).bfloat16()
    x = torch.rand(2, 3).bfloat16()
    model = pm.from_torch(module, example_inputs=x)
    for given in (pm.matrix(x), pm.matrix(x, "float32")):
        assert_close(model(given).wide, module(x).wide, 1e-2)
    assert [weight.dtype.name for weight in model.parameters()] == ["bfloat16", "float32"]
    model.run(None, {"x": x.float().numpy()})
    assert "bfloat16[2, 3]" in (text := str(next(model.graphs()).graph)) and "convert(@" not in text
    model(given).wide.sum().backward(), module(x).wide.sum().backward()
    pm.optim.Adam(model.parameters(), 0.1).step(), torch.optim.Adam(module.parameters(), 0.1).step()
    pm.save_model(model, tmp_path / "model")
    assert_close(pm.load_model(tmp_path / "model")(given).wide, module(x).wide, 2e-2)
    assert pm.from_torch(module, x, dtype="float32").layer.weight.dtype == "float32"


@pytest.mark.needs
def test_float16_repairs_an_overflow():
    module, engine = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1)), pm.default_engine()
    nn.init.constant_(module[0].weight, 1000), nn.init.constant_(module[2].weight, 0.01)
    model = pm.from_torch(module, torch.ones(1, 2), "float16", engine)
    assert {x.dtype.name for x in model.parameters()} == {"float16"}
    for x in torch.ones(1, 2), torch.full((1, 2), 100.0):
        (y,) = model.run(None, {"input": x.numpy()})
        assert y.dtype == np.float32
        assert_close(y, module(x), 2e-3)
    assert model._repairs.widened


def test_all_that_is_unsupported_is_named_with_its_line():
    def forward(self, x):
        torch.digamma(x)  # which nothing reads
        return torch.lgamma(x), torch.linalg.qr(x), x.to(torch.float8_e5m2).float()

    line = forward.__code__.co_firstlineno + 2
    with pytest.raises(
        ValueError, match=rf"(?s)lgamma.*test_from_torch.py:{line}.*linalg_qr.*torch.float8_e5m2"
    ) as caught:
        pm.from_torch(module_of(forward), torch.ones(2, 2))
    assert "digamma" not in str(caught.value)


def test_the_line_is_that_inside_a_helper_function():
    def helper(x):
        return torch.lgamma(x)

    def forward(self, x):
        return helper(x)

    with pytest.raises(ValueError, match=rf"lgamma.*test_from_torch.py:{helper.__code__.co_firstlineno + 1}"):
        pm.from_torch(module_of(forward), torch.ones(2))
