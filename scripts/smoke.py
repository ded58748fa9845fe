"""Put an installed Pumice through its main jobs, in the current folder. Every check of an installation runs this."""

import argparse
import importlib
import pickle
import pkgutil
import platform
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

import pumice as pm
from pumice import cli


def command(*words: str) -> None:
    assert cli.main(words) == 0, f"pumice {' '.join(words)} failed"


def imports() -> None:
    """The modules for ONNX and PyTorch may need their extras, and PyInstaller's hooks need PyInstaller."""
    optional = ("pumice.ml.onnx.", "pumice.ml.torch.", "pumice.__")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for module in pkgutil.walk_packages(pm.__path__, "pumice."):
            if not module.name.startswith(optional):
                importlib.import_module(module.name)


def demo() -> None:
    photo = Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 50).convert("RGB")
    photo.save("Zoë's photo.png")
    command("upscale", "Zoë's photo.png", "-o", "enlarged.png", "--steps", "20")
    with Image.open("enlarged.png") as enlarged:
        assert enlarged.size == (192, 128)
        assert np.abs(np.asarray(enlarged.resize(photo.size), float) - np.asarray(photo)).mean() < 4


def weights_and_trace() -> None:
    model = pickle.loads(pickle.dumps(pm.nn.Conv2d(3, 2, 3)))
    pm.save_weights(model.state_dict(), "poids é.safetensors")
    assert np.array_equal(pm.load_weights("poids é.safetensors")["weight"].numpy(), model.weight.detach().numpy())
    with pm.trace("run é.pmtrace"):
        model(pm.rand((1, 3, 8, 8))).sum().backward()
    command("check", "run é.pmtrace")
    command("replay", "run é.pmtrace")
    command("view", "run é.pmtrace", "-o", "run.html")
    assert "weights_and_trace" in Path("run.html").read_text("utf-8"), "the trace does not name its caller"


def onnx_model() -> None:
    import onnx
    from onnx.reference import ReferenceEvaluator

    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        classifier (float[N, 3, 12, 12] x) => (float[N, 5] y) {
            features = Conv <pads = [1, 1, 1, 1]> (x, filters)
            active = Relu(features)
            pooled = GlobalAveragePool(active)
            flat = Flatten(pooled)
            logits = MatMul(flat, classes)
            y = Softmax(logits)
        }""")
    random = np.random.default_rng(0)
    for name, shape in (("filters", (8, 3, 3, 3)), ("classes", (8, 5))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, "float32"), name))
    onnx.save(model, "modèle.onnx")
    loaded = pm.load_onnx("modèle.onnx")
    for batch in (2, 3):
        feed = {"x": random.standard_normal((batch, 3, 12, 12), "float32")}
        np.testing.assert_allclose(loaded.run(None, feed), ReferenceEvaluator(model).run(None, feed), atol=1e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onnx", action="store_true", help="run an ONNX model too, which needs the extra")
    jobs = [imports, demo, weights_and_trace] + [onnx_model] * parser.parse_args().onnx
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}", flush=True)
    command("devices")
    for job in jobs:
        job()
        print(f"{job.__name__}: right", flush=True)


if __name__ == "__main__":
    main()
