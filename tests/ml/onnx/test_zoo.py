"""Small whole models against onnxruntime. scripts/check-models runs them at full size."""

import json
import runpy
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
import zoo

import helpers
import pumice as pm

pytestmark = pytest.mark.host
SMALL = {**zoo.SEEDED, "vit": lambda small: zoo.SmallViT()}
QUICK = [("mobilenet-v3", False), ("u-net", False), ("convnext-tiny", True), ("vit", True)]


@pytest.mark.parametrize(("name", "dynamo"), [(n, d) for n in SMALL for d in (False, True)] if helpers.FULL else QUICK)
def test_model_matches_onnxruntime_at_other_sizes_than_it_was_exported_with(name, dynamo, tmp_path):
    path = zoo.export(zoo.seeded(SMALL[name], True), zoo.images(2, 3, 64, 96), tmp_path / "model.onnx", dynamo)
    model, session = pm.load_onnx(path), zoo.session(path)
    for shape in [(1, 3, 32, 64), (3, 3, 21, 18) if name == "u-net" else (1, 3, 64, 32)]:
        feed = {"x": zoo.images(*shape)}
        assert zoo.error_of(model.run(None, feed), session.run(None, feed)) < 1e-3


@pytest.mark.needs
def test_classifier_in_float16_stays_near_float32(tmp_path):
    feed = {"x": zoo.images(1, 3, 64, 64)}
    path = zoo.export(zoo.seeded(zoo.SEEDED["mobilenet-v3"], True), feed["x"], tmp_path / "model.onnx", dynamo=False)
    assert zoo.error_of(pm.load_onnx(path, "float16").run(None, feed), zoo.session(path).run(None, feed)) < 5e-3


@pytest.mark.needs
@pytest.mark.download
def test_minilm_matches_onnxruntime_and_keeps_its_direction_in_float16():
    path, feed = zoo.minilm()
    got = pm.load_onnx(path).run(None, feed)
    assert zoo.error_of(got, zoo.session(path).run(None, feed)) < 1e-3
    assert zoo.cosines(pm.load_onnx(path, "float16").run(None, feed)[0], got[0]).min() >= 0.999


@pytest.mark.download
def test_example_writes_speech(tmp_path, monkeypatch):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/speak.py"))
    table = json.loads(Path(example["fetch_voice"]() + ".json").read_text(encoding="utf-8"))["phoneme_id_map"]
    assert example["ids_of"]("həlˈoʊ", table) == zoo.piper()[1]["input"][0].tolist()
    monkeypatch.setattr(sys, "argv", ["speak.py", "--phonemes", "həlˈoʊ", "-o", str(tmp_path / "hello.wav")])
    pm.manual_seed(0)
    example["main"]()
    with wave.open(str(tmp_path / "hello.wav")) as file:
        rate, samples = file.getframerate(), np.frombuffer(file.readframes(file.getnframes()), np.int16)
    power = np.abs(np.fft.rfft(samples)) ** 2
    assert rate == 22050 and 0.2 < len(samples) / rate < 2
    assert power[np.fft.rfftfreq(len(samples), 1 / rate) < 2000].sum() > 0.8 * power.sum()  # vowels, not noise
