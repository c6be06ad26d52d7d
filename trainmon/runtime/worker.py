"""The thread that makes records of finished steps, judges them and writes them."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from trainmon.config import MonitorConfig
from trainmon.detect.episodes import Episode, StepFindings
from trainmon.detect.incidents import Incident, fold, group_episodes
from trainmon.detect.runner import RuleRunner
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.records import StepRecord
from trainmon.sinks.folder import FolderSink

logger = logging.getLogger("trainmon")

# This thread only computes, and always gets on, so training may safely wait for room in its queue.
QUEUE_STEPS = 8
SYNC_SECONDS = 5.0


class Worker:
    def __init__(self, judge: RuleRunner, errors: ErrorBoundary) -> None:
        self.judge = judge
        self.writer: FolderSink | None = None
        self.latest: list[StepRecord] = []
        self.new_incidents: deque[Incident] = deque()
        self._errors = errors
        self._judged: dict[str, list[int]] = {}
        self._episodes_seen = 0
        self._error: Exception | None = None
        self._queue: queue.Queue[Callable[[], Any] | None] = queue.Queue(QUEUE_STEPS)
        self._synced = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="trainmon-worker", daemon=True)
        self._thread.start()

    def submit(self, make_record: Callable[[], StepRecord | None]) -> None:
        self._queue.put(lambda: self._process(make_record))

    def configure(self, config: MonitorConfig, writer: FolderSink | None) -> None:
        """For the steps submitted from now on."""
        self._queue.put(lambda: self._configure(config, writer))

    def drain(self) -> None:
        """Wait until all that was submitted has been judged. The worker is then idle until the next `submit`."""
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._queue.join()
        self.raise_strict_error()

    def raise_strict_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def flush(self) -> None:
        for _ in range(2 if self._thread.is_alive() else 0):
            self._queue.put(self._sync)
            self.drain()
            if self.writer is not None:
                self.writer.flush()
            if self.writer is None or not self.writer.is_behind:
                break

    def close(self) -> None:
        try:
            self.flush()
            if self.writer is not None:
                self.writer.give_up()
                self.flush()
        finally:
            self._queue.put(None)
            self._thread.join()
            if self.writer is not None:
                self.writer.close()

    def _run(self) -> None:
        while True:
            try:
                task = self._queue.get(timeout=SYNC_SECONDS)
            except queue.Empty:
                self._attempt(self._sync)
                continue
            if task is not None:
                self._attempt(task)
                if time.monotonic() - self._synced > SYNC_SECONDS or (self.writer and self.writer.is_behind):
                    self._attempt(self._sync)
            self._queue.task_done()
            if task is None:
                return
            del task

    def _attempt(self, task: Callable[[], Any]) -> None:
        try:
            task()
        except Exception as error:  # only in strict mode: the training thread raises it
            self._error = self._error or error

    def _configure(self, config: MonitorConfig, writer: FolderSink | None) -> None:
        self.judge.configure(config.alert.rules, config.alert.mute)
        self.writer = writer
        if writer is not None:
            self._errors.guard("writing", writer.configure)(config)
            self._sync()

    def _process(self, make_record: Callable[[], StepRecord | None]) -> None:
        guard = self._errors.guard
        try:
            record = make_record()
        except Exception as error:  # the next step may well be fine
            self._errors.report("the record of some steps", error)
            return
        if record is None:
            return
        if self.latest and self.latest[0].step == record.step:
            record.seq = record.seq + int(self.latest[-1].seq.max()) + 1
            self.latest = [*self.latest, record]
        else:
            self.latest = [record]
        findings = guard("the rules", self._judge)(record) or []
        if self.writer is not None:
            guard("writing", self.writer.write)(record, findings, self.judge.episodes)

    def _judge(self, record: StepRecord) -> list[StepFindings]:
        findings = self.judge.judge(record)
        for rule in self.judge.rules:
            self._judged.setdefault(rule.name, [record.step, record.step])[1] = record.step
        fresh = self.judge.episodes[self._episodes_seen :]
        self._episodes_seen = len(self.judge.episodes)
        if fresh:
            self._announce(fresh, record.step)
        return findings

    def _announce(self, fresh: list[Episode], step: int) -> None:
        """An episode that joins an open incident is no news."""
        for group in group_episodes(
            episode for episode in self.judge.episodes if max(episode.open_until, episode.last_step + 1) >= step
        ):
            if any(group[0] is episode for episode in fresh):
                incident = fold(group)
                level = logging.ERROR if incident.severity == "critical" else logging.WARNING
                logger.log(level, "trainmon: %s Try: %s", incident, incident.advice)
                self.new_incidents.append(incident)

    def _sync(self) -> None:
        self._synced = time.monotonic()
        if self.writer is not None:
            self._errors.guard("writing", self.writer.sync)(self.judge.episodes, self._judged)
