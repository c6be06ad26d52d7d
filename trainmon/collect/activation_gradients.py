"""Reads activation gradients through hooks on the tensors' own autograd edges, which leave results as they are."""

import copy
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import MethodType
from typing import Any

import torch

from trainmon.collect.collector import CollectorContext
from trainmon.collect.events import Backward
from trainmon.collect.forward import Call, Forward
from trainmon.engines import autograd
from trainmon.schema import kinds


class GradHookState:
    """The gradient of one tensor at one version, and every slot that the tensor stood in."""

    __slots__ = ("base_index", "base_serves", "fired", "forward", "index", "keeps", "node_number", "shape", "slots")

    def __init__(self, shape: torch.Size | None, forward: Forward) -> None:
        self.forward = weakref.ref(forward)
        # Set for outputs only: an input's gradient may come from elsewhere, so it proves nothing of this forward.
        self.keeps: Forward | None = None
        # In the order of a backward: inner inputs, outer inputs, outer outputs, inner ones.
        self.slots: tuple[tuple[Call, str], ...] = ()
        self.shape = shape
        self.fired = -1
        # Its `autograd.Edge`, and which output of its node the tensor's base is.
        self.node_number = self.index = self.base_index = autograd.LEAF
        self.base_serves = False

    def standing_in(self, call: Call, slot: str, forward: Forward | None) -> "GradHookState":
        if call.hooked.is_recorded:
            self.slots = (call, slot), *self.slots
        if forward is not None and slot[0] == "o":
            self.keeps = forward
        return self


class GradientReader:
    def __init__(self, context: CollectorContext, on_reached: Callable[[Forward, Backward], None]) -> None:
        self._steps, guard = context.steps, context.errors.guard
        self._on_reached = on_reached
        self._without_parts: object = None
        # A gradient's arrival is what makes activations count, so it goes on when reading gradients has failed.
        self._record = guard("activation gradients", _record)
        self._arrive = guard("activations", self._on_gradients)
        self._arrive_at_base = guard("activations", self._on_base_gradients)
        self._arrive_at_leaf = guard("activations", self._on_gradient)
        self._arrive_part = guard("activations", self._on_part)
        self.receive_from_graph = guard("activations", self._on_compiled_gradient)

    def hook(self, tensor: torch.Tensor, shape: torch.Size | None, forward: Forward, call: Call) -> GradHookState:
        state = GradHookState(shape, forward)
        node = tensor.grad_fn
        if node is None:
            state.index = id(tensor)
            hook = torch.utils.hooks.unserializable_hook(partial(self._arrive_at_leaf, state))
            forward.leaf_hooks.append(tensor.register_hook(hook))
            return state
        state.node_number, state.index = autograd.node_number(node), tensor.output_nr
        base = autograd.covered_base(tensor)
        source = None if base is None else base.grad_fn
        if base is not None and source is not None:
            state.base_index, state.base_serves = base.output_nr, autograd.node_number(source) >= call.first_node
            if state.base_serves and call.hooked.is_linear:  # nothing else can use its product, so one hook does
                node, source = source, None
        node.register_prehook(MethodType(self._arrive, state))
        # A view that is later changed in place loses its node. Its base then gets the same gradient, which is
        # surely the view's own if the base was made within this call.
        if source is not None:
            source.register_prehook(MethodType(self._arrive_at_base, state))
        return state

    def watch_parts(
        self, states: list[GradHookState], outputs: list[torch.Tensor], forward: Forward, oldest: int
    ) -> None:
        """Where a module's input has other uses too, also read what the module adds to its gradient."""
        # A steady run builds the same graph at each step, and walking it is dear.
        outline = autograd.next_node_number() - oldest, [max(state.node_number - oldest, -1) for state in states]
        if outline == self._without_parts:
            return
        self._without_parts = outline
        by_edge = {(state.node_number, state.index): state for state in states if state.slots}
        for edge, uses in autograd.uses_of(by_edge, outputs, oldest).items() if by_edge else ():
            if len(uses) < 2:
                continue
            # A residual sum hands its gradient on as it is, so it cannot be the cause.
            parts = [(node, index, _taker(by_edge[edge], node)) for node, index in uses if not autograd.is_sum(node)]
            for node, index, taker in parts if len({taker for *_, taker in parts}) > 1 else ():
                if taker is not None:
                    self._without_parts = None
                    node.register_hook(partial(self._arrive_part, weakref.ref(forward), *taker, index))

    def _on_gradients(self, state: GradHookState, gradients: tuple[Any, ...]) -> None:
        self._on_gradient(state, gradients[state.index])

    def _on_base_gradients(self, state: GradHookState, gradients: tuple[Any, ...]) -> None:
        if state.base_serves and self._steps.observing and state.fired != self._steps.backward().number:
            self._on_gradient(state, gradients[state.base_index])

    def _on_gradient(self, state: GradHookState, gradient: torch.Tensor | None) -> None:
        forward = state.forward()
        if gradient is None or forward is None or not self._steps.observing:
            return
        backward = self._steps.backward()
        state.fired = backward.number
        if forward.backward_number != backward.number:
            if state.keeps is None:
                return
            self._on_reached(forward, backward)
        self._record(forward, kinds.ACTV_GRAD, state.slots, gradient, state.shape, backward)

    def _on_compiled_gradient(self, tokens: list[GradHookState | None], gradient: torch.Tensor) -> None:
        """A compiled graph makes a watch for each slot of a tensor, in the order of the forward."""
        states = [state for state in tokens if state is not None]
        if not states:
            return
        whole = copy.copy(states[0])
        whole.slots = tuple(slot for state in reversed(states) for slot in state.slots)
        whole.keeps = next((state.keeps for state in states if state.keeps), None)
        self._on_gradient(whole, gradient)

    def _on_part(self, owner: Any, call: Call, slot: str, index: int, gradients: tuple[Any, ...], _: Any) -> None:
        gradient, forward = gradients[index], owner()
        if gradient is None or forward is None or not self._steps.observing:
            return
        backward = self._steps.backward()
        if forward.backward_number == backward.number:
            self._record(forward, kinds.ACTV_GRAD_PART, [(call, slot)], gradient, autograd.shape_of(gradient), backward)


def _record(
    forward: Forward,
    kind: str,
    slots: Iterable[tuple[Call, str]],
    gradient: torch.Tensor,
    shape: Any,
    backward: Backward,
) -> None:
    rows, row = forward.gradients, None
    for call, slot in slots:
        key = forward.gradient_series(kind, call, slot)
        if key is not None:
            if row is None:
                row = rows.table.read(gradient, backward.scale)
            rows.add(key, row, shape, gradient.dtype)


def _taker(state: GradHookState, node: Any) -> tuple[Call, str] | None:
    """The innermost call that took the tensor and made `node`."""
    number = autograd.node_number(node)
    inputs = (entry for entry in state.slots if entry[1][0] == "i")
    return next((entry for entry in inputs if entry[0].first_node <= number < entry[0].end_node), None)
