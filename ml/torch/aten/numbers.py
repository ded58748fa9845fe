"""Python's arithmetic, which a graph does on sizes, and the reading of sizes and values."""

import math
import operator
from typing import Any

from pumice.engine.ir import sizes
from pumice.ml.core.matrix import Matrix
from pumice.ml.torch.table import OPERATORS, implements

_OPERATORS = (
    "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor not_ lshift rshift getitem"
)
OPERATORS.update({f"python.{name}": getattr(operator, name) for name in _OPERATORS.split()})
OPERATORS.update({f"python.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc")})
implements("python.round")(round)
implements("python.sym_int")(math.trunc)
implements("python.sym_not")(operator.not_)
implements("python.sym_max")(sizes.largest)
implements("python.sym_min")(sizes.smallest)
implements("python.sym_float")(lambda n: n * 1.0)
implements("python.sym_sum")(lambda *terms: sum(terms[0] if isinstance(terms[0], list | tuple) else terms))
implements("python.sym_ite")(lambda condition, a, b: a if condition else b)
implements("python._sym_sqrt python.sqrt")(lambda n: sizes.apply(math.sqrt, n))
implements("python._sym_log2 python.log2")(lambda n: sizes.apply(math.log2, n))
implements("sym_size.int")(lambda x, axis: x.shape[axis])
implements("sym_numel")(lambda x: x.size)
implements("item _local_scalar_dense")(Matrix.item)


@implements("_assert_scalar")
def require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)
