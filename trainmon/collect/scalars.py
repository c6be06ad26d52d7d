"""This module records learning rates and the values given to `TrainerMon.log`."""

import numbers
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainmon.collect.buffers import RowBuffer, StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import StepEnd
from trainmon.collect.forward import Forward
from trainmon.collect.forward_tracker import ForwardTracker
from trainmon.collect.step_tracker import StepState
from trainmon.engines.dtensor import is_split
from trainmon.engines.engine import AnyOptimizer
from trainmon.schema import kinds, records
from trainmon.stats.table import StatTable
from trainmon.utils.text import printable

_OWN_NAMES = (records.WALL_TIME, records.SKIPPED, records.GRAD_NORM_PART)


class ScalarCollector(Collector):
    """The `ScalarCollector` assigns logged values to steps, and records each parameter group's learning rate."""

    component = "scalars"

    def __init__(self, context: CollectorContext, forwards: ForwardTracker) -> None:
        super().__init__(context)
        self._forwards = forwards
        # These rows follow a forward that no backward has reached yet, and that may turn out to be an evaluation.
        self._undecided: list[tuple[RowBuffer, weakref.ref[Forward]]] = []
        self._previous_names: set[str] = set()

    def log(self, values: Mapping[str, Any]) -> None:
        """Add `values` to the open step or, between steps, to the step that ended last."""
        steps = self._steps
        if steps.state is StepState.BETWEEN_STEPS and steps.has_ended_a_step:
            if steps.previous_step is not None:
                self._add_to_previous(self._read(values))
        elif steps.observing:
            steps.buffer.row_buffers.append(self._read(values))
            if self._forwards.latest is not None and not steps.has_work:
                self._undecided.append((steps.buffer.row_buffers[-1], weakref.ref(self._forwards.latest)))

    def _read(self, values: Mapping[str, Any]) -> RowBuffer:
        rows = RowBuffer(StatTable(self._config.eps))
        for raw_name, value in values.items():
            name = printable(raw_name)
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.size:
                value = float(np.asarray(value, float).mean())
            if name in _OWN_NAMES:
                self._errors.not_observed("trainmon records a scalar of that name itself", f"log({name})")
            elif is_split(value):
                self._errors.not_observed("this rank has only a part of it; log its full_tensor()", f"log({name})")
            elif isinstance(value, torch.Tensor | numbers.Real):
                rows.add_scalar(name, value if isinstance(value, torch.Tensor) else float(value), kinds.SCALARS)
            elif value is not None:
                self._errors.not_observed(f"a {type(value).__name__} is no number or tensor", f"log({name})")
        return rows

    def _add_to_previous(self, rows: RowBuffer) -> None:
        self._previous_names |= _logged_names([rows])
        self._steps.add_to_previous(rows)

    def end_backward(self, backward: object = None) -> None:
        """Give back to the previous step what was logged after an evaluation with grad left on."""
        undecided, self._undecided = self._undecided, []
        # A value named `loss`, or named like one in the previous step, comes from a batch that the loop skipped.
        taken = {records.LOSS, *self._previous_names}
        for rows, reference in undecided if self._steps.previous_step is not None else ():
            forward = reference()
            if (forward is None or not forward.is_counted) and taken.isdisjoint(_logged_names([rows])):
                self._steps.buffer.row_buffers.remove(rows)
                self._add_to_previous(rows)

    def before_update(self, optimizer: AnyOptimizer) -> None:
        rows, optimizers = self._steps.buffer.new_rows(), self._setup.optimizers
        first = sum(len(earlier.param_groups) for earlier in optimizers[: optimizers.index(optimizer)])
        for number, group in enumerate(optimizer.param_groups, first):
            rate = group.get("lr")
            if isinstance(rate, torch.Tensor | numbers.Real):
                rows.add_scalar(f"lr_{number}", rate if isinstance(rate, torch.Tensor) else float(rate))

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        if end is StepEnd.CLOSING:
            self.end_backward()
        self._undecided.clear()
        self._previous_names = _logged_names(buffer.row_buffers)


def _logged_names(row_buffers: list[RowBuffer]) -> set[str]:
    logged = (rows.series for rows in row_buffers if rows.series and rows.series[0].kind == kinds.SCALARS)
    return {key.name for series in logged for key in series}
