"""What a contract's `lower` is given to turn a SemanticDispatch into ComputeDispatches."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

from pumice.engine.ir.contract import Contract, infer
from pumice.engine.ir.dtypes import require_unpacked
from pumice.engine.ir.sizes import are_zero, hint
from pumice.engine.ir.spec import FLOAT16, FLOAT64, STORED_DTYPES, DType, Spec, ceil_divide, round_up
from pumice.engine.ir.storage import Storage, View
from pumice.engine.lowering import binding_packing
from pumice.engine.lowering.binding_packing import MAX_TENSORS, Tensor
from pumice.engine.lowering.tuning import Choice, Tuning
from pumice.engine.vulkan import splitter
from pumice.engine.vulkan.devices import Device, is_validating
from pumice.engine.vulkan.dispatch import WHOLE, BufferBinding, ComputeDispatch, stripes_of
from pumice.shaders.kernel import KernelVariant

MAX_RECIPES = 1024
_NAMES = {dtype: dtype.name for dtype in STORED_DTYPES}  # cached, since NumPy computes a dtype's name on each access
PUSH_WORDS = 28  # the 32-bit push constants that a kernel has left after prelude.glsl's HEADER

Variant = TypeVar("Variant")


@dataclass(frozen=True, eq=False)
class PackingRecipe:
    """How to compute a slot that is kept with one of the inputs, such as packed weights."""

    key: Hashable
    source: int  # the index of the input
    spec: Spec
    lowering: Lowering  # its slots are that input (which a constant lacks) and the result


class Target(Protocol):
    """What lowering needs of an Engine."""

    device: Device
    tuning: Tuning
    packing_recipes: dict[Hashable, PackingRecipe]
    red_zone: int

    def require_dtype(self, dtype: DType) -> None: ...
    def check_driver(self, plan: Any) -> None: ...


class Lowering:
    """Collects the ComputeDispatches of one contract.

    Their bindings name slots. The operands have the first slots, and each scratch or prepacked tensor gets the next.
    """

    def __init__(
        self,
        target: Target,
        specs: Sequence[Spec],
        inputs: int,
        prefer: Mapping[str, str],
        workspace_limit: float = math.inf,
    ) -> None:
        self.target = target
        self.device, self.tuning, self.red_zone = target.device, target.tuning, target.red_zone
        self.workspace_limit = workspace_limit  # bytes of scratch memory that it should try to stay within
        self.dispatches: list[ComputeDispatch] = []
        self.choices: list[Choice] = []
        self.extras: list[Spec | PackingRecipe] = []  # the slots after the operands
        self._slots: dict[Storage, int] = {}
        self._inputs = inputs
        self._prefer = prefer
        self.overflow: View | None = None  # the error record that is set if a store to float16 overflows
        self.operands = [self._new_slot(spec) for spec in specs]

    def _new_slot(self, spec: Spec) -> View:
        storage = Storage(None, spec.extent)
        self._slots[storage] = len(self._slots)
        return View(storage, spec)

    def scratch(self, spec: Spec) -> View:
        """Reserve temporary memory that lasts for this launch."""
        self.extras.append(spec)
        return self._new_slot(spec)

    def run(self, contract: Contract, *inputs: View) -> tuple[View, ...]:
        """Lower another contract as a part of this one, into scratch memory."""
        outputs = tuple(self.scratch(spec) for spec in infer(contract, [view.spec for view in inputs]))
        contract.lower(self, *inputs, *outputs)
        return outputs

    def prepacked(self, how: Hashable, source: View, spec: Spec, build: Callable[[Lowering, View, View], None]) -> View:
        """A tensor that `build` computes from `source` alone, and that is computed again only after a write to it.

        `how` names the computation. `build` may use no scratch memory.
        """
        slot = self._slots[source.storage]
        if slot >= self._inputs:
            build(self, source, result := self.scratch(spec))
            return result

        def from_source(inner: Lowering, whole: View, result: View) -> None:
            build(inner, View(whole.storage, source.spec, source.base), result)

        return self._prepacked(
            (how, source.spec, source.base, spec), slot, (self.operands[slot].spec, spec), from_source
        )

    def constant(self, how: Hashable, spec: Spec, build: Callable[[Lowering, View], None]) -> View:
        """A small tensor that `build` computes from no input. `how` names it, and the engine keeps the latest few."""
        return self._prepacked((how, spec), 0, (spec,), build)

    def _prepacked(self, key: Hashable, slot: int, specs: tuple[Spec, ...], build: Callable[..., None]) -> View:
        known, spec = self.target.packing_recipes, specs[-1]
        # A new input size needs a new plan, but packs its weights as the last one did.
        if (recipe := known.get(place := (key, slot, specs[0]))) is None:
            inner = Lowering(self.target, specs, 0, self._prefer)
            build(inner, *inner.operands)
            if len(known) >= MAX_RECIPES:
                known.clear()
            recipe = known[place] = PackingRecipe(key, slot, spec, inner)
        self.extras.append(recipe)
        return self._new_slot(spec)

    def choose(self, family: str, bucket: Hashable, variants: Sequence[Variant]) -> Variant:
        """Pick one of several variants that give the same result. Each is named by its str(), and the first is the
        default."""
        names = tuple(map(str, variants))
        key = f"{family} {hint(bucket)}"
        chosen = self._prefer[key] if self._prefer.get(key) in names else self.tuning.pick(family, key, names)
        self.choices.append(Choice(family, key, names, chosen))
        return variants[names.index(chosen)]

    def takes_first(self, family: str, bucket: Hashable, first: str, second: str, by_default: bool) -> bool:
        """As `choose`, between two ways."""
        return self.choose(family, bucket, (first, second) if by_default else (second, first)) == first

    def _size(self, view: View) -> int:
        return round_up(max(view.spec.extent, 1), 4) + self.red_zone

    def dispatch(
        self,
        kernel: str,
        *,
        reads: Mapping[str, View],
        writes: Mapping[str, View],
        push: Mapping[str, Any],
        groups: int | None = None,
        threads: int = 0,
        defines: Mapping[str, int | str] | None = None,
        generated: str = "",
        subgroup: int = 0,
        unmoved: Collection[str] = (),
    ) -> None:
        """Run shaders/<kernel>.comp in a line of `groups` workgroups, or in enough for `threads` invocations.

        `unmoved` names the tensors that the kernel reaches without prelude.glsl's accessors.
        """
        device, limits = self.device, self.device.limits
        macros: dict[str, int | str] = {"THREADS": device.threads, **(defines or {})}
        if "nan_preservation" in device.features:
            macros["PRESERVED"] = ",".join(map(str, device.preserved))
        if "metal" in device.quirks:
            macros["METAL"] = 1
        if groups is None:
            groups = ceil_divide(threads, int(macros["THREADS"]))
        if not groups:
            return
        tensors = [Tensor(name, view, "read", self._size(view)) for name, view in reads.items()]
        tensors += [Tensor(name, view, "write", self._size(view)) for name, view in writes.items()]
        # Only a concat of many pieces can have no binding left for the record, and a copy cannot overflow.
        has_room = len(tensors) < MAX_TENSORS or binding_packing.can_bind(self, [one.view for one in tensors])
        if self.overflow and has_room and any(view.dtype == FLOAT16 for view in writes.values()):
            tensors.append(Tensor("overflow", self.overflow, "write", self._size(self.overflow)))
            unmoved = (*unmoved, "overflow")
        to_pack = binding_packing.tensors_to_pack(self, tensors, unmoved)
        if len(tensors) > MAX_TENSORS:
            if not has_room:
                raise ValueError(f"{kernel}: a dispatch can have {MAX_TENSORS} operands, not {len(tensors)}")
            tensors.sort(key=lambda one: are_zero(one.view.spec.low))
        if to_pack is None:
            sizes = ", ".join(f"{one.size:,}" for one in tensors)
            raise ValueError(
                f"{kernel}: operands of {sizes} bytes do not fit the {limits.bindings} bindings of "
                f"{limits.binding_range:,} bytes that {device.name} has. Use smaller batches or tiles."
            )
        for name, view, access, _ in tensors:
            require_unpacked(view.dtype)  # a kernel for packed weights binds them as words
            macros[f"{name}_DTYPE"] = _NAMES[view.dtype]
            if view.dtype in (FLOAT16, FLOAT64):
                macros[view.dtype.name.upper()] = 1
            elif view.dtype.itemsize == 2 and access == "write" and "float16" in device.features:
                macros["STORAGE16"] = 1
            if view.dtype.itemsize == 1 and access == "write" and "storage8" in device.features:
                macros["STORAGE8"] = 1
        if "double" in generated or "float64" in generated:  # fused code may compute in a dtype that no tensor has
            macros["DOUBLES"] = 1
        if packed := binding_packing.PackedBinding(self, to_pack) if to_pack else None:
            places = {one.name: place for place, one in enumerate(to_pack)}
            macros |= {f"{one.name}_PLACE": places.get(one.name, 0) for one in tensors}
            macros[f"{binding_packing.NAME}_DTYPE"] = "int32"
            tensors = [*(one for one in tensors if one.name not in places), packed.tensor]
        bindings: list[BufferBinding] = []
        shifts = 0
        for number, one in enumerate(tensors):
            view, pages = one.view, splitter.page_count(one.size, limits)
            for name, *_ in (one, *to_pack) if packed and one is packed.tensor else (one,):
                macros |= {f"{name}_BINDING": number, f"{name}_REACH": "DIRECT"}
                if pages > 1:
                    macros |= {f"{name}_REACH": "PAGED", f"{name}_PAGES": pages}
                    macros["PAGE_BYTES"] = f"{splitter.page_bytes(limits)}u"
            shifts |= view.spec.low * view.dtype.itemsize << 8 * number
            # The validation layers take a dispatch to touch all that it binds, and would report a missing barrier.
            stripes = WHOLE if pages > 1 or is_validating() else stripes_of(view.spec)
            slot = self._slots[view.storage]
            bindings.append(BufferBinding(one.name, slot, view.base, one.size, one.access, stripes))
        if not are_zero(shifts):
            macros["SHIFTED"] = 1
        header = {"groups": groups, "shifts": tuple(shifts >> 32 * word & 0xFFFFFFFF for word in range(3))}
        variant = KernelVariant(
            kernel,
            tuple((key, str(int(v) if isinstance(v, bool) else v)) for key, v in macros.items()),
            generated,
            subgroup,
        )
        self.dispatches.append(
            ComputeDispatch(variant, tuple(bindings), {**header, **push}, splitter.fold(groups, limits))
        )
        if packed:
            packed.copy_back()

    def plain_binding(self, name: str, view: View, access: Literal["read", "write"]) -> BufferBinding:
        """Bind a dense view that starts on an aligned address, for a shader that does not use prelude.glsl."""
        size, reach = round_up(view.spec.extent, 4), self.device.limits.binding_range
        if size > reach:
            raise ValueError(
                f"buffer {name!r}, {view.spec}, has {size:,} bytes, but one binding reaches {reach:,} on "
                f"{self.device.name}. Call the kernel on slices, and join the results with pm.concat."
            )
        return BufferBinding(name, self._slots[view.storage], view.base, size, access)
