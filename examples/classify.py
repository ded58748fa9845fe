"""Name what is in a photo, with ResNet-18 and timm's ImageNet weights.

pip install huggingface_hub
python examples/classify.py photo.jpg [--half]
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import pumice as pm
from pumice import nn

WEIGHTS = "timm/resnet18.a1_in1k", "model.safetensors"
LABELS = "microsoft/resnet-50", "config.json"  # timm's repository does not name the classes
SIDE, CROP_SHARE = 224, 0.95
MEAN, SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = pm.relu(self.bn1(self.conv1(x)))
        return pm.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64, 1), Block(64, 64, 1))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128, 1))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256, 1))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512, 1))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = pm.max_pool2d(pm.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def prepare(image):
    """The centre of a Pillow image as [1, 3, 224, 224], scaled as the weights expect."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    side = max(round(min(image.size) * CROP_SHARE), 1)
    top, left = (image.height - side) // 2, (image.width - side) // 2
    pixels = pm.matrix(image.convert("RGB"))[top : top + side, left : left + side].permute(2, 0, 1)[None] / 255
    x = pm.interpolate(pixels, (SIDE, SIDE), mode="bicubic", antialias=True)
    return (x - pm.matrix(MEAN).reshape(3, 1, 1)) / pm.matrix(SPREAD).reshape(3, 1, 1)


def classify(x, dtype):
    """The logits."""
    model = ResNet18().astype(dtype).eval()
    model.load_state_dict(pm.load_weights(hf_hub_download(*WEIGHTS)))
    with pm.no_grad():
        return pm.capture(model)(x.astype(dtype))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", help="default: scikit-image's cat")
    parser.add_argument("--half", action="store_true", help="run in float16")
    options = parser.parse_args(argv)
    try:
        if options.photo is None:
            from skimage import data

            x = prepare(Image.fromarray(data.chelsea()))
        else:
            with Image.open(options.photo) as image:
                x = prepare(image)
    except (OSError, ImportError) as error:
        parser.exit(2, f"cannot read the photo: {error}\n")

    logits = classify(x, "float16" if options.half else "float32")
    chances = pm.softmax(logits.astype("float32")).numpy()[0]
    names = json.loads(Path(hf_hub_download(*LABELS)).read_text(encoding="utf-8"))["id2label"]
    for index in np.argsort(-chances)[:5]:
        print(f"{chances[index]:6.1%}  {names[str(index)]}")


if __name__ == "__main__":
    main()
