"""This module decides which forwards belong to a step, and to which of its micro steps."""

import itertools
import math
import sys
import weakref
from collections import Counter, deque
from typing import Any

from trainmon.collect.buffers import ModuleKey, RowBuffer, StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import Backward, StepEnd
from trainmon.collect.forward import LOSS_FIELD, Forward, HookedModule
from trainmon.collect.model_index import ModuleInfo
from trainmon.collect.record_builder import RecordBuilder
from trainmon.schema import records

# This many forwards outlive their graphs, since a criterion or a metric may follow the one in which a fault began.
RECENT_FORWARDS = 8
# At most this many of the forwards that no backward has reached are searched for a fault when the monitor closes.
MAX_SEARCHED = 1024


class ForwardTracker(Collector):
    """The forward tracker adds a forward's rows to the step once a backward reaches it, and numbers its calls.

    A forward lives as long as its graph, or while it is `_recent`. It is `_reached` by the running backward, and
    `_counted` once in the step.
    """

    component = "activations"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._recent: deque[Forward] = deque(maxlen=RECENT_FORWARDS)
        # A forward has begun at each of these modules in the open step, first with this `seq`.
        self._outermost: dict[ModuleInfo, int] = {}
        self._counted: list[Forward] = []
        self._reached: list[Forward] = []
        # A leaf tensor outlives a forward's graph, so its hooks are removed at a later forward.
        self._leaf_hooks: dict[weakref.ref[Forward], list[Any]] = {}
        self._freed: list[weakref.ref[Forward]] = []
        self._error_before = _uncaught_error()

    @property
    def latest(self) -> Forward | None:
        return self._recent[-1] if self._recent else None

    def end_reduction(self, backward: Backward) -> None:
        self._setup.end_backward()

    def open(self, hooked: HookedModule) -> Forward:
        """Begin a forward whose outermost module is `hooked`."""
        self._steps.begin()
        self._steps.mark(records.FORWARD, True)
        self._setup.begin_forward(hooked.info.module)
        forward = Forward(hooked.info.stage, self._config.eps, self._steps.is_full, hooked.info.module.training)
        self._recent.append(forward)
        self._outermost.setdefault(hooked.info, forward.seq)
        self._remove_leaf_hooks(self._freed)
        self._leaf_hooks[weakref.ref(forward, self._freed.append)] = forward.leaf_hooks
        return forward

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
        if end is StepEnd.CLOSING and self.latest is not None:
            self._count_faulty(self.latest)
        if end is not StepEnd.SPLIT:  # After a split, the forwards that are left belong to the next step.
            self._recent.clear()
            self._outermost.clear()
            self.after_update()

    def first_trained(self, backward: Backward) -> float:
        """Return the `seq` of the first forward that `backward` trains on, or infinity if there is none."""
        # The backward of a gradient penalty goes through the latest forward, but need not reach its outputs.
        trained = self.reached_by(backward) + ([self.latest] if self.latest and self.latest.is_counted else [])
        return min((forward.seq for forward in trained), default=math.inf)

    def has_used_weights(self, before: float = math.inf) -> bool:
        """Return whether a module with weights has run in the open step, with a `seq` below `before`."""
        return any(seq < before and self._index.params_within(info.module) for info, seq in self._outermost.items())

    def _count_faulty(self, latest: Forward) -> None:
        """Count the forwards on which the run has ended because of a fault, and not because they were an evaluation."""
        has_raised = latest.has_failed or sys.exc_info()[1] is not None or _uncaught_error() is not self._error_before
        # A metric may follow the last update, and be NaN for a last batch of one sample.
        if not (has_raised or self.has_used_weights()):
            return
        self.settle()
        if has_raised or (not self._steps.has_work and self._has_non_finite(self._steps.buffer.row_buffers)):
            self._count(latest)
        alive, first = filter(None, (reference() for reference in self._leaf_hooks)), min(self._outermost.values())
        waiting = [forward for forward in alive if forward.seq >= first and not forward.is_counted]
        for forward in waiting[-MAX_SEARCHED:]:
            if self._has_non_finite([forward.rows]):
                self._count(forward)

    def _has_non_finite(self, row_buffers: list[RowBuffer]) -> bool:
        record = RecordBuilder(0, row_buffers, self._errors).finish()
        return record is not None and bool(record.non_finite().any())

    def detach(self) -> None:
        self._remove_leaf_hooks(list(self._leaf_hooks))

    def _remove_leaf_hooks(self, forwards: list[weakref.ref[Forward]]) -> None:
        while forwards:
            for handle in self._leaf_hooks.pop(forwards.pop(), ()):
                handle.remove()


def _uncaught_error() -> object:
    return getattr(sys, "last_value", None)
