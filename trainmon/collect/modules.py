"""This module keeps forward hooks on the modules that need them."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from trainmon.collect.activations import ActivationReader
from trainmon.collect.blocks import ancestors_of, choose_blocks
from trainmon.collect.buffers import ModuleKey, StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import StepEnd
from trainmon.collect.forward import HookedModule
from trainmon.collect.forward_tracker import ForwardTracker
from trainmon.collect.model_index import ModuleInfo
from trainmon.collect.signals.common import ForwardSignal
from trainmon.collect.slots import Slots, input_tensors, output_tensors
from trainmon.collect.step_tracker import StepState
from trainmon.engines import compiler
from trainmon.engines.module_hooks import ModuleHooks
from trainmon.schema.records import is_inside
from trainmon.utils.patterns import Patterns

_Entry = tuple[Any, int, Callable[..., None]]


class ModuleCollector(Collector):
    """The `ModuleCollector` hooks the targets, and the entry modules, which show a forward's start and its loss."""

    component = "activations"

    def __init__(self, context: CollectorContext, forwards: ForwardTracker, signals: Sequence[ForwardSignal]) -> None:
        super().__init__(context)
        self._reader = ActivationReader(context, forwards, signals)
        self._modules: list[ModuleInfo] = []
        # The modules' ids are the keys, since a module's hash may change with its state, as in torchmetrics.
        self._hooks: dict[int, ModuleHooks] = {}
        self._hooked: dict[int, HookedModule] = {}
        self._listeners: dict[int, Callable[..., Any]] = {}
        # Hooks rest within these modules, apart from those of blocks and anchors if the flag is set.
        self._resting: tuple[set[ModuleKey], bool] = set(), False
        self._active: list[ModuleHooks] = []
        # These hooks lie within each module that has been evaluated, and these are lifted while one is.
        self._inner: dict[ModuleInfo, list[_Entry]] = {}
        self._lifted: list[_Entry] = []
        # All modules share these two guards: an object per hook would be out of the CPU's cache at every call.
        self._enter, self._leave = (self._errors.hook(self.component, one) for one in (self._on_enter, self._on_leave))
        self.begin_step()
        recorded = [
            info for info in self._modules if self._config.targets and HookedModule(info, self._config).is_recorded
        ]
        self._idle_targets = {
            pattern.text: keys
            for pattern in Patterns(self._config.targets).patterns
            if (keys := {(info.stage, info.name) for info in recorded if pattern.matches(info.name, info.stage)})
        }

    def begin_step(self) -> None:
        self._put_back()
        if self._steps.is_full or self._steps.is_sampled or not self._modules or self._index.has_watched_changed():
            self._index.refresh(self._steps.is_sampled)
        if self._modules is not self._index.modules:
            self._modules = self._index.modules
            self._follow_index()
        for hooks in self._active:
            hooks.move_last()

    def set_observing(self, is_observing: bool) -> None:
        """Turn off the inner modules' hooks for steps that are not full, but for those that a sentinel step needs.

        Modules at which a forward may begin keep their hooks, because the step tracker must see each step begin.
        """
        # Code is compiled anew for each set of hooks, and each CUDA graph of it would hold memory of its own.
        outermost = set() if self._steps.is_full or compiler.GRAPHED in compiler.refusals else self._reader.outermost
        if (outermost, is_observing) != self._resting:
            self._resting = set(outermost), is_observing
            self._rest_hooks()

    def _rest_hooks(self) -> None:
        self._put_back()
        (outermost, has_blocks), self._active, self._inner = self._resting, [], {}
        for key, hooked in self._hooked.items():
            is_needed = hooked.info.is_entry or not _is_only_inner(hooked.info, outermost)
            after = is_needed or (has_blocks and (hooked.is_block or hooked.is_anchor))
            self._hooks[key].set_active(is_needed or (has_blocks and hooked.is_first_block), after)
            self._active += [self._hooks[key]] if after else []

    def begin_evaluation(self, module: ModuleInfo, inputs: Slots) -> None:
        """Lift the hooks within `module`. They would do nothing, but they would slow down each call."""
        if threading.get_ident() != self._steps.thread_id or self._reader.is_compiled:
            return
        self._put_back()
        if module not in self._inner:
            infos = (hooked.info for hooked in self._hooked.values() if hooked.info.stage == module.stage)
            within = (info.module for info in infos if is_inside(info.name, module.name))
            self._inner[module] = [entry for one in within for entry in self._hooks[id(one)].entries()]
        self._lifted = self._inner[module]
        for table, key, _ in self._lifted:
            table.pop(key, None)

    def end_evaluation(self, module: ModuleInfo, outputs: Slots) -> None:
        if threading.get_ident() == self._steps.thread_id:
            self._put_back()

    def _put_back(self) -> None:
        for table, key, hook in self._lifted:
            table[key] = hook
        self._lifted = []

    def _follow_index(self) -> None:
        current = {id(info.module): info for info in self._modules}
        names = {key: info.name for key, info in current.items() if info.takes_hooks}
        for key in [key for key, hooked in self._hooked.items() if hooked.info.name != names.get(key)]:
            self._hooks.pop(key).remove()
            del self._listeners[key], self._hooked[key]
        for key, info in current.items():
            if key in self._hooks or not info.takes_hooks:
                continue
            hooked = HookedModule(info, self._config)
            if hooked.is_recorded or info.is_entry:
                self._hooks[key], self._hooked[key] = self._hook(hooked), hooked
        recorded = {hooked.info.module for hooked in self._hooked.values() if hooked.is_recorded}
        blocks, firsts = choose_blocks(self._modules, recorded)
        for hooked in self._hooked.values():
            hooked.is_block, hooked.is_first_block = hooked.info.module in blocks, hooked.info.module in firsts
        holders = {key for block in blocks for key in ancestors_of(current[id(block)])}
        # A block that is added or removed renames those after it, so a sentinel step must notice that much at once.
        self._index.watch(info.module for info in self._modules if (info.stage, info.name) in holders)
        self._rest_hooks()

    def _on_enter(self, hooked: HookedModule, args: Any, kwargs: Any) -> None:
        inputs = input_tensors(args, kwargs) if hooked.is_recorded or hooked.info.is_entry else []
        self._reader.enter(hooked, inputs, torch.is_grad_enabled())

    def _on_leave(self, hooked: HookedModule, output: Any) -> None:
        has_raised = output is None and sys.exc_info()[1] is not None
        self._reader.leave(hooked, output_tensors(output), torch.is_grad_enabled(), None, has_raised)

    def _hook(self, hooked: HookedModule) -> ModuleHooks:
        steps, guard = self._steps, self._errors.hook
        reader, is_recorded, is_root = self._reader, hooked.is_recorded, hooked.info.is_root

        def listen(is_output: bool, names: list[str], tensors: list[Any], places: Any, has_grad: bool) -> Any:
            steps.count_forward()
            if steps.observing:
                slots = list(zip(names, tensors, strict=True))
                return (reader.leave if is_output else reader.enter)(hooked, slots, has_grad, places)
            return begin() if has_grad else None

        def begin() -> None:
            if steps.state is StepState.BETWEEN_STEPS:
                reader.outermost.add(hooked.key)
            steps.begin()

        self._listeners[id(hooked.info.module)] = guarded = guard(self.component, listen)
        listener = compiler.listener_handle(guarded)
        is_entry = hooked.info.is_entry

        def before(module: nn.Module, args: Any, kwargs: Any = None) -> None:
            if torch.compiler.is_compiling():
                if _can_announce() and (steps.observing or is_entry):
                    _announce(listener, False, input_tensors(args, kwargs) if steps.observing and is_recorded else [])
                return
            if is_entry:
                steps.count_forward()
            if steps.observing:
                self._enter(hooked, args, kwargs)
            elif steps.state is StepState.BETWEEN_STEPS and torch.is_grad_enabled():
                begin()

        def after(module: nn.Module, args: Any, output: Any) -> None:
            if torch.compiler.is_compiling():
                if _can_announce() and steps.observing:
                    _announce(listener, True, output_tensors(output) if is_recorded or is_root else [])
            elif steps.observing:
                self._leave(hooked, output)

        compiler.never_compile(before.__code__)
        compiler.never_compile(after.__code__)
        return ModuleHooks(hooked.info.module, before, after)

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        self._reader.forget_interrupted_calls()
        self._put_back()
        if self._idle_targets and self._steps.has_work and self._steps.is_full:
            self._note_idle_targets(buffer)

    def _note_idle_targets(self, buffer: StepBuffer) -> None:
        """Keep a note of each pattern in `targets` whose modules have not run, for as long as that is so."""
        for pattern, keys in list(self._idle_targets.items()):
            has_run = any(not keys.isdisjoint(calls) for calls in buffer.module_calls)
            self._errors.set_note(f"the target {pattern}", "it has not run in any observed step", not has_run)
            if has_run:
                del self._idle_targets[pattern]

    def detach(self) -> None:
        self._lifted = []
        for hooks in self._hooks.values():
            hooks.remove()
        self._hooks.clear()


def _is_only_inner(info: ModuleInfo, outermost: set[ModuleKey]) -> bool:
    return (info.stage, info.name) not in outermost and not outermost.isdisjoint(ancestors_of(info))


def _can_announce() -> bool:
    """Ask this first in traced code, since Dynamo compiles anew whenever a value that the code has read changes."""
    return torch.compiler.is_dynamo_compiling() and compiler.can_announce() and not torch.compiler.is_exporting()


def _announce(listener: torch.Tensor, is_output: bool, slots: Slots) -> None:
    compiler.announce(listener, is_output, "\n".join([slot for slot, _ in slots]), [tensor for _, tensor in slots])
