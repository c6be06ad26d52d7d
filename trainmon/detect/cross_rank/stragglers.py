"""This module defines the `straggler` rule, which compares the ranks' time outside communication."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.cross_rank.peers import of_peers
from trainmon.detect.cross_rank.rule import CrossRankRule, RankFinding, RankWindow
from trainmon.schema import kinds, records
from trainmon.schema.kinds import Phase
from trainmon.schema.records import Series
from trainmon.schema.tables import changes
from trainmon.schema.validation import Number, Positive, Settings

SIGMAS = 5
_OWN_PHASES = [phase for phase in records.PHASES if phase != records.COMMUNICATION]


class Straggler(CrossRankRule):
    """`Straggler` flags a rank that takes longer over its own work than its peers, which then have to wait for it."""

    name = "straggler"
    stands_alone = True
    reads = (kinds.TIMING,)
    advice: ClassVar = {
        "": "If the time goes between steps, look at that rank's data loading and logging. Else look at its device's "
        "clock and temperature, at other processes on it, and at whether its batches are larger."
    }

    class Args(Settings):
        """A rank's time must exceed both `ratio * usual` and `usual + seconds` for `steps` steps in a row."""

        ratio: Annotated[Number, Field(gt=1)] = 1.5
        seconds: Annotated[Number, Field(ge=0)] = 0.02
        steps: Positive = 5

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        # Each slow rank maps to its findings that are not reported yet, and to the length of its streak.
        self._streaks: dict[int, tuple[list[RankFinding], int]] = {}

    def compare(self, window: RankWindow) -> None:
        found = window.gather(self.name, kinds.TIMING, [records.MEAN])
        if found is None:
            return
        full = _ranks_in_full_steps(window)
        names = [shard.name for shard in window.shards]
        phase = np.array([_OWN_PHASES.index(name) if name in _OWN_PHASES else -1 for name in names])[found.shard]
        homes = np.array([info.home for info in window.ranks])
        for step in np.unique(found.step).tolist():
            rows = np.flatnonzero((found.step == step) & (phase >= 0))
            seconds = np.zeros((len(homes), len(_OWN_PHASES)))
            seconds[found.folder[rows], phase[rows]] = found.values[rows, 0]
            timed = np.unique(found.folder[rows])
            # Under a budget the ranks choose their depths apart, and a full step takes longer.
            groups = 2 * homes + np.isin(np.arange(len(homes)), full.get(step, ()))
            timed = timed[np.argsort(groups[timed], kind="stable")]
            starts = np.flatnonzero(changes(groups[timed]))
            if len(starts) < len(timed):
                self.has_compared = True
                self._judge(window, step, timed, starts, seconds[timed])

    def _judge(self, window: RankWindow, step: int, timed: np.ndarray, starts: np.ndarray, seconds: np.ndarray) -> None:
        total = seconds.sum(axis=1)
        usual, spread = of_peers(total, starts)
        slow = (total > self.args.ratio * usual) & (total - usual > np.maximum(self.args.seconds, SIGMAS * spread))
        alone = {window.ranks[index].rank for index in timed[starts[np.diff(starts, append=len(timed)) == 1]]}
        earlier, self._streaks = self._streaks, {rank: self._streaks[rank] for rank in alone & self._streaks.keys()}
        if not slow.any():
            return
        by_phase = np.stack([of_peers(column, starts)[0] for column in seconds.T], axis=1)
        for row in np.flatnonzero(slow).tolist():
            info, worst = window.ranks[timed[row]], int((seconds[row] - by_phase[row]).argmax())
            times = float(seconds[row, worst]), float(by_phase[row, worst])
            series = Series(kinds.TIMING, _OWN_PHASES[worst])
            waiting, length = earlier.get(info.rank, ([], 0))
            waiting = [*waiting, RankFinding(info, step, series, Phase.LOGGED, 0, "value", *times)]
            while length + 1 >= self.args.steps and waiting:
                self._report(waiting.pop(0), total[row] / max(usual[row], 1e-9))
            self._streaks[info.rank] = waiting, length + 1

    def _report(self, found: RankFinding, ratio: float) -> None:
        message = (
            f"rank {found.info.rank} takes {ratio:.1f} times as long as its peers over its own work, most of all in "
            f"{found.series.name}: {found.value:.3g} s against {found.expected:.3g} s."
        )
        quiet_steps = (self.patience + self.args.steps) * found.info.metadata.step_interval
        self.report([found], message, quiet_steps, found.info.rank)


def _ranks_in_full_steps(window: RankWindow) -> dict[int, list[int]]:
    """Map each step to the indexes of the ranks that say that it was full, as only those under a budget do."""
    full: dict[int, list[int]] = {}
    if (scalars := window.read_stats(kinds.SCALARS, [records.MEAN])) is not None:
        is_depth = np.array([shard.name == records.FULL_STEP for shard in window.shards])[scalars.shard]
        rows = is_depth & (scalars.values[:, 0] > 0)
        for step, index in zip(scalars.step[rows].tolist(), scalars.folder[rows].tolist(), strict=True):
            full.setdefault(step, []).append(index)
    return full
