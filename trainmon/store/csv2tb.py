"""Converts CSV files into TensorBoard events: one TensorBoard run per run and rank."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from trainmon import records
from trainmon.errors import InputError
from trainmon.store import names
from trainmon.store.disk import replace_file
from trainmon.store.events import EventEncoder, file_header
from trainmon.store.progress import file_progress
from trainmon.store.reader import RecordReader, Selection, check_kinds
from trainmon.store.runs import CsvFile, RankFolder, Run, output_folder, require_runs

DEFAULT_FOLDER = "csv2tb"
_MANIFEST = "converted.json"
_OPS = [stat for stat in records.STATS if stat not in ("infs", "numel", "checksum")]


@dataclass
class Conversion:
    output: Path
    converted: list[Path] = field(default_factory=list)
    up_to_date: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Job:
    """One rank of one run."""

    def __init__(self, run: Run, rank: int, output: Path, kinds: Collection[str] | None) -> None:
        self.folder = output / run.label / f"rank{rank}"
        self.notes: list[str] = []
        try:
            earlier = json.loads((self.folder / _MANIFEST).read_bytes())
            # A new file makes TensorBoard drop all that older ones hold, so it must have their kinds too.
            kinds = None if kinds is None or earlier["kinds"] is None else {*kinds, *earlier["kinds"]}
            fingerprint = earlier["sources"] if (self.folder / earlier["events"]).exists() else None
        except (OSError, ValueError, KeyError, TypeError):
            fingerprint = None
        self.kinds = None if kinds is None else sorted(kinds)
        self.sources = [(folder, Selection(0, stop, kinds)) for folder, stop in run.stretches(rank)]
        self.files = [file for folder, selection in self.sources for file in selection.files(folder)]
        states = [(file.path.name, (stat := file.path.stat()).st_size, stat.st_mtime_ns) for file in self.files]
        self.fingerprint = hashlib.sha256(ascii(states).encode()).hexdigest()
        self.is_up_to_date = self.fingerprint == fingerprint

    def convert(self, on_file: Callable[[CsvFile], object]) -> bool:
        """Whether there was anything to write. TensorBoard sees the file only once it is whole."""
        self.folder.mkdir(parents=True, exist_ok=True)
        temporary = self.folder / f".converting.{os.getpid()}.{id(self)}"
        try:
            with temporary.open("wb") as file:
                self._write_events(file.write, on_file)
            if not temporary.stat().st_size:
                return False
            # TensorBoard reads files in the order of their names, and never one that it has seen before.
            taken = [int(path.name.split(".")[3]) for path in self.folder.glob("events.out.tfevents.[0-9]*.csv2tb")]
            name = f"events.out.tfevents.{max([int(time.time()) - 1, *taken]) + 1}.csv2tb"
            temporary.replace(self.folder / name)
        finally:
            temporary.unlink(missing_ok=True)
        manifest = {"kinds": self.kinds, "sources": self.fingerprint, "events": name}
        replace_file(self.folder / _MANIFEST, json.dumps(manifest).encode())
        return True

    def _write_events(self, write: Callable[[bytes], object], on_file: Callable[[CsvFile], object]) -> None:
        reader = RecordReader(self.notes, on_file)
        encoder = None
        for folder, selection in self.sources:
            for record in reader.read(folder, selection):
                wall_time = record.scalar(records.WALL_TIME) or folder.started
                if encoder is None:
                    has_stages = any(series.vpp_stage for series in record.layout.series)
                    encoder = EventEncoder(_OPS, has_stages or _virtual_stages(folder) > 1)
                    write(file_header(record.step, wall_time))
                write(encoder.encode(record, wall_time))


def _virtual_stages(folder: RankFolder) -> int:
    return folder.facts.get("topology", {}).get("virtual_stages", 1)


def convert(
    path: str | Path,
    output: str | Path | None = None,
    kinds: Collection[str] | None = None,
    time_start: str | None = None,
    time_end: str | None = None,
    jobs: int | None = None,
) -> Conversion:
    """Convert every run under `path` that has a launch between the two stamps. Ranks are converted in parallel."""
    source = output_folder(path)
    result = Conversion(source / DEFAULT_FOLDER if output is None else Path(output).expanduser())
    runs = require_runs(source, result.notes)
    check_kinds(kinds, runs)
    if time_start or time_end:
        runs = _started_within(runs, time_start, time_end)
    every = [_Job(run, rank, result.output, kinds) for run in runs for rank in run.ranks]
    result.up_to_date = [job.folder for job in every if job.is_up_to_date]
    due = [job for job in every if job.files and not job.is_up_to_date]
    with (
        file_progress("csv2tb", sum(len(job.files) for job in due)) as on_file,
        ThreadPoolExecutor(jobs or min(8, os.cpu_count() or 1)) as pool,
    ):
        try:
            written = list(pool.map(lambda job: job.convert(on_file), due))
        except OSError as error:
            raise InputError(f"cannot write under {result.output}: {error.strerror or error}") from None
    result.converted = [job.folder for job, is_written in zip(due, written, strict=True) if is_written]
    result.notes += [note for job in due for note in job.notes]
    if not (result.converted or result.up_to_date):
        raise InputError(
            result.notes[0] if result.notes else f"{source}: holds no CSV rows{' of those kinds' * bool(kinds)}"
        )
    return result


def _started_within(runs: list[Run], start: str | None, end: str | None) -> list[Run]:
    def is_within(run: Run) -> bool:
        stamps = {folder.stamp for attempt in run.attempts for folder in attempt.folders} - {""}
        return any(names.stamp_within(stamp, start, end) for stamp in stamps)

    try:
        chosen = [run for run in runs if is_within(run)]
    except ValueError as error:
        raise InputError(str(error)) from None
    if not chosen:
        raise InputError(f"no run began in that time range; there are: {', '.join(run.label for run in runs)}")
    return chosen
