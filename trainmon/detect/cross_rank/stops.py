"""This module defines the `rank_stopped` rule, which compares the last step of each rank."""

from typing import ClassVar

from trainmon.detect.cross_rank.rule import CrossRankRule, RankFinding, RankInfo, listed
from trainmon.detect.folding import EpisodeTracker
from trainmon.detect.mutes import Mutes
from trainmon.schema import kinds, records
from trainmon.schema.kinds import Phase
from trainmon.schema.records import Series

# In a job that is running or was killed as a whole, a rank may lag by this many steps that are not yet on disk.
STEPS_UNDER_WAY = 10


class RankStopped(CrossRankRule):
    """`RankStopped` flags a rank whose records end before those of the other ranks, though it has not failed."""

    name = "rank_stopped"
    stands_alone = True
    spans_attempts = False
    advice: ClassVar = {
        "": "Read that rank's log and its machine's: it may have raised, run out of memory or of data, been killed, "
        "or hung. The other ranks' errors are likely to be consequences."
    }

    def compare_attempt(self, ranks: list[RankInfo], mutes: Mutes, is_latest: bool) -> None:
        """Compare the ranks' last steps afresh, since a rank may catch up. Only the latest attempt is checked."""
        self.tracker = EpisodeTracker()
        ranks = [info for info in ranks if is_latest and not info.metadata.may_stop_early]
        ranks.sort(key=lambda info: info.last_step)
        self.has_compared = len(ranks) > 1
        furthest = ranks[-1].last_step if ranks else 0
        has_ended = any(info.metadata.closed for info in ranks if info.last_step == furthest)
        stopped = [info for info in ranks if info.last_step < furthest and (has_ended or _has_stopped(info, furthest))]
        if stopped := [info for info in stopped if not info.has_failed]:
            where, last = (Series(kinds.SCALARS, records.WALL_TIME), Phase.LOGGED, 0), stopped[0].last_step
            found = [RankFinding(one, one.last_step + 1, *where, "step", one.last_step, furthest) for one in stopped]
            first = listed(info.rank for info in stopped if info.last_step == last)
            end = f"end at step {last}" if last >= 0 else "have no step"
            how = "Its monitor was closed." if stopped[0].metadata.closed else "Its monitor was not closed."
            self.report(found, f"the records of {first} {end}; others go on to step {furthest}. {how}", 0)


def _has_stopped(info: RankInfo, furthest: int) -> bool:
    is_far_behind = furthest - info.last_step > STEPS_UNDER_WAY * info.metadata.step_interval
    return info.metadata.closed or (is_far_behind and not info.is_writing)
