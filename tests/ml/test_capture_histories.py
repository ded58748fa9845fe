"""A write in a captured function, or to its results, never leaves a Matrix with a gradient history that is wrong."""

import pytest

import pumice as pm

pytestmark = pytest.mark.host


def write_to_an_argument(how, w):
    h = w + 0
    how(lambda a: [a.__imul__(3)][:0])(h)
    return h


def write_to_a_view_that_is_an_argument(how, w):
    table = pm.zeros((2, 2))
    how(lambda a: [a.__iadd__(w)][:0])(table[0])
    return table


def write_to_an_outer_matrix(how, w):
    h = w + 0
    triple = how(lambda: [h.__imul__(3)][:0])
    triple(), triple()
    return h


def argument_whose_base_was_written(how, w):
    table = pm.zeros((2, 2))
    row = table[0]
    table += w
    return how(lambda a: a * 2)(row)


def write_to_a_returned_view_of_an_argument(how, w):
    table = pm.zeros((2, 2))
    how(lambda a: a[0])(table).copy_(w)
    return table


def write_to_one_of_two_returned_views(how, w):
    row, column = how(lambda a: ((y := a + 1)[0], y[:, 0]))(pm.zeros((2, 2)))
    row += w
    return column


def gradient(program, how):
    w = pm.matrix([1.0, 2.0], requires_grad=True)
    (program(how, w).sum() + w.sum()).backward()
    return w.grad.tolist()


@pytest.mark.parametrize(
    "program",
    [
        write_to_an_argument,
        write_to_a_view_that_is_an_argument,
        write_to_an_outer_matrix,
        argument_whose_base_was_written,
    ],
)
def test_backward_refuses_a_history_that_passes_through_a_capture(program):
    with pytest.raises(pm.CaptureError, match="cannot pass through"):
        gradient(program, pm.capture)


@pytest.mark.parametrize("program", [write_to_a_returned_view_of_an_argument, write_to_one_of_two_returned_views])
def test_returned_views_share_the_history_of_their_base(program):
    assert gradient(program, pm.capture) == gradient(program, lambda function: function) != [1, 1]


def test_a_view_of_a_leaf_is_not_written():
    w = pm.matrix([1.0, 2.0], requires_grad=True)
    with pytest.raises(RuntimeError, match="a view of a Matrix made with requires_grad"):
        pm.capture(lambda a: pm.relu(a, inplace=True))(w[:1])
    assert w._node is None
