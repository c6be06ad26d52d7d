"""The `rank_stopped` rule: a rank whose records end before the others'."""

import time
from collections.abc import Mapping
from typing import ClassVar

from trainmon.detect.cross_rank.rule import CrossRankRule, RankFinding, RankWindow, listed
from trainmon.detect.order import Phase
from trainmon.schema import records
from trainmon.schema.records import Series
from trainmon.store.runs import RankFolder

# A job that is running, or was killed as a whole, has this many steps on their way to disk.
STEPS_UNDER_WAY = 10
QUIET_SECONDS = 10.0


class RankStopped(CrossRankRule):
    name = "rank_stopped"
    severity = "warning"
    stands_alone = True
    kinds = ()
    advice: ClassVar = {
        "": "Read that rank's log and its machine's: it may have raised, run out of memory or of data, been killed, "
        "or hung. The other ranks' errors are likely to be consequences."
    }

    def compare(self, ranks: RankWindow) -> None: ...

    def judge_ends(self, last_steps: Mapping[RankFolder, int]) -> None:
        """Judges anew at each call, since a rank may catch up."""
        self.episodes.clear()
        self._going_on.clear()
        ends = {folder: step for folder, step in last_steps.items() if not _may_stop_early(folder)}
        self.has_compared = len(ends) > 1
        furthest = max(ends.values(), default=0)
        has_ended = any(folder.is_closed for folder, step in ends.items() if step == furthest)
        stopped = sorted(
            (
                folder
                for folder, step in ends.items()
                if step < furthest and (has_ended or _has_stopped(folder, furthest - step))
            ),
            key=ends.__getitem__,
        )
        if stopped:
            series = Series(records.SCALARS, records.WALL_TIME)
            found = [
                RankFinding(one, ends[one] + 1, series, Phase.LOGGED, 0, "step", ends[one], furthest) for one in stopped
            ]
            first = [folder.rank for folder in stopped if ends[folder] == ends[stopped[0]]]
            end = f"end at step {ends[stopped[0]]}" if ends[stopped[0]] >= 0 else "have no step"
            how = "Its monitor was closed." if stopped[0].is_closed else "Its monitor was not closed."
            self.report(None, found, f"the records of {listed(first)} {end}; others go on to step {furthest}. {how}", 0)


def is_writing(folder: RankFolder) -> bool:
    return not folder.is_closed and time.time() - folder.changed < QUIET_SECONDS


def _has_stopped(folder: RankFolder, steps_behind: int) -> bool:
    return folder.is_closed or (steps_behind > STEPS_UNDER_WAY * folder.step_interval and not is_writing(folder))


def _may_stop_early(folder: RankFolder) -> bool:
    """Whether its config has it stop observing while training goes on."""
    config = folder.facts["config"]
    monitoring = config.get("module_ranks")
    is_left_out = isinstance(monitoring, list) and bool(monitoring) and folder.rank not in monitoring
    is_dynamic = isinstance(config.get("msprobe"), dict) and config["msprobe"].get("dynamic_on") is not None
    return config.get("collect_times") is not None or is_left_out or is_dynamic
