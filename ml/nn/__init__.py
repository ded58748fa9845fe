"""Modules, under PyTorch's names. docs/training.md shows their use. Each file's `__all__` lists what is public."""

# ruff: noqa: F403
from typing import TYPE_CHECKING

from pumice.ml.nn import init as init
from pumice.ml.nn import utils as utils
from pumice.ml.nn.activations import *
from pumice.ml.nn.attention import *
from pumice.ml.nn.containers import *
from pumice.ml.nn.embedding import Embedding as Embedding
from pumice.ml.nn.losses import *
from pumice.ml.nn.module import Module as Module
from pumice.ml.nn.norms import *
from pumice.ml.nn.parameter import Parameter as Parameter
from pumice.ml.nn.recurrent import *
from pumice.ml.nn.shapes import *
from pumice.ml.nn.weighted import *

if not TYPE_CHECKING:  # A type checker follows the imports above.
    __all__ = [*(name for name, value in globals().items() if isinstance(value, type)), "init", "utils"]
