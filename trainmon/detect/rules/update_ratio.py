"""This module defines the `update_ratio` rule, which finds weight updates that are far too large."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.diagnosis import rates_of
from trainmon.detect.rule import NOTHING, Flags, RuleMemory, StepRule
from trainmon.schema import kinds, records
from trainmon.schema.records import Layout, StepRecord
from trainmon.schema.validation import Number, Settings

WARM_UP = 20
LEAST_SIZE = 64
# An update with a smaller RMS than this is harmless, even if the weight is smaller still.
LEAST_CHANGE = 0.02
# A weight with a smaller RMS at its first step started from zero, and so changes by its own size for a while.
NEAR_ZERO = 1e-3
# A jump of the whole model's updates needs a ratio over LEAST_JUMP. The peak ratio decays by PEAK_RATE per step.
LEAST_JUMP, PEAK_RATE = 0.02, 1e-4
# A learning rate has jumped if it is this many times the highest so far.
RATE_JUMP = 2
# If that was in a sentinel step, this many steps after it are held against the peaks from before it.
AFTER_JUMP = 8
# These are the baseline's columns. HELD is a large ratio that waits for the next step to show whether it did harm.
SEEN, BEGAN_AT_ZERO, PEAK, HELD = range(4)


class UpdateRatio(StepRule):
    """`UpdateRatio` flags a ratio `norm(update) / norm(weight)` that is large, or that jumps for most weights."""

    name = "update_ratio"
    needs = (kinds.UPDATE,)
    baseline_width = HELD + 1
    symptoms: ClassVar = {
        "large": "is {value:.3g} times the size of the weight, where far less than {expected:.3g} was expected",
        "jump": "jumped to {value:.3g} of the weight's size, where it had been at most {expected:.3g}",
    }
    advice: ClassVar = {
        "large": "Lower the learning rate of this parameter's group, or warm it up. With SGD, clip the gradients.",
        "jump": "Look at the learning rate at this step: a schedule may have been reset or rebuilt, or the optimizer's "
        "state lost.",
    }

    class Args(Settings):
        """An update ratio is large over `ratio`, and has jumped over `jump` times the weight's peak ratio so far."""

        ratio: Annotated[Number, Field(gt=0)] = 1.0
        jump: Annotated[Number, Field(gt=1)] = 5.0

    class Memory(RuleMemory):
        """`last` holds the previous observed step and its loss, or its gradient norm if no loss was logged."""

        last: tuple[int, float] = 0, np.nan
        highest_rate: float = 0.0
        has_rate_jumped: bool = False
        # The rate jumped in this sentinel step, and this many steps have been observed since.
        unseen_jump: tuple[int, int] | None = None

    def is_suspicious(self, record: StepRecord) -> bool:
        return self.memory.has_rate_jumped or bool(self.baselines.table[:, HELD].any())

    def _follow_rate(self, record: StepRecord) -> None:
        """Raise the peak ratios with a rate that warms up in sentinel steps, or while the peaks are held."""
        memory, rate = self.memory, max(rates_of(record), default=0.0)
        rise = rate / memory.highest_rate if memory.highest_rate else 1
        memory.highest_rate, memory.has_rate_jumped = max(rate, memory.highest_rate), rise > RATE_JUMP
        is_held = memory.unseen_jump is not None
        if (is_held or record.is_sentinel) and 1 < rise <= (self.args.jump if is_held else RATE_JUMP):
            self.baselines.table[:, PEAK] *= rise
        if memory.unseen_jump is not None:
            step, age = memory.unseen_jump
            memory.unseen_jump = (step, age + 1) if age < AFTER_JUMP else None
        elif record.is_sentinel and memory.has_rate_jumped:
            memory.unseen_jump = record.step, 0

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        self._follow_rate(record)
        weights, rows, is_adams = record.layout.derive(_weights_and_updates)
        if not len(weights):
            return NOTHING
        slots, size = self.baselines.slots(record.layout)[weights], record.values[weights, records.RMS]
        state = self.baselines.table[slots]
        state[:, BEGAN_AT_ZERO] = np.where(state[:, SEEN] == 0, size < NEAR_ZERO, state[:, BEGAN_AT_ZERO])
        ratio = record.values[rows, records.NORM]
        valid = (rows >= 0) & usable[rows] & (ratio > 0) & (ratio < np.inf)
        state[:, SEEN] += valid | (state[:, SEEN] == 0)
        is_armed = state[:, SEEN] > WARM_UP
        valid &= (record.values[weights, records.NUMEL] >= LEAST_SIZE) & (is_armed | (state[:, BEGAN_AT_ZERO] == 0))

        large = valid & (ratio > self.args.ratio) & (ratio * size > LEAST_CHANGE)
        jumped = valid & is_armed & (ratio > np.maximum(self.args.jump * state[:, PEAK], LEAST_JUMP))
        jumped &= state[:, PEAK] > 0  # A weight that began at zero has no peak until it is armed.
        # A single weight's update jumps whenever a rare input comes, so more than half of the weights must jump.
        jumped &= 2 * jumped.sum() > valid.sum()
        peak, unseen = state[:, PEAK].copy(), self.memory.unseen_jump
        state[:, PEAK] = np.maximum((1 - PEAK_RATE) * peak, np.where(valid & ~jumped & (unseen is None), ratio, 0))
        # SGD may rightly reach a far optimum in one step, so its ratio is held. Adam's steps ignore the distance.
        held, state[:, HELD] = state[:, HELD].copy(), np.where(large & ~is_adams & ~jumped, ratio, 0)
        self.baselines.table[slots] = state
        errors = (error for name in (records.LOSS, *records.NORMS) if (error := record.scalar(name)) is not None)
        (last_step, last_error), self.memory.last = self.memory.last, (record.step, next(errors, np.nan))
        if jumped.any():
            began = np.full(jumped.sum(), unseen[0] if unseen else record.step)
            remark = f" That was read at step {record.step}; the rate jumped at step {unseen[0]}." if unseen else ""
            return Flags(rows[jumped], np.full(len(began), records.NORM), peak[jumped], "jump", began, remark=remark)
        was_harmful = (held > 0) & (rows >= 0) & (not self.memory.last[1] < last_error)
        chosen = was_harmful | (large & is_adams)
        if not (count := chosen.sum()):
            return NOTHING
        since, first = np.where(was_harmful, last_step, record.step)[chosen], np.where(was_harmful, held, ratio)[chosen]
        return Flags(rows[chosen], np.full(count, records.NORM), np.full(count, self.args.ratio), "large", since, first)


def _weights_and_updates(layout: Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    weights = np.flatnonzero(layout.mask(kinds.PARAM_ORIGIN))
    return weights, layout.rows_like(weights, kinds.UPDATE), layout.rows_like(weights, "exp_avg_sq") >= 0
