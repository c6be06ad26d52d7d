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
        self._arrive = clock.faults.guard("activation gradients", self._on_gradient)
        self._arrive_at_leaf = clock.faults.guard("activation gradients", self._on_leaf_gradient)
        self._arrive_part = clock.faults.guard("activation gradients", self._on_part)
        self.receive_from_graph = clock.faults.guard("activation gradients", self._on_compiled_gradient)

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

    def watch_parts(self, watches: Iterable[Watch], outputs: list[torch.Tensor], forward: Forward) -> None:
        """Where modules share an input, also read what each adds to its gradient: the total cannot say whose it is."""
        shared = {}
        for watch in watches:
            consumers = _innermost_consumers(watch) if len(watch.slots) > 1 else []
            if len(consumers) > 1:
                shared[watch.edge] = consumers
        if not shared:
            return
        oldest = min(consumers[0][0].first_node for consumers in shared.values())
        for node, index, edge in autograd.edges_below(outputs, oldest):
            for call, slot in shared.get(edge, ()):
                if call.first_node <= autograd.node_number(node) < call.end_node:
                    node.register_hook(partial(self._arrive_part, weakref.ref(forward), call, slot, index))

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
        keys = [call.site.series(records.ACTV_GRAD, slot, forward.index_of(call)) for call, slot in slots]
        _record(forward.gradients, keys, gradient, watch.shape, backward)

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
            key = call.site.series(records.ACTV_GRAD_PART, slot, forward.index_of(call))
            _record(forward.gradients, [key], gradient, autograd.shape_of(gradient), backward)


def _record(sheet: Sheet, keys: list[Any], gradient: torch.Tensor, shape: Any, backward: Backward) -> None:
    row = None
    for key in keys:
        if key is not None:
            if row is None:
                row = sheet.table.read(gradient, backward.scale)
            sheet.entries.append((key, row, next(moments), shape, gradient.dtype))


def _innermost_consumers(watch: Watch) -> list[tuple[Call, str]]:
    """The calls that took the tensor, made nodes, and passed it to no hooked module of their own."""
    calls = [(call, slot) for call, slot in watch.slots if slot[0] == "i" and call.end_node > call.first_node]
    return [
        (call, slot)
        for (call, slot), following in zip(calls, [*calls[1:], None], strict=False)
        if following is None or following[0].first_node >= call.end_node
    ]
