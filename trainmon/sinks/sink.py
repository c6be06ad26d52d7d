"""This module defines what a sink is. `sinks/__init__.py` lists those that exist."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from trainmon.config import MonitorConfig
from trainmon.detect.episodes import StepFindings
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.findings import Episode
from trainmon.schema.metadata import RunMetadata
from trainmon.schema.records import StepRecord


@dataclass
class SinkContext:
    """The context shows a sink the attempt as it stands. The worker keeps it current, and sinks only read it."""

    errors: ErrorBoundary
    metadata: RunMetadata
    # This list grows as faults are found, and its episodes grow as they go on.
    episodes: list[Episode]
    # Each rule has here the first and the last step that it has judged.
    judged: dict[str, list[int]] = field(default_factory=dict)
    # The rank's folder is None while the config asks for no files.
    folder: Path | None = None


class Sink(Protocol):
    """A sink takes judged steps out of the process. The worker thread makes all calls.

    Training waits for the worker, so a sink that can be slow needs a bounded queue and a thread of its own.
    """

    # Messages about the sink's errors use this name.
    name: ClassVar[str]

    @classmethod
    def open(cls, config: MonitorConfig, context: SinkContext) -> "Sink | None":
        """Give a sink if the config asks for one. It then stays open until the attempt ends."""

    def configure(self, config: MonitorConfig) -> None:
        """Follow `config` from the next step on. This also comes once before the first `write`."""

    def write(self, record: StepRecord, findings: list[StepFindings]) -> None:
        """Take a step. A second record of the same step holds scalars that were logged late."""

    def flush(self, wait: bool) -> None:
        """Send on what is held back. Without `wait`, this comes every few seconds and must return at once."""

    def close(self) -> None:
        """Flush for the last time, and release all threads and files."""
