import os
import subprocess
import sys
from contextlib import closing

import pytest

from pumice.engine.vulkan import drivers

VARIABLES = (
    "PUMICE_VALIDATE",
    "VK_ADD_DRIVER_FILES",
    "VK_ADD_LAYER_PATH",
    "VK_DRIVER_FILES",
    "VK_ICD_FILENAMES",
    "VK_LAYER_PATH",
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PUMICE_DRIVERS", str(tmp_path))
    return tmp_path


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return str(path)


@pytest.fixture
def loader(folder):
    return touch(folder / drivers.DRIVER_PART / drivers.FETCHED_LOADER)


@pytest.fixture
def manifest(folder):
    return touch(folder / drivers.DRIVER_PART / drivers.DRIVER_MANIFEST)


@pytest.fixture
def layers(folder):
    return os.path.dirname(touch(folder / drivers.VALIDATION_PART / drivers.VALIDATION_MANIFEST))


def seen(variable):
    """The variable's value while each loader is being tried."""
    return {loader: os.environ.get(variable) for loader in drivers.loaders()}


def test_only_the_systems_loader_is_offered_when_nothing_was_fetched(folder):
    offered = list(drivers.loaders())
    assert offered
    assert not any(str(folder) in loader for loader in offered)


def test_a_loader_without_its_driver_is_not_offered(loader):
    assert loader not in drivers.loaders()


def test_the_fetched_loader_comes_last_and_alone_sees_the_cpu_driver(loader, manifest):
    *system, fetched = seen("VK_ADD_DRIVER_FILES").items()
    assert fetched == (loader, manifest)
    assert {value for _, value in system} == {None}


def test_the_cpu_driver_stands_in_for_a_loader_that_does_not_see_it(folder, loader, manifest, monkeypatch):
    driver = touch(folder / drivers.DRIVER_PART / drivers.FETCHED_DRIVER)
    assert list(drivers.loaders())[-2:] == [loader, driver]
    monkeypatch.setenv("VK_DRIVER_FILES", "mine.json")
    assert driver not in drivers.loaders()


@pytest.mark.parametrize("variable", ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"])
def test_a_driver_that_the_user_chose_is_the_only_one(loader, manifest, monkeypatch, variable):
    monkeypatch.setenv(variable, "mine.json")
    assert seen(variable)[loader] == "mine.json"
    assert seen("VK_ADD_DRIVER_FILES")[loader] is None


def test_a_driver_that_the_user_added_stays_first(loader, manifest, monkeypatch):
    monkeypatch.setenv("VK_ADD_DRIVER_FILES", "mine.json")
    assert seen("VK_ADD_DRIVER_FILES")[loader] == f"mine.json{os.pathsep}{manifest}"


@pytest.mark.parametrize("value", ["", "0", "1"])
def test_every_loader_sees_the_layer_only_under_validation(loader, manifest, layers, monkeypatch, value):
    monkeypatch.setenv("PUMICE_VALIDATE", value)
    assert set(seen("VK_ADD_LAYER_PATH").values()) == {layers if value == "1" else None}


def test_the_layer_joins_the_users_own_layer_path(layers, monkeypatch):
    monkeypatch.setenv("PUMICE_VALIDATE", "1")
    monkeypatch.setenv("VK_LAYER_PATH", "mine")
    assert set(seen("VK_LAYER_PATH").values()) == {f"mine{os.pathsep}{layers}"}


@pytest.mark.parametrize("stop_early", [False, True])
def test_the_environment_is_restored(loader, manifest, layers, monkeypatch, stop_early):
    monkeypatch.setenv("PUMICE_VALIDATE", "1")
    monkeypatch.setenv("VK_ADD_DRIVER_FILES", "mine.json")
    before = dict(os.environ)
    with closing(drivers.loaders()) as offered:
        for each in offered:
            if stop_early and each == loader:
                break
    assert dict(os.environ) == before


def test_the_driver_does_not_move_with_the_cache(tmp_path, monkeypatch):
    before = drivers.driver_folder()
    monkeypatch.setenv("PUMICE_CACHE", str(tmp_path))
    assert drivers.driver_folder() == before


def test_the_lack_of_a_driver_says_how_to_get_one():
    assert "pumice install-cpu-driver" in drivers.NO_DRIVER
    assert "pumice[cpu]" in drivers.NO_DRIVER


COUNT_DEVICES = """
import ctypes as c, os
import numpy, torch
from pumice.engine.vulkan.drivers import loaders

class InstanceCreateInfo(c.Structure):
    _fields_ = [("type", c.c_int), ("next", c.c_void_p), ("flags", c.c_uint), ("application", c.c_void_p),
                ("layer_count", c.c_uint), ("layers", c.POINTER(c.c_char_p)),
                ("extension_count", c.c_uint), ("extensions", c.c_void_p)]

layers = (c.c_char_p * 1)(b"VK_LAYER_KHRONOS_validation")
info = InstanceCreateInfo(type=1, layer_count=os.environ.get("PUMICE_VALIDATE") == "1", layers=layers)
instance, count = c.c_void_p(), c.c_uint()
for loader in loaders():
    try:
        vulkan = c.CDLL(loader)
    except OSError:
        continue
    if vulkan.vkCreateInstance(c.byref(info), None, c.byref(instance)) == 0:
        vulkan.vkEnumeratePhysicalDevices(instance, c.byref(count), None)
        vulkan.vkDestroyInstance(instance, None)
        if count.value:
            break
print(count.value)
"""


def test_driver_and_layer_load_after_numpy_and_torch_have_chosen_the_cxx_runtime():
    result = subprocess.run([sys.executable, "-c", COUNT_DEVICES], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[-1]) >= 1, result.stderr
