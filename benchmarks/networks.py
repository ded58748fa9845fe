"""Well-known networks, written once for PyTorch and for Pumice.

Each function takes `nn`, which is `torch.nn` or `pm.nn`, and those that join tensors take `concat` too, which is
`torch.cat` or `pm.concat`. Both libraries give the same `state_dict` names: torchvision's for the classifiers, and
Real-ESRGAN's for RRDB.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

    import pumice as pm

    Tensor = TypeVar("Tensor", torch.Tensor, pm.Matrix)


def _resnet(nn, depths, bottleneck, classes):
    class Block(nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            outputs = 4 * width if bottleneck else width
            layers = [(inputs, width, 3, stride), (width, width, 3, 1)]
            if bottleneck:
                layers = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
            for number, (a, b, kernel, step) in enumerate(layers, 1):
                self.add_module(f"conv{number}", nn.Conv2d(a, b, kernel, step, kernel // 2, bias=False))
                self.add_module(f"bn{number}", nn.BatchNorm2d(b))
            self.relu = nn.ReLU(inplace=True)
            self.downsample = None
            if stride != 1 or inputs != outputs:
                shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
                self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

        def forward(self, x):
            y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
            if bottleneck:
                y = self.bn3(self.conv3(self.relu(y)))
            return self.relu(y + (x if self.downsample is None else self.downsample(x)))

    class ResNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
            self.bn1 = nn.BatchNorm2d(64)
            self.relu = nn.ReLU(inplace=True)
            self.maxpool = nn.MaxPool2d(3, 2, 1)
            channels = 64
            for stage, depth in enumerate(depths):
                blocks, width = [], 64 << stage
                for number in range(depth):
                    blocks.append(Block(channels, width, 2 if stage and not number else 1))
                    channels = 4 * width if bottleneck else width
                self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            self.avgpool = nn.AdaptiveAvgPool2d(1)
            self.fc = nn.Linear(channels, classes)

        def forward(self, x):
            x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
            x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
            return self.fc(self.avgpool(x).flatten(1))

    return ResNet()


def resnet18(nn, classes=1000):
    return _resnet(nn, (2, 2, 2, 2), False, classes)


def resnet50(nn, classes=1000):
    return _resnet(nn, (3, 4, 6, 3), True, classes)


def mobilenet_v2(nn, classes=1000):
    def activated(inputs, outputs, kernel, stride=1, groups=1):
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True))

    class InvertedResidual(nn.Module):
        def __init__(self, inputs, outputs, stride, expansion):
            super().__init__()
            hidden = inputs * expansion
            self.adds = stride == 1 and inputs == outputs
            self.conv = nn.Sequential(
                *([activated(inputs, hidden, 1)] if expansion > 1 else []),
                activated(hidden, hidden, 3, stride, hidden),
                nn.Conv2d(hidden, outputs, 1, bias=False),
                nn.BatchNorm2d(outputs),
            )

        def forward(self, x):
            return x + self.conv(x) if self.adds else self.conv(x)

    class MobileNetV2(nn.Module):
        def __init__(self):
            super().__init__()
            layers, channels = [activated(3, 32, 3, 2)], 32
            stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
            for stage, (width, depth, stride) in enumerate(stages):
                for number in range(depth):
                    layers.append(InvertedResidual(channels, width, 1 if number else stride, 6 if stage else 1))
                    channels = width
            self.features = nn.Sequential(*layers, activated(channels, 1280, 1))
            self.avgpool = nn.AdaptiveAvgPool2d(1)
            self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, classes))

        def forward(self, x):
            return self.classifier(self.avgpool(self.features(x)).flatten(1))

    return MobileNetV2()


def unet(nn, concat):
    """Four levels of 32 to 256 channels. Height and width must be multiples of 8."""

    def block(a, b):
        first, second = nn.Conv2d(a, b, 3, padding=1), nn.Conv2d(b, b, 3, padding=1)
        return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList(block(a, b) for a, b in ((3, 32), (32, 64), (64, 128), (128, 256)))
            self.up = nn.ModuleList(block(3 * width, width) for width in (128, 64, 32))
            self.out = nn.Conv2d(32, 3, 1)
            self.pool = nn.MaxPool2d(2)
            self.enlarge = nn.Upsample(scale_factor=2.0, mode="bilinear")

        def forward(self, x):
            skips = []
            *levels, bottom = self.down
            for down in levels:
                skips.append(down(x))
                x = self.pool(skips[-1])
            x = bottom(x)
            for up in self.up:
                x = up(concat([self.enlarge(x), skips.pop()], 1))
            return self.out(x)

    return UNet()


def rrdb(nn, concat, blocks=23, width=64, growth=32):
    """ESRGAN's generator, which enlarges four times."""

    def conv(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    class DenseBlock(nn.Module):
        def __init__(self):
            super().__init__()
            for number in range(5):
                self.add_module(f"conv{number + 1}", conv(width + number * growth, growth if number < 4 else width))
            self.lrelu = nn.LeakyReLU(0.2, inplace=True)

        def forward(self, x):
            seen = [x, self.lrelu(self.conv1(x))]
            for layer in (self.conv2, self.conv3, self.conv4):
                seen.append(self.lrelu(layer(concat(seen, 1))))
            return self.conv5(concat(seen, 1)) * 0.2 + x

    class RRDB(nn.Module):
        def __init__(self):
            super().__init__()
            self.rdb1, self.rdb2, self.rdb3 = DenseBlock(), DenseBlock(), DenseBlock()

        def forward(self, x):
            return self.rdb3(self.rdb2(self.rdb1(x))) * 0.2 + x

    class RRDBNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv_first = conv(3, width)
            self.body = nn.Sequential(*(RRDB() for _ in range(blocks)))
            self.conv_body, self.conv_up1, self.conv_up2, self.conv_hr = (conv(width, width) for _ in range(4))
            self.conv_last = conv(width, 3)
            self.enlarge = nn.Upsample(scale_factor=2.0, mode="nearest")
            self.lrelu = nn.LeakyReLU(0.2, inplace=True)

        def forward(self, x):
            x = self.conv_first(x)
            x = x + self.conv_body(self.body(x))
            for layer in (self.conv_up1, self.conv_up2):
                x = self.lrelu(layer(self.enlarge(x)))
            return self.conv_last(self.lrelu(self.conv_hr(x)))

    return RRDBNet()


def vit(
    nn: ModuleType,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    blocks: int = 12,
    width: int = 768,
    heads: int = 12,
    classes: int = 1000,
) -> torch.nn.Module | pm.nn.Module:
    """ViT-B/16 with the mean of its tokens in place of a class token. `attend` is scaled_dot_product_attention."""

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

        def forward(self, x: Tensor) -> Tensor:
            q, k, v = self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
            x = x + self.proj(attend(q, k, v).transpose(1, 2).reshape(x.shape))
            return x + self.mlp(self.norm2(x))

    class ViT(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.patches, self.places = nn.Conv2d(3, width, 16, 16), nn.Embedding(196, width)
            self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)

        def forward(self, x: Tensor) -> Tensor:
            x = self.patches(x).flatten(2).transpose(1, 2)
            return self.head(self.norm(self.blocks(x + self.places.weight[: x.shape[1]])).mean(1))

    return ViT()
