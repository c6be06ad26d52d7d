"""Reads module inputs and outputs inside their hooks, as the forward runs."""

import threading
import weakref
from typing import Any

import torch

from trainmon import records
from trainmon.collect.activation_gradients import GradientWatcher, Watch
from trainmon.collect.clock import Clock
from trainmon.collect.draft import MODEL_LOSS, moments
from trainmon.collect.forward import Call, Forward, Site
from trainmon.collect.ledger import Ledger
from trainmon.collect.slots import input_tensors, loss_of, output_tensors
from trainmon.engines import autograd
from trainmon.engines.call_stack import is_recursing
from trainmon.engines.distributed import collective_counter


class _Seen:
    """A tensor of the running forward. While it is the same live tensor, unchanged, it is not read again."""

    __slots__ = ("collectives", "row", "tensor", "version", "watch")

    def __init__(self, tensor: torch.Tensor, version: int | None) -> None:
        self.tensor = weakref.ref(tensor)
        self.version = version
        self.collectives: object = None
        self.row = -1
        self.watch: Watch | None = None


class _Scope:
    """The outermost call that is running on a thread."""

    def __init__(self, forward: Forward | None, is_replay: bool = False) -> None:
        self.forward = forward
        self.is_replay = is_replay
        self.stack: list[Call] = []
        self.seen: dict[int, _Seen] = {}
        self.watches: list[Watch] = []
        self.count_collectives = collective_counter() if forward else int


class _Thread(threading.local):
    scope: _Scope | None = None


class ActivationReader:
    def __init__(self, clock: Clock, ledger: Ledger) -> None:
        self._clock = clock
        self._ledger = ledger
        self._watcher = GradientWatcher(clock, ledger.reach)
        self._thread = _Thread()

    def forget_interrupted_calls(self) -> None:
        self._thread.scope = None

    def enter(self, site: Site, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        scope = self._thread.scope
        # Ctrl-C runs no hook on its way out, so it leaves the outermost call open.
        if scope is None or (scope.stack[0].site is site and not is_recursing(module)):
            scope = self._thread.scope = self._open(site, module)
        call = Call(site, None, autograd.next_node_number())
        scope.stack.append(call)
        forward = scope.forward
        if forward is None or not site.is_recorded:
            return
        if not scope.is_replay:
            call.index = forward.calls[site.key]
            forward.calls[site.key] += 1
            if not torch.is_grad_enabled():
                forward.awaiting.setdefault(site, []).append(call.index)
        for slot, tensor in input_tensors(args, kwargs):
            self._observe(scope, forward, call, slot, tensor)

    def leave(self, site: Site, output: Any, has_raised: bool) -> None:
        scope = self._thread.scope
        if scope is None or scope.stack[-1].site is not site:
            return
        call = scope.stack.pop()
        if not scope.stack:
            self._thread.scope = None
        forward = scope.forward
        if forward is None or (scope.stack and not site.is_recorded):
            return
        call.end_node = autograd.next_node_number()
        outputs = output_tensors(output)
        for slot, tensor in outputs:
            self._observe(scope, forward, call, slot, tensor)
        if scope.stack:
            return
        self._watcher.watch_parts(scope.watches, [tensor for _, tensor in outputs], forward)
        if not scope.is_replay:
            forward.has_failed = has_raised
            loss = loss_of(output)
            if loss is not None:
                forward.sheet.add_scalar(records.LOSS, loss, MODEL_LOSS)

    def _open(self, site: Site, module: torch.nn.Module) -> _Scope:
        if autograd.is_transformed():
            self._clock.faults.not_observed("they run under a tracer or a torch.func transform", "some activations")
            return _Scope(None)
        if autograd.in_backward():
            reached = self._ledger.reached_by(self._clock.backward())
            original = next((forward for forward in reached if forward.awaiting.get(site)), None)
            if original is not None:
                return _Scope(original, is_replay=True)
            if any(forward.calls[site.key] or not site.is_recorded for forward in reached):
                return _Scope(None)
            # A reentrant checkpoint around an outermost call: its first run had no grad, so this one stands for it.
        if not torch.is_grad_enabled():
            self._clock.release()
            return _Scope(None)
        return _Scope(self._ledger.open(site, module))

    def _observe(self, scope: _Scope, forward: Forward, call: Call, slot: str, tensor: torch.Tensor) -> None:
        version = autograd.version_of(tensor)
        seen = scope.seen.get(id(tensor))
        if seen is None or seen.tensor() is not tensor or seen.version != version or version is None:
            if seen is not None and seen.watch is not None and seen.tensor() is tensor:
                seen.watch.base_serves = True
            seen = scope.seen[id(tensor)] = _Seen(tensor, version)

        key = None if call.index is None else call.site.series(records.ACTV, slot, call.index)
        if key is not None:
            collectives = scope.count_collectives()
            if seen.row < 0 or seen.collectives != collectives:
                seen.row, seen.collectives = forward.sheet.table.read(tensor), collectives
            forward.sheet.entries.append((key, seen.row, next(moments), autograd.shape_of(tensor), tensor.dtype))

        if tensor.requires_grad and (torch.is_grad_enabled() or not scope.is_replay):
            if seen.watch is None:
                seen.watch = self._watcher.watch(tensor, forward, call)
                scope.watches.append(seen.watch)
            if call.site.is_recorded:
                seen.watch.slots.append((call, slot))
            if slot[0] == "o" and not tensor.is_leaf:
                seen.watch.keeps = forward
