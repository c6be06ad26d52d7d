"""This module times the phases of a step."""

import itertools
import threading
from collections.abc import Callable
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
# A long evaluation makes stamps without end, so all but this many are added up once the device has passed them.
KEPT_STAMPS = 1024


class PhaseTimer(Collector):
    """A `PhaseTimer` counts time for the innermost phase only, so the phases add up to the step's time."""

    def __init__(self, context: CollectorContext, device: torch.device) -> None:
        super().__init__(context)
        self._watch = Stopwatch(device)
        self._start(records.BETWEEN_STEPS if self._steps.has_ended_a_step else _SET_UP)

    def _start(self, phase: str) -> None:
        self._open = [phase]
        self._stamps = [(phase, self._watch.stamp())]
        self._earlier: dict[str, float] = {}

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
        if len(self._stamps) % (2 * KEPT_STAMPS) == 0 and self._watch.has_passed(self._stamps[-KEPT_STAMPS][1]):
            totals = self._totals(self._stamps[: 1 - KEPT_STAMPS])
            self._earlier = {name: total() for name, total in totals.items()}
            del self._stamps[:-KEPT_STAMPS]

    def _totals(self, stamps: list[tuple[str, Any]]) -> dict[str, Callable[[], float]]:
        """Return for each phase a function that gives its seconds, from the step's start to the last of `stamps`."""
        spans: dict[str, list[tuple[Any, Any]]] = {phase: [] for phase in self._earlier}
        for (phase, start), (_, stop) in itertools.pairwise(stamps):
            spans.setdefault(phase, []).append((start, stop))
        spans.pop(_SET_UP, None)
        return {phase: partial(self._watch.seconds, own, self._earlier.get(phase, 0.0)) for phase, own in spans.items()}

    def _totals_so_far(self) -> dict[str, Callable[[], float]]:
        return self._totals([*self._stamps, ("", self._watch.stamp())])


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
        totals, rows = self._totals_so_far(), buffer.new_rows()
        for phase in (phase for phase in records.PHASES if phase in totals and end is not StepEnd.CLOSING):
            row = rows.table.reserve(1)
            rows.table.promised[row] = totals[phase]
            rows.add(Series(kinds.TIMING, phase), row, (), None)

    def detach(self) -> None:
        INTERCEPTOR.stop_listening(self)
