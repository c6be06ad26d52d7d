"""The `setup_mismatch` rule: ranks of one launch that were set up differently."""

from collections import Counter
from collections.abc import Callable
from typing import ClassVar

from trainmon.compare.setups import NAMED, flat_setup
from trainmon.detect.cross_rank.rule import CrossRankRule, RankFinding, RankWindow, listed
from trainmon.detect.order import Phase
from trainmon.schema.records import Series
from trainmon.store.runs import RankFolder
from trainmon.store.sharding import Sharding

KIND = "setup"
# Pipeline stages differ in these by design.
_OF_A_STAGE = (*NAMED, "optimizers", "dtype", "device")


class SetupMismatch(CrossRankRule):
    name = "setup_mismatch"
    severity = "warning"
    stands_alone = True
    kinds = ()
    advice: ClassVar = {"": "Give that rank's machine the same code, packages and settings as the others."}

    def compare(self, ranks: RankWindow) -> None: ...

    def judge_setups(self, sharding: Sharding, is_unmuted: Callable[[str, str, int], bool]) -> None:
        """A key counts among the ranks that have it. Seeds do not, as ranks often have their own."""
        self.episodes.clear()
        self._going_on.clear()
        values: dict[tuple[str, int], dict[RankFolder, str]] = {}
        for folder in sharding.folders:
            for key, value in flat_setup(folder.facts).items():
                stage = sharding.home(folder) if key.partition(".")[0] in _OF_A_STAGE else -1
                values.setdefault((key, stage), {})[folder] = repr(value)
        self.has_compared = any(len(by_rank) > 1 for by_rank in values.values())
        found, messages = [], []
        for (key, _), by_rank in values.items():
            usual = Counter(by_rank.values()).most_common(1)[0][0]
            odd = [folder for folder, value in by_rank.items() if value != usual]
            if odd and key != "seed" and is_unmuted(self.name, key, 0):
                step = odd[0].facts["first_step"]
                found += [
                    RankFinding(one, step, Series(KIND, key), Phase.WEIGHTS, 0, "value", None, None) for one in odd
                ]
                others = listed(folder.rank for folder, value in by_rank.items() if value == usual)
                messages.append(f"{key} is {by_rank[odd[0]]} on rank {odd[0].rank}, and {usual} on {others}.")
        if found:
            self.report(None, found, messages[0] + f" {len(messages) - 1:,} more differ." * (len(messages) > 1), 0)
