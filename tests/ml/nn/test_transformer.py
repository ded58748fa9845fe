"""The modules of a transformer against PyTorch's, with its weights: results and gradients."""

import pickle

import numpy as np
import pytest
import torch

import helpers
import pumice as pm
from pumice import nn

pytestmark = pytest.mark.host
CAUSAL = ~np.tri(5, dtype=bool)
PADDING = np.arange(5) >= np.array([[5], [3]])


def values(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def compare(name, settings, *inputs, **options):
    """An array that is given twice stays one object. Both run with gradients, then ours without."""
    torch.manual_seed(0)
    ours, theirs = (getattr(library, name)(**settings) for library in (nn, torch.nn))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for parameter in theirs.parameters():
        parameter.data.uniform_(-0.7, 0.7)
    ours.load_state_dict(theirs.state_dict())

    def run(module, make):
        arrays = [one for one in (*inputs, *options.values()) if isinstance(one, np.ndarray)]
        made = {id(one): make(one, requires_grad=one.dtype.kind == "f") for one in arrays}
        results = module(*(made[id(one)] for one in inputs), **{k: made.get(id(v), v) for k, v in options.items()})
        results = [one for one in (results if isinstance(results, tuple) else [results]) if one is not None]
        if results[0].requires_grad:
            results[0].backward(make(values(*results[0].shape, seed=9)))
            results += [one.grad for one in (*made.values(), *module.parameters()) if one.requires_grad]
        return results

    wanted = run(theirs, torch.tensor)
    for got, want in zip(run(ours, pm.matrix), wanted, strict=True):
        helpers.assert_close(got.detach(), want, 1e-4)
    with pm.no_grad():
        helpers.assert_close(run(pickle.loads(pickle.dumps(ours)), pm.matrix)[0], wanted[0], 1e-4)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("settings", "shapes", "options"),
    [
        ({"batch_first": True}, [(2, 5, 8)], {"attn_mask": CAUSAL, "key_padding_mask": PADDING}),
        ({"bias": False}, [(5, 8)], {"attn_mask": CAUSAL, "is_causal": True, "average_attn_weights": False}),
        (
            {"kdim": 4, "vdim": 12, "add_bias_kv": True, "add_zero_attn": True},
            [(3, 2, 8), (5, 2, 4), (5, 2, 12)],
            {"attn_mask": values(4, 3, 5)},
        ),
    ],
    ids=["masked", "causal without a batch", "cross"],
)
def test_multihead_attention_follows_pytorch(settings, shapes, options, need_weights):
    inputs = [values(*shape, seed=seed) for seed, shape in enumerate(shapes)] * (3 // len(shapes))
    settings = {"embed_dim": 8, "num_heads": 2, **settings}
    compare("MultiheadAttention", settings, *inputs, need_weights=need_weights, **options)


@pytest.mark.parametrize("need_weights", [False, True])
def test_is_causal_needs_no_mask(need_weights):
    attend, x = nn.MultiheadAttention(8, 2, batch_first=True), pm.matrix(values(2, 5, 8))
    with pm.no_grad():
        masked, _ = attend(x, x, x, pm.matrix(PADDING), need_weights, pm.matrix(CAUSAL))
        helpers.assert_close(attend(x, x, x, pm.matrix(PADDING), need_weights, is_causal=True)[0], masked.numpy())


@pytest.mark.parametrize("settings", [{}, {"norm_first": True, "activation": "gelu", "bias": False}])
def test_encoder_layer_follows_pytorch(settings):
    settings = {"d_model": 8, "nhead": 2, "dim_feedforward": 8, "dropout": 0.0, "batch_first": True, **settings}
    compare("TransformerEncoderLayer", settings, values(2, 5, 8), src_key_padding_mask=PADDING)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_captured_pre_norm_layer_is_seven_launches_and_drops_out_only_in_training(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.5, batch_first=batch_first, norm_first=True)
    x, step = pm.matrix(values(2, 5, 8)), pm.capture(layer)
    with pm.no_grad():
        assert not np.array_equal(step(x), step(x))
        layer.eval()
        with helpers.checked() as checker:
            y = step(x)
        helpers.assert_close(y, layer(x).numpy())
    assert len([one for one in checker.launches if one.plan.contract is not None]) == 7


@pytest.mark.parametrize("settings", [{"padding_idx": -2}, {"max_norm": 0.8, "scale_grad_by_freq": True}])
def test_embedding_follows_pytorch(settings):
    compare("Embedding", {"num_embeddings": 6, "embedding_dim": 4, **settings}, np.array([[4, 0, 4], [5, 0, 0]]))


def test_initial_values_are_pytorchs():
    pm.manual_seed(0), torch.manual_seed(0)
    for name, args in (("Embedding", (50, 80, 3)), ("MultiheadAttention", (256, 2, 0.0, True, True))):
        ours, theirs = (getattr(library, name)(*args).state_dict() for library in (nn, torch.nn))
        for key, want in theirs.items():
            assert ours[key].numpy().std() == pytest.approx(want.std().item(), rel=0.2)
    assert nn.Embedding(4, 2, -1).weight.tolist()[3] == [0, 0]


def attend(**options):
    x = pm.zeros((5, 2, 8))
    return nn.MultiheadAttention(8, 2)(x, options.pop("key", x), x, **options)


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: nn.MultiheadAttention(8, 3), "must divide"),
        (lambda: nn.Embedding(4, 2, 4), "padding_idx must be from -4 to 3"),
        (lambda: nn.Embedding(4, 2)(pm.matrix([-1])).numpy(), "index -1 is out of range for a table of 4 rows"),
        (lambda: nn.Embedding(4, 2)(pm.zeros(3)), "int32 or int64"),
        (lambda: nn.TransformerEncoderLayer(8, 2, activation="tanh"), "activation must be one of"),
        (lambda: attend(key=pm.zeros((4, 2, 8))), r"must be \[L, N, 8\]"),
        (lambda: attend(key_padding_mask=pm.zeros((5, 2))), r"must have shape \(2, 5\)"),
        (lambda: attend(attn_mask=pm.zeros((5, 5), "int32")), "bool or float"),
    ],
)
def test_bad_arguments_are_refused(make, says):
    with pytest.raises((ValueError, TypeError), match=says):
        make()
