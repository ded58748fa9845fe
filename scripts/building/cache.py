"""The build's cache, and how it runs programs.

Every download and object file is kept under a name made from all that went into it, so a run does only the work that
has changed, and concurrent runs cannot disturb each other.
"""

import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from platformdirs import user_cache_path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("PUMICE_CACHE") or user_cache_path("pumice", appauthor=False)).resolve() / "build"


class BuildError(Exception):
    """A failure whose message is all that the user needs."""


def run(command: Sequence[str | Path], cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(
        words, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        raise BuildError(f"{shlex.join(words)} failed:\n{result.stdout}")
    return result.stdout


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def cached(name: str, make: Callable[[Path], None]) -> Path:
    """Return the cache's folder `name`, which appears only once `make` has filled it."""
    folder = CACHE / name
    if not folder.is_dir():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=CACHE) as scratch:
            partial = Path(scratch, name)
            partial.mkdir()
            make(partial)
            try:
                partial.rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise another build was quicker
                    raise
    return folder
