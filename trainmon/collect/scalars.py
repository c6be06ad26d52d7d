"""Records learning rates and the values given to `log`."""

import numbers
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainmon import records
from trainmon.collect.clock import Clock, Collector
from trainmon.collect.draft import Draft, Sheet
from trainmon.collect.forward import Forward
from trainmon.collect.ledger import Ledger
from trainmon.engines.dtensor import is_spread
from trainmon.engines.engine import Stepper
from trainmon.stats.table import StatTable
from trainmon.text import printable

_OWN_NAMES = (records.WALL_TIME, records.SKIPPED, records.GRAD_NORM_PART)


class ScalarCollector(Collector):
    part = "scalars"

    def __init__(self, clock: Clock, ledger: Ledger, optimizers: list[Stepper]) -> None:
        self._clock = clock
        self._ledger = ledger
        self._optimizers = optimizers
        # Logged after a forward that no backward has reached yet: it may turn out to be an evaluation.
        self._undecided: list[tuple[Sheet, weakref.ref[Forward]]] = []
        self._previous_names: set[str] = set()

    def log(self, values: Mapping[str, Any]) -> None:
        clock = self._clock
        if not clock.has_begun and clock.has_ended_a_step:
            if clock.previous_step is not None:
                self._add_to_previous(self._read(values))
        elif clock.observing:
            clock.draft.sheets.append(self._read(values))
            if self._ledger.latest is not None and not clock.has_work:
                self._undecided.append((clock.draft.sheets[-1], weakref.ref(self._ledger.latest)))

    def _read(self, values: Mapping[str, Any]) -> Sheet:
        sheet = Sheet(StatTable(self._clock.config.eps))
        for raw_name, value in values.items():
            name = printable(raw_name)
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.size:
                value = float(np.asarray(value, float).mean())
            if name in _OWN_NAMES:
                self._clock.faults.not_observed("trainmon records a scalar of that name itself", f"log({name})")
            elif is_spread(value):
                self._clock.faults.not_observed(
                    "this rank has only a part of it; log its full_tensor()", f"log({name})"
                )
            elif isinstance(value, torch.Tensor | numbers.Real):
                sheet.add_scalar(name, value if isinstance(value, torch.Tensor) else float(value), records.SCALARS)
            elif value is not None:
                self._clock.faults.not_observed(f"a {type(value).__name__} is no number or tensor", f"log({name})")
        return sheet

    def _add_to_previous(self, sheet: Sheet) -> None:
        self._previous_names |= _logged_names([sheet])
        self._clock.add_to_previous(sheet)

    def end_backward(self, backward: object = None) -> None:
        """Give back to the previous step what was logged after an evaluation with grad left on."""
        undecided, self._undecided = self._undecided, []
        # As `loss`, or under a name that the previous step has, it is of a training batch that the loop skipped.
        taken = {records.LOSS, *self._previous_names}
        for sheet, reference in undecided if self._clock.previous_step is not None else ():
            forward = reference()
            if (forward is None or not forward.is_counted) and taken.isdisjoint(_logged_names([sheet])):
                self._clock.draft.sheets.remove(sheet)
                self._add_to_previous(sheet)

    def before_update(self, optimizer: Stepper) -> None:
        sheet = self._clock.draft.new_sheet()
        first = sum(len(earlier.param_groups) for earlier in self._optimizers[: self._optimizers.index(optimizer)])
        for number, group in enumerate(optimizer.param_groups, first):
            rate = group.get("lr")
            if isinstance(rate, torch.Tensor | numbers.Real):
                sheet.add_scalar(f"lr_{number}", rate if isinstance(rate, torch.Tensor) else float(rate))

    def split_step(self, draft: Draft) -> None:
        self._undecided.clear()
        self._previous_names = _logged_names(draft.sheets)

    def end_step(self, draft: Draft, is_last: bool) -> None:
        if is_last:
            self.end_backward()
        self.split_step(draft)


def _logged_names(sheets: list[Sheet]) -> set[str]:
    logged = (sheet.series for sheet in sheets if sheet.series and sheet.series[0].kind == records.SCALARS)
    return {key.name for series in logged for key in series}
