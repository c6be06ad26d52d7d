"""The `rank_outlier` rule: one rank's local gradients depart from its peers'. docs/rules.md gives the formula."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from trainmon import records
from trainmon.detect.across.comparison import Comparison, Departure, Ranks
from trainmon.detect.across.peers import of_peers
from trainmon.detect.episodes import MAX_CHAIN
from trainmon.detect.order import Phase
from trainmon.records import Series
from trainmon.store.gather import Gathered, changes
from trainmon.validation import Number, Settings

RATE, PEAK_RATE, OVER_PEAK = 0.1, 0.005, 0.5
# A gradient that is this much smaller than the rank's largest is rounding noise, as a key bias's is.
NEGLIGIBLE = 1e-4
# Columns of a tensor's history, in logarithms. A spread of zero means that there is none yet.
LEVEL, SPREAD, PEAK = range(3)


class RankOutlier(Comparison):
    name = "rank_outlier"
    severity = "warning"
    kinds = (records.GRAD_UNREDUCED,)
    advice: ClassVar = {
        "": "Look at that rank's batch and its loss. If it is the same rank each time, whatever its data, move it to "
        "another device: its hardware may be faulty."
    }

    class Args(Settings):
        ratio: Annotated[Number, Field(gt=1)] = 5.0
        sigmas: Annotated[Number, Field(ge=0)] = 6.0

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        self._history = np.zeros((0, 3))

    def compare(self, ranks: Ranks) -> None:
        found = ranks.gather(self.name, records.GRAD_UNREDUCED, [records.NORM, records.NUMEL])
        if found is None:
            return
        self._history = np.pad(self._history, ((0, len(ranks.gatherer.parts.keys) - len(self._history)), (0, 0)))
        for rows in np.split(np.arange(len(found)), np.flatnonzero(changes(found.step))[1:]):
            step = found.take(rows)
            norm = step.values[:, 0]
            step = step.take(np.flatnonzero((norm > 0) & (norm < np.inf)))
            starts = np.flatnonzero(changes(step.part))
            if len(starts) < len(step):
                self.has_compared = True
                self._judge(ranks, step, starts)

    def _judge(self, ranks: Ranks, found: Gathered, starts: np.ndarray) -> None:
        level, past = np.log(found.values[:, 0]), self._history[found.part]
        usual, spread_now = of_peers(level, starts)
        gap, counts = level - usual, np.diff(starts, append=len(level))
        # Few elements make a noisy norm.
        spread = np.where(past[:, SPREAD] > 0, past[:, SPREAD], 0.25 + found.values[:, 1] ** -0.5)
        least = math.log(self.args.ratio)
        limit = np.maximum(
            self.args.sigmas * np.maximum(spread, spread_now), np.maximum(least, past[:, PEAK] + OVER_PEAK * least)
        )
        matters = np.maximum(level, usual) > np.minimum(level, usual).max() + math.log(NEGLIGIBLE)
        apart = matters & (np.abs(gap) > limit)
        # Of a pair, the one to blame is further from the tensor's past, or else the larger.
        is_further = np.where(
            past[:, SPREAD] > 0, np.abs(level - past[:, LEVEL]) > np.abs(usual - past[:, LEVEL]), gap > 0
        )
        flagged = apart & (is_further | (np.repeat(counts, counts) > 2))
        # A single small gradient is usual, as for an expert that got few tokens; most of a rank's are not.
        ranks_count = len(ranks.sharding.folders)
        low, total = (np.bincount(found.folder, weights, ranks_count) for weights in (flagged & (gap < 0), matters))
        flagged &= (gap > 0) | (2 * low > total)[found.folder]

        calm, tensors = np.add.reduceat(apart, starts) == 0, found.part[starts]
        learnt = np.stack(
            [
                np.add.reduceat(level, starts) / counts,
                np.sqrt((1 - RATE) * spread[starts] ** 2 + RATE * np.add.reduceat(gap**2, starts) / counts),
                np.maximum((1 - PEAK_RATE) * past[starts, PEAK], np.maximum.reduceat(np.abs(gap), starts)),
            ],
            axis=1,
        )
        self._history[tensors[calm]] = learnt[calm]
        for index in np.unique(found.folder[flagged]).tolist():
            rows = np.flatnonzero(flagged & (found.folder == index))
            rows = rows[np.argsort(found.seq[rows], kind="stable")]
            self._report(ranks, found.take(rows), np.exp(usual[rows]), int(total[index]))

    def _report(self, ranks: Ranks, found: Gathered, usual: np.ndarray, total: int) -> None:
        folder, departures = ranks.sharding.folders[found.folder[0]], []
        for row in range(min(len(found), MAX_CHAIN)):
            part = ranks.gatherer.parts.keys[found.part[row]]
            where = folder, int(found.step[row]), Series(records.GRAD_UNREDUCED, part.name, part.vpp_stage)
            norms = float(found.values[row, 0]), float(usual[row])
            departures.append(Departure(*where, Phase.WEIGHT_GRADIENT, int(found.seq[row]), "norm", *norms))
        first = departures[0]
        message = (
            f"the gradient of {first.series.name} has norm {first.value:.4g} on rank {folder.rank}, where its "
            f"peers have about {first.expected:.4g}. {len(found):,} of that rank's {total:,} gradients depart before "
            "the reduction."
        )
        self.report(folder.rank, departures, message, self.patience * folder.step_interval, len(found))
