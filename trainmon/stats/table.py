"""This module provides the statistics table, in which the kernel of a tensor's device fills one row per read."""

import contextlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from trainmon.engines.autograd import unintercepted, version_of
from trainmon.stats import streams, torch_kernel
from trainmon.stats.batching import MAX_BYTES, Batch, Sites, Waiting
from trainmon.stats.kernel import COUNT, INDEX, Kernel, Scale, Strided
from trainmon.stats.launch_plan import LaunchPlan, Place, kernel_for, locate, locate_strided, plan_for
from trainmon.stats.results import ResultRows, row_of
from trainmon.stats.views import SAMPLE_SIZE, StoredElements, memory_axes, stored_elements
from trainmon.utils.signal_handlers import SuppressOwn, raise_if_from_handler


class Readings(NamedTuple):
    """`Readings` lists the row, shape and dtype of each tensor in a list that was read."""

    rows: Sequence[int]
    shapes: Sequence[Any]
    dtypes: Sequence[Any]


class Samples:
    """`Samples` keeps the elements at fixed positions of each tensor in a list, to measure their change later."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        plan = plan_for(tensors)
        self.by_kernel: dict[Kernel, tuple[np.ndarray, Any]] = {}
        self.by_ops: dict[Hashable, torch.Tensor] = {}
        for kernel, jobs in plan.jobs.items():
            with SuppressOwn(RuntimeError):  # The tensors' own rows report the reason.
                self.by_kernel.update({kernel: (jobs, kernel.sample(jobs))} if kernel else {})
        for key, alike in _to_sample_by_ops(tensors, plan).items():
            with SuppressOwn(RuntimeError), unintercepted():
                self.by_ops[key] = torch_kernel.sample(list(alike.values()))


class StatTable(ResultRows):
    """A `StatTable` reads tensors into rows of statistics.

    A `RuntimeError`, such as from an op that a device or dtype lacks, makes only the affected rows unobservable.
    """

    _batch: Batch | None = None

    def read(self, tensor: torch.Tensor, scale: Scale = None, sites: Sites | None = None, site: Hashable = None) -> int:
        """Read `tensor / scale`, and return its row. If `sites` trusts `site`, the read may wait until `launch`."""
        row = self.reserve(1)
        place = locate(tensor)
        if place is None:
            self._read_by_ops({row: self._read_unusual(tensor, scale, False, row)}, scale, False)
            return row
        kernel, address, count, code = place
        try:
            prefers_batches = kernel is None or kernel.prefers_batches
            if prefers_batches and sites and self._put_off(tensor, place, scale, row, sites, site):
                return row
            if kernel is None:
                self._read_by_ops({row: tensor}, scale, False)
            else:
                kernel.read(self, row, address, count, code, scale)
        except RuntimeError as reason:
            self._give_up([row], reason)
        return row

    def _put_off(
        self,
        tensor: torch.Tensor,
        place: Place,
        scale: Scale,
        row: int,
        sites: Sites,
        site: Hashable,
    ) -> bool:
        """Add `tensor` to the batch, and return whether that will fill `row`, and not only a row for a trial."""
        if sites.is_changing(site) or (size := tensor.nbytes) > MAX_BYTES // 2:
            return False
        kernel, stream, is_trusted = place[0], streams.current(tensor.device), sites.is_trusted(site)
        if self._batch is None or not self._batch.takes(kernel, stream, scale, size):
            self.launch()
            self._batch = Batch(kernel, stream, scale, sites)
        late = row if is_trusted else self.reserve(1)
        if not is_trusted:
            self.checks.append(partial(sites.note_trial, site, row, late))
        self._batch.waiting.append(Waiting(tensor, version_of(tensor), place[1:], late, site))
        self._batch.bytes += size
        return is_trusted

    def launch(self) -> None:
        """Read the tensors that wait. The row of one that has changed against all expectation is left out."""
        batch, self._batch = self._batch, None
        if batch is None:
            return
        jobs = []
        for one in batch.waiting:
            if one.is_intact:
                jobs.append((*one.place, one.row, 0, 0))
            else:
                batch.sites.note_change(one.site)
                self.unobservable[one.row] = "it was changed in place in one step, before it had been read"
        try:
            with batch.stream or contextlib.nullcontext():
                if batch.kernel is None:
                    self._read_by_ops(
                        {one.row: one.tensor for one in batch.waiting if one.is_intact}, batch.scale, False
                    )
                elif jobs:
                    batch.kernel.read_many(self, 0, np.array(jobs, np.int64), batch.scale, False)
        except RuntimeError as reason:
            self._give_up([one.row for one in batch.waiting], reason)

    def read_with_checksum(self, tensor: torch.Tensor) -> int:
        """Read a tensor whose shape may change at every step, for which `read_many` would keep making new plans."""
        row = self.reserve(1)
        self._read_by_ops({row: self._read_unusual(tensor, None, True, row)}, None, True)
        return row

    def read_many(self, tensors: Sequence[torch.Tensor], scale: Scale = None, checksum: bool = False) -> Readings:
        first, plan = self.reserve(len(tensors)), plan_for(tensors)
        left = {first + one: self._read_unusual(tensors[one], scale, checksum, first + one) for one in plan.unusual}
        for kernel, jobs in plan.jobs.items():
            try:
                if kernel is None:
                    left.update((first + index, tensors[index]) for index in jobs[:, INDEX].tolist())
                else:
                    kernel.read_many(self, first, jobs, scale, checksum)
            except RuntimeError as reason:
                self._give_up((first + jobs[:, INDEX]).tolist(), reason)
        self._read_by_ops(left, scale, checksum)
        return Readings(range(first, first + len(tensors)), plan.shapes, plan.dtypes)

    def put(self, number: float) -> int:
        """Add a row for a number that is already on the host, and return the row's index."""
        row = self.reserve(1)
        self.host[row] = row_of(number)
        return row

    def read_changes(self, before: Samples, tensors: Sequence[torch.Tensor]) -> Readings:
        """Read the change of each tensor's sample, relative to the norm of `before`.

        A row has no elements where that norm is zero or the tensor could not be sampled alike both times.
        """
        first, plan = self.reserve(len(tensors)), plan_for(tensors)
        for kernel, (old_jobs, old) in before.by_kernel.items():
            jobs = plan.jobs.get(kernel)
            # `np.array_equal` would swallow what a signal's handler raises within it.
            if jobs is not None and jobs[:, COUNT:].tobytes() == old_jobs[:, COUNT:].tobytes():
                try:
                    kernel.read_changes(self, first, jobs, old)
                except RuntimeError as reason:
                    self._give_up((first + jobs[:, INDEX]).tolist(), reason)
        for key, alike in _to_sample_by_ops(tensors, plan).items():
            if key in before.by_ops:
                with unintercepted():
                    partials = torch_kernel.measure_change(before.by_ops[key], list(alike.values()), self.eps)
                self.add_partials([first + index for index in alike], partials)
        shapes = [_SAMPLE_SHAPES[min(count, SAMPLE_SIZE)] for count in map(torch.Tensor.numel, tensors)]
        return Readings(range(first, first + len(tensors)), shapes, plan.dtypes)

    def _read_unusual(self, tensor: torch.Tensor, scale: Scale, checksum: bool, row: int) -> torch.Tensor | None:
        """Read a tensor that `locate` rejects. Return its elements if they are left to torch ops."""
        try:
            place = locate_strided(tensor)
            if place is not None and place[0].read_strided(self, row, place[1], scale, checksum):
                return None
            with unintercepted():
                elements, repeats, implicit_zeros = _readable_now(tensor)
                is_done = not elements.numel()
                if not is_done and (found := kernel_for(elements.device, elements.dtype)):
                    view = Strided(elements.data_ptr(), found[1], elements.shape, elements.stride())
                    is_done = found[0].read_strided(self, row, view, scale, checksum)
        except RuntimeError as reason:
            self._give_up([row], reason)
            return None
        if repeats > 1 or implicit_zeros:
            self.unstored.append((row, repeats, implicit_zeros))
        return None if is_done else elements

    def _read_by_ops(self, by_row: Mapping[int, torch.Tensor | None], scale: Scale, checksum: bool) -> None:
        for alike in _by_form(by_row):
            rows, tensors = list(alike), list(alike.values())
            try:
                streams.refuse_capture(tensors[0].device)
                with unintercepted():
                    for owners, partials in torch_kernel.measure(tensors, self.eps, scale, checksum):
                        self.add_partials([rows[owner] for owner in owners], partials)
            except RuntimeError as reason:
                self._give_up(rows, reason)

    def _give_up(self, rows: Iterable[int], reason: RuntimeError) -> None:
        raise_if_from_handler(reason)
        self.unobservable.update(dict.fromkeys(rows, str(reason).partition("\n")[0]))


_SAMPLE_SHAPES = [(size,) for size in range(SAMPLE_SIZE + 1)]


def _readable_now(tensor: torch.Tensor) -> StoredElements:
    streams.refuse_capture(tensor.device)
    return stored_elements(tensor)


def _by_form(tensors: Mapping[int, torch.Tensor | None]) -> list[dict[int, torch.Tensor]]:
    """Group `tensors` by device and dtype, each with its dimensions in memory order, as the kernels read them."""
    groups: dict[object, dict[int, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        if tensor is not None:
            if not tensor.is_contiguous():
                with unintercepted():
                    tensor = tensor.as_strided(*memory_axes(tensor.shape, tensor.stride()))
            groups.setdefault((tensor.device, tensor.dtype), {})[key] = tensor
    return list(groups.values())


def _to_sample_by_ops(tensors: Sequence[torch.Tensor], plan: LaunchPlan) -> dict[Hashable, dict[int, torch.Tensor]]:
    """Group the tensors that no kernel samples, under keys that match only if the samples can be compared."""
    left = {index: tensors[index] for index in plan.jobs[None][:, INDEX].tolist()} if None in plan.jobs else {}
    for index in plan.unusual:
        with SuppressOwn(RuntimeError), unintercepted():  # The tensor's own row reports the reason.
            if (elements := _readable_now(tensors[index]).elements).numel():
                left[index] = elements
    return {
        tuple((index, one.numel(), one.device) for index, one in alike.items()): alike
        for alike in _by_form(left)
        if not streams.is_capturing(next(iter(alike.values())).device)
    }
