"""Tells PyInstaller of the modules that Pumice imports by name, and of its shaders, libraries and licences."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent

hiddenimports: list[str] = []
datas: list[tuple[str, str]] = []  # PyInstaller sorts out the libraries among these.
# These are large, and are left out unless the app imports them itself.
excludedimports = ["skimage", "sympy", "torch"]

# PyInstaller's own collectors do not follow the symlinks of an editable install.
for folder, subfolders, names in os.walk(_PACKAGE, followlinks=True):
    subfolders[:] = [name for name in subfolders if not name.startswith(("__", "."))]
    place = Path(folder).relative_to(_PACKAGE.parent)
    for name in names:
        if not name.endswith(".py"):
            datas.append((os.path.join(folder, name), str(place)))
        elif not name.startswith("__"):
            hiddenimports.append(".".join((*place.parts, name.removesuffix(".py"))))
