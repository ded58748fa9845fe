"""Each core of the integer kernel, where the driver has it at all."""

import pytest

import helpers
from pumice.ml.ops.integer_products import IntegerConv2d, IntegerMatmul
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
