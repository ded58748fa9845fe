"""Fill pumice/_lib with the bridge, shaderc and their licences. The build hook runs this, and so can a developer.

PUMICE_TARGET names another platform to build for. PUMICE_SHADERC names a folder to take shaderc from, which is laid out
as a conda package is.
"""

import filecmp
import os
import shutil
import sys
import tempfile
from pathlib import Path

from building.bridge import build_bridge, find_compiler
from building.cache import BuildError
from building.downloads import HEADERS, RUNTIMES, SHADER_COMPILER, fetch_kompute, fetch_packages
from building.libraries import private_copies
from building.targets import Target, chosen_target


def publish(output: Path, files: dict[Path, Path]) -> None:
    """Make the output folder hold exactly these copies."""
    for target, source in files.items():
        if target.is_file() and filecmp.cmp(source, target, shallow=False):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        # Writing in place would crash the processes that have the old library mapped.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=output) as scratch:
            os.replace(shutil.copy(source, scratch), target)
    for path in list(output.rglob("*")):
        if path.is_file() and path not in files and not path.parent.name.startswith(".partial-"):
            path.unlink(missing_ok=True)


def binary_packages(target: Target) -> dict[str, Path]:
    if not (own := os.environ.get("PUMICE_SHADERC")):
        return fetch_packages(SHADER_COMPILER + RUNTIMES[target.system], target)
    if not Path(own).is_dir():
        raise BuildError(f"PUMICE_SHADERC={own} is not a folder.")
    return {"shaderc": Path(own).resolve()} | fetch_packages(RUNTIMES[target.system], target)


def build(target: Target) -> None:
    compiler = find_compiler(target)  # Its lack should be reported before the downloads.
    kompute, headers, binaries = fetch_kompute(), fetch_packages(HEADERS), binary_packages(target)
    libraries = private_copies(target.system, binaries.values())
    libraries.append(build_bridge(target, compiler, kompute, headers.values()))

    output = target.output
    files = {output / library.name: library for library in libraries}
    files[output / "licenses" / "kompute" / "LICENSE"] = kompute / "LICENSE"
    for name, folder in (headers | binaries).items():
        licences = folder / "info" / "licenses"
        texts = [path for path in licences.rglob("*") if path.is_file()]
        if not texts:
            raise BuildError(f"{name} has no licence in {licences}, and the wheel must carry it.")
        files |= {output / "licenses" / name / path.relative_to(licences): path for path in texts}
    publish(output, files)


if __name__ == "__main__":
    try:
        build(chosen_target())
    except (BuildError, OSError) as failure:
        sys.exit(f"Cannot build Pumice's native libraries: {failure}")
