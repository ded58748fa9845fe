"""GLSL to SPIR-V, through shaderc's C API."""

import atexit
import ctypes as ct
import functools
import itertools
import operator
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

LIBRARIES = Path(sys.modules["pumice"].__path__[0], "_lib").absolute()
_NAME = {"win32": "shaderc.dll", "darwin": "libshaderc.1.dylib"}.get(sys.platform, "libshaderc.so.1")
_COMPUTE_SHADER, _FOR_SPEED = 2, 2


class ShaderError(RuntimeError):
    """A shader does not compile, or does not fit its dispatch."""


class _Included(ct.Structure):
    _fields_ = (
        ("name", ct.c_char_p),
        ("name_bytes", ct.c_size_t),
        ("text", ct.c_char_p),
        ("text_bytes", ct.c_size_t),
        ("user", ct.c_void_p),
    )


# The callbacks run no Python code, where Ctrl-C could raise and leave shaderc with a wild pointer. The user data is a
# dict of the includes' addresses by name, and the arguments after the name are left unread.
_Resolve = ct.CFUNCTYPE(ct.c_void_p, ct.py_object, ct.c_char_p)
_Release = ct.CFUNCTYPE(None, ct.c_void_p)
_CALLBACKS = _Resolve(operator.getitem), _Release(id)
_NOT_FOUND = _Included(b"", 0, b"no such file", 12)  # an empty name makes the text an error message
_compiling: set[int] = set()  # the threads that are inside shaderc
_exiting = threading.Event()


@atexit.register
def _wait_for_compilers() -> None:
    """Keep the exiting process from destroying shaderc's tables while a daemon thread still uses them."""
    _exiting.set()
    while _compiling:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_compiling.clear)


@functools.cache
def version() -> str:
    """Identify the compiler's build without loading it, so that a start with a warm cache never has to."""
    parts = [path for path in sorted(LIBRARIES.glob("*.*")) if "bridge" not in path.name and path.name[0] != "."]
    return " ".join(f"{path.name}:{path.stat().st_size}" for path in parts)


@functools.cache
def _library() -> tuple[ct.CDLL, int]:
    try:
        library = ct.CDLL(str(LIBRARIES / _NAME))
    except OSError as error:
        raise ShaderError(f"the shader compiler does not load ({error}). Install Pumice again with pip.") from None
    pointer, text, size = ct.c_void_p, ct.c_char_p, ct.c_size_t
    for name, result, *arguments in (
        ("compiler_initialize", pointer),
        ("compile_options_initialize", pointer),
        ("compile_options_release", None, pointer),
        ("compile_options_add_macro_definition", None, pointer, text, size, text, size),
        ("compile_options_set_target_env", None, pointer, ct.c_int, ct.c_uint32),
        ("compile_options_set_optimization_level", None, pointer, ct.c_int),
        ("compile_options_set_generate_debug_info", None, pointer),
        ("compile_options_set_include_callbacks", None, pointer, _Resolve, _Release, ct.py_object),
        ("compile_into_spv", pointer, pointer, text, size, ct.c_int, text, text, pointer),
        ("result_get_compilation_status", ct.c_int, pointer),
        ("result_get_error_message", text, pointer),
        ("result_get_length", size, pointer),
        ("result_get_bytes", pointer, pointer),
        ("result_release", None, pointer),
    ):
        function = getattr(library, f"shaderc_{name}")
        function.restype, function.argtypes = result, arguments
    return library, library.shaderc_compiler_initialize()


def compile_glsl(
    name: str, files: Mapping[str, str], defines: Mapping[str, str], *, vulkan_minor: int = 1, optimize: bool = False
) -> bytes:
    """Compile `files[name]`, which may include the other files.

    Drivers optimize again anyway, so `optimize` is only for code that is not valid until its loops are unrolled.
    """
    thread = threading.get_ident()
    try:
        _compiling.add(thread)
        if _exiting.is_set() and thread != threading.main_thread().ident:
            raise ShaderError(f"{name} is not compiled, since Python is exiting")
        return _compile(name, files, defines, vulkan_minor, optimize)
    finally:
        _compiling.discard(thread)


def _compile(
    name: str, files: Mapping[str, str], defines: Mapping[str, str], vulkan_minor: int, optimize: bool
) -> bytes:
    library, compiler = _library()
    encoded = [(path.encode(), text.encode()) for path, text in files.items()]
    lent = {path: _Included(path, len(path), text, len(text)) for path, text in encoded}
    addresses = defaultdict(
        itertools.repeat(ct.addressof(_NOT_FOUND)).__next__, {path: ct.addressof(one) for path, one in lent.items()}
    )
    options = library.shaderc_compile_options_initialize()
    for key, value in ((key.encode(), value.encode()) for key, value in defines.items()):
        library.shaderc_compile_options_add_macro_definition(options, key, len(key), value, len(value))
    library.shaderc_compile_options_set_target_env(options, 0, 1 << 22 | vulkan_minor << 12)
    library.shaderc_compile_options_set_include_callbacks(options, *_CALLBACKS, addresses)
    if optimize:
        library.shaderc_compile_options_set_generate_debug_info(options)  # keeps the names that reflection reads
        library.shaderc_compile_options_set_optimization_level(options, _FOR_SPEED)
    source = files[name].encode()
    result = library.shaderc_compile_into_spv(
        compiler, source, len(source), _COMPUTE_SHADER, name.encode(), b"main", options
    )
    try:
        if library.shaderc_result_get_compilation_status(result):
            message = library.shaderc_result_get_error_message(result).decode(errors="replace")
            raise ShaderError(f"{name} does not compile:\n{message.rstrip()}")
        return ct.string_at(library.shaderc_result_get_bytes(result), library.shaderc_result_get_length(result))
    finally:
        library.shaderc_result_release(result)
        library.shaderc_compile_options_release(options)
