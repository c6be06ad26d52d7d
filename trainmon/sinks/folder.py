"""Writes one rank's folder: CSV files, events, the journal and `run.json`."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from trainmon.config import MonitorConfig
from trainmon.detect.episodes import Episode, StepFindings
from trainmon.schema import names, records
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.records import StepRecord
from trainmon.sinks.anomaly_dump import AnomalyDump
from trainmon.sinks.csv_writer import CsvWriter
from trainmon.sinks.file_writer import AsyncFileWriter, Write
from trainmon.sinks.live_tags import LiveTags
from trainmon.sinks.schedule import RecordSchedule
from trainmon.store.events import EventEncoder, file_header
from trainmon.store.journal import JournalWriter


class FolderSink:
    """`facts` is the content of `run.json`; others may go on changing it. Call `configure` first."""

    def __init__(self, folder: Path, facts: dict[str, Any], errors: ErrorBoundary) -> None:
        self.folder = folder
        self._facts = facts
        self._errors = errors
        self._written_facts: dict[str, Any] = {}
        self._files = AsyncFileWriter(folder)
        self._journal = JournalWriter()
        self._dump: AnomalyDump | None = None
        self._schedule = RecordSchedule("auto")
        self._event_file = folder / f"events.out.tfevents.{int(time.time())}.{facts['attempt_id']}"
        self._event_header = b""
        self._latest_step = self._latest_whole_step = -1
        self._columns: object = None
        self._losses = 0

    def configure(self, config: MonitorConfig) -> None:
        self._schedule.interval = config.record_interval
        self._formats = config.format
        columns = config.ops, config.ndigits, config.step_count_per_record
        if self._columns != (wanted := (columns, "micro_gradients" in config.collect)):
            self._columns = wanted
            self._schedule.forget()  # their files have the old columns
            self._csv = CsvWriter(self.folder, *columns, first_step=self._latest_step + 1)
        selection = LiveTags(config.ops, config.tensorboard_tags) if "csv" in config.format else None
        self._events = EventEncoder(config.ops, self._facts["topology"]["virtual_stages"] > 1, selection)
        self._facts["config"] = config.model_dump(mode="json")
        if "tensorboard" in config.format:
            self._facts["tensorboard_tags"] = selection.description if selection else "all"
        if config.alert.dump and self._dump is None:
            self._dump = AnomalyDump(self.folder.parent, self._facts)
        self._dumps = config.alert.dump

    def write(self, record: StepRecord, findings: list[StepFindings], episodes: list[Episode]) -> None:
        """A second record of the same step holds scalars that were logged late."""
        started = self._journal.started(episodes)
        writes = [Write(self.folder / names.JOURNAL_FILE, started)] if started else []
        is_late, self._latest_step = record.step == self._latest_step, record.step
        is_whole = is_late or self._schedule.admit(record)
        for earlier in self._schedule.around_incident() if started else ():
            if earlier is record:
                is_whole = True
            else:
                writes += self._rows(earlier, lambda kind: kind not in records.VALUE_KINDS)
        writes += self._rows(record, lambda kind: is_whole or kind in records.VALUE_KINDS)
        # Shards cannot be merged without their placements, so those do not wait for the next `sync`.
        if self._facts["sharding"] is not self._written_facts.get("sharding"):
            writes += self._facts_write()
        self._files.submit(writes)
        if self._dump is not None and self._dumps:
            self._dump.add(findings)

    def _rows(self, record: StepRecord, is_wanted: Callable[[str], bool]) -> list[Write]:
        kinds = [kind for kind in record.layout.rows_by_kind if is_wanted(kind)]
        writes: list[Write] = []
        if "csv" in self._formats:
            writes += self._errors.guard("CSV output", lambda: list(self._csv.writes(record, kinds)))() or []
        has_tensors = any(kind not in records.VALUE_KINDS for kind in kinds)
        # TensorBoard takes a step that goes backwards for a restart, and drops what came after it.
        if "tensorboard" in self._formats and kinds and not (has_tensors and record.step < self._latest_whole_step):
            writes += self._errors.guard("TensorBoard output", self._event)(record, kinds) or []
            if has_tensors:
                self._latest_whole_step = record.step
        return writes

    def _event(self, record: StepRecord, kinds: list[str]) -> list[Write]:
        wall_time = record.scalar(records.WALL_TIME) or time.time()
        self._event_header = self._event_header or file_header(self._facts["first_step"], wall_time)
        if len(kinds) < len(record.layout.rows_by_kind):
            record = record.take(np.flatnonzero(record.layout.mask(*kinds)))
        data = self._events.encode(record, wall_time)
        return [Write(self._event_file, data, self._event_header, label="events")] if data else []

    def sync(self, episodes: list[Episode], judged: dict[str, list[int]]) -> None:
        """Bring up to date what is too dear to write at every step."""
        mark = b""
        if self.is_behind:
            self._losses, self._journal, self._written_facts = self._files.folder_losses, JournalWriter(), {}
            mark = self._journal.started(episodes)
        mark += self._journal.judged(episodes, judged)
        writes = [Write(self.folder / names.JOURNAL_FILE, mark)] if mark else []
        self._files.submit(writes + self._facts_write() + (self._dump.writes() if self._dump else []))

    def _facts_write(self) -> list[Write]:
        facts = {**self._facts, "not_observed": self._errors.listing(), "dropped": self._files.dropped}
        is_same, self._written_facts = facts == self._written_facts, facts
        if is_same:
            return []
        # One line per key: a model's placements would otherwise take tens of thousands.
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items())
        return [Write(self.folder / names.RUN_FILE, ("{\n" + ",\n".join(lines) + "\n}\n").encode(), replace=True)]

    @property
    def is_behind(self) -> bool:
        """Whether the folder was deleted since the last `sync`, so that it lacks the run's facts and findings."""
        return self._losses != self._files.folder_losses

    def give_up(self) -> None:
        """Count as dropped the rows that the disk still refuses. The next `sync` says that no more will come."""
        self._files.drop_rows()
        self._facts["closed"] = True

    def flush(self) -> None:
        self._files.flush()

    def close(self) -> None:
        self._files.close()
