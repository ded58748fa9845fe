"""Whole networks give the same results whatever the device's limits, and the same bits on every run."""

import dataclasses

import numpy as np
import pytest
import torch

import helpers
import pumice as pm
from pumice.engine.vulkan import splitter
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.operator import Operator, apply_all


def network(m, concat, x, w):
    """A residual block inside a U-Net, and a classifier on that. `m` is Pumice or torch.nn.functional."""
    skip = m.relu(m.batch_norm(m.conv2d(x, w[0], padding=1), None, None, training=True))
    low = m.avg_pool2d(skip, 2)
    low = m.silu(m.conv2d(low, w[1], padding=1, groups=8) + low)
    y = m.conv2d(concat([m.interpolate(low, scale_factor=2, mode="bilinear"), skip], 1), w[2])
    return y, (y * y).mean() - m.log_softmax(m.linear(m.max_pool2d(y, 4).mean((2, 3)), w[3]), 1)[:, 0].sum()


def arrays(side):
    random = np.random.default_rng(0)
    shapes = [(2, 4, side, side), (8, 4, 3, 3), (8, 1, 3, 3), (8, 16, 1, 1), (5, 8)]
    return [random.uniform(-0.5, 0.5, shape).astype("float32") for shape in shapes]


def trained(engine, side, how=lambda step: step):
    """The network's output, its loss, and every gradient."""
    x, *w = leaves = [pm.matrix(array, requires_grad=True, engine=engine) for array in arrays(side)]

    def step():
        y, loss = network(pm, pm.concat, x, w)
        loss.backward()
        return y, loss

    return [result.numpy() for result in (*how(step)(), *(leaf.grad for leaf in leaves))]


def assert_matches_pytorch(results, side):
    x, *w = leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays(side)]
    y, loss = network(torch.nn.functional, torch.cat, x, w)
    loss.backward()
    for got, want in zip(results, (y, loss, *(leaf.grad for leaf in leaves)), strict=True):
        helpers.assert_close(got, want)


def dispatches(engine):
    return [dispatch for plan in engine.plans.values() for dispatch in plan.dispatches]


def test_a_network_is_right_with_a_binding_range_of_one_mebibyte():
    engine = helpers.engine_like(binding_range=1 << 20, bindings=12)
    assert_matches_pytorch(trained(engine, 132, pm.capture), 132)
    assert sum(binding.size > 1 << 20 for dispatch in dispatches(engine) for binding in dispatch.bindings) > 20


@pytest.mark.parametrize("kind", ["cpu", "discrete"] if helpers.FULL else ["cpu"])
def test_a_network_is_right_with_a_small_grid(kind):
    engine = helpers.engine_like(kind, grid=7)
    with helpers.checked():
        assert_matches_pytorch(trained(engine, 28), 28)
    assert max(max(dispatch.workgroups) for dispatch in dispatches(engine)) <= 7
    assert any(dispatch.workgroups[1] > 1 for dispatch in dispatches(engine))


@pytest.mark.host
def test_folding_and_paging_cover_the_work_within_the_limits(engine):
    limits = helpers.engine_like(grid=7).device.limits
    for groups in range(1, 7**3 + 1):
        folded = splitter.fold(groups, limits)
        assert max(folded) <= 7 and groups <= np.prod(folded) < 2 * groups
    limits = helpers.engine_like(binding_range=1 << 20).device.limits
    assert splitter.pages(256, 1 << 20, limits) == [(256, 1 << 20)]
    assert splitter.pages(256, 4 + (1 << 20), limits) == [(256, 1 << 20), (256 + (1 << 20), 4)]


@pytest.mark.host
def test_an_operand_that_needs_more_bindings_than_the_device_has_is_refused():
    x = pm.matrix(np.zeros(7 << 18, "float32"), engine=helpers.engine_like(binding_range=1 << 20, bindings=12))
    with pytest.raises(ValueError, match=r"do not fit the 12 bindings.*smaller batches"):
        x + 1


def is_bundled(dispatch):
    return any(binding.name == "bundle" for binding in dispatch.bindings)


def test_a_network_is_right_with_four_bindings():
    engine = helpers.engine_like(bindings=4)
    with helpers.checked():
        assert_matches_pytorch(trained(engine, 28), 28)
    assert max(len(dispatch.bindings) for dispatch in dispatches(engine)) == 4
    assert any(map(is_bundled, dispatches(engine)))


def test_tensors_that_need_six_pages_apart_fit_four_together():
    engine = helpers.engine_like(binding_range=1 << 20, bindings=4)
    a, b = np.random.default_rng(0).standard_normal((2, 300_001), np.float32)
    x, y = pm.matrix(a, engine=engine), pm.matrix(b, engine=engine)
    assert np.array_equal((x[1:] - y[:-1]).numpy(), a[1:] - b[:-1])
    assert any(map(is_bundled, dispatches(engine)))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_outputs_in_a_bundle_may_lie_between_each_other(dtype):
    """Each gets back only what the kernel wrote to it, though all are copied with their neighbours."""

    @dataclasses.dataclass(frozen=True)
    class Count(Operator):
        name, version = "count", 1  # and not among the contracts that other tests go through
        writes = tuple(range(6))

        def infer(self, *columns):
            return ()

        def lower(self, on, *columns):
            body = " ".join(f"y{i} = VALUE(y{i})({i + 1});" for i in range(6))
            map_elements(on, body, reads={}, writes={f"y{i}": column for i, column in enumerate(columns)})

    table = pm.zeros((5, 7), dtype, engine=helpers.engine_like(bindings=4))
    apply_all(Count(), [table[:, i] for i in range(6)])
    assert table.numpy().tolist() == [[1, 2, 3, 4, 5, 6, 0]] * 5


def test_every_run_gives_the_same_bits(engine):
    first = trained(engine, 28)
    with pm.Engine() as other:
        other.red_zone = engine.red_zone
        runs = [trained(engine, 28), trained(other, 28)]
    for run in runs:
        assert [array.tobytes() for array in run] == [array.tobytes() for array in first]
