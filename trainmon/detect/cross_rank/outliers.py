"""This module defines the `rank_outlier` rule. docs/rules.md gives the formula."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.cross_rank.peers import of_peers
from trainmon.detect.cross_rank.rule import CrossRankRule, RankFinding, RankWindow
from trainmon.schema import kinds, records
from trainmon.schema.findings import MAX_CHAIN
from trainmon.schema.kinds import Phase
from trainmon.schema.records import Series
from trainmon.schema.tables import Gathered, changes
from trainmon.schema.validation import Number, Settings

RATE, PEAK_RATE, OVER_PEAK = 0.1, 0.001, 1.5
# Tensors with fewer elements than this say little about how noisy a run is.
MIN_NUMEL = 64
# A gradient under this share of the step's largest is rounding noise, as that of an attention key's bias is.
NEGLIGIBLE = 1e-4
# These columns hold a tensor's history, in logarithms. A SPREAD of zero means that the tensor has no history yet.
LEVEL, SPREAD, PEAK = range(3)


class RankOutlier(CrossRankRule):
    """`RankOutlier` flags a rank whose gradient norms before the reduction are far from those of its peers."""

    name = "rank_outlier"
    reads = (kinds.GRAD_UNREDUCED,)
    advice: ClassVar = {
        "": "Look at that rank's batch and its loss. If it is the same rank each time, whatever its data, move it to "
        "another device: its hardware may be faulty."
    }

    class Args(Settings):
        """A norm must deviate by a factor of `ratio`, and by `sigmas` standard deviations of its logarithm."""

        ratio: Annotated[Number, Field(gt=1)] = 10.0
        sigmas: Annotated[Number, Field(ge=0)] = 6.0

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        self._history = np.zeros((0, 3))
        # This is the largest recent excess of any tensor. Small batches give all tensors the same heavy tails.
        self._peak = 0.0

    def compare(self, window: RankWindow) -> None:
        found = window.gather(self.name, kinds.GRAD_UNREDUCED, [records.NORM, records.NUMEL])
        if found is None:
            return
        self._history = np.pad(self._history, ((0, len(window.shards) - len(self._history)), (0, 0)))
        for rows in np.split(np.arange(len(found)), np.flatnonzero(changes(found.step))[1:]):
            step = found.take(rows)
            norm = step.values[:, 0]
            step = step.take(np.flatnonzero((norm > 0) & (norm < np.inf)))
            starts = np.flatnonzero(changes(step.shard))
            if len(starts) < len(step):
                self.has_compared = True
                self._judge(window, step, starts)

    def _judge(self, window: RankWindow, found: Gathered, starts: np.ndarray) -> None:
        level, past = np.log(found.values[:, 0]), self._history[found.shard]
        usual, spread_now = of_peers(level, starts)
        has_past = past[:, SPREAD] > 0
        # The norm of a tensor with few elements is noisy, so its initial standard deviation is larger.
        spread = np.where(has_past, past[:, SPREAD], 0.25 + found.values[:, 1] ** -0.5)
        peak = OVER_PEAK * np.maximum(past[:, PEAK], self._peak)
        limit = np.maximum(self.args.sigmas * np.maximum(spread, spread_now), peak).clip(math.log(self.args.ratio))
        # A norm must also deviate from the tensor's own history, which shows which of two ranks is the outlier.
        excess = level - np.where(has_past, np.maximum(usual, past[:, LEVEL]), usual)
        lack = np.where(has_past, np.minimum(usual, past[:, LEVEL]) - level, 0)
        matters = np.maximum(level, usual) > np.minimum(level, usual).max() + math.log(NEGLIGIBLE)
        # A few small gradients are normal, as for an expert that got few tokens, so most of a rank's must be small.
        is_low = matters & (lack > limit)
        low, total = (np.bincount(found.folder, weights, len(window.ranks)) for weights in (is_low, matters))
        flagged = (matters & (excess > limit)) | (is_low & (2 * low > total)[found.folder])
        for index in np.unique(found.folder[flagged]).tolist():
            rows = np.flatnonzero(flagged & (found.folder == index))
            rows = rows[np.argsort(found.seq[rows], kind="stable")]
            self._report(window, found.take(rows), np.exp(usual[rows]), int(total[index]))
        if flagged.any():
            return

        counts, first = np.diff(starts, append=len(level)), past[starts]
        mean = np.add.reduceat(level, starts) / counts
        square = np.add.reduceat(np.minimum((level - usual) ** 2, limit**2), starts) / counts
        tensors = found.shard[starts]
        moved = first[:, LEVEL] + RATE * (mean - first[:, LEVEL])
        self._history[tensors, LEVEL] = np.where(has_past[starts], moved, mean)
        self._history[tensors, SPREAD] = np.sqrt((1 - RATE) * spread[starts] ** 2 + RATE * square)
        self._history[tensors, PEAK] = np.maximum((1 - PEAK_RATE) * first[:, PEAK], np.maximum.reduceat(excess, starts))
        self._peak = excess[matters & (found.values[:, 1] >= MIN_NUMEL)].max(initial=(1 - PEAK_RATE) * self._peak)

    def _report(self, window: RankWindow, found: Gathered, usual: np.ndarray, total: int) -> None:
        info, findings = window.ranks[found.folder[0]], []
        for row in range(min(len(found), MAX_CHAIN)):
            shard = window.shards[found.shard[row]]
            where = info, int(found.step[row]), Series(kinds.GRAD_UNREDUCED, shard.name, shard.vpp_stage)
            norms = float(found.values[row, 0]), float(usual[row])
            findings.append(RankFinding(*where, Phase.WEIGHT_GRADIENT, int(found.seq[row]), "norm", *norms))
        first = findings[0]
        message = (
            f"the gradient of {first.series.name} has norm {first.value:.4g} on rank {info.rank}, where its "
            f"peers have about {first.expected:.4g}. {len(found):,} of that rank's {total:,} gradients depart before "
            "the reduction."
        )
        self.report(findings, message, self.patience * info.metadata.step_interval, info.rank, len(found))
