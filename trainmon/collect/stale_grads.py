"""This module finds gradients that an optimizer has used and that nothing cleared before its next step."""

from collections.abc import Container

import torch

from trainmon.collect import shards
from trainmon.collect.buffers import CARRIED, RowBuffer
from trainmon.collect.model_index import ModelIndex, ParamInfo
from trainmon.engines.autograd import version_of
from trainmon.stats.table import StatTable


class StaleGradTracker:
    """A `StaleGradTracker` follows each used gradient until the loop clears it.

    A gradient counts as cleared if it is None or has a new version when any backward begins. Zeroing through `.data`
    changes no version, so the remaining gradients are read at each backward, and their smallest norm decides.
    """

    def __init__(self, index: ModelIndex) -> None:
        self._index = index
        self.uncleared: dict[ParamInfo, None] = {}
        # The versions are None for as long as the loop has always set its gradients to None.
        self._versions: dict[ParamInfo, int | None] | None = None
        self._readings: dict[ParamInfo, list[tuple[StatTable, int]]] = {}

    def look(self, table: StatTable, passed_over: torch.Tensor | None) -> None:
        """Read the gradients that are still uncleared as a backward begins, except that of `passed_over`."""
        there = [w for w in shards.with_gradient(self.uncleared) if w.parameter is not passed_over]
        if there:
            versions = self._versions = self._versions or {}
            there = [param for param in there if param not in versions or versions[param] == _version(param)]
            found = shards.fetch_shards(self._index, self._index.targets_among(there), shards.LOCAL_GRADIENT)
            row_numbers = table.read_many(found.tensors).rows if found.params else ()
            for param, row in zip(found.params, row_numbers, strict=True):
                self._readings.setdefault(param, []).append((table, row))
        self.uncleared = dict.fromkeys(there)

    def note_versions(self) -> None:
        if self._versions is not None:
            self._versions.update({param: _version(param) for param in self.uncleared})

    def lose_track(self) -> None:
        """Forget the gradients' versions, because unobserved steps follow."""
        self._versions = None

    def finalize(self, held: list[ParamInfo], added_to: Container[ParamInfo]) -> list[RowBuffer]:
        """Return the readings of the gradients that an optimizer has just used again. `held` lists its parameters.

        Only those count that a backward has `added_to`, since a loop that assigns a gradient replaces the old one.
        """
        row_buffers: dict[StatTable, RowBuffer] = {}
        for param in reversed(held) if self._readings else ():
            readings = self._readings.pop(param, ())
            for table, row in readings if param in self.uncleared and param in added_to else ():
                row_buffers.setdefault(table, RowBuffer(table)).add(param.series[CARRIED], row, None, "")
        self.uncleared.update(dict.fromkeys(held))
        self.note_versions()
        return list(row_buffers.values())


def _version(param: ParamInfo) -> int | None:
    gradient = param.parameter.grad
    return None if gradient is None else version_of(gradient)
