"""What the checks of other platforms share: build a wheel, install it for an emulated Python, and run it."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from building.cache import ROOT, BuildError, cached, key, run

# uv resolves requirements for another platform, which pip cannot do.
UV = (sys.executable, "-m", "uv", "--quiet")
TEST_NEEDS = ("pip", "pytest", "onnxruntime", "onnxscript", "expecttest", "xxhash", "scikit-image", "huggingface_hub")
# GALLIVM_PERF saves much of the time that lavapipe takes to compile a kernel.
VARIABLES = {"PUMICE_VALIDATE": "0", "GALLIVM_PERF": "nopt", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
# The tests that no emulated platform runs, with the reasons.
HOST_ONLY = {
    "tests/pumice/test_cpu_driver.py": "they compile Linux libraries with this machine's compiler",
    "tests/pumice/test_ray.py": "Ray is not installed",
    "tests/pumice/tracing/test_viewer.py": "there is no browser",
}


def require(programs: Mapping[str, str]) -> None:
    """Check for a program of each Debian package."""
    if missing := [package for package, program in programs.items() if not shutil.which(program)]:
        raise BuildError(f"install these Debian packages first: {' '.join(missing)}")


def build_wheel(folder: Path, **variables: str) -> Path:
    print("Building the wheel", flush=True)
    run([*UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT], env=os.environ | variables)
    wheel = next(folder.glob("*.whl"))
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB", flush=True)
    return wheel


def dependencies(platform: str, python: str, *more: str) -> Path:
    """Return a folder with what pumice[onnx] needs on a platform, as uv names it, and with these other packages."""
    options = ["--python", sys.executable, "--python-platform", platform, "--python-version", python]
    resolve = [*UV, "pip", "compile", *options, "--extra", "onnx", "--no-header", "--no-annotate", "pyproject.toml"]
    needs = [*run(resolve, cwd=ROOT).split(), *more]

    def make(folder: Path) -> None:
        print(f"Fetching Python packages for {platform}", flush=True)
        run([*UV, "pip", "install", *options, "--only-binary", ":all:", "--target", folder, *needs])

    return cached(f"python-packages-{key(platform, python, needs)}", make)


@dataclass(frozen=True)
class Emulated:
    """A Python of another platform, and the folder that it works in."""

    python: Sequence[str | Path]
    folder: Path
    variables: Mapping[str, str]

    def run(self, *command: str | Path) -> None:
        """Run a command, and pass on what it prints. Python under wine needs pipes for all three streams."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PIP_"))}
        with subprocess.Popen(
            command,
            cwd=self.folder,
            env={**inherited, **VARIABLES, **self.variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            assert process.stdin and process.stdout
            process.stdin.close()
            while piece := os.read(process.stdout.fileno(), 4096):
                sys.stdout.buffer.write(piece)
                sys.stdout.flush()
        if process.returncode:
            raise BuildError(f"{' '.join(map(str, command))} exited with {process.returncode}.")

    def install(self, wheel: Path) -> None:
        """Its own pip does it, and so checks the wheel's tag."""
        options = ["--quiet", "--no-index", "--no-compile", "--no-warn-script-location", "--root-user-action=ignore"]
        self.run(*self.python, "-m", "pip", "install", *options, wheel.name)

    def smoke(self) -> None:
        shutil.copy(ROOT / "scripts" / "smoke.py", self.folder)
        self.run(*self.python, "smoke.py", "--onnx")

    def portable_tests(self, count: int, arguments: Sequence[str], unable: Mapping[str, str]) -> None:
        """Run the tests from a copy that lacks Pumice's source, so that they can import only the wheel."""
        for name in ("tests", "benchmarks", "examples", "docs"):
            shutil.copytree(ROOT / name, self.folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        for file in (ROOT / "pyproject.toml", ROOT / "README.md"):
            shutil.copy(file, self.folder)
        left_out = {**HOST_ONLY, **unable}
        print("Not run:", *(f"{name}: {why}" for name, why in left_out.items()), sep="\n  ", flush=True)
        options = ["-q", "-m", "portable and not peer and not download", f"--sample={count}"]
        options += [f"--{'deselect' if '::' in name else 'ignore'}={name}" for name in left_out]
        self.run(*self.python, "-m", "pytest", *options, *arguments)


def parse_options(description: str | None, tests: int) -> tuple[int, list[str]]:
    parser = argparse.ArgumentParser(description=description, epilog="Further arguments go to pytest.")
    parser.add_argument("--tests", type=int, default=tests, help=f"how many tests; 0 runs all (default: {tests})")
    options, others = parser.parse_known_args()
    return options.tests, others


def in_awkward_folder(check: Callable[[Path], None]) -> None:
    """Call `check` with an empty folder that has a space and an accent in its name. A failure ends the program."""
    try:
        with tempfile.TemporaryDirectory(prefix="Zoë Müller ") as folder:
            check(Path(folder))
    except (BuildError, OSError) as failure:
        sys.exit(f"{Path(sys.argv[0]).name}: {failure}")
