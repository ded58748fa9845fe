"""Reads a kernel's interface from its SPIR-V, so that Python and GLSL cannot disagree about it."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.shaders.shaderc import ShaderError

PUSH_BYTES = 128  # the least that Vulkan promises

# Opcodes, decorations and storage classes from the SPIR-V specification.
_MEMBER_NAME, _EXECUTION_MODE, _EXECUTION_MODE_ID, _CONSTANT, _SPEC_CONSTANT = 6, 16, 331, 43, 50
_BOOL, _INT, _FLOAT, _VECTOR, _MATRIX, _ARRAY, _STRUCT, _POINTER = 20, 21, 22, 23, 24, 28, 30, 32
_FUNCTION, _VARIABLE, _DECORATE, _MEMBER_DECORATE = 54, 59, 71, 72
_NON_WRITABLE, _BINDING, _OFFSET, _LOCAL_SIZE, _LOCAL_SIZE_ID = 24, 33, 35, 17, 38
_WORKGROUP, _PUSH_CONSTANT = 4, 9


@dataclass(frozen=True)
class PushField:
    name: str
    offset: int
    format: str  # for the struct module; "divisor" for prelude.glsl's Divisor


@dataclass(frozen=True)
class Interface:
    push: tuple[PushField, ...]
    writable: Mapping[int, bool]  # by binding number
    local_size: tuple[int, ...]
    shared_bytes: int

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """The push constants, laid out as the shader has them. Values that it does not declare are left out."""
        packed = bytearray(PUSH_BYTES)
        for field in self.push:
            if field.name not in values:
                raise ShaderError(f"push constant {field.name!r} has no value; given were {sorted(values)}")
            value = values[field.name]
            try:
                if field.format == "divisor":
                    struct.pack_into("<II", packed, field.offset, value, _magic(value))
                else:
                    parts = value if isinstance(value, Sequence) else (value,)
                    struct.pack_into("<" + field.format, packed, field.offset, *parts)
            except (struct.error, OverflowError) as error:
                raise ValueError(f"push constant {field.name!r} cannot hold {value!r}: {error}") from None
        return bytes(packed)


def _magic(divisor: int) -> int:
    """Granlund and Montgomery's multiplier, with which prelude.glsl divides."""
    return (((1 << (divisor - 1).bit_length()) - divisor) << 32) // max(divisor, 1) + 1 & 0xFFFFFFFF


def _declarations(spirv: bytes) -> Iterator[tuple[int, Sequence[int]]]:
    words, at = memoryview(spirv).cast("I"), 5
    while at < len(words) and words[at] & 0xFFFF != _FUNCTION:
        yield words[at] & 0xFFFF, words[at + 1 : at + (words[at] >> 16)].tolist()
        at += words[at] >> 16


def reflect(spirv: bytes) -> Interface:
    types: dict[int, tuple[int, Sequence[int]]] = {}
    constants: dict[int, int] = {}
    names: dict[tuple[int, int], str] = {}
    marks: dict[tuple[int, int | None, int], Sequence[int]] = {}
    variables: list[Sequence[int]] = []
    local_size: Sequence[int] = ()
    size_is_ids = False
    for opcode, words in _declarations(spirv):
        if _BOOL <= opcode <= _POINTER:
            types[words[0]] = opcode, words[1:]
        elif opcode in (_CONSTANT, _SPEC_CONSTANT):
            constants[words[1]] = words[2]
        elif opcode == _MEMBER_NAME:
            names[words[0], words[1]] = struct.pack(f"<{len(words) - 2}I", *words[2:]).rstrip(b"\0").decode()
        elif opcode == _DECORATE:
            marks[words[0], None, words[1]] = words[2:]
        elif opcode == _MEMBER_DECORATE:
            marks[words[0], words[1], words[2]] = words[3:]
        elif opcode == _VARIABLE:
            variables.append(words)
        elif opcode in (_EXECUTION_MODE, _EXECUTION_MODE_ID) and words[1] in (_LOCAL_SIZE, _LOCAL_SIZE_ID):
            local_size, size_is_ids = words[2:], words[1] == _LOCAL_SIZE_ID

    def format_of(type_id: int) -> str:
        opcode, words = types[type_id]
        if opcode == _INT:
            return {8: "Bb", 16: "Hh", 32: "Ii", 64: "Qq"}[words[0]][words[1]]
        if opcode == _FLOAT:
            return {16: "e", 32: "f", 64: "d"}[words[0]]
        if opcode in (_VECTOR, _MATRIX, _ARRAY):
            return format_of(words[0]) * (constants.get(words[1], 1) if opcode == _ARRAY else words[1])
        return "".join(map(format_of, words)) if opcode == _STRUCT else "I"

    push: list[PushField] = []
    writable: dict[int, bool] = {}
    shared_bytes = 0
    for pointer, variable, storage, *_ in variables:
        target = types[pointer][1][1]
        if storage == _WORKGROUP:
            shared_bytes += struct.calcsize("<" + format_of(target))
        elif storage == _PUSH_CONSTANT:
            for i, member in enumerate(types[target][1]):
                form = "divisor" if names.get((member, 1)) == "magic" else format_of(member)
                push.append(PushField(names[target, i], marks[target, i, _OFFSET][0], form))
        elif binding := marks.get((variable, None, _BINDING)):
            block = types[target][1][0] if types[target][0] == _ARRAY else target
            readonly = (block, 0, _NON_WRITABLE) in marks or (variable, None, _NON_WRITABLE) in marks
            writable[binding[0]] = writable.get(binding[0], False) or not readonly
    sizes = tuple(constants[size] if size_is_ids else size for size in local_size)
    return Interface(tuple(push), writable, sizes, shared_bytes)
