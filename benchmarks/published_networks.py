"""Networks as timm, torchvision and transformers define them, with seeded weights.

No kernel, rule or pass is tuned on the networks in HELD_OUT, so their figures show what a user's own can expect.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

TRANSFORMER, CONVOLUTIONAL = "transformer", "convolutional"


class Network(NamedTuple):
    family: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # one of two axes and under 1,000 elements holds token ids


class FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.model(x)
        return next(iter(y.values())) if isinstance(y, Mapping) else y


class VideoUpscaler(nn.Module):
    """The compact network of Real-ESRGAN's video models (Wang et al., 2021), at a scale of 2."""

    def __init__(self) -> None:
        super().__init__()
        layers = [layer for width in (3, *[64] * 16) for layer in (nn.Conv2d(width, 64, 3, padding=1), nn.PReLU(64))]
        self.body = nn.Sequential(*layers, nn.Conv2d(64, 12, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + nn.functional.interpolate(x, scale_factor=2.0)


def _transformers(kind: str, **settings: Any) -> nn.Module:
    import transformers

    model = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**settings))
    return model.encoder if kind == "Whisper" else model


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def _torchvision(name: str, **settings: Any) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, **settings)


def _image_decoder() -> nn.Module:
    from transformers.models.janus import JanusVQVAEConfig, modeling_janus

    return modeling_janus.JanusVQVAEDecoder(JanusVQVAEConfig())


def _image(side: int = 224, batch: int = 1) -> tuple[int, ...]:
    return batch, 3, side, side


_of = functools.partial
_SMALL_VIT = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
TUNED_ON = {
    "ViT-B/16": Network(TRANSFORMER, _of(_transformers, "ViT"), _image()),
    "ViT-B/16, batch 32": Network(TRANSFORMER, _of(_transformers, "ViT"), _image(batch=32)),
    "DINOv2-S, 1,370 tokens": Network(TRANSFORMER, _of(_transformers, "Dinov2", **_SMALL_VIT), _image(518)),
    "Swin-T": Network(TRANSFORMER, _of(_transformers, "Swin"), _image()),
    "BERT-base, 128 tokens": Network(TRANSFORMER, _of(_transformers, "Bert"), (1, 128)),
    "Whisper-tiny's encoder": Network(TRANSFORMER, _of(_transformers, "Whisper"), (1, 80, 3000)),
    "wav2vec2-base, 4 s": Network(TRANSFORMER, _of(_transformers, "Wav2Vec2"), (1, 64_000)),
    "ConvNeXt-T": Network(CONVOLUTIONAL, _of(_transformers, "ConvNext"), _image()),
    "RegNetY-4GF": Network(CONVOLUTIONAL, _of(_transformers, "RegNet"), _image()),
    "MobileViT-S": Network(CONVOLUTIONAL, _of(_transformers, "MobileViT"), _image(256)),
    "DenseNet-121": Network(CONVOLUTIONAL, _of(_torchvision, "densenet121"), _image()),
    "EfficientNet-B0": Network(CONVOLUTIONAL, _of(_timm, "efficientnet_b0"), _image()),
    "DeepLabV3-ResNet-50, 512²": Network(
        CONVOLUTIONAL, _of(_torchvision, "deeplabv3_resnet50", weights_backbone=None), _image(512)
    ),
    "Janus's image decoder, 256²": Network(CONVOLUTIONAL, _image_decoder, (1, 256, 16, 16)),
    "Video upscaler, 540p": Network(CONVOLUTIONAL, VideoUpscaler, (1, 3, 540, 960)),
}
HELD_OUT = {
    "DeiT III-S, 577 tokens": Network(TRANSFORMER, _of(_timm, "deit3_small_patch16_384"), _image(384)),
    "EVA-02-S": Network(TRANSFORMER, _of(_timm, "eva02_small_patch14_224"), _image()),
    "Twins-SVT-S": Network(TRANSFORMER, _of(_timm, "twins_svt_small"), _image()),
    "ELECTRA-small, 384 tokens": Network(TRANSFORMER, _of(_transformers, "Electra"), (1, 384)),
    "Inception-v3": Network(CONVOLUTIONAL, _of(_timm, "inception_v3"), _image(299)),
    "SE-ResNeXt-50": Network(CONVOLUTIONAL, _of(_timm, "seresnext50_32x4d"), _image()),
    "LR-ASPP MobileNetV3, 512²": Network(
        CONVOLUTIONAL, _of(_torchvision, "lraspp_mobilenet_v3_large", weights_backbone=None), _image(512)
    ),
    "ResNetV2-50 with group norm": Network(CONVOLUTIONAL, _of(_timm, "resnetv2_50d_gn"), _image()),
}
NETWORKS = TUNED_ON | HELD_OUT


@torch.no_grad()
def seeded(name: str) -> tuple[nn.Module, torch.Tensor]:
    """A network in eval mode, and an input for it."""
    torch.manual_seed(0)
    _, build, shape = NETWORKS[name]
    model = FirstResult(build()).eval()
    x = torch.randint(1000, shape) if len(shape) == 2 and shape[1] < 1000 else torch.randn(shape)
    for norm in model.modules():  # Some libraries start a block's last norm at zero, which would hide its errors.
        if isinstance(norm, nn.BatchNorm2d | nn.GroupNorm) and not norm.weight.any():
            norm.weight.fill_(0.25)
    if norms := [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]:
        for norm in norms:  # Statistics from noise keep the activations in float16's range.
            norm.momentum = 1.0
            norm.train()
        model(torch.randn(4, shape[1], 224, 224))
    return model.eval(), x
