"""This module defines the base class of the rules that compare ranks, with their inputs and shared helpers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trainmon.detect.folding import EpisodeTracker
from trainmon.detect.mutes import Mutes
from trainmon.detect.rule import Rule
from trainmon.schema.findings import MAX_CANDIDATES, MAX_CHAIN, Episode, Finding
from trainmon.schema.kinds import Phase
from trainmon.schema.metadata import RunMetadata
from trainmon.schema.records import Series
from trainmon.schema.tables import Gathered, RowTable, ShardKey


@dataclass(eq=False)
class RankInfo:
    """A `RankInfo` is what the rules know of one rank of an attempt."""

    rank: int
    metadata: RunMetadata
    # `home` is the lowest rank of this rank's pipeline stage, so it identifies the stage.
    home: int
    last_step: int
    is_writing: bool
    # The rank has crashed, stalled or been killed, which rules of their own report.
    has_failed: bool = False


@dataclass
class RankWindow:
    """A `RankWindow` gives a rule the rows that all ranks of an attempt have stored for a range of steps."""

    ranks: list[RankInfo]
    # `Gathered.shard` indexes this list, which grows as rows are read.
    shards: list[ShardKey]
    mutes: Mutes
    # For a kind, `read_stats` returns one table for all ranks, and `read_rows` yields (index in `ranks`, rows).
    read_stats: Callable[[str, list[int]], Gathered | None]
    read_rows: Callable[[str], Iterable[tuple[int, RowTable]]]

    def gather(self, rule: str, kind: str, stats: list[int]) -> Gathered | None:
        """Return the rows of `kind` that have all of `stats` and are not muted for `rule`, or None if none remain."""
        found = self.read_stats(kind, stats)
        if found is None:
            return None
        is_muted = np.array([self.mutes.is_muted(rule, shard.name, shard.vpp_stage) for shard in self.shards])
        return found.take(np.flatnonzero(~is_muted[found.shard] & found.present.all(axis=1))) or None


class RankFinding(NamedTuple):
    """A `RankFinding` describes one row in which a rank differs from its peers."""

    info: RankInfo
    step: int
    series: Series
    phase: Phase
    seq: int
    op: str
    value: float | None = None
    expected: float | None = None


class CrossRankRule(Rule):
    """A `CrossRankRule` reports ranks that differ from their peers. It overrides `compare` or `compare_attempt`."""

    # `compare` gets windows over the files of these kinds.
    reads: ClassVar[tuple[str, ...]] = ()
    # If true, the rule keeps its state at a resume. A rule about how an attempt began or ended starts afresh.
    spans_attempts: ClassVar[bool] = True

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        self.tracker = EpisodeTracker()
        self.has_compared = False

    def compare(self, window: RankWindow) -> None:
        """Check the next window of steps."""

    def compare_attempt(self, ranks: list[RankInfo], mutes: Mutes, is_latest: bool) -> None:
        """Check the attempt as a whole. For a live run, this method is called again at each refresh."""

    def report(
        self, found: list[RankFinding], message: str, quiet_steps: float, subject: object = None, count: int = 0
    ) -> Episode:
        """Add one step's findings to the episode that is open for `subject`, or to a new one, and return it.

        `found` must begin with the origin. The episode stays open through `quiet_steps` steps without findings.
        """
        self.tracker.now = step = found[0].step
        episode = self.tracker.find((subject,))
        if episode is None:
            chain = [self._finding(one) for one in found[:MAX_CHAIN]]
            advice = self.advice[""]
            episode = Episode(chain[0], self.severity, None, False, [], chain, message, advice, 0, step, step + 1)
        self.tracker.extend(episode, step, count or len(found), (subject,), quiet_steps)
        return episode

    def _finding(self, found: RankFinding) -> Finding:
        topology, series = found.info.metadata.topology, found.series
        place = -(found.phase < Phase.FORWARD), int(found.phase), 0, 0, found.seq
        where = found.step, None, topology.rank, topology.pp_stage, series.vpp_stage, series.kind, series.name
        return Finding(self.name, *where, found.op, found.value, found.expected, place)


def odd_ones(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return a mask of the values that differ from the commonest, and whether there is a tie for the commonest.

    In a tie, the mask marks the values that differ from the first.
    """
    distinct, counts = np.unique(values, return_counts=True)
    is_tie = (counts == counts.max()).sum() > 1
    return values != (values[0] if is_tie else distinct[counts.argmax()]), bool(is_tie)


def listed(ranks: Iterable[int]) -> str:
    """Format ranks for a message, as in `rank 1`, `ranks 0 and 1` or `ranks 0, 1, 2 and 5 more`."""
    names = list(map(str, ranks))
    if len(names) > 4:
        names[3:] = [f"{len(names) - 3:,} more"]
    return f"rank {names[0]}" if len(names) == 1 else f"ranks {', '.join(names[:-1])} and {names[-1]}"


def name_candidates(episode: Episode, infos: list[RankInfo]) -> None:
    """List the origin's tensor on each rank of `infos` as the episode's candidates, unless it already has some."""
    if not episode.candidates:
        episode.candidates = [f"{episode.origin.name} on rank {info.rank}" for info in infos[:MAX_CANDIDATES]]
