"""This module defines the `stuck_weights` rule, which finds weights that have gradients but do not change."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.rule import NOTHING, Flags, RuleMemory, StepRule
from trainmon.detect.rules import streaks
from trainmon.detect.rules.groups import eps_of, group_numbers, groups_in
from trainmon.detect.rules.overflow import LARGEST
from trainmon.schema import kinds, records
from trainmon.schema.records import Layout, StepRecord
from trainmon.schema.validation import Positive, Settings

# A schedule has run down once the learning rate is under this share of its highest.
RUN_DOWN = 0.1
# A gradient under NEGLIGIBLE * the largest is noise. If the largest is under CONVERGED * its peak, the run converged.
NEGLIGIBLE, CONVERGED = 1e-4, 1e-3
# The whole model counts as stuck only after it has stood still for WHOLE_WAIT * `args.steps` steps.
WHOLE_WAIT = 5
# An update of this share of a weight is a hundred times what fp32 rounds away.
RESOLVED = 6e-6


class StuckWeights(StepRule):
    """`StuckWeights` flags a weight whose updates are rounded away or never made, or a model that stands still."""

    name = "stuck_weights"
    needs = (kinds.PARAM_ORIGIN,)
    needs_live = "partly"
    is_lasting = is_mistake = needs_full_steps = True
    follows = ("vanishing", "dead_units", "stale_gradient", "loss_scale", "non_finite")
    baseline_width = streaks.WIDTH
    symptoms: ClassVar = {
        "rounded": "is rounded away: the weight has a gradient and a learning rate of {expected:.3g}, and not one of "
        "its elements changes",
        "idle": "is zero, though the weight has a gradient and a learning rate of {expected:.3g}, which would move it",
        "frozen": "is zero, as are all the model's, though it has gradients; the learning rate is {expected:.3g}",
    }
    advice: ClassVar = {
        "rounded": "Keep the weights in fp32 and use autocast, or use an optimizer with master weights, Kahan sums or "
        "stochastic rounding.",
        "idle": "The optimizer's step does not change this weight. Check that the step reaches it and updates it in "
        "place, and not a copy: a compiled or custom optimizer may skip it.",
        "frozen": "Check the learning rate, and its schedule: that may be stepped too often or too seldom, or have run "
        "past its last step.",
    }

    class Args(Settings):
        """A low-precision weight is stuck once none of its elements has changed for `steps` steps in a row."""

        steps: Positive = 10

    class Memory(RuleMemory):
        """The memory keeps each parameter group's last and highest learning rate, and the largest gradient RMS."""

        rates: dict[int, tuple[float, float]] = Field(default_factory=dict)
        largest_gradient: float = 0.0

    def is_suspicious(self, record: StepRecord) -> bool:
        if record.is_sentinel:
            return record.scalar("lr_0") == 0
        return streaks.is_under_way(self.baselines)

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        rows, before, after, gradient, is_narrow = record.layout.derive(_stuck_rows)
        if not len(rows) or record.scalar(records.SKIPPED):
            return NOTHING
        rate, is_rising, is_run_down = self._follow_rates(record, len(groups_in(record).eps))
        values, slots = record.values, self.baselines.slots(record.layout)[rows]
        size = np.nan_to_num(values[gradient, records.RMS], posinf=0)
        self.memory.largest_gradient = max(self.memory.largest_gradient, size.max())
        is_still = values[before, records.CHECKSUM] == values[after, records.CHECKSUM]
        is_still &= values[rows, records.NORM] == 0
        if not is_still.any():
            self.baselines.table[slots, streaks.LENGTH] = 0
            return NOTHING

        group = group_numbers(record.layout, groups_in(record))[rows]
        is_learning = size.max() > CONVERGED * self.memory.largest_gradient
        holds = usable[rows] & (size > NEGLIGIBLE * size.max()) & is_learning
        is_rounded = is_narrow & ~is_run_down[group]
        is_whole = is_still.all() and not is_rising.any()
        eps, weight = eps_of(record.layout, groups_in(record))[rows], values[before, records.RMS]
        # Adam divides a gradient by its own size. A proximal optimizer may rightly hold a weight at zero.
        expected = rate[group] * np.where(eps > 0, size / (size + eps), size)
        is_idle = ~is_narrow & (expected > RESOLVED * weight) & (weight > 0)
        holds &= is_still & ((is_rounded & ~is_rising[group]) | is_whole | is_idle)
        state = self.baselines.table[slots]
        streaks.extend(state, holds, record.step, values[rows, records.NORM], record.follows_gap)
        self.baselines.table[slots] = state
        flagged = is_rounded & (state[:, streaks.LENGTH] >= self.args.steps)
        if flagged.any():
            return streaks.flags_of(rows, state, flagged, records.NORM, rate[group], "rounded")
        flagged = state[:, streaks.LENGTH] >= WHOLE_WAIT * self.args.steps
        if (flagged & is_idle).any():
            return streaks.flags_of(rows, state, flagged & (is_idle | is_whole), records.NORM, rate[group], "idle")
        return streaks.flags_of(rows, state, flagged, records.NORM, rate[group], "frozen")

    def _follow_rates(self, record: StepRecord, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each group's learning rate, whether that rate is rising, and whether it has run down.

        Each array has one more entry at the end, for the rows that are in no group.
        """
        found = []
        for number in range(count + 1):
            rate = record.scalar(f"lr_{number}") or 0.0
            last, highest = self.memory.rates.get(number, (rate, rate))
            self.memory.rates[number] = rate, max(rate, highest)
            found.append((rate, rate > last, rate <= RUN_DOWN * highest))
        rates, is_rising, is_run_down = map(np.array, zip(*found, strict=True))
        return rates, is_rising, is_run_down


def _stuck_rows(layout: Layout) -> tuple[np.ndarray, ...]:
    """Return the rows of each update, its weight before and after the step, and its gradient.

    Updates that lack any of these rows are left out. A fifth array marks the weights that are narrower than fp32.
    """
    rows = np.flatnonzero(layout.mask(kinds.UPDATE))
    related = kinds.PARAM_ORIGIN, kinds.PARAM_UPDATED, kinds.GRAD_REDUCED
    table = np.stack([rows, *(layout.rows_like(rows, kind) for kind in related)])
    table = table[:, (table >= 0).all(axis=0)]
    return *table, np.array([layout.dtypes[row] in LARGEST for row in table[0].tolist()], bool)
