"""pm.save_model and pm.load_model. version1.pumice is `Language()`, as the first release of the format saved it."""

import dataclasses
import pickle
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import onnx
import own_backwards
import pytest
import safetensors.numpy
import torch
import zoo
from onnx_graphs import proto
from torch import nn

import pumice as pm
from helpers import assert_close
from pumice.ml.onnx import saving

pytestmark = pytest.mark.host
KEPT = Path(__file__).with_name("version1.pumice")
IDS = torch.tensor([[1, 2, 0, 4], [3, 3, 1, 2]])


@dataclasses.dataclass
class Cache:
    keys: object
    dtype: object = torch.float32


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(5, 3, padding_idx=0), nn.BatchNorm1d(3), nn.Linear(3, 5)
        self.head.weight = self.table.weight
        self.register_buffer("shift", torch.arange(3.0), persistent=False)
        for weight in self.parameters():
            weight.data = torch.arange(weight.numel()).cos().reshape(weight.shape)
        self.norm.bias.requires_grad = False

    def forward(self, ids, cache=None):
        y = self.norm(self.table(ids).mT).mT + self.shift * torch.tensor([1, 2, -0.5])
        y[..., 0] = torch.einsum("btc->bt", y).clamp(max=torch.inf)
        y = nn.functional.gelu(own_backwards.Reverse.apply(y, 0.5), approximate="tanh")
        if cache is not None:
            cache.keys = torch.cat([cache.keys, y], 1)
        return {"logits": self.head(y), "cache": Cache(y), "seen": ids[ids > 1], "name": "a (text)"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = pm.from_torch(Language(), IDS[:, :3]), tmp_path_factory.mktemp("models") / "language.pumice"
    model(pm.matrix(IDS), Cache(pm.ones((2, 2, 3))))
    pm.save_model(model, path)
    return path


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_loaded_module_runs_and_trains_as_pytorchs(saved, is_kept, tmp_path):
    module, model = Language().eval(), pm.load_model(KEPT if is_kept else saved)
    assert list(model.state_dict()) == list(module.state_dict()) and model.head.weight is model.table.weight
    for y, want in zip(model.run(["logits", "seen"], {"ids": IDS.numpy()}), ("logits", "seen"), strict=True):
        assert_close(y, module(IDS)[want])
    got, wanted = model.train()(pm.matrix(IDS)), module.train()(IDS)
    assert got["name"] == "a (text)"
    (got["logits"] ** 2).sum().backward(), (wanted["logits"] ** 2).sum().backward()
    for x, want in zip(model.parameters(), module.parameters(), strict=True):
        assert x.requires_grad == want.requires_grad
        if want.requires_grad:
            assert_close(x.grad, want.grad, 1e-4)
    pm.save_model(pickle.loads(pickle.dumps(model)), tmp_path / "again")
    assert_close(pm.load_model(tmp_path / "again").norm.running_mean, module.norm.running_mean)


@pytest.mark.needs
def test_float16_stays_and_a_batch_of_one_is_saved_too(tmp_path):
    module, x = nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), torch.rand(3, 2, 2)
    module.register_forward_hook(lambda _, inputs, y: y * 2 if y.shape[0] == 1 else y)
    pm.save_model(pm.from_torch(module, x, dtype="float16"), tmp_path / "model")
    model = pm.load_model(tmp_path / "model", "float16")
    assert model[1].weight.dtype == "float16"
    for given in x[:1], x[:2]:
        assert_close(model.run(None, {"input": given.numpy()})[0], module(given), 2e-3)


def test_a_cache_goes_back_in_whether_or_not_its_class_is_there(saved):
    model, ids = pm.load_model(saved), pm.matrix(IDS)
    for cache in pickle.loads(pickle.dumps(model(ids)["cache"])), Cache(pm.ones((2, 4, 3))):
        made = model(ids, cache)["cache"]
        assert cache.keys.shape == (2, 8, 3) and type(made) is type(cache)


def test_loading_needs_neither_pytorch_nor_onnx_and_traces_keep_the_lines(saved, tmp_path):
    program = f"""if True:
        import sys
        sys.modules.update(torch=None, onnx=None)
        import pumice as pm
        with pm.trace({str(tmp_path / "t")!r}):
            pm.load_model({str(saved)!r})(pm.matrix([[1, 2], [3, 4]]))
    """
    subprocess.run([sys.executable, "-c", program], check=True)
    (product,) = (one for one in pm.Trace.load(tmp_path / "t") if one.contract == "linear")
    assert (product.module, Path(product.source.file).name) == ("Language.head", "test_model_files.py")
    assert product.source.text.startswith('return {"logits"')
    assert str(Path(__file__).parent).encode() not in saved.read_bytes()


def edited(folder, old, new, mends_checksum=True):
    with safetensors.safe_open(KEPT, "numpy") as file:
        metadata = file.metadata()
    assert old in metadata["pumice_model"]
    text = metadata["pumice_model"] = metadata["pumice_model"].replace(old, new)
    if mends_checksum:
        metadata["pumice_model_crc32"] = f"{zlib.crc32(text.encode()):08x}"
    safetensors.numpy.save_file(safetensors.numpy.load_file(KEPT), folder / "edited", metadata)
    return folder / "edited"


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('"op":"gelu"', '"op":"builtins.eval"', "operator 'builtins.eval'"),
        ('"tanh"', '"0); x = ("', "cannot be given the text"),
        ('{"dtype":"float32"}', '{"dtype":"object"}', "lacks 'object'"),
        ('{"slot":1}', '{"call":"print"}', "is not a value"),
        ('"keys"', '"__class__"', "two underscores"),
        ('"modules":{}', '"modules":{"again":1}', "cycle"),
        ('"shape":[5,3]', '"shape":[5,4]', "must have"),
        ('"learns":true', '"learns":"yes"', "learns"),
    ],
)
def test_an_edited_description_is_refused(tmp_path, old, new, says):
    with pytest.raises(ValueError, match=f"damaged or was edited.*{says}"):
        pm.load_model(edited(tmp_path, old, new))


def test_a_class_that_the_file_names_is_never_made(tmp_path):
    name = f"tempfile.{tempfile.TemporaryDirectory.__qualname__}"
    result = pm.load_model(edited(tmp_path, "test_model_files.Cache", name))(pm.matrix(IDS))
    assert type(result["cache"]).__name__ == "StandIn"


def test_other_files_and_arguments_get_clear_errors(tmp_path):
    data, path = KEPT.read_bytes(), tmp_path / "model.pumice"
    pm.save_weights({"w": np.ones(1)}, tmp_path / "weights")
    for content, says in (
        (data[:-9], "cut short"),
        (data.replace(b'"pumice_model_format":"1"', b'"pumice_model_format":"2"'), "version '2'"),
        (edited(tmp_path, '"slot":1', '"slot":2', False).read_bytes(), "checksum"),
        ((tmp_path / "weights").read_bytes(), "load_weights"),
        (pickle.dumps([1]), "pickle"),
        (b"", "empty"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=says):
            pm.load_model(path)
    with pytest.raises(TypeError, match="save_weights"):
        pm.save_model(pm.nn.Linear(2, 2), path)
    with pytest.raises(ValueError, match="would not be an ONNX file"):
        pm.save_model(pm.load_model(KEPT), tmp_path / "model.onnx")


NESTED = """(float[N, 40] x, bool c) => (float[N, 40] y) {
    k = Constant <value_floats = [1.0, 2.0]> ()
    m = Constant <value = float[2, 2] {1, 2, 3, 4}> ()
    pairs = Reshape (x, two)  p = Gemm (pairs, m, k)  q = Reshape (p, forty)
    wide = Cast <to = 1> (half)  a = MatMul (q, wide)  b = Gather <axis = 1> (a, order)
    y = If (c) <
        then_branch = one () => (float[N, 40] t) <float[1] w = {2.0}> { t = Mul (b, w) },
        else_branch = other () => (float[N, 40] e) <float[1] w = {3.0}> { e = Add (b, w) }>
}"""


@pytest.mark.parametrize("how", ["plain", "external", "large"])
def test_a_fine_tuned_onnx_model_runs_in_onnxruntime(tmp_path, monkeypatch, how):
    random, source = np.random.default_rng(0), tmp_path / "source"
    arrays = {"half": random.normal(size=(40, 40)).astype("f2"), "unused": np.ones(300, "f"), "order": np.arange(40)}
    original = proto(NESTED, two=[-1, 2], forty=[-1, 40], **arrays)
    source.mkdir()
    onnx.save(original, source / "m.onnx", save_as_external_data=how == "external", size_threshold=100)
    model = pm.load_onnx(source / "m.onnx")
    for file in source.iterdir():
        file.unlink()
    x, optimizer = random.normal(size=(3, 40)).astype("f"), pm.optim.SGD(model.parameters(), 1e-3)
    before = {name: weight.numpy() for name, weight in model.state_dict().items()}
    sum((model(pm.matrix(x), pm.matrix(c)) ** 2).mean() for c in (True, False)).backward()
    optimizer.step()
    assert len(before) == 5 and not any(np.array_equal(model.state_dict()[name], old) for name, old in before.items())
    monkeypatch.setattr(saving, "MAX_BYTES", 0 if how == "large" else saving.MAX_BYTES)
    pm.save_model(pickle.loads(pickle.dumps(model)), path := tmp_path / "tuned.onnx")
    assert (tmp_path / "tuned.onnx.data").exists() == (how == "large")
    onnx.checker.check_model(path)
    for feed in ({"x": x, "c": np.array(c)} for c in (True, False)):
        for other in zoo.session(path), pm.load_model(path):
            assert zoo.error_of(other.run(None, feed), model.run(None, feed)) < 1e-5


def test_a_weight_that_has_outgrown_its_files_dtype_is_refused(tmp_path):
    text = "(float16[N] x) => (float16[N] y) { y = Mul (x, w) }"
    model = pm.load_onnx(proto(text, w=np.ones(2, "f2")).SerializeToString(), "float32")
    model.load_state_dict({"w": np.float32([1, 1e6])})
    with pytest.raises(ValueError, match="'w' has grown to 1000000"):
        pm.save_model(model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_bfloat16_weights_are_saved_as_they_are(tmp_path):
    import safetensors.torch

    pm.save_weights({"w": pm.matrix(w := torch.rand(3).bfloat16()), "n": np.uint64([2**63])}, tmp_path / "w")
    assert safetensors.torch.load_file(tmp_path / "w")["w"].equal(w)
    assert pm.load_weights(tmp_path / "w")["n"].tolist() == [2**63]
