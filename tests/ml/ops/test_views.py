"""Views against NumPy, the layouts that operators keep, zero sizes, and writes in place."""

import copy
import pickle

import numpy as np
import pytest
import torch
from programs import random_shape, random_view

import helpers
import pumice as pm
from pumice.engine.ir.spec import DTYPES, channels_last


def numbered(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def viewed(seed, dtype="float32", expand=True):
    """A base and a chain of views of it, in NumPy and in Pumice."""
    random = np.random.default_rng(seed)
    array = base = numbered(*random.integers(1, 7, random.integers(1, 5)), dtype=dtype)
    x = root = pm.matrix(base)
    for _ in range(random.integers(1, 4)):
        view = random_view(random, array.shape, expand=expand)
        array, x = view(array), view(x)
    return random, base, root, array, x


@pytest.mark.host
def test_views_show_what_numpy_shows_and_launch_nothing(engine):
    with helpers.checked() as checker:
        for seed in range(500):
            _, _, root, array, x = viewed(seed)
            assert x._view.storage is root._view.storage
            np.testing.assert_array_equal(engine.download(x._view), array, strict=True, err_msg=f"seed {seed}")
    assert not checker.launches


@pytest.mark.host
def test_reshape_copies_only_where_numpy_must(engine):
    copies = 0
    for seed in range(500):
        random, base, _, array, x = viewed(seed)
        shape = random_shape(random, array.size)
        view, wanted = x._view.reshape(shape), array.reshape(shape)
        assert (view is not None) == (np.shares_memory(wanted, base) or not array.size), f"seed {seed}"
        if view is not None:
            np.testing.assert_array_equal(engine.download(view), wanted, strict=True)
        copies += view is None
    assert copies > 20


@pytest.mark.parametrize("seed", helpers.some(range(300), 12))
def test_kernels_read_and_write_any_view(seed):
    random, base, root, array, x = viewed(seed, ("float32", "uint8", "int64")[seed % 3], expand=False)
    shape = random_shape(random, array.size)
    np.testing.assert_array_equal(x.reshape(shape).numpy(), array.reshape(shape), strict=True)
    with helpers.checked():
        x += 100
    array += 100
    np.testing.assert_array_equal(root.numpy(), base)


@pytest.mark.parametrize("seed", helpers.some(range(300), 6))
def test_gradient_of_a_view_goes_to_the_elements_that_it_shows(seed):
    random = np.random.default_rng(seed)
    array = base = numbered(4, 3, 5)
    y = x = pm.matrix(base, requires_grad=True)
    for _ in range(3):
        view = random_view(random, array.shape)
        array, y = view(array), view(y)
    grad = random.integers(1, 9, array.shape).astype("float32")
    y.backward(pm.matrix(grad))
    wanted = np.bincount(np.ravel(array).astype(int), np.ravel(grad), base.size).reshape(base.shape)
    np.testing.assert_array_equal(x.grad.numpy(), wanted)


@pytest.mark.host
@pytest.mark.parametrize("dtype", [dtype.name for dtype in DTYPES if isinstance(dtype, np.dtype)])
def test_values_survive_the_round_trip_whatever_the_array_looks_like(dtype):
    array = numbered(3, 4, 5, dtype=dtype)
    frozen = np.broadcast_to(array[0], (2, 4, 5))
    for given in (
        array,
        array.T,
        array[::-1, :, ::2],
        frozen,
        array[1, 2, 3],
        array.astype(array.dtype.newbyteorder()),
    ):
        got = pm.matrix(given).numpy()
        assert got.dtype == dtype and got.flags.c_contiguous and got.flags.writeable
        assert got.shape == given.shape and (got == given).all()


def test_arrays_larger_than_the_staging_memory_make_the_round_trip():
    array = np.arange(7_000_001, dtype="int32")
    x, small = pm.matrix(array), pm.matrix([5])
    wanted, array[:] = array.copy(), 0
    assert np.array_equal(x.numpy(), wanted) and small.item() == 5


@pytest.mark.host
def test_copies_have_memory_of_their_own():
    x = pm.matrix([1.0, 2.0], requires_grad=True)
    others = [copy.deepcopy(x), pickle.loads(pickle.dumps(x)), pm.matrix(x, requires_grad=True)]
    x.detach().copy_(0)
    assert [(other.tolist(), other.requires_grad) for other in others] == [([1, 2], True)] * 3


def is_channels_last(x):
    return x._spec.is_in_order(channels_last(x.ndim))


def test_a_network_changes_layout_once():
    x = pm.matrix(numbered(2, 4, 6, 6) / 99, requires_grad=True)
    w = pm.matrix(numbered(4, 4, 3, 3) / 99, requires_grad=True)
    scale = pm.matrix(numbered(4, 1, 1))
    steps = [
        pm.relu,
        lambda y: scale * y + 1,
        lambda y: pm.concat([y, y], axis=1),
        lambda y: pm.max_pool2d(y, 2),
        lambda y: pm.upsample2d(y, 2),
        lambda y: pm.softmax(y, 1),
    ]
    with helpers.checked() as checker:
        y = pm.conv2d(x, w, padding=1)
        for step in steps:
            y = step(y)
            assert is_channels_last(y)
        y.backward(pm.ones_like(y))
    assert x.grad._spec is x._spec and w.grad._spec is w._spec
    images = [view.spec for launch in checker.launches for view in launch.outputs if view.shape[:1] == (2,)]
    assert sum(not spec.is_in_order(channels_last(spec.rank)) for spec in images) == 1  # x.grad
    with pm.no_grad():
        assert all(step(x)._spec.is_contiguous for step in steps)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x * 2,
        lambda m, x: x.sum(0),
        lambda m, x: x.sum(),
        lambda m, x: x.mean(0),
        lambda m, x: x.permute(2, 0, 1).reshape(0, 7),
        lambda m, x: x[:, 1:][..., 2:2],
        lambda m, x: m.concat([x, x], 1),
        lambda m, x: x.reshape(0, 12).T @ x.reshape(0, 12),
    ],
)
def test_a_size_may_be_zero(function):
    x, tensor = pm.matrix(np.ones((0, 3, 4), "float32"), requires_grad=True), torch.ones(0, 3, 4, requires_grad=True)
    wanted = function(torch, tensor)
    with helpers.checked():
        y = function(pm, x)
        y.sum().backward()
    helpers.assert_close(y, wanted)
    helpers.assert_close(pm.capture(lambda x: function(pm, x))(x.detach()), wanted)
    assert x.grad.numpy().shape == x.shape


@pytest.mark.parametrize(
    ("target", "source"),
    [
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[:], np.s_[::-1]),
        (np.s_[:, ::2], np.s_[:, 1::2]),
        (np.s_[:], np.s_[3]),
    ],
)
@pytest.mark.parametrize("how", [lambda write: write, pm.capture], ids=["eager", "captured"])
def test_a_write_reads_all_of_an_overlapping_source_first(target, source, how):
    array = numbered(70, 64)
    x = pm.matrix(array)

    def write():
        x[target] = x[source]
        x[target] += x[source]

    how(write)()
    array[target] = array[source].copy()
    array[target] += array[source].copy()
    np.testing.assert_array_equal(x.numpy(), array)


def test_every_write_raises_the_version_of_the_storage():
    x = pm.zeros((2, 4))
    storage, captured = x._view.storage, pm.capture(lambda: x.copy_(x + 1))
    by_argument = pm.capture(lambda y: y.copy_(y + 1))
    writes = [
        lambda: x.copy_(1),
        lambda: x.__setitem__(0, np.ones(4)),
        lambda: x.detach().T.__imul__(2),
        *[captured, lambda: by_argument(x), lambda: by_argument(x[:, ::2])] * 2,
    ]
    for write in writes:
        before = storage.version
        write()
        assert storage.version > before
    before = storage.version
    assert (x + 1).tolist() == [[9, 7, 9, 7]] * 2
    assert storage.version == before


@pytest.mark.host
@pytest.mark.parametrize(
    ("error", "says", "call"),
    [
        (ValueError, "does not hold the 6 elements", lambda x: x.reshape(4, -1)),
        (ValueError, "does not hold", lambda x: x.reshape(-1, -1)),
        (TypeError, "whole number", lambda x: x.reshape(1.5, 4)),
        (ValueError, "each of the 2 axes", lambda x: x.permute(0, 0)),
        (ValueError, "cannot become", lambda x: x.expand(4, 3)),
        (ValueError, "cannot become", lambda x: x.expand(3)),
        (ValueError, "leading", lambda x: x.expand(-1, 2, 3)),
        (ValueError, "at most 2,147,483,647 elements", lambda x: x.expand(2**30, 2, 3)),
        (IndexError, "out of range", lambda x: x[2]),
        (IndexError, "at most 2 indices", lambda x: x[0, 0, 0]),
        (TypeError, "int32 or int64", lambda x: x[x]),
        (TypeError, "whole numbers", lambda x: x[0.5:]),
        (ValueError, "zero", lambda x: x[::0]),
        (ValueError, "expanded", lambda x: x[:1].expand(2, 3).copy_(x)),
        (ValueError, "does not broadcast", lambda x: x[0].copy_(x)),
        (ValueError, "does not fit", lambda x: x[0].__iadd__(x)),
        (ValueError, "not one element", lambda x: x.item()),
        (ValueError, "rectangular", lambda x: pm.matrix([[1], [2, 3]])),
        (ValueError, "300 does not fit uint8", lambda x: pm.matrix([1, 300], "uint8")),
        (ValueError, "does not fit int32", lambda x: pm.matrix(2**31, "int32")),
        (TypeError, "must hold numbers", lambda x: pm.matrix("text")),
        (TypeError, "needs dtype=", lambda x: pm.matrix(np.ones(2, np.longdouble))),
        (TypeError, "float dtype", lambda x: pm.matrix([1], requires_grad=True)),
        (TypeError, "pm.Engine", lambda x: pm.matrix([1], engine="gpu")),
        (TypeError, "pm.matrix", lambda x: x + np.ones(3)),
    ],
)
def test_bad_input_is_refused(error, says, call):
    x = pm.matrix(numbered(2, 3))
    with pytest.raises(error, match=says):
        call(x)
    np.testing.assert_array_equal(x.numpy(), numbered(2, 3))


@pytest.mark.host
@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: x.reshape((n, -1)),
        lambda x, n: x.permute(0, n, 2, 3),
        lambda x, n: x.flatten(n),
        lambda x, n: x.sum([n]),
        lambda x, n: pm.conv2d(x, x, stride=(n, 1)),
        lambda x, n: pm.conv_transpose2d(x, x, padding=((n, 0), (0, 0))),
        lambda x, n: pm.max_pool2d(x, (2, n)),
        lambda x, n: pm.adaptive_avg_pool2d(x, (n, n)),
        lambda x, n: pm.interpolate(x, (n, 2)),
    ],
)
def test_settings_that_only_equal_remembered_ones_are_still_checked(call):
    x = pm.ones((2, 2, 2, 2))
    assert len({call(x, n).shape for n in (1, 1, np.int64(1))}) == 1
    for n in (1.0, np.int64(1).view(np.float64)):
        with pytest.raises(TypeError, match="whole number"):
            call(x, n)


@pytest.mark.host
def test_a_list_that_changes_between_calls_is_read_again():
    x, shape = pm.ones(12), [3, 4]
    assert x.reshape(shape).shape == (3, 4)
    shape.reverse()
    assert x.reshape(shape).shape == (4, 3)
