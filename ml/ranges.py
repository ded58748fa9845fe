"""A check of real-valued arguments, such as probabilities and rates."""

import math
import numbers
from typing import Any


def real(name: str, argument: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: {argument} must be a number, not {value!r}")
    if not (least <= float(value) <= most and math.isfinite(value)):
        floor = f" and at least {least:g}" if math.isfinite(least) else ""
        room = f"from {least:g} to {most:g}" if math.isfinite(most) else f"finite{floor}"
        raise ValueError(f"{name}: {argument} must be {room}, not {value!r}")
    return float(value)
