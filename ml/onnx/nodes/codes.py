"""Nodes on rows of integer codes: packing them into words, unpacking them, and counting their n-grams."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pumice.engine.ir.spec import FLOAT32, INT64, UINT8, ceil_divide
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import converts, upload
from pumice.ml.onnx.files import ELEMENT_TYPES
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.nodes.checks import not_positive, only
from pumice.ml.ops import arithmetic, creation, indexing, padding, sequences


@dataclass(kw_only=True)
class Packing:
    """Each group of codes is one number in base `radix`, and the bits of those numbers follow one another."""

    axis: int = -1
    bits: int = 0
    group_size: int = 1
    radix: int = 0

    @property
    def base(self) -> int:
        return self.radix or 1 << self.bits

    @property
    def width(self) -> int:
        """The bits of one group."""
        return int(self.base**self.group_size - 1).bit_length()


def _bad_packing(node: OnnxNode, graph: OnnxGraph) -> str | None:
    bits, radix, group = (node.attributes.get(name, 0) for name in ("bits", "radix", "group_size"))
    if (0 < bits <= 8 and not radix and not group) if bits else (1 < radix <= 256 and 0 < group < 63 / np.log2(radix)):
        return None
    return "without either 1 to 8 bits, or a radix and a group_size whose power fits int64"


def _powers(x: Matrix, base: int, count: int) -> Matrix:
    return base ** sequences.arange(0, 1, count, INT64, x.engine)


def _digits(x: Matrix, base: int, count: int) -> Matrix:
    """Replace each number of the last axis by that many digits, the least first."""
    return (x.astype(INT64).unsqueeze(-1) // _powers(x, base, count) % base).flatten(-2)


def _numbers(digits: Matrix, base: int, count: int) -> Matrix:
    """The reverse of `_digits`. The last number may lack digits."""
    whole = padding.pad(digits, (0, -digits.shape[-1] % count))
    return (whole.reshape(*whole.shape[:-1], whole.shape[-1] // count, count) * _powers(whole, base, count)).sum(-1)


@converts("Pack", refuses=_bad_packing)
def pack(x: Matrix, *, output_type: Literal[2, 12] = 2, attributes: Packing) -> Matrix:
    dtype, groups = ELEMENT_TYPES[output_type], x.transpose(attributes.axis, -1)
    bits = _digits(_numbers(groups, attributes.base, attributes.group_size), 2, attributes.width)
    return _numbers(bits, 2, 8 * dtype.itemsize).astype(dtype).transpose(attributes.axis, -1)


@converts("Unpack", sizes=(1,), refuses=_bad_packing)
def unpack(x: Matrix, count: int | list[int], *, attributes: Packing) -> Matrix:
    words, used = x.transpose(attributes.axis, -1), ceil_divide(only(count), attributes.group_size) * attributes.width
    if only(count) < 0 or words.shape[-1] != ceil_divide(used, 8 * x.dtype.itemsize):
        raise ValueError(f"axis {attributes.axis} of {x.shape} does not hold {count} codes")
    groups = _numbers(_digits(words, 2, 8 * x.dtype.itemsize)[..., :used], 2, attributes.width)
    codes = _digits(groups, attributes.base, attributes.group_size)[..., : only(count)]
    return codes.astype(UINT8).transpose(attributes.axis, -1)


@converts("TfIdfVectorizer", refuses=not_positive("min_gram_length", "max_gram_length"))
def count_ngrams(
    x: Matrix,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int],
    weights: Sequence[float] = (),
) -> Matrix:
    rows, first = x.reshape(1, x.size) if x.ndim < 2 else x, 0
    counts = creation.zeros((rows.shape[0], max(ngram_indexes) + 1), engine=x.engine)
    for n, pool in enumerate(np.split(np.array(pool_int64s, INT64), ngram_counts[1:]), 1):
        grams = upload(x.engine, pool.reshape(-1, n))
        places = upload(x.engine, np.array(ngram_indexes[first : (first := first + len(grams))], INT64))
        gaps = range(1, 2 if n == 1 else max_skip_count + 2) if min_gram_length <= n <= max_gram_length else ()
        for gap in gaps:
            if (starts := rows.shape[1] - (n - 1) * gap) > 0:
                found = rows[:, :starts, None] == grams[:, 0]
                for i in range(1, n):
                    found = found & (rows[:, i * gap :][:, :starts, None] == grams[:, i])
                total = found.sum(1).astype(FLOAT32)
                counts = indexing.scatter(counts, 1, places.expand(total.shape), total, "add")
    counts = arithmetic.clamp(counts, max=1) if mode == "IDF" else counts
    if weights and mode != "TF":
        counts = counts * upload(x.engine, np.array(weights, FLOAT32))
    return counts[0] if x.ndim < 2 else counts
