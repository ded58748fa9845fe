"""Indexing by Matrices of integers and bools, embedding, multinomial, and the kernels of sums and sorts."""

import numpy as np
import pytest
import torch

import helpers
import pumice as pm

X = np.random.default_rng(0).standard_normal((4, 5, 6), np.float32)
ROWS, COLUMNS, ALL = np.array([2, -4, 1]), np.array([[4], [-4]], np.int32), slice(None)
KEYS = {
    "rows": ROWS,
    "a list": [3, 0],
    "a range and a column for each row": (range(3), ROWS),
    "a tuple inside the key": (ALL, (4, 0)),
    "no rows": np.zeros(0, np.int64),
    "last axis": (..., ROWS),
    "two that broadcast": (ROWS, COLUMNS),
    "two behind a slice": (slice(1, 3), COLUMNS, ROWS),
    "two apart": (ROWS, slice(1, None, 2), COLUMNS),
    "a number apart": (1, ALL, ROWS),
    "no axes, apart": (np.array(1), ALL, ROWS),
    "a new axis": (None, ALL, ROWS, None),
    "a whole mask": X > 0,
    "a mask of rows": X[:, :, 0] > 0,
    "a mask of the last axes": (..., X[0] > 0),
    "a mask and indices": (np.array([True, False, True, True]), ALL, ROWS),
    "an empty mask": X[:, 0, 0] > 9,
    "a mask with no axes": np.array(True),
}


def key_for(make, key):
    items = tuple(
        make(item) if isinstance(item, np.ndarray) else item for item in (key if type(key) is tuple else [key])
    )
    return items if type(key) is tuple else items[0]


def both(function, key, *arrays):
    """Values and gradients are PyTorch's."""
    ours, theirs = (
        [pm.matrix(x, requires_grad=True) for x in arrays],
        [torch.tensor(x).requires_grad_() for x in arrays],
    )
    got, want = function(key_for(pm.matrix, key), *ours), function(key_for(torch.tensor, key), *theirs)
    helpers.assert_close(got.detach(), want)
    (got * got).sum().backward(), (want * want).sum().backward()
    for x, tensor in zip(ours, theirs, strict=True):
        helpers.assert_close(x.grad, tensor.grad)


@pytest.mark.parametrize("name", KEYS)
def test_a_read_is_pytorchs(name):
    both(lambda key, x: x[key], KEYS[name], X)


@pytest.mark.parametrize("name", KEYS)
def test_a_write_is_pytorchs(name):
    def written(key, x, values):
        y = x.clone()
        y[key] = values
        return y

    shape = torch.tensor(X)[key_for(torch.tensor, KEYS[name])].shape
    values = np.random.default_rng(1).standard_normal(tuple(shape), np.float32)
    both(written, KEYS[name], X, values)
    for source in (values, 7):  # with no gradient, in place
        x, tensor = pm.matrix(X), torch.tensor(X)
        view = x[0]
        x[key_for(pm.matrix, KEYS[name])] = source
        tensor[key_for(torch.tensor, KEYS[name])] = torch.tensor(source).float()
        assert x.tolist() == tensor.tolist() and view.tolist() == tensor[0].tolist()


def test_repeated_indices_add_their_gradients():
    both(lambda key, x: x[key], (np.array([1, 1, 3, 1]), np.array([0, 0, 2, 0])), X)


def test_a_write_may_go_through_a_view_and_read_its_own_target():
    x = pm.arange(6)
    with helpers.checked() as checker:
        x.flip(0)[pm.matrix([0, 1, 2])] = x[3:]
    assert x.tolist() == [0, 1, 2, 5, 4, 3] and "scatter" not in [one.plan.label for one in checker.launches]
    x[[0, 1]] += 10
    assert x.tolist() == [10, 11, 2, 5, 4, 3]


def test_a_write_leaves_what_a_gradient_needs_or_says_so():
    w, x = pm.matrix([1.0, 2.0], requires_grad=True), pm.matrix([3.0, 4.0])
    y = (w * x).sum()
    x[pm.matrix([0])] = 9
    with pytest.raises(RuntimeError, match="writ"):
        y.backward()
    with pytest.raises(RuntimeError, match="leaf"):
        w[pm.matrix([0])] = 1


def test_a_capture_reads_and_writes_by_indices_and_fills_by_a_mask():
    @pm.capture
    def step(cache, places, rows):
        cache[:, places] = rows
        cache[cache < 0] = 0
        return cache[:, places] + 1

    cache, want = pm.zeros((2, 9)), np.zeros((2, 9), np.float32)
    for places in ([0, 4], [8, 1], [2, 3, 5], [7, 6, 4, 0]):
        want[:, places] = np.maximum(rows := X[0, :2, : len(places)], 0)
        helpers.assert_close(step(cache, pm.matrix(places), pm.matrix(rows)), want[:, places] + 1)
        assert cache.tolist() == want.tolist()
    with pytest.raises(pm.CaptureError, match=r"Use pm\.where"):
        pm.capture(lambda x: x[x > 0])(cache)


@pytest.mark.parametrize(
    ("key", "error", "says"),
    [
        (np.zeros(2, np.float32), TypeError, "int32 or int64, not float32"),
        (np.ones(3, bool), IndexError, r"mask of shape \(3,\) does not match"),
        ((ROWS, ROWS[:2]), IndexError, "do not broadcast"),
        ((ROWS,) * 4, IndexError, "at most 3 indices"),
        (np.array([4]), IndexError, "index 4 is out of range"),
    ],
)
def test_a_bad_key_is_named_and_changes_nothing(key, error, says):
    x = pm.matrix(X)
    with pytest.raises(error, match=says):
        x[key_for(pm.matrix, key)].numpy()
    with pytest.raises(error, match=says):
        x[key_for(pm.matrix, key)] = 1
        x.numpy()
    assert x.tolist() == X.tolist()


@pytest.mark.parametrize("options", [{}, {"padding_idx": -3}, {"scale_grad_by_freq": True}, {"max_norm": 1.5}], ids=str)
def test_embedding_is_pytorchs(options):
    def looked_up(index, weight):
        return (pm if isinstance(index, pm.Matrix) else torch.nn.functional).embedding(index, weight, **options)

    both(looked_up, np.array([[2, 0, 2], [4, 2, 1]]), X[0])


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (3, False), (2, True)])
def test_multinomial_draws_in_proportion(count, replacement):
    pm.manual_seed(0)
    weights = np.float32([2, 0, 5, 1, 0])
    drawn = pm.capture(pm.multinomial)(pm.matrix(weights).expand(4000, 5), count, replacement).numpy()
    assert drawn.shape == (4000, count) and drawn.dtype == np.int64 and weights[drawn].all()
    np.testing.assert_allclose(np.bincount(drawn[:, 0], minlength=5) / 4000, weights / 8, atol=0.03)
    assert replacement or all(len(set(row)) == count for row in drawn)


@pytest.mark.parametrize("weights", [[1, -1, 1], [1, np.nan, 1], [1, np.inf, 1], [0, 0, 0]])
@pytest.mark.parametrize(("count", "replacement"), [(1, False), (2, False), (2, True)])
def test_multinomial_reports_bad_weights(weights, count, replacement):
    with pytest.raises(ValueError, match="weights must be finite and not negative"):
        pm.multinomial(pm.matrix([[1, 2, 3], weights], "float32"), count, replacement).numpy()


@pytest.mark.parametrize(("sample", "dtype"), list(helpers.good_samples("sequences", "ordering")))
def test_the_kernels_of_a_gpu_sum_and_sort(sample, dtype):
    helpers.check(sample, dtype, helpers.engine_like("discrete"))


def test_of_many_writes_to_one_place_the_last_stays():
    random = np.random.default_rng(0)
    rows, values = random.integers(-5, 5, 20_000), random.standard_normal((20_000, 3), np.float32)
    x, expected = pm.zeros((6, 3)), np.zeros((6, 3), np.float32)
    x[pm.matrix(rows)], expected[rows] = pm.matrix(values), values
    np.testing.assert_array_equal(x.numpy(), expected)
