"""A member of a trace that is written blank and then filled a line at a time, through mapped memory.

A loop submits thousands of times a second. A tar header and a system call for each would cost it several percent.
"""

from __future__ import annotations

import mmap
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO
from zlib import crc32

from pumice.engine.hooks.shortcuts import shortcut

TAIL = 10  # bytes of a line after its content
BLANK = b" " * (32 << 10)
# A file system that copies on write needs room again for each page that changes, and ends the process if it has none.
_LEAST_FREE = 256 << 20


def signed(content: bytes) -> bytes:
    return b"%b %08x\n" % (content, crc32(content))


@shortcut("log_line")
def line(device: int | None, nanoseconds: int, events: list[str]) -> bytes:
    """Events are JSON already: the frequent ones are much quicker to format than to encode."""
    number = "null" if device is None else device
    return signed(f'{{"device":{number},"time":{nanoseconds // 1000}e-6,"events":[{",".join(events)}]}}'.encode())


class Log:
    """Takes no lines until it is opened."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None

    def open(self, file: BinaryIO) -> bool:
        """On the BLANK that the file ends with. False if that cannot be mapped."""
        try:
            with open(file.name, "r+b", buffering=0) as again:  # a map needs to read too
                if not os.path.samestat(found := os.fstat(again.fileno()), os.fstat(file.fileno())):
                    return False
                before = (found.st_size - len(BLANK)) % mmap.ALLOCATIONGRANULARITY
                memory = mmap.mmap(again.fileno(), before + len(BLANK), offset=found.st_size - len(BLANK) - before)
        except OSError:
            return False
        memory.seek(before)
        self._memory = memory
        return True

    def add(self, line: bytes) -> bool:
        """False if there is no room. It needs no lock, and a line outlasts a kill as soon as this returns."""
        if (memory := self._memory) is None:
            return False
        try:
            memory.write(line)
        except ValueError:  # it is full, or another thread has just closed it
            return False
        return True

    def close(self) -> None:
        if (memory := self._memory) is not None:
            self._memory = None
            memory.close()


def suits(file: BinaryIO) -> bool:
    try:
        space = os.fstatvfs(file.fileno())
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode) and space.f_bavail * space.f_frsize >= _LEAST_FREE
    except (OSError, AttributeError):  # it is no file of the system's, or this is Windows
        return False


def lines(member: bytes, may_be_torn: bool) -> Iterator[tuple[int, bytes | None]]:
    """Where each line starts, and its content, or None if that does not match its checksum.

    A writer that is killed in the middle of a line leaves it torn, and then that line is left out.
    """
    at, filled = 0, member.rstrip(b" ")
    while at < len(filled):
        end = filled.find(b"\n", at) + 1 or len(filled)
        content = filled[at:end][:-TAIL]
        if filled[at:end] == signed(content):
            yield at, content
        elif not (may_be_torn and end == len(filled)):
            yield at, None
        at = end
