"""The library is a guest in an app's process: it prints nothing, opens no socket, and loads little."""

import ast
import json
import os
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest
import workers

import pumice as pm

pytestmark = pytest.mark.host

PROGRAM = """
import json, logging, os, sys

sockets = []
sys.addaudithook(lambda event, _: sockets.append(event) if event.startswith("socket.") else None)
held = lambda: {os.readlink(one) for one in os.scandir("/proc/self/fd")} if sys.platform == "linux" else set()
before = held()

import pumice as pm

facts = {"imported": sorted({"torch", "onnx", "PIL", "tqdm", "safetensors", "ray", "rattler"} & set(sys.modules))}
facts["handlers"] = len(logging.getLogger().handlers)
logging.basicConfig(filename="log.txt", level=logging.DEBUG, format="%(name)s: %(message)s")

model = pm.nn.Conv2d(3, 3, 1)
optimizer = pm.optim.SGD(model.parameters(), 0.1)
with pm.trace("run.pmtrace"):
    pm.capture(lambda x: (model(x).sum().backward(), optimizer.step()))(pm.rand((1, 3, 4, 4)))
assert pm.Trace.load("run.pmtrace").check().ok
pm.save_weights(model.state_dict(), "weights.safetensors")
pm.load_weights("weights.safetensors")
pm.load_onnx("model.onnx")(pm.ones((1, 3, 4, 4)))
pm.tiled(lambda x: x - x.mean(), pm.to_image(pm.rand((3, 8, 40))), tile=16, multiple=1, blend=True)

# The hook hears Python alone; this shows what native code has open.
facts["sockets"] = sockets + [name for name in held() - before if name.startswith("socket:")]
facts["kind"] = pm.default_engine().device.kind
with open("facts.json", "w") as file:
    json.dump(facts, file)
"""


def test_a_session_prints_nothing_and_opens_no_socket(tmp_path):
    (tmp_path / "model.onnx").write_bytes(workers.onnx_classifier())
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    facts = json.loads((tmp_path / "facts.json").read_text())
    assert (facts["imported"], facts["handlers"]) == ([], 0)
    # A GPU's driver may keep local sockets of its own, to the display server or to its daemons.
    assert not [name for name in facts["sockets"] if facts["kind"] == "cpu" or name.startswith("socket.")]
    assert "pumice: tiled: 1×4 tiles" in (tmp_path / "log.txt").read_text()


def test_the_package_says_that_it_is_typed():
    assert resources.files("pumice").joinpath("py.typed").is_file()


def test_type_checkers_see_the_names_that_programs_do():
    stub = ast.parse(resources.files("pumice").joinpath("__init__.pyi").read_bytes())
    assert sorted(ast.literal_eval(stub.body[-1].value)) == pm.__all__


def test_what_a_program_does_not_use_is_not_imported_and_comes_when_it_is_asked_for():
    program = """
import sys, pumice as pm
assert not {"pumice.ml.nn", "pumice.ml.ops.resize", "pumice.ml.capture", "pumice.tracing"} & set(sys.modules)
assert set(pm.__all__) <= set(dir(pm)) and not hasattr(pm, "abacus")
from pumice.nn import Module
from pumice import *
assert Module is nn.Module and pm.optim is sys.modules["pumice.ml.optim"] and callable(tiled)
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
