"""This module defines the base of the rules that read the ranks' statuses, and says which rank failed first."""

import math
from collections.abc import Iterable, Sequence

from trainmon.detect.rule import Rule
from trainmon.schema.findings import MAX_CANDIDATES, Episode, Finding, Severity
from trainmon.schema.status import PROCESS, Position, RankState

# Within a step, these findings follow those of every micro step.
_AFTER_MICRO_STEPS = 1 << 30
# A heartbeat can be late, and clocks can differ, by up to this much.
LEAD_SECONDS = 20


class LifecycleRule(Rule):
    """A `LifecycleRule` judges how the ranks of one attempt stand. Live, it sees its own rank alone."""

    severity = "critical"
    stands_alone = True

    def check(self, ranks: Sequence[RankState], is_resumed: bool) -> list[Episode]:
        """Return the attempt's episodes. `is_resumed` says that a later attempt has continued the run."""
        raise NotImplementedError

    def episode(
        self,
        ranks: Sequence[tuple[RankState, Position]],
        message: str,
        cause: str = "",
        severity: Severity | None = None,
        suspects: Iterable[int] = (),
    ) -> Episode:
        """Return an episode that covers `ranks`, of which the first is the origin."""
        chain = [self._finding(rank, position) for rank, position in ranks]
        origin, module = chain[0], ranks[0][1].module
        candidates = [f"rank {rank}" for rank in suspects][:MAX_CANDIDATES]
        advice, last = self.advice.get(cause, self.advice[""]), max(finding.step for finding in chain)
        severity = severity or self.severity
        return Episode(origin, severity, module, False, candidates, chain, message, advice, len(chain), last, last)

    def _finding(self, rank: RankState, position: Position) -> Finding:
        place = _AFTER_MICRO_STEPS, int(self.name != "stalled"), 0, 0, 0
        where = position.step, None, rank.rank, rank.pp_stage, 0, PROCESS, position.module or ""
        return Finding(self.name, *where, position.phase, None, None, place)


def lifecycle_episodes(rules: Iterable[Rule], ranks: Sequence[RankState], is_resumed: bool = False) -> list[Episode]:
    return [one for rule in rules if isinstance(rule, LifecycleRule) for one in rule.check(ranks, is_resumed)]


def failures(ranks: Sequence[RankState]) -> list[RankState]:
    """Return the dead ranks, with the one that failed first in front.

    The order is: a rank that fell silent `LEAD_SECONDS` before any error; a rank's own error; a collective's timeout; a
    rank that vanished; a rank that lost its peer. A launcher ends the other ranks within moments of the first failure,
    so times alone cannot order them.
    """
    dead = [rank for rank in ranks if rank.is_dead]
    first_error = min((rank.ending.time for rank in dead if rank.state == "crashed" and rank.ending), default=-math.inf)

    def order(rank: RankState) -> tuple[float, ...]:
        if rank.state == "crashed":
            turn = {"timeout": 2, "lost peer": 4}.get((rank.ending and rank.ending.cause) or "", 1)
            return turn, rank.ending.time if rank.ending else rank.position.step, rank.rank
        turn = 0 if silent_from(rank)[1] + LEAD_SECONDS < first_error else 3
        return turn, not rank.is_short_of_memory, rank.status.time if rank.status else rank.last_step, rank.rank

    dead.sort(key=order)
    # After Ctrl-C, one rank may leave before another has got the signal.
    is_interrupted = any(rank.ending and rank.ending.reason == "interrupted" for rank in ranks)
    return [] if is_interrupted and all(rank.ending and rank.ending.cause == "lost peer" for rank in dead) else dead


def silent_from(rank: RankState) -> tuple[float, float]:
    """Return the earliest and the latest time at which a rank that vanished can have done so."""
    return (rank.status.time, rank.status.time + 2 * rank.status.period) if rank.status else (-math.inf, math.inf)
