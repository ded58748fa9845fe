# The public names. Type checkers read this file, and so does __init__.py, which imports each name on first use.

from pumice.engine.ir.errors import CaptureError, DeviceLostError, NoDriverError, OutOfMemoryError
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.engine.vulkan.devices import devices
from pumice.ml import nn, optim
from pumice.ml.capture import capture
from pumice.ml.core.autograd import no_grad
from pumice.ml.core.matrix import Matrix
from pumice.ml.custom import Kernel
from pumice.ml.io.from_torch import from_torch
from pumice.ml.io.models import load_model, save_model
from pumice.ml.io.weights import load_weights, save_weights
from pumice.ml.onnx import load_onnx
from pumice.ml.ops.activations import (
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from pumice.ml.ops.arithmetic import (
    abs,
    add,
    ceil,
    clamp,
    cos,
    div,
    erf,
    exp,
    floor,
    log,
    maximum,
    minimum,
    mul,
    neg,
    pow,
    round,
    rsqrt,
    sign,
    sin,
    sqrt,
    sub,
)
from pumice.ml.ops.attention import scaled_dot_product_attention
from pumice.ml.ops.contraction import einsum
from pumice.ml.ops.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from pumice.ml.ops.copies import concat, stack
from pumice.ml.ops.creation import full, matrix, ones, ones_like, zeros, zeros_like
from pumice.ml.ops.images import from_image, to_image
from pumice.ml.ops.indexing import embedding, gather, index_select
from pumice.ml.ops.logic import isinf, isnan, where
from pumice.ml.ops.losses import cross_entropy, l1_loss, mse_loss
from pumice.ml.ops.noise import dropout, manual_seed, rand, randn
from pumice.ml.ops.norms import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from pumice.ml.ops.ordering import sort, topk
from pumice.ml.ops.padding import pad, pixel_shuffle, pixel_unshuffle
from pumice.ml.ops.parts import arange, split, tril, triu
from pumice.ml.ops.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
    min_pool1d,
    min_pool2d,
)
from pumice.ml.ops.products import linear, matmul
from pumice.ml.ops.resize import interpolate, upsample2d
from pumice.ml.ops.sampling import multinomial
from pumice.ml.ops.sequences import cumsum
from pumice.ml.ops.softmax import log_softmax, softmax
from pumice.ml.ops.volumes import conv3d, conv_transpose3d
from pumice.ml.ops.warping import grid_sample
from pumice.shaders.shaderc import ShaderError
from pumice.tiling.tiled import tiled
from pumice.tracing.api import Trace
from pumice.tracing.record import trace
from pumice.tracing.selftest import selftest
from pumice.version import __version__ as __version__

__all__ = [
    "CaptureError", "DeviceLostError", "Engine", "Kernel", "Matrix", "NoDriverError", "OutOfMemoryError",
    "ShaderError", "Trace", "abs", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "add", "arange", "avg_pool1d",
    "avg_pool2d", "batch_norm", "capture", "ceil", "clamp", "concat", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "cos", "cross_entropy", "cumsum", "default_engine", "devices", "div",
    "dropout", "einsum", "elu", "embedding", "erf", "exp", "floor", "from_image", "from_torch", "full", "gather",
    "gelu", "grid_sample", "group_norm", "hardsigmoid", "hardswish", "index_select", "instance_norm", "interpolate",
    "isinf", "isnan", "l1_loss", "layer_norm", "leaky_relu", "linear", "load_model", "load_onnx", "load_weights", "log",
    "log_softmax", "manual_seed", "matmul", "matrix", "max_pool1d", "max_pool2d", "maximum", "min_pool1d",
    "min_pool2d", "minimum", "mse_loss", "mul", "multinomial", "neg", "nn", "no_grad", "ones", "ones_like", "optim",
    "pad", "pixel_shuffle", "pixel_unshuffle", "pow", "prelu", "rand", "randn", "relu", "relu6", "rms_norm", "round",
    "rsqrt", "save_model", "save_weights", "scaled_dot_product_attention", "selftest", "sigmoid", "sign", "silu",
    "sin", "softmax",
    "softplus", "sort", "split", "sqrt", "stack", "sub", "tanh", "tiled", "to_image", "topk", "trace", "tril", "triu",
    "upsample2d", "where", "zeros", "zeros_like",
]  # fmt: skip
