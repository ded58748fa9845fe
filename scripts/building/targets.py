"""The platforms that Pumice is built for."""

import os
import platform
from pathlib import Path
from typing import NamedTuple

from building.cache import ROOT, BuildError


class Target(NamedTuple):
    system: str  # as platform.system() gives it
    machine: str  # as wheels name it
    subdir: str  # conda's name for the platform
    cross_compiler: str | None = None  # Debian's

    @property
    def is_host(self) -> bool:
        return (self.system, self.machine) == (platform.system(), platform.machine().lower())

    @property
    def output(self) -> Path:
        """The folder for its libraries. A cross build leaves alone those that the checkout runs with."""
        return ROOT / "pumice" / "_lib" if self.is_host else ROOT / ".cache" / f"lib-{self.subdir}"


TARGETS = {
    "linux_x86_64": Target("Linux", "x86_64", "linux-64", "x86_64-linux-gnu-g++"),
    "linux_aarch64": Target("Linux", "aarch64", "linux-aarch64", "aarch64-linux-gnu-g++"),
    "linux_ppc64le": Target("Linux", "ppc64le", "linux-ppc64le", "powerpc64le-linux-gnu-g++"),
    "macosx_arm64": Target("Darwin", "arm64", "osx-arm64"),
    "macosx_x86_64": Target("Darwin", "x86_64", "osx-64"),
    "win_amd64": Target("Windows", "amd64", "win-64", "x86_64-w64-mingw32-g++-posix"),
    "win_arm64": Target("Windows", "arm64", "win-arm64"),
}
OLDEST_MACOS = "14.0"  # that conda-forge's MoltenVK loads on


def chosen_target() -> Target:
    """The one that PUMICE_TARGET names, or else this machine."""
    if name := os.environ.get("PUMICE_TARGET"):
        if name not in TARGETS:
            raise BuildError(f"PUMICE_TARGET={name} is none of {', '.join(TARGETS)}.")
        return TARGETS[name]
    for target in TARGETS.values():
        if target.is_host:
            return target
    raise BuildError(f"{platform.system()} on {platform.machine()} is not supported. These are: {', '.join(TARGETS)}.")
