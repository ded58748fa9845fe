"""Attention in each of its kernels, forward and backward, against its references and PyTorch."""

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.ml.ops.attention import attend_with_seed
from pumice.ml.samples import Sample, draw

attend = pm.scaled_dot_product_attention
SEED = draw(2, dtype="float32", low=0, high=1, grad=False)
CALLS = {
    "plain": Sample(attend, draw(2, 9, 16, low=-6, high=6), draw(2, 150, 16), draw(2, 150, 16)),
    "causal and ragged": Sample(attend, draw(11, 5), draw(70, 5, order=(1, 0)), draw(70, 7), draw(11, 70), is_causal=True),
    "dropout": Sample(attend_with_seed, draw(2, 3, 8), draw(2, 36, 8), draw(2, 36, 8), draw(2, 1, 36, grad=False), SEED, 0.3),
}
KERNELS = [
    ("direct", "float32"),
    ("few", "float32"),
    ("shared/16x32-t64-bk16", "float32"),
    pytest.param("cooperative", "float16", marks=pytest.mark.needs),
]


@pytest.mark.parametrize(("kernel", "dtype"), KERNELS)
@pytest.mark.parametrize("call", CALLS)
def test_every_kernel_matches_pytorch(call, kernel, dtype):
    with helpers.forced(f"attention/{kernel}"):
        outcome = helpers.check(CALLS[call], dtype)
    assert outcome.checker.launches[0].plan.choices[0].chosen.startswith(kernel)
