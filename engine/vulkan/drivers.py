"""Where the Vulkan loader comes from: the system, or the files that `pumice install-cpu-driver` fetched."""

import os
import platform
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_data_path

NO_DRIVER = (
    "No Vulkan device was found. For a GPU, install its vendor's driver and the Vulkan loader (on Debian and Ubuntu: "
    "libvulkan1, with mesa-vulkan-drivers for AMD and Intel; on macOS: MoltenVK). To run on the CPU instead, install "
    "Pumice with its extra pumice[cpu] and run `pumice install-cpu-driver`, which needs no root."
)

# The two parts of an installation, and the files in them that the loader is pointed to. A part is whole or absent.
DRIVER_PART = "lavapipe"
VALIDATION_PART = "validation"
DRIVER_MANIFEST = Path("manifests", "driver.json")
VALIDATION_MANIFEST = Path("manifests", "validation.json")

# macOS searches neither Homebrew's folder nor /usr/local/lib, where the Vulkan SDK installs. MoltenVK can stand in for
# the loader, though without layers, so it comes last.
MACOS_LOADERS = tuple(
    folder + name
    for name in ("libvulkan.1.dylib", "libMoltenVK.dylib")
    for folder in ("", "/opt/homebrew/lib/", "/usr/local/lib/")
)
_SYSTEM_LOADERS, FETCHED_LOADER = {
    "Windows": (("vulkan-1.dll",), Path("Library/bin/vulkan-1.dll")),
    "Darwin": (MACOS_LOADERS, Path("lib/libvulkan.1.dylib")),
}.get(platform.system(), (("libvulkan.so.1",), Path("lib/libvulkan.so.1")))


def driver_folder() -> Path:
    """Return where fetched drivers live: PUMICE_DRIVERS, or the user's data folder. A cache may be emptied at will."""
    chosen = os.environ.get("PUMICE_DRIVERS")
    return Path(chosen).expanduser().resolve() if chosen else user_data_path("pumice", appauthor=False) / "drivers"


def loaders() -> Generator[str, None, None]:
    """Yield the name or path of each Vulkan loader worth trying, the system's first.

    The environment that a loader needs is in place only while the generator waits at its yield: create the instance
    then, and close the generator afterwards.
    """
    folder = driver_folder()
    layers = {}
    layer = folder / VALIDATION_PART / VALIDATION_MANIFEST
    if os.environ.get("PUMICE_VALIDATE", "") not in ("", "0") and layer.is_file():
        # The loader ignores VK_ADD_LAYER_PATH once VK_LAYER_PATH is set.
        layers["VK_LAYER_PATH" if os.environ.get("VK_LAYER_PATH") else "VK_ADD_LAYER_PATH"] = layer.parent

    with _appended(layers):
        yield from _SYSTEM_LOADERS
        loader, manifest = folder / DRIVER_PART / FETCHED_LOADER, folder / DRIVER_PART / DRIVER_MANIFEST
        if loader.is_file() and manifest.is_file():
            user_chose = os.environ.get("VK_DRIVER_FILES") or os.environ.get("VK_ICD_FILENAMES")
            # Added to the system's drivers, not put in their place: containers often have a GPU's but no loader.
            with _appended({} if user_chose else {"VK_ADD_DRIVER_FILES": manifest}):
                yield str(loader)


@contextmanager
def _appended(paths: dict[str, Path]) -> Iterator[None]:
    """Put each path at the end of the list in its environment variable, for a while."""
    before = {name: os.environ.get(name) for name in paths}
    try:
        for name, path in paths.items():
            os.environ[name] = f"{before[name]}{os.pathsep}{path}" if before[name] else str(path)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
