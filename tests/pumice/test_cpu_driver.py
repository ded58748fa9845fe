import asyncio
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import rattler

from pumice import cli, cpu_driver
from pumice.engine.vulkan import drivers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in packages hold Linux libraries")


def compile_library(output, source, *flags):
    command = ["c++", "-shared", "-fPIC", "-o", output, *flags, "-x", "c++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return output


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_library(tmp_path_factory.mktemp("library") / "empty.so", "")


class Channel:
    """Stands in for conda-forge: lays out what its packages would, and counts the requests."""

    def __init__(self, library):
        self.library = library
        self.requests = 0
        self.after_unpacking = lambda: None

    async def solve(self, channels, specs, **options):
        self.requests += 1
        return specs

    async def install(self, specs, prefix, **options):
        if "validation" in specs[0]:
            manifest, section, path = "VkLayer_khronos_validation.json", "layer", "libVkLayer_khronos_validation.so"
        else:
            manifest, section, path = "lvp_icd.x86_64.json", "ICD", "/elsewhere/lib/libvulkan_lvp.so"
        (prefix / "lib").mkdir(parents=True)
        (prefix / "share").mkdir()
        (prefix / "share" / manifest).write_text(json.dumps({section: {"library_path": path}}))
        (prefix / drivers.FETCHED_LOADER).touch()
        shutil.copy(self.library, prefix / "lib" / Path(path).name)
        self.after_unpacking()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_DRIVERS", str(tmp_path / "drivers"))
    return tmp_path / "drivers"


@pytest.fixture(autouse=True)
def channel(folder, library, monkeypatch):
    channel = Channel(library)
    monkeypatch.setattr(rattler, "solve", channel.solve)
    monkeypatch.setattr(rattler, "install", channel.install)
    return channel


def is_offered(folder):
    return any(str(folder) in loader for loader in drivers.loaders())


def test_an_installed_driver_is_offered_and_its_manifest_leads_to_it(folder):
    assert cpu_driver.install() == folder
    assert is_offered(folder)
    assert os.listdir(folder) == [drivers.DRIVER_PART]
    manifest = folder / drivers.DRIVER_PART / drivers.DRIVER_MANIFEST
    assert (manifest.parent / json.loads(manifest.read_text())["ICD"]["library_path"]).is_file()


def test_the_command_names_a_folder_that_the_code_page_cannot_spell(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_DRIVERS", str(tmp_path / "Zoë"))
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1251", write_through=True))
    assert cli.main(["install-cpu-driver"]) == 0
    assert pipe.buffer.getvalue().endswith(b"Zo\\xeb\n")


def test_a_frozen_app_is_not_started_again_to_check_the_driver(folder, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "executable", "false")
    cpu_driver.install()
    assert is_offered(folder)


def test_only_what_is_missing_is_fetched(folder, channel):
    for validation, requests in [(False, 1), (False, 1), (True, 2), (True, 2), (False, 2)]:
        cpu_driver.install(validation)
        assert channel.requests == requests
    assert (folder / drivers.VALIDATION_PART / drivers.VALIDATION_MANIFEST).is_file()


@pytest.mark.parametrize(("failure", "raised"), [(ConnectionError, RuntimeError), (KeyboardInterrupt,) * 2])
def test_a_broken_download_leaves_nothing(folder, channel, failure, raised):
    def fail():
        raise failure

    channel.after_unpacking = fail
    with pytest.raises(raised):
        cpu_driver.install()
    assert os.listdir(folder) == []


def test_a_driver_that_does_not_load_is_not_installed(folder, channel):
    channel.library = __file__
    with pytest.raises(RuntimeError, match=r"libvulkan_lvp\.so from conda-forge does not load"):
        cpu_driver.install()
    assert os.listdir(folder) == []


def test_a_damaged_installation_is_replaced(folder):
    cpu_driver.install()
    (folder / drivers.DRIVER_PART / drivers.FETCHED_LOADER).unlink()
    assert not is_offered(folder)
    cpu_driver.install()
    assert is_offered(folder)


def test_two_installations_at_once_both_succeed(folder, channel):
    def overtake():
        channel.after_unpacking = lambda: None
        cpu_driver.install()

    channel.after_unpacking = overtake
    cpu_driver.install()
    assert channel.requests == 2
    assert is_offered(folder)
    assert os.listdir(folder) == [drivers.DRIVER_PART]


def test_it_installs_from_inside_an_event_loop(folder):
    async def notebook_cell():
        cpu_driver.install()

    asyncio.run(notebook_cell())
    assert is_offered(folder)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(RuntimeError, match=r"pumice\[cpu\]"):
        cpu_driver.install()


def test_an_installed_driver_needs_no_extra(folder, monkeypatch):
    cpu_driver.install()
    monkeypatch.setitem(sys.modules, "rattler", None)
    assert cpu_driver.install() == folder


def test_a_folder_that_cannot_be_made_names_the_variable(folder):
    folder.touch()
    with pytest.raises(RuntimeError, match="PUMICE_DRIVERS"):
        cpu_driver.install()


def test_a_layer_built_for_a_newer_cxx_runtime_loads_with_an_older(folder, channel, tmp_path):
    def build_runtime(version, symbol):
        script = tmp_path / "versions"
        script.write_text(f"{version} {{ global: *; }};")
        source = f'extern "C" void {symbol}(void*) {{}}'
        compile_library(tmp_path / "libruntime.so", source, f"-Wl,--version-script={script}")

    cpu_driver.install()
    build_runtime("CXXABI_1.3.15", "__cxa_call_terminate")
    source = 'extern "C" void __cxa_call_terminate(void*); void fatal() { __cxa_call_terminate(nullptr); }'
    flags = [f"-L{tmp_path}", f"-Wl,-rpath,{tmp_path},-z,now,--no-as-needed", "-lruntime"]
    channel.library = compile_library(tmp_path / "layer.so", source, *flags)
    build_runtime("CXXABI_1.3.13", "older")
    with pytest.raises(RuntimeError, match=r"CXXABI_1\.3\.15"):
        cpu_driver._check_loads(channel.library)
    cpu_driver.install(validation=True)
    assert (folder / drivers.VALIDATION_PART / drivers.VALIDATION_MANIFEST).is_file()
