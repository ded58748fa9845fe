"""GLSL to SPIR-V, through shaderc's C API."""

import ctypes as ct
import functools
import sys
from collections.abc import Mapping
from pathlib import Path

LIBRARIES = Path(__file__).absolute().parent.parent / "_lib"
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


_Resolve = ct.CFUNCTYPE(ct.c_void_p, ct.c_void_p, ct.c_char_p, ct.c_int, ct.c_char_p, ct.c_size_t)
_Release = ct.CFUNCTYPE(None, ct.c_void_p, ct.c_void_p)


@functools.cache
def version() -> str:
    """Tells one build of the compiler from another without loading it, which a warm start need not do."""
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
        ("compile_options_set_include_callbacks", None, pointer, _Resolve, _Release, pointer),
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
    library, compiler = _library()
    lent: list[_Included] = []

    def resolve(_user: int, wanted: bytes, _kind: int, _source: bytes, _depth: int) -> int:
        found = files.get(wanted.decode(errors="replace"))
        # An empty name tells shaderc that the text is an error message.
        path, text = (b"", b"no such file") if found is None else (wanted, found.encode())
        lent.append(_Included(path, len(path), text, len(text)))
        return ct.addressof(lent[-1])

    callbacks = _Resolve(resolve), _Release(lambda _user, _included: None)
    options = library.shaderc_compile_options_initialize()
    for key, value in ((key.encode(), value.encode()) for key, value in defines.items()):
        library.shaderc_compile_options_add_macro_definition(options, key, len(key), value, len(value))
    library.shaderc_compile_options_set_target_env(options, 0, 1 << 22 | vulkan_minor << 12)
    library.shaderc_compile_options_set_include_callbacks(options, *callbacks, None)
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
