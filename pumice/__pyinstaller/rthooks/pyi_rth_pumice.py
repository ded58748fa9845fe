"""Runs as a frozen app starts, and loads the system's libstdc++ unless the app carries a newer one.

A process has one libstdc++. PyInstaller carries that of the machine that built the app, and Mesa's drivers on a newer
Linux do not load with it.
"""


def _prefer_the_systems_libstdcxx() -> None:
    import ctypes
    import os
    import sys

    carried = os.path.join(vars(sys)["_MEIPASS"], "libstdc++.so.6")
    if not os.path.exists(carried):
        return
    for folder in (f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64", "/usr/lib"):
        path = os.path.realpath(os.path.join(folder, "libstdc++.so.6"))
        # The newest symbols of libstdc++.so.6.0.N have the version GLIBCXX_3.4.N.
        if (newest := path.partition(".so.6.0.")[2]).isdigit():
            with open(carried, "rb") as file:
                if f"GLIBCXX_3.4.{int(newest) + 1}\0".encode() not in file.read():
                    ctypes.CDLL(path)
            return


_prefer_the_systems_libstdcxx()
del _prefer_the_systems_libstdcxx  # A runtime hook shares its names with the app's script.
