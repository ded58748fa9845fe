"""Attention that is spelled out becomes one node, with the values of the spelled-out form."""

import numpy as np
import pytest
import torch
import zoo
from graphs import counted, launches

import helpers
import pumice as pm

pytestmark = pytest.mark.host


def guarded(weights):
    return pm.where(pm.isnan(weights), 0.0, weights)


def bias_of(seen, low):
    return pm.where(seen, 0.0, low)


SPELLINGS = {
    "plain": lambda q, kt, v, seen: pm.softmax(q @ kt) @ v,
    "scaled query": lambda q, kt, v, seen: pm.softmax((q * 0.25) @ kt + bias_of(seen, -3.4e38)) @ v,
    "added infinity": lambda q, kt, v, seen: pm.softmax(bias_of(seen, -np.inf) + q @ kt / 4) @ v,
    "filled": lambda q, kt, v, seen: pm.softmax(pm.where(~seen, -1e9, 0.25 * (q @ kt))) @ v,
    "filled with infinity": lambda q, kt, v, seen: pm.softmax(pm.where(seen, q @ kt, -np.inf)) @ v,
    "exported": lambda q, kt, v, seen: guarded(pm.softmax((q * 0.5) @ (kt * 0.5) + bias_of(seen, -np.inf))) @ v,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_one_node_at_any_length_even_where_a_query_sees_no_key(name):
    def fn(q, k, v, seen):
        heads = (x.transpose(1, 2) for x in (q, k, v))
        y = SPELLINGS[name](next(heads), next(heads).transpose(2, 3), next(heads), seen)
        return -y.transpose(1, 2).reshape(2, -1, 48)

    fast, recordings = counted(fn)
    for queries, keys in (5, 9), (7, 12), (6, 11):
        q, k, v = (pm.randn((2, n, 3, 16)) for n in (queries, keys, keys))
        seen = pm.matrix(np.tri(queries, keys, -1, bool))
        helpers.assert_close(fast(q, k, v, seen), fn(q, k, v, seen).numpy())
    assert [one.plan.label for one in launches(fast)][-2:] == ["attention", "neg"] and len(recordings) == 2


@pytest.mark.parametrize("name", ["filled", "filled with infinity"])
def test_a_nan_in_a_key_that_a_fill_hides_does_not_reach_the_result(name):
    q, kt, v, seen = pm.randn((2, 5, 16)), pm.randn((2, 16, 9)), pm.randn((2, 9, 16)), pm.matrix(np.tri(5, 9, 0, bool))
    kt[:, :, -1] = np.nan
    want = SPELLINGS[name](q, kt, v, seen).numpy()
    assert np.isfinite(want).all()
    helpers.assert_close(pm.capture(SPELLINGS[name])(q, kt, v, seen), want)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: pm.softmax(x @ x.T, 0) @ x,
        lambda x: pm.softmax(pm.where(x > 0, x @ x.T, -2.0)) @ x,
        lambda x: ((weights := pm.softmax(x @ x.T)) @ x) + weights,
    ],
)
def test_a_near_miss_is_left_alone(fn):
    fast, x = pm.capture(fn), pm.randn((4, 4))
    helpers.assert_close(fast(x), fn(x).numpy())
    assert "attention" not in str(next(fast.graphs()).graph)


def test_heads_that_are_repeated_for_their_queries_are_not_copied():
    def fn(q, k, v):
        k, v = (x.unsqueeze(2).expand(-1, -1, 3, -1, -1).reshape(2, 6, -1, 8) for x in (k, v))
        return pm.softmax(q @ k.transpose(2, 3)) @ v

    fast = pm.capture(fn)
    for keys in (5, 7, 9):
        q, k, v = pm.randn((2, 6, 1, 8)), pm.randn((2, 2, keys, 8)), pm.randn((2, 2, keys, 8))
        helpers.assert_close(fast(q, k, v), fn(q, k, v).numpy())
    assert [[one.plan.label for one in graph.launches] for graph in fast.graphs()] == [["attention"]] * 2


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 14), (True, None)])
def test_an_exported_pre_norm_block_is_seven_launches(dynamo, opset, tmp_path):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.LayerNorm(32), torch.nn.LayerNorm(32)
            self.qkv, self.out, self.up, self.down = (
                torch.nn.Linear(*n) for n in ((32, 96), (32, 32), (32, 64), (64, 32))
            )

        def forward(self, x):
            q, k, v = self.qkv(self.first(x)).reshape(2, 10, 3, 4, 8).permute(2, 0, 3, 1, 4).unbind(0)
            attended = torch.nn.functional.scaled_dot_product_attention(q, k, v)
            x = x + self.out(attended.transpose(1, 2).reshape(x.shape))
            return x + self.down(torch.nn.functional.gelu(self.up(self.second(x))))

    block, x = zoo.seeded(Block), zoo.images(2, 10, 32)
    model = pm.load_onnx(zoo.export(block, x, tmp_path / "block.onnx", dynamo, (), opset))
    helpers.assert_close(model.run(None, {"x": x})[0], block(torch.tensor(x)))
    assert len(launches(model)) == 7, str(next(model.graphs()).graph)
