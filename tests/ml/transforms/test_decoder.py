"""A small decoder with a key-value cache and 4-bit weights goes through the compiler as one dynamic graph."""

import numpy as np
import pytest
import torch
from graphs import counted
from onnx_graphs import compare, proto

import helpers
import pumice as pm
from pumice.engine.hooks.context import observe
from pumice.engine.hooks.hook import Hook
from pumice.ml.ops.quantized import as_uint4x2, quantized_linear

pytestmark = pytest.mark.host
WIDTH, HEADS, LONGEST, BLOCK = 64, 4, 512, 32


class Packed:
    """A random weight [out, in] as 4-bit codes, and as the float64 values that those stand for."""

    def __init__(self, random, outputs):
        codes = random.integers(0, 16, (outputs, WIDTH // BLOCK, BLOCK), np.uint8)
        scales = random.uniform(0.01, 0.03, codes.shape[:2]).astype("float32")
        self.codes, self.scales = as_uint4x2(pm.matrix(codes[..., ::2] | codes[..., 1::2] << 4)), pm.matrix(scales)
        self.values = torch.tensor(((codes - 8.0) * scales[..., None]).reshape(outputs, WIDTH))

    def __call__(self, x):
        return quantized_linear(x, self.codes, self.scales)


class Work(Hook):
    stepwise = False

    def __init__(self):
        self.plans, self.copied_bytes = [], 0

    def launched(self, queue, plan, addresses, origins):
        self.plans.append(plan)

    def ran(self, queue, part):
        self.plans += [launch.plan for launch in part.launches]

    def copied(self, queue, source, target, size):
        self.copied_bytes += size


def test_forty_steps_take_a_few_recordings_and_neither_move_nor_pack_the_cache():
    random = np.random.default_rng(0)
    qkv, out = Packed(random, 3 * WIDTH), Packed(random, WIDTH)

    def step(x, keys, values, position):
        normal = x / pm.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        q, k, v = qkv(normal).reshape(3, HEADS, 1, -1)
        keys[:, position : position + 1], values[:, position : position + 1] = k, v
        scores = q @ keys[:, : position + 1].transpose(1, 2) / 4
        return x + out((pm.softmax(scores) @ values[:, : position + 1]).reshape(1, WIDTH))

    xs = torch.tensor(random.normal(size=(40, WIDTH)))
    heads = (torch.rms_norm(xs, [WIDTH], eps=1e-6) @ qkv.values.T).reshape(40, 3, HEADS, -1).permute(1, 2, 0, 3)
    attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
    wanted = xs + attended.transpose(0, 1).reshape(40, WIDTH) @ out.values.T

    (fast, recordings), cache = counted(step), [pm.zeros((HEADS, LONGEST, WIDTH // HEADS)) for _ in range(2)]
    for position in range(40):
        x = pm.matrix(xs[position : position + 1].numpy(), "float32")
        with observe(Work()) as work:
            y = fast(x, *cache, position)
        helpers.assert_close(y[0], wanted[position])
        assert work.copied_bytes <= 2 * 4 * WIDTH and not [plan for plan in work.plans if plan.contract is None]
    assert len(recordings) <= 3
    text = str(next(fast.graphs()).graph)
    rows = 3 * WIDTH if x.engine.device.kind == "cpu" else WIDTH  # A GPU's product takes Q, K and V as three views.
    assert f"uint4x2[{rows}, 2, 16]" in text and "rms_norm" in text


def test_a_file_that_counts_up_to_its_caches_length_is_planned_a_few_times():
    text = """(float[1, 2, P, 4] k, float[1, 2, 1, 4] x) => (float[1, 2, ?, 4] y)
        <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] last = {1}> {
        s = Shape (k) n = Gather (s, two) r = Range (zero, n, one) f = Cast <to = 1> (r) column = Unsqueeze (f, last)
        moved = Add (k, column) y = Concat <axis = 2> (moved, x) }"""
    feeds = [{"k": np.ones((1, 2, n, 4), np.float32), "x": np.ones((1, 2, 1, 4), np.float32)} for n in range(40)]
    assert len(list(compare(proto(text), *feeds).graphs())) <= 3
