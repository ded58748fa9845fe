"""Arguments that no operator takes get an error that says so."""

import functools

import numpy as np
import pytest
import torch

import pumice as pm
from pumice import nn

pytestmark = pytest.mark.host

CALLS = {
    "matrix": lambda x, deep: pm.matrix(deep),
    "reshape": lambda x, deep: x.reshape(deep),
    "permute": lambda x, deep: x.permute(deep),
    "expand": lambda x, deep: x.expand(deep),
    "squeeze": lambda x, deep: x.squeeze(deep),
    "index": lambda x, deep: x[deep],
    "slice": lambda x, deep: x[deep:],
    "copy_": lambda x, deep: x.copy_(deep),
    "astype": lambda x, deep: x.astype(deep),
    "sum": lambda x, deep: x.sum(deep),
    "zeros": lambda x, deep: pm.zeros(deep),
    "engine": lambda x, deep: pm.zeros(2, engine=deep),
    "dropout": lambda x, deep: pm.dropout(x, deep),
    "gelu": lambda x, deep: pm.gelu(x, deep),
    "stride": lambda x, deep: pm.conv2d(x[None, None], x[None, None], stride=deep),
    "numpy": lambda x, deep: np.concatenate([x, deep]),
    "Conv2d": lambda x, deep: nn.Conv2d(1, 1, deep),
    "Sequential": lambda x, deep: nn.Sequential(deep),
    "train": lambda x, deep: nn.ReLU().train(deep),
    "load_state_dict": lambda x, deep: nn.PReLU().load_state_dict({"weight": deep}),
}


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("name", CALLS)
def test_a_deeply_nested_argument_gets_a_short_error(name, kind):
    deep = functools.reduce(lambda inner, _: kind([inner]), range(5000), 1)
    with pytest.raises((TypeError, ValueError)) as raised:
        CALLS[name](pm.ones((2, 3)), deep)
    assert len(str(raised.value)) < 300


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_narrow_float_is_kept_or_converted(dtype):
    tensor = torch.tensor([1.5, -0.25]).to(getattr(torch, dtype))
    array = np.array([1.5, -0.25], getattr(pytest.importorskip("ml_dtypes"), dtype))
    for given in (tensor, array):
        assert (pm.matrix(given).dtype, pm.matrix(given).tolist()) == (dtype, [1.5, -0.25])
        assert pm.matrix(given, "float32").tolist() == [1.5, -0.25]
        layer = nn.PReLU(2)
        layer.load_state_dict({"weight": given})
        assert layer.weight.tolist() == [1.5, -0.25]
