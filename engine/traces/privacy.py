"""Keeps the user's folders and name out of a trace, which is made to be sent to someone else."""

import contextlib
import getpass
import os
import re
import sys
from pathlib import Path

# Where Linux, macOS and Windows usually put a home folder. Backslashes are doubled in source code and in messages.
_USUAL_HOME = re.compile(r"""(?<![\w.~-])(?:/home/|/Users/|[A-Za-z]:[\\/]+Users[\\/]+)[^\\/\s'"]+""")
_FOLDERS = re.compile(r"""(?<![\w.~\\/])(?:~|(?:[A-Za-z]:)?[\\/]+[^\\/\s'":]+)[\\/]+(?:[^\\/\s'":]+[\\/]+)*""")


def relative_path(file: str) -> str:
    """A source file's path from the folder that holds its package, or else from the app's folder, or else its name."""
    if not file or file.startswith("<"):  # such as <stdin>
        return without_home(file)
    path = Path(os.path.abspath(file))
    private = [Path(folder) for folder in _homes()] + [Path(match[0]) for match in _USUAL_HOME.finditer(str(path))]
    # A root above a home folder would put the home folder's name into the path.
    too_high = {root for home in private if home in path.parents for root in home.parents}
    app = getattr(sys.modules.get("__main__"), "__file__", None)
    roots = {Path(os.path.abspath(one)) for one in (*sys.path, os.path.dirname(app or "")) if isinstance(one, str)}
    outside_package = [
        root for root in path.parents if root not in too_high and not os.path.exists(root / "__init__.py")
    ]
    candidates = [root for root in outside_package if root in roots and root != root.parent] or outside_package
    return path.relative_to(candidates[0] if candidates else path.parent).as_posix()


def without_home(text: str) -> str:
    """The text with ~ in place of any home folder, and of any other folder that has the user's name."""
    for home in _homes():
        for spelling in (home, home.replace("\\", "\\\\"), home.replace("\\", "/")):
            text = re.sub(rf"(?<![\w.~-]){re.escape(spelling)}(?![\w-])", "~", text)
    with contextlib.suppress(OSError, KeyError, ImportError):  # A container's user may have no name.
        text = re.sub(rf"(?<=[\\/]){re.escape(getpass.getuser())}(?=[\\/])", "~", text)
    return without_usual_homes(text)


def without_usual_homes(text: str) -> str:
    """For text from another machine, whose home folder is not known."""
    return _USUAL_HOME.sub("~", text)


def without_folders(message: str) -> str:
    """An error message in which each absolute path is cut down to its last part."""
    return _FOLDERS.sub("", without_home(message))


def _homes() -> set[str]:
    home = os.path.expanduser("~")
    spellings = {os.path.normpath(home), os.path.realpath(home)} if os.path.isabs(home) else set()
    return {one for one in spellings if one != os.path.dirname(one)}
