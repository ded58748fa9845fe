"""Fixes the sizes whose formulas have grown too long to export.

A network that pads to whole windows in each stage doubles its formulas in each, and PyTorch simplifies every one with
SymPy. The export would then take many minutes. With such a size fixed, another value of it is exported anew.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import sympy
import torch

LONGEST = 300  # operations and operands. The Swin Transformer's formulas stay just below.


class ShortFormulas(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Any] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_dynamo_compiling() and isinstance(result, torch.Tensor):
            with torch._C.DisableTorchFunction():
                sizes = [n.node for n in result.shape if isinstance(n, torch.SymInt)]
            for size in sizes:
                if size.has_hint() and size.expr not in self._seen:
                    self._seen.add(size.expr)
                    _shorten(size)
        return result


def _shorten(size: Any) -> None:
    """The symbols that make a formula long are those that occur most. Others, such as the batch, stay free."""
    if len(parts := list(sympy.preorder_traversal(size.expr))) > LONGEST:
        counts = Counter(part for part in parts if part.is_Symbol)
        for symbol, count in counts.items():
            if 2 * count > max(counts.values()):
                size.shape_env.evaluate_expr(symbol)
