"""Finding devices, and choosing one."""

import contextlib
import ctypes as ct
import functools
import json
import logging
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pumice.engine.ir.errors import NoDriverError
from pumice.engine.ir.spec import round_up
from pumice.engine.vulkan import bridge, drivers, quirks
from pumice.engine.vulkan.verdicts import Verdict, load_verdicts

log = logging.getLogger("pumice")

_KINDS = ("other", "integrated", "discrete", "virtual", "cpu")
_BEST_FIRST = ("discrete", "integrated", "virtual", "other", "cpu")
_VENDORS = {
    0x1002: "AMD",
    0x1010: "Imagination",
    0x106B: "Apple",
    0x10DE: "NVIDIA",
    0x13B5: "Arm",
    0x14E4: "Broadcom",
    0x1AE0: "Google",
    0x5143: "Qualcomm",
    0x8086: "Intel",
    0x10005: "Mesa",
}
_USUAL_UNITS = {"discrete": 32, "cpu": os.cpu_count() or 1}
# The 32-bit registers that one invocation can have, and those of one unit. Vulkan reports them only on AMD.
_REGISTERS = {
    "NVIDIA": (255, 65536),
    "AMD": (256, 65536),
    "Apple": (128, 53248),
    "Qualcomm": (128, 49152),
    "Intel": (128, 57344),
}
_FEW_REGISTERS = 64, 32768
_FLOAT16, _FLOAT32, _SINT8, _SINT32 = 0, 1, 3, 5  # VkComponentTypeKHR
_INITIALIZATION_FAILED, _LAYER_NOT_PRESENT = -3, -6
_starting = threading.Lock()
_forked = False  # from a process that had started the driver

FORKED = (
    "Pumice was in use before this process forked, and Vulkan does not survive a fork. Start workers with "
    "multiprocessing's 'spawn' or 'forkserver' method, or fork before the first Matrix or Engine is made."
)


@dataclass(frozen=True)
class Limits:
    binding_range: int  # bytes that one descriptor reaches
    bindings: int  # descriptors in one dispatch
    allocation: int  # bytes in one block of memory
    shared_memory: int
    invocations: int  # in one workgroup
    grid: int  # workgroups along one axis


@dataclass(frozen=True)
class Device:
    """One Vulkan device.

    `features` holds those that it has of float16, float64, storage8, nan_preservation, subgroup_operations,
    integer_dot_product, cooperative_matrix, cooperative_matrix_int8, cooperative_matrix2 and
    cooperative_matrix2_reductions, less any that its driver has been found to get wrong. `verdicts` says why.
    """

    index: int
    name: str
    vendor: str
    kind: str
    driver: str
    memory: int
    features: frozenset[str]
    limits: Limits = field(repr=False)
    units: int = field(repr=False)  # multiprocessors or cores; a guess where the driver does not say
    subgroup: int = field(repr=False)  # the size that kernels with subgroup operations require
    fragment: tuple[int, ...] = field(repr=False)  # M, N, K of a float16 cooperative matrix with float32 sums
    tick: float = field(repr=False)  # seconds in one timestamp unit; 0 without timestamps
    integer_fragment: tuple[int, ...] = field(repr=False)  # M, N, K of an int8 cooperative matrix with int32 sums
    emulated: frozenset[str] = field(repr=False)  # features that work, but that no hardware accelerates
    registers: int = field(repr=False)  # the most 32-bit registers that one invocation can have
    register_file: int = field(repr=False)  # the 32-bit registers of one unit
    preserved: tuple[int, ...] = field(repr=False)  # the widths of float for which a kernel may ask for NaN
    quirks: frozenset[str] = field(repr=False)  # the effects in quirks.py that apply
    key: str = field(repr=False)  # names the device and the very build of its driver, for the disk cache
    verdicts: Mapping[str, Verdict] = field(default_factory=dict, repr=False, compare=False)  # by their paths

    def judged(self, found: Iterable[Verdict]) -> "Device":
        """The device with these verdicts too, and without the features that they leave out."""
        known = {**self.verdicts, **{one.path: one for one in found}}
        kept = frozenset(name for name in self.features if not any(one.leaves_out(name) for one in known.values()))
        return replace(self, features=kept, verdicts=known)

    def registers_for(self, threads: int) -> int:
        """The 32-bit registers that each invocation of a workgroup of this size can have before it spills."""
        # A unit has four SIMDs with a quarter of the file each, and the one that gets the most subgroups decides.
        return min(self.registers, self.register_file // round_up(threads, 4 * self.subgroup))

    @property
    def threads(self) -> int:
        """The workgroup size of kernels that have no tiling of their own."""
        return 256 if self.limits.invocations >= 256 else 128


def _fragments(index: int, raw: dict[str, Any]) -> list[list[int]]:
    """The cooperative matrices that are safe and fast on this device: the types of operands and sums, M, N and K."""
    if not raw["lists_matrices"] or "no_matrices" in quirks.effects_on(raw):
        return []
    bridge.check(bridge.library().pm_fragments(index))
    shapes: list[list[int]] = json.loads(bridge.text())
    return shapes


def _start(loader: str, validate: bool) -> int:
    try:
        # ctypes opens any Unicode path, and never unloads a library. That matters because drivers keep threads.
        # A library that is given by its path must find the DLLs beside it. It may be a driver, and not a loader.
        library = ct.CDLL(loader, winmode=None if os.path.isabs(loader) else 0)
        entry = getattr(library, "vkGetInstanceProcAddr", None) or library.vk_icdGetInstanceProcAddr
    except (OSError, AttributeError) as error:
        log.debug("%s does not load: %s", loader, error)
        return _INITIALIZATION_FAILED
    result: int = bridge.library().pm_start(ct.cast(entry, ct.c_void_p), validate)
    return result


def _device(index: int, raw: dict[str, Any]) -> Device:
    kind = _KINDS[raw["type"]] if raw["type"] < len(_KINDS) else "other"
    effects = quirks.effects_on(raw)
    vendor = "Apple" if "is_apple" in effects else _VENDORS.get(raw["vendor_id"], f"0x{raw['vendor_id']:04x}")
    matrices = _fragments(index, raw)

    def largest(operands: int, sums: int, sides: tuple[int, ...]) -> tuple[int, ...]:
        shapes = [tuple(one[2:]) for one in matrices if one[:2] == [operands, sums] and set(one[2:]) <= set(sides)]
        return max(shapes, default=())

    fragment, integer_fragment = largest(_FLOAT16, _FLOAT32, (8, 16)), largest(_SINT8, _SINT32, (8, 16, 32))
    by_workgroup = fragment and raw["storage16"] and raw["workgroup_matrices"]
    # A CPU driver has no such limit. It gets NVIDIA's, so that tests on it can stand for that GPU.
    registers, register_file = _REGISTERS.get("NVIDIA" if kind == "cpu" else vendor, _FEW_REGISTERS)
    has = {
        "float16": raw["storage16"],
        "float64": raw["float64"],
        "storage8": raw["storage8"],
        "cooperative_matrix": fragment and raw["storage16"],
        "cooperative_matrix_int8": integer_fragment and raw["storage8"] and raw["int8"],
        "cooperative_matrix2": by_workgroup,
        "cooperative_matrix2_reductions": by_workgroup and raw["matrix_reductions"],
        "nan_preservation": raw["preserves32"],
        "subgroup_operations": raw["subgroup_operations"],
        "integer_dot_product": raw["signed_dot"],
    }
    return Device(
        index=index,
        name=raw["name"],
        vendor=vendor,
        kind=kind,
        driver=f"{raw['driver_name']} {raw['driver_info']}".strip() or f"version {raw['driver_version']}",
        memory=raw["memory"],
        features=frozenset(name for name, present in has.items() if present),
        limits=Limits(**{name: raw[name] for name in Limits.__dataclass_fields__}),
        units=raw["units"] or _USUAL_UNITS.get(kind, 8),
        subgroup=min(max(32, raw["subgroup_min"]), raw["subgroup_max"]) or raw["subgroup"],
        fragment=fragment,
        tick=raw["tick_ns"] * 1e-9 if raw["tick_bits"] else 0.0,
        integer_fragment=integer_fragment,
        emulated=frozenset(["integer_dot_product"] if raw["dot"] and not raw["signed_dot"] else []),
        registers=raw["registers"] or registers,
        register_file=raw["register_file"] or register_file,
        preserved=tuple(width for width in (16, 32, 64) if raw[f"preserves{width}"]),
        quirks=effects,
        key=" ".join(str(raw[part]) for part in ("name", "driver_name", "driver_info", "driver_version", "build")),
    )


def is_validating() -> bool:
    return os.environ.get("PUMICE_VALIDATE", "0") not in ("", "0")


@functools.cache
def _found() -> tuple[Device, ...]:
    validate = is_validating()
    for name, value in quirks.MACOS_ENVIRONMENT.items() if sys.platform == "darwin" else ():
        os.environ.setdefault(name, value)
    with contextlib.closing(drivers.loaders()) as loaders:
        results = []
        for loader in loaders:
            results.append(_start(loader, validate))
            if results[-1] == 0 and (described := json.loads(bridge.text())):
                return tuple(_device(index, raw) for index, raw in enumerate(described))
            log.debug("no device through %s: %s", loader, bridge.text())
    if _LAYER_NOT_PRESENT in results:
        raise NoDriverError(
            "PUMICE_VALIDATE is set, but Vulkan's validation layers were not found. "
            "Unset it, or run `pumice install-cpu-driver --validation`."
        )
    raise NoDriverError(drivers.NO_DRIVER)


def devices() -> list[Device]:
    """Every device with Vulkan 1.1 or later. Raises NoDriverError, which says how to get a driver, if none."""
    if _forked:
        raise RuntimeError(FORKED)
    with _starting:
        return [device.judged(load_verdicts(device.key)) for device in _found()]


def _note_fork() -> None:
    global _forked
    if not _forked and (_starting.locked() or _found.cache_info().currsize):
        _forked = True
        _skip_exit_handlers()


def _skip_exit_handlers() -> None:
    """Keep a forked child from running the exit handlers of drivers, which wait for threads that it does not have.

    C runs the newest handlers first, after Python has ended. These two flush the streams and then exit at once.
    """
    libc = ct.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
        getattr(libc, "__cxa_atexit")(libc.fflush, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def _say_cpu_fallback(name: str) -> None:
    log.warning("Pumice found no GPU and runs on the CPU driver, %s. That is correct, but slow.", name)


def choose_device(wanted: int | str | Device | None) -> Device:
    """By index or part of a name; else by PUMICE_DEVICE; else the best."""
    found = devices()
    if isinstance(wanted, Device):
        return wanted.judged(load_verdicts(wanted.key))
    source = "device"
    if wanted is None:
        source, wanted = "PUMICE_DEVICE", os.environ.get("PUMICE_DEVICE") or None
    if wanted is None:
        best = min(found, key=lambda d: (_BEST_FIRST.index(d.kind), -d.memory))
        if best.kind == "cpu":
            _say_cpu_fallback(best.name)
        return best
    if isinstance(wanted, bool) or not isinstance(wanted, int | str):
        raise TypeError(f"device must be an index or part of a name, not {wanted!r}")
    matches = [device for device in found if str(device.index) == str(wanted)]
    if isinstance(wanted, str) and (len(wanted) > 1 or not wanted.isdigit()):  # "4090" is a name
        matches += [device for device in found if wanted.lower() in f"{device.name}|{device.kind}".lower()]
    if not matches:
        listed = "; ".join(f"{device.index}: {device.name}" for device in found)
        raise ValueError(f"{source}={wanted!r} matches no device. Give an index or part of a name: {listed}")
    return matches[0]
