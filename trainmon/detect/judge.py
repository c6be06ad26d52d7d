"""Runs the rules over one rank's steps, and keeps their findings as episodes."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from trainmon.detect.episodes import Episode, StepFindings
from trainmon.detect.rule import Rule, usable_rows
from trainmon.detect.settings import Mute, RuleSetting
from trainmon.patterns import Pattern
from trainmon.records import Layout, StepRecord

# A fault that comes back at the same tensor within this many steps is the same fault.
RELAPSE_STEPS = 20


class Tracker:
    """Folds findings, step after step, into episodes."""

    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self._latest: dict[str, Episode] = {}

    def add(self, step: int, findings: StepFindings) -> None:
        rule = findings.rule
        latest = self._latest.get(rule.name)
        if latest is None or latest.quiet_steps > rule.patience:
            started = findings.start_episode()
            if latest is None or latest.quiet_steps > RELAPSE_STEPS or not _same_tensor(latest, started):
                self._latest[rule.name] = started
                self.episodes.append(started)
                return
        latest.count += len(findings)
        latest.last_step, latest.open_until, latest.quiet_steps = step, step + 1 + rule.patience, 0

    def pass_quietly(self, rule: str, steps: int = 1) -> None:
        if rule in self._latest:
            self._latest[rule].quiet_steps += steps


def _same_tensor(left: Episode, right: Episode) -> bool:
    return all(getattr(left.origin, key) == getattr(right.origin, key) for key in ("kind", "name", "vpp_stage"))


class Judge:
    def __init__(self, rank: int, pp_stage: int, on_error: Callable[[str, Exception], None] | None = None) -> None:
        """With `on_error`, a rule that raises is passed to it and dropped, and the others go on."""
        self._on_error = on_error
        self.rules: list[Rule] = []
        self._rank, self._pp_stage = rank, pp_stage
        self._tracker = Tracker()
        self.episodes = self._tracker.episodes
        self._step: int | None = None

    def configure(self, settings: Iterable[RuleSetting], mutes: Iterable[Mute]) -> None:
        """Choose the rules. One that stays keeps its baselines."""
        kept = {rule.name: rule.baselines for rule in self.rules}
        self.rules = [setting.build() for setting in settings]
        for rule in self.rules:
            rule.baselines = kept.get(rule.name, rule.baselines)
        self._mutes = [(mute.rule, Pattern(mute.name or "*")) for mute in mutes]
        self._audible = lru_cache(maxsize=64)(self._find_audible)

    def _find_audible(self, rule: str, layout: Layout) -> np.ndarray:
        patterns = [pattern for muted, pattern in self._mutes if muted in (None, rule)]
        return np.array(
            [not any(pattern.matches(row.name, row.vpp_stage) for pattern in patterns) for row in layout.series], bool
        )

    def judge(self, record: StepRecord, learn_only: Iterable[str] = ()) -> list[StepFindings]:
        """A step may come in several records. The rules in `learn_only` update their baselines and flag nothing."""
        is_new_step, self._step = record.step != self._step, record.step
        usable, found = usable_rows(record), []
        for rule in list(self.rules):
            audible = usable & self._audible(rule.name, record.layout) if self._mutes else usable
            try:
                with np.errstate(all="ignore"):
                    flags = rule.judge(record, audible)
                if len(flags.rows) and rule.name not in learn_only:
                    found.append(StepFindings(type(rule), record, flags, self._rank, self._pp_stage))
                    self._tracker.add(record.step, found[-1])
                elif is_new_step:
                    self._tracker.pass_quietly(rule.name)
            except Exception as error:
                if self._on_error is None:
                    raise
                self._on_error(f"the rule {rule.name}", error)
                self.rules.remove(rule)
        return found

    def state_dict(self) -> dict[str, Any]:
        return {rule.name: rule.baselines.state_dict() for rule in self.rules}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for rule in self.rules:
            if rule.name in state:
                rule.baselines.load_state_dict(state[rule.name])
