"""Well-known architectures in PyTorch, with seeded weights, at full size or small, and their export to ONNX."""

import contextlib
import io
import logging
import warnings

import numpy as np
import onnxruntime
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import networks


def conv_norm(a, b, kernel=1, stride=1, groups=1, activation=nn.SiLU):
    return nn.Sequential(
        nn.Conv2d(a, b, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(b), activation()
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gate(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x)


def inverted_block(a, wide, b, kernel, stride, squeezed, activation, gate):
    layers = [conv_norm(a, wide, activation=activation)] * (wide != a)
    layers.append(conv_norm(wide, wide, kernel, stride, wide, activation))
    if squeezed:
        inner = nn.ReLU if gate is nn.Hardsigmoid else nn.SiLU
        squeeze = nn.Conv2d(wide, squeezed, 1), inner(), nn.Conv2d(squeezed, wide, 1)
        layers.append(Gate(nn.AdaptiveAvgPool2d(1), *squeeze, gate()))
    return (Residual if a == b and stride == 1 else nn.Sequential)(*layers, conv_norm(wide, b, activation=nn.Identity))


def pooled():
    return nn.AdaptiveAvgPool2d(1), nn.Flatten()


def mobilenet_v3(small):
    """The large variant. Each block: kernel, inner and outer channels, squeeze, hardswish, stride."""
    blocks = [
        (3, 16, 16, 0, 0, 1), (3, 64, 24, 0, 0, 2), (3, 72, 24, 0, 0, 1), (5, 72, 40, 24, 0, 2), (5, 120, 40, 32, 0, 1),
        (5, 120, 40, 32, 0, 1), (3, 240, 80, 0, 1, 2), (3, 200, 80, 0, 1, 1), (3, 184, 80, 0, 1, 1),
        (3, 184, 80, 0, 1, 1), (3, 480, 112, 120, 1, 1), (3, 672, 112, 168, 1, 1), (5, 672, 160, 168, 1, 2),
        (5, 960, 160, 240, 1, 1), (5, 960, 160, 240, 1, 1),
    ]  # fmt: skip
    layers, a = [conv_norm(3, 16, 3, 2, activation=nn.Hardswish)], 16
    for kernel, wide, b, squeezed, hard, stride in [(5, 32, 16, 8, 1, 1)] if small else blocks:
        layers.append(
            inverted_block(a, wide, b, kernel, stride, squeezed, [nn.ReLU, nn.Hardswish][hard], nn.Hardsigmoid)
        )
        a = b
    head = nn.Linear(6 * a, 8 * a), nn.Hardswish(), nn.Dropout(0.2), nn.Linear(8 * a, 1000)
    return nn.Sequential(*layers, conv_norm(a, 6 * a, activation=nn.Hardswish), *pooled(), *head)


def efficientnet_b0(small):
    """Each stage: expansion, channels, blocks, stride, kernel."""
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3), (6, 112, 3, 1, 5)]
    stages += [(6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]
    layers, a = [conv_norm(3, 32, 3, 2)], 32
    for expansion, b, count, stride, kernel in stages[:1] if small else stages:
        for i in range(count):
            layers.append(inverted_block(a, a * expansion, b, kernel, 1 if i else stride, a // 4, nn.SiLU, nn.Sigmoid))
            a = b
    return nn.Sequential(*layers, conv_norm(a, 4 * a), *pooled(), nn.Linear(4 * a, 1000))


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Scale(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gamma = nn.Parameter(torch.rand(channels, 1, 1))

    def forward(self, x):
        return self.gamma * x


def convnext_tiny(small):
    layers, a = [], 3
    for b, count in [(16, 1), (32, 1)] if small else [(96, 3), (192, 3), (384, 9), (768, 3)]:
        stem = nn.Conv2d(3, b, 4, 4), ChannelsLast(nn.LayerNorm(b, 1e-6))
        layers += stem if a == 3 else [ChannelsLast(nn.LayerNorm(a, 1e-6)), nn.Conv2d(a, b, 2, 2)]
        for _ in range(count):
            mixer = ChannelsLast(nn.LayerNorm(b, 1e-6), nn.Linear(b, 4 * b), nn.GELU(), nn.Linear(4 * b, b))
            layers.append(Residual(nn.Conv2d(b, b, 7, padding=3, groups=b), mixer, Scale(b)))
        a = b
    return nn.Sequential(*layers, *pooled(), nn.LayerNorm(a, 1e-6), nn.Linear(a, 1000))


class UNet(nn.Module):
    """Takes any size: what comes up is padded to the size of what is skipped across."""

    def __init__(self, small):
        super().__init__()
        widths = [8, 16] if small else [64, 128, 256, 512, 1024]

        def twice(a, b):
            return nn.Sequential(conv_norm(a, b, 3, activation=nn.ReLU), conv_norm(b, b, 3, activation=nn.ReLU))

        self.down = nn.ModuleList(map(twice, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(twice(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, up in zip(self.grow, self.up, strict=True):
            x, skip = grow(x), skips.pop()
            x = up(torch.cat([skip, F.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))], 1))
        return self.head(x)


def esrgan(small):
    return networks.rrdb(nn, torch.cat, 1, 8, 4) if small else networks.rrdb(nn, torch.cat)


class CrossStage(nn.Module):
    def __init__(self, a, b, count, kind=nn.Sequential):
        super().__init__()
        half = b // 2
        self.first, self.last = conv_norm(a, b), conv_norm((2 + count) * half, b)
        self.blocks = nn.ModuleList(kind(conv_norm(half, half, 3), conv_norm(half, half, 3)) for _ in range(count))

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """YOLOv8n's shape: three scales, and boxes decoded from distributions over 16 distances."""

    def __init__(self, small):
        super().__init__()
        w, self.classes = (4, 4) if small else (16, 80)

        def stage(a, count):
            return nn.Sequential(conv_norm(a, 2 * a, 3, 2), CrossStage(2 * a, 2 * a, count, Residual))

        def head(a, inner, b):
            return nn.Sequential(conv_norm(a, inner, 3), conv_norm(inner, inner, 3), nn.Conv2d(inner, b, 1))

        self.fine = nn.Sequential(conv_norm(3, w, 3, 2), stage(w, 1), stage(2 * w, 2))
        self.middle, self.coarse = stage(4 * w, 2), nn.Sequential(stage(8 * w, 1), conv_norm(16 * w, 8 * w))
        self.pyramid = conv_norm(32 * w, 16 * w)
        self.mix = nn.ModuleList(CrossStage(a * w, b * w, 1) for a, b in ((24, 8), (12, 4), (12, 8), (24, 16)))
        self.shrink = nn.ModuleList(conv_norm(n * w, n * w, 3, 2) for n in (4, 8))
        self.boxes = nn.ModuleList(head(n * w, 4 * w, 64) for n in (4, 8, 16))
        self.scores = nn.ModuleList(head(n * w, self.classes, self.classes) for n in (4, 8, 16))

    def forward(self, x):
        fine = self.fine(x)
        middle = self.middle(fine)
        pools = [self.coarse(middle)]
        for _ in range(3):
            pools.append(F.max_pool2d(pools[-1], 5, 1, 2))
        coarse = self.pyramid(torch.cat(pools, 1))
        middle = self.mix[0](torch.cat([F.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.mix[1](torch.cat([F.interpolate(middle, scale_factor=2), fine], 1))
        middle = self.mix[2](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.mix[3](torch.cat([self.shrink[1](middle), coarse], 1))
        raw, centres, strides = [], [], []
        for y, boxes, scores, stride in zip((fine, middle, coarse), self.boxes, self.scores, (8, 16, 32), strict=True):
            raw.append(torch.cat([boxes(y), scores(y)], 1).flatten(2))
            rows, columns = torch.meshgrid(*(torch.arange(n, dtype=y.dtype) + 0.5 for n in y.shape[2:]), indexing="ij")
            centres.append(torch.stack([columns, rows]).flatten(1))
            strides.append(torch.full_like(centres[-1][:1], stride))
        spread, logits = torch.cat(raw, 2).split([64, self.classes], 1)
        spread = spread.reshape(x.shape[0], 4, 16, -1).transpose(1, 2).softmax(1)
        before, after = F.conv2d(spread, torch.arange(16.0).reshape(1, 16, 1, 1))[:, 0].chunk(2, 1)
        box = torch.cat([torch.cat(centres, 1) + (after - before) / 2, before + after], 1)
        return box * torch.cat(strides, 1), logits.sigmoid()


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.into, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.into(x).reshape(x.shape[0], x.shape[1], 3, 2, -1).permute(2, 0, 3, 1, 4).unbind(0)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class SmallViT(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, width, 8, 8), nn.Parameter(torch.randn(1, 1, width))
        mixer = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.block = nn.Sequential(
            Residual(nn.LayerNorm(width), Attention(width)), Residual(nn.LayerNorm(width), *mixer)
        )

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2)
        return self.block(torch.cat([self.token.expand(x.shape[0], -1, -1), tokens], 1))[:, 0]


SEEDED = {
    "mobilenet-v3": mobilenet_v3,
    "efficientnet-b0": efficientnet_b0,
    "convnext-tiny": convnext_tiny,
    "u-net": UNet,
    "esrgan": esrgan,
    "yolov8n": Detector,
}


def seeded(make, *arguments):
    """Batch norms are given the statistics of a batch, so that the signal neither dies nor grows with depth."""
    torch.manual_seed(0)
    model = make(*arguments)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1
    if norms:
        with torch.no_grad():
            model(torch.randn(4, 3, 128, 128))
    return model.eval()


def export(model, example, path, dynamo, dynamic=(0, 2, 3), opset=None):
    """With either of PyTorch's exporters. The newer one puts the weights in an external data file."""
    names = {axis: f"size{axis}" for axis in dynamic}
    shapes = (dict.fromkeys(names, torch.export.Dim.DYNAMIC),)
    options = {"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": {"x": names}}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        example = torch.from_numpy(example)
        torch.onnx.export(
            model, (example,), str(path), input_names=["x"], dynamo=dynamo, opset_version=opset, **options
        )
    return path


def session(source):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    source = source if isinstance(source, bytes) else str(source)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def error_of(got, want):
    """The largest difference among the outputs, as a share of each output's scale."""
    assert [(y.shape, y.dtype) for y in got] == [(y.shape, y.dtype) for y in want]
    pairs = [(a.astype(np.float64), b.astype(np.float64)) for a, b in zip(got, want, strict=True)]
    return float(np.max([np.abs(a - b).max(initial=0) / (np.abs(b).max(initial=0) or 1) for a, b in pairs]))


def images(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def minilm():
    """The path, and a padded batch of made-up tokens."""
    from huggingface_hub import hf_hub_download

    mask = (np.arange(12) < np.array([[12], [7], [3]])).astype(np.int64)
    tokens = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
    feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feed


def piper():
    """The path, and the phonemes of "hello", with no noise."""
    from huggingface_hub import hf_hub_download

    ids = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    feed = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)}
    return hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), feed


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
