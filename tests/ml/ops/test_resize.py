import itertools
import random
from fractions import Fraction

import numpy as np
import opinfo
import pytest
import torch
import torch.nn.functional as F
from peers import resize as peer
from PIL import Image

import helpers
import pumice as pm
from pumice.ml.ops.resize import ROUNDINGS, resample
from pumice.ml.samples import Sample, draw, image

SMOOTH = ("bilinear", "bicubic", "lanczos3")
MODES = ("nearest", "nearest-exact", *SMOOTH)


def drawn(seed):
    r = random.Random(seed)
    mode = (*MODES, "linear", "lanczos", "area")[seed % 8]
    spatial = 1 if mode == "linear" else 2 if mode.startswith("bi") else r.choice((1, 2, 2))
    sizes = [r.randint(1, 20) for _ in range(spatial)]
    batch = r.choice(((), (1,), (2,)))
    x = (r.choice((draw, image)) if batch else draw)(*batch, r.choice((1, 3, 4, 8)), *sizes)
    if r.random() < 0.5:
        options = {"size": tuple(r.randint(1, 30) for _ in sizes)}
    else:
        options = {"scale_factor": tuple(max(r.choice((0.5, 1.5, 2, 3, r.uniform(0.2, 3))), 1.01 / n) for n in sizes)}
    if mode in (*SMOOTH, "linear"):
        options |= {"align_corners": r.random() < 0.4, "antialias": mode != "linear" and r.random() < 0.5}
    return Sample(pm.interpolate, x, mode=mode, **options)


@pytest.mark.parametrize("seed", helpers.some(range(400), 20))
def test_drawn_resize_matches_pytorch(seed):
    helpers.check(drawn(seed))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("seed", helpers.some(range(400, 480), 3))
def test_drawn_resize_in_other_dtypes(seed, dtype):
    helpers.check(drawn(seed), dtype)


@pytest.mark.parametrize("factor", [2, 3, 7])
def test_whole_factors_repeat_exactly(factor):
    for height in (214, 220, 227, 235, 255):
        x = np.arange(height * 2, dtype=np.float32).reshape(1, 1, height, 2)
        np.testing.assert_array_equal(pm.upsample2d(pm.matrix(x), factor), x.repeat(factor, 2).repeat(factor, 3))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_has_pytorchs_float32_indices(mode):
    pairs = helpers.some(itertools.product(range(1, 65), repeat=2), 150)
    for n, m in ((26, 22), (14, 46), (2, 82), (2, 41), (70_001, 99_999), *pairs):
        x = np.arange(n, dtype=np.float32).reshape(1, 1, n)
        np.testing.assert_array_equal(
            pm.interpolate(pm.matrix(x), m, mode=mode), peer.interpolate(torch.tensor(x), m, None, mode)
        )


@pytest.mark.parametrize("mode", MODES)
def test_coordinates_use_the_given_factor(mode):
    assert helpers.check(Sample(pm.interpolate, draw(1, 1, 7, 9), None, 1.7, mode)).results[0].shape == (1, 1, 11, 15)


@pytest.mark.parametrize("mode", SMOOTH)
def test_aligned_corners_with_one_output_take_the_first_sample(mode):
    outcome = helpers.check(Sample(pm.interpolate, draw(1, 1, 5, 6), (1, 1), None, mode, True))
    assert outcome.results[0].item() == outcome.arrays[0][0, 0, 0, 0]
    helpers.check(Sample(pm.interpolate, draw(1, 1, 1, 6), (4, 1), None, mode, True))


def test_gradients_of_two_resizes_add():
    def both(interpolate):
        return lambda x: interpolate(x, (9, 8), None, "bicubic") * interpolate(x, (9, 8))

    helpers.check(Sample(both(pm.interpolate), draw(1, 1, 5, 6)), peer=both(peer.interpolate))


@pytest.mark.parametrize("size", [(13, 50), (7, 9), (80, 31), (5, 1)])
@pytest.mark.parametrize(("mode", "pillow"), list(zip(SMOOTH, ("BILINEAR", "BICUBIC", "LANCZOS"), strict=True)))
def test_antialiased_resize_is_pillows(mode, pillow, size):
    x = np.random.default_rng(0).random((37, 31), np.float32)
    wanted = np.asarray(Image.fromarray(x).resize(size[::-1], Image.Resampling[pillow]))
    helpers.assert_close(pm.interpolate(pm.matrix(x[None]), size, mode=mode, antialias=True)[0], wanted, 1e-6)


@pytest.mark.parametrize(
    "sample",
    [
        Sample(pm.interpolate, draw(1, 1, 70_000), 100_000, mode="linear"),
        Sample(pm.interpolate, draw(1, 1, 70_000, 2), (66_000, 3), mode="bicubic"),
        Sample(pm.interpolate, draw(1, 1, 2, 70_001, low=0), (3, 1), mode="bicubic", antialias=True),
        Sample(pm.interpolate, draw(1, 1, 70_001, low=0), 2, mode="lanczos"),
        Sample(pm.interpolate, draw(1, 1, 1, 2), (300, 600), mode="bilinear"),
        Sample(pm.interpolate, draw(1, 1, 1), 70_001),
        Sample(pm.upsample2d, draw(65_537, 1, 1, 2), 2),
    ],
    ids=repr,
)
def test_long_axes_and_sums(sample):
    helpers.check(sample)


def test_coordinates_stay_exact_on_a_long_axis():
    """PyTorch is off by 0.01 here even in float64, since it takes the floor in float32."""
    x = np.random.default_rng(0).random(70_001, np.float32)
    wanted = np.interp((np.arange(99_999) + 0.5) * x.size / 99_999 - 0.5, np.arange(x.size), x)
    helpers.assert_close(pm.interpolate(pm.matrix(x[None]), 99_999, mode="linear")[0], wanted, 1e-6)


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_empty_batches_and_outputs(mode):
    for shape, size in (((0, 2, 3, 3), (4, 5)), ((1, 0, 3, 3), (4, 5)), ((1, 2, 3, 3), (0, 5)), ((1, 2, 0, 3), (0, 5))):
        x = pm.matrix(np.ones(shape, np.float32), requires_grad=True)
        with helpers.checked():
            y = pm.interpolate(x, size, mode=mode)
            y.sum().backward()
        assert y.shape == (*shape[:2], *size)
        np.testing.assert_array_equal(x.grad, np.zeros(shape))


@pytest.mark.parametrize("kernel", ["window/gather", "window/stencil"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_infinity_reaches_only_the_outputs_that_read_it(mode, kernel):
    x = np.zeros((1, 1, 8, 8), np.float32)
    x[0, 0, 3, 4] = np.inf
    with helpers.forced(kernel):
        helpers.assert_close(pm.upsample2d(pm.matrix(x), 2, mode), F.interpolate(torch.tensor(x), None, 2, mode))


@pytest.mark.parametrize(
    ("rounding", "wanted"),
    list(zip(ROUNDINGS, ([0, 0, 0, 0, 1, 1], [0, 1, 1, 1, 1, 2], [0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1]), strict=True)),
)
def test_roundings_differ_only_where_they_should(rounding, wanted):
    with helpers.checked():
        y = resample(pm.matrix([[0.0, 1, 2]], "float32"), [6], [Fraction(1, 4)], [0], "nearest", rounding=rounding)
    assert y.tolist() == [wanted]


def test_a_third_of_three_is_exactly_one():
    y = resample(pm.matrix(np.arange(40_000, dtype=np.float32)[None]), [120_000], [Fraction(1, 3)], [0], "nearest")
    np.testing.assert_array_equal(y[0], np.arange(120_000) // 3)


@pytest.mark.parametrize(("scale", "offset"), [(0.75, -1.5), (-0.75, 6.0), (0.0, 1.5), (0.0, 9.0), (0.5, 30.0)])
def test_a_crop_extrapolates_outside_the_image(scale, offset):
    values = np.random.default_rng(0).random(5, np.float32)
    x = pm.matrix(values[None], requires_grad=True)
    with helpers.checked():
        y = resample(x, [11], [scale], [offset], "linear", extrapolation=10.0)
        y.sum().backward()
    helpers.assert_close(y[0], np.interp(scale * np.arange(11) + offset, np.arange(5), values, 10, 10))


@pytest.mark.parametrize("exclude", [False, True])
@pytest.mark.parametrize("stretch", [1.0, 2.5, 40.0])
def test_any_cubic_with_taps_clamped_or_dropped(stretch, exclude):
    def by_definition(x):
        i = torch.arange(-100, 110)
        t = (i - (2.5 * torch.arange(6.0, dtype=x.dtype) - 1.25)[:, None]).abs() / stretch
        weights = torch.where(t < 1, 1.4 * t**3 - 2.4 * t**2 + 1, -0.6 * (t**3 - 5 * t**2 + 8 * t - 4) * (t < 2))
        weights = weights * ((i >= 0) & (i < 12)) if exclude else weights
        return x[..., i.clamp(0, 11)] @ (weights / weights.sum(1, keepdim=True)).T

    def ours(x):
        return resample(x, [6], [2.5], [-1.25], "cubic", stretch=[stretch], cubic=-0.6, exclude_outside=exclude)

    helpers.check(Sample(ours, draw(1, 1, 12)), peer=by_definition)


@pytest.mark.host
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "area"])
def test_pytorchs_own_inputs(mode):
    def interpolate(x, size=None, scale_factor=None, recompute_scale_factor=None, **options):
        if recompute_scale_factor:  # Pumice has no such argument: it means giving the size
            size, scale_factor = [int(n * scale_factor) for n in x.shape[2:]], None
        return pm.interpolate(x, size, scale_factor, **options)

    cases = [case for case in opinfo.samples("nn.functional.interpolate", mode) if case.input.ndim < 5]
    for case in helpers.some(cases, 4):
        case.check(interpolate)
    for case in opinfo.errors("nn.functional.interpolate", mode):
        case.check_refused(interpolate)
