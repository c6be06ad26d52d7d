"""This module defines the base of all collectors."""

from dataclasses import dataclass

from trainmon.collect.events import StepListener
from trainmon.collect.model_index import ModelIndex
from trainmon.collect.sharding import ShardingTracker
from trainmon.collect.step_tracker import StepTracker
from trainmon.config import MonitorConfig
from trainmon.schema.error_boundary import ErrorBoundary


@dataclass(frozen=True)
class CollectorContext:
    """The context holds what all collectors work with. A change of config brings a new context and new collectors."""

    steps: StepTracker
    errors: ErrorBoundary
    config: MonitorConfig
    index: ModelIndex
    sharding: ShardingTracker


class Collector(StepListener):
    """A collector reads tensors at the events of a step, and adds rows to the step's buffer."""

    def __init__(self, context: CollectorContext) -> None:
        self._steps, self._errors, self._config = context.steps, context.errors, context.config
        self._index, self._setup, self._sharding = context.index, context.index.setup, context.sharding

    def detach(self) -> None:
        """Remove every hook that the collector has registered."""
