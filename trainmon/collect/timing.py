"""This module times the phases of a step."""

import itertools
import threading
from functools import partial
from typing import Any

import torch

from trainmon.collect.buffers import StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import StepEnd
from trainmon.engines.autograd import in_backward
from trainmon.engines.distributed import is_distributed
from trainmon.engines.interceptor import INTERCEPTOR
from trainmon.schema import kinds, records
from trainmon.schema.records import Series
from trainmon.stats.streams import Stopwatch

_SET_UP = "set-up"


class PhaseTimer(Collector):
    """A `PhaseTimer` counts time for the innermost phase only, so the phases add up to the step's time."""

    def __init__(self, context: CollectorContext, device: torch.device) -> None:
        super().__init__(context)
        self._watch = Stopwatch(device)
        self._start(records.BETWEEN_STEPS if self._steps.has_ended_a_step else _SET_UP)

    def _start(self, phase: str) -> None:
        self._open = [phase]
        self._stamps = [(phase, self._watch.stamp())]

    def set_observing(self, is_observing: bool) -> None:
        if is_observing and self._steps.has_ended_a_step:
            self._start(records.BETWEEN_STEPS)

    def on_phase(self, phase: str, is_entering: bool) -> None:
        if not self._steps.observing:
            return
        if is_entering:
            if phase != records.COMMUNICATION:
                self._open[0] = records.OTHER
            self._open.append(phase)
        elif phase in self._open:
            del self._open[self._open.index(phase) :]  # An exception may have left inner phases open.
        self._stamps.append((self._open[-1], self._watch.stamp()))

    def _spans(self) -> dict[str, list[tuple[Any, Any]]]:
        """Return the (start, stop) stamps of each phase of the step, up to now."""
        spans: dict[str, list[tuple[Any, Any]]] = {}
        for (phase, start), (_, stop) in itertools.pairwise([*self._stamps, ("", self._watch.stamp())]):
            spans.setdefault(phase, []).append((start, stop))
        spans.pop(_SET_UP, None)
        return spans


class TimingCollector(PhaseTimer):
    """The `TimingCollector` records each phase's time on the model's device, with all communication as a phase."""

    component = "timing"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context, context.index.device)
        self._thread = threading.current_thread()
        self._mark = self._errors.guard(self.component, self.on_phase)
        self.on_call = self.on_wait = partial(self._communicate, True)
        self.on_return = self.on_waited = partial(self._communicate, False)
        if is_distributed():
            INTERCEPTOR.listen(self)

    def on_issued(self, collective: object) -> None: ...

    def _communicate(self, is_entering: bool, *_: Any) -> None:
        if threading.current_thread() is self._thread or in_backward():
            self._mark(records.COMMUNICATION, is_entering)

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        spans, rows = self._spans(), buffer.new_rows()
        for phase in (phase for phase in records.PHASES if phase in spans and end is not StepEnd.CLOSING):
            row = rows.table.reserve(1)
            rows.table.promised[row] = partial(self._watch.seconds, spans[phase])
            rows.add(Series(kinds.TIMING, phase), row, (), None)

    def detach(self) -> None:
        INTERCEPTOR.stop_listening(self)
