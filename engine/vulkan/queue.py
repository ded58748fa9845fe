"""One device's queue: the batch of commands not yet submitted, and the submissions that are running."""

from __future__ import annotations

import ctypes as ct
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any, NamedTuple, Protocol

import numpy as np

from pumice.engine.ir.errors import DeviceLostError, OutOfMemoryError
from pumice.engine.ir.spec import Array
from pumice.engine.vulkan import bridge
from pumice.engine.vulkan.devices import FORKED, Device

MAX_BATCH = 48  # entries: enough to hide the cost of a submit, and few enough to keep the GPU fed
_LOOP_BATCH, _LOOP_TURNS = 128, 4  # A loop that has gone so many turns without a wait gets longer batches.
MAX_RUNNING = 16
KEPT_BATCHES = 64  # A trace remembers so many, and the bridge caches so many command buffers (its KEPT_RECORDINGS).
SUBMIT_SECONDS = 0.25  # of estimated work; desktop drivers reset a GPU that is busy for two
_WAIT_NANOSECONDS = 100_000_000  # between chances for Python to see Ctrl-C
_SPIN_NANOSECONDS = 10_000_000  # A wait polls for this long first, since a sleeping thread wakes 0.2 ms late.
_SHARING = "integrated", "cpu"  # the kinds of device that use the host's memory
_WORD = "L" if array("L").itemsize == 8 else "Q"  # Python fills an array of "L" much faster than one of "Q".


class Program:
    """Commands that the bridge holds: a run of dispatches, or a recorded command buffer."""

    __slots__ = ("__del__", "__weakref__", "commands", "handle", "label", "parts", "seconds")

    def __init__(self, queue: Queue, handle: int, label: str, seconds: float, commands: int = 0) -> None:
        # A `__del__` written in Python would swallow a Ctrl-C that came just then. This one runs no bytecode.
        self.__del__ = MethodType(queue.forgotten.append, handle)
        self.handle = handle
        self.label = label
        self.seconds = seconds  # a cautious estimate
        self.commands = commands  # the number of dispatches
        self.parts: Sequence[Program] = ()  # the programs that a recorded command buffer points into

    @property
    def is_recorded(self) -> bool:
        return bool(self.parts)


class Mapping(NamedTuple):
    """A block as the host sees it. It may only be touched under the lock, and while the queue is open."""

    bytes: Array
    is_cached: bool  # Otherwise it is quick to write, but slow to read.


class _Mark:
    """The launch at which a loop's batches are cut."""

    addresses: tuple[int, ...] = ()
    used = 0  # how many launches had been made when it last started a batch
    turns = 0  # how often it has come round


class Tap(Protocol):
    """What a trace puts on a queue, to time its batches and to write them down."""

    def submit(self) -> None:
        """Called in place of Queue.send, which it must call."""

    def close(self) -> None:
        """The queue is about to close, and may have failed."""


class Queue:
    """Callers hold `lock` for everything but the waits."""

    def __init__(self, device: Device, pipeline_cache: bytes) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.forgotten: deque[int] = deque()  # any thread appends, without the lock
        self.submitted = 0  # the id of the newest submission
        self.finished = 0  # the id of a submission that is known to have ended
        self.failure: RuntimeError | None = None  # why nothing can run any more
        self.tap: Tap | None = None
        self.programs: list[Program] = []  # in the batch
        self.mappings: dict[int, Mapping] = {}  # by the high half of a block's address
        self._launched = 0  # the number of programs in all earlier batches
        self._bridge = bridge.library()
        self._spin = 0 if device.kind == "cpu" else _SPIN_NANOSECONDS  # a CPU driver needs the core
        # On NVIDIA a barrier drains the whole pipeline, so a timestamp after it need not, which saves 2 µs.
        self._timing = bridge.AFTER_BARRIERS if device.vendor == "NVIDIA" else bridge.AFTER_COMMANDS
        self._words = array(_WORD)
        self._seconds = 0.0
        self._limit = MAX_BATCH
        self._marked: Program | None = None  # the program of `_mark`, unless a submit has been asked for since
        self._mark = _Mark()
        self._latest: deque[list[Program]] = deque(maxlen=2)  # for errors, and for a submit in the background
        self._context = ct.c_void_p()
        self._id = ct.c_uint64()
        self._id_address = ct.addressof(self._id)
        self._outside: set[int] = set()  # threads that are in the bridge without the lock
        bridge.check(self._bridge.pm_open(device.index, pipeline_cache, len(pipeline_cache), ct.byref(self._context)))

    def require_open(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)

    def call(self, function: Any, *arguments: object) -> int:
        if self.failure is not None:
            self.require_open()
        result: int = function(self._context, *arguments)
        if result >= 0:
            return result
        try:
            return bridge.check(result)
        except DeviceLostError as error:
            labels = [program.label for batch in (*self._latest, self.programs) for program in batch]
            self.failure = DeviceLostError(
                f"{self.device.name} was lost ({error}). The last dispatches were: {', '.join(labels[-8:]) or 'none'}. "
                "This engine's Matrices are gone; make a new Engine and load them again."
            )
            raise DeviceLostError(*self.failure.args) from None

    def call_unlocked(self, function: Any, *arguments: object) -> int:
        """Make a slow call that needs no lock. `close` waits for such calls to end."""
        thread = threading.get_ident()
        try:
            self._outside.add(thread)
            return self.call(function, *arguments)
        finally:
            self._outside.discard(thread)

    def make(self, function: Any, *arguments: object) -> int:
        made = ct.c_uint64()
        self.call(function, *arguments, ct.byref(made))
        return made.value

    def allocate_block(self, size: int, on_host: bool = False) -> int:
        """The address of a new block of memory. If the host can reach the block, `mappings` has it."""
        placement = bridge.HOST if on_host else bridge.SHARED if self.device.kind in _SHARING else bridge.DEVICE
        made = (ct.c_uint64 * 3)()
        self.call(self._bridge.pm_allocate, size, placement, made)
        address: int = made[0]
        if made[1]:
            memory = np.ctypeslib.as_array((ct.c_uint8 * size).from_address(made[1]))
            self.mappings[address >> 32] = Mapping(memory, bool(made[2]))
        return address

    def free_block(self, address: int) -> None:
        self.wait(self.submit())
        self.mappings.pop(address >> 32, None)
        self.call(self._bridge.pm_free, address)

    def record(self, entries: Sequence[tuple[Program, Sequence[int]]]) -> Program:
        """Record entries into a command buffer that is kept."""
        words = array("Q", [word for program, addresses in entries for word in (program.handle, *addresses)])
        parts = [program for program, _ in entries]
        handle = self.make(self._bridge.pm_record, *words.buffer_info())
        label = f"a captured graph from {parts[0].label} to {parts[-1].label}"
        recorded = Program(self, handle, label, sum(one.seconds for one in parts), sum(one.commands for one in parts))
        recorded.parts = parts
        return recorded

    def launch(self, program: Program, addresses: Sequence[int] = ()) -> None:
        if self.failure is not None:
            self.require_open()
        is_full = len(self.programs) >= self._limit or self._seconds + program.seconds > SUBMIT_SECONDS
        if is_full or program is self._marked:
            self._cut(program, tuple(addresses), is_full)
        self._seconds += program.seconds
        self.programs += (program,)  # Not `append`, after which Ctrl-C could skip the next line.
        self._words.fromlist([program.handle, *addresses])

    def _cut(self, program: Program, addresses: tuple[int, ...], is_full: bool) -> None:
        """Start a new batch if this one is full, or if a loop has come round to a launch that started an earlier one.

        In a loop with no synchronization, every iteration then submits at the same operator. Its batches therefore
        repeat, and the bridge can reuse their command buffers.
        """
        marked, mark, now = self._marked, self._mark, self._launched + len(self.programs)
        if program is marked and addresses == mark.addresses and now - mark.used >= MAX_BATCH:
            is_full, mark.used = True, now
            mark.turns += 1
        if is_full:
            self.submit()
            if marked is None or now - mark.used > KEPT_BATCHES * MAX_BATCH:
                marked, mark.addresses, mark.used, mark.turns = program, addresses, now, 0
            self._marked, self._limit = marked, _LOOP_BATCH if mark.turns >= _LOOP_TURNS else MAX_BATCH

    def copy(self, source: int, target: int, size: int) -> None:
        if self.failure is not None:
            self.require_open()
        if len(self._words) > MAX_BATCH * 64:
            self.submit()
        if size:
            self._words.fromlist([bridge.COPY, source, target, size])

    def launch_between(self, before: list[int], parts: Iterable[tuple[Any, ...]], after: list[int]) -> None:
        """Launch each part, a program and its addresses, between copies: each is COPY, source, target and size."""
        self._words.fromlist(before)
        for part in parts:
            self.launch(part[0], part[1])
        self._words.fromlist(after)

    def stream(self) -> bytes:
        """The batch, as the bridge will get it."""
        return self._words.tobytes()

    def submit(self, in_background: bool = False) -> int:
        """Send the batch. Returns the id of the submission to wait for, for everything so far to be done.

        `in_background` leaves the recording of its commands to the bridge's own thread. It starts a little later then.
        """
        if self.failure is not None:
            self.require_open()
        self._marked, self._limit = None, MAX_BATCH
        if self._words:
            if self.tap is None:
                self.send(in_background=in_background)
            else:
                self.tap.submit()
        while self.forgotten:
            self.call(self._bridge.pm_forget, self.forgotten.popleft())
        return self.submitted

    def send(self, timed: bool = False, in_background: bool = False) -> None:
        """Send the batch, which must not be empty, without telling the tap. If it is timed, `times` has the result."""
        if self.submitted - self.finished >= MAX_RUNNING:
            self.wait(self.submitted - MAX_RUNNING // 2)
        is_whole = self._seconds <= SUBMIT_SECONDS  # A longer batch may hold a dispatch that is cut into submits.
        submit = self._bridge.pm_submit_later if in_background and is_whole else self._bridge.pm_submit
        words, count = self._words.buffer_info()
        timing = self._timing if timed else bridge.UNTIMED
        try:
            self.call(submit, words, count, timing, self._id_address)
        except OutOfMemoryError:
            self.wait(self.submitted)  # That frees command buffers for the second try.
            self.call(submit, words, count, timing, self._id_address)
        finally:
            # If the driver refused the batch, it stays for the next try. If not, it is cleared, even after Ctrl-C.
            if (submission := self._id.value) != self.submitted:
                sent, self.submitted = self.programs, submission
                del self._words[:]
                self.programs, self._seconds = [], 0.0
                self._launched += len(sent)
                self._latest.append(sent)

    def times(self, submission: int) -> str:
        """The timestamps of a timed submission that has ended, in the form of pm_times. They are given only once."""
        self.call(self._bridge.pm_times, submission)
        return bridge.text()

    def read_back(self, source: int, target: int, size: int) -> int:
        """Start a copy to the host beside the queue's work, which must not write the source. It is for `wait_for`."""
        return self.make(self._bridge.pm_read_back, source, target, size)

    def wait(self, submission: int) -> None:
        """Wait for a submission, and so for all before it."""
        if submission > self.finished:
            self.wait_for(submission)
            self.finished = max(self.finished, submission)

    def wait_for(self, work: int) -> None:
        spin = self._spin
        while self.call_unlocked(self._bridge.pm_wait, work, spin << 32 | _WAIT_NANOSECONDS) == bridge.TIMEOUT:
            spin = 0

    def has_ended(self, submission: int) -> bool:
        return submission <= self.finished or self.call_unlocked(self._bridge.pm_wait, submission, 0) != bridge.TIMEOUT

    def is_idle(self) -> bool:
        return not self._words and self.has_ended(self.submitted)

    def close(self) -> None:
        """Drop the batch, let what runs end, and destroy the device."""
        if self.tap is not None:
            self.tap.close()
        self.failure = RuntimeError("this Engine is closed, and its Matrices with it. Make a new Engine.")
        while self._outside - {threading.get_ident()}:  # a signal handler may close what its own thread waits on
            time.sleep(0.001)
        if self._context:
            context, self._context = self._context, ct.c_void_p()
            self._bridge.pm_close(context)

    def abandon(self) -> None:
        """Disable the queue in a forked child, which has the handles but none of the driver's threads."""
        self.failure = RuntimeError(FORKED)
        self.lock, self._context, self._outside, self.tap = threading.RLock(), ct.c_void_p(), set(), None
