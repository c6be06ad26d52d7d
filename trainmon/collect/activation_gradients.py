"""This module reads activation gradients through hooks on autograd nodes, which leave the results unchanged."""

import copy
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import MethodType
from typing import Any

import torch

from trainmon.collect.collector import CollectorContext
from trainmon.collect.events import Backward
from trainmon.collect.forward import Call, Forward, HookedModule
from trainmon.engines import autograd
from trainmon.schema import kinds
from trainmon.stats.batching import Sites


class GradHookState:
    """A `GradHookState` ties the gradient of one tensor, at one version, to each slot that the tensor filled.

    `(node_number, index)` is the tensor's `autograd.Edge`. For a view, `base_index` is the base's `output_nr`, and
    `base_serves` says whether the base's gradient can stand in for the view's. `fired` is the number of the last
    backward that brought the gradient. `returned_by` is the outermost module that has the tensor as an output.
    """

    __slots__ = (
        "base_index",
        "base_serves",
        "fired",
        "forward",
        "index",
        "is_loss",
        "keeps",
        "node_number",
        "returned_by",
        "shape",
        "slots",
    )

    def __init__(self, shape: torch.Size | None, forward: Forward) -> None:
        self.forward = weakref.ref(forward)
        # Only an output keeps its forward alive and makes it count: an input's gradient may come from elsewhere.
        self.keeps: Forward | None = None
        self.returned_by: HookedModule | None = None
        # The slots are in the order of a backward: inner inputs, outer inputs, outer outputs, inner outputs.
        self.slots: tuple[tuple[Call, str], ...] = ()
        self.shape = shape
        self.fired = -1
        self.node_number = self.index = self.base_index = autograd.LEAF
        self.base_serves = self.is_loss = False

    @property
    def is_returned(self) -> bool:
        """Return whether the last slot that the tensor filled is an output, so that it may have uses beyond."""
        return self.slots[0][1].startswith("output")

    def standing_in(self, call: Call, slot: str, forward: Forward | None) -> "GradHookState":
        """Note that the tensor fills `slot` of `call`, and return this state. An output slot keeps `forward` alive."""
        if call.hooked.is_recorded:
            self.slots = (call, slot), *self.slots
        if forward is not None and slot[0] == "o":
            self.keeps, self.returned_by = forward, call.hooked
        return self


class GradientReader:
    """A `GradientReader` hooks activations and records their gradients as the backward produces them.

    `on_reached` is called when a backward first arrives at an output of a forward.
    """

    def __init__(
        self, context: CollectorContext, on_reached: Callable[[Forward, Backward], None], sites: Sites
    ) -> None:
        self._sites = sites
        self._steps, guard = context.steps, context.errors.hook
        self._on_reached = on_reached
        self._without_parts: object = None
        # Activations count only once a gradient arrives, so arrivals are still noted after reading has failed.
        self._record = context.errors.guard("activation gradients", _record)
        self._arrive = guard("activations", self._on_gradients)
        self._arrive_at_base = guard("activations", self._on_base_gradients)
        self._arrive_at_leaf = guard("activations", self._on_gradient)
        self._arrive_part = guard("activations", self._on_contribution)
        self.receive_from_graph = guard("activations", self._on_compiled_gradient)

    def hook(self, tensor: torch.Tensor, shape: torch.Size | None, forward: Forward, call: Call) -> GradHookState:
        """Register a hook for the gradient of `tensor`, and return the hook's state."""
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
            if state.base_serves and call.hooked.is_linear:  # Only this view uses the matmul's result.
                node, source = source, None
        node.register_prehook(MethodType(self._arrive, state))
        # A view that is later changed in place loses its node. Its base then gets the same gradient, which is
        # certain to be the view's own if the base was made within this call.
        if source is not None:
            source.register_prehook(MethodType(self._arrive_at_base, state))
        return state

    def hook_contributions(
        self, states: list[GradHookState], outputs: list[torch.Tensor], forward: Forward, oldest: int
    ) -> None:
        """Hook each module's own contribution to the gradient of an input that has other uses too.

        `oldest` is the number of the first autograd node of the forward.
        """
        # A steady run builds the same graph at each step, and walking the graph is expensive.
        outline = autograd.next_node_number() - oldest, [max(state.node_number - oldest, -1) for state in states]
        if outline == self._without_parts:
            return
        self._without_parts = outline
        by_edge = {(state.node_number, state.index): state for state in states if state.slots}
        for edge, uses in autograd.uses_of(by_edge, outputs, oldest).items() if by_edge else ():
            state = by_edge[edge]
            if len(uses) < 2 and not state.is_returned:
                continue
            # A residual sum passes its gradient on unchanged, so it cannot be the cause of a fault.
            parts = [(node, index, _taker(state, node)) for node, index in uses if not autograd.is_sum(node)]
            users = {taker for *_, taker in parts} | ({None} if state.is_returned else set())
            for node, index, taker in parts if len(users) > 1 else ():
                if taker is not None:
                    self._without_parts = None
                    node.register_hook(partial(self._arrive_part, weakref.ref(forward), *taker, index))

    def _on_gradients(self, state: GradHookState, gradients: tuple[Any, ...]) -> None:
        self._on_gradient(state, gradients[state.index])

    def _on_base_gradients(self, state: GradHookState, gradients: tuple[Any, ...]) -> None:
        if state.base_serves and self._steps.observing and state.fired != self._steps.backward().number:
            self._on_gradient(state, gradients[state.base_index])

    def _on_gradient(self, state: GradHookState, gradient: torch.Tensor | None, may_wait: bool = True) -> None:
        forward = state.forward()
        if gradient is None or forward is None or not self._steps.observing:
            return
        backward = self._steps.backward()
        state.fired = backward.number
        if state.is_loss:
            forward.has_unused_loss = False
        if forward.backward_number != backward.number:
            if state.returned_by is None:
                return
            state.returned_by.is_anchor = True
            self._on_reached(forward, backward)
        if forward.is_full:
            sites = self._sites if may_wait else None
            self._record(forward, kinds.ACTV_GRAD, state.slots, gradient, state.shape, backward, sites)

    def _on_compiled_gradient(self, tokens: list[GradHookState | None], gradient: torch.Tensor) -> None:
        """Record a gradient from a compiled graph, which gives one state per slot of the tensor, in forward order."""
        states = [state for state in tokens if state is not None]
        if not states:
            return
        whole = copy.copy(states[0])
        whole.slots = tuple(slot for state in reversed(states) for slot in state.slots)
        whole.returned_by = next((state.returned_by for state in reversed(states) if state.returned_by), None)
        self._on_gradient(whole, gradient, may_wait=False)  # Compiled code reuses its buffers.

    def _on_contribution(
        self, owner: Any, call: Call, slot: str, index: int, gradients: tuple[Any, ...], _: Any
    ) -> None:
        gradient, forward = gradients[index], owner()
        if gradient is None or forward is None or not self._steps.observing:
            return
        backward = self._steps.backward()
        if forward.backward_number == backward.number:
            self._record(
                forward,
                kinds.ACTV_GRAD_PART,
                [(call, slot)],
                gradient,
                autograd.shape_of(gradient),
                backward,
                self._sites,
            )


def _record(
    forward: Forward,
    kind: str,
    slots: Iterable[tuple[Call, str]],
    gradient: torch.Tensor,
    shape: Any,
    backward: Backward,
    sites: Sites | None,
) -> None:
    rows, row, ends_block = forward.gradients, None, False
    for call, slot in slots:
        ends_block |= call.hooked.is_block
        key = forward.gradient_series(kind, call, slot)
        if key is not None:
            if row is None:
                row = rows.table.read(gradient, backward.scale, sites, key)
            rows.add(key, row, shape, gradient.dtype)
    if ends_block and kind == kinds.ACTV_GRAD:
        rows.table.launch()


def _taker(state: GradHookState, node: Any) -> tuple[Call, str] | None:
    """Return the innermost call that took the tensor as an input and made `node`, together with the slot."""
    number = autograd.node_number(node)
    inputs = (entry for entry in state.slots if entry[1][0] == "i")
    return next((entry for entry in inputs if entry[0].first_node <= number < entry[0].end_node), None)
