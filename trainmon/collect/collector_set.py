"""Puts onto a model the collectors that a config asks for, and takes them off again."""

from pathlib import Path
from typing import Any

from trainmon.collect.buffers import RowBuffer
from trainmon.collect.collectives import CollectiveCollector
from trainmon.collect.engine_events import EngineEvents
from trainmon.collect.forward_tracker import ForwardTracker
from trainmon.collect.gradients import GradientCollector
from trainmon.collect.loop import LoopCollector
from trainmon.collect.model_index import ModelIndex
from trainmon.collect.modules import ModuleCollector
from trainmon.collect.optimizer_hooks import OptimizerHooks
from trainmon.collect.optimizer_state import OptimizerStateCollector
from trainmon.collect.parameters import ParameterCollector
from trainmon.collect.scalars import ScalarCollector
from trainmon.collect.sharding import ShardingTracker
from trainmon.collect.signals.adam import AdamSignal
from trainmon.collect.signals.attention import AttentionSignal
from trainmon.collect.signals.moe import MoeSignal
from trainmon.collect.signals.spectrum import SpectrumSignal
from trainmon.collect.step_tracker import Collector, StepTracker
from trainmon.collect.structure import StructureCollector
from trainmon.collect.timing import TimingCollector
from trainmon.engines.compiler import CompilerSettings, never_compile
from trainmon.engines.distributed import has_peers, is_distributed
from trainmon.engines.training_setup import TrainingSetup
from trainmon.schema.errors import ConfigError


def check_targets(model_index: ModelIndex) -> None:
    """Raise for a pattern that matches nothing, unless other ranks may hold the rest of the model."""
    if ((model_index.has_ddp and not model_index.setup.may_be_a_stage) or not has_peers()) and (
        unmatched := model_index.unmatched()
    ):
        raise ConfigError(f"config: {unmatched[0]}")


class CollectorSet:
    def __init__(self, steps: StepTracker, setup: TrainingSetup) -> None:
        self._steps = steps
        self._setup = setup
        self.sharding = ShardingTracker(setup)
        self.attempts = OptimizerHooks(steps, setup.optimizers, lambda: self.index)
        steps.engine_scale = setup.backward_scale
        steps.errors.guard("the engine's adapter", setup.attach)(EngineEvents(steps, self.sharding, lambda: self.index))
        self._compiler_settings = CompilerSettings()
        # Every hook enters through a guard, and a backward may run within a compiled training step.
        never_compile(steps.errors.guard("", print).__code__)

    def attach(self, model_index: ModelIndex, facts: dict[str, Any], folder: Path | None) -> None:
        """Collect as the clock's config says, in place of what was collected so far. Between steps only."""
        self._detach_collectors()
        steps = self._steps
        self.index = model_index
        self._forwards = ForwardTracker(steps, self.sharding)
        self.scalars = ScalarCollector(steps, self._forwards, self._setup.optimizers)
        if not steps.is_paused:
            steps.employ(self._collectors(facts, folder))

    def _collectors(self, facts: dict[str, Any], folder: Path | None) -> list[Collector]:
        """In the order of their rows within an event. Modules come first, since they refresh the roster."""
        steps, config, model_index, sharding = self._steps, self._steps.config, self.index, self.sharding
        for message in model_index.unmatched():
            steps.errors.not_observed(f"{message} (on this rank)", "a pattern")
        signals = [
            signal(steps, model_index) for signal in (AttentionSignal, MoeSignal) if signal.kind in config.collect
        ]
        self._gradients = GradientCollector(steps, model_index, self._forwards, sharding, facts)
        collectors: list[Collector] = [ModuleCollector(steps, model_index, self._forwards, signals), *signals]
        collectors += [self.scalars, self._gradients, LoopCollector(steps, model_index, self._forwards)]
        collectors += [
            signal(steps, model_index) for signal in (SpectrumSignal, AdamSignal) if signal.component in config.collect
        ]
        if "optimizer" in config.collect:
            collectors.append(OptimizerStateCollector(steps, model_index, sharding))
        if "parameters" in config.collect:
            collectors.append(ParameterCollector(steps, model_index, sharding))
        if "collectives" in config.collect and is_distributed():
            collectors.append(CollectiveCollector(steps, facts))
        elif "collectives" in config.collect:
            steps.errors.not_observed("torch.distributed is not initialised", "collectives")
        if "timing" in config.collect:
            collectors.append(TimingCollector(steps, model_index))
        if folder is not None and (config.print_struct or config.stack_info):
            collectors.append(StructureCollector(steps, model_index, folder, facts["rank"]))
        return collectors

    def rows_so_far(self) -> list[RowBuffer]:
        """What the open step has collected."""
        self._forwards.number_calls()
        latest = self._forwards.latest
        waiting = [latest.rows] if latest is not None and not self._steps.has_work else []
        return [*waiting, *self._steps.buffer.row_buffers, *self._gradients.unconsumed()]

    def detach(self) -> None:
        self._steps.halt()
        self.attempts.detach()
        self._setup.detach()
        self._compiler_settings.restore()
        self._detach_collectors()

    def _detach_collectors(self) -> None:
        for collector in self._steps.collectors:
            collector.detach()
        self._steps.employ([])
