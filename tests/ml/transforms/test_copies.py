"""Views are followed through copies, and a copy that is needed takes the layout that its reader wants."""

import math
import random

import numpy as np
import pytest
from images import agree_at_every_size, images, labels, weights

import pumice as pm
from pumice.engine.ir.spec import INT32, Spec
from pumice.engine.ir.storage import Storage, View
from pumice.ml.transforms.composition import compose

pytestmark = pytest.mark.host


def drawn_shape(draw, primes):
    """A shape with those prime factors."""
    draw.shuffle(primes)
    cuts = sorted(draw.sample(range(len(primes) + 1), 3))
    return [math.prod(primes[a:b]) for a, b in zip([0, *cuts], [*cuts, len(primes)], strict=True)]


def values(view, memory):
    return view.spec.as_array(memory.view(np.uint8)[view.base :])


def test_a_composed_view_has_the_same_elements():
    found = 0
    for seed in range(400):
        draw, primes = random.Random(seed), [2, 2, 2, 3, 3, 5]
        shape, memory = drawn_shape(draw, primes), np.arange(360, dtype=np.int32)
        source, whole = (View(Storage(None, 1440), Spec.dense(shape, INT32, draw.sample(range(4), 4))) for _ in "ab")
        copied = np.empty_like(memory)
        values(whole, copied)[...] = values(source, memory)
        view = View(whole.storage, Spec.dense(drawn_shape(draw, primes), INT32)).permute(draw.sample(range(4), 4))
        start, step = draw.randrange(view.shape[0]) * (seed % 2), draw.choice([1, 1, 2])
        view = view.narrow(0, start, draw.randint(1, len(range(start, view.shape[0], step))), step)
        if composed := compose(view, whole, source):
            found += 1
            np.testing.assert_array_equal(values(composed.view, memory).reshape(view.shape), values(view, copied))
    assert found > 100


def shuffled(x):
    n, c, h, w = x.shape
    return x.reshape(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)


def test_a_channel_shuffle_is_one_copy_in_the_layout_of_the_convolutions():
    w = weights(8, 8, 1, 1)

    def function(x):
        for _ in range(2):
            x = shuffled(x)
            x = pm.concat([x[:, :8], pm.conv2d(x[:, 8:], w)], 1)
        return x.sum((2, 3))

    assert sorted(labels(function, *images([16]))) == ["conv2d"] * 2 + ["convert"] * 4 + ["sum"]


def unfolded_layer(x):
    """An image as four sequences of patches, a residual layer on those, and an image again."""
    n, c, h, w = x.shape
    rows = x.reshape(n * c * (h // 2), 2, w // 2, 2).transpose(1, 2).reshape(n, c, -1, 4).transpose(1, 3)
    rows = rows.reshape(n * 4, -1, c)
    rows = rows + pm.layer_norm(rows, c) @ WEIGHTS["linear"]
    image = rows.reshape(n, 4, -1, c).transpose(1, 3).reshape(n * c * (h // 2), w // 2, 2, 2).transpose(1, 2)
    return pm.conv2d(image.reshape(n, c, h, w), WEIGHTS["conv"])


WEIGHTS = {}


def test_a_chain_of_reshapes_and_transposes_is_one_copy():
    WEIGHTS.update(linear=weights(8, 8), conv=weights(8, 8, 1, 1))
    expected = ["convert", "layer_norm", "matmul+add", "convert", "conv2d"]
    assert labels(unfolded_layer, *images([8], size=(4, 6))) == expected


def test_the_same_at_any_size():
    w = weights(8, 8, 1, 1)
    assert agree_at_every_size(lambda x: pm.conv2d(shuffled(x.contiguous()), w), [8]) == ["convert", "conv2d"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y: (pm.pixel_shuffle(x, 2) + pm.upsample2d(y, 2)).contiguous(), ["add+convert+convert"]),
        (lambda x, y: pm.relu(pm.pixel_unshuffle(x, 2)) * 2, ["relu+convert+mul"]),
        (lambda x, y: pm.pixel_unshuffle(pm.pixel_shuffle(x, 2), 2).contiguous(), ["convert"]),
        (lambda x, y: pm.upsample2d(x, 4, "bilinear").contiguous(), ["convert", "resize"]),
        (lambda x, y: pm.max_pool2d(x.contiguous(), 2).mean((2, 3)), ["max_pool", "mean"]),
        (lambda x, y: pm.interpolate(y, (9, 9)) + 1, ["resize", "add"]),
        (lambda x, y: (z := (own := x * 1).contiguous(), own[0].copy_(x[1]), z + 1)[2], None),
    ],
)
def test_copies_that_their_readers_can_do_without(function, expected):
    found = labels(function, *images([12, 3], size=(4, 6)))
    assert expected is None or found == expected
