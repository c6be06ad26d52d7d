"""Reads activation gradients through hooks on the tensors' own autograd edges, which leave results as they are."""

import copy
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import MethodType
from typing import Any

import torch

from trainmon import records
from trainmon.collect.clock import Backward, Clock
from trainmon.collect.forward import Call, Forward
from trainmon.engines import autograd


class Watch:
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

    def standing_in(self, call: Call, slot: str, forward: Forward | None) -> "Watch":
        if call.site.is_recorded:
            self.slots = (call, slot), *self.slots
        if forward is not None and slot[0] == "o":
            self.keeps = forward
        return self


class GradientWatcher:
    def __init__(self, clock: Clock, on_reached: Callable[[Forward, Backward], None]) -> None:
        self._clock = clock
        self._on_reached = on_reached
        self._without_parts: object = None
        # A gradient's arrival is what makes activations count, so it goes on when reading gradients has failed.
        self._record = clock.faults.guard("activation gradients", _record)
        self._arrive = clock.faults.guard("activations", self._on_gradients)
        self._arrive_at_base = clock.faults.guard("activations", self._on_base_gradients)
        self._arrive_at_leaf = clock.faults.guard("activations", self._on_gradient)
        self._arrive_part = clock.faults.guard("activations", self._on_part)
        self.receive_from_graph = clock.faults.guard("activations", self._on_compiled_gradient)

    def watch(self, tensor: torch.Tensor, shape: torch.Size | None, forward: Forward, call: Call) -> Watch:
        watch = Watch(shape, forward)
        node = tensor.grad_fn
        if node is None:
            watch.index = id(tensor)
            hook = torch.utils.hooks.unserializable_hook(partial(self._arrive_at_leaf, watch))
            forward.leaf_hooks.append(tensor.register_hook(hook))
            return watch
        watch.node_number, watch.index = autograd.node_number(node), tensor.output_nr
        base = autograd.covered_base(tensor)
        source = None if base is None else base.grad_fn
        if base is not None and source is not None:
            watch.base_index, watch.base_serves = base.output_nr, autograd.node_number(source) >= call.first_node
            if watch.base_serves and call.site.is_linear:  # nothing else can use its product, so one hook does
                node, source = source, None
        node.register_prehook(MethodType(self._arrive, watch))
        # A view that is later changed in place loses its node. Its base then gets the same gradient, which is
        # surely the view's own if the base was made within this call.
        if source is not None:
            source.register_prehook(MethodType(self._arrive_at_base, watch))
        return watch

    def watch_parts(self, watches: list[Watch], outputs: list[torch.Tensor], forward: Forward, oldest: int) -> None:
        """Where a module's input has other uses too, also read what the module adds to its gradient."""
        # A steady run builds the same graph at each step, and walking it is dear.
        outline = autograd.next_node_number() - oldest, [max(watch.node_number - oldest, -1) for watch in watches]
        if outline == self._without_parts:
            return
        self._without_parts = outline
        by_edge = {(watch.node_number, watch.index): watch for watch in watches if watch.slots}
        for edge, uses in autograd.uses_of(by_edge, outputs, oldest).items() if by_edge else ():
            if len(uses) < 2:
                continue
            # A residual sum hands its gradient on as it is, so it cannot be the cause.
            parts = [(node, index, _taker(by_edge[edge], node)) for node, index in uses if not autograd.is_sum(node)]
            for node, index, taker in parts if len({taker for *_, taker in parts}) > 1 else ():
                if taker is not None:
                    self._without_parts = None
                    node.register_hook(partial(self._arrive_part, weakref.ref(forward), *taker, index))

    def _on_gradients(self, watch: Watch, gradients: tuple[Any, ...]) -> None:
        self._on_gradient(watch, gradients[watch.index])

    def _on_base_gradients(self, watch: Watch, gradients: tuple[Any, ...]) -> None:
        if watch.base_serves and self._clock.observing and watch.fired != self._clock.backward().number:
            self._on_gradient(watch, gradients[watch.base_index])

    def _on_gradient(self, watch: Watch, gradient: torch.Tensor | None) -> None:
        forward = watch.forward()
        if gradient is None or forward is None or not self._clock.observing:
            return
        backward = self._clock.backward()
        watch.fired = backward.number
        if forward.backward_number != backward.number:
            if watch.keeps is None:
                return
            self._on_reached(forward, backward)
        self._record(forward, records.ACTV_GRAD, watch.slots, gradient, watch.shape, backward)

    def _on_compiled_gradient(self, tokens: list[Watch | None], gradient: torch.Tensor) -> None:
        """A compiled graph makes a watch for each slot of a tensor, in the order of the forward."""
        watches = [watch for watch in tokens if watch is not None]
        if not watches:
            return
        whole = copy.copy(watches[0])
        whole.slots = tuple(slot for watch in reversed(watches) for slot in watch.slots)
        whole.keeps = next((watch.keeps for watch in watches if watch.keeps), None)
        self._on_gradient(whole, gradient)

    def _on_part(self, owner: Any, call: Call, slot: str, index: int, gradients: tuple[Any, ...], _: Any) -> None:
        gradient, forward = gradients[index], owner()
        if gradient is None or forward is None or not self._clock.observing:
            return
        backward = self._clock.backward()
        if forward.backward_number == backward.number:
            self._record(
                forward, records.ACTV_GRAD_PART, [(call, slot)], gradient, autograd.shape_of(gradient), backward
            )


def _record(
    forward: Forward,
    kind: str,
    slots: Iterable[tuple[Call, str]],
    gradient: torch.Tensor,
    shape: Any,
    backward: Backward,
) -> None:
    sheet, row = forward.gradients, None
    for call, slot in slots:
        key = forward.gradient_series(kind, call, slot)
        if key is not None:
            if row is None:
                row = sheet.table.read(gradient, backward.scale)
            sheet.add(key, row, shape, gradient.dtype)


def _taker(watch: Watch, node: Any) -> tuple[Call, str] | None:
    """The innermost call that took the tensor and made `node`."""
    number = autograd.node_number(node)
    inputs = (entry for entry in watch.slots if entry[1][0] == "i")
    return next((entry for entry in inputs if entry[0].first_node <= number < entry[0].end_node), None)
