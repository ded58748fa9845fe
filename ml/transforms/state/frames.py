"""Keeps a copy of a running frame's stack, which Python does not show.

A value on the copy is the real object where a lookup can find that without running anything, and UNKNOWN elsewhere.
Whatever goes into an instruction or a function that is not followed is exposed: all of its contents count as read.
"""

from __future__ import annotations

import collections
import importlib.util
import operator
import os
import sys
import types
from typing import Any

from pumice.engine.ir.sizes import Symbolic
from pumice.ml.transforms.state import bytecode
from pumice.ml.transforms.state.bytecode import Step
from pumice.ml.transforms.state.effects import CACHED, NULL, Effects, Notes, has_symbolic_tuple, super_of
from pumice.ml.transforms.state.journal import Access
from pumice.ml.transforms.state.lookups import Pending, is_key
from pumice.ml.transforms.state.places import (
    ABSENT,
    CONTAINERS,
    UNKNOWN,
    Cell,
    Item,
    Length,
    Membership,
    is_a,
    is_module,
)
from pumice.ml.transforms.state.scope import TAKING, is_followed, is_quiet

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}


class Frame(Effects):
    """A running frame, with its copy of the stack. It has a method for each action of a Step."""

    def __init__(self, notes: Notes, frame: types.FrameType, cells: dict[str, list[types.CellType]]) -> None:
        super().__init__(notes, frame)
        self._steps = bytecode.steps(frame.f_code)
        self.cells = cells
        self.stack: list[Any] = []
        self.latest: Step | None = None
        self._is_prefixed = False
        self._names: tuple[str, ...] = ()
        self.awaited: types.CodeType | None = None  # whose result goes in that slot of the stack
        self.awaited_slot = 0
        # To recognize `place += 1`: the access that gave the top of the stack, and how far the pattern has come.
        self._counter: Access | None = None
        self._stage = ""
        self._journal.meet(frame.f_globals, is_outer=True)

    def close(self) -> None:
        self._frame = self._counter = self._counted = None
        self.stack.clear()

    def run(self, offset: int) -> None:
        step = self._steps[offset]
        is_repeated, self._is_prefixed = self._is_prefixed and step is self.latest, offset != step.offset
        if is_repeated:
            return
        self.latest, self.awaited, self.is_quiet, self._lookups.latest = step, None, False, None
        if self.stack and type(late := self.stack[-1]) is _Late:
            self.stack[-1] = (sys.modules if late.is_module else self._frame.f_locals).get(late.name, UNKNOWN)
            self._journal.meet(self.stack[-1], is_outer=late.is_module)
        del self.stack[step.depth :]
        self.stack += [UNKNOWN] * (step.depth - len(self.stack))
        getattr(self, f"_{step.action}")(step)
        if step.action.startswith("load_") or step.action == "call":
            access = self._lookups.latest
            is_number = access is not None and (type(access.before) is int or access.before is ABSENT)
            self._counter, self._stage = access if is_number else None, "read"
        elif step.action == "constant" and self._stage == "read" and type(step.argument) is int and step.argument == 1:
            self._stage = "one"
        elif step.action == "arithmetic" and self._stage == "one" and step.argument == "+":
            self._stage, self._counted = "added", self._counter
        elif step.action not in ("swap", "rotate"):
            self._stage = ""
            if step.action != "constant":  # which may be the key to store under
                self._counted = None

    def _take(self, count: int) -> list[Any]:
        start = max(len(self.stack) - count, 0)
        taken = [UNKNOWN] * (count - len(self.stack)) + self.stack[start:]
        del self.stack[start:]
        return taken

    def _give(self, value: Any, beside_null: bool = False) -> None:
        if beside_null and sys.version_info < (3, 13):
            self.stack.append(NULL)
        if type(value) is Pending:
            self.awaited, self.awaited_slot = getattr(value.function, "__code__", None), len(self.stack)
        self.stack.append(UNKNOWN if value is ABSENT or type(value) is Pending else value)
        if beside_null and sys.version_info >= (3, 13):
            self.stack.append(NULL)

    # The stack

    def _nothing(self, step: Step) -> None:
        pass

    def _compute(self, step: Step) -> None:
        self._expose(self._take(step.operands))

    def _constant(self, step: Step) -> None:
        self.stack.append(step.argument)

    def _null(self, step: Step) -> None:
        self.stack.append(NULL)

    def _copy(self, step: Step) -> None:
        self.stack += [self.stack[-step.argument]] if step.name == "COPY" else self.stack[-step.effect :]

    def _swap(self, step: Step) -> None:
        self.stack[-1], self.stack[-step.argument] = self.stack[-step.argument], self.stack[-1]

    def _rotate(self, step: Step) -> None:
        count = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}.get(step.name) or step.argument
        self.stack.insert(len(self.stack) - count, self.stack.pop())

    def _build(self, step: Step) -> None:
        parts = self._take(step.operands)
        if any(part is UNKNOWN for part in parts):
            self._expose(parts)
            if any(map(has_symbolic_tuple, parts)):
                self._shape_line = self._frame.f_lineno
        else:
            self.stack.append(slice(*parts) if step.name == "BUILD_SLICE" else tuple(parts))

    # Variables

    def _load_local(self, step: Step) -> None:
        code, values = self._frame.f_code, self._frame.f_locals
        for name in step.argument if type(step.argument) is tuple else (step.argument,):
            is_cell = name in code.co_cellvars or name in code.co_freevars  # loaded to make a closure
            self.stack.append(UNKNOWN if is_cell else values.get(name, UNKNOWN))

    def _store_and_load_local(self, step: Step) -> None:
        if (loaded := step.argument[1]) != step.argument[0]:
            self.stack[-1] = self._frame.f_locals.get(loaded, UNKNOWN)
        elif self.stack[-1] is UNKNOWN:
            self.stack[-1] = _Late(loaded)

    def _load_cell(self, step: Step) -> None:
        for cell in self.cells.get(step.argument, ()):
            self._lookups.read(cell, Cell(step.argument))
        self.stack.append(self._frame.f_locals.get(step.argument, UNKNOWN))

    def _store_cell(self, step: Step) -> None:
        for cell in self.cells.get(step.argument, ()):
            self._write(cell, Cell(step.argument))

    def _load_global(self, step: Step) -> None:
        frame, name = self._frame, step.argument
        if step.name == "LOAD_NAME" and frame.f_locals is not frame.f_globals and name in frame.f_locals:
            value = frame.f_locals[name]
        elif (value := self._lookups.read(frame.f_globals, Item(name))) is ABSENT:
            value = frame.f_builtins.get(name, UNKNOWN)
        self._give(value, step.effect == 2)

    def _store_global(self, step: Step) -> None:
        self._write(self._frame.f_globals, Item(step.argument))

    def _import_module(self, step: Step) -> None:
        level, names = self._take(2)
        name, self.is_quiet = step.argument, True
        if level and (package := self._frame.f_globals.get("__package__")):
            name = importlib.util.resolve_name("." * level + name, package)
        self.stack.append(_Late(name if names else name.partition(".")[0], is_module=True))

    def _import_from(self, step: Step) -> None:
        self._give(self._lookups.attribute(self.stack[-1], step.argument))

    # Attributes and items

    def _load_attribute(self, step: Step) -> None:
        self._give(self._attribute(self.stack.pop(), step.argument), step.effect == 1)

    def _load_super(self, step: Step) -> None:
        _, kind, instance = self._take(3)
        self._give(self._lookups.attribute(super_of(kind, instance), step.argument), step.effect == -1)

    def _store_attribute(self, step: Step) -> None:
        self._set_attribute(self.stack[-1], step.argument)

    def _load_item(self, step: Step) -> None:
        owner, *key = self._take(step.operands)
        self._hashed(*key if is_a(owner, dict) else ())
        self.is_quiet = owner is os.environ and type(key[0]) is str
        self._give(self._lookups.item(owner, key[0] if len(key) == 1 else slice(*key)))

    def _store_item(self, step: Step) -> None:
        *value, owner, key = self._take(step.operands)
        self._hashed(*[key] if is_a(owner, dict) else ())
        place = self._lookups.item_place(owner, key, "__setitem__")
        if place is not None and (value or type(place) is Item):
            self.is_quiet = owner is os.environ
            self._write(owner, place)
            self._expose([] if id(owner) in self._journal.outer else value)
        else:
            self._expose([*value, owner, key])

    # Operators

    def _truth(self, step: Step) -> None:
        value = self.stack[-1] if "JUMP" in step.name else self.stack.pop()
        if is_a(value, (list, dict, set, collections.deque)):
            self._journal.read(value, Length())
        elif is_a(value, CONTAINERS):
            self._journal.expose(value)

    def _identity(self, step: Step) -> None:
        pair = self._take(2)
        if all(value is UNKNOWN or type(value) in (int, float) or is_a(value, Symbolic) for value in pair):
            self._notes.needs_real_ints = True
        elif pair[0] is not None and pair[1] is not None:
            self._journal.compared.update(map(id, pair))

    def _contains(self, step: Step) -> None:
        key, owner = self._take(2)
        self._hashed(key)
        if (type(owner) in (dict, set) and is_key(key)) or (owner is os.environ and type(key) is str):
            self.is_quiet = True
            self._journal.read(owner, Membership(key))
        else:
            self._expose([key, owner])

    def _hashing(self, step: Step) -> None:
        operands = self._take(step.operands)
        self._hashed(*(operands[::2] if "MAP" in step.name else operands))
        self._expose(operands)

    def _match_class(self, step: Step) -> None:
        subject, kind, names = self._take(3)
        for name in (*getattr(kind, "__match_args__", ())[: step.argument], *(names if type(names) is tuple else ())):
            self._expose([self._lookups.attribute(subject, name)])
        self._expose([subject])

    def _arithmetic(self, step: Step) -> None:
        a, b = self._take(2)
        if type(a) is type(b) is int and step.argument in _ARITHMETIC and (b or step.argument in "+-*"):
            self.stack.append(_ARITHMETIC[step.argument](a, b))
        elif type(a) is type(b) is str and step.argument == "+":
            self.stack.append(a + b)
        else:
            self._expose([a, b])

    # Calls

    def _keywords(self, step: Step) -> None:
        self._names = step.argument

    def _call(self, step: Step) -> None:
        function, *args = [value for value in self._take(step.operands) if value is not NULL] or [UNKNOWN]
        names, self._names = args.pop() if step.name.endswith("_KW") else self._names, ()
        keywords = {name: args.pop() for name in reversed(names)}
        if step.name == "CALL_FUNCTION_EX":
            self._expose(args[1:] if type(args[0]) is tuple else args)
            args = [*(args[0] if type(args[0]) is tuple else [UNKNOWN]), *[UNKNOWN] * len(args[1:])]
        if is_quiet(function) and getattr(function, "__name__", "") not in TAKING:
            self.is_quiet = True
            # A progress bar goes through what it is given.
            self._expose(args if is_a(function, type) or getattr(function, "__name__", "") == "track" else ())
            return
        given, function = function, self._notes.callee(function, args, keywords)
        if type(function) is CACHED:
            self._journal.caches.append(function)
        if (result := self._known_call(given, function, args, keywords)) is not NotImplemented:
            self._give(result)
        elif is_followed(function):
            self._give(UNKNOWN if is_module(given) else Pending(function))
        elif not (is_a(function, type) and is_followed(function.__init__) and not issubclass(function, CONTAINERS)):
            self._unfollowed_call(function, args, keywords)


class _Late:
    """Stands for a local variable or an imported module, which has its value once the instruction has run."""

    def __init__(self, name: str, is_module: bool = False) -> None:
        self.name, self.is_module = name, is_module
