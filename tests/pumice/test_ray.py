"""examples/ray_inference.py, on a Ray instance of its own that keeps to the loopback interface."""

import csv
import importlib.util
import os
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import workers
from PIL import Image

from pumice.engine.vulkan.drivers import driver_folder
from pumice.shaders.cache import cache_folder

pytestmark = pytest.mark.host

ROOT = Path(__file__).parents[2]
DRIVER = """
import runpy, sys
import ray

ray.init(
    "local", num_cpus=3, num_gpus=0, object_store_memory=100 << 20, include_dashboard=False,
    _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1],
)
sys.argv = sys.argv[2:]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    ray.shutdown()
"""


def test_two_actors_label_a_folder(tmp_path):
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    (tmp_path / "photos").mkdir()
    for i in range(6):
        Image.new("RGB", (9 + i, 7), ("red", "lime", "blue")[i % 3]).save(tmp_path / "photos" / f"{i}.png")
    (tmp_path / "model.onnx").write_bytes(workers.onnx_classifier())
    # Without this file in its home, Ray asks the clouds' metadata servers where it is, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    # The folder's name is short, since the paths of Ray's sockets must be.
    with socket.create_server(("127.0.0.1", 0)) as proxy, tempfile.TemporaryDirectory(prefix="ray") as scratch:
        settings = {
            "HOME": tmp_path,
            "PUMICE_DRIVERS": driver_folder(),
            "PUMICE_CACHE": cache_folder(),
            "PYTHONPATH": ROOT,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # on every system, this is Ray's switch for loopback alone
            **dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}"),
            "no_proxy": "127.0.0.1,localhost",
        }
        options = ["model.onnx", "photos", "--size", "8", "--actors", "2", "--batch-size", "2"]
        done = subprocess.run(
            [sys.executable, "-c", DRIVER, scratch, ROOT / "examples" / "ray_inference.py", *options],
            cwd=tmp_path,
            env=os.environ | {name: str(value) for name, value in settings.items()},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert not select.select([proxy], [], [], 0)[0], "Ray tried to reach another host"
    assert done.returncode == 0, done.stderr
    with open(tmp_path / "labels.csv") as file:
        rows = list(csv.DictReader(file))
    assert sorted((Path(row["path"]).stem, row["label"]) for row in rows) == [(str(i), str(i % 3)) for i in range(6)]
    assert all(0.9 < float(row["chance"]) <= 1 for row in rows)
