"""Train a small U-Net to take noise out of photos, and try it on a photo that it has not seen.

pip install scikit-image
python examples/denoise.py [--half] [--steps 300] [-o denoised.png]
"""

import argparse
import math

import numpy as np
from PIL import Image

import pumice as pm
from pumice import nn

SIGMA, BATCH, CROP, RATE = 25 / 255, 8, 32, 5e-3


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.LeakyReLU(0.1))


class UNet(nn.Module):
    """Finds the noise, and subtracts it. Height and width must be multiples of 4."""

    def __init__(self, width=16):
        super().__init__()
        self.down1, self.down2, self.bottom = block(3, width), block(width, width), block(width, 2 * width)
        self.widen = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.up2, self.up1 = block(2 * width, width), block(2 * width, width)
        self.out = nn.Conv2d(width, 3, 1)

    def forward(self, noisy):
        fine = self.down1((4 * (noisy - 0.5)).astype(self.out.weight.dtype))
        middle = self.down2(pm.max_pool2d(fine, 2))
        x = self.bottom(pm.avg_pool2d(middle, 2))
        x = self.up2(pm.concat([self.widen(x), middle], axis=1))
        x = self.up1(pm.concat([pm.upsample2d(x, 2, "bilinear"), fine], axis=1))
        return noisy - self.out(x) / 4  # float32, even from a float16 model


def batches(photos, steps):
    """Pairs of noisy and clean crops, [N, 3, H, W]."""
    random = np.random.default_rng(0)
    for _ in range(steps):
        crops = []
        for number in random.integers(len(photos), size=BATCH):
            top, left = (random.integers(side - CROP + 1) for side in photos[number].shape[:2])
            crops.append(photos[number][top : top + CROP, left : left + CROP])
        clean = pm.matrix(np.stack(crops)).permute(0, 3, 1, 2) / 255
        yield clean + SIGMA * pm.randn(clean.shape), clean


def train(model, pairs, steps):
    """Yields the loss of each step."""
    optimizer = pm.optim.AdamW(model.parameters(), RATE)
    schedule = pm.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    scaler = pm.optim.GradScaler(enabled=model.out.weight.dtype == "float16")

    @pm.capture
    def step(noisy, clean):
        optimizer.zero_grad()
        loss = pm.mse_loss(model(noisy), clean)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    for noisy, clean in pairs:
        yield step(noisy, clean)
        schedule.step()


def psnr(x, clean):
    return -10 * math.log10(pm.mse_loss(pm.clamp(x, 0, 1), clean).item())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--half", action="store_true", help="mixed precision: float16 with float32 master weights")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("-o", "--output", help="write the noisy and the denoised photo side by side")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")
    from skimage import data

    pm.manual_seed(0)
    model = UNet().half() if options.half else UNet()
    pairs = batches([data.astronaut(), data.coffee(), data.rocket()], options.steps)
    for step, loss in enumerate(train(model, pairs, options.steps), 1):
        if step % 50 == 0:
            print(f"step {step}: loss {loss:.5f}")

    clean = pm.matrix(data.chelsea()[:300, :448]).permute(2, 0, 1)[None] / 255
    noisy = clean + SIGMA * pm.randn(clean.shape)
    with pm.no_grad():
        denoised = model.eval()(noisy)
    print(f"unseen photo: {psnr(noisy, clean):.1f} dB noisy, {psnr(denoised, clean):.1f} dB denoised")
    if options.output:
        both = pm.clamp(pm.concat([noisy, denoised], axis=3), 0, 1)[0].permute(1, 2, 0)
        Image.fromarray((both * 255 + 0.5).astype("uint8").numpy()).save(options.output)


if __name__ == "__main__":
    main()
