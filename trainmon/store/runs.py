"""Finds the runs under a path: their rank folders, their attempts, and which steps of each are current."""

import json
import math
import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from trainmon.schema import names
from trainmon.schema.errors import InputError, suggest
from trainmon.utils.text import decode

# msProbe stamps each rank's folder on its own, in UTC+8.
_MSPROBE_ZONE = timezone(timedelta(hours=8))
_SAME_LAUNCH_SECONDS = 120


class CsvFile(NamedTuple):
    first: int
    last: int
    kind: str
    path: Path


@dataclass(eq=False)
class RankFolder:
    """`facts` is its `run.json`; empty in msProbe's folders."""

    path: Path
    rank: int
    stamp: str
    id: str
    started: float
    facts: dict[str, Any] = field(default_factory=dict)
    pp_stage: int = 0

    @cached_property
    def csv_files(self) -> list[CsvFile]:
        found = ((names.CSV_FILE.fullmatch(path.name), path) for path in self.path.iterdir())
        return sorted(CsvFile(int(m["first"]), int(m["last"]), m["kind"], path) for m, path in found if m)

    @property
    def is_closed(self) -> bool:
        """Whether its monitor has said that no more will come. msProbe's never says."""
        return self.facts.get("closed") is True

    @property
    def changed(self) -> float:
        return max(path.stat().st_mtime for path in (self.path, *(file.path for file in self.csv_files[-32:])))

    @property
    def step_interval(self) -> int:
        interval = self.facts.get("config", {}).get("step_interval")
        return interval if type(interval) is int and interval > 0 else 1

    @property
    def counts_begun(self) -> list[int]:
        """The steps at which it began to number collectives from 0."""
        steps = self.facts.get("collectives_counted_from")
        return sorted(step for step in steps if type(step) is int) if isinstance(steps, list) else []


@dataclass(eq=False)
class Attempt:
    """One launch of a run. Its steps from `abandoned_from` on were done again, or left behind, by a later one."""

    folders: list[RankFolder]
    abandoned_from: float = math.inf

    @property
    def lead(self) -> RankFolder:
        return self.folders[0]

    @property
    def described(self) -> list[RankFolder]:
        """The folders with a `run.json`: only those say how their ranks relate."""
        return [folder for folder in self.folders if folder.facts]

    @property
    def has_steps(self) -> bool:
        return any(folder.csv_files or (folder.path / names.JOURNAL_FILE).exists() for folder in self.folders)


@dataclass(eq=False)
class Run:
    id: str
    attempts: list[Attempt]

    @property
    def name(self) -> str | None:
        return self.attempts[-1].lead.facts.get("config", {}).get("run_name")

    @property
    def label(self) -> str:
        return f"{self.attempts[0].lead.stamp}-{self.id}".removeprefix("-")

    @property
    def ranks(self) -> list[int]:
        return sorted({folder.rank for attempt in self.attempts for folder in attempt.folders})

    @cached_property
    def _by_rank(self) -> dict[int, list[tuple[RankFolder, float]]]:
        by_rank: dict[int, list[tuple[RankFolder, float]]] = {}
        for attempt in self.attempts:
            for folder in attempt.folders:
                by_rank.setdefault(folder.rank, []).append((folder, attempt.abandoned_from))
        return by_rank

    def stretches(self, rank: int) -> list[tuple[RankFolder, float]]:
        """A rank's folders, oldest first, each with the step from which it is abandoned."""
        return self._by_rank[rank]


def output_folder(path: str | Path) -> Path:
    """`path`, checked; or the default output folder inside it, for one who names the training's own folder."""
    folder = Path(path).expanduser()
    if not folder.exists():
        raise InputError(f"{folder}: no such folder")
    if not folder.is_dir():
        raise InputError(f"{folder}: is a file; give the output folder or a rank folder")
    inner = folder / "monitor_output"
    is_output = not inner.is_dir() or any(names.RANK_FOLDER.fullmatch(child.name) for child in folder.iterdir())
    return folder if is_output else inner


def find_runs(folder: Path, notes: list[str]) -> list[Run]:
    """The runs in an output folder or a rank folder, the newest last."""
    children = [_rank_folder(child, notes) for child in sorted(folder.iterdir()) if child.is_dir()]
    found = [child for child in children if child is not None]
    if not found and (alone := _rank_folder(folder, notes, by_content=True)) is not None:
        found = [alone]
    by_run: dict[str, list[Attempt]] = {}
    for attempt in _group_attempts(found):
        by_run.setdefault(attempt.lead.facts.get("run_id", attempt.lead.id), []).append(attempt)
    runs = [Run(run_id, attempts) for run_id, attempts in by_run.items()]
    for run in runs:
        _mark_abandoned(run.attempts)
    return sorted(runs, key=lambda run: run.attempts[-1].lead.started)


def require_runs(folder: Path, notes: list[str]) -> list[Run]:
    runs = find_runs(folder, notes)
    if not runs:
        raise nothing_found(folder, notes)
    return runs


def nothing_found(folder: Path, notes: list[str]) -> InputError:
    if notes:
        return InputError(notes[0])
    state = "holds no monitor output" if any(folder.iterdir()) else "is empty"
    return InputError(f"{folder}: {state}; expected rank folders like Dec25_13-19-03-rank0-1a2b3c4d")


def choose_run(runs: list[Run], wanted: str) -> Run:
    """The newest run with that id, label, name, or folder id."""
    for run in reversed(runs):
        if wanted in (run.id, run.label, run.name, *(f.id for attempt in run.attempts for f in attempt.folders)):
            return run
    raise InputError(f"no run {wanted!r}{suggest(wanted, [run.id for run in runs])}")


def _rank_folder(path: Path, notes: list[str], by_content: bool = False) -> RankFolder | None:
    named = names.RANK_FOLDER.fullmatch(path.absolute().name)
    try:
        folder = _described_folder(path, notes if named or by_content else [])
        if folder is not None or not (named or by_content):
            return folder
        if named:
            return RankFolder(path, int(named["rank"]), named["stamp"], named["id"], _guess_time(named["stamp"], path))
        rank = re.search(r"rank(\d+)", path.absolute().name)
        folder = RankFolder(path, int(rank[1]) if rank else 0, "", "unnamed", 0.0)
        return folder if folder.csv_files else None
    except InputError as error:
        notes.append(str(error))
    except OSError as error:
        notes += [f"{path}: skipped: {error.strerror}"] if named else []
    return None


def _described_folder(path: Path, notes: list[str]) -> RankFolder | None:
    file = path / names.RUN_FILE
    try:
        facts = json.loads(decode(file.read_bytes()))
        if facts["format_version"] > names.FORMAT_VERSION and "attempt_id" in facts:
            raise InputError(f"{path}: has format version {facts['format_version']}; upgrade trainmon to read it")
        for key, kind in (("run_id", str), ("first_step", int), ("config", dict), ("not_observed", list)):
            if not isinstance(facts[key], kind):
                raise TypeError(key)
        # These become parts of paths.
        names.stamp_key(facts["stamp"])
        if not re.fullmatch(r"\w+", facts["run_id"]):
            raise ValueError("run_id")
        started = datetime.fromisoformat(facts["start_time"]).timestamp()
        stage = int(facts["topology"]["pp_stage"])
        return RankFolder(path, int(facts["rank"]), facts["stamp"], str(facts["attempt_id"]), started, facts, stage)
    except FileNotFoundError:
        return None
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        notes.append(f"{file}: skipped: it is damaged, or not trainmon's")
        return None


def _guess_time(stamp: str, path: Path) -> float:
    """A stamp has no year: take the latest one that does not put it after the folder's last change."""
    changed = datetime.fromtimestamp(path.stat().st_mtime, _MSPROBE_ZONE) + timedelta(days=2)
    month, day, hour, minute, second = names.stamp_key(stamp)
    year = changed.year - ((month, day) > (changed.month, changed.day))
    start = datetime(year, month, 1, tzinfo=_MSPROBE_ZONE)
    return (start + timedelta(days=day - 1, hours=hour, minutes=minute, seconds=second)).timestamp()


def _group_attempts(folders: list[RankFolder]) -> list[Attempt]:
    by_id: dict[str, Attempt] = {}
    attempts: list[Attempt] = []
    undescribed: Attempt | None = None
    taken: set[tuple[Attempt, int]] = set()
    for folder in sorted(folders, key=lambda folder: (not folder.facts, folder.started, folder.rank)):
        attempt = by_id.get(folder.id)
        if attempt is None and not folder.facts and undescribed is not None:
            is_near = folder.started - undescribed.folders[-1].started <= _SAME_LAUNCH_SECONDS
            attempt = undescribed if is_near and (undescribed, folder.rank) not in taken else None
        if attempt is None:
            attempt = Attempt([])
            attempts.append(attempt)
            undescribed = None if folder.facts else attempt
        if (attempt, folder.rank) not in taken:  # else it is a copy of that folder
            taken.add((attempt, folder.rank))
            attempt.folders.append(folder)
        by_id[folder.id] = attempt
    for attempt in attempts:
        attempt.folders.sort(key=lambda folder: (not folder.facts, folder.rank))
    return sorted(attempts, key=lambda attempt: attempt.lead.started)


def _mark_abandoned(attempts: list[Attempt]) -> None:
    """Walk from the newest attempt to the one it resumed from, and so on. What is off that line is abandoned."""
    known = {attempt.lead.id for attempt in attempts}
    limit, parent = math.inf, None
    for attempt in reversed(attempts):
        if parent in known and attempt.lead.id != parent:
            attempt.abandoned_from = 0
            continue
        attempt.abandoned_from = limit
        facts = attempt.lead.facts
        if attempt is not attempts[0] and attempt.has_steps:
            limit = min(limit, facts.get("first_step", 0))
        # An attempt that recorded nothing does not choose the line.
        parent = str(facts.get("resumed_from")) if limit < math.inf else None
