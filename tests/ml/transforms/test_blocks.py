"""A transformer block is a few dispatches on a GPU, however it was written and exported."""

import numpy as np
import pytest
import torch
import zoo
from graphs import large_gpu, launches
from torch import nn

import helpers
import pumice as pm
from pumice.engine.ir.spec import Spec
from pumice.engine.lowering.plan import make_plan
from pumice.ml.transforms.pipeline import optimize
from pumice.ml.transforms.tracer import MatrixTracer

pytestmark = pytest.mark.host
WIDTH, HEADS, SIDE, WINDOW = 32, 2, 4, 2
F = nn.functional


def split(x):
    return x.view(*x.shape[:2], -1, WIDTH // HEADS).transpose(1, 2)


class Block(nn.Module):
    """As timm writes it, with a layer scale."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.q, self.k, self.v = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.scale = nn.Parameter(torch.rand(WIDTH))

    def heads(self, x):
        return self.qkv(x).reshape(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind(0)

    def attend(self, x):
        return F.scaled_dot_product_attention(*self.heads(x))

    def mix(self, x):
        return self.out(self.attend(x).transpose(1, 2).reshape(x.shape))

    def forward(self, x):
        x = x + self.mix(self.first(x)) * self.scale
        return x + self.mlp(self.second(x))


class Separate(Block):
    """As transformers writes Whisper's: three projections, one with no bias, and a scale before the heads are split."""

    def attend(self, x):
        q, k, v = (split(one).contiguous() for one in (self.q(x) * 0.25, self.k(x), self.v(x)))
        return F.scaled_dot_product_attention(q, k, v, scale=1.0)


class SpelledOut(Block):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(HEADS, SIDE**2, SIDE**2))

    def attend(self, x):
        scores = split(self.q(x)) @ split(self.k(x)).transpose(2, 3) / 4 + self.bias
        return F.dropout(scores.softmax(-1, dtype=torch.float32).to(x.dtype), training=False) @ split(self.v(x))


class Windowed(Block):
    """As timm writes Swin's with shifted windows."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(1, HEADS, WINDOW**2, WINDOW**2))
        self.register_buffer("mask", -100.0 * (torch.rand((SIDE // WINDOW) ** 2, WINDOW**2, WINDOW**2) > 0.7))

    def attend(self, x):
        q, k, v = self.heads(x)
        scores = (q * 0.25) @ k.transpose(-2, -1) + self.bias
        masked = scores.view(-1, len(self.mask), *scores.shape[1:]) + self.mask[None, :, None]
        return masked.view(scores.shape).softmax(-1) @ v

    def mix(self, x):
        count, image = SIDE // WINDOW, x.view(-1, SIDE, SIDE, WIDTH).roll((-1, -1), (1, 2))
        windows = image.view(-1, count, WINDOW, count, WINDOW, WIDTH).transpose(2, 3).reshape(-1, WINDOW**2, WIDTH)
        mixed = super().mix(windows).view(-1, count, count, WINDOW, WINDOW, WIDTH).transpose(2, 3)
        return mixed.reshape(image.shape).roll((1, 1), (1, 2)).view(x.shape)


class Llama(Block):
    """With one head of keys, rotary embeddings and a gate."""

    def __init__(self):
        super().__init__()
        sizes = {"k": (WIDTH, 16), "v": (WIDTH, 16), "gate": (WIDTH, 64), "up": (WIDTH, 64), "down": (64, WIDTH)}
        for name, size in sizes.items():
            self.add_module(name, nn.Linear(*size, bias=False))
        self.register_buffer("cos", torch.randn(SIDE**2, 16))
        self.register_buffer("sin", torch.randn(SIDE**2, 16))

    def norm(self, x):
        return self.scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    def turn(self, x):
        return x * self.cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * self.sin

    def attend(self, x):
        q, k, v = (split(layer(x)) for layer in (self.q, self.k, self.v))
        q, k = self.turn(q), self.turn(k)
        k, v = (one[:, :, None].expand(-1, -1, HEADS, -1, -1).reshape(q.shape) for one in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def forward(self, x):
        x = x + self.mix(self.norm(x))
        return x + self.down(F.silu(self.gate(normed := self.norm(x))) * self.up(normed))


class PartlyTurned(Llama):
    """As transformers writes GPT-NeoX's rotary embedding."""

    def turn(self, x):
        part, cos, sin = x[..., :8], self.cos[:, :8], self.sin[:, :8]
        return torch.cat([part * cos + torch.cat([-part[..., 4:], part[..., :4]], -1) * sin, x[..., 8:]], -1)


class TurnedInPairs(Llama):
    """As many small programs write it, with one angle for each pair."""

    def turn(self, x):
        (a, b), cos, sin = x.reshape(*x.shape[:-1], 8, 2).unbind(-1), self.cos[:, :8], self.sin[:, :8]
        return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(3)


class WithClassToken(Llama):
    """As timm writes it: neighbours are pairs, the first token is not turned, and one layer gives value and gate."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 128)

    def turn(self, x):
        patches = x[:, :, 1:]
        swapped = torch.stack([-patches[..., 1::2], patches[..., ::2]], -1).reshape(patches.shape)
        return torch.cat([x[:, :, :1], patches * self.cos[1:] + swapped * self.sin[1:]], 2).type_as(x)

    def attend(self, x):
        q, k, v = self.heads(x)
        return F.scaled_dot_product_attention(self.turn(q), self.turn(k), v)

    def forward(self, x):
        x = x + self.mix(self.first(x))
        gate, value = self.up(self.second(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


def encoder_layer():
    return nn.Sequential(nn.TransformerEncoderLayer(WIDTH, HEADS, 64, 0.0, batch_first=True, norm_first=True))


def dispatches(graph):
    """The kernels that a large GPU would run for each node of an optimized graph."""
    (region,) = graph.nodes
    plans = (
        make_plan(large_gpu(), node.contract, [x.spec for x in node.inputs]) for node in region.contract.graph.nodes
    )
    return [(plan.label, name) for plan in plans for name in helpers.kernels_of(plan)]


MOST = {Block: 7, Separate: 7, SpelledOut: 7, Windowed: 8, encoder_layer: 8, Llama: 8}
MOST |= {PartlyTurned: 8, TurnedInPairs: 8, WithClassToken: 8}
CASES = [(make, "torchscript") for make in MOST]
CASES += [case for way in ("from_torch", "dynamo") for case in helpers.some([(make, way) for make in MOST], 2)]


@pytest.mark.parametrize(("make", "way"), CASES)
def test_an_imported_block(make, way, tmp_path):
    block, x = zoo.seeded(make), zoo.images(2, SIDE**2, WIDTH)
    if way != "from_torch":
        path = zoo.export(block, x, tmp_path / "block.onnx", way == "dynamo", (), None if way == "dynamo" else 14)
    for dtype in helpers.present("float32", "float16"):
        model = pm.from_torch(block, torch.tensor(x), dtype=dtype) if way == "from_torch" else pm.load_onnx(path, dtype)
        with pm.no_grad():
            helpers.assert_close(model(pm.matrix(x)), block(torch.tensor(x)), helpers.TOLERANCE[dtype])
        found = dispatches(list(model.graphs())[-1].graph)
        assert len(found) <= MOST[make], found


@pytest.mark.parametrize("dtype", helpers.present("float32", "float16"))
@pytest.mark.parametrize(
    ("batch", "tokens", "width"), [(1, 197, 768), (1, 128, 768), (1, 1370, 384), (1, 1500, 384), (32, 197, 768)]
)
def test_a_block_of_pm_nn_at_a_real_size(batch, tokens, width, dtype):
    layer = pm.nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, "gelu", 1e-5, True, True, dtype=dtype)
    with pm.no_grad(), MatrixTracer().active() as tracer:
        x = pm.Matrix(tracer.input(pm.default_engine(), Spec.dense((batch, tokens, width), np.dtype(dtype))))
        graph = tracer.graph([layer.eval()(x)._view])
    assert len(found := dispatches(optimize(graph))) <= 8, found


def test_a_post_norm_block_is_seven_launches():
    layer = pm.nn.TransformerEncoderLayer(WIDTH, HEADS, 64, 0.0, batch_first=True).eval()
    fast, x = pm.capture(layer), pm.randn((2, 10, WIDTH))
    with pm.no_grad():
        helpers.assert_close(fast(x), layer(x).numpy())
    assert len(launches(fast)) == 7
