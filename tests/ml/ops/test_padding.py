import random

import numpy as np
import opinfo
import pytest
import torch
import torch.nn.functional as F

import helpers
import pumice as pm
from pumice.ml.ops.padding import MODES
from pumice.ml.samples import Sample, draw, image


def drawn(seed):
    r = random.Random(seed)
    mode, sizes = MODES[seed % 4], [r.randint(3, 9) for _ in range(r.randint(1, 3))]
    limits = [{"reflect": n - 1, "circular": n - 1}.get(mode, 11) for n in reversed(sizes)]
    amounts = tuple(r.randint(-1, most) for most in limits for _ in range(2))
    x = r.choice((draw, image))(r.randint(1, 2), r.choice((1, 3, 4)), *sizes)
    return Sample(pm.pad, x, amounts, mode, r.uniform(-2, 2) if mode == "constant" else None)


@pytest.mark.parametrize("seed", helpers.some(range(160), 12))
def test_drawn_padding_matches_pytorch(seed):
    helpers.check(drawn(seed))


@pytest.mark.parametrize(
    "sample",
    [
        Sample(pm.pad, draw(1, 2, 3), (70_000, 5), "replicate"),
        Sample(pm.pad, draw(1, 1, 1, 4), (-1, 300, 250, 3), "replicate"),
        Sample(pm.pad, draw(2, 4, 4), (-6, 3000), "replicate"),
        Sample(pm.pad, draw(1, 1, 4), (-6, 5), "replicate"),
        Sample(pm.pad, draw(1, 1, 70_001), (70_000, 66_000), "reflect"),
        Sample(pm.pad, draw(1, 1, 6), (-4, 5), "reflect"),
        Sample(pm.pad, draw(2, 4), (-4, 0)),
        Sample(pm.pad, draw(0, 2, 4), (1, 1), "reflect"),
        Sample(pm.pad, draw(3, 4), (1, 1), value=-np.inf),
        Sample(pm.pad, draw(3, 4, dtype="bool"), (1, 1, 2, 0), value=True),
        Sample(pm.pad, draw(), ()),
    ],
    ids=repr,
)
def test_long_amounts_deep_crops_and_odd_values(sample):
    helpers.check(sample)


@pytest.mark.parametrize("factor", [1, 2, 3, 4])
def test_unshuffle_undoes_shuffle(factor):
    values = np.random.default_rng(0).random((2, 1, 2 * factor**2, 3, 4), np.float32)
    shuffled = pm.pixel_shuffle(pm.matrix(values), factor)
    np.testing.assert_array_equal(shuffled, F.pixel_shuffle(torch.tensor(values), factor))
    np.testing.assert_array_equal(pm.pixel_unshuffle(shuffled, factor), values)


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *(("pad", mode) for mode in (*MODES, "replicate_negative")),
        ("pixel_shuffle", ""),
        ("pixel_unshuffle", ""),
    ],
)
def test_pytorchs_own_inputs(name, variant):
    for case in helpers.some(opinfo.samples(f"nn.functional.{name}", variant), 4):
        case.check(getattr(pm, name))
    for case in opinfo.errors(f"nn.functional.{name}", variant):
        case.check_refused(getattr(pm, name))
