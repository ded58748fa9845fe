"""What is made of a driver's description of a device."""

import dataclasses
import json

import pytest

import pumice as pm
from pumice.engine.vulkan import bridge, devices, drivers

pytestmark = pytest.mark.host

AMD, INTEL, MESA, NVIDIA = 0x1002, 0x8086, 0x10005, 0x10DE
INTEGRATED, DISCRETE, CPU = 1, 2, 4


@pytest.mark.parametrize(
    ("vendor_id", "driver_id", "type", "subgroup_min", "mixed_dot", "is_trusted"),
    [
        pytest.param(NVIDIA, 4, DISCRETE, 32, True, True, id="NVIDIA"),
        pytest.param(AMD, 1, DISCRETE, 32, True, True, id="RDNA3, AMD's driver"),
        pytest.param(AMD, 1, DISCRETE, 32, False, False, id="RDNA2, AMD's driver"),
        pytest.param(AMD, 2, DISCRETE, 64, False, False, id="GCN, AMDVLK"),
        pytest.param(AMD, 1, INTEGRATED, 32, True, False, id="Radeon 860M, AMD's driver"),
        pytest.param(AMD, 3, INTEGRATED, 32, True, True, id="Radeon 860M, Mesa"),
        pytest.param(INTEL, 5, DISCRETE, 8, True, False, id="Arc A770"),
        pytest.param(MESA, 13, CPU, 8, False, True, id="lavapipe"),
        pytest.param(MESA, 13, CPU, 16, False, False, id="lavapipe with 512-bit vectors"),
        pytest.param(INTEL, 6, DISCRETE, 16, True, True, id="Arc B580"),
    ],
)
def test_only_a_trusted_driver_is_asked_for_its_matrices(
    monkeypatch, vendor_id, driver_id, type, subgroup_min, mixed_dot, is_trusted
):
    asked = []
    monkeypatch.setattr(bridge.library(), "pm_fragments", lambda index: asked.append(index) or 0)
    monkeypatch.setattr(bridge, "text", lambda: json.dumps([[16, 16, 16]]))
    raw = {"vendor_id": vendor_id, "driver_id": driver_id, "type": type, "subgroup_min": subgroup_min}
    shapes = devices._fragments(5, raw | {"mixed_dot": mixed_dot, "lists_matrices": True, "subgroup": subgroup_min})
    assert (shapes, asked) == (([[16, 16, 16]], [5]) if is_trusted else ([], []))


def test_a_workgroup_gets_the_registers_of_its_fullest_simd(engine):
    vega = dataclasses.replace(engine.device, subgroup=64, registers=256, register_file=65536)
    assert [vega.registers_for(threads) for threads in (64, 256, 384, 1024)] == [256, 256, 128, 64]


def test_a_loader_that_is_missing_or_is_another_library_is_passed_over(tmp_path):
    pm.devices()
    assert devices._start(str(tmp_path / "Zoë" / "libvulkan.so.1"), False) < 0
    assert devices._start(str(bridge.PATH), False) < 0


def test_macos_tries_the_sdk_and_homebrew_and_any_loader_before_moltenvk():
    assert {"/usr/local/lib/libvulkan.1.dylib", "/opt/homebrew/lib/libMoltenVK.dylib"} <= set(drivers.MACOS_LOADERS)
    is_molten = ["Molten" in name for name in drivers.MACOS_LOADERS]
    assert is_molten == sorted(is_molten)
