"""The examples give what their twins in PyTorch give."""

import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.nn import functional

import pumice as pm

pytestmark = pytest.mark.host


def load(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, Path(__file__).parents[2] / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def photos():
    return pytest.importorskip("skimage.data")


@pytest.mark.needs
@pytest.mark.download
def test_classify_matches_pytorch_in_float32_and_finds_the_same_class_in_float16(photos, capsys):
    example, twin = load("examples/classify.py"), load("benchmarks/networks.py").resnet18(torch.nn).eval()
    twin.load_state_dict(safetensors.torch.load_file(example.hf_hub_download(*example.WEIGHTS)))
    x = example.prepare(Image.fromarray(photos.chelsea()))
    with torch.no_grad():
        wanted = twin(torch.tensor(x.numpy())).numpy()
    np.testing.assert_allclose(example.classify(x, "float32"), wanted, rtol=0, atol=1e-3)
    example.main(["--half"])
    names = json.loads(Path(example.hf_hub_download(*example.LABELS)).read_text())["id2label"]
    best = capsys.readouterr().out.splitlines()[0]
    assert best.endswith(names[str(wanted.argmax())])
    assert "cat" in best


def twin_unet(weights, noisy):
    def block(name, x):
        return functional.leaky_relu(
            functional.conv2d(x, weights[f"{name}.0.weight"], weights[f"{name}.0.bias"], 1, 1), 0.1
        )

    fine = block("down1", 4 * (noisy - 0.5))
    middle = block("down2", functional.max_pool2d(fine, 2))
    x = block("bottom", functional.avg_pool2d(middle, 2))
    x = functional.conv_transpose2d(x, weights["widen.weight"], weights["widen.bias"], 2)
    x = block("up2", torch.cat([x, middle], 1))
    x = block("up1", torch.cat([functional.interpolate(x, scale_factor=2, mode="bilinear"), fine], 1))
    return noisy - functional.conv2d(x, weights["out.weight"], weights["out.bias"]) / 4


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 1e-2)])
def test_denoise_loss_follows_pytorchs_from_the_same_weights(dtype, tolerance, photos):
    example, steps = load("examples/denoise.py"), 20
    example.BATCH = 2
    pm.manual_seed(0)
    model, pairs = example.UNet().astype(dtype), list(example.batches([photos.astronaut()], steps))
    weights = {name: torch.tensor(x.numpy()).float().requires_grad_() for name, x in model.state_dict().items()}
    optimizer, wanted = torch.optim.AdamW(weights.values(), example.RATE), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for noisy, clean in pairs:
        optimizer.zero_grad()
        loss = functional.mse_loss(twin_unet(weights, torch.tensor(noisy.numpy())), torch.tensor(clean.numpy()))
        loss.backward()
        optimizer.step()
        schedule.step()
        wanted.append(loss.item())
    losses = [loss.item() for loss in example.train(model, pairs, steps)]
    np.testing.assert_allclose(losses, wanted, rtol=tolerance)
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.needs
def test_the_training_manuals_code_runs_and_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})
    losses = [float(line.split()[0]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 2
    assert max(losses) < 0.5  # guessing gives 1.1
