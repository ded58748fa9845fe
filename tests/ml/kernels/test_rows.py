"""Softmax, layer norm and RMS norm in every form of their kernel."""

import numpy as np
import pytest
import torch

import helpers
import pumice as pm
from pumice.engine.ir import sizes
from pumice.engine.ir.formulas import compile_formulas
from pumice.engine.ir.spec import FLOAT32, Spec
from pumice.engine.lowering.plan import make_plan
from pumice.ml.ops.softmax import Softmax
from pumice.ml.samples import Sample, draw

VARIANTS = ["rows/serial", "rows/tree", "rows/shuffle", "rows/staged"]
CALLS = [
    Sample(pm.layer_norm, draw(5, 200, low=8, high=12), (200,), draw(200), draw(200)),
    Sample(pm.rms_norm, draw(37, 9), (9,), draw(9), 1e-6),
    Sample(pm.softmax, draw(2, 21, 35), 1),
    Sample(pm.log_softmax, draw(2, 9001)),  # longer than the registers hold
]


# Shuffles need rows that adjoin in memory, and one invocation cannot sum the longest row alone.
CANNOT_RUN = [(CALLS[2], "rows/shuffle"), (CALLS[3], "rows/serial")]


@pytest.mark.parametrize(
    ("sample", "variant"), [(s, v) for s in CALLS for v in VARIANTS if (s, v) not in CANNOT_RUN], ids=str
)
def test_every_variant_matches_pytorch(sample, variant, engine):
    if variant == "rows/shuffle" and "subgroup_operations" not in engine.device.features:
        pytest.skip("this device cannot require a subgroup size")
    with helpers.forced(variant):
        helpers.check(sample)


@pytest.mark.parametrize("sample", CALLS[:3], ids=repr)
def test_forward_and_backward_are_one_dispatch_each(sample):
    forward, backward, *_ = helpers.check(sample).checker.launches
    assert helpers.kernels_of(forward.plan) == helpers.kernels_of(backward.plan) == ["rows"]


@pytest.mark.needs
@pytest.mark.parametrize("variant", ["rows/tree", "rows/staged"])
def test_what_follows_a_norm_goes_into_its_store(variant):
    x, gate = (torch.randn(shape, generator=torch.manual_seed(0)) for shape in ((3, 5, 16), (3, 1, 16)))
    step = pm.capture(lambda x, gate: (pm.layer_norm(x, 16) * gate).astype("float16"))
    with helpers.forced(variant), helpers.checked() as checker:
        y = step(pm.matrix(x.numpy()), pm.matrix(gate.numpy()))
    assert [one.plan.label.count("+") for one in checker.launches if "layer_norm" in one.plan.label] == [2]
    helpers.assert_close(y, torch.layer_norm(x, (16,)) * gate)


@pytest.mark.needs
def test_norms_take_a_weight_of_another_dtype():
    for narrow, wide in (("float16", "float32"), ("float32", "float64")):
        for x, weight in ((narrow, wide), (wide, narrow)):
            sample = Sample(pm.layer_norm, draw(3, 8, dtype=x), (8,), draw(8, dtype=weight))
            assert helpers.check(sample).results[0].dtype == x


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_an_empty_norm_has_gradients(shape):
    x, weight = (pm.matrix(np.ones(one, np.float32), requires_grad=True) for one in (shape, shape[1]))
    pm.layer_norm(x, shape[1], weight).sum().backward()
    assert (x.grad.shape, weight.grad.tolist()) == (shape, [0] * shape[1])


@pytest.mark.host
@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_one_dispatch_serves_every_row_length(kind):
    symbols = sizes.Symbols()
    x = Spec.dense((symbols.unknown(12), symbols.unknown(40)), FLOAT32)
    (dispatch,) = make_plan(helpers.engine_like(kind), Softmax(1), [x]).dispatches
    formulas = compile_formulas(symbols, [dispatch.push_constants["terms"]])
    assert [formulas([5, length]) for length in (2, 41, 2000)] == [(2,), (41,), (2000,)]
