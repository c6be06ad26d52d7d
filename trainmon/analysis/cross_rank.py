"""Runs the rules across ranks over one launch, and goes on from where it was when called again."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

import numpy as np

from trainmon.config.alerts import Mute, RuleSetting
from trainmon.detect.cross_rank.rule import CrossRankRule, RankWindow
from trainmon.detect.cross_rank.setups import SetupMismatch
from trainmon.detect.cross_rank.stops import RankStopped, is_writing
from trainmon.detect.episodes import Episode
from trainmon.store.gather import Gatherer, windows
from trainmon.store.reader import Selection
from trainmon.store.runs import CsvFile, RankFolder
from trainmon.store.sharding import Sharding
from trainmon.utils.patterns import Pattern


class CrossRankRunner:
    def __init__(self, settings: Iterable[RuleSetting], mutes: Iterable[Mute]) -> None:
        patterns = [(mute.rule, Pattern(mute.name or "*")) for mute in mutes]
        silent = {mute.rule for mute in mutes if mute.name is None}
        built = (setting.build() for setting in settings if setting.rule_name not in silent)
        self.rules = [rule for rule in built if isinstance(rule, CrossRankRule)]
        self._gatherer = Gatherer([])
        self._done: float = 0
        self._reached = 0

        @cache
        def is_unmuted(rule: str, name: str, vpp_stage: int) -> bool:
            return not any(muted in (None, rule) and pattern.matches(name, vpp_stage) for muted, pattern in patterns)

        self._is_unmuted = is_unmuted

    def whole_before(self, last_steps: Mapping[RankFolder, int]) -> int:
        """In a live run, the step that every writing rank had reached by the last look: files are written in turn."""
        writing = [step for folder, step in last_steps.items() if is_writing(folder)]
        earlier, self._reached = self._reached, min([*writing, max(last_steps.values()) + 1])
        return min(earlier, self._reached) if writing else self._reached

    def compare(
        self, folders: list[RankFolder], stop: float, notes: list[str], on_file: Callable[[CsvFile], object]
    ) -> None:
        """Judge the steps before `stop`."""
        self._gatherer.notes, self._gatherer.on_file = notes, on_file
        sharding = Sharding(folders, notes)
        for rule in self.rules:
            if isinstance(rule, SetupMismatch):
                rule.judge_setups(sharding, self._is_unmuted)
            for window in windows(folders, Selection(self._done, stop, rule.kinds)):
                with np.errstate(all="ignore"):
                    rule.compare(RankWindow(sharding, self._gatherer, window, self._is_unmuted))
        self._done = max(self._done, stop)

    def judge_ends(self, last_steps: Mapping[RankFolder, int]) -> None:
        for rule in self.rules:
            if isinstance(rule, RankStopped):
                rule.judge_ends(last_steps)

    @property
    def episodes(self) -> list[Episode]:
        return [episode for rule in self.rules for episode in rule.episodes]
