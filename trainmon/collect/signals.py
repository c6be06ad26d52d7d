"""Passes on to the clock what the engines' adapters report."""

from collections.abc import Callable

from torch import nn

from trainmon.collect.clock import Clock
from trainmon.collect.roster import Roster
from trainmon.collect.spread import Spread


class Signals:
    def __init__(self, clock: Clock, spread: Spread, roster: Callable[[], Roster]) -> None:
        self._clock = clock
        self._roster = roster
        self.on_handover = clock.faults.guard("gradients", lambda held: clock.tell("before_handover", held))
        self.on_reduced = clock.faults.guard("gradients", self._on_reduced)
        self.on_pipeline = clock.faults.guard("the pipeline's stages", spread.join_pipeline)
        self.rehearsal = clock.rehearsal

    def _on_reduced(self, module: nn.Module) -> None:
        if self._clock.observing:
            self._clock.tell("after_late_reduction", self._roster().weights_within(module))
