import errno
import itertools
import os
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import png
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageCms, ImageOps

from pumice.photos import Photo, PhotoError, check_destination, read_photo, write_photo

pytestmark = pytest.mark.filterwarnings("error")

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
GREY_PROFILE = SRGB[:16] + b"GRAY" + SRGB[20:]
JPEG_ERROR = 4 / 255


def noise(planes, depth=8, size=(5, 7)):
    return np.random.default_rng(0).integers(0, 2**depth, (*size, planes))


def ramp():
    """Smooth enough to survive JPEG, and different in every channel and corner."""
    y, x = np.mgrid[:24, :40]
    return Image.fromarray(np.dstack([40 + 3 * x, 60 + 4 * y, 220 - 2 * x - y]).astype(np.uint8))


def planes_of(image, depth=8):
    return (np.atleast_3d(np.asarray(image)).transpose(2, 0, 1) / (2**depth - 1)).astype(np.float32)


def save_png(path, samples, depth, **options):
    height, width, planes = samples.shape
    options = {"greyscale": planes < 3, "alpha": planes % 2 == 0, **options}
    with open(path, "wb") as file:
        png.Writer(width, height, bitdepth=depth, **options).write(file, samples.reshape(height, -1).tolist())
    return path


def edit_chunks(path, edit):
    chunks = list(png.Reader(bytes=path.read_bytes()).chunks())
    with open(path, "wb") as file:
        png.write_chunks(file, edit(chunks))


def exif_with(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def grey_ink_profile():
    """A CMYK profile in which cyan, magenta and yellow print a neutral L* of 50, far from the plain formula."""
    identity = bytes(range(256))
    matrix = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    corners = itertools.product((0, 1), repeat=4)
    grid = b"".join(bytes([0 if black else 128 if any(inks) else 255, 128, 128]) for *inks, black in corners)
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + matrix + 4 * identity + grid + 3 * identity
    header = struct.pack(">I4xI12s12x4s28x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp") + SRGB[68:80]
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def assert_refused(call, path, *args, saying):
    with pytest.raises(PhotoError, match=saying) as caught:
        call(path, *args)
    message = str(caught.value)
    assert repr(str(path)) in message
    assert "\n" not in message
    assert str(pickle.loads(pickle.dumps(caught.value))) == message


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize(("planes", "depth"), [(1, 1), (1, 2), (1, 4), *itertools.product((1, 2, 3, 4), (8, 16))])
def test_png_is_read_exactly(tmp_path, planes, depth, interlace):
    samples = noise(planes, depth)
    photo = read_photo(save_png(tmp_path / "a.png", samples, depth, interlace=interlace))
    expected = planes_of(samples, depth)
    assert (photo.bit_depth, photo.size, photo.icc_profile) == (max(depth, 8), (5, 7), None)
    assert photo.colour.dtype == np.float32
    assert photo.colour.flags.c_contiguous
    if planes % 2:
        assert_array_equal(photo.colour, expected)
        assert photo.alpha is None
    else:
        assert_array_equal(photo.colour, expected[:-1])
        assert_array_equal(photo.alpha, expected[-1:])


@pytest.mark.parametrize(("planes", "depth"), [(1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (3, 8), (3, 16)])
def test_colour_key_becomes_alpha(tmp_path, planes, depth):
    samples = noise(planes, depth)
    key = samples[0, 0]
    samples[0, 1] = key
    samples[0, 1, -1] ^= 1  # one bit away from the key is opaque
    photo = read_photo(save_png(tmp_path / "a.png", samples, depth, transparent=tuple(key.tolist())))
    assert_array_equal(photo.colour, planes_of(samples, depth))
    assert_array_equal(photo.alpha[0], (samples != key).any(axis=2))


@pytest.mark.parametrize("depth", [2, 8])
@pytest.mark.parametrize("alphas", [None, (0, 255, 255, 255), (0, 80, 160, 255)])
def test_palette_is_looked_up(tmp_path, depth, alphas):
    colours = noise(3)[0, :4]
    palette = colours if alphas is None else np.column_stack([colours, alphas])
    indices = noise(1, 2)
    path = save_png(tmp_path / "a.png", indices, depth, greyscale=False, palette=list(map(tuple, palette.tolist())))
    photo, expected = read_photo(path), planes_of(palette[indices[..., 0]])
    assert_array_equal(photo.colour, expected[:3])
    assert_array_equal(photo.alpha, expected[3:] if alphas else None)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg_is_read(tmp_path, mode, progressive):
    ramp().convert(mode).save(tmp_path / "a.jpg", quality=100, subsampling=0, progressive=progressive)
    photo = read_photo(tmp_path / "a.jpg")
    assert_allclose(photo.colour, planes_of(ramp().convert("L") if mode == "L" else ramp()), atol=JPEG_ERROR)
    assert (photo.alpha, photo.bit_depth, photo.icc_profile) == (None, 8, None)


def test_mpo_gives_its_first_frame(tmp_path):
    second = Image.new("RGB", (8, 8))
    ramp().save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[second], quality=100, subsampling=0)
    assert_allclose(read_photo(tmp_path / "a.jpg").colour, planes_of(ramp()), atol=JPEG_ERROR)


@pytest.mark.parametrize(("name", "kind"), [("a.jpg", "PNG"), ("a.png", "JPEG"), ("a.jpg", "WEBP"), ("a", "PNG")])
def test_content_decides_the_format(tmp_path, name, kind):
    ramp().save(tmp_path / name, kind, quality=100, subsampling=0, lossless=True)
    assert_allclose(read_photo(str(tmp_path / name)).colour, planes_of(ramp()), atol=JPEG_ERROR)


def test_cmyk_goes_through_its_profile(tmp_path):
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / "a.jpg", icc_profile=grey_ink_profile())
    photo = read_photo(tmp_path / "a.jpg")
    assert_allclose(photo.colour, np.full((3, 8, 8), 119 / 255), atol=JPEG_ERROR)  # L* 50 in sRGB
    assert photo.icc_profile[16:20] == b"RGB "


@pytest.mark.parametrize("profile", [b"not a profile", SRGB], ids=["damaged", "rgb"])
def test_cmyk_with_an_unusable_profile_takes_the_plain_formula(tmp_path, profile):
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / "a.jpg", icc_profile=profile)
    photo = read_photo(tmp_path / "a.jpg")
    assert_allclose(photo.colour[:, 0, 0], [0, 1, 1], atol=JPEG_ERROR)
    assert photo.icc_profile is None


def test_profile_of_another_colour_space_is_dropped(tmp_path):
    ramp().convert("L").save(tmp_path / "a.jpg", icc_profile=SRGB)
    assert read_photo(tmp_path / "a.jpg").icc_profile is None


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_is_applied_once(tmp_path, name, orientation):
    ramp().save(tmp_path / name, exif=exif_with(orientation))
    with Image.open(tmp_path / name) as image:
        expected = planes_of(ImageOps.exif_transpose(image))
    write_photo(tmp_path / "out.png", read_photo(tmp_path / name))
    assert_array_equal(read_photo(tmp_path / "out.png").colour, expected)


def test_orientation_after_the_pixels_turns_deep_colour_and_alpha(tmp_path):
    samples = noise(4, 16)
    path = save_png(tmp_path / "a.png", samples, 16)
    exif = exif_with(6).tobytes().removeprefix(b"Exif\0\0")
    edit_chunks(path, lambda chunks: [*chunks[:-1], (b"eXIf", exif), chunks[-1]])
    photo = read_photo(path)
    assert_array_equal(np.concatenate([photo.colour, photo.alpha]), planes_of(np.rot90(samples, -1), 16))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0MM", exif_with(6).tobytes()[:20]])
def test_damaged_exif_is_ignored(tmp_path, name, exif):
    ramp().save(tmp_path / name, exif=exif)
    assert read_photo(tmp_path / name).size == (24, 40)


@pytest.mark.parametrize(
    ("make", "saying"),
    [
        pytest.param(lambda path: None, "No such file|not found|cannot find", id="absent"),
        (Path.mkdir, "folder"),
        pytest.param(lambda path: os.mkfifo(path), "pipe", id="pipe"),  # Windows lacks the function.
        (Path.touch, "empty"),
        (lambda path: path.write_text("<html>"), "not a JPEG"),
    ],
)
def test_what_is_not_a_photo_is_refused(tmp_path, make, saying):
    path = tmp_path / ("two\nlines.jpg" if os.name == "posix" else "two words.jpg")
    make(path)
    assert_refused(read_photo, path, saying=saying)


@pytest.mark.parametrize("kept", [0.002, 0.02, 0.5, 0.9])
@pytest.mark.parametrize(("name", "depth"), [("a.jpg", 8), ("a.png", 8), ("a.png", 16)])
def test_truncated_file_is_refused(tmp_path, name, depth, kept):
    path = tmp_path / name
    write_photo(path, Photo(planes_of(noise(3, size=(64, 64))), bit_depth=depth))
    os.truncate(path, int(path.stat().st_size * kept))
    assert_refused(read_photo, path, saying="damaged")


@pytest.mark.parametrize("side", [13_000, 1_000_000])
def test_absurd_size_is_refused_from_the_header(tmp_path, side):
    path = save_png(tmp_path / "a.png", noise(3), 8)
    edit_chunks(path, lambda chunks: [(b"IHDR", struct.pack(">II", side, side) + chunks[0][1][8:]), *chunks[1:]])
    assert_refused(read_photo, path, saying="more than 150,000,000 pixels")


@pytest.mark.parametrize("size", [(1, 1), (5, 7)])
@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("planes", [1, 2, 3, 4])
def test_png_keeps_samples_depth_and_profile(tmp_path, planes, depth, size):
    samples, path = noise(planes, depth, size), tmp_path / "a.PNG"
    channels, profile = (1, GREY_PROFILE) if planes < 3 else (3, SRGB)
    values = planes_of(samples, depth)
    write_photo(path, Photo(values[:channels], None if planes % 2 else values[channels:], depth, profile))

    _, _, rows, info = png.Reader(bytes=path.read_bytes()).read()
    assert info["bitdepth"] == depth
    assert_array_equal(list(rows), samples.reshape(size[0], -1))
    stored = dict(png.Reader(bytes=path.read_bytes()).chunks())[b"iCCP"]
    assert zlib.decompress(stored.partition(b"\0\0")[2]) == profile
    assert read_photo(path).icc_profile == profile


@pytest.mark.parametrize(("mode", "profile"), [("L", GREY_PROFILE), ("RGB", SRGB)], ids=["grey", "colour"])
def test_jpeg_takes_a_deep_opaque_photo_and_keeps_its_profile(tmp_path, mode, profile):
    colour = planes_of(ramp().convert(mode))
    write_photo(tmp_path / "a.jpeg", Photo(colour, np.ones_like(colour[:1]), 16, profile))
    with Image.open(tmp_path / "a.jpeg") as image:
        assert (image.format, image.mode, image.info["icc_profile"]) == ("JPEG", mode, profile)
        assert_allclose(planes_of(image), colour, atol=JPEG_ERROR)


def test_values_are_clamped_and_rounded(tmp_path):
    write_photo(tmp_path / "a.png", Photo(np.float32([[[-9, 0.4, 0.6, 254.6, 300]]]) / 255))
    with Image.open(tmp_path / "a.png") as image:
        assert_array_equal(image, [[0, 0, 1, 255, 255]])


@pytest.mark.parametrize("call", [check_destination, write_photo])
@pytest.mark.parametrize(
    ("name", "width", "alpha", "saying"),
    [
        ("a.xyz", 2, 1, r"\.png, \.jpg"),
        ("a", 2, 1, "extension"),
        ("a.jpg", 2, 0.5, r"transparency.*Use \.png"),
        ("a.jpg", 65_501, 1, "65,500.*65501×1"),
        ("absent/a.png", 2, 1, "no folder"),
        (".", 2, 1, "is a folder"),
        ("a.png/", 2, 1, "is a folder"),
        pytest.param("x" * 300 + ".png", 2, 1, "too long", id="long name"),
    ],
)
def test_bad_destination_is_refused(tmp_path, call, name, width, alpha, saying):
    colour = np.zeros((1, 1, width), np.float32)
    assert_refused(call, f"{tmp_path}/{name}", Photo(colour, colour + alpha), saying=saying)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("locked", [".", "a.png"])
def test_unwritable_destination_is_refused(tmp_path, monkeypatch, locked):
    (tmp_path / "a.png").touch()
    monkeypatch.setattr(os, "access", lambda path, _: Path(path) != tmp_path / locked)  # chmod would not stop root
    assert_refused(check_destination, tmp_path / "a.png", Photo(planes_of(ramp())), saying="not writable")


def test_destination_is_checked_for_the_size_to_come(tmp_path):
    photo = Photo(planes_of(ramp()))
    check_destination(tmp_path / "a.jpg", photo, (100, 65_500))
    check_destination(tmp_path / "a.png", photo, (100, 65_501))
    assert_refused(check_destination, tmp_path / "a.jpg", photo, (100, 65_501), saying="65,500")
    assert not list(tmp_path.iterdir())


def test_nan_is_not_written(tmp_path):
    assert_refused(write_photo, tmp_path / "a.png", Photo(np.float32([[[0, np.nan]]])), saying="NaN")


def test_full_disk_leaves_the_old_photo(tmp_path, monkeypatch):
    def fill_disk(image, file, *args, **options):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "a.png"
    path.write_bytes(b"old")
    monkeypatch.setattr(Image.Image, "save", fill_disk)
    assert_refused(write_photo, path, Photo(planes_of(ramp())), saying="No space left")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("colour", "alpha", "depth"),
    [((4, 4), None, 8), ((4, 4, 3), None, 8), ((3, 0, 4), None, 8), ((3, 4, 4), (1, 2, 2), 8), ((3, 4, 4), None, 12)],
)
def test_inconsistent_photo_cannot_be_made(colour, alpha, depth):
    with pytest.raises(ValueError, match="Photo: "):
        Photo(np.zeros(colour, np.float32), alpha and np.zeros(alpha, np.float32), depth)
