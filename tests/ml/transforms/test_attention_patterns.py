"""Attention that is spelled out becomes one node, with the values of the spelled-out form."""

import numpy as np
import pytest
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
    "biased and filled": lambda q, kt, v, seen: pm.softmax(pm.where(seen, (q / 4) @ kt + q[..., :1] * 0.1, -1e9)) @ v,
    "split for a mask": lambda q, kt, v, seen: (
        pm.softmax(((q @ kt).reshape(2, 1, 3, *seen.shape) + bias_of(seen, -30.0)).reshape(2, 3, *seen.shape)) @ v
    ),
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


def test_a_mask_is_not_spread_and_a_scale_is_not_applied_apart():
    def fn(q, k, seen):
        mask = (1 - seen[:, None, None].expand(-1, 1, 5, -1).astype("float32")) * -1e4
        return pm.scaled_dot_product_attention((q / 3).reshape(2, 5, 3, 8).transpose(1, 2), k, k, mask)

    fast, operands = pm.capture(fn), (pm.randn((2, 5, 24)), pm.randn((2, 3, 7, 8)), pm.randn((2, 7)) > 0)
    helpers.assert_close(fast(*operands), fn(*operands).numpy())
    assert [one.plan.outputs[0].shape for one in launches(fast)] == [(2, 1, 1, 7), (2, 3, 5, 8)]
