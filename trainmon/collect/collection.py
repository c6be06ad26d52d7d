"""Puts onto a model the collectors that a config asks for, and takes them off again."""

from pathlib import Path
from typing import Any

from trainmon.collect.attempts import Attempts
from trainmon.collect.clock import Clock, Collector
from trainmon.collect.collectives import CollectiveCollector
from trainmon.collect.draft import Sheet
from trainmon.collect.gradients import GradientCollector
from trainmon.collect.ledger import Ledger
from trainmon.collect.loop import LoopCollector
from trainmon.collect.modules import ModuleCollector
from trainmon.collect.optimizer_state import OptimizerStateCollector
from trainmon.collect.parameters import ParameterCollector
from trainmon.collect.probes.adam import AdamProbe
from trainmon.collect.probes.attention import AttentionProbe
from trainmon.collect.probes.moe import MoeProbe
from trainmon.collect.probes.spectrum import SpectrumProbe
from trainmon.collect.roster import Roster
from trainmon.collect.scalars import ScalarCollector
from trainmon.collect.signals import Signals
from trainmon.collect.spread import Spread
from trainmon.collect.timing import TimingCollector
from trainmon.compat.structure import StructureCollector
from trainmon.engines.compiler import CompilerSettings, never_compile
from trainmon.engines.distributed import has_peers, is_distributed
from trainmon.engines.stack import Stack
from trainmon.errors import ConfigError


def check_targets(roster: Roster) -> None:
    """Raise for a pattern that matches nothing, unless other ranks may hold the rest of the model."""
    if ((roster.has_ddp and not roster.stack.may_be_a_stage) or not has_peers()) and (unmatched := roster.unmatched()):
        raise ConfigError(f"config: {unmatched[0]}")


class Collection:
    def __init__(self, clock: Clock, stack: Stack) -> None:
        self._clock = clock
        self._stack = stack
        self.spread = Spread(stack)
        self.attempts = Attempts(clock, stack.optimizers, lambda: self.roster)
        clock.engine_scale = stack.backward_scale
        clock.faults.guard("the engine's adapter", stack.attach)(Signals(clock, self.spread, lambda: self.roster))
        self._compiler_settings = CompilerSettings()
        # Every hook enters through a guard, and a backward may run within a compiled training step.
        never_compile(clock.faults.guard("", print).__code__)

    def attach(self, roster: Roster, facts: dict[str, Any], folder: Path | None) -> None:
        """Collect as the clock's config says, in place of what was collected so far. Between steps only."""
        self._detach_collectors()
        clock = self._clock
        self.roster = roster
        self._ledger = Ledger(clock, self.spread)
        self.scalars = ScalarCollector(clock, self._ledger, self._stack.optimizers)
        if not clock.is_paused:
            clock.employ(self._collectors(facts, folder))

    def _collectors(self, facts: dict[str, Any], folder: Path | None) -> list[Collector]:
        """In the order of their rows within an event. Modules come first, since they refresh the roster."""
        clock, config, roster, spread = self._clock, self._clock.config, self.roster, self.spread
        for message in roster.unmatched():
            clock.faults.not_observed(f"{message} (on this rank)", "a pattern")
        probes = [probe(clock, roster) for probe in (AttentionProbe, MoeProbe) if probe.kind in config.collect]
        self._gradients = GradientCollector(clock, roster, self._ledger, spread, facts)
        collectors: list[Collector] = [ModuleCollector(clock, roster, self._ledger, probes), *probes]
        collectors += [self.scalars, self._gradients, LoopCollector(clock, roster, self._ledger)]
        collectors += [probe(clock, roster) for probe in (SpectrumProbe, AdamProbe) if probe.part in config.collect]
        if "optimizer" in config.collect:
            collectors.append(OptimizerStateCollector(clock, roster, spread))
        if "parameters" in config.collect:
            collectors.append(ParameterCollector(clock, roster, spread))
        if "collectives" in config.collect and is_distributed():
            collectors.append(CollectiveCollector(clock, facts))
        elif "collectives" in config.collect:
            clock.faults.not_observed("torch.distributed is not initialised", "collectives")
        if "timing" in config.collect:
            collectors.append(TimingCollector(clock, roster))
        if folder is not None and (config.print_struct or config.stack_info):
            collectors.append(StructureCollector(clock, roster, folder, facts["rank"]))
        return collectors

    def sheets_so_far(self) -> list[Sheet]:
        """What the open step has collected."""
        self._ledger.number_calls()
        latest = self._ledger.latest
        waiting = [latest.sheet] if latest is not None and not self._clock.has_work else []
        return [*waiting, *self._clock.draft.sheets, *self._gradients.unconsumed()]

    def detach(self) -> None:
        self._clock.halt()
        self.attempts.detach()
        self._stack.detach()
        self._compiler_settings.restore()
        self._detach_collectors()

    def _detach_collectors(self) -> None:
        for collector in self._clock.collectors:
            collector.detach()
        self._clock.employ([])
