"""What a rule across ranks is: it looks at all ranks' rows of some steps, and reports the ranks that depart."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trainmon.detect.episodes import MAX_CANDIDATES, MAX_CHAIN, Episode, Finding
from trainmon.detect.order import Phase
from trainmon.detect.rule import Rule
from trainmon.schema.records import Series
from trainmon.store.gather import Gathered, Gatherer
from trainmon.store.reader import Selection
from trainmon.store.runs import RankFolder
from trainmon.store.sharding import Sharding


@dataclass
class RankWindow:
    """The ranks of one launch, and a stretch of its steps."""

    sharding: Sharding
    gatherer: Gatherer
    window: Selection
    # Whether a rule, by name, is to judge a tensor, by name and virtual stage.
    is_unmuted: Callable[[str, str, int], bool]

    def gather(self, rule: str, kind: str, stats: list[int]) -> Gathered | None:
        """The rows that the rule is to judge, and that have all of `stats`."""
        found = self.gatherer.gather(self.sharding, kind, self.window, stats)
        if found is None:
            return None
        unmuted = np.array([self.is_unmuted(rule, shard.name, shard.vpp_stage) for shard in self.gatherer.shards.keys])
        return found.take(np.flatnonzero(unmuted[found.shard] & found.present.all(axis=1))) or None


class RankFinding(NamedTuple):
    """One row of one rank that departs from its peers'."""

    folder: RankFolder
    step: int
    series: Series
    phase: Phase
    seq: int
    op: str
    value: float | None
    expected: float | None


class CrossRankRule(Rule):
    compares_ranks = True
    kinds: ClassVar[tuple[str, ...]]
    # For how many steps after it begins other faults count as its consequences.
    reach: ClassVar[int] = 1

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        self.episodes: list[Episode] = []
        self.has_compared = False
        self._going_on: dict[object, Episode] = {}

    def compare(self, ranks: RankWindow) -> None:
        """Called for one stretch of steps after another."""
        raise NotImplementedError

    def report(
        self, subject: object, found: list[RankFinding], message: str, quiet_steps: float, count: int = 0
    ) -> Episode:
        """`found` is of one step, with the origin first. It joins what was last reported of the same subject."""
        step = found[0].step
        episode = self._going_on.get(subject)
        if episode is None or step > episode.last_step + 1 + quiet_steps:
            chain = [self._finding(departure) for departure in found[:MAX_CHAIN]]
            advice = next(iter(self.advice.values()))
            episode = Episode(
                chain[0], self.severity, None, False, [], chain, message, advice, 0, step, step + self.reach
            )
            self._going_on[subject] = episode
            self.episodes.append(episode)
        episode.count += count or len(found)
        episode.last_step = step
        return episode

    def _finding(self, found: RankFinding) -> Finding:
        folder, series = found.folder, found.series
        place = -(found.phase < Phase.FORWARD), int(found.phase), 0, 0, found.seq
        where = found.step, None, folder.rank, folder.pp_stage, series.vpp_stage, series.kind, series.name
        return Finding(self.name, *where, found.op, found.value, found.expected, place)


def odd_ones(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Which values are not the commonest; or all but the first, and True, where none is commonest."""
    distinct, counts = np.unique(values, return_counts=True)
    is_tie = (counts == counts.max()).sum() > 1
    return values != (values[0] if is_tie else distinct[counts.argmax()]), bool(is_tie)


def listed(ranks: Iterable[int]) -> str:
    """`rank 1`, `ranks 0 and 1`, or `ranks 0, 1, 2 and 5 more`."""
    names = list(map(str, ranks))
    if len(names) > 4:
        names[3:] = [f"{len(names) - 3:,} more"]
    return f"rank {names[0]}" if len(names) == 1 else f"ranks {', '.join(names[:-1])} and {names[-1]}"


def name_candidates(episode: Episode, folders: list[RankFolder]) -> None:
    if not episode.candidates:
        episode.candidates = [f"{episode.origin.name} on rank {folder.rank}" for folder in folders[:MAX_CANDIDATES]]
