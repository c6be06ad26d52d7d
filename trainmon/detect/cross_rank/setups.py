"""This module defines the `setup_mismatch` rule, which compares the set-up that each rank has recorded."""

from collections import Counter
from typing import ClassVar

from trainmon.detect.cross_rank.rule import CrossRankRule, RankFinding, RankInfo, listed
from trainmon.detect.folding import EpisodeTracker
from trainmon.detect.mutes import Mutes
from trainmon.schema.kinds import Phase
from trainmon.schema.metadata import NAMED_SECTIONS
from trainmon.schema.records import Series

KIND = "setup"
# Pipeline stages differ in these sections by design, so they are compared only within a stage.
_OF_A_STAGE = (*NAMED_SECTIONS, "optimizers", "dtype", "device")


class SetupMismatch(CrossRankRule):
    """`SetupMismatch` flags the ranks of an attempt that were set up differently from the majority."""

    name = "setup_mismatch"
    stands_alone = True
    spans_attempts = False
    advice: ClassVar = {"": "Give that rank's machine the same code, packages and settings as the others."}

    def compare_attempt(self, ranks: list[RankInfo], mutes: Mutes, is_latest: bool) -> None:
        """Compare each key among the ranks that have it. The seed is skipped, since ranks often have their own."""
        self.tracker = EpisodeTracker()
        values: dict[tuple[str, int], dict[RankInfo, str]] = {}
        for info in ranks:
            for key, value in info.metadata.flat_setup().items():
                stage = info.home if key.partition(".")[0] in _OF_A_STAGE else -1
                values.setdefault((key, stage), {})[info] = repr(value)
        self.has_compared = any(len(by_rank) > 1 for by_rank in values.values())
        found, messages = [], []
        for (key, _), by_rank in values.items():
            usual = Counter(by_rank.values()).most_common(1)[0][0]
            odd = [info for info, value in by_rank.items() if value != usual]
            if odd and key != "seed" and not mutes.is_muted(self.name, key):
                step = odd[0].metadata.first_step
                found += [RankFinding(one, step, Series(KIND, key), Phase.WEIGHTS, 0, "value") for one in odd]
                others = listed(info.rank for info, value in by_rank.items() if value == usual)
                messages.append(f"{key} is {by_rank[odd[0]]} on rank {odd[0].rank}, and {usual} on {others}.")
        if found:
            more = f" {len(messages) - 1:,} more differ." if len(messages) > 1 else ""
            self.report(found, messages[0] + more, 0)
