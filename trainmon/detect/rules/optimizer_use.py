"""This module defines the rules that remark on how the optimizer is driven: `schedule` and `clipping`."""

from typing import ClassVar

import numpy as np

from trainmon.detect.diagnosis import SLOW_SYMPTOMS, SYMPTOMS, DiagnosisRule, rates_of
from trainmon.detect.rule import Diagnosis, RuleMemory
from trainmon.schema import kinds, records
from trainmon.schema.evidence import Evidence
from trainmon.schema.records import Layout, Series, StepRecord

# A rate says nothing of the schedule before this many steps.
LEAST_STEPS = 50
# A rate that has risen fewer times than this has jumped, and is not warming up.
LEAST_RISES = 3
# A rate has run down under the first share of its peak. The second counts once the run has ended.
RUN_DOWN, NEARLY_RUN_DOWN = 1e-3, 0.009
# Gradients are crushed if the optimizer gets under this share of their norm, and under this norm, for some steps.
CRUSHED, CRUSHED_STEPS = 1e-3, 5
_RATE = Series(kinds.SCALARS, "lr_0")


class Schedule(DiagnosisRule):
    """`Schedule` remarks on a rate that never ends its warm-up, climbs again after a cosine, or runs down early."""

    name = "schedule"
    severity = "info"
    advice: ClassVar = {
        "warm-up": "Unless the run will be resumed, shorten the warm-up. Check whether the schedule counts steps, "
        "micro steps or epochs, and how often the loop steps it.",
        "climbs": "Set T_max, or the schedule's total, to the number of times that the loop steps the scheduler. It "
        "may count epochs and be stepped at each batch.",
        "run down": "Check the schedule: it may count epochs and be stepped at each batch, or have too few steps in "
        "all. ReduceLROnPlateau needs mode='max' for a metric that should rise.",
    }

    class Memory(RuleMemory):
        """The memory holds the last three different rates, the steepest fall so far, and when the rate last moved."""

        first: tuple[int, float] | None = None
        step: int = 0
        rates: tuple[float, ...] = ()
        peak: float = 0.0
        steepest: float = 0.0
        # The rate last rose at this step, after it had held for this many steps.
        rise: tuple[int, int] = 0, 0
        num_rises: int = 0
        low_since: int | None = None
        last_high: int = 0

    def diagnose(self, record: StepRecord, evidence: Evidence) -> Diagnosis | None:
        memory, step, rate = self.memory, record.step, max(rates_of(record), default=None)
        if rate is None:
            return None
        memory.first, memory.step, memory.peak = memory.first or (step, rate), step, max(memory.peak, rate)
        memory.last_high = step if rate >= NEARLY_RUN_DOWN * memory.peak else memory.last_high
        is_low = rate < RUN_DOWN * memory.peak
        memory.low_since = None if not is_low else step if memory.low_since is None else memory.low_since
        if is_low and step - memory.low_since >= max(LEAST_STEPS, memory.low_since):
            message = f"The learning rate fell from {memory.peak:.3g} to {rate:.3g}, and stays that low."
            return Diagnosis("run down", _RATE, message, memory.low_since, "info", ("not_learning", "stuck_weights"))
        earlier = memory.rates
        if earlier[-1:] == (rate,):
            return None
        memory.rates = (*earlier[-1:], rate)
        if earlier and rate > earlier[-1]:
            memory.rise = step, step - (memory.rise[0] or memory.first[0])
            memory.num_rises += 1
        if len(earlier) < 2:
            return None
        fall, rise = earlier[0] - earlier[1], rate - earlier[1]
        memory.steepest = max(memory.steepest, fall)
        # A cosine flattens before it turns, where a triangular cycle turns at full slope and a warm restart jumps.
        if 0 < fall < memory.steepest / 2 and 0 < rise < memory.steepest / 2:
            message = f"The learning rate ran down a cosine to {earlier[1]:.3g}, and climbs again."
            return Diagnosis("climbs", _RATE, message, step, "info")
        return None

    def last_subject(self, step: int, evidence: Evidence) -> StepRecord | None:
        memory = self.memory
        if memory.step - memory.last_high >= max(LEAST_STEPS, 0.4 * memory.step):
            message = f"The learning rate fell from {memory.peak:.3g} to {memory.rates[-1]:.3g}, and was under 1% of "
            message += f"its peak after step {memory.last_high:,}."
            return self.subject_of(Diagnosis("run down", _RATE, message, memory.last_high + 1, "info"), memory.step)
        if memory.first is None or memory.step - memory.first[0] < LEAST_STEPS or memory.num_rises < LEAST_RISES:
            return None
        (first_step, first_rate), rate, (risen_at, held_for) = memory.first, memory.rates[-1], memory.rise
        if memory.steepest or rate < memory.peak or memory.step - risen_at >= held_for:
            return None
        message = (
            f"The learning rate was still warming up when the run ended: it rose from {first_rate:.3g} to {rate:.3g}."
        )
        return self.subject_of(Diagnosis("warm-up", _RATE, message, first_step, "info"), memory.step)


class Clipping(DiagnosisRule):
    """`Clipping` flags clipping that leaves almost nothing, and remarks on clipping after the optimizer's step."""

    name = "clipping"
    advice: ClassVar = {
        "late": "Clip between the backward and optimizer.step(): after the step, clipping changes nothing.",
        "scaled": "Call scaler.unscale_(optimizer) before clipping: the gradients still carry the loss scale.",
        "tight": "Raise the limit of the clipping.",
    }

    class Memory(RuleMemory):
        """`late` and `crushed` list the first steps at which each was seen."""

        late: tuple[int, ...] = ()
        crushed: tuple[int, ...] = ()

    def is_suspicious(self, record: StepRecord) -> bool:
        return 0 < len(self.memory.crushed) < CRUSHED_STEPS

    def diagnose(self, record: StepRecord, evidence: Evidence) -> Diagnosis | None:
        if evidence.scaled_late is None:
            return self._follow_norms(record)
        steps = self.memory.late = (*self.memory.late, record.step - 1)[:3]
        message = "The gradients are scaled in place after the optimizer's step has used them, as clipping does."
        series = Series(kinds.GRAD_REDUCED, *evidence.scaled_late)
        return Diagnosis("late", series, message, steps[0], "info", ("spike", "growth")) if len(steps) == 3 else None

    def _follow_norms(self, record: StepRecord) -> Diagnosis | None:
        rows = record.layout.derive(_gradient_rows)
        if not rows.size or record.scalar(records.SKIPPED) or record.scalar(records.GRAD_NORM) is None:
            return None
        before, after = np.linalg.norm(record.values[rows, records.NORM], axis=1)
        is_crushed = 0 < after < CRUSHED * min(1, before)
        steps = self.memory.crushed = (*self.memory.crushed, record.step)[:CRUSHED_STEPS] if is_crushed else ()
        if len(steps) < CRUSHED_STEPS:
            return None
        message = f"The backward gives gradients of norm {before:.3g}, and the optimizer gets a norm of {after:.3g}."
        series = Series(kinds.SCALARS, records.GRAD_NORM)
        if (scale := record.scalar(records.LOSS_SCALE) or 1) > 1:
            message += f" The loss scale is {scale:,.0f}."
            return Diagnosis("scaled", series, message, steps[0], explains=(*SYMPTOMS, "not_learning"))
        return Diagnosis("tight", series, message, steps[0], "info", (*SLOW_SYMPTOMS, "not_learning"))


def _gradient_rows(layout: Layout) -> np.ndarray:
    """Return the rows of the gradients as the backward left them, and as the optimizer got them."""
    consumed = np.flatnonzero(layout.mask(kinds.GRAD_REDUCED))
    rows = np.stack([layout.rows_like(consumed, kinds.GRAD_UNREDUCED), consumed])
    return rows[:, rows[0] >= 0]
