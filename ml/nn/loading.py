"""Loading saved values into Matrices that exist already, all of them or none."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pumice.ml.core.matrix import Matrix
from pumice.ml.ops.creation import matrix, widened

_SHOWN = 8


def listed(items: list[str]) -> str:
    return ", ".join(items[:_SHOWN]) + (f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else "")


def copy_all(targets: Mapping[str, Matrix], values: Mapping[str, Any]) -> None:
    """Write each value, a Matrix or a host array, into the target of its name, once all are known to fit."""
    sources: dict[str, Any] = {}
    misfits = []
    for name, target in targets.items():
        value = values[name]
        try:
            sources[name] = source = value if isinstance(value, Matrix) else np.asarray(widened(value, target.dtype))
        except (ValueError, TypeError, RuntimeError) as error:
            raise TypeError(f"load_state_dict: {name} cannot be read as an array: {error}") from None
        if source.dtype.kind not in "buif":
            raise TypeError(f"load_state_dict: {name} must be a Matrix or an array, not {type(value).__name__}")
        if source.shape != target.shape:
            misfits.append(f"{name} has shape {source.shape} where {target.shape} is needed")
    if misfits:
        raise ValueError(f"load_state_dict: {listed(misfits)}. Nothing was loaded.")
    # Copies first: the device may run out of memory, and a source may be another of the targets.
    ready = {name: matrix(sources[name], target.dtype, engine=target.engine) for name, target in targets.items()}
    for name, target in targets.items():
        target.detach().copy_(ready[name])
