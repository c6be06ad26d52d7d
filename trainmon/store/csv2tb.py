"""This module converts CSV files to TensorBoard events: one TensorBoard run per rank, and one for the merged ranks."""

import hashlib
import itertools
import json
import os
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from trainmon.schema import kinds, names, records
from trainmon.schema.errors import InputError
from trainmon.schema.records import StepRecord
from trainmon.store.events import EventEncoder, file_header
from trainmon.store.gather import Gatherer
from trainmon.store.merge import Merger, with_unique_names
from trainmon.store.reader import RecordReader, Selection, check_kinds
from trainmon.store.runs import CsvFile, RankFolder, Run, choose_run, output_folder, require_runs
from trainmon.store.sharding import Sharding
from trainmon.utils.files import read_json_bytes, replace_file
from trainmon.utils.progress import file_progress

DEFAULT_FOLDER = "csv2tb"
MERGED = "merged"
_MANIFEST = "converted.json"
_OPS = [stat for stat in records.STATS if stat not in ("infs", "numel", "checksum")]


@dataclass
class Conversion:
    """A `Conversion` lists the TensorBoard runs that `convert` wrote or found up to date, with notes on problems."""

    output: Path
    converted: list[Path] = field(default_factory=list)
    up_to_date: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Job:
    """A `_Job` converts rank folders into one TensorBoard run, leaving out each folder's abandoned steps."""

    left_out: Collection[str] = ()

    def __init__(
        self, folder: Path, stretches: list[tuple[RankFolder, float]], kind_names: Collection[str] | None
    ) -> None:
        self.folder = folder
        self.notes: list[str] = []
        try:
            earlier = json.loads(read_json_bytes(self.folder / _MANIFEST))
            # A new event file makes TensorBoard drop all that older files hold, so it must include their kinds too.
            kind_names = None if kind_names is None or earlier["kinds"] is None else {*kind_names, *earlier["kinds"]}
            fingerprint = earlier["sources"] if (self.folder / earlier["events"]).exists() else None
        except (OSError, ValueError, KeyError, TypeError):
            fingerprint = None
        self.kinds = None if kind_names is None else sorted(kind_names)
        self.sources = [(folder, Selection(0, stop, kind_names)) for folder, stop in stretches]
        files = (file for folder, selection in self.sources for file in selection.files(folder))
        self.files = [file for file in files if file.kind not in self.left_out]
        states = [(file.path.name, (stat := file.path.stat()).st_size, stat.st_mtime_ns) for file in self.files]
        self.fingerprint = hashlib.sha256(ascii(states).encode()).hexdigest()
        self.is_up_to_date = self.fingerprint == fingerprint

    def convert(self, on_file: Callable[[CsvFile], object]) -> bool:
        """Write the event file atomically, and return whether there was anything to write."""
        self.folder.mkdir(parents=True, exist_ok=True)
        temporary = self.folder / f".converting.{os.getpid()}.{id(self)}"
        try:
            with temporary.open("wb") as file:
                self._write_events(file.write, on_file)
            if not temporary.stat().st_size:
                return False
            # TensorBoard reads files in name order and never rereads one, so the new name must sort last.
            taken = [int(path.name.split(".")[3]) for path in self.folder.glob("events.out.tfevents.[0-9]*.csv2tb")]
            name = f"events.out.tfevents.{max([int(time.time()) - 1, *taken]) + 1}.csv2tb"
            temporary.replace(self.folder / name)
        finally:
            temporary.unlink(missing_ok=True)
        manifest = {"kinds": self.kinds, "sources": self.fingerprint, "events": name}
        replace_file(self.folder / _MANIFEST, json.dumps(manifest).encode())
        return True

    def _write_events(self, write: Callable[[bytes], object], on_file: Callable[[CsvFile], object]) -> None:
        encoder, lead = None, self.sources[0][0]
        for record in self._records(on_file):
            wall_time = record.scalar(records.WALL_TIME) or lead.started
            if encoder is None:
                has_stages = any(series.vpp_stage for series in record.layout.series)
                encoder = EventEncoder(_OPS, has_stages or lead.metadata.topology.virtual_stages > 1)
                write(file_header(record.step, wall_time))
            write(encoder.encode(record, wall_time))

    def _records(self, on_file: Callable[[CsvFile], object]) -> Iterator[StepRecord]:
        reader = RecordReader(self.notes, on_file)
        return (record for folder, selection in self.sources for record in reader.read(folder, selection))


class _MergedJob(_Job):
    left_out = kinds.where(lambda kind: not kind.is_mergeable)

    def _records(self, on_file: Callable[[CsvFile], object]) -> Iterator[StepRecord]:
        reader = RecordReader(self.notes)
        for _, sources in itertools.groupby(self.sources, lambda source: source[0].id):
            folders, selections = zip(*sources, strict=True)
            merger = Merger(Sharding(list(folders), self.notes), Gatherer(self.notes, on_file))
            for tables in merger.merge(selections[0]):
                yield from reader.records_of(with_unique_names(tables))


def _jobs(run: Run, output: Path, kind_names: Collection[str] | None) -> Iterator[_Job]:
    yield from (_Job(output / run.label / f"rank{rank}", run.stretches(rank), kind_names) for rank in run.ranks)
    if len(run.ranks) > 1 and any(Sharding(one.described, []).shares_model for one in run.attempts if one.described):
        stretches = [(folder, attempt.abandoned_from) for attempt in run.attempts for folder in attempt.described]
        yield _MergedJob(output / run.label / MERGED, stretches, kind_names)


def convert(
    path: str | Path,
    output: str | Path | None = None,
    kind_names: Collection[str] | None = None,
    time_start: str | None = None,
    time_end: str | None = None,
    jobs: int | None = None,
    run: str | None = None,
    on_progress: Callable[[int], object] = lambda total: None,
) -> Conversion:
    """Convert the runs under `path` to TensorBoard events, with the ranks in parallel.

    `run` selects one run. `time_start` and `time_end` select the runs with an attempt that began between those stamps.
    """
    source = output_folder(path)
    result = Conversion(source / DEFAULT_FOLDER if output is None else Path(output).expanduser())
    runs = require_runs(source, result.notes)
    runs = runs if run is None else [choose_run(runs, run)]
    check_kinds(kind_names, runs)
    if time_start or time_end:
        runs = _started_within(runs, time_start, time_end)
    every = [job for one in runs for job in _jobs(one, result.output, kind_names)]
    result.up_to_date = [job.folder for job in every if job.is_up_to_date]
    due = [job for job in every if job.files and not job.is_up_to_date]
    total = sum(len(job.files) for job in due)
    with file_progress("csv2tb", total) as advance, ThreadPoolExecutor(jobs or min(8, os.cpu_count() or 1)) as pool:

        def on_file(file: CsvFile) -> None:
            advance(file)
            on_progress(total)

        try:
            written = list(pool.map(lambda job: job.convert(on_file), due))
        except OSError as error:
            raise InputError(f"cannot write under {result.output}: {error.strerror or error}") from None
    result.converted = [job.folder for job, is_written in zip(due, written, strict=True) if is_written]
    result.notes += dict.fromkeys(note for job in due for note in job.notes)
    if not (result.converted or result.up_to_date):
        which = " of those kinds" if kind_names else ""
        raise InputError(result.notes[0] if result.notes else f"{source}: holds no CSV rows{which}")
    return result


def _started_within(runs: list[Run], start: str | None, end: str | None) -> list[Run]:
    def is_within(run: Run) -> bool:
        stamps = {folder.stamp for folder in run.folders} - {""}
        return any(names.stamp_within(stamp, start, end) for stamp in stamps)

    try:
        chosen = [run for run in runs if is_within(run)]
    except ValueError as error:
        raise InputError(str(error)) from None
    if not chosen:
        raise InputError(f"no run began in that time range; there are: {', '.join(run.label for run in runs)}")
    return chosen
