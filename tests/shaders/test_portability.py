"""The code that only some drivers get, run on this one."""

import dataclasses

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.shaders.kernel import KernelVariant
from pumice.shaders.reflection import _declarations


def test_the_declaration_of_nan_names_each_width():
    defines = {"THREADS": "64", "x_DTYPE": "float32", "y_DTYPE": "float32", "x_BINDING": "0", "y_BINDING": "1"}
    defines |= {"x_REACH": "DIRECT", "y_REACH": "DIRECT", "PRESERVED": "32,64"}
    declared = list(_declarations(KernelVariant("nan_probe", tuple(defines.items())).spirv()))
    assert (17, [4466]) in declared
    assert {words[2] for opcode, words in declared if opcode == 16 and words[1] == 4461} == {32, 64}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_values_are_told_by_their_bits_where_a_kernel_cannot_ask_for_them(use, dtype):
    use(helpers.engine_like(without=("nan_preservation",)))
    x = np.array([np.nan, -np.nan, np.inf, -np.inf, np.finfo(dtype).max, 0, np.inf], dtype)
    x[-1:].view(f"u{x.itemsize}")[0] += 1  # the NaN that is nearest to infinity
    assert pm.isnan(pm.matrix(x)).numpy().tolist() == [True, True, False, False, False, False, True]
    assert pm.isinf(pm.matrix(x)).numpy().tolist() == [False, False, True, True, False, False, False]


def test_metals_wide_products_are_exact(engine):
    a, b = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 7, 111))
    a[0, 0] = b[0, 0] = 2**32 - 1
    with pm.Engine(dataclasses.replace(engine.device, quirks=frozenset(["metal"]))):
        np.testing.assert_array_equal((pm.matrix(a) * pm.matrix(b.T.copy()).T).numpy(), a * b)
