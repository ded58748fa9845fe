"""Models travel to other processes as their values, and open a device there."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import workers

import pumice as pm
from helpers import assert_close
from pumice import nn

pytestmark = pytest.mark.host

IMAGES = np.random.default_rng(0).random((2, 3, 5, 5), np.float32)
MAKERS = {
    "module": lambda: nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.ReLU()).eval(),
    "captured module": lambda: pm.capture(nn.Conv2d(3, 2, 1)),
    "decorated function": lambda: workers.doubled,
    "decorated method": lambda: workers.Shifted().forward,
    "module that holds a capture": workers.Shifted,
    "onnx": lambda: pm.load_onnx(workers.onnx_classifier()),
}


@pytest.fixture(scope="module")
def other_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("kind", MAKERS)
def test_a_used_model_gives_the_same_in_a_spawned_process(kind, other_process):
    model = MAKERS[kind]()
    expected = workers.predict(model, IMAGES)
    assert b"pumice.engine.runtime.engine" not in pickle.dumps(model)
    assert_close(other_process.submit(workers.predict, model, IMAGES).result(120), expected)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_pickle_outlives_its_engine(kind):
    with pm.Engine():
        model = MAKERS[kind]()
        expected, saved = workers.predict(model, IMAGES), pickle.dumps(model)
    assert_close(workers.predict(pickle.loads(saved), IMAGES), expected)


@pytest.mark.parametrize("duplicate", [workers.round_trip, copy.deepcopy])
def test_an_onnx_model_takes_its_trained_weights_and_needs_no_file(duplicate, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(workers.onnx_classifier())
    model = pm.load_onnx(path)
    path.unlink()
    model.load_state_dict({"w": model.state_dict()["w"] * 2})
    twin, means = duplicate(model), IMAGES.mean((2, 3))
    assert_close(twin.run(None, {"x": IMAGES})[0], 2 * means)
    twin(pm.matrix(IMAGES)).sum().backward()
    pm.optim.SGD(twin.parameters(), 1).step()
    assert_close(workers.predict(twin, IMAGES), 2 * means - (means @ means.sum(0))[:, None])
    assert_close(workers.predict(model, IMAGES), 2 * means)


def test_a_pickle_of_release_0_1_loads():
    """It was made after one step of SGD, with lr and momentum 0.5, from weights [1, 2] and a bias of 30."""
    saved = pickle.loads((Path(__file__).parent / "release_0_1.pickle").read_bytes())
    x, parameter, module, optimizer = (saved[name] for name in ("matrix", "parameter", "module", "optimizer"))
    assert x.tolist() == [1, 2] and x.requires_grad
    assert isinstance(parameter, nn.Parameter) and parameter.tolist() == [3]
    assert saved["kernel"](x.detach()).tolist() == [2, 4]
    assert module(x.detach()).tolist() == [32]

    optimizer.load_state_dict(saved["optimizer state"])
    module(x.detach()).sum().backward()
    optimizer.step()
    assert module[0].weight.tolist() == [[-0.25, -0.5]]
