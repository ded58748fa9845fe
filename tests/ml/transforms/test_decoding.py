"""On a GPU, a decoder's layer is a few nodes around its attention, and gives what its operators give one by one."""

import numpy as np
import pytest
from single_nodes import floats, whole

import helpers
import pumice as pm
from pumice.ml.ops.quantized import quantized_linear

WIDTH, HEADS = 64, 2


def weights(kind, engine, outputs, seed):
    if kind == "4 bits":
        packed = [pm.matrix(x, engine=engine) for x in (whole(outputs, 2, 16) + seed, floats(outputs, 2, scale=0.02))]
        return lambda x: quantized_linear(x, *packed)
    w, bias = (pm.matrix(np.roll(x, seed), engine=engine) for x in (floats(WIDTH, outputs) / 8, floats(outputs)))
    rows = w.T.contiguous()
    return (lambda x: x @ w + bias) if kind == "columns" else (lambda x: pm.linear(x, rows))


def names(fast):
    graph = next(fast.graphs()).graph.nodes[0].contract.graph
    return [node.contract.name for node in graph.nodes]


@pytest.mark.parametrize(("kind", "is_packed"), [("columns", False), ("rows", True), ("4 bits", True)])
def test_a_layer_is_the_products_of_its_row_then_attention_and_a_gate(kind, is_packed):
    engine = helpers.engine_like("discrete")
    qkv = [weights(kind, engine, WIDTH * (3 if is_packed else 1), i) for i in range(3)]
    out, gate, up = (weights(kind, engine, n, 4 + i) for i, n in enumerate((WIDTH, 48, 48)))
    gamma, cos, sin = (pm.matrix(x, engine=engine) for x in (floats(WIDTH), floats(1, 32), floats(32)))

    def turned(x):
        return x * cos + pm.concat([-x[..., 16:], x[..., :16]], -1) * sin

    def layer(x, keys, values):
        normal = x * pm.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma
        parts = qkv[0](normal).reshape(3, WIDTH) if is_packed else [product(normal) for product in qkv]
        q, k, v = (part.reshape(1, HEADS, 1, -1) for part in parts)
        keys, values = pm.concat([keys, turned(k)], 2), pm.concat([values, v], 2)
        attended = pm.scaled_dot_product_attention(turned(q), keys, values).reshape(1, WIDTH)
        normal = pm.layer_norm(x + out(attended), WIDTH)
        return pm.silu(gate(normal)) * up(normal), keys, values

    fast = pm.capture(layer)
    got = want = None, *(pm.matrix(floats(1, HEADS, 3, 32) * sign, engine=engine) for sign in (1, -1))
    for i in range(3):
        x = pm.matrix(floats(1, WIDTH) + i, engine=engine)
        with helpers.checked():
            got = fast(x, *got[1:])
        for a, b in zip(got, want := layer(x, *want[1:]), strict=True):
            helpers.assert_close(a, b.numpy(), 1e-4)
    work = [name.partition("+")[0] for name in names(fast) if name not in ("extend", "arange", "mul", "fill")]
    assert work == ["vector_products", "attended_product", "vector_product"]


@pytest.mark.parametrize(("keys", "without"), [(1, ()), (300, ("subgroup_operations",)), (1100, ()), (2100, ())])
def test_a_product_joins_the_parts_of_attention(keys, without):
    engine = helpers.engine_like("discrete", without)
    q, k = (pm.matrix(floats(1, heads, rows, 16), engine=engine) for heads, rows in ((4, 1), (2, keys)))
    mask, out = pm.matrix(np.arange(keys) >= keys // 3, engine=engine), weights("rows", engine, 20, 0)

    def attend(q, k):
        return out(pm.scaled_dot_product_attention(q, k, k.flip(3), mask, enable_gqa=True).reshape(1, WIDTH))

    with helpers.checked():
        y = (fast := pm.capture(attend))(q, k)
    helpers.assert_close(y, attend(q, k).numpy(), 1e-4)
    assert names(fast) == ["attended_product"]


def test_a_norm_that_does_not_fit_in_shared_memory_is_done_apart():
    engine = helpers.engine_like("discrete", shared_memory=16384)
    x, w = (pm.matrix(floats(rows, 4096), engine=engine) for rows in (1, 3))
    with helpers.checked():
        (fast := pm.capture(lambda x: pm.linear(pm.rms_norm(x, 4096), w)))(x)
    *norm, product = [one.kernel.name for one in next(fast.graphs()).launches[0].plan.dispatches]
    assert product == "vector_product" and norm in (["rows"], ["reduce", "map"])  # Small workgroups hold no such row.


def test_a_product_does_not_move_past_a_write_to_its_row():
    engine = helpers.engine_like("discrete")
    gate, up = weights("rows", engine, 48, 1), weights("rows", engine, 48, 2)

    def gated(x):
        a, b = gate(x), up(x)
        x += 1
        return pm.relu(a) * b

    given = [pm.matrix(floats(WIDTH), engine=engine) for _ in range(2)]
    helpers.assert_close(pm.capture(gated)(given[0]), gated(given[1]).numpy())


@pytest.mark.parametrize("rows", [(1,), (3, 1)])
def test_sines_with_more_axes_than_the_product_stay_apart(rows):
    engine = helpers.engine_like("discrete")
    product = weights("rows", engine, 32, 0)
    x, cos, sin = (pm.matrix(floats(*shape), engine=engine) for shape in ((WIDTH,), (2, 16), (*rows, 2, 16)))

    def turned(x):
        pairs = product(x).reshape(2, 16)
        return pairs * cos + pairs.flip(0) * sin

    helpers.assert_close(pm.capture(turned)(x), turned(x).numpy())


def test_bfloat16_weights_join_their_norm_on_the_least_device():
    engine = helpers.engine_like("discrete", bindings=4, invocations=128, shared_memory=16384)
    x, w = pm.matrix(floats(1, WIDTH), engine=engine), pm.matrix(floats(WIDTH, 96), "bfloat16", engine=engine)

    def gated(x):
        normal = pm.rms_norm(x, WIDTH, w.flatten()[:WIDTH])
        return pm.silu(normal @ w[:, :48]) * (normal @ w[:, 48:])

    with helpers.checked():
        y = (fast := pm.capture(gated))(x)
    helpers.assert_close(y, gated(x).numpy(), 1e-4)
    assert names(fast) == ["vector_product"]


@pytest.mark.needs
@pytest.mark.parametrize(("computed", "stored"), [("float16", "bfloat16"), ("bfloat16", "float16")])
def test_a_cast_between_floats_of_one_size_still_rounds(computed, stored):
    engine = helpers.engine_like("discrete")
    x, w = (pm.matrix(one, computed, engine=engine) for one in (floats(1, WIDTH), floats(WIDTH, WIDTH)))
    y = pm.capture(lambda x: (pm.rms_norm(x, (WIDTH,)) @ w).astype(stored).astype("float32"))(x)
    np.testing.assert_array_equal(y.numpy(), y.astype(stored).astype("float32").numpy())
