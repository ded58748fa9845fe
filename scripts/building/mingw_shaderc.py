"""Compile a shaderc.dll with MinGW, for scripts/check-windows. It is built to be quick to compile, not to run."""

import re
import shutil
from pathlib import Path

from building import debian
from building.cache import cached, key, run

PROJECTS = ("shaderc", "glslang", "spirv-tools", "spirv-headers")

# Each library is compiled as one file, which takes a quarter of the time. The files named here clash with others.
RECIPE = """
cmake_minimum_required(VERSION 3.22)
project(shaderc_for_mingw)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_SKIP_INSTALL_RULES ON)
set(SHADERC_SKIP_TESTS ON CACHE BOOL "")
set(SHADERC_THIRD_PARTY_ROOT_DIR ${CMAKE_SOURCE_DIR} CACHE STRING "")
add_compile_options(-w -DNDEBUG -Wa,-mbig-obj)
# GNU's archiver and linker take minutes on objects with so many sections.
set(CMAKE_AR llvm-ar)
set(CMAKE_RANLIB llvm-ranlib)
add_link_options(-fno-use-linker-plugin -wrapper sh,${CMAKE_SOURCE_DIR}/link.sh)
file(WRITE link.sh [[shift; exec ld.lld "$@"]])  # Debian's MinGW ignores -fuse-ld.
add_subdirectory(shaderc)
target_compile_options(glslang PRIVATE -O1)
target_link_options(shaderc_shared PRIVATE -static -s)
set_source_files_properties(
    spirv-tools/source/operand.cpp
    spirv-tools/source/print.cpp
    spirv-tools/source/spirv_fuzzer_options.cpp
    spirv-tools/source/val/validate_ray_tracing_reorder.cpp
    spirv-tools/source/opt/folding_rules.cpp
    spirv-tools/source/opt/set_spec_constant_default_value_pass.cpp
    glslang/glslang/MachineIndependent/Scan.cpp
    glslang/glslang/OSDependent/Windows/ossource.cpp
    glslang/SPIRV/SpvBuilder.cpp
    glslang/SPIRV/CInterface/spirv_c_interface.cpp
    TARGET_DIRECTORY SPIRV-Tools-static SPIRV-Tools-opt glslang
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
"""


def _rename_constants(source: Path) -> None:
    """Give a file's private constants names that no other file has."""
    text = source.read_text(encoding="utf-8")
    for name in set(re.findall(r"^(?:static )?const(?:expr)? \w+ (k\w+) =", text, re.MULTILINE)):
        text = re.sub(rf"\b{name}\b", f"{name}_{source.stem}", text)
    source.write_text(text, encoding="utf-8")


def build(compiler: str) -> Path:
    """Return a folder that PUMICE_SHADERC can name."""
    sources = debian.sources(*PROJECTS)

    def make(folder: Path) -> None:
        print("Compiling shaderc for Windows. That takes about six minutes, once.", flush=True)
        tree = Path(shutil.copytree(sources, folder.with_name("tree"), ignore=shutil.ignore_patterns("Test")))
        (tree / "CMakeLists.txt").write_text(RECIPE)
        for source in tree.glob("spirv-tools/source/*/*.cpp"):
            _rename_constants(source)
        compilers = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_C_COMPILER={compiler.replace('g++', 'gcc')}"]
        run(["cmake", "-B", "out", "-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_BUILD_TYPE=None", *compilers], cwd=tree)
        run(["cmake", "--build", "out", "--target", "shaderc_shared"], cwd=tree)
        files = {"Library/bin/shaderc.dll": next(tree.rglob("*shaderc_shared.dll"))}
        files |= {f"info/licenses/{project}": next((tree / project).glob("LICENSE*")) for project in PROJECTS}
        for place, file in files.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / place)

    return cached(f"mingw-shaderc-{key(sources, compiler, RECIPE)}", make)
