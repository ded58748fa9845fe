"""Hatch's build hook: builds pumice/_lib, and tags the wheel for the platforms that can load it."""

import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SCRIPTS = Path(__file__).resolve().parent / "scripts"
sys.path.insert(0, str(SCRIPTS))

from building.targets import OLDEST_MACOS, Target, chosen_target  # noqa: E402

# The newest glibc (2.N), GLIBCXX (3.4.N) and CXXABI (1.3.N) that each manylinux_2_N promises. The first is shaderc's.
MANYLINUX = ((34, 29, 13), (35, 30, 13), (36, 30, 13), (39, 33, 15))


def platform_tag(target: Target) -> str:
    if target.system == "Windows":
        return f"win_{target.machine}"
    if target.system == "Darwin":
        return f"macosx_{OLDEST_MACOS.replace('.', '_')}_{target.machine}"
    content = b"".join(library.read_bytes() for library in target.output.glob("*.so*"))
    needs = [
        max(map(int, re.findall(rb"\0" + re.escape(prefix) + rb"(\d+)", content)), default=0)
        for prefix in (b"GLIBC_2.", b"GLIBCXX_3.4.", b"CXXABI_1.3.")
    ]
    libc, libc_version = platform.libc_ver()
    for limits in MANYLINUX:
        # pip refuses a tag newer than this machine's glibc, even on a wheel that it has just built.
        installs = not target.is_host or (libc == "glibc" and limits[0] <= int(libc_version.split(".")[1]))
        if installs and all(need <= limit for need, limit in zip(needs, limits, strict=True)):
            return f"manylinux_2_{limits[0]}_{target.machine}"
    return f"linux_{target.machine}"


class NativeLibraries(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if subprocess.run([sys.executable, SCRIPTS / "build_native.py"]).returncode:
            self.app.abort("Pumice's native libraries were not built; the reason is above.")
        target = chosen_target()
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag(target)}"
        if version != "editable":
            build_data["force_include"][str(target.output)] = "pumice/_lib"
