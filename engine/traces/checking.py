"""Compares what kernels computed with their contracts' references."""

from collections.abc import Sequence

import numpy as np

from pumice.engine.hooks.hook import Hook
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.fused import Fused
from pumice.engine.ir.spec import Array, DType, Spec
from pumice.engine.ir.storage import Storage, View
from pumice.engine.lowering.plan import Launch

POISON = 0xFF  # NaN in every float dtype


def bounds(
    contract: Contract, specs: Sequence[Spec], inputs: Sequence[Array], dtypes: Sequence[DType]
) -> list[tuple[Array, Array]]:
    """For each output, the reference and how far from it each element may lie."""
    expected = contract.expected(specs, inputs)
    return list(zip(expected, contract.allowed_errors(specs, inputs, expected, dtypes), strict=True))


def within(got: Array, want: Array, room: Array) -> Array:
    """Which elements are right."""
    with np.errstate(all="ignore"):
        if got.dtype.kind != "f":
            return np.asarray((got == want) | ((room > 0) & (np.abs(got.astype(np.float64) - want) <= room)))
        want = np.asarray(want, np.float64)
        # Within the allowance of the largest number, either side of the overflow is right.
        overflows = np.isinf(got) & ((want + np.sign(want) * room).astype(got.dtype) == got)
        return np.asarray((np.abs(got - want) <= room) | overflows | (np.isnan(got) & np.isnan(want)))


def first_wrong(right: Array) -> tuple[str, tuple[int, ...]]:
    """How many elements are not right, in words, and where the first of them is."""
    at = tuple(int(i) for i in np.unravel_index(np.argmin(right), right.shape))
    return f"{right.size - np.count_nonzero(right):,} of {right.size:,} elements", at


def describe_error(outputs: Sequence[Array], limits: Sequence[tuple[Array, Array]]) -> str | None:
    for number, (got, (want, room)) in enumerate(zip(outputs, limits, strict=True)):
        if got.shape != want.shape:
            return f"output {number} has shape {got.shape}, but the reference has {want.shape}"
        if not (right := within(got, want, room)).all():
            count, at = first_wrong(right)
            return (
                f"output {number} is wrong in {count}; at {list(at)} it is {got[at]!s}, "
                f"but the reference is {want[at]!s} ± {np.broadcast_to(room, got.shape)[at]:.2g}"
            )
    return None


def has_reference(contract: Contract) -> bool:
    """A user's own kernel has none."""
    return isinstance(contract, Fused) or hasattr(contract, "reference")


class Checker(Hook):
    """Checks each launch: its values, that it wrote all of its output, and that it wrote nothing else.

    With the engine's `red_zone` set, writes just past the end of an output's storage are seen too.
    """

    def __init__(self) -> None:
        self.findings: list[tuple[Launch, str]] = []
        self.launches: list[Launch] = []
        self._inputs: list[Array] = []
        self._memory: dict[Storage, Array] = {}

    def before(self, launch: Launch) -> None:
        self._inputs = [view.storage.engine.download(view) for view in launch.inputs]
        self._memory = {view.storage: _bytes_of(view.storage) for view in launch.outputs}
        for view in launch.outputs[: len(launch.plan.outputs)]:
            _bytes_in(view, self._memory[view.storage])[...] = POISON
            self._memory[view.storage][view.storage.nbytes :] = POISON  # or a stray write might change nothing
            view.storage.engine.transfers.upload(view.storage.address, self._memory[view.storage])

    def after(self, launch: Launch) -> None:
        self.launches.append(launch)
        memory = {storage: _bytes_of(storage) for storage in self._memory}
        for view in launch.outputs:
            _bytes_in(view, self._memory[view.storage])[...] = _bytes_in(view, memory[view.storage])
        if any(not np.array_equal(memory[storage], self._memory[storage]) for storage in memory):
            self.findings.append((launch, "wrote outside its output"))
        if (contract := launch.plan.contract) is not None and has_reference(contract):
            outputs = [view.spec.as_array(memory[view.storage][view.base :]) for view in launch.outputs]
            limits = bounds(contract, launch.plan.inputs, self._inputs, [view.dtype for view in launch.outputs])
            if error := describe_error(outputs, limits):
                self.findings.append((launch, error))


def _bytes_of(storage: Storage) -> Array:
    return np.asarray(storage.engine.transfers.download(storage.address, storage.nbytes + storage.engine.red_zone))


def _bytes_in(view: View, memory: Array) -> Array:
    """The bytes of the view's elements, within those of its storage."""
    return view.spec.as_codes(memory[view.base :])[..., None].view(np.uint8)
