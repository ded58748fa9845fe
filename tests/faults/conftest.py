import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "shim.so"
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    # Without -Bsymbolic the dynamic linker may confuse the shim's vkGetInstanceProcAddr with the loader's.
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", "-ldl"]
    subprocess.run([*compiler, HERE / "shim.cpp", *flags, "-o", library], check=True)
    return library


@pytest.fixture
def scenario(shim):
    """Runs a function of scenarios.py in a process of its own, which must end cleanly and say nothing on stderr."""

    def run(name, *arguments, **environment):
        environment |= {"PYTHONPATH": str(HERE.parent.parent), "SHIM": str(shim)}
        done = subprocess.run(
            [sys.executable, "-X", "faulthandler", HERE / "scenarios.py", name, *map(str, arguments)],
            capture_output=True,
            text=True,
            env=os.environ | environment,
            timeout=120,  # only so that a hang ends
        )
        assert done.returncode == 0 and not done.stderr, done.stdout[-200:] + done.stderr[-3000:]
        return done.stdout

    return run
