"""This module attaches to a model the collectors that a config asks for, and detaches them again."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from trainmon.collect import shards
from trainmon.collect.batches import BatchCollector
from trainmon.collect.buffers import RowBuffer
from trainmon.collect.collectives import CollectiveCollector
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.engine_events import EngineEvents
from trainmon.collect.evaluation import EvaluationCollector
from trainmon.collect.forward_tracker import ForwardTracker
from trainmon.collect.gradients import GradientCollector
from trainmon.collect.loop import LoopCollector
from trainmon.collect.loss import LossCollector
from trainmon.collect.model_index import ModelIndex
from trainmon.collect.modes import BufferCollector, ModeCollector
from trainmon.collect.modules import ModuleCollector
from trainmon.collect.optimizer_state import OptimizerStateCollector
from trainmon.collect.parameters import ParameterCollector, readable
from trainmon.collect.resources import ResourceCollector
from trainmon.collect.scalars import ScalarCollector
from trainmon.collect.sharding import ShardingTracker
from trainmon.collect.signals.common import ForwardSignal
from trainmon.collect.step_tracker import StepTracker
from trainmon.collect.structure import StructureCollector
from trainmon.collect.timing import TimingCollector
from trainmon.collect.unseen import UnseenCollector
from trainmon.collect.updates import UpdateCollector
from trainmon.config import MonitorConfig
from trainmon.engines import private
from trainmon.engines.compiler import CompilerSettings, never_compile
from trainmon.engines.distributed import is_distributed
from trainmon.engines.training_setup import TrainingSetup
from trainmon.schema import kinds
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.errors import ConfigError
from trainmon.stats.table import StatTable

_OF_SOURCE: dict[str, type[Collector]] = {
    "optimizer": OptimizerStateCollector,
    "parameters": ParameterCollector,
    "batches": BatchCollector,
    "buffers": BufferCollector,
    "evaluation": EvaluationCollector,
}


def check_targets(model_index: ModelIndex) -> None:
    """Raise ConfigError for a pattern that matches nothing, unless other ranks may hold the rest of the model."""
    if model_index.setup.holds_whole_model and (unmatched := model_index.unmatched()):
        raise ConfigError(f"config: {unmatched[0]}")


class CollectorSet:
    """A `CollectorSet` builds the collectors that a config asks for, and registers them with the step tracker."""

    def __init__(self, steps: StepTracker, errors: ErrorBoundary, setup: TrainingSetup) -> None:
        self._steps, self._errors, self._setup = steps, errors, setup
        self.sharding = ShardingTracker(setup)
        self.attached: list[Collector] = []
        self.logged_names: set[str] = set()
        errors.guard("the engine's adapter", setup.attach)(EngineEvents(steps, errors, setup, lambda: self.index))
        for name in sorted(private.missing):
            errors.not_observed(private.reason(name), private.features[name])
        for engine, reason in setup.misfits.items():
            errors.not_observed(f"this release of it is unknown to trainmon: {reason}", f"the internals of {engine}")
        self._compiler_settings = CompilerSettings()
        # Every hook enters through a guard, and a backward may run within a compiled training step.
        never_compile(errors.guard("", print).__code__)
        never_compile(errors.hook("", print).__code__)

    def attach(self, config: MonitorConfig, index: ModelIndex, folder: Path | None, is_paused: bool) -> None:
        """Replace the collectors with those for `config`. Call it between steps only."""
        self._detach_collectors()
        context = CollectorContext(self._steps, self._errors, config, index, self.sharding)
        self.index, self._forwards, self.loop = index, ForwardTracker(context), LoopCollector(context)
        self.scalars = ScalarCollector(context, self._forwards, self.logged_names)
        if not is_paused:
            self.attached = list(self._make_collectors(context, folder))
            self._steps.set_listeners(self.attached)

    def _make_collectors(self, context: CollectorContext, folder: Path | None) -> Iterator[Collector]:
        """Yield the collectors in the order in which they get each event, which is also the order of their rows.

        The `ModuleCollector` comes early, because it refreshes the model index.
        """
        config = context.config
        for message in self.index.unmatched():
            self._errors.not_observed(f"{message} (on this rank)", "a pattern")

        def optional(*classes: type[Collector]) -> list[Collector]:
            return [made for one in classes if (made := self._errors.guard(one.component, one)(context)) is not None]

        signals = optional(*(_signal(name) for name in kinds.SIGNALS if name in config.collect))
        self._gradients = GradientCollector(context)
        modules = ModuleCollector(context, self._forwards, [one for one in signals if isinstance(one, ForwardSignal)])
        yield from (self._forwards, modules, self.scalars, self._gradients, self.loop, *signals)
        yield from (
            LossCollector(context, self.logged_names),
            *optional(ModeCollector, UpdateCollector, UnseenCollector),
        )
        yield from optional(*(collector for source, collector in _OF_SOURCE.items() if source in config.collect))
        if "collectives" in config.collect and is_distributed():
            yield from optional(CollectiveCollector)
        elif "collectives" in config.collect:
            self._errors.not_observed("torch.distributed is not initialised", "collectives")
        if "timing" in config.collect:
            yield from optional(TimingCollector)
        yield from optional(ResourceCollector)
        if folder is not None and (config.print_struct or config.stack_info):
            yield StructureCollector(context, folder)

    def rows_so_far(self) -> list[RowBuffer]:
        """Return the rows that the open step has collected so far."""
        self._forwards.settle()
        latest = self._forwards.latest
        waiting = [latest.rows] if latest is not None and not (latest.is_counted or self._steps.has_work) else []
        return [*waiting, *self._steps.buffer.row_buffers, *self._gradients.unconsumed()]

    def read_checkpoint(self, eps: float) -> RowBuffer:
        """Read the weights and the optimizers' state as they are now, as far as the config collects them."""
        rows = RowBuffer(StatTable(eps))
        for collector in self.attached:
            if isinstance(collector, ParameterCollector):
                weights = shards.fetch_shards(self.index, readable(self.index.params), shards.WEIGHT)
                shards.add_shards(rows, self.index, self.sharding, kinds.PARAM_ORIGIN, weights, checksum=True)
            elif isinstance(collector, OptimizerStateCollector):
                for optimizer in self._setup.optimizers:
                    collector.read(optimizer, rows)
        return rows

    def detach(self) -> None:
        self._setup.detach()
        self._compiler_settings.restore()
        self._detach_collectors()

    def _detach_collectors(self) -> None:
        self._steps.set_listeners(())
        while self.attached:
            self.attached.pop().detach()


def _signal(name: str) -> type[Collector]:
    """Return a signal's collector class. `schema.kinds` only names the module, since it must not import torch."""
    return import_module(f"trainmon.collect.signals.{name}").COLLECTOR
