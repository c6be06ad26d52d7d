"""This module holds the background thread that processes finished steps."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trainmon.config import MonitorConfig
from trainmon.detect.episodes import StepFindings
from trainmon.detect.incidents import fold, group_episodes
from trainmon.detect.runner import RuleRunner
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.errors import logger
from trainmon.schema.findings import Episode, Incident
from trainmon.schema.metadata import RunMetadata
from trainmon.schema.records import StepRecord
from trainmon.sinks import SINKS
from trainmon.sinks.sink import Sink, SinkContext

# The worker only computes and always makes progress, so training may safely wait for room in its queue.
QUEUE_STEPS = 8
FLUSH_SECONDS = 5.0


class Worker:
    """A `Worker` thread builds each finished step's record, runs the rules on it and hands it to the sinks."""

    def __init__(self, metadata: RunMetadata, errors: ErrorBoundary) -> None:
        self.runner = RuleRunner(metadata.rank, metadata.topology.pp_stage, errors.report)
        self.sinks: dict[type[Sink], Sink] = {}
        self.latest: list[StepRecord] = []
        self.new_incidents: deque[Incident] = deque()
        self._errors, self._context = errors, SinkContext(errors, metadata, self.runner.episodes)
        self._episodes_seen = 0
        self._error: Exception | None = None
        self._queue: queue.Queue[Callable[[], Any] | None] = queue.Queue(QUEUE_STEPS)
        self._flushed = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="trainmon-worker", daemon=True)
        self._thread.start()

    def submit(self, make_record: Callable[[], StepRecord | None], metadata: RunMetadata) -> None:
        self._queue.put(lambda: self._process(make_record, metadata))

    def configure(self, config: MonitorConfig, metadata: RunMetadata, folder: Path | None) -> None:
        """Apply a config to the steps that are submitted from now on."""
        self._queue.put(lambda: self._configure(config, metadata, folder))

    def drain(self) -> None:
        """Wait until all submitted steps have been processed. The rules then stay idle until the next `submit`."""
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._queue.join()
        self.raise_strict_error()

    def raise_strict_error(self) -> None:
        """Raise on the calling thread the first error that a task has raised, which happens only in strict mode."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def flush(self) -> None:
        if self._thread.is_alive():
            self._queue.put(partial(self._flush_sinks, wait=True))
            self.drain()

    def close(self) -> None:
        # The folder's sink is closed last, since readers take its `closed` to mean that everything is written.
        self._queue.put(lambda: self._to_sinks("closing", lambda sink: sink.close()))
        self._queue.put(None)
        self._thread.join()
        self.raise_strict_error()

    def _run(self) -> None:
        while True:
            try:
                task = self._queue.get(timeout=FLUSH_SECONDS)
            except queue.Empty:
                self._run_task(self._flush_sinks)
                continue
            if task is not None:
                self._run_task(task)
                if time.monotonic() - self._flushed > FLUSH_SECONDS:
                    self._run_task(self._flush_sinks)
            self._queue.task_done()
            if task is None:
                return
            del task

    def _run_task(self, task: Callable[[], Any]) -> None:
        try:
            task()
        except Exception as error:  # A task raises only in strict mode, and the training thread raises it again.
            self._error = self._error or error

    def _to_sinks(self, activity: str, call: Callable[[Sink], None]) -> None:
        """Make a call on each sink, the last opened first. A sink that fails at writing is still flushed and closed."""
        for sink in reversed(self.sinks.values()):
            self._errors.guard(f"{activity} {sink.name}", call)(sink)

    def _configure(self, config: MonitorConfig, metadata: RunMetadata, folder: Path | None) -> None:
        self.runner.configure(config.alert.build_rules(), config.alert.build_mutes())
        self._context.metadata, self._context.folder = metadata, folder
        for kind in (kind for kind in SINKS if kind not in self.sinks):
            if sink := self._errors.guard(f"writing {kind.name}", kind.open)(config, self._context):
                self.sinks[kind] = sink
        self._to_sinks("writing", lambda sink: sink.configure(config))
        self._flush_sinks()

    def _process(self, make_record: Callable[[], StepRecord | None], metadata: RunMetadata) -> None:
        self._context.metadata, self.runner.pp_stage = metadata, metadata.topology.pp_stage
        try:
            record = make_record()
        except Exception as error:  # The next step may well be fine.
            self._errors.report("the record of some steps", error)
            return
        if record is None:
            return
        if self.latest and self.latest[0].step == record.step:
            record.seq = record.seq + int(self.latest[-1].seq.max()) + 1
            self.latest = [*self.latest, record]
        else:
            self.latest = [record]
        findings = self._errors.guard("the rules", self._judge)(record) or []
        self._to_sinks("writing", lambda sink: sink.write(record, findings))

    def _judge(self, record: StepRecord) -> list[StepFindings]:
        findings = self.runner.judge(record)
        for rule in self.runner.rules:
            self._context.judged.setdefault(rule.name, [record.step, record.step])[1] = record.step
        fresh = self.runner.episodes[self._episodes_seen :]
        self._episodes_seen = len(self.runner.episodes)
        if fresh:
            self._announce(fresh, record.step)
        return findings

    def _announce(self, fresh: list[Episode], step: int) -> None:
        """Log and queue each incident that a `fresh` episode begins, but not an open incident that it only joins."""
        for group in group_episodes(
            episode for episode in self.runner.episodes if max(episode.open_until, episode.last_step + 1) >= step
        ):
            if any(group[0] is episode for episode in fresh):
                incident = fold(group)
                level = logging.ERROR if incident.severity == "critical" else logging.WARNING
                logger.log(level, "trainmon: %s Try: %s", incident, incident.advice)
                self.new_incidents.append(incident)

    def _flush_sinks(self, wait: bool = False) -> None:
        self._flushed = time.monotonic()
        self._to_sinks("flushing", lambda sink: sink.flush(wait))
