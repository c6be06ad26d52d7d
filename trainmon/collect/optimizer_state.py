"""Reads each tensor of optimizer state after the update, under the optimizer's name for it."""

import re
from collections import defaultdict
from functools import lru_cache

import torch

from trainmon import records
from trainmon.collect.clock import Clock, Collector
from trainmon.collect.pieces import tensors_of
from trainmon.collect.roster import Roster, Weight
from trainmon.collect.spread import Spread
from trainmon.engines.engine import Stepper, states_of
from trainmon.engines.placement import Piece

# Needed only for a 0-d parameter, whose moments look just like its counters.
_COUNTERS = ("step", "mu_product", "eta", "mu")
_NOT_PER_ELEMENT = "it belongs to many parameters laid flat, and cannot be cut into theirs"


class OptimizerStateCollector(Collector):
    part = "optimizer state"

    def __init__(self, clock: Clock, roster: Roster, spread: Spread) -> None:
        self._clock = clock
        self._roster = roster
        self._spread = spread

    def after_update(self, optimizer: Stepper) -> None:
        found: dict[object, dict[Weight, Piece]] = defaultdict(dict)
        states = states_of(optimizer)
        for weight in self._roster.weights_of(optimizer):
            holding = weight.holding
            state = states.get(holding.master) if weight.is_target else None
            for key, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and (value.ndim or not (key in _COUNTERS or weight.parameter.ndim)):
                    if (piece := holding.share_of(value)) is not None:
                        found[key][weight] = piece
                    elif holding.master is not None and holding.master_weight() is not None:
                        self._clock.faults.not_observed(_NOT_PER_ELEMENT, _kind_of(key))
        sheet = self._clock.draft.new_sheet()
        series = [weight.series[kind] for key, pieces in found.items() for kind in [_kind_of(key)] for weight in pieces]
        sheet.add_many(series, sheet.table.read_many([tensor for own in found.values() for tensor in tensors_of(own)]))
        for key, pieces in found.items():
            self._spread.note(_kind_of(key), pieces)


@lru_cache(maxsize=256)
def _kind_of(key: object) -> str:
    """A kind is part of a file name."""
    kind = re.sub(r"\W", "_", str(key), flags=re.ASCII)[:64]
    return f"state_{kind}" if kind in records.FIXED_KINDS or not kind else kind
