"""One run on the page: its index, its incidents and its conversion, each kept up to date in the background."""

import contextlib
import threading
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmon.analysis.cross_rank import CrossRankRunner
from trainmon.analysis.report import Report, analyse
from trainmon.config.alerts import RULES
from trainmon.detect.cross_rank.stops import is_writing
from trainmon.schema.errors import InputError
from trainmon.store.csv2tb import DEFAULT_FOLDER, Conversion, convert
from trainmon.store.cube import Cubes
from trainmon.store.index import FOLDER, Index
from trainmon.store.runs import Run
from trainmon_tb.jobs import Job
from trainmon_tb.logdirs import leads_out

MOST_INCIDENTS = 2000
_SECONDS_TO_WRITE_A_STEP = 0.5


class RunState:
    def __init__(self, key: str, folder: Path, run: Run, roots: list[Path]) -> None:
        self.key, self.folder, self.run, self._roots = key, folder, run, roots
        self.index = Index(None if leads_out(folder / FOLDER, roots) else folder / FOLDER)
        self.cubes = Cubes(self.index)
        self.indexing, self.judging, self.converting = Job(), Job(), Job()
        self.conversion: Conversion | None = None
        self._report: Report | None = None
        self._is_judged = False
        self._runners: dict[str, CrossRankRunner] = {}
        # The state of the files when each job last began.
        self._begun_at: dict[Job, object] = {}
        self._lock = threading.Lock()

    def report(self) -> Report:
        """At first, of the stored findings alone."""
        with self._lock:
            if self._report is None:
                self._report = analyse(self.folder, self.run.id, stored_only=True)
            return self._report

    def refresh(self) -> None:
        """Start on what is new in the files."""
        self.report()  # before other threads compete with it
        run, state = self.run, _state_of(self.run)
        for job, work in ((self.indexing, lambda: self.index.update(run, self.indexing)), (self.judging, self._judge)):
            if self._begun_at.get(job) != state and job.start(work):
                self._begun_at[job] = state

    def _judge(self) -> None:
        self._report = analyse(self.folder, self.run.id, runners=self._runners)
        # In a live run, the rules across ranks go only as far as all ranks had come at the look before.
        if len(self.run.ranks) > 1 and any(map(is_writing, self.run.attempts[-1].described)):
            time.sleep(_SECONDS_TO_WRITE_A_STEP)
            self._report = analyse(self.folder, self.run.id, runners=self._runners)
        self._is_judged = True

    def summary(self) -> dict[str, Any]:
        # Read first, so that a job that is said to be over has left its results.
        jobs = {"indexing": self.indexing.state(), "judging": self.judging.state()}
        is_judged, report = self._is_judged, self.report()
        across = [name for name, rule in RULES.items() if rule.compares_ranks and len(self.run.ranks) > 1]
        return {
            **replace(report, notes=list(dict.fromkeys(report.notes + self.index.notes))).to_dict(MOST_INCIDENTS),
            **jobs,
            "run": self.key,
            "is_judged": is_judged,
            "is_closed": report.is_closed,
            "pending_rules": [] if is_judged else across,
            "index_version": self.index.version,
            "ops": self.index.ops(),
        }

    def start_conversion(self, kinds: Collection[str] | None) -> bool:
        output = self.folder / DEFAULT_FOLDER
        if any(leads_out(folder, self._roots) for folder in (output, output / self.run.label)):
            raise InputError(f"{output}: links out of the log folder")

        def work() -> None:
            self.conversion = None
            self.conversion = convert(self.folder, output, kinds, run=self.run.id, on_progress=self.converting.advance)

        return self.converting.start(work)


def _state_of(run: Run) -> object:
    states: list[object] = []
    for folder in (folder for attempt in run.attempts for folder in attempt.folders):
        with contextlib.suppress(OSError):
            states.append(bool(folder.facts) and is_writing(folder))
            files = (path for path in folder.path.iterdir() if path.suffix in (".csv", ".json", ".jsonl"))
            states.append(
                hash(frozenset((path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in files))
            )
    return states
