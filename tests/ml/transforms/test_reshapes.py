"""Pointwise work fuses into a product across a reshape or a transpose, with the same result."""

import pytest
from graphs import N, assert_text, launches, traced

import helpers
import pumice as pm
from pumice.ml.transforms.reshapes import sink_reshapes

pytestmark = pytest.mark.host


def test_a_residual_is_added_in_the_products_shape():
    w = pm.ones((4, 4))
    assert_text(
        sink_reshapes(traced(lambda x: (x.reshape(-1, 4) @ w).reshape(x.shape) + x, (2, N, 4))),
        """
        graph(%0: float32[2, s0, 4])
          %1: float32[2*s0, 4] = matmul(%0 as float32[2*s0, 4], @0: float32[4, 4])
          %2: float32[2*s0, 4] = add(%1, %0 as float32[2*s0, 4])
          return %2 as float32[2, s0, 4]
        """,
    )


@pytest.mark.parametrize(
    ("after", "count"),
    [
        (lambda y, x, c: pm.relu(y.reshape(2, 3, 8) * c + x.reshape(2, 3, 8)), 1),
        (lambda y, x, c: pm.tanh(y.T * c[:, None] - c[3]) * x.T, 1),
        (lambda y, x, c: y.reshape(6, 2, 4) * c[:4], 2),  # the vector is shorter than a row
        (lambda y, x, c: y.reshape(8, 6) + x.T, 2),  # the layouts differ
        (lambda y, x, c: y[:3] + x[3:], 2),
        (lambda y, x, c: y.T.contiguous() + 1, 2),
    ],
)
def test_what_can_fuse_does_and_all_is_right(after, count):
    w, c = pm.randn((8, 8)), pm.randn(8)
    fast, x = pm.capture(lambda x: after(x @ w, x, c)), pm.randn((6, 8))
    helpers.assert_close(fast(x), after(x @ w, x, c).numpy())
    assert len(launches(fast)) == count
