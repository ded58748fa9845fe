"""Where the Vulkan loader comes from: the system, the wheel, or the files that `pumice install-cpu-driver` fetched."""

import os
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_data_path

from pumice.shaders.shaderc import LIBRARIES

NO_DRIVER = (
    "No Vulkan device was found. For a GPU, install its vendor's driver and the Vulkan loader (on Debian and Ubuntu: "
    "libvulkan1, with mesa-vulkan-drivers for AMD and Intel). To run on the CPU instead, install "
    "Pumice with its extra pumice[cpu] and run `pumice install-cpu-driver`, which needs no root."
)

# The two parts of an installation, and the files in them that the loader is pointed to. A part is whole or absent.
DRIVER_PART = "lavapipe"
VALIDATION_PART = "validation"
DRIVER_MANIFEST = Path("manifests", "driver.json")
VALIDATION_MANIFEST = Path("manifests", "validation.json")

# macOS searches neither Homebrew's folder nor /usr/local/lib, where the Vulkan SDK installs. MoltenVK can stand in for
# the loader, though without layers, so it comes after those. The wheel carries one.
_MACOS_FOLDERS = ("", "/opt/homebrew/lib/", "/usr/local/lib/")
MACOS_LOADERS = (
    *(f"{folder}libvulkan.1.dylib" for folder in _MACOS_FOLDERS),
    *(f"{folder}libMoltenVK.dylib" for folder in (f"{LIBRARIES}/", *_MACOS_FOLDERS)),
)
_SYSTEM_LOADERS, FETCHED_LOADER, FETCHED_DRIVER = {
    "win32": (("vulkan-1.dll",), Path("Library/bin/vulkan-1.dll"), Path("Library/bin/vulkan_lvp.dll")),
    "darwin": (MACOS_LOADERS, Path("lib/libvulkan.1.dylib"), Path("lib/libvulkan_lvp.dylib")),
}.get(sys.platform, (("libvulkan.so.1",), Path("lib/libvulkan.so.1"), Path("lib/libvulkan_lvp.so")))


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
            # On Windows the loader ignores that variable in an administrator's process. The driver can stand in for it.
            if not user_chose and (driver := folder / DRIVER_PART / FETCHED_DRIVER).is_file():
                yield str(driver)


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
