"""Embedding: a table of vectors, looked up by number."""

from __future__ import annotations

from numpy.typing import DTypeLike

from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.arguments import real
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn import init
from pumice.ml.nn.module import Layer
from pumice.ml.nn.parameter import Parameter
from pumice.ml.ops.creation import zeros
from pumice.ml.ops.indexing import embedding, padding_row


class Embedding(Layer):
    """The rows of `weight` that int32 or int64 indices name.

    The row `padding_idx` starts as zeros and gets no gradient. With `max_norm`, the rows that are looked up are first
    scaled down, in place, to at most that norm. `sparse` changes nothing: the gradient is always dense.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings = rows = arguments.whole("Embedding", "num_embeddings", num_embeddings, 0)
        self.embedding_dim = arguments.whole("Embedding", "embedding_dim", embedding_dim, 0)
        self.padding_idx = padding_row("Embedding", padding_idx, rows)
        self.max_norm = None if max_norm is None else real("Embedding", "max_norm", max_norm)
        self.norm_type = real("Embedding", "norm_type", norm_type, 1e-3)
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.weight = Parameter(zeros((rows, self.embedding_dim), dtype, engine=engine))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """PyTorch's default: normal, with variance 1."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    def forward(self, index: Matrix) -> Matrix:
        arguments.matrices("Embedding", index=index)
        return embedding(index, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq)
