"""PUMICE_TRACE: records every thread of a process, and of its workers, until each ends."""

import atexit
import contextlib
import errno
import logging
import os
import re
import shutil
import sys
from pathlib import Path
from typing import BinaryIO

from pumice.engine.hooks.context import set_default_hook
from pumice.engine.traces.archive import ArchiveReader, ArchiveWriter
from pumice.engine.traces.writer import DataWriter, Writer
from pumice.tracing.record import open_empty, open_locked
from pumice.version import __version__

log = logging.getLogger("pumice")
# Workers inherit this variable. It describes the file as the first process found it, which is an earlier run's trace.
_FOUND = "_PUMICE_TRACE_FOUND"


def trace_from_environment() -> None:
    """The file is made at the first dispatch, so that `pumice show` leaves it alone while the variable is still set."""
    path, wanted = Path(os.environ["PUMICE_TRACE"]).absolute(), os.environ.get("PUMICE_TRACE_DATA") or "1"
    if wanted not in ("0", "1"):
        raise ValueError(f"PUMICE_TRACE_DATA must be 0 or 1, not {wanted!r}")
    if os.environ.get(_FOUND, "").partition(" ")[2] != str(path):
        os.environ[_FOUND] = f"{_stamp(path)} {path}"
    found = os.environ[_FOUND].partition(" ")[0]
    _start(path, wanted == "1", found, is_forked=False)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _start(path, wanted == "1", found, is_forked=True))


def _stamp(path: Path) -> str:
    """Tells one content of the file from another. It is empty if there is nothing to lose."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_mtime_ns}:{status.st_size}" if status.st_size and path.is_file() else ""


def _keep_as_previous(path: Path, previous: Path, stamp: str) -> bool:
    """Rename a file, unless it is being written or has changed since it had that stamp."""
    if not stamp or _stamp(path) != stamp or (file := open_locked(path)) is None:
        return False
    with file:
        if _stamp(path) != stamp:
            return False
        if sys.platform == "win32":  # It renames no open file.
            file.close()
        with contextlib.suppress(OSError):
            if not path.is_symlink():
                path.replace(previous)
                return True
        # A link, or a file that is mounted into a container, must stay where it is.
        shutil.copyfile(path, previous)
        os.truncate(path, 0)
    return True


def _workers_of(path: Path, prefix: str = "") -> dict[int, Path]:
    """The files that other processes wrote beside this one, by process id. A file that only has such a name is none."""
    found = {}
    for other in path.parent.iterdir():
        if match := re.fullmatch(
            rf"{re.escape(path.stem)}\.{re.escape(prefix)}([0-9]+){re.escape(path.suffix)}", other.name
        ):
            with contextlib.suppress(OSError, ValueError):
                (archive := ArchiveReader(other)).read_version()
                if archive.worker == int(match[1]):
                    found[int(match[1])] = other
    return found


def _beside(path: Path, label: int | str) -> Path:
    return path.with_name(f"{path.stem}.{label}{path.suffix}")


def _open(path: Path, found: str) -> tuple[BinaryIO, int | None]:
    """This process's file, and its id if that is a worker's file.

    The earlier run's files become NAME.previous.pmtrace and NAME.previous.PID.pmtrace. Those of the run before it are
    deleted, so that an app that keeps crashing and restarting does not fill the disk.
    """
    previous = _beside(path, "previous")
    if _keep_as_previous(path, previous, found):
        for old in _workers_of(path, "previous.").values():
            old.unlink(missing_ok=True)
        for worker, other in _workers_of(path).items():
            _keep_as_previous(other, _beside(path, f"previous.{worker}"), _stamp(other))
    if (file := open_empty(path, may_overwrite=False)) is not None:
        return file, None
    own = _beside(path, worker := os.getpid())  # In a container, an earlier run's worker may have had the same id.
    _keep_as_previous(own, _beside(path, f"previous.{worker}"), _stamp(own))
    if (file := open_empty(own)) is None:
        raise OSError(errno.EBUSY, f"another process is writing {own.name}")
    return file, worker


def _start(path: Path, data: bool, found: str, is_forked: bool) -> None:
    files = contextlib.ExitStack()

    def opened() -> ArchiveWriter:
        try:
            file, worker = _open(path, found)
        except OSError as error:
            raise OSError(error.errno, f"PUMICE_TRACE cannot be written: {error.strerror}", str(path)) from None
        if is_forked and (util := sys.modules.get("multiprocessing.util")):  # Its workers end without atexit.
            util.Finalize(None, end, exitpriority=0)
        return ArchiveWriter(files.enter_context(file), worker)

    def end() -> None:
        try:
            with files:
                writer.close()
        except OSError as error:
            log.warning("The trace in %s is not complete: %s", path, error)

    writer = (DataWriter if data else Writer)(opened, __version__)
    set_default_hook(writer)
    atexit.register(end)
