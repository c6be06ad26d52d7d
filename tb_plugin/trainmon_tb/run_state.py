"""This module holds the state that the tab keeps for one run between requests."""

import threading
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainmon.reading import Incident, Report, Run, RunReader, analyse, checks_of
from trainmon_tb.jobs import Job
from trainmon_tb.logdirs import leads_out, name_in_tensorboard
from trainmon_tb.series import with_spans

MOST_INCIDENTS = 2000


class RunState(RunReader):
    """A `RunState` is a reader that keeps its index, its report and its conversion current in background jobs."""

    def __init__(self, key: str, folder: Path, run: Run, roots: dict[Path, str]) -> None:
        super().__init__(folder, run, lambda path: not leads_out(path, roots))
        self.key = key
        # The default output folder's name tells no two experiments apart.
        place = name_in_tensorboard(folder, roots)
        self._place = folder.name if place == "." and len(roots) > 1 else place
        self._place = self._place.removesuffix("monitor_output").strip("./")
        self._fingerprint: object = None
        self._latest_chain: tuple[object, list[dict[str, Any]]] = None, []
        self.indexing, self.judging, self.converting = Job(), Job(), Job()
        self.converted: Any = None
        self._report: Report | None = None
        self._is_judged = False
        # A job starts again only when the files' fingerprint differs from the fingerprint at its last start.
        self._begun_at: dict[Job, object] = {}
        self._lock = threading.Lock()

    def report(self) -> Report:
        """Return the latest report. Until the rules have run in the background, it has only the stored findings."""
        with self._lock:
            if self._report is None:
                self._report = analyse(self.folder, self.run.id, stored_only=True)
            return self._report

    def refresh(self) -> None:
        """Start indexing and analysis in the background, if the run's files have changed since they last started."""
        self.report()  # The first answer should not compete with the jobs' threads.
        update, fingerprint = partial(self.index.update, self.run, self.indexing.advance), self.fingerprint()
        self._fingerprint = fingerprint
        for job, work in ((self.indexing, update), (self.judging, self._judge)):
            if self._begun_at.get(job) != fingerprint and job.start(work):
                self._begun_at[job] = fingerprint

    def _judge(self) -> None:
        for report in self.reports():
            self._report = report
        self._is_judged = True

    def finish(self) -> None:
        """Index and judge the run on the calling thread."""
        self.index.update(self.run, self.indexing.advance)
        self._report, self._is_judged = analyse(self.folder, self.run.id), True

    def chain(self, incident: Incident, report: Report) -> list[dict[str, Any]]:
        """Return the incident's links, each with its chart's steps. The latest are kept, since several views ask."""
        key, (known, links) = (incident, self.index.version), self._latest_chain
        if key != known:
            links = with_spans(self.cubes, incident.step, super().chain(incident, report))
            self._latest_chain = key, links
        return links

    def listing(self) -> dict[str, Any]:
        names = {"label": self.run.label, "name": self.run.name, "place": self._place}
        return {"id": self.key, **names, "folder": str(self.folder)}

    def facts(self) -> dict[str, Any]:
        """Return the run's folder and label, and the metadata of each of its attempts."""
        return {"folder": str(self.folder), "label": self.run.label, "attempts": self.describe_attempts()}

    def summary(self, most_incidents: int = MOST_INCIDENTS) -> dict[str, Any]:
        """Return the report, the jobs' progress and the available statistics, as the `report` route sends them."""
        # The jobs' states are read before the report, so that a job shown as finished has its results in the report.
        jobs = {"indexing": self.indexing.state(), "judging": self.judging.state()}
        is_judged, report = self._is_judged, self.report()
        stored = replace(report, notes=list(dict.fromkeys(report.notes + self.index.notes))).to_dict(most_incidents)
        # The page asks again every few seconds, and the ranks have a route of their own.
        attempts = [{**one, "ranks": len(one["ranks"])} for one in stored["attempts"]]
        return {
            **stored,
            "ranks": len(stored["ranks"]),
            "attempts": attempts,
            **jobs,
            "run": self.key,
            "is_judged": is_judged,
            "is_behind": any(begun != self._fingerprint for begun in self._begun_at.values()),
            "is_closed": report.is_closed,
            "is_open": any(rank.state in ("running", "stalled") for rank in report.standing.ranks)
            and not report.is_closed,
            "silent_seconds": self.silent_seconds(),
            "launches": self.launches(),
            "checks": checks_of(report, is_judged),
            "scalars": self.cubes.layers("scalars")[1],
            "pending_rules": [] if is_judged else self.cross_rank_rules(),
            "index_version": self.index.version,
            "ops": self.index.ops(),
        }

    def start_conversion(self, kinds: Collection[str] | None) -> bool:
        """Start converting the run to TensorBoard events. Return False if a conversion is already running."""
        convert = self.conversion(kinds)

        def work() -> None:
            self.converted = None
            self.converted = convert(on_progress=self.converting.advance)

        return self.converting.start(work)
