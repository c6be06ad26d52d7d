"""Reads the weights before and after each update, and the change between."""

import torch

from trainmon import records
from trainmon.collect.clock import Clock, Collector
from trainmon.collect.draft import Draft
from trainmon.collect.roster import Roster, Weight
from trainmon.stats.table import Samples


class ParameterCollector(Collector):
    part = "parameters"

    def __init__(self, clock: Clock, roster: Roster, optimizers: list[torch.optim.Optimizer]) -> None:
        self._clock = clock
        self._roster = roster
        self._optimizers = optimizers
        self._before: dict[torch.optim.Optimizer, tuple[list[Weight], Samples]] = {}
        self._read_before: set[Weight] = set()

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        weights = _readable(self._roster.weights_of(optimizer))
        self._read(records.PARAM_ORIGIN, weights)
        self._read_before.update(weights)
        trained = [weight for weight in weights if weight.parameter.requires_grad or weight.parameter.grad is not None]
        self._before[optimizer] = trained, Samples([weight.parameter for weight in trained])

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._before:
            return
        weights, samples = self._before.pop(optimizer)
        self._read(records.PARAM_UPDATED, weights)
        sheet = self._clock.draft.new_sheet()
        changes = sheet.table.read_changes(samples, [weight.parameter for weight in weights])
        sheet.add_many([weight.series[records.UPDATE] for weight in weights], changes)

    def split_step(self, draft: Draft) -> None:
        self.end_step(draft, is_last=False)

    def end_step(self, draft: Draft, is_last: bool) -> None:
        # Frozen weights, and those of a step that died, can be the cause of a fault too.
        if self._clock.has_work:
            changed_by_hand = not self._optimizers and not is_last
            rest = _readable([weight for weight in self._roster.weights if weight not in self._read_before])
            self._read(records.PARAM_UPDATED if changed_by_hand else records.PARAM_ORIGIN, rest)
        self._read_before.clear()
        self._before.clear()

    def _read(self, kind: str, weights: list[Weight]) -> None:
        sheet = self._clock.draft.new_sheet()
        readings = sheet.table.read_many([weight.parameter for weight in weights], checksum=True)
        sheet.add_many([weight.series[kind] for weight in weights], readings)


def _readable(weights: list[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.is_target and not torch.nn.parameter.is_lazy(weight.parameter)]
