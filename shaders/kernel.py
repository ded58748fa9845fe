"""A kernel is a shader file with its variant chosen. Compiled once, it is kept on disk."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from pumice.shaders import cache, narrow_dtypes, shaderc
from pumice.shaders.float_controls import preserving

_INCLUDE = re.compile(r'#include "([^"]+)"')
_GRID = re.compile("gl_WorkGroupID|gl_NumWorkGroups|gl_GlobalInvocationID")
_DIRECTIVE = re.compile(r"\n[ \t]*#[ \t]*(if|elif|endif|include|extension)(.*)")
_MACRO = re.compile(r"\b[A-Z]\w*")
_PORTABLE_EXTENSION = re.compile("control_flow_attributes|bit_storage")  # these come with a dtype, or need nothing
GENERATED = "generated.glsl"


@dataclass(frozen=True)
class KernelVariant:
    name: str  # the stem of a .comp file in a folder beside this module
    defines: tuple[tuple[str, str], ...] = ()
    generated: str = ""  # fused elementwise code, which the shader includes as generated.glsl
    subgroup: int = 0  # the subgroup size that a cooperative-matrix kernel requires

    def __post_init__(self) -> None:
        # Thousands of plans hold equal kernels, whose text would otherwise be most of their memory.
        object.__setattr__(self, "defines", _shared(self.defines))
        object.__setattr__(self, "generated", _shared(self.generated))

    def files(self) -> dict[str, str]:
        """The shader's text and that of everything it may include."""
        files, wanted = {GENERATED: self.generated}, [f"{self.name}.comp"]
        while wanted:
            name = wanted.pop()
            if name not in files:
                files[name] = read_source(name)
                wanted += _INCLUDE.findall(files[name])
        return files

    def takes_any_grid(self) -> bool:
        """Whether the kernel finds its work through prelude.glsl's group_index() alone, so that its workgroups may
        be laid out in any grid."""
        files = self.files()
        return files.pop("prelude.glsl", None) is not None and not any(map(_GRID.search, files.values()))

    def optional_path(self) -> str | None:
        """A name that all variants with the same optional GLSL extensions share, or None if the shader has none.

        It is the shader's name, with the defines that decide which of its `#extension` lines are compiled.
        """
        if (switches := _extension_switches(f"{self.name}.comp")) is None:
            return None
        return " ".join([self.name, *(f"{name}={value}" for name, value in self.defines if name in switches)])

    def _cache_key(self) -> str:
        return "\0".join([repr((shaderc.version(), self.name, self.defines, self.subgroup)), *self.files().values()])

    def is_cached(self) -> bool:
        return cache.holds("spirv", self._cache_key())

    def spirv(self) -> bytes:
        if (spirv := cache.load("spirv", key := self._cache_key())) is None:
            files, defines = self.files(), dict(self.defines)
            spirv = shaderc.compile_glsl(
                f"{self.name}.comp",
                files,
                defines,
                vulkan_minor=3 if self.subgroup else 1,
                optimize="PAGE_BYTES" in defines,
            )
            if widths := defines.get("PRESERVED"):
                spirv = preserving(spirv, map(int, widths.split(",")))
            cache.store("spirv", key, spirv)
        return spirv


@functools.lru_cache(maxsize=4096)
def _shared(value: object) -> object:
    return value


@functools.cache
def _extension_switches(name: str) -> frozenset[str] | None:
    """The macros in the conditions around the optional extensions of a file and its includes; None if it has none."""
    conditions: list[str] = []
    found: list[frozenset[str]] = []
    for directive, rest in _DIRECTIVE.findall("\n" + read_source(name) if name in _paths() else ""):
        inner = None
        if directive == "if":
            conditions.append(rest.partition("//")[0])
        elif directive == "elif":
            conditions[-1] += rest.partition("//")[0]
        elif directive == "endif":
            conditions.pop()
        elif directive == "include":
            inner = _extension_switches(rest.split('"')[1])
        elif not _PORTABLE_EXTENSION.search(rest):
            inner = frozenset[str]()
        if inner is not None:
            found.append(inner.union(_MACRO.findall(" ".join(conditions))))
    return frozenset().union(*found) if found else None


@functools.cache
def read_source(name: str) -> str:
    return narrow_dtypes.source() if name == narrow_dtypes.NAME else _paths()[name].read_text(encoding="utf-8")


@functools.cache
def _paths() -> dict[str, Path]:
    """GLSL files lie in a folder for each family, and are named and included without it."""
    return {path.name: path for path in Path(__file__).parent.glob("*/*") if path.suffix in (".comp", ".glsl")}
