"""Reads each tensor of optimizer state after the update, under the optimizer's name for it."""

import re
from functools import lru_cache

import torch

from trainmon import records
from trainmon.collect.clock import Clock, Collector
from trainmon.collect.roster import Roster

# Needed only for a 0-d parameter, whose moments look just like its counters.
_COUNTERS = ("step", "mu_product", "eta", "mu")


class OptimizerStateCollector(Collector):
    part = "optimizer state"

    def __init__(self, clock: Clock, roster: Roster) -> None:
        self._clock = clock
        self._roster = roster

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        series, tensors, states = [], [], optimizer.state
        for weight in self._roster.weights_of(optimizer):
            # `state` is a defaultdict: indexing it would add entries to the user's checkpoints.
            state = states.get(weight.parameter) if weight.is_target else None
            for key, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and (value.ndim or not (key in _COUNTERS or weight.parameter.ndim)):
                    series.append(weight.series[_kind_of(key)])
                    tensors.append(value)
        sheet = self._clock.draft.new_sheet()
        sheet.add_many(series, sheet.table.read_many(tensors))


@lru_cache(maxsize=256)
def _kind_of(key: object) -> str:
    """A kind is part of a file name."""
    kind = re.sub(r"\W", "_", str(key), flags=re.ASCII)[:64]
    return f"state_{kind}" if kind in records.FIXED_KINDS or not kind else kind
