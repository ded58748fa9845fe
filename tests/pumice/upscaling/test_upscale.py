import functools

import numpy as np
import pytest
import workers
from PIL import Image

import helpers
import pumice as pm
from pumice.cli import main
from pumice.photos import Photo, read_photo, write_photo
from pumice.upscaling import scoring, zero_shot


def shapes(side, channels=3):
    """Discs with hard edges, which Lanczos blurs."""
    random = np.random.default_rng(0)
    rows, columns = np.ogrid[:side, :side]
    planes = np.full((channels, side, side), 0.5, np.float32)
    for y, x, radius in random.uniform((0, 0, 3), (side, side, 14), (side, 3)):
        planes[:, (rows - y) ** 2 + (columns - x) ** 2 < radius**2] = random.uniform(0.1, 0.9, (channels, 1))
    return planes


def lanczos(planes, size):
    resized = [Image.fromarray(plane).resize(size[::-1], Image.Resampling.LANCZOS) for plane in planes]
    return np.clip(resized, 0, 1)


def saved(path, planes):
    write_photo(path, Photo(np.float32(planes)))
    return str(path)


def untrained():
    pm.manual_seed(0)
    network = zero_shot.make_network(3)
    pm.nn.init.normal_(network[4].weight, std=0.1)
    return network


@pytest.mark.host
def test_a_short_training_beats_lanczos_on_a_real_photo():
    pytest.importorskip("skimage")
    photo = Photo(scoring.sample_photo("astronaut").colour[:, 200:456, 100:356])
    assert scoring.score(photo, 2, lambda small, size: zero_shot.upscale(small, size, steps=120)).gain > 0.8


@pytest.mark.host
@pytest.mark.parametrize(("flaw", "least"), [({"noise": 8}, 0.5), ({"jpeg": 75}, 0.1)], ids=["noise", "jpeg"])
def test_a_flawed_photo_comes_out_closer_to_the_clean_one_than_with_lanczos(flaw, least):
    pytest.importorskip("skimage")
    photo = Photo(scoring.sample_photo("coffee").colour[:, :320, 140:460])
    assert scoring.score(photo, 2, lambda small, size: zero_shot.upscale(small, size, steps=120), **flaw).gain > least


@pytest.mark.host
def test_a_soft_photo_is_not_sharpened_as_its_half_would_be():
    brick = pytest.importorskip("skimage.data").brick()
    photo = Photo(np.float32(brick[None, :320, :320]) / 255)
    score = scoring.score(photo, 2, lambda small, size: zero_shot.upscale(small, size, steps=200), jpeg=75)
    assert score.result.learnt and score.result.strength < 0.6 and score.gain > -0.1


@pytest.mark.host
def test_the_check_rejects_a_network_that_sharpens_noise():
    pytest.importorskip("skimage")
    photo = Photo(scoring.sample_photo("coffee").colour[:, :256, 140:396])
    pm.manual_seed(0)
    network = zero_shot.make_network(3)
    zero_shot._train(network, zero_shot.Lesson(photo), 120, np.random.default_rng(0), None)

    def regardless(small, size):
        return zero_shot.Upscaled(
            zero_shot.enlarge(small, size, network), zero_shot.Lesson(small).held_out_gain(network), None
        )

    clean, noisy = (scoring.score(photo, 2, regardless, noise) for noise in (0, 20))
    assert (clean.gain > 0, clean.result.learnt) == (True, True)
    assert (noisy.gain > 0, noisy.result.learnt) == (False, False)


@pytest.mark.host
@pytest.mark.parametrize("scale", [1.5, 2.7])
def test_strips_leave_no_seams(scale, monkeypatch):
    photo, network = Photo(shapes(37)[:, :, :29]), untrained()
    size = zero_shot.enlarged_size(photo, scale)
    whole = zero_shot.enlarge(photo, size, network).colour
    assert np.abs(whole - lanczos(photo.colour, size)).max() > 0.02
    monkeypatch.setattr(zero_shot, "STRIP_PIXELS", 29 * 12)
    monkeypatch.setattr(zero_shot, "tiled", functools.partial(pm.tiled, tile=20))
    helpers.assert_close(zero_shot.enlarge(photo, size, network).colour, whole)
    helpers.assert_close(zero_shot.enlarge(photo, size, None).colour, lanczos(photo.colour, size))


@pytest.mark.host
def test_device_memory_does_not_grow_with_the_photo(monkeypatch):
    for name, value in (("STRIP_PIXELS", 1 << 12), ("PIECE", 32)):
        monkeypatch.setattr(zero_shot, name, value)
    photo = Photo(np.tile(shapes(96), (1, 3, 3)))
    with pm.Engine(memory_limit=4 << 20):
        assert zero_shot.Lesson(photo).target.shape == (16, 3, 32, 32)
        assert zero_shot.enlarge(photo, zero_shot.enlarged_size(photo, 1.5), untrained()).size == (432, 432)
    assert photo.colour[0].nbytes * zero_shot.WIDTH > 4 << 20  # one layer's output, were the photo run whole


@pytest.mark.host
def test_crops_of_a_big_photo_line_up_under_every_symmetry(monkeypatch):
    monkeypatch.setattr(zero_shot, "PIECE", 56)
    lesson, random = zero_shot.Lesson(Photo(shapes(240)[:, :, :61])), np.random.default_rng(0)
    assert (lesson.pieces, lesson.size) == (4, (28, 30))
    lesson._tables[1][:, :3] = pm.upsample2d(lesson.source, 2).permute(0, 2, 3, 1).reshape(-1, 3)
    windows = np.lib.stride_tricks.sliding_window_view(lesson.source.numpy()[:, 0], (24, 24), (1, 2))
    seen = set()
    for _ in range(12):
        sources, targets, masks = lesson.crops(lesson.places(random))
        assert np.array_equal(pm.upsample2d(sources, 2), targets)
        assert 0.8 < masks.mean().item() < 0.95
        for crop in sources.numpy()[:, 0]:
            turned = [np.rot90(one, turns) for one in (crop, crop.T) for turns in range(4)]
            (symmetry,) = (i for i, one in enumerate(turned) if (windows == one).all((3, 4)).any())
            seen.add(symmetry)
    assert len(seen) == 8


@pytest.mark.host
@pytest.mark.parametrize("noise", [0, 0.03])
def test_the_colour_under_transparent_pixels_has_no_effect(noise, monkeypatch):
    monkeypatch.setattr(zero_shot, "LEAST_GAIN", -np.inf)  # So that the network is used, however little it has learnt.
    colour = shapes(96) + np.random.default_rng(1).standard_normal((3, 96, 96), np.float32) * noise
    alpha = np.ones((1, 96, 96), np.float32)
    alpha[:, :, 70:] = 0
    first, second = (
        zero_shot.upscale(Photo(np.where(alpha > 0, colour, np.float32(hidden)), alpha), (192, 192), 30)
        for hidden in (0, 1)
    )
    assert bool(first.degradation) == bool(noise)
    assert np.abs(first.photo.colour - lanczos(colour, (192, 192)))[:, :, :120].max() > 0.02
    helpers.assert_close(first.photo.colour, second.photo.colour)
    helpers.assert_close(first.photo.alpha, lanczos(alpha, (192, 192)))


def test_command_trains_reports_and_shows_one_step(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = saved(tmp_path / "discs.png", shapes(96))
    assert main(["upscale", source, "--steps", "30", "--show-dispatches", "--trace", "step.pmtrace"]) == 0
    out, err = capsys.readouterr()
    assert "30/30" in err
    assert "Enlarging: 100%" in err
    for words in ("the network beats Lanczos", "Wrote discs-2x.png, 192×192", "conv2d(", "adam_step(", "workgroups"):
        assert words in out
    assert read_photo("discs-2x.png").size == (192, 192)
    assert (tmp_path / "step.pmtrace").stat().st_size


@pytest.mark.host
def test_a_seed_gives_one_result(tmp_path):
    source, results = saved(tmp_path / "in.png", shapes(96)), []
    for seed in "112":
        assert main(["upscale", source, "--steps", "20", "--seed", seed, "-o", str(tmp_path / "out.png")]) == 0
        results.append((tmp_path / "out.png").read_bytes())
    assert results[0] == results[1] != results[2]


@pytest.mark.host
@pytest.mark.parametrize(
    ("planes", "rate", "says"),
    [
        (shapes(20, 1), zero_shot.RATE, "too small"),
        (shapes(20, 1)[:, :1, :1], zero_shot.RATE, "too small"),
        (np.full((3, 96, 96), 0.5), zero_shot.RATE, "does not beat Lanczos"),
        (shapes(96), 10, "does not beat Lanczos"),
        (shapes(96), 1e30, "does not beat Lanczos"),
    ],
    ids=["small", "one pixel", "flat", "trained badly", "diverged"],
)
def test_where_the_network_does_not_win_it_says_so_and_writes_lanczos(
    planes, rate, says, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(zero_shot, "RATE", rate)
    source, output = saved(tmp_path / "in.png", planes), str(tmp_path / "out.png")
    assert main(["upscale", source, "-o", output, "--scale", "3", "--steps", "60"]) == 0
    assert says in capsys.readouterr().out
    got = read_photo(output)
    assert np.abs(got.colour - lanczos(read_photo(source).colour, got.size)).max() < 0.51 / 255


@pytest.mark.host
def test_score_never_shows_training_the_photo_that_it_compares_with(tmp_path, capsys):
    given = []

    def plain(small, size):
        given.append((small.size, size))
        return zero_shot.Upscaled(zero_shot.enlarge(small, size, None), None, None)

    assert abs(scoring.score(Photo(shapes(65)), 2, plain).gain) < 0.05
    assert given == [((32, 32), (64, 64))]
    assert main(["upscale", saved(tmp_path / "in.png", shapes(40, 1)), "--score", "--device", "0"]) == 0
    assert "the network was not used" in capsys.readouterr().out


@pytest.mark.host
@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["absent.png"], "cannot read"),
        (["in.png", "--scale", "4.5"], "from 1.5 to 4"),
        (["in.png", "--scale", "nan"], "from 1.5 to 4"),
        (["in.png", "--noise", "8"], "for --score"),
        (["in.png", "--score", "--jpeg", "0"], "from 1 to 100"),
        (["in.png", "--steps", "0"], "at least 1"),
        (["in.png", "--seed", "-1"], "at least 0"),
        (["in.png", "--device", "no such device"], "no such device"),
        (["in.png", "-o", "absent/out.png"], "cannot write"),
        (["in.png", "--model", "absent.onnx"], "absent.onnx"),
        (["in.png", "--model", "in.png"], "not an ONNX model"),
        (["in.png", "--model", "in.png", "--steps", "5"], "about training"),
        (["in.png", "--trace", "absent/step.pmtrace"], "cannot write the trace"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(flags, says, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "in.png", shapes(40))
    assert main(["upscale", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line
    assert [path.name for path in tmp_path.iterdir()] == ["in.png"]


def upscaler(path, shape, channels_last=False):
    """A 3×3 mean, and then each pixel three times along each side."""
    nodes = [
        ("Transpose", ["x"], "planes", {"perm": [0, 3, 1, 2] if channels_last else [0, 1, 2, 3]}),
        ("Pad", ["planes", "pads"], "padded", {"mode": "edge"}),
        ("AveragePool", ["padded"], "mean", {"kernel_shape": [3, 3]}),
        ("Resize", ["mean", "", "scales"], "large", {}),
        ("Transpose", ["large"], "y", {"perm": [0, 2, 3, 1] if channels_last else [0, 1, 2, 3]}),
    ]
    constants = {"pads": [0, 0, 1, 1] * 2, "scales": np.float32([1, 1, 3, 3])}
    path.write_bytes(workers.onnx_bytes(nodes, constants, shape))
    return str(path)


@pytest.mark.host
@pytest.mark.parametrize(
    ("shape", "channels", "scale"),
    [(["n", 3, "h", "w"], 3, None), ([1, 1, 24, 48], 3, None), ([1, "h", "w", 3], 1, None), ([1, 3, 24, 48], 3, 2)],
)
def test_an_onnx_model_enlarges_without_seams(shape, channels, scale, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    alpha = np.linspace(0, 1, 37, dtype=np.float32) * np.ones((1, 61, 1), np.float32)
    write_photo("in.png", Photo(shapes(61, channels)[:, :, :37], alpha))
    model = upscaler(tmp_path / "model.onnx", shape, shape[3] == 3)
    assert main(["upscale", "in.png", "--model", model, *(["--scale", str(scale)] if scale else [])]) == 0
    assert "100%" in capsys.readouterr().err
    given, got = read_photo("in.png"), read_photo(f"in-{scale or 3}x.png")
    padded = np.pad(given.colour, ((0, 0), (1, 1), (1, 1)), "edge")
    mean = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)).mean((3, 4))
    assert got.size == (61 * (scale or 3), 37 * (scale or 3))
    assert np.abs(got.colour - lanczos(mean.repeat(3, 1).repeat(3, 2), got.size)).max() < 0.51 / 255
    assert np.abs(got.alpha - lanczos(given.alpha, got.size)).max() < 0.51 / 255


@pytest.mark.host
def test_a_model_that_is_no_upscaler_is_refused(tmp_path, capsys):
    source, path = saved(tmp_path / "in.png", shapes(40)), tmp_path / "model.onnx"
    for says, model in [
        ("it gives (1, 3)", workers.onnx_classifier()),
        ("it takes x [1, 5]", workers.onnx_bytes([("Relu", ["x"], "y", {})], {}, [1, 5])),
    ]:
        path.write_bytes(model)
        assert main(["upscale", source, "--model", str(path), "-o", str(tmp_path / "out.png")]) == 2
        assert says in capsys.readouterr().err


@pytest.mark.host
def test_a_model_that_cannot_be_tiled_is_blended_only_on_request(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [
        ("GlobalAveragePool", ["x"], "mean", {}),
        ("Mul", ["x", "mean"], "dimmed", {}),
        ("Resize", ["dimmed", "", "scales"], "y", {}),
    ]
    (tmp_path / "model.onnx").write_bytes(
        workers.onnx_bytes(nodes, {"scales": np.float32([1, 1, 2, 2])}, [1, 3, 24, 24])
    )
    command = ["upscale", saved("in.png", shapes(40)), "--model", "model.onnx"]
    assert main(command) == 2
    assert "Pass --blend" in capsys.readouterr().err
    assert main([*command, "--blend"]) == 0
    assert read_photo("in-2x.png").size == (80, 80)
