"""The runs under the log folders, each with what has been worked out about it so far."""

import hashlib
import threading
from pathlib import Path

from trainmon.errors import InputError, suggest
from trainmon.store.runs import Run, find_runs
from trainmon_tb.logdirs import leads_out, output_folders
from trainmon_tb.study import Study


class Catalogue:
    def __init__(self, roots: list[Path]) -> None:
        self.roots = roots
        self.notes: list[str] = []
        self._studies: dict[str, Study] = {}
        self._lock = threading.Lock()

    def look(self) -> list[Study]:
        """Look at the folders again. The newest run is first."""
        with self._lock:
            notes = [f"{root}: no such folder" for root in self.roots if not root.is_dir()]
            found: dict[str, Study] = {}
            for folder in dict.fromkeys(one for root in self.roots for one in output_folders(root)):
                try:
                    runs = [run for run in find_runs(folder, notes) if self._is_within(run, notes)]
                except OSError as error:
                    notes.append(f"{folder}: skipped: {error.strerror}")
                    continue
                for run in runs:
                    key = run.id
                    if key in found:  # a copy
                        key += "-" + hashlib.sha256(bytes(folder)).hexdigest()[:6]
                    known = self._studies.get(key)
                    found[key] = known if known and known.folder == folder else Study(key, folder, run, self.roots)
                    found[key].run = run
            self._studies = dict(sorted(found.items(), key=lambda item: -item[1].run.attempts[-1].lead.started))
            self.notes = notes
            return list(self._studies.values())

    def _is_within(self, run: Run, notes: list[str]) -> bool:
        folders = (folder.path for attempt in run.attempts for folder in attempt.folders)
        outside = next((path for path in folders if leads_out(path, self.roots)), None)
        if outside is not None:
            notes.append(f"{outside}: skipped: it links out of the log folder; --logdir_spec can name its real place")
        return outside is None

    def choose(self, wanted: str | None, is_fresh: bool = False) -> Study:
        """By id, label or name; with none, the newest run that has begun."""
        studies = self.look() if is_fresh or not self._studies else list(self._studies.values())
        if not studies:
            raise InputError(self.notes[0] if self.notes else "the log folder holds no monitor output")
        if not wanted:
            return next((one for one in studies if any(each.has_steps for each in one.run.attempts)), studies[0])
        for study in studies:
            attempts = (folder.id for attempt in study.run.attempts for folder in attempt.folders)
            if wanted == study.key or (
                wanted not in self._studies and wanted in (study.run.label, study.run.name, *attempts)
            ):
                return study
        if not is_fresh:
            return self.choose(wanted, True)
        raise InputError(f"no run {wanted!r}{suggest(wanted, [study.key for study in studies])}")
