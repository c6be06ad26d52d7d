"""Reads activation gradients through hooks on the tensors' own autograd edges, which leave results as they are."""

import copy
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from trainmon import records
from trainmon.collect.clock import Backward, Clock
from trainmon.collect.draft import Sheet, moments
from trainmon.collect.forward import Call, Forward
from trainmon.engines import autograd


class Watch:
    """The gradient of one tensor at one version, and every slot that the tensor stood in."""

    __slots__ = ("base_serves", "edge", "fired", "forward", "keeps", "shape", "slots")

    def __init__(self, tensor: torch.Tensor, forward: Forward) -> None:
        self.forward = weakref.ref(forward)
        # Set for outputs only: an input's gradient may come from elsewhere, so it proves nothing of this forward.
        self.keeps: Forward | None = None
        self.slots: list[tuple[Call, str]] = []
        self.edge = autograd.edge_of(tensor)
        self.shape = autograd.shape_of(tensor)
        self.fired = -1
        self.base_serves = False

    def standing_in(self, call: Call, slot: str, forward: Forward | None) -> "Watch":
        if call.site.is_recorded:
            self.slots.append((call, slot))
        if forward is not None and slot[0] == "o":
            self.keeps = forward
        return self


class GradientWatcher:
    def __init__(self, clock: Clock, on_reached: Callable[[Forward, Backward], None]) -> None:
        self._clock = clock
        self._on_reached = on_reached
        # A gradient's arrival is what makes activations count, so it goes on when reading gradients has failed.
        self._record = clock.faults.guard("activation gradients", _record)
        self._arrive = clock.faults.guard("activations", self._on_gradient)
        self._arrive_at_leaf = clock.faults.guard("activations", self._on_leaf_gradient)
        self._arrive_part = clock.faults.guard("activations", self._on_part)
        self.receive_from_graph = clock.faults.guard("activations", self._on_compiled_gradient)

    def watch(self, tensor: torch.Tensor, forward: Forward, call: Call) -> Watch:
        watch = Watch(tensor, forward)
        node = tensor.grad_fn
        if node is None:
            hook = torch.utils.hooks.unserializable_hook(partial(self._arrive_at_leaf, watch))
            forward.leaf_hooks.append(tensor.register_hook(hook))
            return watch
        node.register_prehook(partial(self._arrive, watch, tensor.output_nr, False))
        # A view that is later changed in place loses its node. Its base then gets the same gradient, which is
        # surely the view's own if the base was made within this call.
        base = autograd.covered_base(tensor)
        if base is not None and base.grad_fn is not None:
            watch.base_serves = autograd.node_number(base.grad_fn) >= call.first_node
            base.grad_fn.register_prehook(partial(self._arrive, watch, base.output_nr, True))
        return watch

    def watch_parts(self, watches: Iterable[Watch], outputs: list[torch.Tensor], forward: Forward, oldest: int) -> None:
        """Where a module's input has other uses too, also read what the module adds to its gradient."""
        by_edge = {watch.edge: watch for watch in watches if watch.slots}
        uses: dict[autograd.Edge, list[tuple[Any, int]]] = {}
        for node, index, edge in autograd.edges_below(outputs, oldest) if by_edge else ():
            # A residual sum hands its gradient on as it is, so it cannot be the cause.
            if edge in by_edge and not autograd.is_sum(node):
                uses.setdefault(edge, []).append((node, index))
        for edge, nodes in uses.items():
            takers = [_taker(by_edge[edge], node) for node, _ in nodes] if len(nodes) > 1 else []
            for (node, index), taker in zip(nodes, takers, strict=True) if len(set(takers)) > 1 else ():
                if taker is not None:
                    node.register_hook(partial(self._arrive_part, weakref.ref(forward), *taker, index))

    def _on_gradient(self, watch: Watch, index: int, from_base: bool, gradients: tuple[Any, ...]) -> None:
        gradient, forward = gradients[index], watch.forward()
        if gradient is None or forward is None or not self._clock.observing:
            return
        backward = self._clock.backward()
        if from_base and (watch.fired == backward.number or not watch.base_serves):
            return
        watch.fired = backward.number
        if forward.backward_number != backward.number:
            if watch.keeps is None:
                return
            self._on_reached(forward, backward)
        # Reversed, the slots are in the order of a backward: inner inputs, outer inputs, outer outputs, inner ones.
        slots = reversed(watch.slots)
        keys = [forward.gradient_series(records.ACTV_GRAD, call, slot) for call, slot in slots]
        self._record(forward.gradients, keys, gradient, watch.shape, backward)

    def _on_leaf_gradient(self, watch: Watch, gradient: torch.Tensor) -> None:
        self._on_gradient(watch, 0, False, (gradient,))

    def _on_compiled_gradient(self, tokens: list[Watch | None], gradient: torch.Tensor) -> None:
        """A compiled graph makes a watch for each slot of a tensor, in the order of the forward."""
        watches = [watch for watch in tokens if watch is not None]
        if not watches:
            return
        whole = copy.copy(watches[0])
        whole.slots = [slot for watch in watches for slot in watch.slots]
        whole.keeps = next((watch.keeps for watch in watches if watch.keeps), None)
        self._on_gradient(whole, 0, False, (gradient,))

    def _on_part(self, owner: Any, call: Call, slot: str, index: int, gradients: tuple[Any, ...], _: Any) -> None:
        gradient, forward = gradients[index], owner()
        if gradient is None or forward is None or not self._clock.observing:
            return
        backward = self._clock.backward()
        if forward.backward_number == backward.number:
            key = forward.gradient_series(records.ACTV_GRAD_PART, call, slot)
            self._record(forward.gradients, [key], gradient, autograd.shape_of(gradient), backward)


def _record(sheet: Sheet, keys: list[Any], gradient: torch.Tensor, shape: Any, backward: Backward) -> None:
    row = None
    for key in keys:
        if key is not None:
            if row is None:
                row = sheet.table.read(gradient, backward.scale)
            sheet.entries.append((key, row, next(moments), shape, gradient.dtype))


def _taker(watch: Watch, node: Any) -> tuple[Call, str] | None:
    """The innermost call that took the tensor and made `node`."""
    number = autograd.node_number(node)
    inputs = (entry for entry in reversed(watch.slots) if entry[1][0] == "i")
    return next((entry for entry in inputs if entry[0].first_node <= number < entry[0].end_node), None)
