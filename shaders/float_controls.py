"""Declares in SPIR-V that a kernel needs NaN, the infinities and the sign of zero, which GLSL cannot say."""

from array import array
from collections.abc import Iterable

# These are opcodes, and the capability and execution mode named SignedZeroInfNanPreserve.
_EXTENSION, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 10, 15, 16, 17
_PRESERVE_CAPABILITY, _PRESERVE_MODE = 4466, 4461
_NAME = array("I", b"SPV_KHR_float_controls\0\0")


def _instruction(opcode: int, *operands: int) -> "array[int]":
    return array("I", [len(operands) + 1 << 16 | opcode, *operands])


def preserving(spirv: bytes, widths: Iterable[int]) -> bytes:
    """The same kernel, with the declaration for floats of each of these widths in bits."""
    words, at = array("I", spirv), 5
    while words[at] & 0xFFFF == _CAPABILITY:
        at += 2
    words[at:at] = _instruction(_CAPABILITY, _PRESERVE_CAPABILITY) + _instruction(_EXTENSION, *_NAME)
    while words[at] & 0xFFFF != _ENTRY_POINT:
        at += words[at] >> 16
    main, at = words[at + 2], at + (words[at] >> 16)
    for width in widths:
        words[at:at] = _instruction(_EXECUTION_MODE, main, _PRESERVE_MODE, width)
    return words.tobytes()
