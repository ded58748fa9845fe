"""NumPy, DLPack, Pillow and PyTorch, in and out."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image

import pumice as pm
from helpers import assert_close

pytestmark = pytest.mark.host

BYTES = np.arange(256, dtype=np.uint8).reshape(4, 16, 4)


def test_numpy_reads_a_matrix():
    x = pm.matrix([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    assert np.asarray(x.T).tolist() == [[1, 3], [2, 4]]
    assert np.asarray(x, np.float64).dtype == np.float64
    assert np.concatenate([x, x]).shape == (4, 2)
    assert np.allclose(x, [[1, 2], [3, 4]])
    with pytest.raises(ValueError, match="always a copy"):
        x.__array__(copy=False)


@pytest.mark.parametrize("function", [np.mean, np.sum, np.max, np.prod, np.all, np.std, np.squeeze, np.sort, np.shape])
def test_numpys_functions_give_what_they_give_for_an_array(function):
    values = np.float32([[[3, 2], [1, 4]]])
    got = function(pm.matrix(values))
    assert type(got) is type(function(values))
    assert np.array_equal(got, function(values))


def test_numpy_cannot_write_a_matrix_or_mix_with_it():
    x = pm.ones(2)
    with pytest.raises(ValueError, match="read-only"):
        np.copyto(x, 0)
    for call in (np.exp, lambda x: np.ones(2) + x):
        with pytest.raises(TypeError, match="Matrix"):
            call(x)


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):  # NumPy 1 looks for these on the class
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.mark.parametrize("dtype_name", ["float32", "int32", "int64", "uint8", "bool"])
def test_host_tensors_come_in_through_dlpack(dtype_name):
    values = BYTES.astype(dtype_name)
    for given in (torch.from_numpy(values).permute(2, 0, 1), OnlyDLPack(values.transpose(2, 0, 1))):
        x = pm.matrix(given)
        assert x.dtype == dtype_name
        assert_close(x, values.transpose(2, 0, 1))


@pytest.mark.parametrize("tensor", [torch.ones(2, device="meta"), torch.ones(2, requires_grad=True)])
def test_a_tensor_that_dlpack_cannot_give_is_refused(tensor):
    with pytest.raises(ValueError, match="matrix: this Tensor"):
        pm.matrix(tensor)


@pytest.mark.parametrize(("mode", "channels"), [("L", 1), ("LA", 2), ("RGB", 3), ("RGBA", 4)])
def test_every_byte_of_an_image_survives_the_round_trip(mode, channels):
    samples = np.repeat(BYTES.reshape(8, 32, 1), channels, 2) ^ np.arange(channels, dtype=np.uint8)
    image = Image.frombytes(mode, (32, 8), samples.tobytes())
    x = pm.from_image(image)
    assert_close(x, samples.transpose(2, 0, 1) / 255)
    assert pm.to_image(x) == pm.to_image(x.unsqueeze(0)) == image
    assert_close(pm.matrix(image), np.asarray(image))


def test_other_modes_are_converted():
    palette = Image.new("RGB", (2, 1), "red").convert("P")
    assert pm.from_image(palette)[:, 0, 0].tolist() == [1, 0, 0]
    palette.info["transparency"] = palette.getpixel((0, 0))
    assert pm.from_image(palette)[:, 0, 0].tolist() == [1, 0, 0, 0]
    assert pm.from_image(Image.new("CMYK", (1, 1), (255, 0, 0, 0))).flatten().tolist() == [0, 1, 1]
    assert pm.from_image(Image.new("1", (1, 1), 1)).item() == 1
    assert pm.from_image(Image.new("I;16", (1, 1), 13107)).item() == pytest.approx(0.2)
    assert pm.from_image(Image.new("F", (1, 1), 7.5)).item() == 7.5


def test_values_out_of_range_are_clamped():
    x = pm.matrix([[-1.0, 0.5001, 2.0, np.nan, np.inf]])
    assert np.asarray(pm.to_image(x)).tolist() == [[0, 128, 255, 0, 255]]


def test_what_is_no_image_is_refused():
    with pytest.raises(TypeError, match="must be a Pillow image, not str"):
        pm.from_image("photo.png")
    with pytest.raises(TypeError, match="float dtype"):
        pm.from_image(Image.new("L", (1, 1)), "uint8")
    with pytest.raises(ValueError, match="permute"):
        pm.to_image(pm.ones((8, 8, 3)))
    with pytest.raises(TypeError, match="not int64"):
        pm.to_image(pm.matrix([[1]]))


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.body = nn.Sequential(
            nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.BatchNorm2d(4)
        )
        self.head = nn.Linear(4, 2)
        self.head.bias.requires_grad = False
        self.register_buffer("mean", torch.full((3, 1, 1), 0.5))

    def forward(self, image, gain):
        return self.head(self.body(image - self.mean).mean((2, 3))) * gain


def test_a_torch_module_runs_at_other_sizes_and_learns_as_in_torch(capfd):
    torch.manual_seed(0)
    module = Network()
    model = pm.from_torch(module, (torch.rand(1, 3, 8, 8), np.ones(2, np.float32)))
    assert capfd.readouterr() == ("", "")
    assert all(one.training for one in module.modules())
    image, gain = torch.rand(3, 3, 9, 12), torch.tensor([2.0, -1.0])
    ours, theirs = pm.optim.SGD(model.parameters(), 0.1), torch.optim.SGD(module.eval().parameters(), 0.1)
    for _ in range(2):
        got, wanted = model(pm.matrix(image), pm.matrix(gain)), module(image, gain)
        assert_close(got, wanted)
        for y, optimizer in ((got, ours), (wanted, theirs)):
            optimizer.zero_grad()
            (y * y).mean().backward()
            optimizer.step()
    state = model.state_dict()
    for name, parameter in module.named_parameters():
        assert_close(state[name], parameter)


def test_what_torch_cannot_export_is_refused(monkeypatch):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        pm.from_torch(torch.relu, torch.ones(2))
    with pytest.raises(TypeError, match="kwargs must be a dict"):
        pm.from_torch(Network(), torch.ones(2), 3)
    with pytest.raises(ValueError, match="cannot export this Linear"):
        pm.from_torch(torch.nn.Linear(3, 2), torch.ones(5))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"pumice\[torch\]"):
        pm.from_torch(None, None)
