"""This module holds the kernels' results, and copies a step's results to the host in one transfer per device."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from trainmon.engines.autograd import unintercepted
from trainmon.schema import records
from trainmon.stats import streams, torch_kernel
from trainmon.stats.device_time import DeviceTime, Timing, total_of


class Partials(NamedTuple):
    """`Partials` holds partial results on a device, as `torch_kernel.combine` takes them.

    Line i of `values` belongs to row `owners[i]`. A vector from `ResultRows.carry` belongs whole to its one owner.
    """

    values: torch.Tensor
    owners: list[int]
    stream: torch.Stream | None


# Each entry pairs partial results with the offset of their table's first row.
_Entries = list[tuple[int, Partials]]


class ResultRows:
    """`ResultRows` holds one row per read, numbered in order. The values are valid only after `Transfer.wait`.

    `unobservable` maps each row that could not be read to the reason.
    """

    def __init__(self, eps: float) -> None:
        self.eps = eps
        self.size = 0
        self.host = np.zeros((64, records.MEASURED))
        self.on_device: list[Partials] = []
        # These buffers have spare lines, which a kernel fills one launch at a time.
        self.unfilled: dict[object, Partials] = {}
        # Each entry is (row, repeats, implicit zeros) for a tensor that stores fewer elements than it has.
        self.unstored: list[tuple[int, int, int]] = []
        self.unobservable: dict[int, str] = {}
        # Each of these rows is one number, whose function is called once the device has finished the step.
        self.promised: dict[int, Callable[[], float]] = {}
        # Each of these rows stands for a short vector, which is copied to the host unreduced.
        self.vectors: list[Partials] = []
        self.timings: list[Timing] = []
        # Each of these is called with the table's rows, once they are on the host.
        self.checks: list[Callable[[np.ndarray], None]] = []

    def reserve(self, count: int) -> int:
        """Add `count` rows, and return the index of the first."""
        first = self.size
        if first + count > len(self.host):
            grown = np.zeros((2 * (first + count), records.MEASURED))
            grown[:first] = self.host[:first]
            self.host = grown
        self.size = first + count  # This comes last, so that Ctrl-C at any line leaves the table sound.
        return first

    def add_partials(self, rows: list[int], values: torch.Tensor) -> None:
        self.on_device.append(Partials(values, rows, streams.current(values.device)))

    def carry(self, vector: torch.Tensor) -> int:
        """Add a row that brings `vector` to the host unreduced, in `Transfer.vectors`, and return the row's index."""
        row = self.reserve(1)
        self.host[row] = row_of(0.0)
        self.vectors.append(Partials(vector, [row], streams.current(vector.device)))
        return row


class Transfer:
    """A `Transfer` brings the rows of a step's tables to the host, in one copy per device.

    `wait` fills `vectors`, which maps each row from `ResultRows.carry` to its vector.
    """

    def __init__(self, tables: Sequence[ResultRows]) -> None:
        # A table may go on growing while another thread waits; its rows so far never change.
        self.offsets = [0, *accumulate(table.size for table in tables)]
        self.unobservable: dict[int, str] = {}
        self._hosts = [table.host[: table.size] for table in tables]
        self._unstored: list[tuple[Any, ...]] = []
        self._promised: dict[int, Callable[[], float]] = {}
        self.vectors: dict[int, np.ndarray] = {}
        self._timings = [timing for table in tables for timing in table.timings]
        self._checks = [
            (offset, check) for table, offset in zip(tables, self.offsets, strict=False) for check in table.checks
        ]
        self.device_time = DeviceTime()
        by_device: dict[torch.device, tuple[_Entries, _Entries]] = {}
        for table, offset in zip(tables, self.offsets, strict=False):
            for is_vector, listed in enumerate((table.on_device, table.vectors)):
                for partials in listed:
                    by_device.setdefault(partials.values.device, ([], []))[is_vector].append((offset, partials))
            self._unstored += [(offset + row, *counts, table.eps) for row, *counts in table.unstored]
            self.unobservable.update((offset + row, reason) for row, reason in table.unobservable.items())
            self._promised.update((offset + row, ask) for row, ask in table.promised.items())
        self._copies = [self._start(*entries) for entries in by_device.values()]

    def extend(self, later: "Transfer") -> int:
        """Append the rows of `later`, and return the index of the first of them."""
        hosts, unstored, promised, copies = later._hosts, later._unstored, later._promised, later._copies  # noqa: SLF001
        shift = sum(map(len, self._hosts))
        self._hosts += hosts
        self._unstored += [(row + shift, *rest) for row, *rest in unstored]
        self.unobservable.update((row + shift, reason) for row, reason in later.unobservable.items())
        self._promised.update((row + shift, ask) for row, ask in promised.items())
        for owners, lengths, copy in copies:
            self._copies.append((owners + shift, {row + shift: size for row, size in lengths.items()}, copy))
        return shift

    def wait_for_copies(self) -> None:
        for _, _, copy in self._copies:
            copy.wait()

    @staticmethod
    def _start(entries: _Entries, vectors: _Entries) -> tuple[np.ndarray, dict[int, int], streams.HostCopy]:
        owners = np.array([offset + row for offset, partials in entries for row in partials.owners], int)
        lengths = {offset + partials.owners[0]: partials.values.numel() for offset, partials in vectors}
        with unintercepted():
            filled = [partials.values[: len(partials.owners)].flatten() for _, partials in entries]
            filled += [partials.values.flatten() for _, partials in vectors]
            return owners, lengths, streams.HostCopy(filled, {partials.stream for _, partials in entries + vectors})

    def wait(self) -> np.ndarray:
        """Wait for the copies, and return all tables' rows in order, with the measured columns of `records.STATS`."""
        values = np.concatenate(self._hosts)
        for owners, lengths, copy in self._copies:
            width = len(torch_kernel.PARTIAL_COLUMNS)
            lines, *vectors = np.split(copy.wait(), np.cumsum([len(owners) * width, *lengths.values()])[:-1])
            self.vectors.update(zip(lengths, vectors, strict=True))
            if len(owners):
                starts = np.flatnonzero(np.diff(owners, prepend=-1))
                values[owners[starts]] = torch_kernel.combine(lines.reshape(-1, width), starts)
        for row, repeats, implicit_zeros, eps in self._unstored:
            _add_unstored(values[row], repeats, implicit_zeros, eps)
        for row, ask in self._promised.items():
            values[row] = row_of(ask())
        if self.unobservable:
            values[list(self.unobservable)] = 0
        for offset, check in self._checks:
            check(values[offset:])
        self.device_time = total_of(self._timings)
        return values


def row_of(number: float) -> tuple[float, ...]:
    """Return the row of statistics that stands for a single number."""
    return number, number, number, abs(number), 0, 0, 0, 0, 1, 0


def _add_unstored(row: np.ndarray, repeats: int, implicit_zeros: int, eps: float) -> None:
    row[records.NORM] *= np.sqrt(repeats)
    row[[records.NANS, records.INFS, records.NUMEL]] *= repeats
    if implicit_zeros:
        both = np.zeros((2, len(records.STATS)))
        both[0, : records.CHECKSUM] = row[: records.CHECKSUM]
        both[1, [records.ZEROS, records.NUMEL]] = eps > 0, implicit_zeros
        pooled, _ = records.pool_stats(both, np.ones(both.shape, bool), np.array([0]))
        row[: records.CHECKSUM] = pooled[0, : records.CHECKSUM]
