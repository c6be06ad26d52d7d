"""This module writes one rank's folder: CSV files, TensorBoard events, the journal, `run.json` and the status."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainmon.config import MonitorConfig
from trainmon.detect.episodes import StepFindings
from trainmon.schema import kinds, names, records
from trainmon.schema.metadata import RunMetadata
from trainmon.schema.records import StepRecord
from trainmon.schema.status import Status
from trainmon.sinks.csv_writer import CsvWriter
from trainmon.sinks.file_writer import AsyncFileWriter, Write
from trainmon.sinks.live_tags import LiveTags
from trainmon.sinks.micro_steps import merge_micro_steps
from trainmon.sinks.quota import Quota
from trainmon.sinks.schedule import RecordSchedule
from trainmon.sinks.sink import Sink, SinkContext
from trainmon.store.events import EventEncoder, file_header
from trainmon.store.journal import JournalWriter

# The status is padded to this size from the start, so that it can still be overwritten once the disk is full.
STATUS_BYTES = 16 << 10
# A new incident waits at most this long for the disk before it is logged.
INCIDENT_SECONDS = 1.0


class FolderSink(Sink):
    """A `FolderSink` writes a rank's folder. It adds its own state to the metadata, such as the dropped writes."""

    name = "the run folder"

    @classmethod
    def open(cls, config: MonitorConfig, context: SinkContext) -> Sink | None:
        return None if context.folder is None else cls(context.folder, config, context)

    def __init__(self, folder: Path, config: MonitorConfig, context: SinkContext) -> None:
        self._folder, self._context, self._errors = folder, context, context.errors
        self._written: RunMetadata | None = None
        self._tags: str | None = None
        self._is_closed = False
        self._files = AsyncFileWriter(context.errors.background, folder)
        self._journal = JournalWriter()
        self._schedule, self._quota = RecordSchedule(config), Quota(folder)
        self._event_file = folder / f"events.out.tfevents.{int(time.time())}.{context.metadata.attempt_id}"
        self._event_header = b""
        self._latest_step = self._latest_whole_step = -1
        self._columns: object = None
        self._losses = 0
        self._status: Status | None = None
        self._status_bytes = STATUS_BYTES

    def configure(self, config: MonitorConfig) -> None:
        self._schedule.config, self._formats, self._merges = config, config.format, config.budget is not None
        self._quota.configure(config, self._context.metadata)
        columns = config.ops, config.ndigits, config.step_count_per_record
        if self._columns != (wanted := (columns, "micro_gradients" in config.collect)):
            self._columns = wanted
            self._schedule.forget()  # The buffered steps belong in files with the old columns.
            self._csv = CsvWriter(self._folder, *columns, first_step=self._latest_step + 1)
        selection = LiveTags(config.ops, config.tensorboard_tags) if "csv" in config.format else None
        self._events = EventEncoder(config.ops, self._context.metadata.topology.virtual_stages > 1, selection)
        if "tensorboard" in config.format:
            self._tags = selection.description if selection else "all"

    def write(self, record: StepRecord, findings: list[StepFindings]) -> None:
        started = self._journal.started(self._context.episodes)
        writes = [Write(self._folder / names.JOURNAL_FILE, started)] if started else []
        is_late, self._latest_step = record.step == self._latest_step, record.step
        writes += self._step_writes(record, is_late, bool(started))
        # Shards cannot be merged without their description, so a new sharding is written without waiting for `flush`.
        if self._written is None or self._written.sharding is not self._context.metadata.sharding:
            writes += self._metadata_write()
        self._files.submit(writes)
        if started:
            self._files.flush(self._folder / names.JOURNAL_FILE, INCIDENT_SECONDS)
        if self._was_deleted:
            self.flush(wait=False)

    def _step_writes(self, record: StepRecord, is_late: bool, begins_incident: bool) -> list[Write]:
        """Return what the schedule and the quota let through of `record`, and of the steps before an incident."""
        schedule, sparseness, writes = self._schedule, self._quota.sparseness, []
        is_resumed = self._context.metadata.attempt > 0
        is_whole = is_late or (record.is_observed and schedule.admit(record, is_resumed, sparseness))
        self._csv.steps_per_file = schedule.steps_per_file
        if begins_incident:
            omitted = schedule.around_incident()
            is_whole |= any(one is record for one in omitted)
            writes += self._context_writes([one for one in omitted if one is not record])
        is_near = schedule.is_near_incident and (begins_incident or self._quota.has_room_for_context)
        if sparseness > 1:
            self._errors.not_observed(
                "the run nears max_gb, so ever fewer are written; the rules see all", "some steps"
            )
            if not is_near and (is_late or not is_whole) and record.step % sparseness:
                return writes
        if is_whole and self._merges and not is_near:
            record = merge_micro_steps(record)
        return writes + self._quota.admit(
            self._rows(record, lambda kind: is_whole or kinds.spec(kind).is_value), is_near
        )

    def _context_writes(self, omitted: list[StepRecord]) -> list[Write]:
        """Return the tensors of the steps that led up to an incident, as far as the quota has room."""
        writes = []
        for record in omitted:
            if self._quota.has_room_for_context:
                writes += self._quota.admit(self._rows(record, lambda kind: not kinds.spec(kind).is_value), True)
        return writes

    def heartbeat(self, status: Status) -> None:
        earlier, self._status = self._status, status
        data = replace(status, is_closed=self._is_closed, unwritten=self._files.unwritten).to_json()
        self._status_bytes = max(self._status_bytes, len(data))
        self._files.submit([Write(self._folder / names.STATUS_FILE, data.ljust(self._status_bytes), mode="overwrite")])
        if earlier and (earlier.ending, earlier.open_stall is None) != (status.ending, status.open_stall is None):
            self._files.flush(self._folder / names.STATUS_FILE, INCIDENT_SECONDS)

    def _rows(self, record: StepRecord, is_wanted: Callable[[str], bool]) -> list[Write]:
        kind_names = [kind for kind in record.layout.rows_by_kind if is_wanted(kind)]
        writes: list[Write] = []
        if "csv" in self._formats:
            writes += self._errors.guard("CSV output", lambda: list(self._csv.writes(record, kind_names)))() or []
        has_tensors = kinds.has_tensors(kind_names)
        # TensorBoard treats a decreasing step as a restart, and drops the later steps.
        is_behind = has_tensors and record.step < self._latest_whole_step
        if "tensorboard" in self._formats and kind_names and not is_behind:
            writes += self._errors.guard("TensorBoard output", self._event)(record, kind_names) or []
            if has_tensors:
                self._latest_whole_step = record.step
        return writes

    def _event(self, record: StepRecord, kind_names: list[str]) -> list[Write]:
        wall_time = record.scalar(records.WALL_TIME) or time.time()
        self._event_header = self._event_header or file_header(self._context.metadata.first_step, wall_time)
        data = self._events.encode(record, wall_time, tuple(kind_names))
        return [Write(self._event_file, data, self._event_header, label="events")] if data else []

    @property
    def _was_deleted(self) -> bool:
        """Return whether the folder was deleted since the last flush, and so lacks the metadata and the findings."""
        return self._losses != self._files.folder_losses

    def flush(self, wait: bool) -> None:
        if self._was_deleted:
            self._losses, self._journal, self._written = self._files.folder_losses, JournalWriter(), None
        episodes = self._context.episodes
        lines = self._journal.started(episodes) + self._journal.judged(episodes, self._context.judged)
        writes = [Write(self._folder / names.JOURNAL_FILE, lines)] if lines else []
        # A crash or a stall is an incident too, although no step's rules find it.
        if (status := self._status) and (status.open_stall or (status.ending and status.ending.is_crash)):
            writes += self._context_writes(self._schedule.around_incident())
        self._files.submit(writes + self._metadata_write())
        if wait:
            self._files.flush()
            if self._was_deleted:
                self.flush(wait=False)
                self._files.flush()

    def _metadata_write(self) -> list[Write]:
        metadata = replace(self._context.metadata, tensorboard_tags=self._tags, closed=self._is_closed or None)
        metadata = replace(metadata, not_observed=self._errors.listing(), dropped=self._files.dropped)
        is_same, self._written = metadata == self._written, metadata
        if is_same:
            return []
        # Each key takes one line: a model's sharding would otherwise take tens of thousands.
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in metadata.to_dict().items())
        return [Write(self._folder / names.RUN_FILE, ("{\n" + ",\n".join(lines) + "\n}\n").encode(), mode="replace")]

    def close(self) -> None:
        try:
            self.flush(wait=True)
            # Rows that still cannot be written count as dropped, so that `run.json` can report them.
            self._files.drop_rows()
            self._is_closed = True
            if self._status is not None:
                self.heartbeat(self._status)
            self.flush(wait=True)
        finally:
            self._files.close()
