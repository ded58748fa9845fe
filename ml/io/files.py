"""Writing a file so that it is either whole or untouched."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a binary file that takes the place of `path` when the block ends without an exception.

    As with `open(path, "wb")`, a symlink is followed, an existing file keeps its permissions, a new one honours the
    umask, and a read-only one is refused. The folder must be writable too.
    """
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None

    if mode is not None and not stat.S_ISREG(mode):
        # A rename would replace the pipe or device instead of writing to it. For a folder, open raises.
        with open(path, "wb") as stream:
            yield stream
        return
    if mode is not None and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))

    target = Path(os.path.realpath(path))
    # The temporary name leaves out the target's, which may already be as long as the file system allows.
    temporary = target.with_name(f".pumice-{os.urandom(8).hex()}.tmp")
    try:
        # The kernel applies the umask here; Python could only read it by changing it for every thread.
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600)
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)  # Otherwise a power cut could leave the name on data that never reached the disk.
        if mode is not None:
            temporary.chmod(stat.S_IMODE(mode))
        os.replace(temporary, target)
    except OSError as error:
        if error.errno and error.filename in (None, temporary, str(temporary)):  # Name the file that the caller knows.
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def why_unwritable(path: str | os.PathLike[str]) -> str | None:
    """Why `atomic_write` would refuse this path, and what to do, or None. Commands ask before they start long work."""
    try:
        target = Path(os.path.realpath(path))
        folder = str(target.parent)
        if os.name == "nt" and len(target.name) > 255:  # Windows' own error does not say so.
            return "the name is too long. Choose a shorter one."
        with suppress(FileNotFoundError, NotADirectoryError):
            target.stat()  # This raises for a name that the system forbids, which is_dir may pass over.
        if target.is_dir() or not os.path.basename(path):
            return "it is a folder. Name a file."
        if not target.parent.is_dir():
            return f"there is no folder {folder!r}. Create it or choose another."
        if not os.access(folder, os.W_OK | os.X_OK):
            return f"the folder {folder!r} is not writable. Choose another."
        if os.path.lexists(target) and not os.access(target, os.W_OK):
            return "the file is not writable. Change its permissions or choose another name."
    except OSError as error:
        return f"{error.strerror}. Choose another place."
    return None
