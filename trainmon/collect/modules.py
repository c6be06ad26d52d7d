"""Keeps forward hooks on the modules that need them."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from trainmon.collect.activations import ActivationReader
from trainmon.collect.clock import Clock, Collector
from trainmon.collect.draft import Draft, ModuleKey
from trainmon.collect.forward import Site
from trainmon.collect.ledger import Ledger
from trainmon.collect.probes.common import ForwardProbe
from trainmon.collect.roster import Member, Roster
from trainmon.collect.slots import Slots, input_tensors, output_tensors
from trainmon.engines import compiler
from trainmon.engines.engine import Stepper
from trainmon.engines.module_hooks import ModuleHooks


class ModuleCollector(Collector):
    """Hooks the targets, and the entries to the model, which show where a forward begins and what its loss is."""

    part = "activations"

    def __init__(self, clock: Clock, roster: Roster, ledger: Ledger, probes: Sequence[ForwardProbe]) -> None:
        self._clock = clock
        self._roster = roster
        self._ledger = ledger
        self._reader = ActivationReader(clock, ledger, probes)
        self._members: list[Member] = []
        self._hooks: dict[nn.Module, ModuleHooks] = {}
        self._resting_within: set[ModuleKey] = set()
        # One pair for all modules: what a hook has to itself is out of the CPU's cache each time that it runs.
        self._enter, self._leave = (clock.faults.guard(self.part, one) for one in (self._on_enter, self._on_leave))
        self.begin_step()

    def begin_step(self) -> None:
        self._roster.refresh()
        if self._members is not self._roster.members:
            self._members = self._roster.members
            self._follow_roster()
        for hooks in self._hooks.values():
            hooks.move_last()

    def set_observing(self, is_observing: bool) -> None:
        """The clock must see each step begin, so only modules within one where forwards begin go without hooks."""
        openers = set() if is_observing else self._reader.openers
        if openers != self._resting_within:
            self._resting_within = set(openers)
            for member in self._members:
                if member.module in self._hooks:
                    self._hooks[member.module].set_active(member.is_entry or not _is_only_inner(member, openers))

    def _follow_roster(self) -> None:
        current = {member.module: member for member in self._members}
        for module in self._hooks.keys() - current.keys():
            self._hooks.pop(module).remove()
        for module, member in current.items():
            if module in self._hooks:
                continue
            site = Site(member, self._clock.config)
            if isinstance(module, torch.jit.ScriptModule):
                if site.is_recorded:
                    self._clock.faults.not_observed("TorchScript modules take no hooks", member.name or "the model")
            elif site.is_recorded or member.is_entry:
                self._hooks[module] = self._hook(site)

    def _on_enter(self, site: Site, args: Any, kwargs: Any) -> None:
        self._reader.enter(site, input_tensors(args, kwargs) if site.is_recorded else [], torch.is_grad_enabled())

    def _on_leave(self, site: Site, output: Any) -> None:
        has_raised = output is None and sys.exc_info()[1] is not None
        self._reader.leave(site, output_tensors(output), torch.is_grad_enabled(), None, has_raised)

    def _hook(self, site: Site) -> ModuleHooks:
        clock, guard = self._clock, self._clock.faults.guard
        reader, is_recorded, is_root = self._reader, site.is_recorded, site.member.is_root

        def listen(is_output: bool, names: list[str], tensors: list[Any], places: Any, has_grad: bool) -> Any:
            if clock.observing:
                return (reader.leave if is_output else reader.enter)(
                    site, list(zip(names, tensors, strict=True)), has_grad, places
                )
            return begin() if has_grad else None

        def begin() -> None:
            if not clock.has_begun:
                reader.openers.add(site.key)
            clock.begin()

        listener = compiler.ticket_for(guard(self.part, listen))
        is_entry = site.member.is_entry

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            if torch.compiler.is_compiling():
                if clock.observing or is_entry:
                    _announce(listener, False, input_tensors(args, kwargs) if clock.observing and is_recorded else [])
            elif clock.observing:
                self._enter(site, args, kwargs)
            elif not clock.has_begun and torch.is_grad_enabled():
                begin()

        def after(module: nn.Module, args: Any, output: Any) -> None:
            if not clock.observing:
                return
            if torch.compiler.is_compiling():
                _announce(listener, True, output_tensors(output) if is_recorded or is_root else [])
            else:
                self._leave(site, output)

        compiler.never_compile(before.__code__)
        compiler.never_compile(after.__code__)
        return ModuleHooks(site.member.module, before, after)

    def after_update(self, optimizer: Stepper) -> None:
        self._ledger.settle()

    def end_step(self, draft: Draft, is_last: bool) -> None:
        for reason in (
            compiler.refusals if {"activations", "activation_gradients"} & {*self._clock.config.collect} else ()
        ):
            self._clock.faults.not_observed(reason, "some activations")
        self._reader.forget_interrupted_calls()
        self._ledger.end_step(draft, is_last)

    def detach(self) -> None:
        for hooks in self._hooks.values():
            hooks.remove()
        self._hooks.clear()
        self._ledger.detach()


def _is_only_inner(member: Member, openers: set[ModuleKey]) -> bool:
    parts = member.name.split(".")
    ancestors = ((member.stage, ".".join(parts[:depth])) for depth in range(len(parts)))
    return (member.stage, member.name) not in openers and not openers.isdisjoint(ancestors)


def _announce(listener: torch.Tensor, is_output: bool, slots: Slots) -> None:
    if torch.compiler.is_dynamo_compiling() and compiler.can_announce() and not torch.compiler.is_exporting():
        compiler.announce(listener, is_output, "\n".join([slot for slot, _ in slots]), [tensor for _, tensor in slots])
