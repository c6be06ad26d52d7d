"""Runs the rules over one rank's steps, and keeps their findings as episodes."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from trainmon.config.alerts import Mute, RuleSetting
from trainmon.detect.episodes import Episode, StepFindings
from trainmon.detect.rule import Rule, usable_rows
from trainmon.schema.records import Layout, StepRecord
from trainmon.utils.patterns import Pattern

# A fault that comes back at the same tensor within this many steps is the same fault.
RELAPSE_STEPS = 20
# Of one rule on one rank. The last one takes in all that the rule finds after it.
MAX_EPISODES = 200


class EpisodeTracker:
    """Folds findings into episodes. Time is counted in observed steps: call `advance` before each."""

    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self._now = 0
        # Per rule, the episode that takes in whatever is found, and until when.
        self._open: dict[str, tuple[Episode, int]] = {}
        # Per origin, its latest episode, and when that last had a finding.
        self._by_tensor: dict[object, tuple[Episode, int]] = {}
        self._counts: Counter[str] = Counter()

    def advance(self, steps: int = 1) -> None:
        self._now += steps

    def add(self, step: int, findings: StepFindings) -> None:
        rule = findings.rule
        episode, until = self._open.get(rule.name, (None, -1))
        if self._counts[rule.name] >= MAX_EPISODES:
            episode = next(one for one in reversed(self.episodes) if one.origin.rule == rule.name)
        elif episode is None or self._now > until:
            started = findings.start_episode()
            episode, seen = self._by_tensor.get(started.tensor, (None, -1))
            if episode is None or self._now > seen + 1 + RELAPSE_STEPS:
                episode, started.count = started, 0
                self.episodes.append(started)
                self._counts[rule.name] += 1
        episode.count += len(findings)
        episode.last_step = step
        self._by_tensor[episode.tensor] = episode, self._now
        if findings.reaches_next_step and self._counts[rule.name] < MAX_EPISODES:
            episode.open_until = step + 1 + rule.patience
            self._open[rule.name] = episode, self._now + 1 + rule.patience


class RuleRunner:
    def __init__(self, rank: int, pp_stage: int, on_error: Callable[[str, Exception], None] | None = None) -> None:
        """With `on_error`, a rule that raises is passed to it and dropped, and the others go on."""
        self._on_error = on_error
        self.rules: list[Rule] = []
        self._rank, self.pp_stage = rank, pp_stage
        self._tracker = EpisodeTracker()
        self.episodes = self._tracker.episodes
        self._step: int | None = None
        self._unobserved = range(0)

    def configure(self, settings: Iterable[RuleSetting], mutes: Iterable[Mute]) -> None:
        """Choose the rules. One that stays keeps its baselines."""
        kept = {rule.name: rule.baselines for rule in self.rules}
        self.rules = [rule for setting in settings if not (rule := setting.build()).compares_ranks]
        for rule in self.rules:
            rule.baselines = kept.get(rule.name, rule.baselines)
        self._mutes = [(mute.rule, Pattern(mute.name or "*")) for mute in mutes]
        self._unmuted = lru_cache(maxsize=64)(self._find_unmuted)

    def _find_unmuted(self, rule: str, layout: Layout) -> np.ndarray:
        patterns = [pattern for muted, pattern in self._mutes if muted in (None, rule)]
        return np.array(
            [not any(pattern.matches(row.name, row.vpp_stage) for pattern in patterns) for row in layout.series], bool
        )

    def judge(self, record: StepRecord, learn_only: Iterable[str] = ()) -> list[StepFindings]:
        """A step may come in several records. The rules in `learn_only` update their baselines and flag nothing."""
        self._tracker.advance(record.step != self._step)
        if self._step is not None and self._step != record.step:
            self._unobserved = range(self._step + 1, record.step)
        self._step = record.step
        usable, found = usable_rows(record), []
        with np.errstate(all="ignore"):
            for rule in list(self.rules):
                try:
                    findings = self._apply(rule, record, usable)
                    if findings and rule.name not in learn_only:
                        found.append(findings)
                        self._tracker.add(record.step, findings)
                except Exception as error:
                    if self._on_error is None:
                        raise
                    self._on_error(f"the rule {rule.name}", error)
                    self.rules.remove(rule)
        return found

    def _apply(self, rule: Rule, record: StepRecord, usable: np.ndarray) -> StepFindings | None:
        subject = rule.subject(record)
        if subject is None:
            return None
        usable = usable if subject is record else np.ones(len(subject.layout), bool)
        unmuted = self._unmuted(rule.name, subject.layout) if self._mutes else None
        flags = rule.judge(subject, usable if unmuted is None else usable & unmuted)
        if not len(flags.rows):
            return None
        return StepFindings(type(rule), subject, flags, self._rank, self.pp_stage, unmuted, self._unobserved)

    def state_dict(self) -> dict[str, Any]:
        return {rule.name: rule.baselines.state_dict() for rule in self.rules}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for rule in self.rules:
            if rule.name in state:
                rule.baselines.load_state_dict(state[rule.name])
