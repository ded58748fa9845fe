"""Rebuilds a contract from its description in an untrusted trace. No text from the trace can reach a shader."""

from __future__ import annotations

from collections.abc import Sequence

from pumice.engine.ir.contract import CONTRACTS, Contract, infer
from pumice.engine.ir.fused import Fused, Part
from pumice.engine.ir.spec import STORED_DTYPES
from pumice.engine.traces.archive import TraceError
from pumice.engine.traces.records import Layout, PartRecord, PlanRecord
from pumice.engine.traces.schema import build

USER_KERNEL = "kernel"  # the one contract whose attributes are code
_WORDS = {"True", "False", *(dtype.name for dtype in STORED_DTYPES)}


def has_user_code(plan: PlanRecord) -> bool:
    return any(part.contract == USER_KERNEL for part in plan.parts)


def is_harmless(text: str) -> bool:
    """A dtype's name, or a number just as Python writes it. Any other word must be in its field's Literal."""
    for kind in (int, float):
        try:
            if len(text) <= 32 and repr(kind(text)) == text:
                return True
        except ValueError:
            continue
    return text in _WORDS


def _contract(part: PartRecord, allow_kernels: bool) -> Contract:
    if part.contract == USER_KERNEL and not allow_kernels:
        raise TraceError(
            "it holds a user's own GLSL, which would run on your device. If you trust the file, pass "
            "--allow-kernels (allow_kernels=True)."
        )
    if (kind := CONTRACTS.get(part.contract)) is None:
        raise TraceError(f"this Pumice has no contract named {part.contract[:80]!a}. Use the one that made the trace.")
    if kind.version != part.version:
        raise TraceError(
            f"it uses version {part.version} of {kind.name}, and this Pumice has version {kind.version}. "
            "Use the one that made the trace."
        )
    if part.contract == USER_KERNEL:
        return build(kind, part.attributes, kind.name)
    return build(kind, part.attributes, kind.name, is_harmless)


def rebuild(plan: PlanRecord, allow_kernels: bool = False) -> Contract:
    """The plan's contract, which has accepted the recorded inputs and promises the recorded results."""
    parts = [Part(_contract(part, allow_kernels), part.operands) for part in plan.parts]
    contract, specs = parts[0].contract, [layout.spec() for layout in plan.inputs]
    if len(parts) > 1:
        contract = Fused(tuple(parts))
        if not contract.is_possible(specs):
            raise TraceError("its contracts cannot be fused")
    elif parts[0].operands != tuple(range(len(plan.inputs))):
        raise TraceError("its operands are out of order")
    every = contract.specs(specs)[len(specs) :] if isinstance(contract, Fused) else infer(contract, specs)
    if _kinds([Layout.of(spec) for spec in every]) != _kinds((*plan.between, *plan.outputs)):
        raise TraceError("its recorded results are not those that its contract gives")
    if contract.writes != plan.writes:
        raise TraceError("it does not write what its contract writes")
    return contract


def _kinds(layouts: Sequence[Layout]) -> list[tuple[str, tuple[int, ...]]]:
    return [(layout.dtype, layout.shape) for layout in layouts]
