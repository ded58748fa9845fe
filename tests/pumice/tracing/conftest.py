import json
import os
import subprocess
import sys
from pathlib import Path

import faults
import pytest

import pumice as pm
from pumice.cli import main


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. Gives its status, and its output: parsed with --json, its errors for 2."""

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, errors = capsys.readouterr()
        return status, errors if status == 2 else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def python(tmp_path):
    """Runs a program, given as a path or as text, in a process of its own."""

    def run(program, **variables):
        if isinstance(program, str):
            (tmp_path / "program.py").write_text(program)
            program = tmp_path / "program.py"
        root = os.pathsep.join([str(Path(pm.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": root} | variables
        return subprocess.run([sys.executable, program], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """The network, captured."""
    with pm.no_grad():
        model = pm.capture(faults.Net().eval())
        return faults.record(tmp_path_factory.mktemp("traces") / "clean.pmtrace", model, faults.photos())


@pytest.fixture(scope="session")
def faulty(tmp_path_factory):
    """The same, with an off-by-one edge in layers.1.conv1."""
    with faults.edge(), pm.no_grad():
        model = pm.capture(faults.Net().eval())
        return faults.record(tmp_path_factory.mktemp("traces") / "faulty.pmtrace", model, faults.photos())
