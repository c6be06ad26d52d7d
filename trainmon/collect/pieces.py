"""Reads this rank's pieces of many parameters, or of what belongs to them, in one call."""

from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter, methodcaller

import torch

from trainmon.collect.draft import Sheet
from trainmon.collect.roster import Weight
from trainmon.collect.spread import Spread
from trainmon.engines.holding import Holding
from trainmon.engines.placement import Piece
from trainmon.stats.kernel import Scale

Fetch = Callable[[Holding], Piece | None]

WEIGHT: Fetch = methodcaller("weight")
UPDATED_WEIGHT: Fetch = methodcaller("updated_weight")
MASTER: Fetch = methodcaller("master_weight")
LOCAL_GRADIENT: Fetch = methodcaller("local_gradient")
REDUCED_GRADIENT: Fetch = methodcaller("reduced_gradient")
CONSUMED_GRADIENT: Fetch = methodcaller("consumed_gradient")


def pieces_of(weights: Iterable[Weight], fetch: Fetch) -> dict[Weight, Piece]:
    return {weight: piece for weight in weights if (piece := fetch(weight.holding)) is not None}


def tensors_of(pieces: Mapping[Weight, Piece]) -> list[torch.Tensor]:
    return list(map(itemgetter(0), pieces.values()))


def add_pieces(
    sheet: Sheet, spread: Spread, kind: str, pieces: Mapping[Weight, Piece], scale: Scale = None, checksum: bool = False
) -> None:
    readings = sheet.table.read_many(tensors_of(pieces), scale, checksum)
    sheet.add_many([weight.series[kind] for weight in pieces], readings)
    spread.note(kind, pieces)
