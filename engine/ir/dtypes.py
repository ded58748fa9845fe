"""Element types that NumPy lacks, and the name of every dtype.

A type below a byte is stored in groups that fill one, and a group counts as one element: uint4x2[576, 16] is 576 rows
of 32 numbers in 9,216 bytes. So strides, offsets and extents need no case of their own. To NumPy such a type is a
record with one field, which holds the byte and refuses all arithmetic.
"""

from typing import Any

import numpy as np

UINT4X2 = np.dtype([("uint4x2", "u1")])  # two numbers from 0 to 15, the first in the low bits


def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.names[0] if dtype.names else dtype.name


def named(name: str) -> np.dtype[Any]:
    return UINT4X2 if name == "uint4x2" else np.dtype(name)


def require_unpacked(dtype: np.dtype[Any]) -> None:
    if dtype.names:
        raise TypeError(
            f"a Matrix of {name_of(dtype)} holds packed 4-bit weights, which only quantized_linear and "
            "quantized_embedding can read. Give this operator a Matrix of numbers."
        )
