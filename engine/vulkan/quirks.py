"""The drivers that are known to misreport a feature, or to handle one badly, each with the source that says so."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

# These are values of VkDriverId, a PCI vendor id, and a value of VkPhysicalDeviceType.
_AMD_OWN, _LAVAPIPE, _MOLTENVK, _HONEYKRISP = (1, 2), 13, 14, 26
_INTEL, _INTEGRATED = 0x8086, 1

# no_matrices: it lists cooperative matrices, which are not used. It is not even asked for their shapes.
# metal: kernels avoid what is slow once translated to Metal. See shaders/common/portability.glsl.
# is_apple: the GPU is Apple's, whatever vendor the driver names.
Effect = Literal["no_matrices", "metal", "is_apple"]


class Quirk(NamedTuple):
    effect: Effect
    applies: Callable[[Mapping[str, Any]], bool]  # to the bridge's description of a device
    fault: str
    source: str


QUIRKS = (
    Quirk(
        "no_matrices",
        # RDNA3 is also the first to accelerate dot products of mixed signedness.
        lambda raw: raw["driver_id"] in _AMD_OWN and not raw["mixed_dot"],
        "AMD's own drivers list cooperative matrices on GPUs before RDNA3, which lack the hardware",
        "ggml_vk_khr_cooperative_matrix_support in llama.cpp, and ggml-org/llama.cpp#10597",
    ),
    Quirk(
        "no_matrices",
        lambda raw: raw["driver_id"] in _AMD_OWN and raw["type"] == _INTEGRATED,
        "asking for the shapes of cooperative matrices crashes AMD's own driver on a Radeon 860M",
        "GPUOpen-Drivers/AMDVLK#422 and ggml-org/llama.cpp#22750",
    ),
    Quirk(
        "no_matrices",
        # From Xe2 on, where they pay, the smallest subgroup is 16.
        lambda raw: raw["vendor_id"] == _INTEL and raw["subgroup_min"] < 16,
        "on an Arc A770, cooperative matrices can be a thousand times slower than plain arithmetic",
        "ggml-org/llama.cpp#24404",
    ),
    Quirk(
        "no_matrices",
        lambda raw: raw["driver_id"] == _LAVAPIPE and raw["subgroup"] != 8,
        "lavapipe's cooperative matrices assume subgroups of 8, and with 16 building one crashes",
        "lvp_nir_lower_cooperative_matrix.c in Mesa; LP_NATIVE_VECTOR_WIDTH=512 reproduces it",
    ),
    Quirk(
        "metal",
        lambda raw: raw["driver_id"] == _MOLTENVK,
        "MoltenVK turns `precise` arithmetic and umulExtended into calls of functions that Metal may not optimize",
        "KhronosGroup/SPIRV-Cross#1748; scripts/check-vendors reproduces it",
    ),
    Quirk(
        "is_apple",
        lambda raw: raw["driver_id"] == _HONEYKRISP,
        "Mesa's driver for Apple's GPUs gives Mesa as their vendor",
        "scripts/check-vendors reproduces it",
    ),
)
# MoltenVK reports that it can preserve NaN, but by default its older releases use fast math whatever a kernel declares.
# With this setting they obey. Source: MoltenVK's configuration page, and KhronosGroup/MoltenVK#1793.
MACOS_ENVIRONMENT = {"MVK_CONFIG_FAST_MATH_ENABLED": "2"}


def effects_on(raw: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(quirk.effect for quirk in QUIRKS if quirk.applies(raw))
