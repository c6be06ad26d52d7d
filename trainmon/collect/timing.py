"""Times the phases of a step. Each moment counts for the innermost phase only, so they add up to the step's time."""

import itertools
import threading
from functools import partial
from typing import Any

import torch

from trainmon import records
from trainmon.collect.clock import Clock, Collector
from trainmon.collect.draft import Draft
from trainmon.collect.roster import Roster
from trainmon.engines.autograd import in_backward
from trainmon.engines.distributed import is_distributed
from trainmon.engines.tap import TAP
from trainmon.records import Series
from trainmon.stats.streams import Stopwatch

_SET_UP = "set-up"


class TimingCollector(Collector):
    part = "timing"

    def __init__(self, clock: Clock, roster: Roster) -> None:
        self._clock = clock
        self._watch = Stopwatch(next((weight.parameter.device for weight in roster.weights), torch.device("cpu")))
        self._thread = threading.current_thread()
        self._start(records.BETWEEN_STEPS if clock.has_ended_a_step else _SET_UP)
        clock.mark = clock.faults.guard(self.part, self._mark)
        self.on_call = self.on_wait = partial(self._communicate, True)
        self.on_return = self.on_waited = partial(self._communicate, False)
        if is_distributed():
            TAP.listen(self)

    def _start(self, phase: str) -> None:
        self._open = [phase]
        self._stamps = [(phase, self._watch.stamp())]

    def set_observing(self, is_observing: bool) -> None:
        if is_observing and self._clock.has_ended_a_step:
            self._start(records.BETWEEN_STEPS)

    def on_issued(self, exchange: object) -> None: ...

    def _communicate(self, is_entering: bool, *_: Any) -> None:
        if threading.current_thread() is self._thread or in_backward():
            self._clock.mark(records.COMMUNICATION, is_entering)

    def _mark(self, phase: str, is_entering: bool) -> None:
        if not self._clock.observing:
            return
        if is_entering:
            if phase != records.COMMUNICATION:
                self._open[0] = records.OTHER
            self._open.append(phase)
        elif phase in self._open:
            del self._open[self._open.index(phase) :]  # with any that an exception left open
        self._stamps.append((self._open[-1], self._watch.stamp()))

    def split_step(self, draft: Draft) -> None:
        self.end_step(draft, is_last=False)

    def end_step(self, draft: Draft, is_last: bool) -> None:
        spans: dict[str, list[tuple[Any, Any]]] = {}
        for (phase, start), (_, end) in itertools.pairwise([*self._stamps, ("", self._watch.stamp())]):
            spans.setdefault(phase, []).append((start, end))
        spans.pop(_SET_UP, None)
        sheet = draft.new_sheet()
        for phase in (phase for phase in records.PHASES if phase in spans and not is_last):
            row = sheet.table.reserve(1)
            sheet.table.promised[row] = partial(self._watch.seconds, spans[phase])
            sheet.add(Series(records.TIMING, phase), row, (), None)

    def detach(self) -> None:
        self._clock.mark = lambda *_: None
        TAP.stop_listening(self)
