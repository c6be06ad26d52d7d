"""This module decides which forwards belong to a step, and to which of its micro steps."""

import itertools
import sys
import weakref
from collections import Counter
from typing import Any

from trainmon.collect.buffers import ModuleKey, RowBuffer, StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import Backward, StepEnd
from trainmon.collect.forward import LOSS_FIELD, Forward, HookedModule
from trainmon.collect.record_builder import RecordBuilder
from trainmon.schema import records


class ForwardTracker(Collector):
    """The forward tracker adds a forward's rows to the step once a backward reaches it, and numbers its calls.

    A forward lives as long as its graph. It is `_reached` by the running backward, and `_counted` once in the step.
    """

    component = "activations"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self.latest: Forward | None = None
        self._counted: list[Forward] = []
        self._reached: list[Forward] = []
        # A leaf tensor outlives a forward's graph, so its hooks are removed at a later forward.
        self._leaf_hooks: dict[weakref.ref[Forward], list[Any]] = {}
        self._freed: list[weakref.ref[Forward]] = []
        self._error_before = _uncaught_error()

    def end_reduction(self, backward: Backward) -> None:
        self._setup.end_backward()

    def open(self, hooked: HookedModule) -> Forward:
        """Begin a forward whose outermost module is `hooked`."""
        self._steps.begin()
        self._steps.mark(records.FORWARD, True)
        self._setup.begin_forward(hooked.info.module)
        self.latest = Forward(hooked.info.stage, self._config.eps, self._steps.is_full, hooked.info.module.training)
        self._remove_leaf_hooks(self._freed)
        self._leaf_hooks[weakref.ref(self.latest, self._freed.append)] = self.latest.leaf_hooks
        return self.latest

    def reached_by(self, backward: Backward) -> list[Forward]:
        """Return the forwards that `backward` has reached, the most recently reached first."""
        self._reached = [forward for forward in self._reached if forward.backward_number == backward.number]
        return self._reached[::-1]

    def reach(self, forward: Forward, backward: Backward) -> None:
        """Note that `backward` has arrived at an output of `forward`, which makes the forward count for the step."""
        buffer, stage = self._steps.buffer, forward.rows.stage
        self._count(forward)
        if self._reached and self._reached[-1].backward_number != backward.number:
            self._reached.clear()
        self._reached.append(forward)
        backward.stages.add(stage)
        backward.modes.add(forward.training)
        forward.backward_number = backward.number
        forward.gradients = RowBuffer(buffer.table, stage)
        forward.gradients.micro_step = buffer.micro_steps[stage]
        forward.gradients.earlier_calls = forward.rows.earlier_calls
        buffer.row_buffers.append(forward.gradients)

    def _count(self, forward: Forward) -> None:
        self._steps.count_as_training()
        if forward.is_counted:
            return
        forward.is_counted = True
        forward.rows.micro_step = self._steps.buffer.micro_steps[forward.rows.stage]
        self._steps.buffer.row_buffers.append(forward.rows)
        self._counted.append(forward)
        self._steps.buffer.module_calls.append(forward.calls)

    def settle(self) -> None:
        """Count each module's calls across the forwards that share a micro step, in the order that they ran.

        A `loss` field that a backward has passed by is dropped, since the loop trains on another, as DPO does.
        """
        by_micro_step: dict[tuple[int, int], list[Forward]] = {}
        for forward in sorted(self._counted, key=lambda forward: forward.seq):
            if forward.has_unused_loss and forward.backward_number >= 0:
                forward.rows.keep([series != LOSS_FIELD for series in forward.rows.series])
            by_micro_step.setdefault((forward.rows.stage, forward.rows.micro_step), []).append(forward)
        for forwards in by_micro_step.values():
            calls: Counter[ModuleKey] = Counter()
            for earlier, forward in itertools.pairwise(forwards):
                calls.update(earlier.calls)
                forward.rows.earlier_calls.clear()
                forward.rows.earlier_calls.update({key: calls[key] for key in forward.calls.keys() & calls.keys()})

    def after_update(self, optimizer: object = None) -> None:
        """Settle the forwards counted so far, since no later forward can share their micro step."""
        self.settle()
        self._counted.clear()
        self._reached.clear()

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        if end is not StepEnd.SPLIT:  # After a split, the forwards that are left belong to the next step.
            latest, self.latest = self.latest, None
            if end is StepEnd.CLOSING and latest is not None and not self.is_kept(latest) and self._shows_fault(latest):
                self._count(latest)
            self.after_update()

    def is_kept(self, forward: Forward) -> bool:
        """Return whether `forward` would be part of a step if the open one ended now, unlike an evaluation."""
        return forward.is_counted and self._steps.has_work

    def _shows_fault(self, forward: Forward) -> bool:
        """Return whether the run ended on `forward` because of a fault, and not because it was an evaluation."""
        if forward.has_failed or sys.exc_info()[1] is not None or _uncaught_error() is not self._error_before:
            return True
        self.settle()
        waiting = [] if forward.is_counted else [forward.rows]
        record = RecordBuilder(0, [*waiting, *self._steps.buffer.row_buffers], self._errors).finish()
        return record is not None and bool(record.non_finite().any())

    def detach(self) -> None:
        self._remove_leaf_hooks(list(self._leaf_hooks))

    def _remove_leaf_hooks(self, forwards: list[weakref.ref[Forward]]) -> None:
        while forwards:
            for handle in self._leaf_hooks.pop(forwards.pop(), ()):
                handle.remove()


def _uncaught_error() -> object:
    return getattr(sys, "last_value", None)
