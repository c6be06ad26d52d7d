"""This module reads the inputs and outputs of modules from their hooks, as the forward runs."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from trainmon.collect.activation_gradients import GradHookState, GradientReader
from trainmon.collect.buffers import ModuleKey
from trainmon.collect.collector import CollectorContext
from trainmon.collect.events import StepListener
from trainmon.collect.forward import LOSS_FIELD, Call, Forward, HookedModule
from trainmon.collect.forward_tracker import ForwardTracker
from trainmon.collect.signals.common import ForwardSignal
from trainmon.collect.slots import LOSS_SLOT, Slots, asks_for_loss_share
from trainmon.engines import autograd
from trainmon.engines.call_stack import is_recursing
from trainmon.engines.compiler import GradientPlace
from trainmon.engines.distributed import collective_counter
from trainmon.schema import kinds, records
from trainmon.stats.batching import Sites

Places = Sequence[int] | None


class _Seen:
    """A `_Seen` caches the reading of a tensor within a forward, so that an unchanged tensor is read only once."""

    __slots__ = ("collectives", "hook_state", "row", "shape", "tensor", "version")

    def __init__(self, tensor: torch.Tensor, version: int | None) -> None:
        self.tensor = weakref.ref(tensor)
        self.version = version
        self.collectives: object = None
        self.row = -1
        self.shape = autograd.shape_of(tensor)
        self.hook_state: GradHookState | None = None


class _Scope:
    """A `_Scope` holds the state of the outermost module call that is running on a thread.

    `forward` is None if the call is not recorded. `recomputed` is given for a recomputation by activation
    checkpointing, and holds the tensors that its earlier calls have seen.
    """

    def __init__(
        self, forward: Forward | None, recomputed: dict[int, _Seen] | None = None, is_evaluation: bool = False
    ) -> None:
        self.forward = forward
        self.is_recomputing = recomputed is not None
        self.is_evaluation = is_evaluation
        self.is_compiled = self.has_loss_share = self.has_trained_block = False
        # Within the outermost call of a sentinel step's forward, only the blocks are read.
        self.reads_blocks_only = forward is not None and not forward.is_full
        self.stack: list[Call] = []
        self.seen = {} if recomputed is None else recomputed
        self.states: list[GradHookState] = []
        self.count_collectives = collective_counter() if forward else int


class _Thread(threading.local):
    scope: _Scope | None = None


class ActivationReader:
    """An `ActivationReader` follows nested module calls, reads their tensors and hooks the tensors' gradients."""

    def __init__(self, context: CollectorContext, forwards: ForwardTracker, signals: Sequence[ForwardSignal]) -> None:
        self._steps, self._errors = context.steps, context.errors
        self._signals, self._forwards = signals, forwards
        self._sites = Sites()
        self._gradients = GradientReader(context, forwards.reach, self._sites)
        self._thread = _Thread()
        # A checkpointed function may call several modules. A tensor between two of them must get one hook, or else its
        # gradient would show at the first one's output before the second one's input.
        self._recomputed: dict[int, _Seen] = {}
        self._recomputed_seq: int | None = None
        # A training forward has begun at each of these modules.
        self.outermost: set[ModuleKey] = set()
        self._wants_contributions = "activation_gradients" in context.config.collect

    @property
    def is_compiled(self) -> bool:
        """Return whether the outermost call that is running on this thread is within a compiled graph."""
        return self._thread.scope is not None and self._thread.scope.is_compiled

    def forget_interrupted_calls(self) -> None:
        self._thread.scope, self._recomputed = None, {}

    def enter(self, hooked: HookedModule, slots: Slots, has_grad: bool, places: Places = None) -> Any:
        """Open a call of a module, and read its inputs.

        A compiled graph passes `places`, one `compiler.GradientPlace` for each slot. The result is then the
        callback and the states through which the graph delivers the gradients.
        """
        scope = self._thread.scope
        # Ctrl-C runs no hook on its way out, so it leaves the outermost call open.
        if not (scope and scope.stack) or (scope.stack[0].hooked is hooked and not is_recursing(hooked.info.module)):
            scope = self._thread.scope = self._open(hooked, has_grad)
            scope.is_compiled, scope.has_loss_share = places is not None, asks_for_loss_share(slots)
            self._on_opened(scope, hooked, slots)
        elif scope.reads_blocks_only and scope.stack[0].hooked.key != hooked.key:  # A wrapper has its module's key.
            if hooked.is_first_block and scope.forward is not None and not scope.is_recomputing:
                # Masks and positions are left out, but not what other layers have made, such as an encoder's memory.
                self._read_block(scope.forward, hooked, slots[:1] + [one for one in slots[1:] if one[1].requires_grad])
            return None
        call = Call(hooked, None, autograd.next_node_number())
        scope.stack.append(call)
        forward = scope.forward
        if forward is None or not hooked.is_recorded:
            return None
        if not scope.is_recomputing:
            call.index = forward.calls.get(hooked.key, 0)
            forward.calls[hooked.key] = call.index + 1
            # A checkpoint around a compiled graph, reentrant or not, gives its backward the recomputed call.
            if places is not None or (not has_grad and autograd.in_function_forward()):
                forward.awaiting.setdefault(hooked, []).append(call.index)
        return self._observe_all(scope, forward, call, slots, has_grad, places)

    def _on_opened(self, scope: _Scope, hooked: HookedModule, inputs: Slots) -> None:
        if scope.is_evaluation:
            self._steps.dispatch(StepListener.begin_evaluation, hooked.info, inputs)
        elif (forward := scope.forward) is not None and not scope.is_recomputing:
            self._steps.dispatch(StepListener.on_inputs, forward, hooked.info, inputs)
            for _, tensor in (slot for slot in inputs if id(slot[1]) in forward.batch_rows):
                seen = self._recall(scope, tensor)
                seen.row, seen.collectives = forward.batch_rows[id(tensor)], scope.count_collectives()
            for signal in self._signals if forward.is_full and not scope.is_compiled else ():
                self._errors.guard(signal.component, signal.begin_forward)(forward)

    def leave(
        self, hooked: HookedModule, slots: Slots, has_grad: bool, places: Places = None, has_raised: bool = False
    ) -> Any:
        """Close a call of a module, and read its outputs. `places` and the result are as in `enter`."""
        scope = self._thread.scope
        if not (scope and scope.stack):
            return None
        if scope.stack[-1].hooked is not hooked:
            if scope.reads_blocks_only and scope.forward is not None and not scope.is_recomputing:
                self._read_block(scope.forward, hooked, slots if hooked.is_block else [])
                scope.forward.calls[hooked.key] = scope.forward.calls.get(hooked.key, 0) + 1
                return self._anchor(scope, scope.forward, hooked, slots, places)
            return None
        call = scope.stack.pop()
        if not scope.stack:
            self._thread.scope = None
            for signal in self._signals:
                signal.end_forward()
            if scope.is_evaluation:
                self._steps.dispatch(StepListener.end_evaluation, hooked.info, slots)
        forward = scope.forward
        if forward is None or (scope.stack and not hooked.is_recorded):
            return None
        call.end_node = autograd.next_node_number()
        loss = None
        if slots and slots[-1][0] == LOSS_SLOT:
            *slots, (_, field) = slots
            if not (scope.is_recomputing or scope.stack or scope.has_loss_share):
                loss = field
                forward.rows.add(LOSS_FIELD, forward.rows.table.read(loss, None, self._sites, LOSS_FIELD), (), None)
        receiver = self._observe_all(scope, forward, call, slots, has_grad, places)
        if loss is not None and (state := self._recall(scope, loss).hook_state) is not None:
            state.is_loss = forward.has_unused_loss = True
        if hooked.is_block or not scope.stack:
            forward.rows.table.launch()
        if not scope.stack:
            if self._wants_contributions and forward.is_full:
                outputs = [tensor for _, tensor in slots]
                self._gradients.hook_contributions(scope.states, outputs, forward, call.first_node)
            if not scope.is_recomputing:
                self._steps.dispatch(StepListener.on_outputs, forward, slots)
            forward.has_failed = has_raised and not scope.is_recomputing
            self._steps.mark(records.FORWARD, False)
        return receiver

    @staticmethod
    def _read_block(forward: Forward, hooked: HookedModule, slots: Slots) -> None:
        rows, index = forward.rows, forward.calls.get(hooked.key, 0)
        rows.table.launch()  # The model's inputs wait no longer than they were tried to in full steps.
        # These reads are not put off, since a loop may mend a block's output in place only when that has gone bad.
        for slot, tensor in slots:
            if (key := hooked.series(kinds.ACTV, slot, index)) is not None:
                rows.add(key, rows.table.read(tensor), autograd.shape_of(tensor), tensor.dtype)

    def _anchor(self, scope: _Scope, forward: Forward, hooked: HookedModule, outputs: Slots, places: Places) -> Any:
        """Hook the outputs at which a backward may enter a sentinel step's forward, and read none of them.

        The loss need not come from the model's output tensors: it may use a distribution, or inner features. The first
        trained block is hooked too, in case the loop changes its loss between two full steps.
        """
        is_first_trained = hooked.is_block and not scope.has_trained_block and any(one.grad_fn for _, one in outputs)
        if not (hooked.is_anchor or is_first_trained):
            return None
        scope.has_trained_block |= is_first_trained
        return self._observe_all(scope, forward, Call(hooked, None, scope.stack[0].first_node), outputs, True, places)

    def _observe_all(
        self, scope: _Scope, forward: Forward, call: Call, slots: Slots, has_grad: bool, places: Places
    ) -> Any:
        wants_gradients = has_grad or not scope.is_recomputing
        if places is None:
            for slot, tensor in slots:
                seen = self._recall(scope, tensor)
                self._read(scope, forward, call, slot, tensor, seen, self._sites)
                if tensor.requires_grad and wants_gradients:
                    self._hook_gradient(scope, forward, call, slot, tensor, seen)
            return None
        states: list[GradHookState | None] = [None] * len(slots)
        for index, (slot, tensor) in enumerate(slots):
            # Compiled code overwrites its buffers with no new version, so no reading is reused here.
            self._read(scope, forward, call, slot, tensor, _Seen(tensor, None), None)
            # Only the graph's own inputs have a history at run time.
            if places[index] == GradientPlace.IN_GRAPH and tensor.is_leaf:
                states[index] = GradHookState(autograd.shape_of(tensor), forward).standing_in(call, slot, forward)
            elif places[index] != GradientPlace.NOWHERE and tensor.requires_grad and wants_gradients:
                self._hook_gradient(scope, forward, call, slot, tensor, self._recall(scope, tensor))
        return self._gradients.receive_from_graph, states

    def _open(self, hooked: HookedModule, has_grad: bool) -> _Scope:
        if autograd.is_transformed():
            self._errors.not_observed("they run under a tracer or a torch.func transform", "some activations")
            if has_grad and not autograd.in_backward():
                self._steps.begin()
                self._steps.buffer.evidence.unseen.add((hooked.info.name, hooked.info.stage))
            return _Scope(None)
        if autograd.in_backward():
            reached = self._forwards.reached_by(self._steps.backward())
            callers = [forward for forward in reached if hooked.key in forward.calls or not hooked.is_recorded]
            if callers:
                waiting = [one for one in callers if one.awaiting.get(hooked)]
                waiting = waiting or [one for one in callers if one.awaiting]
                if not waiting:
                    return _Scope(None)
                if self._recomputed_seq != waiting[0].seq:
                    self._recomputed_seq, self._recomputed = waiting[0].seq, {}
                return _Scope(waiting[0], self._recomputed)
            # An outermost call in a reentrant checkpoint first ran without grad, so this run stands in for it.
        if not has_grad:
            self._steps.release()
            return _Scope(None, is_evaluation=not (autograd.in_backward() or autograd.in_reentrant_checkpoint()))
        self.outermost.add(hooked.key)
        return _Scope(self._forwards.open(hooked))

    @staticmethod
    def _recall(scope: _Scope, tensor: torch.Tensor) -> _Seen:
        version = autograd.version_of(tensor)
        seen = scope.seen.get(id(tensor))
        if seen is None or seen.tensor() is not tensor or seen.version != version or version is None:
            if seen is not None and seen.hook_state is not None and seen.tensor() is tensor:
                seen.hook_state.base_serves = True
            seen = scope.seen[id(tensor)] = _Seen(tensor, version)
        return seen

    @staticmethod
    def _read(
        scope: _Scope, forward: Forward, call: Call, slot: str, tensor: torch.Tensor, seen: _Seen, sites: Sites | None
    ) -> None:
        key = None if call.index is None else call.hooked.series(kinds.ACTV, slot, call.index)
        if key is not None:
            collectives = scope.count_collectives()
            if seen.row < 0 or seen.collectives != collectives:
                seen.row, seen.collectives = forward.rows.table.read(tensor, None, sites, key), collectives
            forward.rows.add(key, seen.row, seen.shape, tensor.dtype)

    def _hook_gradient(
        self, scope: _Scope, forward: Forward, call: Call, slot: str, tensor: torch.Tensor, seen: _Seen
    ) -> None:
        if seen.hook_state is None or scope.is_recomputing:  # An earlier scope may have hooked a recomputed tensor.
            seen.hook_state = seen.hook_state or self._gradients.hook(tensor, seen.shape, forward, call)
            scope.states.append(seen.hook_state)
        # A leaf outlives the forward, so its hook must not keep the forward alive.
        seen.hook_state.standing_in(call, slot, None if seen.hook_state.node_number == autograd.LEAF else forward)
