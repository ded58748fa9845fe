"""The parts of the build that differ by platform, on stand-ins for conda-forge's packages."""

import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.host
ROOT = Path(__file__).parent.parent


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


def package(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_a_macos_wheel_carries_moltenvk_and_what_it_links_to_once(load, tmp_path):
    files = {
        "lib/libshaderc.1.dylib": b"@rpath/libglslang.16.dylib\0",
        "lib/libglslang.16.dylib": b"@rpath/libSPIRV-Tools.dylib\0",
        "lib/libSPIRV-Tools.dylib": b"",
        "lib/libSPIRV-Tools-link.dylib": b"",
        "lib/libMoltenVK.dylib": b"@rpath/libMoltenVK.1.dylib\0@rpath/libc++.1.dylib\0",
        "lib/libc++.1.dylib": b"",
    }
    (package(tmp_path, files) / "lib/libMoltenVK.1.dylib").symlink_to("libMoltenVK.dylib")
    carried = load("building.libraries").needed("Darwin", [tmp_path])
    assert sorted(f"lib/{path.name}" for path in carried) == sorted(set(files) - {"lib/libSPIRV-Tools-link.dylib"})


def test_a_windows_wheel_carries_the_cxx_runtime_that_shaderc_names_in_capitals(load, tmp_path):
    files = {"shaderc.dll": b"MSVCP140.dll\0KERNEL32.dll\0", "msvcp140.dll": b"", "msvcp140_2.dll": b""}
    package(tmp_path / "Library" / "bin", files)
    carried = load("building.libraries").needed("Windows", [tmp_path])
    assert [path.name for path in carried] == ["shaderc.dll", "msvcp140.dll"]


def test_a_missing_library_is_named(load, tmp_path):
    with pytest.raises(load("building.cache").BuildError, match=r"no libMoltenVK\.dylib"):
        load("building.libraries").needed("Darwin", [package(tmp_path, {"lib/libshaderc.1.dylib": b""})])


def test_an_unknown_target_lists_the_known(load, monkeypatch):
    monkeypatch.setenv("PUMICE_TARGET", "windows")
    with pytest.raises(load("building.cache").BuildError, match=r"PUMICE_TARGET=windows .*win_amd64"):
        load("building.targets").chosen_target()


def test_only_this_machines_build_goes_in_the_package(load):
    inside = [one for one in load("building.targets").TARGETS.values() if ROOT / "pumice" in one.output.parents]
    assert [one.is_host for one in inside] == [True]


def test_a_checkout_whose_symlinks_are_text_files_runs(tmp_path):
    (tmp_path / "pumice").mkdir()
    for entry in (ROOT / "pumice").iterdir():
        if entry.name in ("engine", "ml", "shaders"):
            (tmp_path / "pumice" / entry.name).write_text(f"../{entry.name}")
            (tmp_path / entry.name).symlink_to(ROOT / entry.name)
        else:
            (tmp_path / "pumice" / entry.name).symlink_to(entry)
    program = "import pumice as pm; print(pm.relu(pm.ones(3)).sum().item(), pm.ml.__file__)"
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=variables, text=True)
    assert printed.strip() == f"3.0 {tmp_path / 'ml' / '__init__.py'}"


def test_the_hook_gives_pyinstaller_the_late_imports_the_shaders_and_the_libraries():
    hook = runpy.run_path(str(ROOT / "pumice" / "__pyinstaller" / "hook-pumice.py"))
    assert {"pumice.ml.ops.convolution", "pumice.ml.onnx.nodes.control"} <= set(hook["hiddenimports"])
    files = {Path(folder, Path(source).name).as_posix() for source, folder in hook["datas"]}
    shaders = {f"pumice/{path.relative_to(ROOT).as_posix()}" for path in ROOT.glob("shaders/*/*.comp")}
    assert files >= {*shaders, "pumice/tracing/viewer/page.html", "pumice/_lib/licenses/kompute/LICENSE"}
    assert any("pumice_bridge" in file for file in files)
