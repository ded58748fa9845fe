"""Follows the user's code instruction by instruction, to note the state that it reads and writes.

Python does not show a frame's stack, so each frame gets a copy of it here. A value on the copy is the real object where
a lookup can find that without running anything, and UNKNOWN elsewhere. Whatever goes into an instruction or a function
that is not followed is exposed: all of its contents count as read.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import gc
import importlib.util
import inspect
import io
import operator
import os
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any

from pumice.engine.ir.sizes import Symbolic
from pumice.ml.core.matrix import Matrix, recorder
from pumice.ml.transforms.state import bytecode, refusals
from pumice.ml.transforms.state.bytecode import Step
from pumice.ml.transforms.state.journal import Access, Journal
from pumice.ml.transforms.state.lookups import Lookups, Pending, is_key
from pumice.ml.transforms.state.places import (
    ABSENT,
    CONTAINERS,
    UNKNOWN,
    Answer,
    Cell,
    Flag,
    Item,
    Length,
    Membership,
    Slot,
    Tail,
    is_a,
    is_module,
)

# Packages that keep no state that a result depends on. What they call back is followed.
_TRANSPARENT = frozenset((
    "pumice", "contextlib", "weakref", "_weakrefset", "abc", "typing", "enum", "re", "sre_compile", "sre_parse",
    "inspect", "threading", "concurrent", "unittest", "pkgutil", "copyreg",
))  # fmt: skip
# Packages that report or import. Nothing that happens inside a call to them is followed.
_QUIET = frozenset((
    "logging", "warnings", "_warnings", "_py_warnings", "traceback", "linecache", "pprint", "tqdm", "rich", "loguru",
    "queue", "importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport", "pdb", "bdb", "pydevd",
    "_pydevd_bundle", "debugpy", "coverage", "IPython", "ipykernel", "colorama", "_pytest", "structlog",
))  # fmt: skip
# Pumice's setters that a replay must repeat, with the attribute that they set
_FLAGS = {
    ("pumice.ml.core.matrix", "requires_grad"): "_requires_grad",
    ("pumice.ml.nn.module", "training"): "_training",
}
_FLAG_MODULES = frozenset(module for module, _ in _FLAGS)
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
_CACHED = type(functools.cache(len))
_LOOK_UPS = os.getcwd, os.path.exists, os.path.isfile, os.path.isdir
_TAKING = "get", "get_nowait"  # Putting something in a queue is quiet, and these methods are not.
_NULL = object()  # fills the slot beside a function that is called
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _is_followed(function: Any) -> bool:
    return type(function) is types.FunctionType and _package(function.__globals__) not in _TRANSPARENT


def _is_quiet(value: Any) -> bool:
    """Whether it is a logger, say, or a function of a quiet package."""
    if value is print or value is sys.stdout or value is sys.stderr:
        return True
    if type(value) in (types.MethodType, types.BuiltinMethodType) and not is_a(value.__self__, types.ModuleType):
        value = value.__self__
        return value is sys.stdout or value is sys.stderr or _is_quiet(type(value))
    named = value if is_a(value, type | types.FunctionType | types.BuiltinFunctionType) else type(value)
    return str(named.__module__).partition(".")[0] in _QUIET


class Follower:
    """The Listener of one recording."""

    def __init__(self, journal: Journal) -> None:
        self.journal, self.lookups = journal, Lookups(journal)
        self.is_complete = True
        self.needs_real_ints = False  # whether the code does something in which a Size differs from an int
        self.torch_state: Any = None  # of PyTorch's random generator, when the code first called PyTorch
        self.root: types.FrameType | None = None  # the frame that calls the function
        self.frames: dict[types.FrameType, _Frame] = {}
        self._enclosing: dict[int, _Frame] = {}  # by the id of a nested function's code

    def close(self) -> None:
        self.root = self.lookups.latest = None
        self.frames.clear()
        self._enclosing.clear()

    @staticmethod
    def ignores(frame: types.FrameType) -> bool:
        namespace = frame.f_globals
        return _package(namespace) in _TRANSPARENT and namespace["__name__"] not in _FLAG_MODULES

    def enter(self, frame: types.FrameType) -> bool:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if module in _FLAG_MODULES:
            if code.co_argcount == 2 and (name := _FLAGS.get((module, code.co_name))):
                self._set_flag(frame.f_locals["self"], name)
            return False
        if frame in self.frames:
            return True
        caller, package = self.frames.get(frame.f_back), _package(frame.f_globals)  # type: ignore[arg-type]
        is_library = package in sys.stdlib_module_names or package == "numpy"
        if is_library and caller is None and frame.f_back is not self.root:  # Pumice is using it.
            return False
        if self._is_inside_quiet(frame) or code.co_name == "__del__":
            return False
        if reason := refusals.PYTHON_FUNCTIONS.get((package, code.co_name)):
            self.journal.frame = frame
            self.journal.refuse(reason)
        if package in _QUIET:
            return False
        first = frame.f_locals.get(code.co_varnames[0], ABSENT) if code.co_argcount else ABSENT
        if code.co_name == "__init__" and id(first) not in self.journal.outer:
            self.journal.made[id(first)] = first
        elif is_module(first):
            self.journal.meet(first, is_outer=id(first) not in self.journal.made)
        is_expected = caller is not None and caller.awaited is code
        if not is_expected and first is not ABSENT:  # Python or Pumice has looked the method up
            name = "forward" if is_module(first) and caller is None else code.co_name
            if name.isidentifier() and hasattr(type(first), name):
                self.lookups.in_classes(type(first).__mro__, name)
        self.frames[frame] = followed = _Frame(self, frame, self._cells(frame))
        self._enclosing.update({id(inner): followed for inner in code.co_consts if type(inner) is types.CodeType})
        return True

    def _is_inside_quiet(self, frame: types.FrameType) -> bool:
        outer = frame.f_back
        while outer is not None and outer is not self.root:
            if (followed := self.frames.get(outer)) is not None:
                return followed.is_quiet
            if _package(outer.f_globals) in _QUIET or outer.f_code.co_name == "__del__":
                return True
            if (earlier := outer.f_back) in self.frames and self.frames[earlier].is_quiet:
                return True
            outer = earlier
        return False

    def _set_flag(self, owner: Any, name: str) -> None:
        tracer: Any = recorder()
        if tracer is None or (is_a(owner, Matrix) and tracer.has_made(owner)):
            return
        tracer.note_used([owner]) if is_a(owner, Matrix) else tracer.guards.add(owner, name)
        self.journal.meet(owner, is_outer=True)
        self.journal.write(owner, Flag(name))

    def _cells(self, frame: types.FrameType) -> dict[str, list[types.CellType]]:
        """The cells of the frame's free variables. A frame does not say which function it runs, so some may match."""
        code, journal = frame.f_code, self.journal
        if code.co_freevars in ((), ("__class__",)):
            return {}
        values = [frame.f_locals.get(name, ABSENT) for name in code.co_freevars]

        def matches(function: Any) -> bool:
            if type(function) is not types.FunctionType or function.__code__ is not code:
                return False
            return all(map(operator.is_, map(Cell().get, function.__closure__ or ()), values))

        functions = list(filter(matches, journal.functions[id(code)].values()))
        if not functions and (outer := self._enclosing.get(id(code))) is not None:
            return {name: outer.cells[name] for name in code.co_freevars if name in outer.cells}
        cells = collections.defaultdict(list)
        for function in functions or filter(matches, gc.get_referrers(code)):
            journal.meet(function, is_outer=False)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                journal.meet(cell, is_outer=id(function) in journal.outer)
                cells[name].append(cell)
        return dict(cells)

    def step(self, frame: types.FrameType, offset: int) -> None:
        if (followed := self.frames.get(frame)) is not None:
            self.journal.frame = frame
            followed.run(offset)

    def leave(self, frame: types.FrameType, value: Any) -> None:
        if (followed := self.frames.get(frame)) is None:
            return
        if not frame.f_code.co_flags & _RESUMABLE or (followed.latest and followed.latest.name.startswith("RETURN")):
            del self.frames[frame]
            followed.close()
        caller = self.frames.get(frame.f_back)  # type: ignore[arg-type]
        if caller is not None and caller.awaited is frame.f_code and not frame.f_code.co_flags & _RESUMABLE:
            caller.stack[caller.awaited_slot] = value
        elif not refusals.of_use(value):
            self.journal.expose(value)

    def callee(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """What a call comes down to. The arguments that are bound on the way are added to the given ones."""
        journal = self.journal
        while True:
            if type(function) is types.MethodType and type(function.__func__) in (types.FunctionType, _CACHED):
                args.insert(0, function.__self__)
                function = function.__func__
            elif is_a(function, functools.partial):
                journal.expose(function.keywords)
                args[:0] = function.args
                keywords.update(function.keywords | keywords)
                function = function.func
            elif type(function) is types.FunctionType:
                if _is_followed(function) and id(function) in journal.outer:
                    journal.read(function, Slot("__code__"))
                    if function.__defaults__:
                        journal.read(function, Slot("__defaults__"))
                    if function.__kwdefaults__:
                        journal.expose(journal.read(function, Slot("__kwdefaults__")).before)
                return function
            elif type(inspect.getattr_static(type(function), "__call__", None)) is types.FunctionType:
                if is_module(function):
                    journal.meet(vars(function).get("forward"), is_outer=True)
                    return inspect.getattr_static(type(function), "forward")
                if (
                    type(method := self.lookups.in_classes(type(function).__mro__, "__call__"))
                    is not types.FunctionType
                ):
                    return UNKNOWN
                function = types.MethodType(method, function)
            else:
                return function


class _Frame:
    """A running frame, with its copy of the stack. It has a method for each action of a Step."""

    def __init__(self, follower: Follower, frame: types.FrameType, cells: dict[str, list[types.CellType]]) -> None:
        self._follower, self._journal, self._lookups = follower, follower.journal, follower.lookups
        self._frame: Any = frame
        self._steps = bytecode.steps(frame.f_code)
        self.cells = cells
        self.stack: list[Any] = []
        self.latest: Step | None = None
        self._is_prefixed = False
        self._names: tuple[str, ...] = ()
        self.awaited: types.CodeType | None = None  # whose result goes in that slot of the stack
        self.awaited_slot = 0
        self._shape_line = 0  # the latest line on which an unknown value may be a shape
        self.is_quiet = False  # during this instruction
        # To recognize `place += 1`: the access that gave the top of the stack, and how far the pattern has come.
        self._counter: Access | None = None
        self._stage = ""
        self._counted: Access | None = None  # once the sum is made, until it is stored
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
            self.stack.append(_NULL)
        if type(value) is Pending:
            self.awaited, self.awaited_slot = getattr(value.function, "__code__", None), len(self.stack)
        self.stack.append(UNKNOWN if value is ABSENT or type(value) is Pending else value)
        if beside_null and sys.version_info >= (3, 13):
            self.stack.append(_NULL)

    def _expose(self, values: Sequence[Any]) -> None:
        for value in values:
            if value is type:
                self._follower.needs_real_ints = True
            if value is not _NULL:
                self._journal.expose(value)

    def _hashed(self, *keys: Any) -> None:
        """Since Python 3.14 a tuple keeps its hash, and Pumice hashes a Size in another way than an int."""
        if sys.version_info >= (3, 14):
            may_be_shape = self._shape_line == self._frame.f_lineno and any(key is UNKNOWN for key in keys)
            self._follower.needs_real_ints |= may_be_shape or any(map(_has_symbolic_tuple, keys))

    def _write(self, owner: Any, place: Any) -> None:
        self._journal.write(owner, place, self._counted)
        self._counted = None

    # The stack

    def _nothing(self, step: Step) -> None:
        pass

    def _compute(self, step: Step) -> None:
        self._expose(self._take(step.operands))

    def _constant(self, step: Step) -> None:
        self.stack.append(step.argument)

    def _null(self, step: Step) -> None:
        self.stack.append(_NULL)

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
            if any(map(_has_symbolic_tuple, parts)):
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

    def _attribute(self, owner: Any, name: str) -> Any:
        if _is_quiet(owner) and not is_a(owner, type) and name not in _TAKING:
            self.is_quiet = True
            return print if callable(inspect.getattr_static(type(owner), name, None)) else UNKNOWN
        if owner is UNKNOWN and name == "shape":
            self._shape_line = self._frame.f_lineno
        return self._lookups.attribute(owner, name)

    def _load_super(self, step: Step) -> None:
        _, kind, instance = self._take(3)
        self._give(self._lookups.attribute(_super(kind, instance), step.argument), step.effect == -1)

    def _store_attribute(self, step: Step) -> None:
        self._set_attribute(self.stack[-1], step.argument)

    def _set_attribute(self, owner: Any, name: Any) -> None:
        if type(name) is str and not _is_quiet(owner) and (place := self._lookups.attribute_place(owner, name)):
            self._write(owner, place)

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
            self._follower.needs_real_ints = True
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
        function, *args = [value for value in self._take(step.operands) if value is not _NULL] or [UNKNOWN]
        names, self._names = args.pop() if step.name.endswith("_KW") else self._names, ()
        keywords = {name: args.pop() for name in reversed(names)}
        if step.name == "CALL_FUNCTION_EX":
            self._expose(args[1:] if type(args[0]) is tuple else args)
            args = [*(args[0] if type(args[0]) is tuple else [UNKNOWN]), *[UNKNOWN] * len(args[1:])]
        if _is_quiet(function) and getattr(function, "__name__", "") not in _TAKING:
            self.is_quiet = True
            return
        given, function = function, self._follower.callee(function, args, keywords)
        if type(function) is _CACHED:
            self._journal.caches.append(function)
        if (result := self._known_call(given, function, args, keywords)) is not NotImplemented:
            self._give(result)
        elif _is_followed(function):
            self._give(UNKNOWN if is_module(given) else Pending(function))
        elif not (is_a(function, type) and _is_followed(function.__init__) and not issubclass(function, CONTAINERS)):
            self._unfollowed_call(function, args, keywords)

    def _unfollowed_call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> None:
        journal, values = self._journal, [*args, *keywords.values()]
        if reason := refusals.of_call(function, args, keywords):
            journal.refuse(reason)
        owner = getattr(function, "__self__", None) if callable(function) and not is_a(function, type) else None
        name = str(getattr(function, "__name__", ""))
        if is_a(owner, io.IOBase) and name.startswith(("read", "peek", "getvalue")):
            journal.advance(owner, refusals.FILE)
        if is_a(owner, dict | set) or function is hash or type(function) is _CACHED:
            self._hashed(*values)
        if function is operator.attrgetter and all(type(path) is str for path in args):
            journal.expose(operator.attrgetter(*args or "_"))
        elif name in ("__reduce_ex__", "__getstate__") or (name == "format" and type(owner) is str):
            self._expose([self._lookups.namespace(value) for value in (owner, *values) if not is_a(value, Matrix)])
        packages = _package(self._frame.f_globals), str(getattr(function, "__module__", "")).partition(".")[0]
        if self._follower.torch_state is None and ("torch" in packages or type(owner).__module__ == "torch"):
            self._follower.torch_state = sys.modules["torch"].get_rng_state()
        self.is_quiet = type(function) is _CACHED
        self._expose([owner, *values, function if is_a(function, operator.attrgetter) else None])

    def _known_call(self, given: Any, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """The result of a function that reads or writes one place. NotImplemented for any other."""
        lookups, journal, count = self._lookups, self._journal, len(args)
        is_method = type(given) in (types.BuiltinMethodType, types.MethodType, types.MethodWrapperType)
        owner, name = (given.__self__, getattr(given, "__name__", "")) if is_method else (None, "")
        if (
            type(function) in (_CACHED, weakref.ref)
            or any(function is one for one in _LOOK_UPS)
            or (type(owner) is contextvars.ContextVar and name == "get")
        ) and is_key((*args, *keywords.values())):
            self.is_quiet = True
            journal.meet(function, is_outer=type(function) is not weakref.ref)
            return lookups.read(function, Answer((tuple(args), tuple(keywords.items()))))
        if keywords:
            return NotImplemented
        rest = args[1:] if type(given) is types.MethodType else args
        if name == "get" and rest and (place := lookups.item_place(owner, rest[0], "get")) and type(place) is Item:
            self.is_quiet = True
            return (*rest, None)[1] if (value := lookups.read(owner, place)) is ABSENT else value
        if name == "append" and type(owner) in (list, collections.deque) and getattr(owner, "maxlen", None) is None:
            journal.write(owner, Tail())
            self._expose([] if id(owner) in journal.outer else args)
            return None
        if (function is getattr or function is hasattr) and count > 1 and type(args[1]) is str:
            value = self._attribute(args[0], args[1])
            if value is UNKNOWN or type(value) is Pending:
                self._expose(args[2:])
            return value if function is getattr else UNKNOWN
        if function is getattr or function is hasattr:
            self._expose([lookups.namespace(args[0])] if args else [])
        if (function is setattr or function is delattr or function is object.__setattr__) and count > 1:
            if type(args[1]) is not str:
                self._expose([lookups.namespace(args[0])])
            self._set_attribute(args[0], args[1])
            return None
        if type(given) is types.MethodWrapperType and name in ("__setattr__", "__delattr__") and args:
            self._set_attribute(owner, args[0])
            return None
        if function is object.__getattribute__ or (
            type(given) is types.MethodWrapperType and name == "__getattribute__"
        ):
            target, key = (owner, *args)[-2:]
            return lookups.attribute(target, key) if type(key) is str else UNKNOWN
        if function is len and count == 1 and is_a(args[0], (*CONTAINERS, tuple)):
            return len(args[0]) if is_a(args[0], tuple) else lookups.read(args[0], Length())
        if function is type and count == 1:
            self._follower.needs_real_ints |= args[0] is UNKNOWN or is_a(args[0], Symbolic)
            return UNKNOWN if args[0] is UNKNOWN else type(args[0])
        if function is vars and count == 1:
            return lookups.namespace(args[0])
        if function is globals:
            return self._frame.f_globals
        if function is super:
            values, names = self._frame.f_locals, self._frame.f_code.co_varnames
            return _super(*(args if count == 2 else (values.get("__class__"), names and values.get(names[0]))))
        if function is isinstance or function is issubclass or function is callable or function is id:
            return UNKNOWN
        return NotImplemented


class _Late:
    """Stands for a local variable or an imported module, which has its value once the instruction has run."""

    def __init__(self, name: str, is_module: bool = False) -> None:
        self.name, self.is_module = name, is_module


def _super(kind: Any, instance: Any) -> Any:
    try:
        return super(kind, instance)
    except TypeError:
        return UNKNOWN


def _has_symbolic_tuple(value: Any) -> bool:
    return type(value) is tuple and any(is_a(item, Symbolic) or _has_symbolic_tuple(item) for item in value)
