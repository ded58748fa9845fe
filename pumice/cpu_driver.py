"""Fetch Mesa's CPU driver (lavapipe), a Vulkan loader and the validation layers from conda-forge, without root."""

import asyncio
import json
import logging
import os
import platform
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pumice.engine.vulkan import drivers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Part:
    """A set of packages that is installed in a folder of its own, and the one library that Vulkan loads from it."""

    name: str
    specs: tuple[str, ...]
    packaged_manifest: str  # a glob pattern
    section: str  # the manifest's key for the library's description
    manifest: Path
    other_files: tuple[Path, ...] = ()

    def is_in(self, folder: Path) -> bool:
        return all((folder / path).is_file() for path in (self.manifest, *self.other_files))


_DRIVER = _Part(
    drivers.DRIVER_PART,
    ("mesa-lavapipe 26.2.*", "libvulkan-loader 1.4.*"),
    "**/lvp_icd*.json",
    "ICD",
    drivers.DRIVER_MANIFEST,
    (drivers.FETCHED_LOADER,),
)
_VALIDATION = _Part(
    drivers.VALIDATION_PART,
    ("vulkan-validation-layers 1.4.341.*",),
    "**/VkLayer_khronos_validation.json",
    "layer",
    drivers.VALIDATION_MANIFEST,
)


def install(validation: bool = False) -> Path:
    """Install the CPU driver, and the validation layers if asked, and return the folder that holds them.

    What is already there is left alone, and the network is used only for what is missing. A failure raises
    RuntimeError and leaves nothing that Pumice would load.
    """
    folder = drivers.driver_folder()
    for part in (_DRIVER, _VALIDATION) if validation else (_DRIVER,):
        if not part.is_in(folder / part.name):
            try:
                _install_part(part, folder / part.name)
            except OSError as error:
                raise RuntimeError(
                    f"Cannot install the CPU driver in {folder}: {error}. PUMICE_DRIVERS chooses another folder."
                ) from error
    return folder


def _install_part(part: _Part, target: Path) -> None:
    logger.info("Fetching %s from conda-forge into %s", ", ".join(part.specs), target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        prefix = Path(scratch, "prefix")
        _fetch(part.specs, prefix, target)
        library = _write_manifest(part, prefix)
        if platform.system() == "Linux":
            if part is _VALIDATION:
                _allow_older_libstdcxx(library)
            if not getattr(sys, "frozen", False):  # There sys.executable is the app, which would start again.
                _check_loads(library)
        if target.exists() and not part.is_in(target):
            target.rename(Path(scratch, "damaged"))
        try:
            prefix.rename(target)
        except OSError:
            if not part.is_in(target):  # otherwise another process was quicker
                raise


def _fetch(specs: tuple[str, ...], prefix: Path, final_prefix: Path) -> None:
    """Install packages in `prefix`, to be run from `final_prefix`. Downloads go beside `prefix`."""
    try:
        import rattler
    except ImportError as error:
        raise RuntimeError(
            "Fetching the CPU driver needs py-rattler. Install Pumice with its extra pumice[cpu] "
            "(in a checkout: pip install '.[cpu]'), or run: pip install py-rattler"
        ) from error

    async def fetch() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=prefix.parent / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            prefix,
            cache_dir=prefix.parent / "packages",
            alternative_target_prefix=final_prefix,
            execute_link_scripts=False,
            show_progress=False,
        )

    try:
        # This runs in a new thread, because the caller's may be running an event loop already, as a notebook's is.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, fetch()).result()
    except Exception as error:  # py-rattler's errors share no narrower base
        raise RuntimeError(f"Cannot fetch {', '.join(specs)} from conda-forge: {error}") from error


def _write_manifest(part: _Part, prefix: Path) -> Path:
    """Describe the part's library by a relative path, so that no search path matters, and return the library."""
    try:
        description = json.loads(next(prefix.glob(part.packaged_manifest)).read_text(encoding="utf-8"))
        name = description[part.section]["library_path"].replace("\\", "/").rpartition("/")[2]
        library = next(prefix.rglob(name))
    except (StopIteration, KeyError, ValueError) as error:
        raise RuntimeError(f"conda-forge's {part.specs[0]} holds no Vulkan library for this platform.") from error
    manifest = prefix / part.manifest
    description[part.section]["library_path"] = os.path.relpath(library, manifest.parent)
    manifest.parent.mkdir()
    manifest.write_text(json.dumps(description, indent=1), encoding="utf-8")
    return library


def _check_loads(library: Path) -> None:
    """Load a library as Pumice will have to: after NumPy has brought in the system's C++ runtime."""
    program = "import ctypes, sys, numpy; ctypes.CDLL(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", program, library], capture_output=True, text=True)
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise RuntimeError(
            f"{library.name} from conda-forge does not load on this system ({reason}). "
            "Install the system's own instead (on Debian and Ubuntu: mesa-vulkan-drivers, vulkan-validationlayers)."
        )


_SHT_DYNSYM, _SHT_GNU_VERNEED, _STB_WEAK, _VER_FLG_WEAK = 11, 0x6FFFFFFE, 2, 2


def _allow_older_libstdcxx(library: Path) -> None:
    """Mark as optional the one symbol for which the validation layer needs GCC 14's libstdc++.

    A process has one libstdc++, and NumPy has loaded the system's before the layer can bring its own. The symbol,
    __cxa_call_terminate, is called only when an exception leaves a noexcept function, which is fatal anyway.
    """
    elf = bytearray(library.read_bytes())
    if not elf.startswith(b"\x7fELF\x02\x01"):  # 64 bits, little-endian
        return
    table, entry_size, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", elf, table + index * entry_size) for index in range(count)]

    def chain(entry: int) -> Iterator[int]:
        # Both kinds of version record end with the distance to the next.
        yield entry
        while step := struct.unpack_from("<I", elf, entry + 12)[0]:
            entry += step
            yield entry

    def names(field: int, strings: int, name: bytes) -> bool:
        return elf.startswith(name + b"\0", sections[strings][1] + struct.unpack_from("<I", elf, field)[0])

    for kind, start, size, strings in sections:
        if kind == _SHT_DYNSYM:
            for symbol in range(start, start + size, 24):
                if names(symbol, strings, b"__cxa_call_terminate"):
                    elf[symbol + 4] = _STB_WEAK << 4 | elf[symbol + 4] & 0xF
        elif kind == _SHT_GNU_VERNEED:
            for dependency in chain(start):
                for version in chain(dependency + struct.unpack_from("<I", elf, dependency + 8)[0]):
                    if names(version + 8, strings, b"CXXABI_1.3.15"):
                        elf[version + 4] |= _VER_FLG_WEAK

    # Write a new file, because the old one may be a hard link into a package cache.
    patched = library.with_suffix(".patched")
    patched.write_bytes(elf)
    shutil.copymode(library, patched)
    patched.replace(library)
