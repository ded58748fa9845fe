"""A photo's noise and compression are found from its pixels."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from pumice.photos import from_pillow, read_photo, to_pillow
from pumice.upscaling.degradation import Compression, Degradation, estimate

data = pytest.importorskip("skimage.data")
pytestmark = pytest.mark.host


def sample(name="coffee"):
    image = Image.fromarray(getattr(data, name)())
    return image.resize((image.width // 4 * 2, image.height // 4 * 2), Image.Resampling.BICUBIC)


def found(image, *more):
    halved = image.resize((image.width // 2, image.height // 2), Image.Resampling.BICUBIC)
    return estimate(from_pillow(image)[None], from_pillow(halved)[None], *more)


@pytest.mark.parametrize("name", ["astronaut", "chelsea", "camera", "grass", "gravel", "checkerboard", "text"])
def test_a_clean_photo_has_none(name):
    assert found(sample(name)) == Degradation()


@pytest.mark.parametrize(("quality", "subsampling"), [(20, 2), (75, 0), (75, 2), (95, 2)])
def test_jpeg_is_found_even_after_cropping_and_turning(quality, subsampling):
    sample().save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
    image = Image.open(file).crop((3, 5, 290, 190)).transpose(Image.Transpose.ROTATE_180)
    assert found(image).compression == Compression("JPEG", pytest.approx(quality, abs=1), subsampling == 2)


@pytest.mark.parametrize("level", [4, 16])
def test_noise_is_found_inside_a_plain_border(level):
    planes = from_pillow(sample())
    planes = planes + np.random.default_rng(7).normal(0, level / 255, planes.shape)
    got = found(to_pillow(np.pad(planes, ((0, 0), (32, 32), (32, 32)), constant_values=0.5)))
    assert got.noise == pytest.approx([level / 255] * 3, rel=0.35)
    assert got.compression is None


def test_grain_is_found():
    grainy = Degradation(grain=(8 / 255,) * 3).apply(from_pillow(sample("rocket"))[None], 9)
    assert 3 / 255 < np.mean(found(to_pillow(grainy[0])).grain) < 9 / 255


def test_lossy_webp_is_found_from_its_size(tmp_path):
    sample().save(path := tmp_path / "photo.webp", quality=60)
    compression = found(Image.open(path), read_photo(path).webp_bytes_per_pixel).compression
    assert (compression.format, compression.quality) == ("WEBP", pytest.approx(60, abs=10))
    sample().save(path, lossless=True)
    assert read_photo(path).webp_bytes_per_pixel is None


def test_the_hard_edges_of_a_drawing_are_no_noise():
    random, image = np.random.default_rng(0), Image.new("RGB", (64, 64), "grey")
    for x, y, *colour in random.integers(0, 64, (60, 5)).tolist():
        ImageDraw.Draw(image).ellipse((x - 8, y - 8, x + 8, y + 8), tuple(4 * one for one in colour))
    assert found(image) == Degradation()


def test_a_regular_pattern_is_no_jpeg():
    assert found(Image.fromarray(data.checkerboard()).resize((66, 66), Image.Resampling.BICUBIC)) == Degradation()
