"""The statistics table: one row per tensor read, filled by the kernel of the tensor's device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainmon import records
from trainmon.engines.autograd import unintercepted
from trainmon.stats import cpu, torch_kernel
from trainmon.stats.views import Stored, Unobservable, sample_plan, stored_elements


@dataclass
class Samples:
    """A fixed sample of each of some tensors, kept to measure their change."""

    on_cpu: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    values: np.ndarray = field(default_factory=lambda: np.empty(0))
    elsewhere: dict[int, torch.Tensor] = field(default_factory=dict)


class StatTable:
    """Rows are numbered in the order of reading. Their values may be used only after `Transfer.wait`."""

    def __init__(self, eps: float) -> None:
        self.eps = eps
        self.size = 0
        self.unobservable: dict[int, str] = {}
        self._host = np.empty((64, records.MEASURED))
        self._on_device: list[tuple[int, torch.Tensor]] = []
        self._unstored: list[tuple[int, int, int]] = []

    def read(self, tensor: torch.Tensor, scale: torch.Tensor | None = None) -> int:
        """Read `tensor / scale` now, and return its row."""
        row = self._reserve(1)
        place = cpu.locate(tensor)
        if place is None:
            self._read_unusual(tensor, scale, False, row)
        else:
            _kernel().scan(*place, self.eps, 1.0 if scale is None else _number(scale), False, self._host, row)
        return row

    def read_many(
        self, tensors: Sequence[torch.Tensor], scale: torch.Tensor | None = None, checksum: bool = False
    ) -> range:
        first = self._reserve(len(tensors))
        jobs: list[int] = []
        for row, tensor in enumerate(tensors, first):
            place = cpu.locate(tensor)
            if place is None:
                self._read_unusual(tensor, scale, checksum, row)
            else:
                jobs += place
                jobs.append(row)
        if jobs:
            _kernel().scan_many(np.array(jobs, np.int64).reshape(-1, 4), self.eps, _number(scale), checksum, self._host)
        return range(first, first + len(tensors))

    def put(self, number: float) -> int:
        """A row that holds a number which the host already has."""
        row = self._reserve(1)
        self._host[row] = (number, number, number, abs(number), 0, 0, 0, 0, 1, 0)
        return row

    def read_changes(self, before: Samples, tensors: Sequence[torch.Tensor]) -> range:
        """Read the change of each tensor's sample, relative to the norm of `before`.

        A row has no elements where that norm is zero or the tensor could not be sampled alike both times.
        """
        first = self._reserve(len(tensors))
        self._host[first : self.size] = 0
        after = take_samples(tensors)
        if before.on_cpu and (before.on_cpu, before.sizes) == (after.on_cpu, after.sizes):
            sizes, rows = np.array(before.sizes, np.int64), np.array(before.on_cpu, np.int64) + first
            _kernel().scan_changes(before.values, after.values, sizes, rows, self.eps, self._host)
        with unintercepted():
            for index, old in before.elsewhere.items():
                new = after.elsewhere.get(index)
                if new is not None and new.shape == old.shape:
                    self._on_device.append((first + index, torch_kernel.measure_change(old, new, self.eps)))
        return range(first, first + len(tensors))

    def _reserve(self, count: int) -> int:
        first = self.size
        self.size += count
        if self.size > len(self._host):
            grown = np.empty((2 * self.size, records.MEASURED))
            grown[:first] = self._host[:first]
            self._host = grown
        return first

    def _read_unusual(self, tensor: torch.Tensor, scale: torch.Tensor | None, checksum: bool, row: int) -> None:
        self._host[row] = 0
        try:
            with unintercepted():
                stored = stored_elements(tensor)
                if stored.elements.numel():
                    self._read_stored(stored, scale, checksum, row)
        except (Unobservable, RuntimeError) as reason:  # an op that a device or dtype lacks costs this tensor only
            self.unobservable[row] = str(reason).partition("\n")[0]
            return
        if stored.repeats > 1 or stored.implicit_zeros:
            self._unstored.append((row, stored.repeats, stored.implicit_zeros))

    def _read_stored(self, stored: Stored, scale: torch.Tensor | None, checksum: bool, row: int) -> None:
        elements = stored.elements
        code = cpu.load_kernel()[1].get(elements.dtype) if elements.is_cpu else None
        if code is None:
            self._on_device.append((row, torch_kernel.measure(elements, self.eps, scale, checksum)))
            return
        common = (code, self.eps, _number(scale), checksum, self._host, row)
        if elements.is_contiguous():
            _kernel().scan(elements.data_ptr(), elements.numel(), *common)
        else:
            axes = np.array(list(zip(elements.shape, elements.stride(), strict=True)), np.int64)
            _kernel().scan_strided(elements.data_ptr(), axes, np.empty(_kernel().BLOCK), *common)


def take_samples(tensors: Sequence[torch.Tensor]) -> Samples:
    samples = Samples()
    jobs: list[int] = []
    for index, tensor in enumerate(tensors):
        place = cpu.locate(tensor)
        if place is None:
            with unintercepted():
                try:
                    elements = stored_elements(tensor).elements
                except Unobservable:
                    continue  # the tensor's own row reports the reason
                place = cpu.locate(elements)
                if place is None and elements.numel():
                    samples.elsewhere[index] = torch_kernel.sample(elements)
        if place is not None and place[1]:
            hop, size = sample_plan(place[1])
            jobs += (*place, hop, size)
            samples.on_cpu.append(index)
            samples.sizes.append(size)
    if jobs:
        samples.values = np.empty(sum(samples.sizes))
        _kernel().sample_many(np.array(jobs, np.int64).reshape(-1, 5), samples.values)
    return samples


class Transfer:
    """The rows of a step's tables on their way to the host, in one copy per device."""

    def __init__(self, tables: Sequence[StatTable]) -> None:
        # A table may go on growing while another thread waits; its rows so far never change.
        self.sizes = {table: table.size for table in tables}
        self.offsets = np.cumsum([0, *self.sizes.values()]).tolist()
        self._hosts = [table._host[: table.size] for table in tables]
        self._unstored: list[tuple[Any, ...]] = []
        by_device: dict[torch.device, list[tuple[int, torch.Tensor]]] = {}
        for table, offset in zip(tables, self.offsets, strict=False):
            for row, parts in table._on_device:
                by_device.setdefault(parts.device, []).append((offset + row, parts))
            self._unstored += [(offset + row, *counts, table.eps) for row, *counts in table._unstored]
        self._copies = [self._start(device, entries) for device, entries in by_device.items()]

    @staticmethod
    def _start(device: torch.device, entries: list[tuple[int, torch.Tensor]]) -> tuple[Any, ...]:
        starts = np.cumsum([0, *(len(parts) for _, parts in entries[:-1])])
        with unintercepted():
            copy = torch.cat([parts for _, parts in entries]).to("cpu", non_blocking=device.type != "cpu")
        done = None
        if device.type != "cpu":
            done = torch.Event(device=device)
            done.record(torch.accelerator.current_stream(device))
        return [row for row, _ in entries], starts, copy, done

    def wait(self) -> np.ndarray:
        """All rows, the tables one after another, in the columns of `records.STATS` that kernels measure."""
        values = np.concatenate(self._hosts)
        for rows, starts, copy, done in self._copies:
            if done is not None:
                done.synchronize()
            values[rows] = torch_kernel.combine(copy.numpy(), starts)
        for row, repeats, implicit_zeros, eps in self._unstored:
            _add_unstored(values[row], repeats, implicit_zeros, eps)
        return values


def _add_unstored(row: np.ndarray, repeats: int, implicit_zeros: int, eps: float) -> None:
    row[records.NORM] *= np.sqrt(repeats)
    row[[records.NANS, records.INFS, records.NUMEL]] *= repeats
    if implicit_zeros:
        both = np.zeros((2, len(records.STATS)))
        both[0, : records.CHECKSUM] = row[: records.CHECKSUM]
        both[1, [records.ZEROS, records.NUMEL]] = eps > 0, implicit_zeros
        pooled, _ = records.pool_stats(both, np.ones(both.shape, bool), np.array([0]))
        row[: records.CHECKSUM] = pooled[0, : records.CHECKSUM]


def _kernel() -> Any:
    return cpu.load_kernel()[0]


def _number(scale: torch.Tensor | None) -> float:
    if scale is None:
        return 1.0
    with unintercepted():
        return float(scale)
