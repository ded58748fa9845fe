"""The forms of the pointwise kernel that a GPU takes for large tensors."""

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.ml.kernels import mapping


@pytest.fixture(autouse=True)
def all_is_large(monkeypatch, use):
    monkeypatch.setattr(mapping, "LARGE", 8)
    use(helpers.engine_like("discrete")).forget_plans()
    yield
    pm.default_engine().forget_plans()


def defines(function, *shapes, dtype="float32"):
    inputs = [pm.matrix(np.random.default_rng(0).normal(size=shape).astype(dtype)) for shape in shapes]
    with helpers.checked() as checker:
        function(*inputs)
    return dict(checker.launches[-1].plan.dispatches[-1].kernel.defines)


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize("shape", [(2, 36, 140), (2, 140, 36), (3, 44, 21), (1, 37, 132), (2, 17, 3)])
def test_a_change_of_layout_goes_in_tiles(shape, dtype):
    assert "TILE_LINES" in defines(lambda x: x.transpose(1, 2).contiguous(), shape, dtype=dtype)


def test_operands_in_two_layouts_go_in_tiles():
    assert "TILE_LINES" in defines(lambda x, y: x + y[:, :, 4:].permute(2, 1, 0), (8, 3, 20), (20, 3, 12))


@pytest.mark.parametrize("size", [9, 1023, 4098])
def test_any_length_moves_in_fours(size):
    assert "RAGGED" in defines(lambda x, y: x * y[::2], (size,), (2 * size,))
