"""This module folds findings into episodes, for the rules on one rank and those across ranks alike."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from trainmon.detect.episodes import StepFindings
from trainmon.detect.rule import Diagnosis
from trainmon.schema.findings import SEVERITIES, Episode, parse_episode, strict_json

# A fault that comes back at the same tensor within this many steps is the same fault.
RELAPSE_STEPS = 20
# One rule on one rank has at most this many episodes of each severity. The last of them absorbs all later findings.
MAX_EPISODES = 200
WHOLE_RUN = 2**52


class EpisodeTracker:
    """An `EpisodeTracker` keeps each episode open for a while under some subjects, so that new findings can join it.

    A subject is a tuple of plain values, such as a rule's name and a tensor's name. The caller advances `now`, which
    counts steps.
    """

    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self.now = 0
        self._open: dict[tuple[Any, ...], tuple[Episode, float]] = {}

    def find(self, subject: tuple[Any, ...]) -> Episode | None:
        """Return the episode that is still open under `subject`, or None."""
        episode, until = self._open.get(subject, (None, -1))
        return episode if self.now <= until else None

    def wait_for(self, is_out_of_sight: Callable[[Episode], bool], earlier_step: int | None, step: int) -> None:
        """Take each fault to go on that was there at `earlier_step`, the last observed, if `step` cannot show it.

        Its patience runs out meanwhile, so the first step that lacks it after a long gap ends its episode.
        """
        going_on = []
        for subject, (episode, until) in self._open.items():
            if self.now <= until < WHOLE_RUN and episode.last_step == earlier_step and is_out_of_sight(episode):
                self._open[subject] = episode, max(until, self.now + 1)
                going_on.append(episode)
        for episode in going_on:
            episode.last_step, episode.open_until = step, max(episode.open_until, step)

    def extend(self, episode: Episode, step: int, count: int, subject: tuple[Any, ...], quiet_steps: float) -> None:
        """Add `count` findings to `episode`, and keep it open under `subject` through `quiet_steps` quiet steps."""
        if not episode.count:
            self.episodes.append(episode)
        episode.count, episode.last_step = episode.count + count, step
        self._open[subject] = episode, self.now + 1 + quiet_steps

    def add(self, step: int, findings: StepFindings) -> bool:
        """Add a step rule's findings to its ongoing episode, else to a recent one at that tensor, else to a new one.

        A fault that may pass and has done no harm ends at its first quiet step, so that it takes in no later fault.
        Return whether flagged rows, not a diagnosis, have begun an episode or made it worse.
        """
        if findings.flags.diagnosis is not None:
            self._add_diagnosis(step, findings, findings.flags.diagnosis)
            return False
        rule, severity = findings.rule, findings.severity
        episode = self.find((rule.name,))
        if episode is None:
            alike = [one for one in self.episodes if (one.origin.rule, one.severity) == (rule.name, severity)]
            if len(alike) >= MAX_EPISODES:
                relapse = -1 if rule.is_harmless(severity) else RELAPSE_STEPS
                self.extend(alike[-1], step, len(findings), alike[-1].tensor, relapse)
                return False
            episode = self.find((new := findings.start_episode()).tensor) or new
        is_news = not episode.count or SEVERITIES.index(severity) < SEVERITIES.index(episode.severity)
        episode.severity = min(episode.severity, severity, key=SEVERITIES.index)
        unbroken = rule.name, None
        # Some healthy models have harmless findings all the time, which must not keep an earlier fault open.
        if rule.is_harmless(severity) and severity != episode.severity and self.find(unbroken) is not episode:
            episode.count, episode.last_step = episode.count + len(findings), step
            return False
        if rule.may_pass:
            self._open[unbroken] = episode, self.now + 1
        relapse, patience = (0, 0) if rule.is_harmless(episode.severity) else (RELAPSE_STEPS, rule.patience)
        self.extend(episode, step, len(findings), episode.tensor, relapse)
        if findings.reaches_next_step:
            episode.open_until = step + 1 + rule.patience
            self.extend(episode, step, 0, (rule.name,), patience)
        return is_news

    def _add_diagnosis(self, step: int, findings: StepFindings, found: Diagnosis) -> None:
        episode = self.find(subject := (findings.rule.name, found.cause))
        if found.has_passed:
            if episode is not None:
                episode.severity, episode.message = "info", f"{episode.message} {found.message}"
                self.extend(episode, step, 1, subject, -1)
            return
        episode = episode or findings.start_episode()
        if SEVERITIES.index(found.severity) < SEVERITIES.index(episode.severity):
            episode.severity, episode.message = found.severity, found.message
        episode.open_until = step + 1 + findings.rule.patience
        self.extend(episode, step, 1, subject, WHOLE_RUN)

    def state_dict(self) -> dict[str, Any]:
        """Return the episodes that are still open, in plain types."""
        entries = (item for item in self._open.items() if item[1][1] > self.now)
        still_open = [[list(key), until, strict_json(asdict(one))] for key, (one, until) in entries]
        return {"now": self.now, "open": still_open}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Reopen saved episodes. Each enters `episodes` only if it goes on, and then counts only its new findings."""
        distinct: dict[object, Episode] = {}
        self.now = int(state["now"])
        for subject, until, stored in state["open"]:
            episode = parse_episode({**stored, "count": 0})
            self._open[tuple(subject)] = distinct.setdefault(episode.identity, episode), float(until)
