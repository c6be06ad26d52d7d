"""This module writes and reads the journal, `anomalies.jsonl`.

The append-only lines record the start and growth of each episode, and which steps each rule has judged.
"""

import dataclasses
import json
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from trainmon.schema.findings import Episode, parse_episode, strict_json
from trainmon.utils.files import MAX_LINE_BYTES

_GROWING = ("count", "last_step", "open_until")
# These fields are written again only if one of them has changed.
_REVISED = ("severity", "message")
_revision = attrgetter(*_REVISED)


def _line(content: dict[str, Any]) -> bytes:
    return (json.dumps(strict_json(content), allow_nan=False) + "\n").encode()


def _extent(episode: Episode) -> tuple[int, int]:
    return episode.count, episode.last_step


class JournalWriter:
    """A `JournalWriter` encodes what has changed since its previous call as lines to append to the journal."""

    def __init__(self) -> None:
        # Each episode was last written with this count and this last step.
        self._extents: list[tuple[int, int]] = []
        self._revisions: list[tuple[str, str]] = []
        self._judged: dict[str, Any] = {}

    def started(self, episodes: list[Episode]) -> bytes:
        """Return a line for each episode that has none yet."""
        lines = []
        for episode in episodes[len(self._extents) :]:
            lines.append(_line({"type": "episode", "number": len(self._extents), **dataclasses.asdict(episode)}))
            self._extents.append(_extent(episode))
            self._revisions.append(_revision(episode))
        return b"".join(lines)

    def judged(self, episodes: list[Episode], spans: dict[str, list[int]]) -> bytes:
        """Return a line with the judged steps and the episodes' growth, or empty bytes if nothing is new.

        Both share one line, so that a truncated file never claims steps whose findings it lacks.
        """
        grown = [number for number, extent in enumerate(self._extents) if _extent(episodes[number]) != extent]
        if not grown and spans == self._judged:
            return b""
        earlier, self._judged = self._judged, {rule: list(span) for rule, span in spans.items()}
        last = max((last for _, last in spans.values()), default=0)
        # A long run writes many of these lines, so one step number stands for all rules if they advanced together.
        have_gone_on = spans == {rule: [first, last] for rule, (first, _) in earlier.items()}
        growth = [self._growth(number, episodes[number]) for number in grown]
        return _line({"type": "judged", **({"step": last} if have_gone_on else {"rules": spans}), "episodes": growth})

    def _growth(self, number: int, episode: Episode) -> dict[str, Any]:
        keys = _GROWING + (_REVISED if _revision(episode) != self._revisions[number] else ())
        self._extents[number], self._revisions[number] = _extent(episode), _revision(episode)
        return {"number": number, **{key: getattr(episode, key) for key in keys}}


@dataclasses.dataclass
class Journal:
    """A `Journal` holds the content of one `anomalies.jsonl`: its episodes by number, and the judged steps."""

    numbered: dict[int, Episode] = dataclasses.field(default_factory=dict)
    # Each rule's name maps to the first and the last step that the rule has judged.
    judged: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)

    def of_rules(self, is_kept: Callable[[str], bool]) -> "Journal":
        numbered = {number: episode for number, episode in self.numbered.items() if is_kept(episode.origin.rule)}
        return Journal(numbered, {rule: span for rule, span in self.judged.items() if is_kept(rule)})


def read_journal(path: Path, notes: list[str]) -> Journal:
    """Read a journal up to its first damaged line. A missing file gives an empty journal."""
    journal = Journal()
    try:
        with path.open("rb") as file:
            _read_lines(iter(partial(file.readline, MAX_LINE_BYTES), b""), journal, path, notes)
    except FileNotFoundError:
        pass
    except OSError as error:
        notes.append(f"{path}: skipped: {error.strerror}")
    return journal


def _read_lines(lines: Iterable[bytes], journal: Journal, path: Path, notes: list[str]) -> None:
    episodes = journal.numbered
    for line_number, line in enumerate(lines, 1):
        try:
            if len(line) == MAX_LINE_BYTES:
                raise ValueError
            entry: Any = json.loads(line) if line.strip() else {"type": None}
            if entry["type"] == "episode":
                episodes[entry["number"]] = parse_episode(entry)
            elif entry["type"] == "judged":
                given = entry.get("rules", journal.judged)
                spans = {rule: (int(first), int(entry.get("step", last))) for rule, (first, last) in given.items()}
                # After the folder was deleted, a line may refer to an episode that has not been written again yet.
                for growth in (growth for growth in entry["episodes"] if growth["number"] in episodes):
                    vars(episode := episodes[growth["number"]]).update({key: int(growth[key]) for key in _GROWING})
                    if revised := {key: growth[key] for key in _REVISED if key in growth}:
                        episodes[growth["number"]] = parse_episode({**vars(episode), **revised})
                journal.judged = spans
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            too_long = f"over the limit of {MAX_LINE_BYTES >> 20} MiB"
            trouble = too_long if len(line) == MAX_LINE_BYTES else "torn or damaged"
            notes.append(f"{path}: line {line_number} is {trouble}; later steps are judged from the CSV files")
            return
