"""Each core of the integer kernel, where the driver has it at all."""

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.ml.ops.integer_products import IntegerConv2d, IntegerMatmul, integer_matmul
from pumice.ml.samples import BadSample

SAMPLES = [one for kind in (IntegerMatmul, IntegerConv2d) for one in kind.samples() if not isinstance(one, BadSample)]


@pytest.mark.needs
@pytest.mark.parametrize(
    ("tile", "sample"),
    [
        ("shared/32x32x16-4x4-slices1", SAMPLES[0]),
        ("shared/64x64x16-8x4-slices1", SAMPLES[3]),
        ("shared/32x32x16-4x4-slices1", SAMPLES[5]),
        ("shared/32x32x32-4x4-slices2", SAMPLES[6]),
        ("cooperative/32x32x32-16x16-slices1", SAMPLES[5]),
        ("cooperative/32x32x64-16x16-slices2", SAMPLES[2]),
    ],
    ids=str,
)
def test_sums_are_exact(tile, sample):
    feature = "integer_dot_product" if "shared" in tile else "cooperative_matrix_int8"
    engine = helpers.engine_like("discrete", emulating=(feature,))
    if feature not in engine.device.features:
        pytest.skip(f"the driver has no {feature}")
    with helpers.forced(f"integer_product/{tile}", engine=engine):
        helpers.check(sample, engine=engine)


@pytest.mark.parametrize("sample", [SAMPLES[2], SAMPLES[5]], ids=str)
def test_sums_are_exact_with_no_optional_feature(sample):
    engine = helpers.engine_like("discrete", without=("integer_dot_product", "cooperative_matrix_int8"))
    with helpers.forced("integer_product/shared/32x32x32-4x4-slices2", engine=engine):
        helpers.check(sample, engine=engine)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 68, 37), (1, 7, 64), (11, 16, 33), (45, 9, 20), (2, 300001, 3)]
)
def test_sums_are_exact_for_one_row_a_few_and_many_and_at_any_depth(rows, depth, columns):
    random = np.random.default_rng(0)
    a, a_zero = (random.integers(0, 256, (rows, n), np.uint8) for n in (depth, 1))
    b, b_zero = (random.integers(-128, 128, (columns, n), np.int8) for n in (depth, 1))
    got = integer_matmul(pm.matrix(a), pm.matrix(b).T, pm.matrix(a_zero), pm.matrix(b_zero).T)
    wanted = (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero).T
    np.testing.assert_array_equal(got.numpy(), wanted.astype(np.int32))
