"""The runs under the log folders, each with what has been worked out about it so far."""

import hashlib
import threading
from pathlib import Path

from trainmon.schema.errors import InputError, suggest
from trainmon.store.runs import Run, find_runs
from trainmon_tb.logdirs import leads_out, output_folders
from trainmon_tb.run_state import RunState


class RunRegistry:
    def __init__(self, roots: list[Path]) -> None:
        self.roots = roots
        self.notes: list[str] = []
        self._states: dict[str, RunState] = {}
        self._lock = threading.Lock()

    def look(self) -> list[RunState]:
        """Look at the folders again. The newest run is first."""
        with self._lock:
            notes = [f"{root}: no such folder" for root in self.roots if not root.is_dir()]
            found: dict[str, RunState] = {}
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
                    known = self._states.get(key)
                    found[key] = known if known and known.folder == folder else RunState(key, folder, run, self.roots)
                    found[key].run = run
            self._states = dict(sorted(found.items(), key=lambda item: -item[1].run.attempts[-1].lead.started))
            self.notes = notes
            return list(self._states.values())

    def _is_within(self, run: Run, notes: list[str]) -> bool:
        folders = (folder.path for attempt in run.attempts for folder in attempt.folders)
        outside = next((path for path in folders if leads_out(path, self.roots)), None)
        if outside is not None:
            notes.append(f"{outside}: skipped: it links out of the log folder; --logdir_spec can name its real place")
        return outside is None

    def choose(self, wanted: str | None, is_fresh: bool = False) -> RunState:
        """By id, label or name; with none, the newest run that has begun."""
        states = self.look() if is_fresh or not self._states else list(self._states.values())
        if not states:
            raise InputError(self.notes[0] if self.notes else "the log folder holds no monitor output")
        if not wanted:
            return next((one for one in states if any(each.has_steps for each in one.run.attempts)), states[0])
        for state in states:
            attempts = (folder.id for attempt in state.run.attempts for folder in attempt.folders)
            if wanted == state.key or (
                wanted not in self._states and wanted in (state.run.label, state.run.name, *attempts)
            ):
                return state
        if not is_fresh:
            return self.choose(wanted, True)
        raise InputError(f"no run {wanted!r}{suggest(wanted, [state.key for state in states])}")
