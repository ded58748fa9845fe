"""Errors that only a kernel can see, such as an index out of range. The next read or synchronize raises them.

A record is four 32-bit words of memory that both the host and the device can reach: a flag, and three words of details.
A contract takes it as one more input, so a captured graph, a hook or a trace treats it as any small tensor. The first
invocation that finds a fault sets the flag and writes the details. After each wait the host looks at the flags. An
engine that has never made a record does not look.

To add a kind of error:

1. Write a handler, `handler(identity, details)`. It returns the exception to raise, or None to raise nothing. It runs
   once for each time that the record is found set, with the engine's lock held.
2. Get a record. `new_record(engine, handler, identity)` gives one of your own, which lasts as long as its View, so the
   handler and the identity must not hold that View. `record_here(engine, handler, name)` gives the one for the user's
   current source line, whose identity is `(name, location)`.
3. Pass the record to the contract as an optional last input; `is_record` tells it from other inputs. Leave it out of
   the contract's `writes`, and ignore it in the reference.
4. In the lowering, list it among the dispatch's `writes`. In GLSL, declare it with prelude.glsl's `ERROR_RECORD(name)`,
   and call `name_note(uvec3(details))` on a fault.

An error goes to the thread that made the call. If that thread has ended, or only hands its results to others, the next
thread that reads is told. A compiled graph binds each calling thread's own records in place of those that it
was traced with.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from pumice.engine.hooks.context import context
from pumice.engine.hooks.locations import current_location
from pumice.engine.ir.dispatch import SourceLocation
from pumice.engine.ir.spec import ALIGNMENT, INT32, Array, Spec
from pumice.engine.ir.storage import Storage, View
from pumice.engine.runtime.engine import Engine
from pumice.engine.vulkan.transfers import HostBlock

Details: TypeAlias = tuple[int, int, int]  # unsigned 32-bit words
Handler: TypeAlias = Callable[[Any, Details], Exception | None]

RECORD = Spec.dense((4,), INT32)
MAX_LINE_RECORDS = 1024  # kept for source lines. A line that has been dropped gets a new record when it runs again.
_RECORDS_PER_BLOCK = 256
_STATE_KEY = "device_errors"


class IndexOutOfRangeError(IndexError, ValueError):
    """A Matrix of indices held one that is out of range."""


def is_record(spec: Spec) -> bool:
    return spec is RECORD


def new_record(engine: Engine, handler: Handler, identity: object) -> View:
    """A record for a compiled graph to trace with."""
    with engine.queue.lock:
        return _table(engine).allocate(engine, _Entry(handler, identity))


def record_here(engine: Engine, handler: Handler, name: str) -> View:
    """The record of the operator `name` at the user's source line that is running."""
    location = current_location()
    thread = threading.current_thread() if context.tracer is None else None
    table: _Table = engine.state.get(_STATE_KEY) or _table(engine)
    if (record := table.by_line.get(key := (handler, (name, location), thread))) is None:
        with engine.queue.lock:
            if len(table.by_line) >= MAX_LINE_RECORDS:
                del table.by_line[next(iter(table.by_line))]
            record = table.by_line[key] = table.allocate(engine, _Entry(*key))
    return record


class ThreadRecords(threading.local):
    """Each thread's own records, in place of those of the storages that are error records."""

    def __init__(self, engine: Engine, shared: Sequence[Storage]) -> None:
        table, thread = _table(engine), threading.current_thread()
        with engine.queue.lock:
            self._records = [table.allocate(engine, replace(table.entry_of(one), thread=thread)) for one in shared]
        self.addresses = tuple(record.address for record in self._records)


def is_record_storage(engine: Engine, storage: Storage) -> bool:
    return _STATE_KEY in engine.state and weakref.ref(storage) in engine.state[_STATE_KEY].numbers


def describe_location(location: SourceLocation) -> str:
    """Such as "model.py, line 12, in Net.embedding"."""
    file, line, function, path = location
    return f"{file}, line {line}, in {path or function}"


@dataclass(frozen=True)
class _Entry:
    """What the host knows of one record."""

    handler: Handler
    identity: Any
    thread: threading.Thread | None = None  # the one thread that launches work with this record, if there is one


@dataclass(eq=False)
class _Pending:
    """An error that has been found, and that some thread has yet to be told of."""

    error: Exception
    entry: _Entry
    was_raised: bool = False  # in a thread other than the entry's


def _table(engine: Engine) -> _Table:
    with engine.queue.lock:
        if _STATE_KEY not in engine.state:
            engine.state[_STATE_KEY] = table = _Table(engine)
            engine.after_wait.append(table.raise_errors)
        found: _Table = engine.state[_STATE_KEY]
        return found


class _Table:
    """One engine's records. They are numbered through blocks of host memory, and are used under the queue's lock."""

    def __init__(self, engine: Engine) -> None:
        self.by_line: dict[Hashable, View] = {}
        self.numbers: dict[weakref.ref[Storage], int] = {}
        self._dead: deque[weakref.ref[Storage]] = deque()  # keys of `numbers`, which any thread appends
        self._queue = engine.queue
        self._entries: list[_Entry] = []
        self._blocks: list[HostBlock] = []
        self._flags: list[Array] = []  # for each block, the flags of the records that have been handed out
        # Each record that nothing holds any more, and the last submission that may use it.
        self._retired: deque[tuple[int, int]] = deque()
        self._pending: list[_Pending] = []
        self._readers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def entry_of(self, storage: Storage) -> _Entry:
        return self._entries[self.numbers[weakref.ref(storage)]]

    def _words(self, number: int) -> Array:
        block, place = divmod(number, _RECORDS_PER_BLOCK)
        return self._blocks[block].bytes[place * ALIGNMENT :][: RECORD.extent].view(np.uint32)

    def allocate(self, engine: Engine, entry: _Entry) -> View:
        queue, retired = self._queue, self._retired
        queue.require_open()
        while self._dead:
            retired.append((self.numbers.pop(self._dead.popleft()), queue.submitted + 1))
        if retired and retired[0][1] <= queue.finished and not self._words(retired[0][0])[0]:
            number = retired.popleft()[0]
            self._entries[number] = entry
        else:
            number = self._append(entry, engine.red_zone)
        block, place = divmod(number, _RECORDS_PER_BLOCK)
        storage = Storage(engine, RECORD.extent, self._blocks[block].address + place * ALIGNMENT)
        self.numbers[weakref.ref(storage, self._dead.append)] = number
        return View(storage, RECORD)

    def _append(self, entry: _Entry, red_zone: int) -> int:
        number = len(self._entries)
        block, place = divmod(number, _RECORDS_PER_BLOCK)
        if block == len(self._blocks):
            # A binding reaches a red zone past its tensor, so the last record needs room after it.
            memory = HostBlock(self._queue, _RECORDS_PER_BLOCK * ALIGNMENT + max(red_zone, 4096))
            memory.bytes[:] = 0
            self._blocks.append(memory)
        self._flags[block:] = [self._blocks[block].bytes[::ALIGNMENT][: place + 1]]
        self._entries.append(entry)
        return number

    def raise_errors(self) -> None:
        """Runs after each wait."""
        queue, reader = self._queue, threading.current_thread()
        if context.stepwise and queue.lock._is_owned():  # type: ignore[attr-defined]
            return  # A hook is reading the operands of a launch. The error belongs to the program's own next read.
        with queue.lock:
            if queue.failure is not None:  # the blocks may be unmapped
                return
            self._readers.add(reader)
            if any(map(np.count_nonzero, self._flags)):
                self._collect()
            errors = self._take_errors(reader) if self._pending else ()
        if len(errors) > 1:
            raise type(errors[0])("\n".join(dict.fromkeys(map(str, errors))))
        if errors:
            raise errors[0]

    def _collect(self) -> None:
        """Hand each record that is set to its handler, and clear it."""
        # Later work may be writing a record just now. Once the device is idle, the lock keeps it so.
        self._queue.wait(self._queue.submit())
        for number in np.flatnonzero(np.concatenate(self._flags)):
            entry, words = self._entries[number], self._words(int(number))
            _, first, second, third = words.tolist()
            words[:] = 0
            if (error := entry.handler(entry.identity, (first, second, third))) is not None:
                # A thread that never reads would otherwise collect the same error without end.
                self._pending = [one for one in self._pending if one.entry is not entry or not one.was_raised]
                if not any(one.entry is entry for one in self._pending):
                    self._pending.append(_Pending(error, entry))

    def _take_errors(self, reader: threading.Thread) -> list[Exception]:
        """The errors that this thread is to raise now. They have one type; those of other types wait their turn."""
        errors: list[Exception] = []
        for one in list(self._pending):
            thread = one.entry.thread
            is_last_chance = thread is None or thread is reader or not thread.is_alive()
            is_due = thread is reader or (not one.was_raised and (is_last_chance or self._is_handed(one.entry, reader)))
            if is_due and errors and type(one.error) is not type(errors[0]):
                continue
            if is_due:
                errors.append(one.error)
                one.was_raised = True
            if is_last_chance:
                self._pending.remove(one)
        return errors

    def _is_handed(self, entry: _Entry, reader: threading.Thread) -> bool:
        """Whether the reader may be using the results of the entry's thread, as it would a data loader's.

        It is not if that thread reads for itself, or if both run the same line, as the threads of a server do.
        """
        return entry.thread not in self._readers and replace(entry, thread=reader) not in self._entries
