"""Each pass that knows no operator by name, read from the text of the graph that it gives."""

import logging

import pytest
from graphs import N, assert_text, names, traced

import pumice as pm
from pumice.engine.passes.fusion import fuse
from pumice.engine.passes.hoist import hoist_constants
from pumice.engine.passes.simplify import simplify
from pumice.ml.transforms.pipeline import PASSES

pytestmark = pytest.mark.host


def test_equal_nodes_are_merged_and_unread_ones_dropped():
    w = pm.ones((4, 3))
    assert_text(
        simplify(traced(lambda x: (pm.exp(x), x @ w + x @ w)[1], (N, 4))),
        """
        graph(%0: float32[s0, 4])
          %1: float32[s0, 3] = matmul(%0, @0: float32[4, 3])
          %2: float32[s0, 3] = add(%1, %1)
          return %2
        """,
    )


def test_nodes_are_not_merged_across_a_write_nor_into_one_result():
    def around_a_write(x):
        before = -x
        x[0] = 1.0
        return before + -x

    assert names(simplify(traced(around_a_write, (N, 4)))) == ["neg", "fill", "assign", "neg", "add"]
    assert names(simplify(traced(lambda x: (-x, -x), (N,)))) == ["neg", "neg"]
    assert names(simplify(traced(lambda: pm.rand(4) - pm.rand(4)))).count("noise") == 2


def test_work_on_weights_is_hoisted_unless_it_unpacks_them():
    scale, packed = pm.ones(256), pm.ones((256, 256), "uint8")
    assert_text(
        hoist_constants(traced(lambda x: x @ (packed.astype("float32") * pm.exp(scale)), (N, 256))),
        """
        graph(%0: float32[s0, 256])
          hoisted %1: float32[256] = exp(@0: float32[256])
          %2: float32[256, 256] = convert(@1: uint8[256, 256], dtype='float32', order=(0, 1))
          %3: float32[256, 256] = mul(%2, %1)
          %4: float32[s0, 256] = matmul(%0, %3)
          return %4
        """,
    )


def test_a_mask_that_follows_from_small_constants_is_hoisted():
    places = pm.matrix(list(range(256)))
    graph = hoist_constants(traced(lambda x: x + pm.where(places[:, None] < places, -100.0, 0.0), (N, 256, 256)))
    assert ([node.contract.name for node in graph.hoisted], names(graph)) == (["less", "where"], ["add"])


def test_pointwise_nodes_become_an_epilogue_but_a_value_that_is_returned_reaches_memory():
    w = pm.ones((4, 3))
    assert_text(
        fuse(traced(lambda x: ((y := pm.relu(x @ w + 1)), -pm.exp(y.T)), (N, 4))),
        """
        graph(%0: float32[s0, 4])
          %1: float32[s0, 3] = matmul+add+relu(%0, @0: float32[4, 3])
          %2: float32[3, s0] strides (1, 3) = exp+neg(%1 as float32[3, s0] strides (1, 3))
          return %1, %2
        """,
    )


def test_the_graph_is_logged_after_each_pass(caplog):
    with caplog.at_level(logging.DEBUG, "pumice.compiler"):
        pm.capture(lambda x: x * pm.sigmoid(x))(pm.ones(3))
    logged = [record.getMessage() for record in caplog.records if record.name == "pumice.compiler"]
    assert [text.partition(":")[0] for text in logged[1:]] == [f"after {one.__name__}" for one in PASSES]
    assert "sigmoid" in logged[0] and "silu" in logged[-1]
