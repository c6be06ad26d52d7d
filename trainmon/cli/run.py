"""`trainmon run` monitors the trainings of any command, and prints their incidents and verdicts."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

from trainmon.analysis.report import TOP, Report, analyse
from trainmon.analysis.watch import POLL_SECONDS, Watch
from trainmon.cli.child import Child, leave_with, signal_in
from trainmon.cli.printing import command_line, print_incident, print_notes, print_report
from trainmon.config import load_config
from trainmon.config.files import is_preset
from trainmon.config.unedited import changes_for
from trainmon.notify.notifier import Notifier
from trainmon.schema import names
from trainmon.schema.errors import InputError
from trainmon.store.status import note_signal, read_status
from trainmon.utils.progress import hide_progress
from trainmon.utils.text import printable

_NOTHING = (
    "nothing trained: no torch optimizer ran on a module. If one did, install trainmon with pip into the Python that "
    "the command uses, let the variables TRAINMON_RUN* through to it, and call gc.freeze() only after the first step."
)


def run(arguments: Namespace) -> int:
    command = arguments.words[arguments.words[:1] == ["--"] :]
    if not command:
        raise InputError("give the command to run, as in: trainmon run -- python train.py")
    config = load_config(arguments.config)
    output = changes_for(config, arguments.output)["output_dir"]
    is_new = not output.exists()
    try:
        output.mkdir(parents=True, exist_ok=True)
        # The folder is on the output's file system, which the ranks on other hosts share.
        attempts = tempfile.TemporaryDirectory(prefix=".run-", dir=output, ignore_cleanup_errors=True)
    except OSError as error:
        raise InputError(f"cannot write in {output}: {error.strerror}") from None
    source = arguments.config if is_preset(arguments.config) else str(Path(arguments.config).expanduser().absolute())
    variables = {names.RUN_VARIABLE: source, names.OUTPUT_VARIABLE: str(output), names.ATTEMPTS_VARIABLE: attempts.name}
    hide_progress()
    try:
        # Standard output is the command's alone.
        with attempts, Notifier.of(config.alert) as notifier, contextlib.redirect_stdout(sys.stderr):
            job = _Job(Path(attempts.name), notifier)
            status = job.follow(Child(command, {**os.environ, **variables}))
            with contextlib.suppress(OSError):  # A closed terminal must not change the status.
                job.print_verdicts()
    finally:
        with contextlib.suppress(OSError):
            if is_new:
                output.rmdir()
    has_failed = not job.reports or any(one.has_incident(arguments.fail_on) for one in job.reports.values())
    return leave_with(status or int(has_failed and arguments.fail_on is not None))


class _Job:
    """A `_Job` follows the attempts that a command's processes register in the folder `attempts`."""

    def __init__(self, attempts: Path, notifier: Notifier) -> None:
        self._attempts, self._notifier = attempts, notifier
        self._folders: dict[str, Path] = {}
        self._watches: dict[str, Watch] = {}
        self._printed: set[tuple[str, str]] = set()
        self._troubles: dict[str, str] = {}
        self.reports: dict[str, Report] = {}

    def follow(self, child: Child) -> int:
        """Print incidents until the command has ended, and return its exit status."""
        pause = POLL_SECONDS
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = child.wait(pause)
                break
            started = time.monotonic()
            self._poll(is_last=False)
            pause = max(POLL_SECONDS, time.monotonic() - started)
        with contextlib.suppress(OSError):
            self._note_signal(child, status)
        self._poll(is_last=True)
        child.restore_handlers()
        return status

    def _find_attempts(self) -> None:
        with contextlib.suppress(OSError):
            for file in sorted(self._attempts.iterdir(), key=lambda file: file.stat().st_mtime):
                if file.stem not in self._folders and (folder := os.fsdecode(file.read_bytes())):
                    self._folders[file.stem] = Path(folder)
                    self._watches[file.stem] = Watch(partial(analyse, folder, file.stem, runners={}))

    def _poll(self, is_last: bool) -> None:
        self._find_attempts()
        for attempt, watch in self._watches.items():
            if watch.is_over and not is_last:
                continue
            try:
                report, new = watch.poll(is_last)
                self._troubles.pop(attempt, None)
                self.reports[report.run] = report
                self._notifier.send(report, new)
                for incident in new if not is_last else ():
                    if (report.run, incident.id) not in self._printed and not incident.abandoned:
                        self._printed.add((report.run, incident.id))
                        print("\ntrainmon: ", end="")
                        print_incident(len(self._printed), incident)
            except Exception as error:  # Whatever goes wrong here, the training goes on.
                self._troubles[attempt] = f"{self._folders[attempt]}: {error}"

    def _note_signal(self, child: Child, status: int) -> None:
        """Record the signal that has ended ranks on this host, where that is known."""
        self._find_attempts()
        folders = (folder for attempt, output in self._folders.items() for folder in output.glob(f"*-rank*-{attempt}"))
        statuses = ((folder, read_status(folder, [])) for folder in folders)
        dead = [(folder, one) for folder, one in statuses if one and not one.ending and one.process.is_alive() is False]
        for folder, one in dead:
            # A launcher's own status says nothing of its several ranks, but it passes on the signals that it gets.
            number = signal_in(status) if len({one.process for _, one in dead}) == 1 else None
            if number := number or child.received:
                note_signal(folder, one, number.name)

    def print_verdicts(self) -> None:
        for report in self.reports.values():
            print("\ntrainmon: ", end="")
            print_report(report, TOP)
            print_notes(report.notes)
            print(printable(f"More: {command_line('trainmon', 'report', report.folder, '--run', report.run)}"))
        for trouble in self._troubles.values():
            print(printable(f"trainmon: no verdict: {trouble}"))
        if not self._watches:
            print(f"trainmon: {_NOTHING}")
