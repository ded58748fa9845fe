"""Compares what kernels computed with their contracts' references."""

from collections.abc import Sequence

import numpy as np

from pumice.engine.contract import Contract
from pumice.engine.dispatch import Launch, Observer
from pumice.engine.spec import Array, Spec
from pumice.engine.storage import Storage, View

_POISON = 0xFF  # NaN in every float dtype


def find_error(
    contract: Contract, specs: Sequence[Spec], inputs: Sequence[Array], outputs: Sequence[Array]
) -> str | None:
    """Says where the outputs lie further from the reference than the contract allows."""
    expected = contract.expected(specs, inputs)
    allowed = contract.allowed_errors(specs, inputs, expected, [output.dtype for output in outputs])
    for number, (got, want, room) in enumerate(zip(outputs, expected, allowed, strict=True)):
        if got.shape != want.shape:
            return f"output {number} has shape {got.shape}, but the reference has {want.shape}"
        with np.errstate(all="ignore"):
            if got.dtype.kind == "f":
                # Within the allowance of the largest number, either side of the overflow is right.
                overflows = np.isinf(got) & ((want + np.sign(want) * room).astype(got.dtype) == got)
                right = (np.abs(got - want) <= room) | overflows | (np.isnan(got) & np.isnan(want))
            else:
                right = (got == want) | ((room > 0) & (np.abs(got.astype(np.float64) - want) <= room))
        if not right.all():
            at = tuple(int(i) for i in np.unravel_index(np.argmin(right), right.shape))
            return (
                f"output {number} is wrong in {right.size - np.count_nonzero(right):,} of {right.size:,} elements; "
                f"at {list(at)} it is {got[at]!s}, but the reference is {want[at]!s} "
                f"± {np.broadcast_to(room, got.shape)[at]:.2g}"
            )
    return None


class Checker(Observer):
    """Checks each launch: its values, that it wrote all of its output, and that it wrote nothing else.

    With the engine's `slack` set, writes just past the end of an output's storage are seen too.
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
            _bytes_in(view, self._memory[view.storage])[...] = _POISON
            view.storage.engine.transfers.upload(view.storage.address, self._memory[view.storage])

    def after(self, launch: Launch) -> None:
        self.launches.append(launch)
        memory = {storage: _bytes_of(storage) for storage in self._memory}
        for view in launch.outputs:
            _bytes_in(view, self._memory[view.storage])[...] = _bytes_in(view, memory[view.storage])
        if any(not np.array_equal(memory[storage], self._memory[storage]) for storage in memory):
            self.findings.append((launch, "wrote outside its output"))
        if (contract := launch.plan.contract) is not None:
            outputs = [view.spec.show(memory[view.storage][view.base :]) for view in launch.outputs]
            if error := find_error(contract, launch.plan.inputs, self._inputs, outputs):
                self.findings.append((launch, error))


def _bytes_of(storage: Storage) -> Array:
    return storage.engine.transfers.download(storage.address, storage.nbytes + storage.engine.slack)


def _bytes_in(view: View, memory: Array) -> Array:
    """The bytes of the view's elements, within those of its storage."""
    return view.spec.show(memory[view.base :])[..., None].view(np.uint8)
