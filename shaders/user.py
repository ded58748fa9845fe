"""Compiles a user's own shader, and checks that pm.Kernel can bind it."""

import functools
import re
import struct
from dataclasses import dataclass

from pumice.shaders.kernel import KernelVariant
from pumice.shaders.reflection import PUSH_BYTES, Interface, Resource, reflect
from pumice.shaders.shaderc import ShaderError

# These are SPIR-V's capability numbers. Shader, Matrix and the subgroup operations need no device feature.
_FREE = {0, 1, *range(61, 69)}
_FEATURES = {10: "float64", 4433: "float16", 4434: "float16", 4448: "storage8", 4449: "storage8"}
_ADVICE = {
    9: "float16 arithmetic. Load float16_t with GL_EXT_shader_16bit_storage, and compute in float",
    11: "64-bit integers. Read int64 as uvec2",
    22: "16-bit integer arithmetic. Compute in int",
    39: "8-bit integer arithmetic. Load uint8_t with GL_EXT_shader_8bit_storage, and compute in uint",
}
# For each scalar type of a buffer, this gives its GLSL name and the dtypes that it takes. An output gets the first.
_SCALARS = {
    "e": ("float16_t", ("float16",)),
    "f": ("float", ("float32",)),
    "d": ("double", ("float64",)),
    "i": ("int", ("int32",)),
    "I": ("uint", ("int32",)),
    "B": ("uint8_t", ("uint8", "bool")),
}


@dataclass(frozen=True)
class UserKernel(KernelVariant):
    """A kernel with no file, whose whole source is in `generated`."""

    def files(self) -> dict[str, str]:
        return {f"{self.name}.comp": self.generated}


@dataclass(frozen=True)
class Buffer:
    name: str
    readable: bool
    writable: bool
    scalar: str  # the GLSL type
    dtypes: tuple[str, ...]
    fixed_bytes: int
    repeated_bytes: int


@dataclass(frozen=True)
class UserShader:
    buffers: tuple[Buffer, ...]  # in the order of their bindings
    interface: Interface
    features: frozenset[str]

    @functools.cached_property
    def inputs(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if not buffer.writable]

    @functools.cached_property
    def outputs(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.writable]


@functools.lru_cache(maxsize=256)
def examine(name: str, source: str) -> UserShader:
    if not re.search(r"^\s*#\s*version\b", source, re.MULTILINE):
        raise ShaderError(f"{name}: the source must be GLSL text that starts with '#version 450', not {source[:60]!r}")
    try:
        spirv = UserKernel(name, generated=source).spirv()
    except ShaderError as error:
        raise ShaderError(_with_lines(str(error), name, source)) from None
    interface = reflect(spirv)
    resources, capabilities = interface.resources, interface.capabilities
    for number in sorted(capabilities - _FREE - _FEATURES.keys()):
        wanted = _ADVICE.get(number, f"SPIR-V capability {number}. Keep to Vulkan 1.1's core")
        raise ShaderError(f"{name} uses what not every device has: {wanted}.")
    if [(one.set, one.binding) for one in resources] != [(0, number) for number in range(len(resources))]:
        found = ", ".join(f"{one.name} at {one.binding}" + f" of set {one.set}" * bool(one.set) for one in resources)
        raise ShaderError(f"{name}: bindings must be numbered 0, 1, 2 and so on, each once, in set 0, but has {found}")
    for field in interface.push:
        end = field.offset + struct.calcsize("<" + field.format.replace("divisor", "II"))
        if end > PUSH_BYTES:
            raise ShaderError(
                f"{name}: push constant {field.name!r} ends at byte {end}, and there is room for {PUSH_BYTES}. "
                "Put the rest in a buffer."
            )
    features = frozenset(_FEATURES[number] for number in capabilities & _FEATURES.keys())
    shader = UserShader(tuple(_buffer(name, one) for one in resources), interface, features)
    if not shader.outputs:
        raise ShaderError(f"{name} has no output. Declare a buffer that is not readonly.")
    return shader


def _with_lines(message: str, name: str, source: str) -> str:
    """Add to each of the compiler's errors the source line that it is about."""
    lines, told = source.split("\n"), []
    for complaint in message.splitlines():
        told.append(complaint)
        if (place := re.match(rf"{re.escape(name)}\.comp:(\d+):", complaint)) and 1 <= int(place[1]) <= len(lines):
            told.append(f"{place[1]:>5} | {lines[int(place[1]) - 1].strip()}")
    return "\n".join(told)


def _buffer(name: str, resource: Resource) -> Buffer:
    subject = f"{name}: {resource.name!r} at binding {resource.binding}"
    if not resource.is_buffer:
        raise ShaderError(f"{subject} must be one storage buffer, such as `readonly buffer X {{ float x[]; }};`")
    letters = set(resource.fixed + resource.repeated)
    if "x" in letters:
        raise ShaderError(
            f"{subject} has padding, as vec3 and std140 do, but a Matrix has no gaps. Use an array of scalars, vec2 or "
            "vec4 in std430."
        )
    if len(letters) != 1 or (letter := letters.pop()) not in _SCALARS:
        kinds = ", ".join(scalar for scalar, _ in _SCALARS.values())
        raise ShaderError(f"{subject} must hold one type of number, out of {kinds}")
    scalar, dtypes = _SCALARS[letter]
    if resource.repeated in ("ii", "II"):
        dtypes += ("int64",)
    sizes = (struct.calcsize("<" + form) for form in (resource.fixed, resource.repeated))
    return Buffer(resource.name, resource.readable, resource.writable, scalar, dtypes, *sizes)
