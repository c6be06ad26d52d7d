"""This module defines the `rank_outlier` rule. docs/rules.md gives the formula."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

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
# Until this many steps have been learnt, the run's noise is unknown, so a rank must depart this many times in a row.
WARM_UP = 4
# Fewer departures suffice if they add up to this many times their limits.
GROSS = 5.5
# A norm can be near zero by chance, as when the one sample of a batch is fitted, so a lack needs this times the sigmas.
LOW_SIGMAS = 1.5
# These columns hold a tensor's history, in logarithms. A SPREAD of zero means that the tensor has no history yet.
LEVEL, SPREAD, PEAK = range(3)


class _Step(NamedTuple):
    """A `_Step` holds one step's norms as logarithms, with the rows of each tensor beginning at one of `starts`."""

    found: Gathered
    starts: np.ndarray
    level: np.ndarray
    usual: np.ndarray
    spread_now: np.ndarray
    matters: np.ndarray

    @property
    def first_spread(self) -> np.ndarray:
        """Return the spread of a tensor without a history. A norm of few elements is noisier."""
        return 0.25 + self.found.values[:, 1] ** -0.5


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
        self._num_learnt = 0
        # These ranks have departed in each of the last `_streak` steps, of which those in `_held` await a verdict.
        self._odd_ranks: set[int] = set()
        self._streak, self._margins = 0, 0.0
        self._held: list[tuple[_Step, np.ndarray]] = []
        self._attempt = 0

    def compare(self, window: RankWindow) -> None:
        found = window.gather(self.name, kinds.GRAD_UNREDUCED, [records.NORM, records.NUMEL])
        if found is None:
            return
        if (attempt := window.ranks[0].metadata.attempt) != self._attempt:  # Held steps index an attempt's ranks.
            self._attempt, self._held = attempt, []
        self._history = np.pad(self._history, ((0, len(window.shards) - len(self._history)), (0, 0)))
        for rows in np.split(np.arange(len(found)), np.flatnonzero(changes(found.step))[1:]):
            step = found.take(rows)
            norm = step.values[:, 0]
            step = step.take(np.flatnonzero((norm > 0) & (norm < np.inf)))
            starts = np.flatnonzero(changes(step.shard))
            if len(starts) < len(step):
                self.has_compared = True
                level = np.log(step.values[:, 0])
                usual, spread = of_peers(level, starts)
                matters = np.maximum(level, usual) > np.minimum(level, usual).max() + math.log(NEGLIGIBLE)
                self._judge(window, _Step(step, starts, level, usual, spread, matters))

    def _judge(self, window: RankWindow, step: _Step) -> None:
        flagged, margin = self._flag(step, len(window.ranks))
        odd_ranks = set(step.found.folder[flagged].tolist())
        if not odd_ranks & self._odd_ranks:
            for noise, _ in self._held:
                self._learn(noise, is_departure=True)
            self._odd_ranks, self._streak, self._margins, self._held = odd_ranks, 0, 0.0, []
        if not odd_ranks:
            self._learn(step)
            return
        self._odd_ranks, self._streak = self._odd_ranks & odd_ranks, self._streak + 1
        self._margins += margin
        self._held.append((step, flagged))
        if max(self._streak, self._num_learnt) >= WARM_UP or self._margins >= GROSS:
            for held, rows in self._held:
                for index in np.unique(held.found.folder[rows]).tolist():
                    self._report(window, held, rows, index)
            self._held = []

    def _measure(self, step: _Step) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's past spread, its excess, and the largest excess that is normal."""
        past = self._history[step.found.shard]
        has_past = past[:, SPREAD] > 0
        spread = np.where(has_past, past[:, SPREAD], step.first_spread)
        peak = OVER_PEAK * np.maximum(past[:, PEAK], self._peak)
        limit = np.maximum(self.args.sigmas * np.maximum(spread, step.spread_now), peak).clip(math.log(self.args.ratio))
        # A norm must also deviate from the tensor's own history, which shows which of two ranks is the outlier.
        return spread, step.level - np.where(has_past, np.maximum(step.usual, past[:, LEVEL]), step.usual), limit

    def _flag(self, step: _Step, num_ranks: int) -> tuple[np.ndarray, float]:
        """Mark the rows that depart, and return the largest excess among them as a multiple of its limit."""
        (spread, excess, limit), past, folder = self._measure(step), self._history[step.found.shard], step.found.folder
        lack = np.where(past[:, SPREAD] > 0, np.minimum(step.usual, past[:, LEVEL]) - step.level, 0)
        is_low = step.matters & (lack > np.maximum(limit, LOW_SIGMAS * self.args.sigmas * spread))
        # A few small gradients are normal, as for an expert that got few tokens, so most of a rank's must be small.
        low, total = (np.bincount(folder, weights, num_ranks) for weights in (is_low, step.matters))
        flagged = (step.matters & (excess > limit)) | (is_low & (2 * low > total)[folder])
        return flagged, float((excess / limit)[flagged].max(initial=1))

    def _learn(self, step: _Step, is_departure: bool = False) -> None:
        found, starts, level, usual, _, matters = step
        spread, excess, limit = self._measure(step)
        if is_departure:  # It may have been a fault after all, whose whole size would hide the next one.
            excess = np.minimum(excess, (self.args.sigmas * step.first_spread).clip(math.log(self.args.ratio)))
        counts, tensors = np.diff(starts, append=len(level)), found.shard[starts]
        past, mean = self._history[tensors], np.add.reduceat(level, starts) / counts
        square = np.add.reduceat(np.minimum((level - usual) ** 2, limit**2), starts) / counts
        moved = past[:, LEVEL] + RATE * (mean - past[:, LEVEL])
        self._history[tensors, LEVEL] = np.where(past[:, SPREAD] > 0, moved, mean)
        self._history[tensors, SPREAD] = np.sqrt((1 - RATE) * spread[starts] ** 2 + RATE * square)
        self._history[tensors, PEAK] = np.maximum((1 - PEAK_RATE) * past[:, PEAK], np.maximum.reduceat(excess, starts))
        self._peak = excess[matters & (found.values[:, 1] >= MIN_NUMEL)].max(initial=(1 - PEAK_RATE) * self._peak)
        self._num_learnt += 1

    def _report(self, window: RankWindow, step: _Step, flagged: np.ndarray, index: int) -> None:
        is_own = step.found.folder == index
        rows = np.flatnonzero(flagged & is_own)
        rows = rows[np.argsort(step.found.seq[rows], kind="stable")]
        found, usual, total = step.found.take(rows), np.exp(step.usual[rows]), int(step.matters[is_own].sum())
        info, findings = window.ranks[index], []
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
