"""This module folds findings into episodes, for the rules on one rank and those across ranks alike."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from trainmon.detect.episodes import StepFindings
from trainmon.schema.findings import Episode, parse_episode, strict_json

# A fault that comes back at the same tensor within this many steps is the same fault.
RELAPSE_STEPS = 20
# One rule on one rank has at most this many episodes. The last of them absorbs all later findings.
MAX_EPISODES = 200


class EpisodeTracker:
    """An `EpisodeTracker` keeps each episode open for a while under some subjects, so that new findings can join it.

    A subject is a tuple of plain values, such as a rule's name and a tensor's name. The caller advances `now`, which
    counts steps.
    """

    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self.now = 0
        self._open: dict[tuple[Any, ...], tuple[Episode, float]] = {}
        self._counts: Counter[str] = Counter()

    def find(self, subject: tuple[Any, ...]) -> Episode | None:
        """Return the episode that is still open under `subject`, or None."""
        episode, until = self._open.get(subject, (None, -1))
        return episode if self.now <= until else None

    def extend(self, episode: Episode, step: int, count: int, subject: tuple[Any, ...], quiet_steps: float) -> None:
        """Add `count` findings to `episode`, and keep it open under `subject` through `quiet_steps` quiet steps."""
        if not episode.count:
            self.episodes.append(episode)
            self._counts[episode.origin.rule] += 1
        episode.count, episode.last_step = episode.count + count, step
        self._open[subject] = episode, self.now + 1 + quiet_steps

    def add(self, step: int, findings: StepFindings) -> None:
        """Add a step rule's findings to its ongoing episode, else to a recent one at that tensor, else to a new one."""
        rule = findings.rule
        if self._counts[rule.name] >= MAX_EPISODES:
            episode = next(one for one in reversed(self.episodes) if one.origin.rule == rule.name)
        else:
            episode = self.find((rule.name,)) or self.find((new := findings.start_episode()).tensor) or new
        self.extend(episode, step, len(findings), episode.tensor, RELAPSE_STEPS)
        if findings.reaches_next_step and self._counts[rule.name] < MAX_EPISODES:
            episode.open_until = step + 1 + rule.patience
            self.extend(episode, step, 0, (rule.name,), rule.patience)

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
