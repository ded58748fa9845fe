"""`pm.Trace`: the Python form of each command that works on a trace."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from pumice.engine.ir.spec import Array
from pumice.engine.traces.archive import MEMORY_LIMIT
from pumice.engine.traces.reader import Contents
from pumice.engine.traces.records import DeviceRecord, VerdictRecord
from pumice.engine.traces.work import Dispatch
from pumice.engine.vulkan.devices import Device
from pumice.ml import load_contracts
from pumice.tracing import judging
from pumice.tracing.check import CheckReport, check
from pumice.tracing.diff import DiffReport, diff
from pumice.tracing.extract import extract
from pumice.tracing.page import write_page
from pumice.tracing.perfetto import export
from pumice.tracing.replay import ReplayReport, replay
from pumice.tracing.reports import Written
from pumice.tracing.show import ShowReport


class Trace(Sequence[Dispatch]):
    """A recorded run: its semantic dispatches, in the order that they ran.

    Each command gives a report, which prints as the command does, and has `ok` and `json()`.
    """

    def __init__(self, contents: Contents) -> None:
        if isinstance(contents, str | os.PathLike):
            raise TypeError("a trace is opened with Trace.load(path)")
        load_contracts()  # it may name any
        self._contents = contents

    @staticmethod
    def load(path: str | os.PathLike[str], *, memory_limit: int = MEMORY_LIMIT) -> Trace:
        """Open a file from anyone. A damaged one, or one that needs more than `memory_limit` bytes, is a ValueError."""
        return Trace(Contents(path, memory_limit))

    @property
    def path(self) -> Path:
        return self._contents.path

    @property
    def data(self) -> bool:
        """Whether it holds tensor values."""
        return self._contents.about.data

    @property
    def complete(self) -> bool:
        """False if its writer was killed, or the file was cut short."""
        return self._contents.complete

    @property
    def devices(self) -> list[DeviceRecord]:
        """One for each engine that ran something."""
        return list(self._contents.devices)

    @property
    def verdicts(self) -> list[tuple[DeviceRecord, VerdictRecord]]:
        """What the self-check had found of each device's optional features: `feature`, `path`, `outcome`, `detail`."""
        return list(self._contents.verdicts)

    def __len__(self) -> int:
        return len(self._contents.dispatches)

    def __iter__(self) -> Iterator[Dispatch]:
        return iter(self._contents.dispatches)

    @overload
    def __getitem__(self, index: int) -> Dispatch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Dispatch]: ...
    def __getitem__(self, index: Any) -> Any:
        return self._contents.dispatches[index]

    def __repr__(self) -> str:
        return f"Trace({str(self.path)!r}, {len(self)} dispatches)"

    def values(self, dispatch: int) -> tuple[list[Array], list[Array]]:
        """The inputs and the results of the group that a dispatch ran in."""
        return judging.values(self._contents, judging.group_at(self._contents, dispatch))

    def show(self) -> ShowReport:
        """The operators and their kernels as a tree, and the time by operator."""
        return ShowReport(self._contents)

    def check(self) -> CheckReport:
        """Compare each recorded result with the float64 reference on the recorded inputs. This needs no device."""
        return check(self._contents)

    def replay(
        self,
        device: int | str | Device | None = None,
        *,
        allow_kernels: bool = False,
        reference: bool = False,
        same_variants: bool = False,
    ) -> ReplayReport:
        """Run each dispatch here on its recorded inputs, and compare with its recorded results.

        With `reference`, compare with the float64 reference instead. With `same_variants`, take the recorded kernel
        variants wherever this device has them. A user's own GLSL runs only with `allow_kernels`.
        """
        return replay(self._contents, device, allow_kernels, reference, same_variants)

    def diff(self, other: Trace | str | os.PathLike[str]) -> DiffReport:
        """The first difference in structure or value, and the largest changes in time."""
        other = other if isinstance(other, Trace) else Trace.load(other, memory_limit=self._contents.memory_limit)
        return diff(self._contents, other._contents)

    def extract(
        self, dispatch: int, path: str | os.PathLike[str] | None = None, *, allow_kernels: bool = False
    ) -> Written:
        """Write a small trace of one dispatch, by default dispatch-N.pmtrace, and beside it a script that runs it."""
        return extract(self._contents, dispatch, path, allow_kernels)

    def view(self, path: str | os.PathLike[str], *, check: bool = True) -> Written:
        """Write one page that needs no network. With `check`, it marks what that finds."""
        return write_page(self._contents, path, check)

    def export(self, perfetto: str | os.PathLike[str]) -> Written:
        """Write Chrome trace JSON, which Perfetto opens."""
        return export(self._contents, perfetto)
