import numpy as np
import pytest
from PIL import Image

import pumice as pm
from helpers import assert_close
from pumice import nn
from pumice.engine.hooks.context import observe
from pumice.tiling import probing


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def enlarger():
    pm.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 12, 3, padding=1), nn.PixelShuffle(2))


def blur(x, side=3):
    return pm.avg_pool2d(x, side, 1, side // 2)


def two_levels(x):
    return x + pm.upsample2d(blur(pm.max_pool2d(blur(x), 4)), 4, "bilinear")


def whole(model, image):
    with pm.no_grad():
        return model(pm.matrix(image[None])).numpy()[0]


@pytest.mark.parametrize(
    ("make", "size", "options"),
    [
        (enlarger, (101, 150), {"tile": 64}),
        (enlarger, (20, 97), {"tile": (32, 24), "multiple": 1}),
        (lambda: two_levels, (132, 100), {"tile": 64, "multiple": 4}),
        (lambda: lambda x: pm.avg_pool2d(x, 3, 2, 1), (67, 131), {"tile": 32, "multiple": 2}),
        (lambda: lambda x: pm.avg_pool2d(x, 3, 3), (67, 131), {"tile": 30, "multiple": 3}),
        (lambda: lambda x: pm.interpolate(x, None, 1.5, "bicubic"), (67, 70), {"tile": 32, "multiple": 2}),
        (lambda: lambda x: blur(x).argmax(1, True), (67, 70), {"tile": 32, "multiple": 1}),
        (lambda: two_levels, (260, 300), {"memory": 2 << 20}),
        (lambda: lambda x: blur(blur(x, 13), 13), (70, 100), {"tile": 64}),
        (lambda: lambda x: pm.pad(x, (7, -7, -3, 3)), (70, 100), {"tile": 32, "multiple": 1}),
        (lambda: lambda x: blur(blur(x, 13), 13), (8, 100), {"tile": (32, 64)}),
        (lambda: blur, (1, 1), {}),
        (lambda: lambda x: blur(x, 29), (8, 150), {"tile": 64}),
        (lambda: lambda x: blur(x, 9), (8, 150), {"tile": 64, "overlap": 1}),
        (lambda: lambda x: blur(x, 9), (70, 100), {"tile": 64, "blend": True}),
        (lambda: lambda x: pm.max_pool2d(x, (1, 401), 1, (0, 200)), (2, 2500), {}),
        (lambda: lambda x: x - x.mean(), (8, 4500), {}),
        (lambda: lambda x: x - x.mean(2, True), (8, 150), {"tile": 64}),
    ],
)
def test_equals_the_untiled_result(make, size, options):
    model, image = make(), noise(3, *size)
    assert_close(pm.tiled(model, image, **options), whole(model, image))


@pytest.mark.parametrize(("model", "reach"), [(lambda x: x, 0), (lambda x: blur(blur(x, 5)), 3), (pm.softmax, None)])
def test_reach_is_measured(model, reach):
    assert probing.measure_reach(lambda piece: model(pm.matrix(piece)).numpy(), noise(1, 2, 8, 48), 3, 4) == reach


@pytest.mark.parametrize("wrap", [lambda model: model, pm.capture])
def test_stays_within_the_budget(wrap, engine):
    model, image, budget = enlarger(), noise(3, 330, 410), 12 << 20
    with observe(probing.Gauge(engine)) as untiled:
        expected = whole(model, image)
    with observe(probing.Gauge(engine)) as gauge:
        assert_close(pm.tiled(wrap(model), image, memory=budget), expected)
    assert gauge.peak - gauge.start <= budget < untiled.peak - untiled.start


@pytest.mark.host
def test_takes_smaller_tiles_when_the_engine_is_full():
    image = noise(3, 600, 600)
    with pm.Engine(memory_limit=4 << 20):
        got = pm.tiled(blur, image)
    assert_close(got, whole(blur, image))


RAMP = np.broadcast_to(np.linspace(0, 1, 400, dtype=np.float32), (1, 8, 400))


def by_position(x):
    return x + pm.matrix(np.arange(x.shape[3], dtype=np.float32)) / 1e4


@pytest.mark.parametrize(
    ("model", "image", "options", "says"),
    [
        (lambda x: x - x.mean(), RAMP, {}, "global pooling"),
        (lambda x: x + 1e-3 * x.mean(), RAMP, {"overlap": 8}, "global pooling"),
        (lambda x: x / x.sum(), np.ones((1, 8, 400), np.float32), {"overlap": 0}, "global pooling"),
        (lambda x: x - x.mean(), np.where(RAMP < 0.5, np.nan, RAMP), {}, "global pooling"),
        (pm.instance_norm, noise(1, 400, 400), {"tile": None, "memory": 1 << 19}, "Raise memory"),
        (lambda x: blur(x, 101), RAMP, {}, "sees 50 pixels each way, which takes tiles of 160"),
        (lambda x: blur(x, 101), RAMP, {"overlap": 8}, "tiles differ"),
        (by_position, RAMP, {}, "tiles differ"),
        (lambda x: pm.interpolate(x, None, 2, "bilinear", align_corners=True), noise(1, 8, 400), {}, "tiles differ"),
        (
            lambda x: pm.upsample2d(pm.avg_pool2d(x, 4), 4),
            noise(1, 8, 402),
            {"tile": 24, "multiple": 1},
            "tiles differ",
        ),
    ],
)
def test_what_tiles_cannot_give_exactly_is_refused(model, image, options, says):
    with pytest.raises(ValueError, match=f"{says}.*blend=True"):
        pm.tiled(model, image, **{"tile": 128, **options})


def test_tiles_fade_into_each_other_when_asked_to():
    got = pm.tiled(lambda x: x * 0 + x.mean(), RAMP, tile=128, blend=True)
    assert np.abs(np.diff(got)).max() < (64 / 400) / 8  # Neighbours' means are 64 / 400 apart.
    assert_close(got[0, 0, 0], RAMP[..., :128].mean())


@pytest.mark.needs
def test_float16_rounding_and_missing_pixels_are_no_disagreement():
    model, image = enlarger().half(), noise(3, 70, 100)
    image[:, :30, :70] = np.nan

    def run(x):
        return model(x.astype("float16")).astype("float32")

    np.testing.assert_allclose(pm.tiled(run, image, tile=32, multiple=1), whole(run, image), atol=2e-3)


@pytest.mark.parametrize(
    ("mode", "dtype", "top"), [("I;16", "<u2", 65535), ("I;16B", ">u2", 65535), ("I", "i4", -9e4), ("F", "f4", 900)]
)
@pytest.mark.parametrize("blend", [False, True])
def test_a_deep_image_keeps_its_mode_and_range(mode, dtype, top, blend):
    values = (noise(40, 70) * top).astype(dtype)
    got = pm.tiled(blur, Image.frombytes(mode, (70, 40), values.tobytes()), tile=32, multiple=1, blend=blend)
    assert got.mode == mode
    expected = whole(blur, values[None].astype(np.float32))[0]
    assert np.abs(np.asarray(got) - expected).max() < (1e-3 if mode == "F" else 0.52)


@pytest.mark.host
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "RGBa", "CMYK", "YCbCr", "HSV", "P", "1"])
def test_other_modes_are_kept_if_they_can_hold_the_result(mode):
    image = pm.to_image(pm.matrix(noise(3, 20, 40))).convert("RGBA" if mode == "RGBa" else "RGB").convert(mode)
    image.info["icc_profile"] = b"profile"
    got = pm.tiled(lambda x: x, image, tile=32, multiple=1)
    assert got.mode == {"P": "RGB", "1": "L"}.get(mode, mode)
    assert ("icc_profile" in got.info) == (mode != "CMYK")
    assert np.abs(pm.from_image(got).numpy() - pm.from_image(image).numpy()).max() <= 7 / 255 * (
        mode in ("HSV", "YCbCr")
    )


@pytest.mark.host
def test_a_deep_image_is_not_squeezed_into_eight_bit_colour():
    with pytest.raises(ValueError, match="the result has 3"):
        pm.tiled(lambda x: x.expand(-1, 3, -1, -1), Image.new("I;16", (4, 4)))


def test_gives_the_kind_that_it_got(tmp_path):
    image = noise(2, 3, 40, 70)
    expected = blur(pm.matrix(image))
    got = pm.tiled(blur, pm.matrix(image), tile=32, multiple=1)
    assert isinstance(got, pm.Matrix)
    assert_close(got, expected)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, image.shape[1:])
    assert pm.tiled(blur, image[0], tile=32, multiple=1, out=out) is out
    assert_close(out, expected[0])
    picture = pm.to_image(pm.matrix(image[0]))
    got = pm.tiled(blur, picture, tile=32, multiple=1)
    assert isinstance(got, Image.Image)
    assert np.abs(np.asarray(got, int) - pm.to_image(blur(pm.from_image(picture)))).max() <= 1


@pytest.mark.host
def test_the_bar_shows_only_when_asked_for(capfd):
    pm.tiled(blur, noise(1, 40, 40), tile=32, multiple=1)
    assert capfd.readouterr() == ("", "")
    pm.tiled(blur, noise(1, 40, 40), tile=32, multiple=1, progress="Blurring")
    assert "Blurring: 100%" in capfd.readouterr().err


@pytest.mark.host
def test_a_model_in_training_is_refused_and_not_poisoned():
    model = nn.BatchNorm2d(3)
    with pytest.raises(ValueError, match=r"model\.eval\(\)"):
        pm.tiled(model, noise(3, 100, 100), tile=64)
    assert np.isfinite(model.running_mean.numpy()).all()
    assert_close(pm.tiled(model.eval(), noise(3, 100, 100), tile=64), whole(model, noise(3, 100, 100)))


@pytest.mark.host
@pytest.mark.parametrize(
    ("error", "says", "changes"),
    [
        (TypeError, "model must be", {"model": 3}),
        (ValueError, r"\[C, H, W\]", {"image": noise(5, 5)}),
        (ValueError, r"\[C, H, W\]", {"image": "photo.png"}),
        (ValueError, "multiple of multiple=32", {"tile": 50}),
        (ValueError, "not both", {"memory": 1 << 20}),
        (ValueError, "must be at least 128", {"overlap": 32}),
        (MemoryError, "too little", {"tile": None, "memory": 1000}),
        (ValueError, r"out must be float32\[3, 100, 100\]", {"out": noise(3, 5, 5)}),
        (TypeError, "one Matrix", {"model": lambda x: (x, x)}),
        (ValueError, r"it gave \(1, 3\)", {"model": lambda x: x.mean((2, 3))}),
        (ValueError, "turns 64 pixels into 61", {"model": lambda x: x[:, :, 3:, 3:]}),
        (ValueError, "turns 64 pixels into 62", {"model": lambda x: pm.avg_pool2d(x, 3, 1)}),
        (ValueError, "turns 64 pixels into 62", {"model": lambda x: pm.avg_pool2d(x, 3, 1), "image": noise(1, 96, 96)}),
    ],
)
def test_bad_calls_are_refused(error, says, changes):
    with pytest.raises(error, match=says):
        pm.tiled(**{"model": blur, "image": noise(3, 100, 100), "tile": 64, **changes})


def test_a_bfloat16_matrix_is_run_and_returned_in_bfloat16():
    pm.manual_seed(0)
    model = pm.nn.Sequential(pm.nn.Conv2d(3, 4, 3, padding=1), pm.nn.Conv2d(4, 2, 3, padding=1)).astype("bfloat16")
    x = pm.rand((1, 3, 100, 70)).astype("bfloat16")
    got, want = pm.tiled(model, x, tile=64), model(x).detach()
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=2**-7, atol=2**-9)


def test_tiles_in_bfloat16_may_differ_by_a_rounding():
    def rounds_by_shape(x):  # as a GPU's kernels do, which are chosen by shape
        return (x * (1.002 if x.shape[3] == 64 else 1)).astype("bfloat16")

    pm.manual_seed(0)
    x = pm.rand((1, 1, 32, 100))
    np.testing.assert_allclose(pm.tiled(rounds_by_shape, x, tile=64).numpy(), x.numpy(), rtol=2**-6)
