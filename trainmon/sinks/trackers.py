"""This module writes a selection of series, and the incidents, into the run that a script has in W&B or MLflow.

A script with such a run has imported the client, so trainmon never imports it.
"""

import math
import re
import sys
import threading
import time
from collections import deque
from typing import Any, ClassVar, NamedTuple

from trainmon.config import MonitorConfig
from trainmon.detect.episodes import StepFindings
from trainmon.schema import kinds
from trainmon.schema.findings import Incident
from trainmon.schema.records import StepRecord
from trainmon.sinks.live_tags import LiveTags
from trainmon.sinks.sink import Sink, SinkContext
from trainmon.store.events import EventEncoder
from trainmon.utils.threads import BackgroundThread

PREFIX = "trainmon"
# The series of tensors are written at most this often, and at each step with a first finding.
TENSOR_SECONDS = 10.0
MAX_WAITING_STEPS, MAX_INCIDENTS = 1000, 50
FLUSH_SECONDS = 20.0


class _Step(NamedTuple):
    step: int
    time: float
    numbers: dict[str, float]


class TrackerSink(Sink):
    """A `TrackerSink` queues the steps of the first monitored rank, and its own thread hands them to the client."""

    # The name is that of the format, and of the client's package.
    name: ClassVar[str]

    @classmethod
    def open(cls, config: MonitorConfig, context: SinkContext) -> Sink | None:
        is_first = context.metadata.rank == min(config.module_ranks, default=0)
        return cls(context) if is_first and cls.name in config.format else None

    def __init__(self, context: SinkContext) -> None:
        self._context, self._errors = context, context.errors
        self._run: Any = None
        self._steps: deque[_Step] = deque(maxlen=MAX_WAITING_STEPS)
        self._incidents: list[str] = []
        self._num_incidents_sent = self._num_episodes = 0
        # Full steps have a time of their own, so that sentinel steps do not crowd out the series that they lack.
        self._tensors_at = {False: -math.inf, True: -math.inf}
        self._is_on = self._is_busy = self._is_closed = False
        self._wake = threading.Event()
        BackgroundThread(self.name, self._work)

    def find_run(self, client: Any) -> Any:
        """Return the run that the script has open, or None."""
        raise NotImplementedError

    def send_steps(self, run: Any, steps: list[_Step]) -> None:
        raise NotImplementedError

    def send_incidents(self, run: Any, incidents: list[str]) -> None:
        """Store the descriptions of all incidents so far."""
        raise NotImplementedError

    def configure(self, config: MonitorConfig) -> None:
        self._is_on, with_stage = self.name in config.format, self._context.metadata.topology.virtual_stages > 1
        self._encoder = EventEncoder(config.ops, with_stage, LiveTags(config.ops, config.tensorboard_tags))

    def on_training_thread(self) -> None:
        # MLflow keeps its active run for each thread.
        if (client := sys.modules.get(self.name)) is not None:
            self._run = self.find_run(client) or self._run

    def write(self, record: StepRecord, findings: list[StepFindings]) -> None:
        values = tuple(kind for kind in record.layout.rows_by_kind if kinds.spec(kind).is_value)
        earlier, self._num_episodes = self._num_episodes, len(self._context.episodes)
        waited = time.monotonic() - self._tensors_at[record.is_sentinel]
        is_due = earlier != self._num_episodes or waited >= TENSOR_SECONDS
        if is_whole := is_due and len(values) < len(record.layout.rows_by_kind):
            self._tensors_at[record.is_sentinel] = time.monotonic()
        if self._is_on:
            if len(self._steps) == MAX_WAITING_STEPS and self._run is not None:
                self._errors.not_observed("it does not keep up", f"some steps in {self.name}")
            self._steps.append(
                _Step(record.step, time.time(), self._encoder.numbers(record, None if is_whole else values))
            )
            self._wake.set()

    def announce(self, incident: Incident) -> None:
        if self._is_on and len(self._incidents) < MAX_INCIDENTS:
            self._incidents.append(f"{incident} Try: {incident.advice}")
            self._wake.set()

    def _work(self) -> None:
        while self._wake.wait() and not self._is_closed:
            self._is_busy = True
            self._wake.clear()
            try:
                if self._run is not None:
                    self._send(self._run)
            except Exception as error:  # A server may come back, so later steps are tried again.
                self._errors.not_observed(f"its client raised {type(error).__name__}", f"some steps in {self.name}")
            self._is_busy = False
            self._errors.background.tick()

    def _send(self, run: Any) -> None:
        steps, incidents = [self._steps.popleft() for _ in range(len(self._steps))], self._incidents.copy()
        if len(incidents) > self._num_incidents_sent:
            self.send_incidents(run, incidents)
            self._num_incidents_sent = len(incidents)
        if steps:
            self.send_steps(run, steps)

    def flush(self, wait: bool) -> None:
        self._wake.set()
        deadline = time.monotonic() + FLUSH_SECONDS
        while wait and (self._wake.is_set() or self._is_busy):
            if time.monotonic() > deadline:
                self._errors.not_observed("it does not keep up", f"some steps in {self.name}")
                return
            time.sleep(0.005)

    def close(self) -> None:
        self.on_training_thread()
        self.flush(wait=True)
        self._is_closed = True
        self._wake.set()
        if self._run is None and self._steps:
            self._errors.not_observed("the script has no run there on this rank", f"the output to {self.name}")


class WandbSink(TrackerSink):
    """A `WandbSink` adds to the row that the script commits next, since a commit would advance the script's step."""

    name = "wandb"
    _defined: Any = None

    def find_run(self, client: Any) -> Any:
        return getattr(client, "run", None)

    def _is_open(self, run: Any) -> bool:
        if not (is_open := run is self.find_run(sys.modules[self.name])):
            self._errors.not_observed("its run was finished before the monitor was closed", "the last steps in wandb")
        return is_open

    def send_steps(self, run: Any, steps: list[_Step]) -> None:
        if not self._is_open(run):
            return
        if run is not self._defined:
            self._defined = run
            run.define_metric(f"{PREFIX}/step", hidden=True)
            run.define_metric(f"{PREFIX}/*", step_metric=f"{PREFIX}/step")
        row = {f"{PREFIX}/{tag}": number for one in steps for tag, number in one.numbers.items()}
        run.log({**row, f"{PREFIX}/step": steps[-1].step}, commit=False)

    def send_incidents(self, run: Any, incidents: list[str]) -> None:
        if self._is_open(run):
            run.summary[f"{PREFIX}/incidents"] = incidents


class MlflowSink(TrackerSink):
    """An `MlflowSink` logs metrics at the monitor's own steps, and each incident as a tag."""

    name = "mlflow"
    # MLflow sets these limits.
    _PER_BATCH, _KEY_LENGTH, _TAG_LENGTH = 1000, 250, 5000

    def find_run(self, client: Any) -> Any:
        run = client.active_run() if hasattr(client, "active_run") else None
        return run and (run.info.run_id, client.get_tracking_uri())

    def send_steps(self, run: Any, steps: list[_Step]) -> None:
        mlflow, (run_id, uri) = sys.modules[self.name], run
        metrics = [
            mlflow.entities.Metric(self._key(tag), number, int(1000 * one.time), one.step)
            for one in steps
            for tag, number in one.numbers.items()
        ]
        client = mlflow.MlflowClient(uri)
        for first in range(0, len(metrics), self._PER_BATCH):
            client.log_batch(run_id, metrics[first : first + self._PER_BATCH], synchronous=True)

    def _key(self, tag: str) -> str:
        """Return a key that MLflow accepts, which has few signs and is a normal path."""
        parts = (re.sub(r"[^\w.\- ]", "_", part).lstrip(".") or "_" for part in tag.split("/"))
        return "/".join((PREFIX, *parts))[: self._KEY_LENGTH].rstrip("/")

    def send_incidents(self, run: Any, incidents: list[str]) -> None:
        client = sys.modules[self.name].MlflowClient(run[1])
        for number, text in list(enumerate(incidents, 1))[self._num_incidents_sent :]:
            key = f"{PREFIX}/incident_{self._context.metadata.attempt}_{number}"
            client.set_tag(run[0], key, text[: self._TAG_LENGTH])
