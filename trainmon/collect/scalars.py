"""This module records learning rates and the values given to `TrainerMon.log`."""

import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainmon.collect.buffers import RowBuffer, StepBuffer, seq_counter
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import Backward, StepEnd
from trainmon.collect.forward_tracker import ForwardTracker
from trainmon.collect.record_builder import RecordBuilder
from trainmon.collect.step_tracker import StepState
from trainmon.engines.autograd import in_backward
from trainmon.engines.dtensor import is_split
from trainmon.engines.engine import AnyOptimizer
from trainmon.schema import kinds, records
from trainmon.stats.table import StatTable
from trainmon.utils.text import printable

_OWN_NAMES = (records.WALL_TIME, records.SKIPPED, records.GRAD_NORM_PART, records.FULL_STEP)
MAX_NAMES = 1000
# When a step that is still open has had this many `log` calls, they are pooled into one row for each name.
MAX_CALLS_KEPT = 1024


class ScalarCollector(Collector):
    """The `ScalarCollector` assigns logged values to steps, and records each parameter group's learning rate."""

    component = "scalars"

    def __init__(self, context: CollectorContext, forwards: ForwardTracker, names: set[str]) -> None:
        """`names` collects the names that were logged, and outlasts a change of config."""
        super().__init__(context)
        self._forwards, self._names, self._num_calls = forwards, names, 0
        # These rows follow a forward that may yet turn out to be an evaluation. Each has the `seq` of its call.
        self._undecided: list[tuple[RowBuffer, int]] = []
        self._previous_names: set[str] = set()
        # The groups are numbered once a step, since each parameter may have an optimizer of its own.
        self._group_numbers: dict[AnyOptimizer, range] = {}
        self._has_stepped_in_backward = False

    def log(self, values: Mapping[str, Any]) -> None:
        """Add `values` to the open step or, between steps, to the step that ended last."""
        steps = self._steps
        if steps.state is StepState.BETWEEN_STEPS and steps.has_ended_a_step:
            if steps.previous_step is not None:
                self._add_to_previous(self._read(values))
        elif steps.takes_scalars:
            steps.buffer.row_buffers.append(self._read(values))
            if self._forwards.latest is not None and not steps.has_work:
                self._undecided.append((steps.buffer.row_buffers[-1], next(seq_counter)))
            self._num_calls += 1
            if self._num_calls % MAX_CALLS_KEPT == 0:
                self._pool(steps.buffer)

    def _pool(self, buffer: StepBuffer) -> None:
        """Replace the step's logged rows by their means, if they are many. This waits for the device."""
        logged = [rows for rows in buffer.row_buffers if rows.is_logged]
        record = RecordBuilder(buffer.step, logged, self._errors).finish() if len(logged) >= MAX_CALLS_KEPT else None
        if record is not None:
            pooled = RowBuffer(StatTable(self._config.eps))
            for series, values in zip(record.layout.series, record.values, strict=True):
                pooled.add_scalar(series.name, 0.0, kinds.SCALARS)
                pooled.table.host[pooled.table_rows[-1]] = values[: records.MEASURED]
            buffer.row_buffers[:] = [*(rows for rows in buffer.row_buffers if not rows.is_logged), pooled]
            self._undecided.clear()

    def _read(self, values: Mapping[str, Any]) -> RowBuffer:
        rows = RowBuffer(StatTable(self._config.eps))
        for raw_name, value in values.items():
            name = printable(raw_name)
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.size:
                value = float(np.asarray(value, float).mean())
            if name in _OWN_NAMES:
                self._errors.not_observed("trainmon records a scalar of that name itself", f"log({name})")
            elif name not in self._names and len(self._names) >= MAX_NAMES:
                reason = f"{MAX_NAMES:,} different names have been logged; does a name hold the step's number?"
                self._errors.not_observed(reason, "log() under new names")
            elif is_split(value):
                self._errors.not_observed("this rank has only a part of it; log its full_tensor()", f"log({name})")
            elif isinstance(value, torch.Tensor | numbers.Real):
                self._names.add(name)
                rows.add_scalar(name, value if isinstance(value, torch.Tensor) else float(value), kinds.SCALARS)
            elif value is not None:
                self._errors.not_observed(f"a {type(value).__name__} is no number or tensor", f"log({name})")
        return rows

    def _add_to_previous(self, rows: RowBuffer) -> None:
        self._previous_names |= _logged_names([rows])
        self._steps.add_to_previous(rows)

    def end_backward(self, backward: Backward) -> None:
        self._move_behind_gradients()
        if self._undecided:
            self._give_back(self._forwards.first_trained(backward))

    def _give_back(self, began: float) -> None:
        """Give the previous step what was logged after an untrained forward, and before the `seq` `began`."""
        undecided, self._undecided = self._undecided, []
        # A value named like one in the previous step comes from a batch that the loop skipped. So does a `loss`, unless
        # it follows a mere metric.
        taken = self._previous_names.copy()
        for rows, seq in undecided if self._steps.previous_step is not None else ():
            names = _logged_names([rows])
            if seq > began or taken & names or (records.LOSS in names and self._forwards.has_used_weights(seq)):
                continue
            self._steps.buffer.row_buffers.remove(rows)
            self._add_to_previous(rows)

    def before_update(self, optimizer: AnyOptimizer) -> None:
        groups = optimizer.param_groups
        if optimizer not in self._group_numbers or len(self._group_numbers[optimizer]) != len(groups):
            optimizers = self._setup.optimizers
            bounds = itertools.pairwise(itertools.accumulate((len(one.param_groups) for one in optimizers), initial=0))
            self._group_numbers = dict(zip(optimizers, itertools.starmap(range, bounds), strict=True))
        rows = self._steps.buffer.optimizer_scalars
        self._has_stepped_in_backward |= in_backward()
        for number, group in zip(self._group_numbers[optimizer], groups, strict=True):
            rate = group.get("lr")
            if isinstance(rate, torch.Tensor | numbers.Real):
                rows.add_scalar(f"lr_{number}", rate if isinstance(rate, torch.Tensor) else float(rate))

    def _move_behind_gradients(self) -> None:
        """Renumber what optimizers recorded within a backward. Rules take a row between two gradients for its end."""
        if self._has_stepped_in_backward:
            self._has_stepped_in_backward, seqs = False, self._steps.buffer.optimizer_scalars.seqs
            seqs[:] = itertools.islice(seq_counter, len(seqs))

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        if end is StepEnd.DROPPED or (end is StepEnd.CLOSING and not self._steps.has_work):
            self._give_back(math.inf)
        self._undecided.clear()
        self._move_behind_gradients()
        self._group_numbers = {}
        self._previous_names = _logged_names(buffer.row_buffers)


def _logged_names(row_buffers: list[RowBuffer]) -> set[str]:
    return {key.name for rows in row_buffers if rows.is_logged for key in rows.series}
