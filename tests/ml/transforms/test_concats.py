"""Under capture, the operators before a concat store their results straight into it."""

import graphs
import numpy as np
import pytest
from images import agree_at_every_size, images, labels, plans, weights

import helpers
import pumice as pm
from pumice.engine.passes.schedule import Step, in_levels
from pumice.ml.transforms.pipeline import optimize


def dense_block(x, layers=3):
    features = [pm.max_pool2d(x, 3, 1, 1)]
    for i in range(layers):
        features.append(pm.conv2d(pm.relu(pm.concat(features, 1)), WEIGHTS[i], padding=1))
    return pm.concat(features, 1)


def nested_block(x):
    x = x * 2
    for w in WEIGHTS:
        x = pm.concat([x, pm.conv2d(x, w, padding=1)], 1)
    return x


WEIGHTS = []


@pytest.fixture(autouse=True)
def growing_weights():
    WEIGHTS[:] = [weights(4, 8 + 4 * i, 3, 3) / 4 for i in range(3)]


@pytest.mark.parametrize("block", [dense_block, nested_block])
def test_a_growing_concat_is_never_copied(block):
    assert not {"concat", "convert"} & set(labels(block, *images([8])))


@pytest.mark.host
def test_a_growing_concat_of_any_size():
    assert not {"concat", "convert"} & set(agree_at_every_size(dense_block, [8]))


@pytest.mark.parametrize(
    ("variants", "shape", "settings"),
    [
        (["conv/shared"], (16, 16, 1, 1), {}),
        (["conv3x3/winograd/staged"], (16, 16, 3, 3), {"padding": 1}),
        (["conv3x3/winograd/fused"], (16, 16, 3, 3), {"padding": 1}),
        (["conv_thin/shares"], (4, 16, 3, 3), {"padding": 1}),
        (["depthwise/1x2"], (16, 1, 3, 3), {"padding": 1, "groups": 16}),
        (["depthwise/sliding"], (16, 1, 3, 3), {"padding": 1, "groups": 16}),
        (["conv_groups/rows"], (16, 4, 3, 3), {"padding": 1, "groups": 4}),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_every_kernel_stores_into_a_slice_and_reads_a_residual_from_one(variants, shape, settings):
    w, variants = weights(*shape), [helpers.winograd("fused") if "fused" in one else one for one in variants]

    def function(x):
        x = x * 2
        return pm.concat([x, pm.conv2d(x, w, **settings) + x[:, : shape[0]], x + 1], 1)

    (x,) = images([16], size=(15, 18))
    x[0, 0, 7, 7] = np.nan  # so that Winograd's direct sums store too
    with helpers.forced(*variants):
        assert sorted(labels(function, x)) == ["add", "conv2d+add", "mul"]


@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_pools_and_resizes_store_into_a_slice(kind, use):
    use(helpers.engine_like(kind))

    def function(x, small):
        pooled = pm.avg_pool2d(x, 3, 1, 1), pm.max_pool2d(x, 3, 1, 1)
        return pm.concat([*pooled, *(pm.upsample2d(small, 2, mode) for mode in ("nearest", "bilinear"))], 1)

    assert len(labels(function, *images([8], size=(8, 12)), *images([4], size=(4, 6)))) == 4


@pytest.mark.host
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b: pm.concat([a + 1, b], 1), ["add", "convert"]),
        (lambda a, b: pm.concat([c := a + 1, c], 1), ["add", "convert"]),
        (lambda a, b: pm.concat([(c := a + 1)[:, :4], c[:, 4:], b * 2], 1), ["add", "mul"]),
        (lambda a, b: pm.concat([a + 1, b * 2], 0), ["add", "mul"]),
        (lambda a, b: pm.concat([a + 1, b * 2], 3).sum(0), ["add", "mul", "sum"]),
        (lambda a, b: pm.concat([a[:, :4], a[:, 4:]], 1) * 2, ["mul"]),
        (lambda a, b: pm.concat([a, b], 1), ["concat"]),
        (lambda a, b: (pm.concat([c := a + 1, b], 1), c), ["add", "concat"]),
        (lambda a, b: pm.concat([a[:, :1] + 1, b * 2], 1), ["add", "concat", "mul"]),
        (lambda a, b: pm.concat([c := a + 1, b], 1).sum() + pm.pad(c, (1, 1)).sum(), None),
        (lambda a, b: (y := pm.concat([c := a + 1, b * 2], 1), y[0].copy_(y[1]), c * 2)[::2], None),
        (lambda a, b: (pm.concat([c := a + 1, b * 2], 1), c[0].copy_(b[0]), c * 2)[::2], None),
        (lambda a, b: pm.concat([(a + 1).flip(3), (b * 2).transpose(0, 1).transpose(0, 1)], 1), None),
        (lambda a, b: pm.concat([(c := a + 1), b * 2], 1).sum() + c.permute(0, 2, 3, 1).reshape(-1)[3::5].sum(), None),
    ],
)
def test_what_is_stored_in_place_and_what_is_copied(function, expected):
    found = sorted(labels(function, *images([8, 8], size=(3, 5))))
    assert expected is None or found == expected


@pytest.mark.host
@pytest.mark.parametrize(("inner", "outer"), [(2, 1), (3, 1), (2, 0), (2, 2)])
def test_a_concat_along_a_size_that_varies_may_be_a_piece_of_another(inner, outer):
    def function(a, b):
        return pm.concat([pm.concat([a, b], inner) * 2, pm.concat([b, a], inner)], outer)

    agree_at_every_size(function, [8, 8])


@pytest.mark.host
def test_branches_that_share_a_concat_share_a_level():
    w = weights(8, 8, 1, 1)
    graph = optimize(graphs.traced(lambda x: pm.concat([pm.conv2d(x * n, w) + 1 for n in (1, 2, 3)], 1), (1, 8, 4, 4)))
    engine, nodes = pm.default_engine(), graph.nodes[0].contract.graph.nodes
    steps = [Step(engine.plan(n.contract, [x.spec for x in n.inputs]), n, n.inputs, n.results) for n in nodes]
    assert len({step.level for step in in_levels(steps) if "conv2d" in step.plan.label}) == 1


@pytest.mark.host
def test_gradients_pass_through():
    def step(x):
        dense_block(x).sum().backward()
        grads = tuple(w.grad for w in WEIGHTS)
        for w in WEIGHTS:
            w.grad = None
        return grads

    for w in WEIGHTS:
        w.requires_grad = True
    assert "concat" not in [plan.label for plan in plans(step, *images([8], size=(4, 5)))]


@pytest.mark.host
def test_a_trace_checks_and_replays(tmp_path):
    with pm.trace(path := tmp_path / "run.pmtrace"):
        pm.capture(dense_block)(*images([8], size=(4, 5)))
    trace = pm.Trace.load(path)
    assert trace.check().ok and trace.replay().ok
