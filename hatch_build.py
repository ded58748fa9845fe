"""Hatch's build hook: builds pumice/_lib, and tags the wheel for the platforms that can load it."""

import os
import platform
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The newest glibc (2.N), GLIBCXX (3.4.N) and CXXABI (1.3.N) that each manylinux_2_N promises. The first is shaderc's.
MANYLINUX = ((34, 29, 13), (35, 30, 13), (36, 30, 13), (39, 33, 15))


def platform_tag(folder: Path) -> str:
    machine = platform.machine()
    if platform.system() == "Darwin":
        # Python's own tag may say universal2, and the libraries have one architecture.
        release = os.environ.get("MACOSX_DEPLOYMENT_TARGET") or platform.mac_ver()[0]
        return f"macosx_{max(int(release.split('.')[0]), 11)}_0_{machine}"
    libc, libc_version = platform.libc_ver()
    if libc == "glibc":
        content = b"".join(library.read_bytes() for library in folder.glob("*.so*"))
        needs = [
            max(map(int, re.findall(rb"\0" + re.escape(prefix) + rb"(\d+)", content)), default=0)
            for prefix in (b"GLIBC_2.", b"GLIBCXX_3.4.", b"CXXABI_1.3.")
        ]
        for limits in MANYLINUX:
            # pip refuses a tag newer than this machine's glibc, even on a wheel that it has just built.
            installs_here = limits[0] <= int(libc_version.split(".")[1])
            if installs_here and all(need <= limit for need, limit in zip(needs, limits, strict=True)):
                return f"manylinux_2_{limits[0]}_{machine}"
    return re.sub(r"[-.]", "_", sysconfig.get_platform())


class NativeLibraries(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if subprocess.run([sys.executable, root / "scripts" / "build_native.py"]).returncode:
            self.app.abort("Pumice's native libraries were not built; the reason is above.")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag(root / 'pumice' / '_lib')}"
