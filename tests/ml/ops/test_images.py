"""Pillow images keep their orientation, mode and range."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

import pumice as pm

pytestmark = pytest.mark.host
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright_once(orientation, kind):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(PIXELS).save(file := io.BytesIO(), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(file))
    assert expected.size == ((4, 6) if orientation > 4 else (6, 4))
    for image in (Image.open(file), expected):
        np.testing.assert_array_equal(pm.to_image(pm.from_image(image)), expected)
    result = pm.tiled(lambda x: x, Image.open(file))
    np.testing.assert_array_equal(ImageOps.exif_transpose(result), expected)


@pytest.mark.parametrize("alphas", [(0, 255, 255), (0, 80, 160)])
def test_the_alpha_in_a_palette_is_kept(alphas):
    colours = np.uint8([[9 * i, 20, 200, alpha] for i, alpha in enumerate(alphas)])
    (made := Image.frombytes("P", (3, 1), bytes(range(3)))).putpalette(colours.tobytes(), "RGBA")
    made.save(file := io.BytesIO(), "PNG")
    for image in (made, Image.open(file)):
        np.testing.assert_array_equal(pm.to_image(pm.from_image(image)), colours[None])
        np.testing.assert_array_equal(pm.tiled(lambda x: x, image), colours[None])


def test_damaged_exif_leaves_the_photo_as_it_is_stored():
    image = Image.fromarray(PIXELS)
    image.info["exif"] = b"Exif\0\0not a TIFF header"
    np.testing.assert_array_equal(pm.to_image(pm.from_image(image)), PIXELS)


@pytest.mark.parametrize(
    ("mode", "values"),
    [
        ("I;16", np.array([0, 1, 258, 65535], "<u2")),
        ("I;16B", np.array([0, 1, 258, 65535], ">u2")),
        ("I", np.int32([-70000, 0, 3, 1 << 30])),
        ("F", np.float32([-2.5, 1e-9, 1234.5, np.inf])),
        ("CMYK", np.uint8([[9, 80, 200, 0]] * 4)),
    ],
)
def test_to_image_with_the_mode_undoes_from_image(mode, values):
    image = Image.frombytes(mode, (2, 2), values.tobytes())
    assert pm.to_image(pm.from_image(image), mode) == image


def test_deep_modes_clamp_and_take_integers():
    x = pm.matrix([[-3e9, 0.6, 3e9, np.nan]])
    assert np.asarray(pm.to_image(x, "I")).tolist() == [[-(2**31), 1, 2**31 - 128, 0]]
    assert np.asarray(pm.to_image(x, "I;16")).tolist() == [[0, 39321, 65535, 0]]
    assert np.asarray(pm.to_image(pm.matrix([[2**24 + 1, 2**40]]), "I")).tolist() == [[2**24 + 1, 2**31 - 1]]
    assert np.asarray(pm.to_image(pm.matrix([[255]], "uint8"), "I;16")).tolist() == [[65535]]


@pytest.mark.parametrize(("mode", "says"), [("P", "must be one of"), ("I;16", "the result has 3")])
def test_a_mode_that_cannot_hold_the_matrix_is_refused(mode, says):
    with pytest.raises(ValueError, match=says):
        pm.to_image(pm.ones((3, 2, 2)), mode)
