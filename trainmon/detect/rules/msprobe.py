"""This module defines msProbe's two rules, with the names and arguments that msProbe gives them."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.rule import Flags, StepRule
from trainmon.detect.rules.non_finite import NonFinite, non_finite_stats
from trainmon.detect.rules.spike import Spike
from trainmon.schema import kinds, records
from trainmon.schema.records import Layout, StepRecord
from trainmon.schema.validation import Number, Settings

_HISTORY_RATE = 0.01
_OUTLYING_SEED = 100
_COMPARED = np.array([records.NORM, records.MEAN])


def _tensor_rows(layout: Layout) -> np.ndarray:
    """Mark the rows of the kinds that msProbe also records."""
    return ~layout.mask(kinds.SCALARS, kinds.UPDATE) & ~layout.where(lambda kind: kind.is_auxiliary)


class AnomalyNan(StepRule):
    """`AnomalyNan` flags a tensor with a statistic that is not finite or is too large."""

    name = "AnomalyNan"
    severity = "critical"
    is_default = False
    patience = 0
    advice: ClassVar = NonFinite.advice

    class Args(Settings):
        """A statistic is too large if its magnitude exceeds `threshold`. None sets no limit."""

        threshold: Annotated[Number, Field(ge=0)] | None = None

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        non_finite = record.non_finite()
        limit = np.inf if self.args.threshold is None else self.args.threshold
        large = record.present[:, records.MAGNITUDES] & (np.abs(record.values[:, records.MAGNITUDES]) > limit)
        is_tensor = ~record.layout.where(lambda kind: kind.is_value or kind.measures)
        rows = np.flatnonzero((non_finite | large.any(axis=1)) & usable & is_tensor)
        too_large = np.array(records.MAGNITUDES)[large[rows].argmax(axis=1)]
        stats = np.where(non_finite[rows], non_finite_stats(record, rows), too_large)
        return Flags(rows, stats, np.full(len(rows), np.nan))

    @classmethod
    def symptom(cls, op: str, value: float | None, expected: float | None) -> str:
        return NonFinite.symptom(op, value, expected)


class AnomalyTurbulence(StepRule):
    """`AnomalyTurbulence` flags a norm or mean whose magnitude rises too far above its moving average."""

    name = "AnomalyTurbulence"
    is_default = False
    baseline_width = len(_COMPARED) + 1  # The last column counts how often the series has been seen.
    advice: ClassVar = Spike.advice

    class Args(Settings):
        """A value is flagged if `abs(value) > (1 + threshold) * moving average`."""

        threshold: Annotated[Number, Field(ge=0)] = 0.5

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        rows = np.flatnonzero(usable & record.layout.derive(_tensor_rows))
        slots = self.baselines.slots(record.layout)[rows]
        history, seen = self.baselines.table[slots, :-1], self.baselines.table[slots, -1]
        size = np.abs(record.values[rows][:, _COMPARED])
        valid = record.present[rows][:, _COMPARED] & np.isfinite(size)
        # The first value seeds the history, unless the second shows it to have been an outlier.
        history[(seen == 1) & valid[:, 0] & (size[:, 0] * _OUTLYING_SEED < history[:, 0])] = 0
        limit = (1 + self.args.threshold) * history
        over = valid & (history > 0) & (size > limit)
        # An outlier is clipped to the limit, so it cannot blind the rule, yet a new level is still learnt.
        learnt = np.where(history > 0, history + _HISTORY_RATE * (np.minimum(size, limit) - history), size)
        self.baselines.table[slots] = np.column_stack([np.where(valid, learnt, history), seen + valid[:, 0]])
        flagged = np.flatnonzero(over.any(axis=1))
        which = over[flagged].argmax(axis=1)
        return Flags(rows[flagged], _COMPARED[which], history[flagged, which])
