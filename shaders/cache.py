"""The disk cache. It only saves time: a damaged, read-only or shared folder does no harm."""

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    if chosen := os.environ.get("PUMICE_CACHE"):
        return Path(chosen).expanduser()
    return platformdirs.user_cache_path("pumice", appauthor=False)


def _path(kind: str, key: str) -> Path:
    return cache_folder() / kind / hashlib.sha256(key.encode()).hexdigest()[:40]


def holds(kind: str, key: str) -> bool:
    try:
        return _path(kind, key).exists()
    except (OSError, RuntimeError):
        return False


def load(kind: str, key: str) -> bytes | None:
    """Return what was stored under the key, if its checksum holds. Drivers crash on damaged SPIR-V or pipelines."""
    try:
        stored = _path(kind, key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError means that there is no home folder
        return None
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == digest else None


def store(kind: str, key: str, data: bytes) -> None:
    import tempfile  # slow to import, and a warm start stores nothing

    with contextlib.suppress(OSError, RuntimeError):
        path = _path(kind, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(hashlib.sha256(data).digest() + data)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
