"""This module runs the step rules over one rank's steps, and keeps their findings as episodes."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trainmon.detect.episodes import StepFindings
from trainmon.detect.folding import EpisodeTracker
from trainmon.detect.mutes import Mutes
from trainmon.detect.rule import Rule, StepRule, usable_rows
from trainmon.schema.errors import STATE_ERRORS
from trainmon.schema.evidence import Evidence
from trainmon.schema.findings import Episode, Severity
from trainmon.schema.records import Layout, StepRecord


class Suspicion(NamedTuple):
    """A `Suspicion` is a rule's reason to look closer: a doubt, or a new finding of `severity`."""

    rule: str
    severity: Severity | None = None


class RuleRunner:
    """A `RuleRunner` applies the step rules to one rank's records, and folds their findings into `episodes`.

    If `on_error` is given, a rule that raises is reported to it and removed, and the other rules go on.
    """

    def __init__(self, rank: int, pp_stage: int, on_error: Callable[[str, Exception], None] | None = None) -> None:
        self._on_error = on_error
        self.rules: list[StepRule] = []
        self._rank, self.pp_stage = rank, pp_stage
        self._tracker = EpisodeTracker()
        self.episodes = self._tracker.episodes
        self._step: int | None = None
        self._unobserved = range(0)
        self._depth: int | None = None
        # These rules and severities have begun an episode in the last record, or made one worse.
        self._news: list[Suspicion] = []

    def configure(self, rules: Iterable[Rule], mutes: Mutes) -> None:
        """Set the rules and mutes. A rule that was already in use keeps its state."""
        earlier = {type(rule): rule for rule in self.rules}
        self.rules, self._mutes = [rule for rule in rules if isinstance(rule, StepRule)], mutes
        for rule in self.rules:
            kept = earlier.get(type(rule), rule)
            rule.baselines, rule.memory = kept.baselines, kept.memory

    def judge(self, record: StepRecord, learn_only: Iterable[str] = ()) -> list[StepFindings]:
        """Apply the rules to `record` and return their findings. One step may arrive as several records.

        The rules named in `learn_only` update their state, but their findings are discarded.
        """
        earlier_step, record.pp_stage = self._step, self.pp_stage
        if record.is_observed and record.step != self._step:
            self._tracker.now += 1
            self._unobserved = range(0) if self._step is None else range(self._step + 1, record.step)
            self._step = record.step
            earlier, self._depth = self._depth, _depth_of(record)
            record.follows_gap = earlier is not None and earlier < self._depth
        if record.is_sentinel or record.is_thinned:
            self._tracker.wait_for(partial(self._is_out_of_sight, record), earlier_step, record.step)
        if not record.is_sentinel:
            return self._run(lambda rule: rule.subject(record), record, learn_only)
        return self._run(lambda rule: None if rule.skips_sentinel_steps() else rule.subject(record), record, learn_only)

    def _is_out_of_sight(self, record: StepRecord, episode: Episode) -> bool:
        """Return whether a sentinel or thinned step could not show that the episode's fault goes on."""
        origin = episode.origin
        rule = next((rule for rule in self.rules if rule.name == origin.rule), None)
        if rule is None or rule.skips_sentinel_steps():
            return rule is not None
        may_go_on = rule.is_lasting or rule.is_gradual or record.is_thinned
        return may_go_on and (origin.kind, origin.name) not in record.layout.derive(_names)

    def suspicions(self, record: StepRecord) -> list[Suspicion]:
        """Return each reason to look closer after `record`, which was judged last.

        A fault that merely goes on is no reason, since further findings would only join its episode.
        """
        doubting = (rule.name for rule in self.rules if rule.is_suspicious(record))
        episodes = ((name, self._tracker.find((name,))) for name in doubting if name not in self._mutes.silenced_rules)
        return self._news + [Suspicion(name) for name, one in episodes if one is None or one.last_step < record.step]

    def note_checkpoint(self, record: StepRecord) -> None:
        for rule in self.rules:
            rule.note_checkpoint(record)

    def conclude(self, evidence: Evidence) -> list[StepFindings]:
        """Return the findings that only the end of the run allows."""
        step = self._step
        return [] if step is None else self._run(lambda rule: rule.last_subject(step, evidence), None, ())

    def _run(
        self, subject_of: Callable[[StepRule], StepRecord | None], record: StepRecord | None, learn_only: Iterable[str]
    ) -> list[StepFindings]:
        usable, found = None if record is None else usable_rows(record), []
        self._news = []
        with np.errstate(all="ignore"):
            for rule in list(self.rules):
                try:
                    subject = subject_of(rule)
                    findings = subject and self._apply(rule, subject, usable if subject is record else None)
                    if findings and rule.name not in learn_only:
                        found.append(findings)
                        if self._tracker.add(findings.record.step, findings):
                            self._news.append(Suspicion(rule.name, findings.severity))
                except Exception as error:
                    if self._on_error is None:
                        raise
                    self._on_error(f"the rule {rule.name}", error)
                    self.rules.remove(rule)
        return found

    def _apply(self, rule: StepRule, subject: StepRecord, usable: np.ndarray | None) -> StepFindings | None:
        usable = np.ones(len(subject.layout), bool) if usable is None else usable
        unmuted = self._mutes.unmuted_rows(rule.name, subject.layout) if self._mutes.patterns else None
        flags = rule.judge(subject, usable if unmuted is None else usable & unmuted)
        if not len(flags.rows):
            return None
        return StepFindings(type(rule), subject, flags, self._rank, self.pp_stage, unmuted, self._unobserved)

    def state_dict(self) -> dict[str, Any]:
        """Return each rule's state and the open episodes, in plain types."""
        rules = {rule.name: rule.state_dict() for rule in self.rules}
        return {"rules": rules, "episodes": {**self._tracker.state_dict(), "step": self._step}}

    def load_state_dict(self, state: Mapping[str, Any], is_own_rank: bool = True) -> list[str]:
        """Load a saved state, and return the names of the rules whose state does not fit. Those rules start afresh."""
        unfit = []
        for rule in self.rules:
            if rule.name in state["rules"] and (is_own_rank or rule.fits_other_ranks):
                try:
                    rule.load_state_dict(state["rules"][rule.name])
                except STATE_ERRORS:
                    unfit.append(rule.name)
        if is_own_rank:
            # Damaged episodes can be ignored: a fault that goes on then merely begins a new episode.
            with contextlib.suppress(*STATE_ERRORS):
                self._tracker.load_state_dict(state["episodes"])
                self._step = min(state["episodes"]["step"], state.get("step", math.inf) - 1)
        return unfit


def _depth_of(record: StepRecord) -> int:
    """Return 0 for a thinned step, 1 for a sentinel step and 2 for a full one."""
    return 0 if record.is_thinned else 2 - record.is_sentinel


def _names(layout: Layout) -> set[tuple[str, str]]:
    return {series[:2] for series in layout.series}
