"""Passes on to the clock what the engines' adapters report."""

from collections.abc import Callable

from torch import nn

from trainmon.collect.model_index import ModelIndex
from trainmon.collect.sharding import ShardingTracker
from trainmon.collect.step_tracker import StepTracker


class EngineEvents:
    def __init__(self, steps: StepTracker, sharding: ShardingTracker, model_index: Callable[[], ModelIndex]) -> None:
        self._steps = steps
        self._index = model_index
        self.on_pre_reduce = steps.errors.guard("gradients", lambda held: steps.tell("before_handover", held))
        self.on_reduced = steps.errors.guard("gradients", self._on_reduced)
        self.on_pipeline = steps.errors.guard("the pipeline's stages", sharding.join_pipeline)
        self.dry_run = steps.dry_run

    def _on_reduced(self, module: nn.Module) -> None:
        if self._steps.observing:
            self._steps.tell("after_late_reduction", self._index().params_within(module))
