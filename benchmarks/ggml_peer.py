"""ggml's Vulkan kernels as a peer, with float32 sums, with and without GL_NV_cooperative_matrix2.

GGML_LIBRARIES names a folder with libggml-base.so.0 and libggml-vulkan.so.0, as conda-forge's llama.cpp has them. ggml
reads its choice of kernels from the environment as it starts, so each choice runs in a process of its own.

Every repeat writes the same memory, so it waits for the one before, as ours do. ggml records its commands again for
each run of a graph, which counts in its smallest figures.
"""

import ctypes as ct
import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from clock import timed

Timed = tuple[float, np.ndarray]

_TYPES = {np.dtype("float32"): 0, np.dtype("float16"): 1}
_FLOAT32_SUMS = 10


class Peer:
    def __init__(self, **environment: str) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, __file__], env=os.environ | environment, **pipes)

    def __call__(self, method: str, *arguments: object) -> Timed | None:
        """Calls a method of Ggml."""
        pickle.dump((method, arguments), self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


@functools.cache
def peers() -> dict[str, Peer]:
    """By the name of their column. There are none without the libraries."""
    if "GGML_LIBRARIES" not in os.environ:
        return {}
    return {"ggml": Peer(), "ggml KHR": Peer(GGML_VK_DISABLE_COOPMAT2="1")}


class _Memory(ct.Structure):
    _fields_ = ("size", ct.c_size_t), ("buffer", ct.c_void_p), ("no_alloc", ct.c_bool)


class Ggml:
    """Its methods give microseconds and the result, or None for work that ggml does not take."""

    def __init__(self, folder: str) -> None:
        self._libraries = [ct.CDLL(f"{folder}/libggml-{name}.so.0", ct.RTLD_GLOBAL) for name in ("base", "vulkan")]
        self._backend = self._call("backend_vk_init", 0)

    def _call(
        self, name: str, *arguments: int | ct.c_float | _Memory, returns: type[ct.c_void_p | ct.c_bool] = ct.c_void_p
    ) -> Any:
        """An int is passed as a pointer or a 64-bit size."""
        function = getattr(self._libraries[name.startswith("backend_vk")], f"ggml_{name}")
        function.restype = returns
        return function(*(ct.c_void_p(one) if isinstance(one, int) else one for one in arguments))

    def product(self, a: np.ndarray, weight: np.ndarray, copies: int, repeats: int) -> Timed | None:
        """a @ weight.T, taking turns among copies of the weight."""

        def multiply(context: int, turn: int, a: int, *weights: int) -> int:
            y = self._call("mul_mat", context, weights[turn % copies], a)
            self._call("mul_mat_set_prec", y, _FLOAT32_SUMS)
            return y

        return self._time(multiply, [a, *[weight] * copies], (*a.shape[:-1], weight.shape[-2]), copies * repeats)

    def attention(
        self, q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray | None, repeats: int
    ) -> Timed | None:
        """Of [batch, heads, tokens, width]. The queries are float32, and the result has its tokens first."""

        def attend(context: int, turn: int, q: int, k: int, v: int, mask: int = 0) -> int:
            y = self._call("flash_attn_ext", context, q, k, v, mask, *map(ct.c_float, (width**-0.5, 0, 0)))
            self._call("flash_attn_ext_set_prec", y, _FLOAT32_SUMS)
            return y

        batch, heads, queries, width = q.shape
        return self._time(attend, [q, k, v] + [mask] * (mask is not None), (batch, queries, heads, width), repeats)

    def _time(
        self, operator: Callable[..., int], arrays: Sequence[np.ndarray], shape: tuple[int, ...], turns: int
    ) -> Timed | None:
        context = self._call("init", _Memory(1 << 24, None, True))
        inputs = [self._call("new_tensor_4d", context, _TYPES[x.dtype], *(*x.shape[::-1], 1, 1)[:4]) for x in arrays]
        first = operator(context, 0, *inputs)
        if not self._call("backend_supports_op", self._backend, first, returns=ct.c_bool):
            return None
        memory, graph = (
            self._call("backend_alloc_ctx_tensors", context, self._backend),
            self._call("new_graph", context),
        )
        for tensor, x in zip(inputs, map(np.ascontiguousarray, arrays), strict=True):
            self._call("backend_tensor_set", tensor, x.ctypes.data, 0, x.nbytes)
        self._call("build_forward_expand", graph, first)
        for turn in range(1, turns):
            y = operator(context, turn, *inputs)
            self._call("backend_tensor_alloc", memory, y, self._call("get_data", first))
            self._call("build_forward_expand", graph, y)
        took = timed(lambda: self._call("backend_graph_compute", self._backend, graph), seconds=0.04)[0]
        result = np.empty(shape, np.float32)
        self._call("backend_tensor_get", first, result.ctypes.data, 0, result.nbytes)
        self._call("backend_buffer_free", memory)
        self._call("free", context)
        return 1e3 * took / turns, result


def serve() -> None:
    ggml = Ggml(os.environ["GGML_LIBRARIES"])
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(ggml, method)(*arguments), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    serve()
