"""The arithmetic of rotary embeddings, in the one form that later passes know."""

from pumice.engine.ir.spec import INT32
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import sequences


def turn_pairs(pairs: Matrix, cos: Matrix, sin: Matrix, axis: int) -> Matrix:
    """Each pair (a, b) along the axis, which is -1 or -2, becomes (a cos - b sin, b cos + a sin)."""
    signs = sequences.arange(-1, 2, 2, INT32, pairs.engine)  # floats would keep the product from running in float16
    return pairs * cos + pairs.flip(axis) * (sin * (signs if axis == -1 else signs.unsqueeze(1)))
