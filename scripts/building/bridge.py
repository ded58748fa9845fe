"""Compiles engine/vulkan/native, and Kompute's core, into one library."""

import os
import shlex
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from building.cache import ROOT, BuildError, cached, key, run
from building.targets import OLDEST_MACOS, Target

NATIVE = ROOT / "engine" / "vulkan" / "native"
KOMPUTE_SOURCES = ("Tensor.cpp", "Algorithm.cpp", "Sequence.cpp")
DEFINES = (
    "NDEBUG",
    "FMT_HEADER_ONLY",
    "VULKAN_HPP_DISPATCH_LOADER_DYNAMIC=1",
    "KOMPUTE_OPT_LOG_LEVEL_DISABLED=1",
)
BRIDGE_NAMES = {"Linux": "libpumice_bridge.so", "Darwin": "libpumice_bridge.dylib", "Windows": "pumice_bridge.dll"}
# An undefined symbol should fail at link time, not when a user first loads the library. Windows has no C++ runtime.
LINK_FLAGS = {
    "Linux": ("-s", "-Wl,--no-undefined", "-ldl"),
    "Darwin": ("-Wl,-x",),
    "Windows": ("-s", "-static"),
}


def split_variable(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""), posix=os.name != "nt")


def find_compiler(target: Target) -> tuple[str, ...]:
    if chosen := split_variable("CXX"):
        candidates = [chosen]
    elif target.is_host:
        candidates = [[name] for name in (("cl", "g++") if target.system == "Windows" else ("c++", "g++", "clang++"))]
    elif target.cross_compiler:
        candidates = [[target.cross_compiler]]
    else:
        raise BuildError(f"no cross compiler for {target.system} on {target.machine} is known. Name one in CXX.")
    for command in candidates:
        if shutil.which(command[0]):
            return tuple(command)
    raise BuildError(
        f"no C++17 compiler was found (tried {', '.join(' '.join(command) for command in candidates)}). "
        "Install one of those (cl comes with Visual Studio's build tools), or name a compiler in CXX."
    )


def build_bridge(target: Target, compiler: tuple[str, ...], kompute: Path, header_packages: Iterable[Path]) -> Path:
    own_sources = sorted(NATIVE.glob("*.cpp"))
    if not own_sources:
        raise BuildError(f"{NATIVE} holds no C++ source: the checkout is incomplete.")
    name = BRIDGE_NAMES[target.system]
    msvc = Path(compiler[0]).stem.lower() in ("cl", "clang-cl")
    version = run(compiler if msvc else [*compiler, "--version"])
    includes = [kompute / "src" / "include", *(package / "include" for package in header_packages)]
    flags = [f"-D{define}" for define in DEFINES]
    if msvc:
        flags += ["/nologo", "/std:c++17", "/O2", "/EHsc", "/MT", "/utf-8", "/bigobj", "/DNOMINMAX"]
        flags += [f"/I{folder}" for folder in includes]
        link_flags = ["/nologo", "/LD", f"/Fe{name}"]
    else:
        flags += ["-std=c++17", "-O2", "-fPIC", "-pthread", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
        flags += [f"-isystem{folder}" for folder in includes]
        link_flags = ["-shared", "-pthread", "-o", name, *LINK_FLAGS[target.system]]
    if target.system == "Darwin":
        apple = ["-arch", target.machine, f"-mmacosx-version-min={OLDEST_MACOS}"]
        flags += apple
        link_flags += apple
    flags += split_variable("CXXFLAGS")
    link_flags += split_variable("LDFLAGS")
    own_headers = [path.read_bytes() for path in sorted(NATIVE.glob("*.h*"))]

    def compile_source(source: Path) -> Path:
        def make(folder: Path) -> None:
            print(f"Compiling {source.name}", flush=True)
            warnings = run([*compiler, *flags, "-c", source], cwd=folder)
            if source in own_sources:  # Kompute's own warnings are many, and cannot be fixed here.
                print(warnings, end="")

        headers = own_headers if source in own_sources else []
        folder = cached(f"{source.stem}-{key(version, compiler, flags, source.read_bytes(), headers)}", make)
        return folder / source.with_suffix(".obj" if msvc else ".o").name

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, [*own_sources, *(kompute / "src" / file for file in KOMPUTE_SOURCES)]))

    def link(folder: Path) -> None:
        run([*compiler, *objects, *link_flags], cwd=folder)

    return cached(f"bridge-{key(objects, link_flags)}", link) / name
