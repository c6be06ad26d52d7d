"""Reads the weights before and after each update, and the change between."""

import torch

from trainmon import records
from trainmon.collect import pieces
from trainmon.collect.clock import Clock, Collector
from trainmon.collect.draft import Draft
from trainmon.collect.roster import Roster, Weight
from trainmon.collect.spread import Spread
from trainmon.engines.engine import Stepper
from trainmon.stats.table import Samples


class ParameterCollector(Collector):
    part = "parameters"

    def __init__(self, clock: Clock, roster: Roster, spread: Spread) -> None:
        self._clock = clock
        self._roster = roster
        self._spread = spread
        # The trained weights; those that this rank steps; their samples.
        self._before: dict[Stepper, tuple[list[Weight], list[Weight], Samples]] = {}
        self._read_before: set[Weight] = set()

    def before_update(self, optimizer: Stepper) -> None:
        weights = _readable(self._roster.weights_of(optimizer))
        self._read(records.PARAM_ORIGIN, weights)
        self._read_before.update(weights)
        trained = [weight for weight in weights if weight.parameter.requires_grad or weight.parameter.grad is not None]
        masters = pieces.pieces_of(trained, pieces.MASTER)
        self._before[optimizer] = trained, list(masters), Samples(pieces.tensors_of(masters))

    def after_update(self, optimizer: Stepper) -> None:
        if optimizer not in self._before:
            return
        trained, stepped, samples = self._before.pop(optimizer)
        self._read(records.PARAM_UPDATED, trained)
        sheet, masters = self._clock.draft.new_sheet(), pieces.pieces_of(stepped, pieces.MASTER)
        if len(masters) == len(stepped):
            changes = sheet.table.read_changes(samples, pieces.tensors_of(masters))
            sheet.add_many([weight.series[records.UPDATE] for weight in stepped], changes)
            self._spread.note(records.UPDATE, masters)

    def split_step(self, draft: Draft) -> None:
        self.end_step(draft, is_last=False)

    def end_step(self, draft: Draft, is_last: bool) -> None:
        # Frozen weights, and those of a step that died, can be the cause of a fault too.
        if self._clock.has_work:
            changed_by_hand = not self._roster.stack.optimizers and not is_last
            rest = _readable([weight for weight in self._roster.weights if weight not in self._read_before])
            self._read(records.PARAM_UPDATED if changed_by_hand else records.PARAM_ORIGIN, rest)
        self._read_before.clear()
        self._before.clear()

    def _read(self, kind: str, weights: list[Weight]) -> None:
        found = pieces.pieces_of(weights, pieces.WEIGHT if kind == records.PARAM_ORIGIN else pieces.UPDATED_WEIGHT)
        pieces.add_pieces(self._clock.draft.new_sheet(), self._spread, kind, found, checksum=True)


def _readable(weights: list[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.is_target and not torch.nn.parameter.is_lazy(weight.parameter)]
