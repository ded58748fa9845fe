"""`pumice run` and `pumice bench`."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_graphs import proto
from PIL import Image, ImageOps

import pumice as pm
from pumice.cli import main
from pumice.photos import Photo, read_photo, write_photo

pytestmark = pytest.mark.host
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
MODELS = {
    "pair": "(float[N] a, float[N] b) => (float[N] file, float[N] d) { file = Add (a, b) d = Sub (a, b) }",
    "planes": "(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Abs (x) }",
    "whole": "(int32[1, 4, H, W] x) => (int32[1, 4, H, W] y) { y = Identity (x) }",
    "pixels": "(uint8[1, H, W, 3] x) => (uint8[1, H, W, 3] y) { y = Identity (x) }",
}


def pumice(command):
    return main(command.split())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in MODELS.items():
        onnx.save(proto(text), f"{name}.onnx")
    np.save("a.npy", np.float32([5, 7]))
    np.savez("both.npz", a=np.float32([5, 7]), b=np.float32([1, 2]))
    Image.fromarray(PIXELS).save("photo.png")


def test_run_writes_every_output_and_a_trace_named_after_nodes(capsys):
    assert pumice("run pair.onnx --input a=a.npy --input b=a.npy -o out.npz --trace run.pmtrace") == 0
    assert {name: y.tolist() for name, y in np.load("out.npz").items()} == {"file": [10, 14], "d": [0, 0]}
    assert "file: float32[2], from 10 to 14" in capsys.readouterr().out
    assert len(list(pm.Trace.load("run.pmtrace"))) == 2
    assert pumice("check run.pmtrace") == pumice("show run.pmtrace") == 0
    assert "Sub_1" in capsys.readouterr().out
    assert pumice("run pair.onnx -i both.npz -o out.npy") == 0
    assert np.load("out.npy").tolist() == [6, 9]


def test_nan_exits_1_and_is_traced_to_its_node_module_and_line(capsys):
    Path("private.py").write_text("a secret\n")
    model = proto("(float[N] x) => (float[N] y) { a = Neg (x) b = Sqrt (a) y = Abs (b) }")
    stack = (
        'File "private.py", line 1, in forward\n    return x.sqrt()\n  File "/a/torch/nn/b.py", line 2, in f\n    g()'
    )
    notes = {"namespace": ": nets.Net/body.0: nets.Root/sqrt: aten.sqrt.default", "pkg.torch.onnx.stack_trace": stack}
    onnx.helper.set_metadata_props(model.graph.node[1], notes)
    onnx.save(model, "root.onnx")
    for flags in ("", "--trace run.pmtrace"):
        assert pumice(f"run root.onnx -i a.npy -o out.npy {flags}") == 1
        said = capsys.readouterr().err
        assert "output 'y' holds NaN" in said and "#1 sqrt, fused in #0 neg+sqrt+abs" in said
        assert "in Net.body.0.Sqrt_1, at private.py:1  return x.sqrt()" in said
    assert np.isnan(np.load("out.npy")).all() and b"secret" not in Path("run.pmtrace").read_bytes()
    assert pumice("run root.onnx -i out.npy") == 1
    assert "Input 'x' holds NaN already" in capsys.readouterr().err


def test_run_and_bench_take_a_saved_module(capsys):
    shutil.copy(Path(__file__).parents[1] / "ml/io/version1.pumice", "module")
    np.save("ids.npy", np.array([[1, 2, 0]]))
    assert pumice("run module -i ids.npy -o out.npz") == pumice("bench module -i ids.npy --runs 1") == 0
    assert np.load("out.npz")["logits"].shape == (1, 3, 5)
    assert pumice("run module -i ids.npy --dtype float16") == 2
    assert "from_torch(dtype='float16')" in capsys.readouterr().err


@pytest.mark.parametrize("model", ["planes", "pixels"])
def test_an_image_takes_the_inputs_layout_and_comes_back(model):
    assert pumice(f"run {model}.onnx -i photo.png -o out.png") == 0
    np.testing.assert_array_equal(Image.open("out.png"), PIXELS)


def test_an_image_is_normalized():
    assert pumice("run planes.onnx -i x=photo.png --mean 0.1 0.2 0.3 --std 0.5 -o out.npy") == 0
    want = np.abs(PIXELS / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(np.load("out.npy")[0].transpose(1, 2, 0), want, atol=1e-6)


def test_bench_makes_up_inputs(capsys):
    assert pumice("bench planes.onnx --shape x=2x3x4x5 --runs 3") == 0
    printed = capsys.readouterr().out
    assert "x float32[2, 3, 4, 5]" in printed and "median of 3" in printed


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("run pair.onnx -i a.npy", "The model takes a, b"),
        ("run pair.onnx -i a=a.npy", "input 'b' is missing"),
        ("run pair.onnx -i a=pair.onnx", "must be a whole .npy"),
        ("run pair.onnx -i a=absent.npy", "absent.npy"),
        ("run pair.onnx -i both.npz -o out.txt", "must end in .npz"),
        ("run pair.onnx -i both.npz -o nowhere/out.npz", "no folder"),
        ("run pair.onnx -i both.npz -o out.png", "not one image"),
        ("run planes.onnx -i photo.png --mean 1 2", "--mean"),
        ("run planes.onnx -i photo.png --std 0.004 -o out.png", "an image holds 0 to 1"),
        ("run pair.onnx -i absent.npz", "no file 'absent.npz'"),
        ("run photo.png", "not an ONNX model"),
        ("bench planes.onnx", "--shape x=1x3x64x64"),
        ("bench planes.onnx --shape x=big", "whole numbers"),
        ("bench pair.onnx --runs 0", "at least 1"),
    ],
)
def test_bad_input_is_one_clear_message(command, says, capsys):
    assert pumice(command) == 2
    assert says in capsys.readouterr().err


@pytest.mark.parametrize("name", ["I.NPZ", "inputs", "a=b.npz"])
def test_an_input_file_is_known_by_its_contents(name):
    shutil.copy("both.npz", name)
    assert pumice(f"run pair.onnx -i {name} -o OUT.NPY") == 0
    assert np.load("OUT.NPY").tolist() == [6, 9]


def test_a_phones_photo_is_upright_and_comes_back_as_webp():
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(PIXELS).save("phone.jfif", "JPEG", exif=exif)
    assert pumice("run planes.onnx -i phone.jfif -o out.WEBP") == 0
    np.testing.assert_array_equal(Image.open("out.WEBP"), ImageOps.exif_transpose(Image.open("phone.jfif")))


def test_sixteen_bits_and_alpha_come_back():
    deep = np.float32(PIXELS.transpose(2, 0, 1)) / 65535
    write_photo("deep.png", Photo(deep, None, 16))
    assert pumice("run planes.onnx -i deep.png -o out.png") == 0
    np.testing.assert_array_equal(read_photo("out.png").colour, deep)
    Image.fromarray(clear := np.dstack([PIXELS, PIXELS[..., 0]])).save("clear.png")
    assert pumice("run whole.onnx -i clear.png -o out.png") == 0
    np.testing.assert_array_equal(Image.open("out.png"), clear)


@pytest.mark.parametrize("flags", ["-o out.png", "-o folder.npz", "--trace folder.npz", "--trace absent/run.pmtrace"])
def test_what_cannot_be_written_is_refused_before_the_model_runs(flags, monkeypatch):
    Path("folder.npz").mkdir()
    monkeypatch.setattr(type(pm.load_onnx("pair.onnx")), "run", lambda *_: pytest.fail("the model ran"))
    assert pumice(f"run pair.onnx -i both.npz {flags}") == 2
