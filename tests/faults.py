"""Faults planted in real kernels, and a small residual network to find them in."""

import contextlib
from unittest import mock

import numpy as np

import pumice as pm
from pumice.shaders import kernel

BOUNDS = "pixel.x + tap.x < p.x_width"


@contextlib.contextmanager
def _planted(owner, name, patch):
    """On a fresh engine, which has built no kernel yet. Fails if the text that it looks for has moved."""
    original, applied = getattr(owner, name), []

    def patched(*args):
        text = original(*args)
        applied.append((changed := patch(text)) != text)
        return changed

    with mock.patch.object(owner, name, patched), pm.Engine():
        yield
    assert any(applied), "the fault was not planted"


def in_shaders(patch):
    return _planted(kernel, "read_source", patch)


def _in_generated(old, new):
    def patch(files):
        return files | {kernel.GENERATED: files[kernel.GENERATED].replace(old, new)}

    return _planted(kernel.KernelVariant, "files", patch)


def edge(where="WEIGHT_GRADIENT == 0 && TRANSPOSED == 0 && STRIDE_X == 2 && KERNEL_X == 3"):
    """The convolutions that this GLSL picks take their input's last column for padding."""
    return in_shaders(lambda text: text.replace(BOUNDS, f"{BOUNDS} - uint({where})"))


def half_sum():
    """A mean's sum passes through float16 before it is divided."""
    old = "y = op_div(total, "
    new = "y = op_div(round_to_half(total), "
    return _in_generated(old, new)


def residual_by_channel():
    """A fused residual is read from the first pixel, wherever the result lies."""
    return _in_generated(", index, 1u)", ", channel, 1u)")


class Block(pm.nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = pm.nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = pm.nn.BatchNorm2d(outputs)
        self.conv2 = pm.nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.shortcut = pm.nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else pm.nn.Identity()

    def forward(self, x):
        skipped = self.shortcut(x)
        y = self.conv1(x)
        y = self.conv2(pm.relu(self.bn1(y)))
        return pm.relu(y + skipped)


class Net(pm.nn.Module):
    def __init__(self):
        super().__init__()
        pm.manual_seed(0)
        self.stem = pm.nn.Conv2d(3, 8, 3, 1, 1)
        self.layers = pm.nn.Sequential(Block(8, 8, 1), Block(8, 8, 2))
        self.head = pm.nn.Linear(8, 4)

    def forward(self, x):
        features = self.layers(pm.relu(self.stem(x)))
        return self.head(features.mean((2, 3)))


def photos(side=16, dtype="float32", high=1.0, seed=0):
    return pm.matrix(np.random.default_rng(seed).uniform(0, high, (2, 3, side, side)), dtype)


def trainer(model):
    optimizer = pm.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x, labels):
        optimizer.zero_grad()
        loss = pm.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def record(path, function, *args, data=True):
    with pm.trace(path, data=data):
        function(*args)
    return pm.Trace.load(path)
