"""The C++ bridge to Kompute, through ctypes, which releases the GIL for each call. See native/bridge.cpp."""

import ctypes as ct
import functools
import sys

from pumice.engine.ir.errors import DeviceLostError, NoDriverError, OutOfMemoryError
from pumice.shaders.shaderc import LIBRARIES

_NAME = {"win32": "pumice_bridge.dll", "darwin": "libpumice_bridge.dylib"}.get(sys.platform, "libpumice_bridge.so")
PATH = LIBRARIES / _NAME
_OUT_OF_MEMORY = {-1, -2, -5, -10}  # host memory, device memory, mapping, too many allocations
_DEVICE_LOST = -4
COPY = 0
TIMEOUT = 2
DEVICE, HOST, SHARED = range(3)  # where a block lies
UNTIMED, AFTER_COMMANDS, AFTER_BARRIERS = range(3)  # where timestamps are taken


@functools.cache
def library() -> ct.CDLL:
    try:
        bridge = ct.CDLL(str(PATH))
    except OSError as error:
        raise NoDriverError(f"Pumice's Vulkan bridge does not load ({error}). Install Pumice again with pip.") from None
    pointer, word, half = ct.c_void_p, ct.c_uint64, ct.c_uint32
    for name, *arguments in (
        ("start", pointer, ct.c_int),
        ("fragments", half),
        ("open", half, ct.c_char_p, word, pointer),
        ("close", pointer),
        ("pipeline_cache", pointer, pointer, pointer),
        ("allocate", pointer, half, half, pointer),
        ("free", pointer, word),
        ("pipeline", pointer, ct.c_char_p, word, pointer, half, half, pointer),
        ("program", pointer, pointer, word, word, pointer),
        ("record", pointer, pointer, word, pointer),
        ("forget", pointer, word),
        ("submit", pointer, pointer, word, half, pointer),
        ("submit_later", pointer, pointer, word, half, pointer),
        ("read_back", pointer, word, word, word, pointer),
        ("times", pointer, word),
        ("move", pointer, pointer, word, half),
        ("wait", pointer, word, word),
    ):
        getattr(bridge, f"pm_{name}").argtypes = arguments
    bridge.pm_text.restype = bridge.pm_messages.restype = ct.c_char_p
    bridge.pm_move.restype = None
    return bridge


def text() -> str:
    """The result or the error message of this thread's last call."""
    return str(library().pm_text().decode(errors="replace"))


def check(result: int) -> int:
    if result >= 0:
        return result
    if result in _OUT_OF_MEMORY:
        raise OutOfMemoryError(text())
    if result == _DEVICE_LOST:
        raise DeviceLostError(text())
    raise RuntimeError(f"the Vulkan driver failed: {text()}")


def validation_messages() -> str:
    """What the validation layers, which PUMICE_VALIDATE=1 turns on, have said since the last call."""
    return str(library().pm_messages().decode(errors="replace"))
