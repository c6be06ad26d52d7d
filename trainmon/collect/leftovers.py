"""Finds gradients that an optimizer has used and that nothing cleared before its next step."""

import torch

from trainmon.collect import pieces
from trainmon.collect.draft import CARRIED, Sheet
from trainmon.collect.roster import Weight
from trainmon.engines.autograd import version_of
from trainmon.stats.table import StatTable


class Leftovers:
    """A gradient is cleared if it is None or has a new version when any backward begins.

    Zeroing through `.data` leaves no such trace, so what remains is read each time, and its least norm tells.
    """

    def __init__(self) -> None:
        self._uncleared: list[Weight] = []
        # None for as long as the loop has always set gradients to None.
        self._versions: dict[Weight, int | None] | None = None
        self._readings: dict[Weight, list[tuple[StatTable, int]]] = {}

    def look(self, table: StatTable, passed_over: torch.Tensor | None) -> None:
        """When a backward begins."""
        there = [w for w in self._uncleared if w.parameter.grad is not None and w.parameter is not passed_over]
        if there:
            versions = self._versions = self._versions or {}
            there = [weight for weight in there if weight not in versions or versions[weight] == _version(weight)]
            found = pieces.pieces_of((weight for weight in there if weight.is_target), pieces.LOCAL_GRADIENT)
            rows = table.read_many(pieces.tensors_of(found)).rows if found else ()
            for weight, row in zip(found, rows, strict=True):
                self._readings.setdefault(weight, []).append((table, row))
        self._uncleared = there

    def note_versions(self) -> None:
        if self._versions is not None:
            self._versions.update({weight: _version(weight) for weight in self._uncleared})

    def lose_track(self) -> None:
        """Steps that are not observed follow."""
        self._versions = None

    def settle(self, held: list[Weight]) -> list[Sheet]:
        """After an optimizer's step: the readings of what it has used a second time."""
        sheets: dict[StatTable, Sheet] = {}
        uncleared = set(self._uncleared)
        for weight in reversed(held) if self._readings else ():
            readings = self._readings.pop(weight, ())
            for table, row in readings if weight in uncleared else ():
                sheets.setdefault(table, Sheet(table)).add(weight.series[CARRIED], row, None, "")
        self._uncleared = list(dict.fromkeys([*self._uncleared, *held])) if uncleared else held
        self.note_versions()
        return list(sheets.values())


def _version(weight: Weight) -> int | None:
    gradient = weight.parameter.grad
    return None if gradient is None else version_of(gradient)
