"""The container of a trace: a tar file that only grows, so that it opens wherever its writer was stopped."""

from __future__ import annotations

import hashlib
import json
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pumice.engine.ir.spec import Array, round_up

VERSION = 4
MEMORY_LIMIT = 4 << 30  # bytes that work on a trace may take, unless the caller says otherwise
_BLOCK = 512
_HEADER = "pmtrace.json"
_EVENTS = re.compile(r"events/(\d{10})-([0-9a-f]{8})\.json")
_LOG = re.compile(r"events/(\d{10})\.log")
_TENSOR = re.compile(r"tensors/([0-9a-f]{64})\.bin")
# The fields of a ustar header that are the same for every member.
_OWNER, _TIME, _REST = b"0000644\0" + b"0000000\0" * 2, b"0" * 11 + b"\0", b"0".ljust(101, b"\0") + b"ustar\x0000"
_FIXED_SUM = sum(_OWNER + _TIME + _REST + b" " * 8)
_MEMBER = struct.Struct("100s24s12s12s8s356s")
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class TraceError(ValueError):
    """A file is not a trace, is damaged, or cannot do what was asked of it."""


def _header(name: bytes, size: int) -> bytes:
    """A member's tar header. tarfile takes longer to make one than a captured network takes to submit."""
    sized = b"%011o" % size
    checksum = _FIXED_SUM + zlib.adler32(name + sized, 0) % 65536  # Adler's low half is the sum of the bytes.
    return _MEMBER.pack(name, _OWNER, sized, _TIME, b"%06o\0 " % checksum, _REST)


def _member(name: bytes, content: bytes) -> bytes:
    return _header(name, len(content)) + content + bytes(-len(content) % _BLOCK)


class ArchiveWriter:
    """Give it an unbuffered file, so that each member has reached the operating system when its call returns."""

    def __init__(self, file: BinaryIO, worker: int | None = None) -> None:
        self._file = file
        self._count = self._size = 0  # the members of events, and the bytes of all whole members
        self._is_torn = False  # Ctrl-C stopped the last write.
        self._stored: Any = None
        first = {"format": "pmtrace", "version": VERSION} | ({} if worker is None else {"worker": worker})
        self._append(_member(_HEADER.encode(), encode(first).encode()))

    def _append(self, *parts: bytes | memoryview) -> None:
        if self._is_torn:
            self._file.truncate(self._file.seek(self._size))
        self._is_torn, size = True, self._size
        for part in parts:
            size += len(part)
            while (written := self._file.write(part)) < len(part):
                part = memoryview(part)[written:]
        self._is_torn, self._size = False, size

    def add_events(self, content: bytes) -> None:
        """Append a member of events, given as JSON, in one system call."""
        self._append(_member(b"events/%010d-%08x.json" % (self._count, zlib.crc32(content)), content))
        self._count += 1

    def add_tensor(self, memory: Array) -> str:
        """Stores a flat array of bytes unless the file has it already. Returns its name."""
        if self._stored is None:
            import sqlite3  # slow to import

            # A nameless database spills to a temporary file, where a set would grow with every tensor.
            stored = sqlite3.connect("", check_same_thread=False)
            stored.executescript("pragma cache_size = -512; create table stored (hash primary key) without rowid")
            self._stored = stored
        digest = hashlib.sha256(memory.data).digest()
        if not self._stored.execute("select 1 from stored where hash = ?", (digest,)).fetchall():
            header = _header(f"tensors/{digest.hex()}.bin".encode(), len(memory))
            self._append(header, memory.data, bytes(-len(memory) % _BLOCK))
            self._stored.execute("insert into stored values (?)", (digest,))
        return digest.hex()

    def finish(self) -> None:
        if self._stored is not None:
            self._stored.close()
        self._append(bytes(2 * _BLOCK))


class ArchiveReader:
    """Nothing is unpacked: a member's name is only ever matched against the four forms above."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.worker: object = None  # the process id, if PUMICE_TRACE named the file after it
        self.tensors: dict[str, tuple[int, int]] = {}  # where each starts, and its size

    def members(self) -> Iterator[tuple[BinaryIO, str, int]]:
        """Each whole member's name and size, with the file at its content. One that the file cuts short is left out."""
        import tarfile  # slow to import

        with open(self.path, "rb") as file:
            at, end = 0, os.fstat(file.fileno()).st_size
            while len(block := file.read(_BLOCK)) == _BLOCK:
                if not any(block):
                    while rest := file.read(1 << 20):
                        if rest.count(0) != len(rest):
                            raise TraceError(f"there is a gap at byte {at:,}")
                    return
                try:
                    info = tarfile.TarInfo.frombuf(block, "ascii", "replace")
                except tarfile.HeaderError:
                    raise TraceError(f"the tar header at byte {at:,} is not valid") from None
                if info.type != tarfile.REGTYPE or info.size < 0:
                    raise TraceError(f"the member at byte {at:,} is not a plain file")
                if at + _BLOCK + info.size > end:
                    return
                yield file, info.name, info.size
                at = file.seek(at + _BLOCK + round_up(info.size, _BLOCK))

    def read_version(self) -> int:
        header: Any = None
        try:
            for file, name, size in self.members():
                header = json.loads(file.read(size)) if name == _HEADER and size <= _BLOCK else None
                break
        except ValueError:
            pass
        if not isinstance(header, dict) or header.get("format") != "pmtrace":
            raise TraceError(f"{self.path} is not a Pumice trace: it does not start with a valid {_HEADER}")
        if header.get("version") not in range(1, VERSION + 1):
            raise TraceError(
                f"{self.path} is a trace of version {header.get('version')!a}, and this Pumice reads up to "
                f"version {VERSION}. Upgrade Pumice."
            )
        self.worker = header.get("worker")
        return int(header["version"])

    def events(self, reserve: Callable[[int], None]) -> Iterator[tuple[int, bytes]]:
        """Where each run of events starts, and its JSON. The tensors before it are in `tensors` by then.

        `reserve` is told each member's size before that is read.
        """
        members, count = self.members(), 0
        next(members)
        for file, name, size in members:
            if tensor := _TENSOR.fullmatch(name):
                self.tensors[tensor[1]] = file.tell(), size
                digest = hashlib.sha256()
                for start in range(0, size, 1 << 20):
                    digest.update(file.read(min(1 << 20, size - start)))
                if digest.hexdigest() != tensor[1]:
                    raise TraceError(f"{name} does not match its hash")
            elif (events := _EVENTS.fullmatch(name) or _LOG.fullmatch(name)) and int(events[1]) == count:
                count += 1
                reserve(size)
                start, member = file.tell(), file.read(size)
                runs: Iterable[tuple[int, bytes | None]]
                if events.re is _LOG:
                    runs = _log_lines(member, may_be_torn=not file.read(1))
                else:
                    runs = [(0, member if zlib.crc32(member) == int(events[2], 16) else None)]
                for at, content in runs:
                    if content is None:
                        raise TraceError(f"the events at byte {start + at:,} do not match their checksum")
                    yield start + at, content
            else:
                raise TraceError(f"{name!a} stands where events/{count:010} or a tensor belongs")

    def tensor(self, name: str) -> bytes:
        start, size = self.tensors[name]
        with open(self.path, "rb") as file:
            file.seek(start)
            content = file.read(size)
        if hashlib.sha256(content).hexdigest() != name:
            raise TraceError(f"{self.path} has changed since it was opened. Load it again.")
        return content


def _log_lines(member: bytes, may_be_torn: bool) -> Iterator[tuple[int, bytes | None]]:
    """Where each line of a log member starts, and its JSON, or None if that does not match its checksum.

    A writer that was killed in the middle of the last line left it torn, and that line is skipped.
    """
    at, filled = 0, member.rstrip(b" ")
    while at < len(filled):
        end = filled.find(b"\n", at) + 1 or len(filled)
        content = filled[at:end][: -len(" 00000000\n")]
        if filled[at:end] == b"%b %08x\n" % (content, zlib.crc32(content)):
            yield at, content
        elif not (may_be_torn and end == len(filled)):
            yield at, None
        at = end
