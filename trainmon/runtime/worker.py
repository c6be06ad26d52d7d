"""This module holds the background thread that processes finished steps."""

import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainmon.collect.buffers import StepBuffer, TimeSpent
from trainmon.collect.depth import DepthSchedule
from trainmon.collect.record_builder import RecordBuilder
from trainmon.config import MonitorConfig
from trainmon.detect.episodes import StepFindings
from trainmon.detect.incidents import fold, group_episodes
from trainmon.detect.runner import RuleRunner
from trainmon.runtime.budget import Budget, CostMeter
from trainmon.runtime.idle_patterns import IdlePatterns
from trainmon.runtime.memory_evidence import MemoryHistory
from trainmon.runtime.pace import Pace
from trainmon.runtime.step_assembler import StepAssembler
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.errors import log
from trainmon.schema.evidence import Evidence
from trainmon.schema.findings import Incident
from trainmon.schema.metadata import RunMetadata
from trainmon.schema.records import Resources, StepRecord
from trainmon.schema.status import Status
from trainmon.sinks import SINKS
from trainmon.sinks.sink import Sink, SinkContext
from trainmon.stats.device_time import DeviceTime
from trainmon.stats.streams import limited_wait
from trainmon.utils.threads import BackgroundThread

# A step takes two or three tasks. The worker only computes, so training may safely wait for room in its queue.
QUEUE_TASKS = 20
FLUSH_SECONDS = 5.0
# A process that is ending gives up on a task that has run for this long, such as a write to a disk that hangs.
CLOSE_SECONDS = 60.0
_LOG_LEVELS = {"critical": logging.ERROR, "warning": logging.WARNING, "info": logging.INFO}
_RECORDS = "the record of some steps"
CHECKPOINT = "reading the weights of a checkpoint"


class Worker:
    """A `Worker` thread builds each finished step's record, runs the rules on it and hands it to the sinks.

    A signal handler may call any method while it interrupts another, so callers hold no lock that the thread needs.
    """

    def __init__(self, metadata: RunMetadata, errors: ErrorBoundary, depths: DepthSchedule) -> None:
        self._depths, self._budget = depths, Budget(depths)
        self._spent: TimeSpent | None = None
        self._meter = CostMeter(errors.background)
        self.runner = RuleRunner(metadata.rank, metadata.topology.pp_stage, errors.report)
        self.sinks: dict[type[Sink], Sink] = {}
        self.steps, self.memory = StepAssembler(), MemoryHistory()
        self.new_incidents: deque[Incident] = deque()
        self._errors, self._context = errors, SinkContext(errors, metadata, self.runner.episodes)
        # Each episode so far had this severity when incidents were last announced.
        self._severities: list[str] = []
        self._error: BaseException | None = None
        self._status: Status | None = None
        self._pace = Pace()
        # Unlike `queue.Queue`, a `SimpleQueue` is reentrant.
        self._queue: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._flushed = self._task_began = time.monotonic()
        self._has_stopped = self._is_given_up = False
        self._aftermath: tuple[RecordBuilder | None, Evidence] = None, Evidence()
        self._thread = BackgroundThread("worker", self._run)

    def submit(self, builder: RecordBuilder, buffer: StepBuffer, metadata: RunMetadata) -> None:
        """Queue a finished step, or values that were logged for it. They are judged at `release`, or soon after."""
        self._queue.put(partial(self._hold, builder, buffer.resources, buffer.is_observed, buffer.spent, metadata))
        self._to_sinks("writing", lambda sink: sink.on_training_thread())
        while self._queue.qsize() > QUEUE_TASKS and self._can_wait():
            time.sleep(0.001)

    def set_aftermath(self, builder: RecordBuilder, evidence: Evidence) -> None:
        """Give the rules, as the worker closes, the evidence from after the last step. `builder` completes it."""
        self._aftermath = builder, evidence

    def note_checkpoint(self, builder: RecordBuilder) -> None:
        """Show the rules the rows of a checkpoint, once they have judged the submitted steps."""

        def note() -> None:
            if (record := builder.finish()) is not None:
                self.runner.note_checkpoint(record)

        self.release()
        self._queue.put(self._errors.guard(CHECKPOINT, note))

    def release(self) -> None:
        self._queue.put(self._process_after_lead)

    def configure(self, config: MonitorConfig, metadata: RunMetadata, folder: Path | None) -> None:
        """Apply a config to the steps that are submitted from now on."""
        self._queue.put(partial(self._configure, config, metadata, folder))

    def heartbeat(self, status: Status) -> None:
        """Pass `status` to the sinks on the caller's thread, since the worker may be waiting for a hung device."""
        self._status = status = self._pace.added_to(replace(status, cost=self._depths.cost))
        self._to_sinks("writing the status to", lambda sink: sink.heartbeat(status))

    def announce(self, incident: Incident, is_for_callbacks: bool = True) -> None:
        """Log a new incident on the caller's thread, and queue it for the training thread's callbacks."""
        if is_for_callbacks:
            self.new_incidents.append(replace(incident, attempt=self._context.metadata.attempt))
        self._to_sinks("writing", lambda sink: sink.announce(incident))
        log(_LOG_LEVELS[incident.severity], f"{incident} Try: {incident.advice}")

    def drain(self) -> None:
        """Wait until all submitted steps have been processed. The rules then stay idle until the next `submit`."""
        self._call(lambda: None)

    def flush(self) -> None:
        with limited_wait():
            self.drain()  # A sink that opens only now has not yet seen the training thread.
            self._to_sinks("writing", lambda sink: sink.on_training_thread())
            self._call(partial(self._flush_sinks, wait=True))

    def close(self) -> None:
        """Write everything and stop the thread. Each caller waits for that, not only the first."""
        self._call(self._stop, CLOSE_SECONDS)
        self._is_given_up |= self._can_wait()
        if self._has_stopped and threading.current_thread() is not self._thread:
            self._thread.join(1)

    def raise_strict_error(self) -> None:
        """Raise on the calling thread the first error that a task has raised, as in strict mode."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _can_wait(self) -> bool:
        return not (self._has_stopped or self._is_given_up) and threading.current_thread() is not self._thread

    def _call(self, task: Callable[[], Any], patience: float = float("inf")) -> None:
        """Run `task` after all submitted steps. Wait for it, unless some task takes over `patience` seconds."""
        done, called = threading.Lock(), time.monotonic()
        done.acquire()
        for one in () if self._has_stopped else (self._process, task, done.release):
            self._queue.put(one)
        with limited_wait():
            while self._can_wait() and time.monotonic() - max(called, self._task_began) < patience:
                if done.acquire(timeout=0.005):
                    break
        self.raise_strict_error()

    def _run(self) -> None:
        while not self._has_stopped:
            due = min(self.steps.due, self._flushed + FLUSH_SECONDS)
            with contextlib.suppress(queue.Empty):
                self._run_task(self._queue.get(timeout=max(0.0, due - time.monotonic())))
            if time.monotonic() >= self.steps.due:
                self._run_task(partial(self._process, is_released=False))
            if time.monotonic() >= self._flushed + FLUSH_SECONDS and not self._has_stopped:
                self._run_task(self._flush_sinks)

    def _run_task(self, task: Callable[[], Any]) -> None:
        self._task_began = time.monotonic()
        try:
            task()
        # A task raises only in strict mode, or if a user's rule exits. The training thread raises that again.
        except BaseException as error:
            self._error = self._error or error

    def _stop(self) -> None:
        self._run_task(self._errors.guard("the rules", self._conclude))
        if self._status is not None:  # The last heartbeat may be older than the last steps.
            self._run_task(partial(self.heartbeat, self._status))
        # The folder's sink is closed last, since readers take its `closed` to mean that everything is written.
        self._run_task(lambda: self._to_sinks("closing", lambda sink: sink.close()))
        self._has_stopped = True

    def _to_sinks(self, activity: str, call: Callable[[Sink], None]) -> None:
        """Make a call on each sink, the last opened first. A sink that fails at writing is still flushed and closed."""
        for sink in reversed(self.sinks.copy().values()):
            self._errors.guard(f"{activity} {sink.name}", call)(sink)

    def _configure(self, config: MonitorConfig, metadata: RunMetadata, folder: Path | None) -> None:
        self._process()
        self.runner.configure(config.alert.build_rules(), config.alert.build_mutes())
        self._context.metadata, self._context.folder = metadata, folder
        self._config = config
        self._budget.configure(config.budget)
        self._idle_patterns = IdlePatterns(config, self._errors)
        for kind in (kind for kind in SINKS if kind not in self.sinks):
            if sink := self._errors.guard(f"writing {kind.name}", kind.open)(config, self._context):
                self.sinks[kind] = sink
        self._to_sinks("writing", lambda sink: sink.configure(config))
        if self._status is not None:
            self.heartbeat(self._status)
        self._flush_sinks()

    def _hold(
        self,
        builder: RecordBuilder,
        resources: Resources | None,
        is_observed: bool,
        spent: TimeSpent | None,
        metadata: RunMetadata,
    ) -> None:
        if self.steps.held is not None and self.steps.held.step != builder.step:
            self._process()
        self._spent = spent or self._spent
        self._context.metadata, self.runner.pp_stage = metadata, metadata.topology.pp_stage
        try:
            self.steps.add(builder, resources, is_observed)
        except Exception as error:  # The next step may well be fine.
            self._errors.report(_RECORDS, error)

    def _process_after_lead(self) -> None:
        """Leave the GIL to training for now, since a loop that has just waited for its device has nothing queued."""
        due = time.monotonic() + self._meter.lead
        while self._queue.empty() and time.monotonic() < due:
            time.sleep(0.005)
        self._process()

    def _process(self, is_released: bool = True) -> None:
        builder, spent, self._spent = self.steps.held, self._spent, None
        try:
            record = self.steps.take(is_released)
        except Exception as error:
            self._errors.report(_RECORDS, error)
            return
        if record is None:
            return
        self.memory.add(record)
        self._pace.add(record)
        if len(self._context.metadata.topology.pp_ranks) < 2:  # A pattern may be meant for another stage.
            self._errors.guard("checking the config's patterns", self._idle_patterns.follow)(record)
        findings = self._errors.guard("the rules", self._judge)(record) or []
        # The folder's sink returns once a new incident is on disk, so whoever reads its log line can look it up.
        self._to_sinks("writing", lambda sink: sink.write(record, findings))
        if findings:
            self._errors.guard("the rules", self._announce)(record.step)
        if builder is not None and spent is not None:
            self._errors.guard("the budget", self._count_cost)(record, spent, builder.device_time)

    def _count_cost(self, record: StepRecord, spent: TimeSpent, device: DeviceTime) -> None:
        self._budget.add(self._meter.measure(spent, device, not record.is_sentinel))

    def _judge(self, record: StepRecord) -> list[StepFindings]:
        findings = self.runner.judge(record)
        if self._config.budget is not None:
            self._budget.look_closer(record.step, self._config.step_interval, self.runner.suspicions(record))
        for rule in self.runner.rules:
            self._context.judged.setdefault(rule.name, [record.step, record.step])[1] = record.step
        return findings

    def _conclude(self) -> None:
        builder, evidence = self._aftermath
        if builder is not None:
            builder.finish()
        for findings in self.runner.conclude(evidence)[:1]:
            self._announce(findings.record.step)

    def _announce(self, step: int) -> None:
        """Log and queue each incident that is new, or that is no longer mere `info`."""
        episodes = self.runner.episodes
        earlier, self._severities = self._severities, [episode.severity for episode in episodes]
        if earlier == self._severities:
            return
        was = {id(episode): severity for episode, severity in zip(episodes, earlier, strict=False)}
        recent = (one for one in episodes if max(one.open_until, one.last_step + 1) >= step or one.severity == "info")
        for group in group_episodes(recent):
            incident, was_info = fold(group), all(was.get(id(episode), "info") == "info" for episode in group)
            if id(group[0]) not in was or (was_info and incident.severity != "info"):
                self.announce(incident)

    def _flush_sinks(self, wait: bool = False) -> None:
        self._flushed = time.monotonic()
        self._to_sinks("flushing", lambda sink: sink.flush(wait))
