"""Reads a kernel's interface from its SPIR-V, so that Python and GLSL cannot disagree about it."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.shaders.shaderc import ShaderError

PUSH_BYTES = 128  # the least that Vulkan promises

# Opcodes, decorations and storage classes from the SPIR-V specification.
_NAME, _MEMBER_NAME, _EXECUTION_MODE, _CAPABILITY, _EXECUTION_MODE_ID = 5, 6, 16, 17, 331
_CONSTANT, _SPEC_CONSTANT = 43, 50
_BOOL, _INT, _FLOAT, _VECTOR, _MATRIX, _ARRAY, _OPEN_ARRAY, _STRUCT, _POINTER = 20, 21, 22, 23, 24, 28, 29, 30, 32
_FUNCTION, _VARIABLE, _DECORATE, _MEMBER_DECORATE = 54, 59, 71, 72
_ROW_MAJOR, _ARRAY_STRIDE, _MATRIX_STRIDE, _NON_WRITABLE, _NON_READABLE = 4, 6, 7, 24, 25
_BINDING, _SET, _OFFSET, _LOCAL_SIZE, _LOCAL_SIZE_ID = 33, 34, 35, 17, 38
_WORKGROUP, _PUSH_CONSTANT, _STORAGE_BUFFER = 4, 9, 12


@dataclass(frozen=True)
class PushField:
    name: str
    offset: int
    format: str  # for the struct module, with an x for each byte of padding; "divisor" for prelude.glsl's Divisor


@dataclass(frozen=True)
class Resource:
    """What a shader declares at a binding. The formats are the struct module's."""

    name: str
    set: int
    binding: int
    is_buffer: bool  # one storage buffer, and not a uniform block, an image or an array of buffers
    readable: bool
    writable: bool
    fixed: str = ""  # the format of the members that have a fixed size
    repeated: str = ""  # the format of one element of the last member, if that is an unsized array


@dataclass(frozen=True)
class Interface:
    push: tuple[PushField, ...]
    resources: tuple[Resource, ...]  # in the order of their sets and bindings
    capabilities: frozenset[int]  # by their numbers in SPIR-V
    local_size: tuple[int, ...]
    shared_bytes: int

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """Lay out the push constants as the shader has them. Values that it does not declare are left out."""
        packed = bytearray(PUSH_BYTES)
        for field in self.push:
            if field.name not in values:
                raise ShaderError(f"push constant {field.name!r} has no value; given were {sorted(values)}")
            value = values[field.name]
            try:
                if field.format == "divisor":
                    struct.pack_into("<II", packed, field.offset, value, magic(value))
                else:
                    parts = value if isinstance(value, Sequence) else (value,)
                    struct.pack_into("<" + field.format, packed, field.offset, *parts)
            except (struct.error, OverflowError) as error:
                raise ValueError(f"push constant {field.name!r} cannot hold {value!r}: {error}") from None
        return bytes(packed)


def magic(divisor: int) -> int:
    """Granlund and Montgomery's multiplier, with which prelude.glsl divides."""
    return (((1 << (divisor - 1).bit_length()) - divisor) << 32) // max(divisor, 1) + 1 & 0xFFFFFFFF


def _declarations(spirv: bytes) -> Iterator[tuple[int, Sequence[int]]]:
    words, at = memoryview(spirv).cast("I"), 5
    while at < len(words) and words[at] & 0xFFFF != _FUNCTION:
        yield words[at] & 0xFFFF, words[at + 1 : at + (words[at] >> 16)].tolist()
        at += words[at] >> 16


def _text(words: Sequence[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).rstrip(b"\0").decode()


def _padded(form: str, size: int) -> str:
    return form + "x" * (size - struct.calcsize("<" + form))


class _Module:
    def __init__(self, spirv: bytes) -> None:
        self.types: dict[int, tuple[int, Sequence[int]]] = {}
        self.constants: dict[int, int] = {}
        self.names: dict[tuple[int, int | None], str] = {}
        self.marks: dict[tuple[int, int | None, int], Sequence[int]] = {}
        self.variables: list[tuple[int, int, int]] = []  # each with its type and storage class
        self.capabilities: set[int] = set()
        local_size: Sequence[int] = ()
        size_is_ids = False
        for opcode, words in _declarations(spirv):
            if _BOOL <= opcode <= _POINTER:
                self.types[words[0]] = opcode, words[1:]
            elif opcode in (_CONSTANT, _SPEC_CONSTANT):
                self.constants[words[1]] = words[2]
            elif opcode == _NAME:
                self.names[words[0], None] = _text(words[1:])
            elif opcode == _MEMBER_NAME:
                self.names[words[0], words[1]] = _text(words[2:])
            elif opcode == _DECORATE:
                self.marks[words[0], None, words[1]] = words[2:]
            elif opcode == _MEMBER_DECORATE:
                self.marks[words[0], words[1], words[2]] = words[3:]
            elif opcode == _VARIABLE:
                self.variables.append((words[1], self.types[words[0]][1][1], words[2]))
            elif opcode == _CAPABILITY:
                self.capabilities.add(words[0])
            elif opcode in (_EXECUTION_MODE, _EXECUTION_MODE_ID) and words[1] in (_LOCAL_SIZE, _LOCAL_SIZE_ID):
                local_size, size_is_ids = words[2:], words[1] == _LOCAL_SIZE_ID
        self.local_size = tuple(self.constants[size] if size_is_ids else size for size in local_size)

    def number(self, target: int, member: int | None, decoration: int) -> int:
        return self.marks.get((target, member, decoration), (0,))[0]

    def element(self, array: int, owner: tuple[int, int]) -> str:
        return _padded(self.format(self.types[array][1][0], owner), self.number(array, None, _ARRAY_STRIDE))

    def format(self, type_id: int, owner: tuple[int, int] = (0, 0)) -> str:
        """A type's format for the struct module. `owner` is the struct and the member that have this type, since
        SPIR-V marks a matrix's layout there."""
        opcode, words = self.types.get(type_id, (_BOOL, ()))
        if opcode == _INT:
            return {8: "Bb", 16: "Hh", 32: "Ii", 64: "Qq"}[words[0]][words[1]]
        if opcode == _FLOAT:
            return {16: "e", 32: "f", 64: "d"}.get(words[0], "B")
        if opcode == _VECTOR:
            return self.format(words[0]) * words[1]
        if opcode == _MATRIX:
            column, count = self.format(words[0]), words[1]
            line, lines = (column[0] * count, len(column)) if (*owner, _ROW_MAJOR) in self.marks else (column, count)
            return _padded(line, self.number(*owner, _MATRIX_STRIDE)) * lines
        if opcode == _ARRAY:
            return self.element(type_id, owner) * self.constants.get(words[1], 1)
        if opcode == _STRUCT:
            form = ""
            for i, member in enumerate(words):
                form = _padded(form, self.number(type_id, i, _OFFSET)) + self.format(member, (type_id, i))
            return form
        return "" if opcode == _OPEN_ARRAY else "I"

    def resources(self) -> Iterator[Resource]:
        for variable, target, storage in self.variables:
            if (variable, None, _BINDING) not in self.marks:
                continue
            block = self.types[target][1][0] if self.types[target][0] in (_ARRAY, _OPEN_ARRAY) else target
            members = self.types[block][1] if self.types[block][0] == _STRUCT else ()
            readable, writable = (
                (variable, None, mark) not in self.marks
                and not all((block, i, mark) in self.marks for i in range(len(members)))
                for mark in (_NON_READABLE, _NON_WRITABLE)
            )
            is_open = bool(members) and self.types[members[-1]][0] == _OPEN_ARRAY
            yield Resource(
                self.names.get((variable, None)) or self.names.get((block, 0), "?"),
                self.number(variable, None, _SET),
                self.number(variable, None, _BINDING),
                storage == _STORAGE_BUFFER and block == target,
                readable,
                writable,
                self.format(block),
                self.element(members[-1], (block, len(members) - 1)) if is_open else "",
            )


def reflect(spirv: bytes) -> Interface:
    module = _Module(spirv)
    push: list[PushField] = []
    shared_bytes = 0
    for _, target, storage in module.variables:
        if storage == _WORKGROUP:
            shared_bytes += struct.calcsize("<" + module.format(target))
        elif storage == _PUSH_CONSTANT:
            for i, member in enumerate(module.types[target][1]):
                form = "divisor" if module.names.get((member, 1)) == "magic" else module.format(member, (target, i))
                push.append(PushField(module.names[target, i], module.number(target, i, _OFFSET), form))
    resources = tuple(sorted(module.resources(), key=lambda one: (one.set, one.binding)))
    return Interface(tuple(push), resources, frozenset(module.capabilities), module.local_size, shared_bytes)
