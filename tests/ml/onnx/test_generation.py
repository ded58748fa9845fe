"""The nodes that onnxruntime's optimizers and quantizers write for transformers, against onnxruntime."""

import numpy as np
import pytest
from onnx_graphs import compare, proto
from single_nodes import Stored, agree, floats, model_of, whole

import pumice as pm

pytestmark = pytest.mark.host
MS = "com.microsoft::"
LENGTHS = 3, 5, 6


@pytest.fixture(autouse=True)
def symbolic_sizes_must_work(monkeypatch):
    monkeypatch.setenv("PUMICE_STRICT_SIZES", "1")


def ints(*values):
    return np.array(values, np.int32)


def padded(length):
    return (np.arange(length) < [[length], [length - 2]]).astype(np.int32)


GAMMA, BETA = Stored(floats(8)), Stored(floats(8)[::-1].copy())
ANGLES = [Stored(turn(floats(20, 8))) for turn in (np.cos, np.sin)]


@pytest.mark.parametrize(
    ("op", "rest", "details"),
    [
        (f"{MS}Gelu", [], {}),
        (f"{MS}BiasGelu", [GAMMA], {}),
        (f"{MS}FastGelu", [GAMMA], {}),
        (f"{MS}QuickGelu", [], {}),
        (f"{MS}FusedMatMul", [Stored(floats(4, 8))], {"transB": 1, "alpha": 0.5}),
        (f"{MS}FusedMatMul", [...], {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
        ("SimplifiedLayerNormalization", [GAMMA], {"outputs": 2}),
        (f"{MS}SkipLayerNormalization", [..., GAMMA, BETA, GAMMA], {"outputs": [1, 0, 0, 1]}),
        (f"{MS}SkipSimplifiedLayerNormalization", [..., GAMMA], {"outputs": [1, 0, 0, 1], "epsilon": 0.1}),
        (f"{MS}SkipLayerNormalization", [..., GAMMA], {"outputs": 3}),
        (f"{MS}SkipSimplifiedLayerNormalization", [..., GAMMA], {"outputs": [1, 0, 1]}),
        (f"{MS}FusedConv", [Stored(floats(3, 1, 3))], {"activation": "Clip", "activation_params": [-0.5, 0.5]}),
    ],
)
def test_fused_layer(op, rest, details):
    shapes = [(n, 1, 8) if "Conv" in op else (2, n, 8) for n in LENGTHS]
    agree(op, *([floats(*s), *(floats(*s) ** 2 if x is ... else x for x in rest)] for s in shapes), **details)


def test_fused_convolution_adds_before_its_activation():
    inputs = [floats(1, 2, 5, 5), Stored(floats(3, 2, 3, 3)), Stored(floats(3)), floats(1, 3, 5, 5)]
    agree(f"{MS}FusedConv", inputs, pads=[1] * 4, activation="LeakyRelu", activation_params=[0.2])


def test_embedding_layer():
    tables = [Stored(floats(n, 8)) for n in (11, 9, 2)]
    ids = [(whole(2, n, high=11, dtype=np.int32), padded(n)) for n in LENGTHS]
    agree(f"{MS}EmbedLayerNormalization", *([x, x % 2, *tables, GAMMA, BETA, mask] for x, mask in ids), outputs=3)


@pytest.mark.parametrize(
    "mask", [lambda n: None, lambda n: ints(n, 2), lambda n: ints(n, 3, 1, 0), padded], ids=["no", "ends", "both", "2d"]
)
def test_attention_with_its_projection(mask):
    weights = [Stored(floats(8, 20, scale=0.4)), Stored(floats(20))]
    agree(
        f"{MS}Attention",
        *([floats(2, n, 8), *weights, mask(n)] for n in LENGTHS),
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 4],
    )


def test_causal_attention_with_a_past():
    weights, steps = [Stored(floats(8, 24, scale=0.4)), Stored(floats(24))], ((3, 0), (2, 3), (1, 5), (1, 6))
    calls = ([floats(2, n, 8), *weights, padded(n + past), floats(2, 2, 2, past, 4)] for n, past in steps)
    agree(f"{MS}Attention", *calls, outputs=2, num_heads=2, unidirectional=1)


def test_multi_head_attention():
    def call(n, past):
        x, cache = floats(2, n, 8), floats(2, 2, past, 4)
        return [x, x**2, -x, Stored(floats(24)), padded(n + past), floats(1, 2, n, n + past), cache, cache * 2]

    agree(f"{MS}MultiHeadAttention", call(2, 3), call(1, 5), call(1, 6), outputs=3, num_heads=2, unidirectional=1)
    cross = ([floats(2, 3, 8), floats(2, 2, n, 4), floats(2, 2, n, 4) ** 2, Stored(floats(24))] for n in LENGTHS)
    agree(f"{MS}MultiHeadAttention", *cross, num_heads=2, scale=0.3)


@pytest.mark.parametrize(
    ("is_packed", "details"),
    [
        (False, {}),
        (True, {"do_rotary": 1}),
        (False, {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3, "softcap": 2.0}),
    ],
)
def test_grouped_query_attention(is_packed, details):
    def call(length, kept, lasts):
        x, cache = floats(len(lasts), length, 128), floats(len(lasts), 2, kept, 16)
        parts = [x, None, None] if is_packed else np.split(x, [64, 96], 2)
        return [*parts, cache, -cache, ints(*lasts), np.int32(max(lasts) + 1), *ANGLES[: 2 * len(details)]]

    steps = call(5, 0, [4, 4]), call(1, 5, [5, 3]), call(1, 6, [6, 4]), call(1, 12, [7, 5]), call(3, 4, [6])
    agree(f"{MS}GroupQueryAttention", *steps, outputs=3, num_heads=4, kv_num_heads=2, **details)


def test_a_prompt_takes_only_the_first_of_its_positions():
    def call(length, kept):
        x, cache, total = floats(2, length, 32), floats(2, 1, kept, 16), kept + length
        lengths, positions = [ints(total - 1, total - 1), np.int32(total)], whole(2, length, high=15, dtype=np.int64)
        return [x, x[..., :16], x[..., 16:], cache, -cache, *lengths, *ANGLES, positions]

    agree(f"{MS}GroupQueryAttention", call(4, 0), call(1, 4), outputs=3, num_heads=2, kv_num_heads=1, do_rotary=1)


def test_a_growing_cache_needs_no_new_recording():
    def call(past):
        x, cache = floats(1, 1, 16), floats(1, 1, past, 8)
        return [x, x[..., :8], x[..., 8:], cache, -cache, ints(past), np.int32(past + 1)]

    model = agree(f"{MS}GroupQueryAttention", *map(call, range(2, 12)), outputs=3, num_heads=2, kv_num_heads=1)
    assert len(list(model.graphs())) == 2


@pytest.mark.needs
def test_a_float16_cache_is_never_widened():
    x, cache = floats(1, 1, 32).astype(np.float16), floats(1, 1, 4, 16).astype(np.float16)
    angles = [Stored(one.array.astype(np.float16)) for one in ANGLES]
    inputs = [x, x[..., :16], x[..., 16:], cache, -cache, ints(4), np.int32(5), *angles]
    details = {"outputs": 3, "num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
    (executable,) = agree(f"{MS}GroupQueryAttention", inputs, tolerance=4e-3, **details).graphs()
    assert "float32" not in str(executable.graph)


def test_rotary_embedding():
    op = f"{MS}RotaryEmbedding"
    agree(op, *([floats(2, n, 32), np.array([n]), *ANGLES] for n in LENGTHS))
    places = ([floats(2, 2, n, 24), whole(2, n, high=20, dtype=np.int64), *ANGLES] for n in LENGTHS)
    agree(op, *places, interleaved=1, rotary_embedding_dim=16, num_heads=2)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, whole(10)), (4, floats(15) + 8), (8, whole(5, 3))])
def test_product_with_packed_weights(bits, zeros):
    weights = [Stored(whole(5, 3, 2 * bits)), Stored(floats(15)), None if zeros is None else Stored(zeros)]
    calls = [[floats(2, n, 40), *weights, None, Stored(floats(5))] for n in (1, *LENGTHS)]
    model = agree(f"{MS}MatMulNBits", *calls, K=40, N=5, bits=bits, block_size=16)
    assert all("quantized_linear" in str(one.graph) and "convert" not in str(one.graph) for one in model.graphs())
    model(x := pm.matrix(calls[0][0], requires_grad=True)).sum().backward()
    assert x.grad.numpy().any()


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, Stored(whole(7, 2))), (8, Stored(whole(7, 3)))])
def test_rows_of_a_packed_table(bits, zeros):
    picks = (whole(2, n, low=-7, high=7, dtype=np.int64) for n in LENGTHS)
    calls = ([Stored(whole(7, 5 * bits)), index, Stored(floats(7, 3)), zeros] for index in picks)
    agree(f"{MS}GatherBlockQuantized", *calls, bits=bits, block_size=16)


@pytest.mark.parametrize(
    ("op", "count", "details", "says"),
    [
        ("MatMulNBits", 3, {"K": 32, "N": 2, "block_size": 32, "bits": 2}, "with bits=2"),
        ("MatMulNBits", 5, {"K": 32, "N": 2, "block_size": 32}, "with g_idx"),
        ("GroupQueryAttention", 12, {"num_heads": 2, "kv_num_heads": 1}, "with 12 inputs"),
        ("FusedConv", 2, {"activation": "Clip"}, "with activation='Clip'"),
    ],
)
def test_other_forms_are_refused_at_load(op, count, details, says):
    with pytest.raises(ValueError, match=f"{op} {says}"):
        pm.load_onnx(model_of(MS + op, [floats(2, 32)] * count, **details))


@pytest.mark.parametrize("axis", [2, 1])
def test_attention_is_recognized_after_onnxs_version_converter(axis):
    text = f"""(float[2, N, N] x) => (float[2, N, N] y) {{
        scores = MatMul (x, x) shape = Shape (scores) flat = Flatten <axis = {axis}> (scores)
        rows = Softmax <axis = -1> (flat) weights = Reshape (rows, shape) y = MatMul (weights, x) }}"""
    model = compare(proto(text), {"x": floats(2, 8, 8)})
    assert ("attention" in str(next(model.graphs()).graph)) == (axis == 2)
