"""This module reads the inputs of collective and point-to-point calls, and their outputs once training waits."""

import contextlib
import os
import threading
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from typing import Any

import torch

from trainmon.collect.buffers import RowBuffer, StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import Backward, StepEnd
from trainmon.collect.step_tracker import StepState
from trainmon.engines.autograd import in_backward, shape_of, version_of
from trainmon.engines.call_stack import Caller, callers, is_autograd_entry
from trainmon.engines.collective_ops import SEND
from trainmon.engines.cuda_graphs import is_warming_up
from trainmon.engines.interceptor import INTERCEPTOR, CollectiveCall
from trainmon.schema import kinds
from trainmon.schema.errors import logger
from trainmon.schema.records import Series
from trainmon.stats import streams
from trainmon.stats.table import StatTable
from trainmon.stats.views import PLAIN_TYPES
from trainmon.utils.patterns import Regex

_OURS = str(PurePath(__file__).parents[1]) + os.sep
_LIBRARIES = (_OURS, torch.__path__[0] + os.sep, contextlib.__file__)
# An evaluation or a generation makes calls without end, so only this many are recorded until training's phase changes.
MAX_IN_A_ROW = 4096


@dataclass(eq=False)
class _Call:
    """A `_Call` is a collective whose outputs have yet to be read.

    `versions` and `addresses` describe the outputs, and are set once the collective has been issued.
    """

    collective: CollectiveCall
    step: int
    number: int
    labels: dict[str, Any]
    # DDP's reducer waits in C++, where no hook sees it, but has done so by the end of the backward.
    ends_with_backward: bool
    versions: list[int | None] | None = None
    addresses: frozenset[int] = frozenset()


class CollectiveCollector(Collector):
    """The `CollectiveCollector` records the tensors of each intercepted collective, with its group and call site."""

    component = "collectives"
    needs_full_steps = True

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        settings = self._config.msprobe.cc_distribution
        self._wants_inputs = settings.cc_pre_hook or not settings.enable
        self._code_lines = [Regex(pattern) for pattern in settings.cc_codeline]
        self._logged: set[tuple[str, ...]] | None = set() if settings.cc_log_only else None
        # A communication hook may issue a collective from one of the backend's threads.
        self._lock = threading.RLock()
        self._running: dict[CollectiveCall, _Call] = {}
        self._sequences: Counter[str] = Counter()
        self._num_in_a_row = 0
        self._new_rows()
        guard = self._errors.hook
        self.on_call, self.on_issued = guard(self.component, self._on_call), guard(self.component, self._on_issued)
        self.on_waited = guard(self.component, self._on_waited)
        INTERCEPTOR.listen(self)
        if not INTERCEPTOR.sees_all:
            reason = "this torch lets only calls from Python be seen"
            self._errors.not_observed(reason, "the collectives of DDP, DTensor and compiled code")

    def _new_rows(self) -> None:
        self._rows = RowBuffer(StatTable(self._config.eps))
        self._calls: Counter[str] = Counter()

    def _number(self, op: str) -> int:
        self._calls[op] += 1
        return self._calls[op] - 1

    def on_phase(self, phase: str, is_entering: bool) -> None:
        self._num_in_a_row = 0

    def _on_call(self, collective: CollectiveCall) -> None:
        with self._lock:
            sequence = self._sequences[collective.group]
            self._sequences[collective.group] += 1
            if self._steps.state is StepState.DRY_RUN:  # Asking whether a call has finished would spoil a capture.
                return
            self._read_before_reuse(collective)
            if not self._steps.is_full:
                return
            if self._num_in_a_row >= MAX_IN_A_ROW:
                reason = f"over {MAX_IN_A_ROW} came in a row, as in an evaluation, so the rest of those are left out"
                self._errors.not_observed(reason, "some collectives")
                return
            if is_warming_up(frames := callers()):
                self._errors.not_observed("a CUDA graph replays them", "the collectives of compiled code")
                return
            if self._code_lines and not any(line.search(_place(f)) for line in self._code_lines for f in frames):
                return
            own = [frame for frame in frames if not frame.file.startswith(_LIBRARIES)]
            if self._logged is not None:
                self._log_once(self._logged, collective.op, own)
                return
            self._num_in_a_row += 1
            moved = collective.inputs or collective.outputs
            labels = {
                "op": collective.op,
                "group": collective.group,
                "sequence": sequence,
                "bytes": sum(tensor.numel() * tensor.element_size() for tensor in moved),
                "site": _site(own[0].file, own[0].line) if own else "autograd",
            }
            step, number = self._steps.buffer.step, self._number(collective.op)
            ends_with_backward = _is_from_autograd(frames) or (in_backward() and self._setup.has_communication_hook)
            self._running[collective] = call = _Call(collective, step, number, labels, ends_with_backward)
            if not moved:
                self._read(call, "output", [torch.empty(0)])
            elif self._wants_inputs or collective.op == SEND:
                self._read(call, "input", collective.inputs)

    def _on_issued(self, collective: CollectiveCall) -> None:
        with self._lock:
            call = self._running.get(collective)
            if call is None:
                return
            call.versions = list(map(version_of, collective.outputs))
            call.addresses = frozenset(map(_address, collective.outputs))
            if collective.work is None or not collective.outputs:
                self._finish(call)

    def on_return(self) -> None: ...

    def on_wait(self) -> None: ...

    def _on_waited(self, what: Any) -> None:
        address = _address(what) if isinstance(what, torch.Tensor) and self._running else None
        with self._lock:
            for call in self._issued() if what is not None else ():
                if call.collective.work is what or address in call.addresses:
                    self._finish(call)

    def _issued(self) -> list[_Call]:
        return [call for call in self._running.values() if call.versions is not None]

    def _read_unawaited(self, is_after_backward: bool) -> None:
        for call in self._issued():
            if is_after_backward if call.ends_with_backward else call.collective.has_finished():
                self._finish_if_unchanged(call)

    def _read_before_reuse(self, collective: CollectiveCall) -> None:
        """Read or give up the results that `collective` will overwrite, since a collective changes no version."""
        targets = set(map(_address, collective.outputs))
        for call in self._issued():
            is_overwritten = not targets.isdisjoint(call.addresses)
            if is_overwritten and not (call.collective.has_finished() and self._finish_if_unchanged(call)):
                self._give_up(call)

    def _finish_if_unchanged(self, call: _Call) -> bool:
        is_unchanged = call.versions == list(map(version_of, call.collective.outputs))
        if is_unchanged:
            streams.keep_for_current(call.collective.outputs)
            self._finish(call)
        return is_unchanged

    def _finish(self, call: _Call) -> None:
        del self._running[call.collective]
        if self._steps.is_full:
            if call.step != self._steps.buffer.step:
                call.number = self._number(call.collective.op)
            self._read(call, "output", call.collective.outputs)

    def _give_up(self, call: _Call) -> None:
        del self._running[call.collective]
        reason = "training did not wait for it with wait(), or changed it first"
        self._errors.not_observed(reason, f"the result of {call.collective.op} at {call.labels['site']}")

    def _read(self, call: _Call, side: str, tensors: list[torch.Tensor]) -> None:
        key = Series(kinds.COLLECTIVES, f"{call.collective.op}.{side}", call=call.number)
        if tensors:
            readings = self._rows.table.read_many(tensors, checksum=True)
            shape = shape_of(tensors[0]) if len(tensors) == 1 else (sum(tensor.numel() for tensor in tensors),)
            self._rows.add_many([key] * len(tensors), readings._replace(shapes=[shape] * len(tensors)))
            self._rows.labels[key] = call.labels

    @staticmethod
    def _log_once(logged: set[tuple[str, ...]], op: str, frames: list[Caller]) -> None:
        stack = tuple(f"{_place(frame)} {frame.function}" for frame in reversed(frames))
        if (op, *stack) not in logged:
            logged.add((op, *stack))
            logger.warning("trainmon: %s is called from:\n  %s", op, "\n  ".join(stack or ["autograd"]))

    def end_reduction(self, backward: Backward) -> None:
        with self._lock:
            self._read_unawaited(is_after_backward=True)

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        with self._lock:
            self._read_unawaited(is_after_backward=False)
            for call in self._issued():
                if call.step < buffer.step:
                    self._give_up(call)
            buffer.row_buffers.append(self._rows)
            self._new_rows()

    def set_observing(self, is_observing: bool) -> None:
        if not is_observing:
            with self._lock:
                self._running.clear()

    def detach(self) -> None:
        INTERCEPTOR.stop_listening(self)


def _address(tensor: torch.Tensor) -> int:
    """Return the tensor's data pointer or, for a tensor without one, a negative number that no other tensor has."""
    is_stored = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and tensor.numel()
    return tensor.data_ptr() if is_stored else -id(tensor)


def _is_from_autograd(frames: list[Caller]) -> bool:
    caller = next((frame for frame in frames if not frame.file.startswith(_OURS)), None)
    return caller is None or is_autograd_entry(caller.function)


def _place(frame: Caller) -> str:
    return f"{frame.file}[{frame.line}]"


@lru_cache(maxsize=1024)
def _site(file: str, line: int) -> str:
    return f"{'/'.join(PurePath(file).parts[-2:])}[{line}]"
