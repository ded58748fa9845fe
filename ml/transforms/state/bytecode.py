"""Describes a function's instructions in terms that are the same for every version of Python."""

from __future__ import annotations

import dis
import functools
import re
import sys
from types import CodeType
from typing import Any, NamedTuple

# The first pattern that matches an instruction's name gives its action. Any other instruction has the action "compute":
# it may look into its operands, and its result is not known.
_ACTIONS = {
    "nothing": "NOP|RESUME|NOT_TAKEN|PRECALL|MAKE_CELL|COPY_FREE_VARS|DELETE_FAST|POP_BLOCK|SETUP_FINALLY|GEN_START"
    "|JUMP_(FORWARD|BACKWARD.*|ABSOLUTE)|POP_(TOP|ITER|EXCEPT)|END_FOR|POP_JUMP.*_NONE|STORE_FAST(_STORE_FAST)?"
    "|RETURN_.*|STORE_NAME|FOR_ITER|LOAD_CLOSURE|LOAD_FAST_AND_CLEAR",
    "constant": "LOAD_CONST|LOAD_SMALL_INT",
    "null": "PUSH_NULL",
    "store_and_load_local": "STORE_FAST_LOAD_FAST",
    "load_local": "LOAD_FAST.*",
    "load_cell": "LOAD_(CLASS)?DEREF",
    "store_cell": "(STORE|DELETE)_DEREF",
    "load_global": "LOAD_(GLOBAL|NAME)",
    "store_global": "(STORE|DELETE)_GLOBAL",
    "load_attribute": "LOAD_(ATTR|METHOD)",
    "load_super": "LOAD_SUPER_ATTR",
    "store_attribute": "(STORE|DELETE)_ATTR",
    "load_item": "BINARY_(SUBSCR|SLICE)",
    "store_item": "(STORE|DELETE)_SUBSCR",
    "import_module": "IMPORT_NAME",
    "import_from": "IMPORT_FROM",
    "keywords": "KW_NAMES",
    "call": "CALL(_KW|_METHOD|_FUNCTION.*)?",
    "copy": "COPY|DUP_TOP.*",
    "swap": "SWAP",
    "rotate": "ROT_.*",
    "truth": "TO_BOOL|UNARY_NOT|.*JUMP.*_IF_(TRUE|FALSE).*",
    "identity": "IS_OP",
    "contains": "CONTAINS_OP",
    "build": "BUILD_(TUPLE|SLICE)",
    "hashing": "BUILD_(SET|MAP)|SET_ADD|MAP_ADD",
    "match_class": "MATCH_CLASS",
    "arithmetic": "BINARY_OP|(BINARY|INPLACE)_(ADD|SUBTRACT|MULTIPLY|FLOOR_DIVIDE|MODULO)",
}
_SIGNS = {"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "FLOOR_DIVIDE": "//", "MODULO": "%"}
_NO_RESULT = re.compile(r"(STORE|DELETE|POP|RAISE)_.*|(LIST|SET|DICT|MAP)_(APPEND|EXTEND|ADD|UPDATE|MERGE)|RERAISE")
_NO_NEXT = re.compile(r"RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE|JUMP_(FORWARD|BACKWARD.*|ABSOLUTE)")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_SPARE = 2  # slots below the stack, since a generator starts by dropping a value


class Step(NamedTuple):
    action: str
    name: str  # the instruction's own
    argument: Any
    offset: int
    depth: int  # of the stack before it
    effect: int  # on that depth, if it does not jump
    operands: int  # how many values it takes, if it gives one or none


@functools.lru_cache(maxsize=1024)
def steps(code: CodeType) -> dict[int, Step]:
    """By offset. The prefixes that extend an instruction's argument have that instruction's Step."""
    instructions = list(dis.get_instructions(code))
    depths, found, prefixes = _depths(code, instructions), {}, []
    for one in instructions:
        prefixes.append(one.offset)
        if one.opname == "EXTENDED_ARG":
            continue
        action, argument, effect = _action(one.opname), one.argval, _effect(one, jump=False)
        if action == "arithmetic":
            argument = one.argrepr.rstrip("=") or _SIGNS[one.opname.partition("_")[2]]
            action = "load_item" if argument == "[]" else action
        elif action == "keywords":
            argument = code.co_consts[one.arg or 0]
        if _NO_RESULT.fullmatch(one.opname):
            operands = -effect
        else:
            operands = 0 if effect > 0 and one.opname.startswith(("LOAD_", "PUSH_", "BUILD_")) else max(1 - effect, 1)
        step = Step(action, one.opname, argument, one.offset, depths.get(one.offset, _SPARE), effect, operands)
        found.update(dict.fromkeys(prefixes, step))
        prefixes.clear()
    return found


@functools.cache
def _action(name: str) -> str:
    return next((action for action, names in _ACTIONS.items() if re.fullmatch(names, name)), "compute")


def _effect(one: dis.Instruction, jump: bool) -> int:
    if sys.version_info[:2] == (3, 11) and one.opname in ("PRECALL", "CALL"):  # `dis` splits the effect between them
        return 0 if one.opname == "PRECALL" else -1 - one.argval
    return dis.stack_effect(one.opcode, one.arg, jump=jump)


def _depths(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, int]:
    numbers, depths = {one.offset: i for i, one in enumerate(instructions)}, dict[int, int]()
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    waiting = [*((one.target, _SPARE + one.depth + one.lasti + 1) for one in handlers), (0, _SPARE)]
    while waiting:
        offset, depth = waiting.pop()
        for i in range(numbers[offset], len(instructions)):
            if (one := instructions[i]).offset in depths:
                break
            depths[one.offset] = depth
            if one.opcode in _JUMPS:
                waiting.append((one.argval, depth + _effect(one, jump=True)))
            if _NO_NEXT.fullmatch(one.opname):
                break
            depth += _effect(one, jump=False)
    return depths
