"""Each spelling of the rotary embedding is one dispatch for queries and keys together."""

import numpy as np
import pytest
from graphs import counted, launches, names, traced

import helpers
import pumice as pm
from pumice.ml.ops.rotary import turn_pairs
from pumice.ml.transforms.rotary import match_rotary

pytestmark = pytest.mark.host


def halves(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + pm.concat([-x[..., half:], x[..., :half]], -1) * sin


def neighbours(x, cos, sin):
    return x * cos + pm.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin


def with_repeated_angles(x, cos, sin):
    half = x.shape[-1] // 2
    return neighbours(x, *(one[:, :half, None].expand(-1, -1, 2).flatten(1) for one in (cos, sin)))


def half_by_half(x, cos, sin):
    half = x.shape[-1] // 2
    a, b, cos, sin = x[..., :half], x[..., half:], cos[..., :half], sin[..., :half]
    return pm.concat([a * cos - b * sin, a * sin + b * cos], -1)


def pair_by_pair(x, cos, sin):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., ::2]
    return pm.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def as_in_onnx(x, cos, sin):
    half = x.shape[-1] // 2
    pairs = x.reshape(*x.shape[:-1], 2, half)
    return turn_pairs(pairs, cos[:, None, :half], sin[:, None, :half], -2).flatten(-2)


def whole(turn, x, cos, sin):
    return turn(x, cos, sin)


def first_columns(turn, x, cos, sin):
    return pm.concat([turn(x[..., :8], cos[:, :8], sin[:, :8]), x[..., 8:]], -1)


def later_rows(turn, x, cos, sin):
    return pm.concat([x[:, :, :2], turn(x[:, :, 2:], cos[2:], sin[2:])], 2)


def both_parts(turn, x, cos, sin):
    return later_rows(lambda *operands: first_columns(turn, *operands), x, cos, sin)


def queries_and_keys(part, turn):
    """Heads lie as a projection leaves them, and the keys have fewer."""

    def fn(x, cos, sin):
        heads = x.reshape(*x.shape[:2], 5, 20).transpose(1, 2)
        return tuple(part(turn, one, cos, sin).transpose(1, 2) for one in (heads[:, :3], heads[:, 3:]))

    return fn


def operands(tokens):
    return pm.randn((2, tokens, 100)), pm.randn((tokens, 20)), pm.randn((tokens, 20))


@pytest.mark.parametrize("turn", [halves, neighbours, with_repeated_angles, half_by_half, pair_by_pair, as_in_onnx])
@pytest.mark.parametrize("part", [whole, first_columns, later_rows, both_parts])
def test_each_spelling_is_one_launch(turn, part):
    fast, given = pm.capture(fn := queries_and_keys(part, turn)), operands(6)
    for got, want in zip(fast(*given), fn(*given), strict=True):
        helpers.assert_close(got, want.numpy())
    labels = [launch.plan.label for launch in launches(fast)]
    # An eager stack may give another layout than x's, which the results keep. Attention would read them where they lie.
    assert labels == ["rotary"] or (turn is pair_by_pair and labels == ["rotary", "convert", "convert"])


def test_one_recording_serves_every_length():
    fast, recordings = counted(fn := queries_and_keys(both_parts, neighbours))
    for tokens in 6, 7, 13, 9:
        for got, want in zip(fast(*(given := operands(tokens))), fn(*given), strict=True):
            helpers.assert_close(got, want.numpy())
    assert len(recordings) == 2 and len(launches(fast)) == 1


def test_what_is_not_turned_is_copied_whatever_its_partner_holds():
    x, cos, sin = (one.numpy() for one in operands(6))
    x[:, 0, 0] = cos[2] = np.inf
    q, _ = pm.capture(queries_and_keys(both_parts, halves))(*map(pm.matrix, (x, cos, sin)))
    expected = x.reshape(2, 6, 5, 20)[:, :, :3]
    np.testing.assert_array_equal(q.numpy()[:, :2], expected[:, :2])
    np.testing.assert_array_equal(q.numpy()[..., 8:], expected[..., 8:])


@pytest.mark.parametrize(
    ("fn", "last"),
    [
        (lambda x, cos, sin: halves(x, cos[:1], sin[:1]), "add"),  # one position, as in a decoder's step
        (lambda x, cos, sin: pm.concat([cos, halves(x, cos, sin)], 0), "concat"),  # a cache
        (lambda x, cos, sin: x * cos + pm.concat([-x[:, 4:], x[:, :4]], -1)[:, None] * sin, "add"),
        (lambda x, cos, sin: halves(x[:1], cos, sin), "add"),
        (lambda x, cos, sin: x * cos + pm.concat([-x[:, :4], x[:, 4:]], -1) * sin, "add"),
        (lambda x, cos, sin: x * cos + pm.stack([-x[:, 4:], x[:, :4]], -1).flatten(1) * sin, "add"),
        (lambda x, cos, sin: x * cos + pm.concat([-x[:, 1::2], x[:, ::2]], -1) * sin, "add"),
    ],
)
def test_what_stays_pointwise(fn, last):
    found = names(match_rotary(traced(fn, (6, 8), (6, 8), (6, 8))))
    assert "rotary" not in found and found[-1] == last


def test_columns_from_elsewhere_are_still_joined():
    def fn(x, cos, sin):
        return pm.concat([halves(x[:, :8], cos, sin), x[:, 9:]], -1)

    assert names(match_rotary(traced(fn, (6, 12), (6, 8), (6, 8)))) == ["rotary", "concat"]


def test_a_concat_of_one_operand_is_left_alone():
    def fn(x, cos, sin):
        return pm.concat([x], 0), pm.concat([halves(x[:, :8], cos, sin)], -1)

    assert names(match_rotary(traced(fn, (6, 12), (6, 8), (6, 8)))) == ["concat", "rotary", "concat"]
