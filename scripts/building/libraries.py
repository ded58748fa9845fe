"""Chooses the ready-made libraries that the wheel carries: the shader compiler, and on macOS MoltenVK."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from building.cache import BuildError, cached, key

# Those that Pumice opens by name.
OPENED = {
    "Linux": ("libshaderc.so.1",),
    "Darwin": ("libshaderc.1.dylib", "libMoltenVK.dylib"),
    "Windows": ("shaderc.dll",),
}
PATTERNS = ("lib/*.so*", "lib/*.dylib", "Library/bin/*.dll")

# Linux loads one library for each name, and some Vulkan drivers bring another SPIRV-Tools or glslang, whose C++
# interface differs. Each private name is as long as the one it replaces, so that nothing in the file moves.
PRIVATE_NAMES = {
    "libglslang.so.16": "libpm-glsl.so.16",
    "libSPIRV-Tools.so": "libpm-spvtools.so",
    "libSPIRV-Tools-opt.so": "libpm-spvtools-opt.so",
}


def needed(system: str, packages: Iterable[Path]) -> list[Path]:
    """The libraries that Pumice opens, and every other one in the packages that they lead to."""
    offered = [path for package in packages for pattern in PATTERNS for path in sorted(package.glob(pattern))]
    found = [path for path in offered if path.name in OPENED[system]]
    if missing := set(OPENED[system]) - {path.name for path in found}:
        raise BuildError(f"the packages for this platform hold no {', '.join(sorted(missing))}.")
    for library in found:  # The list grows during the loop.
        # ELF, Mach-O and PE all name a dependency in a C string. Windows ignores its case.
        content = library.read_bytes().lower()
        for other in offered:
            if f"{other.name.lower()}\0".encode() in content and not any(map(other.samefile, found)):
                found.append(other)
    return found


def private_copies(system: str, packages: Iterable[Path]) -> list[Path]:
    """The needed libraries in one folder, as the wheel has them."""
    packages = list(packages)

    def make(folder: Path) -> None:
        for library in needed(system, packages):
            content = library.read_bytes()
            for name, private in PRIVATE_NAMES.items():
                content = content.replace(f"\0{name}\0".encode(), f"\0{private}\0".encode())
            copy = folder / PRIVATE_NAMES.get(library.name, library.name)
            copy.write_bytes(content)
            shutil.copymode(library, copy)

    # The files of a folder that PUMICE_SHADERC names may change.
    stamps = [path.stat().st_mtime_ns for one in packages for pattern in PATTERNS for path in sorted(one.glob(pattern))]
    return sorted(cached(f"libraries-{key(packages, stamps, OPENED, PRIVATE_NAMES)}", make).iterdir())
