"""This module defines the `growth` rule, which finds slow divergence."""

import math
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.rule import NOTHING, Flags, RuleMemory, StepRule, floating_rows
from trainmon.schema import kinds, records
from trainmon.schema.records import Layout, StepRecord, split_slot
from trainmon.schema.validation import Number, Settings

WARM_UP = 20
# Losses and gradients are noisier than activations and weights.
LEVEL_RATE, NOISY_RATE = 0.2, 0.05
# One value's distance from the level is clipped to this, so that a spike does not move the level much.
MOST_PULL = math.log(3)
# Sizes under these are harmless, however small a tensor began.
FLOOR, WEIGHT_FLOOR = 1.0, 0.2
LEAST_SIZE = 16
# Noise lifts any level a little over its ceiling, so the model's output is growing only beyond this.
GROWING = math.log(1.1)
# A classifier's logits grow as its error falls, so the limit on its output rises with that fall, by up to this much.
MOST_FALL = math.log(10)
# Levels are logarithms. The ceiling is the highest level that growth in proportion to the step count explains.
SEEN, LEVEL, CEILING, FIRST = range(4)


class Growth(StepRule):
    """`Growth` flags an activation, weight, output gradient, loss or gradient norm that outgrows the step count.

    Healthy tensors grow like a low power of the step count, so faster than linear growth means divergence.
    """

    name = "growth"
    is_gradual = True
    baseline_width = FIRST + 1
    symptoms: ClassVar = {"": "has grown to {op} {value:.4g}, where its history explains up to {expected:.4g}"}
    advice: ClassVar = {
        "data": "The inputs themselves are growing: check their normalisation, and any state fed back into the model.",
        "weights": "Check the sign and size of the weight decay and of any regulariser, and lower the learning rate.",
        "": "Lower the learning rate or add weight decay, and check the signs of the loss's terms. If one module's "
        "output grows while the loss looks fine, normalise it.",
    }

    class Args(Settings):
        """A series has diverged once its smoothed size exceeds `ratio` times its ceiling."""

        ratio: Annotated[Number, Field(gt=1)] = 4.0

    class Memory(RuleMemory):
        """`has_no_floor` is set by a negative loss, such as a likelihood, which may sink and steepen without end."""

        has_no_floor: bool = False
        # The first value after a gap would be a finding, if further steps were to bear it out.
        has_doubt: bool = False

    def is_suspicious(self, record: StepRecord) -> bool:
        return self.memory.has_doubt

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        rows, stats, floor, is_output, is_error = record.layout.derive(_watched)
        size = np.abs(record.values[rows, stats])
        valid = usable[rows] & record.present[rows, stats] & (size > 0) & (size < np.inf)
        valid &= (stats == records.MEAN) | (record.values[rows, records.NUMEL] >= LEAST_SIZE) | is_output | is_error
        if not valid.all():
            rows, stats, floor, size, is_output, is_error = (
                part[valid] for part in (rows, stats, floor, size, is_output, is_error)
            )
        slots = self.baselines.slots(record.layout)[rows]
        state = self.baselines.table[slots]
        is_noisy = is_error | (stats == records.MEAN)
        steps = 1 + self.baselines.close_gaps(record, counts_thinned=True)[rows]
        untrusted = _follow(state, np.log(size), floor, np.where(is_noisy, NOISY_RATE, LEVEL_RATE), steps)
        excess = (state[:, LEVEL] - state[:, CEILING]) / math.log(self.args.ratio)
        self.memory.has_no_floor |= (record.scalar(records.LOSS) or 0) < 0
        if self.memory.has_no_floor:
            excess[is_noisy] = untrusted[is_noisy] = 0
        self.memory.has_doubt = bool(untrusted.max(initial=0) > math.log(self.args.ratio))
        if (excess > 1).any() and _is_fitting_a_scale(state, record.values[rows], is_output, is_error):
            excused = _results(record)[rows]
            state[excused, CEILING] = np.maximum(state[excused, CEILING], state[excused, LEVEL])
            excess[excused] = 0
        self.baselines.table[slots] = state
        if not (excess > 1).any():
            return NOTHING
        # Growth compounds from layer to layer, so a lower threshold is needed to include the layer where it begins.
        flagged = excess > 0.5
        return Flags(rows[flagged], stats[flagged], np.exp(state[flagged, CEILING]))


def _follow(state: np.ndarray, level: np.ndarray, floor: np.ndarray, rate: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Learn each series' new `level`, which has come after its number of `steps`.

    One value may be an odd batch's, so beyond what the steps explain it lifts a level no more than without a gap.
    Return how far over its ceiling such a value would have lifted each level, or zero where there was no gap.
    """
    steps = np.where(state[:, SEEN] < WARM_UP, 1, steps)
    seen = state[:, SEEN] = state[:, SEEN] + steps
    reach = MOST_PULL * np.sqrt(steps)
    pull = np.minimum(np.maximum(level - state[:, LEVEL], -reach), reach)
    pulled, untrusted = state[:, LEVEL] + (1 - (1 - rate) ** steps) * pull, np.zeros(len(state))
    allowed = state[:, CEILING] + np.log1p(steps / (seen + 1 - steps))
    if len(late := (steps > 1).nonzero()[0]):
        untrusted[late] = (pulled - allowed)[late]
        pulled[late] = np.minimum(pulled, np.maximum(state[:, LEVEL], allowed) + rate * MOST_PULL)[late]
    state[:, LEVEL] = pulled
    state[:, CEILING] = np.maximum(state[:, CEILING], np.minimum(state[:, LEVEL], allowed))
    if len(young := (seen <= WARM_UP).nonzero()[0]):
        is_new = young[seen[young] == 1]
        state[is_new, LEVEL] = state[is_new, FIRST] = level[is_new]
        # During the warm-up, tensors rise faster than MOST_PULL lets the level follow.
        state[young, LEVEL] += 0.5 * np.maximum(level[young] - state[young, LEVEL], 0)
        state[young, CEILING] = np.maximum(state[young, LEVEL], floor[young])
    return untrusted


def _is_fitting_a_scale(state: np.ndarray, values: np.ndarray, is_output: np.ndarray, is_error: np.ndarray) -> bool:
    """Return whether the model's output is only growing towards large targets, or towards sure answers.

    That is so if the output is still about the size of its first error, and the error has not risen by half.
    """
    errors, outputs = state[is_error], state[is_output]
    if not (len(errors) and (outputs[:, LEVEL] > outputs[:, CEILING] + GROWING).any()):
        return False
    count, rms, peak = values[is_error][:, [records.NUMEL, records.RMS, records.ABSMAX]].T
    # A mean loss divides the gradient by the count. An L1 loss's gradient has one magnitude, so it bounds nothing.
    reach = np.where((count > 1) & (rms > 0.9 * peak), np.inf, errors[:, FIRST] + np.log(2 * np.maximum(count, 1)))
    rises = errors[:, LEVEL] - errors[:, FIRST]
    reach += np.clip(-rises, 0, MOST_FALL)
    return bool(rises.max() < math.log(1.5) and outputs[:, LEVEL].max() < reach.max())


def _watched(layout: Layout) -> tuple[np.ndarray, ...]:
    """Return the rows to check, the statistic and log floor of each, and two masks over those rows.

    The first mask marks the model's outputs. The second marks their gradients and the loss, which measure the error.
    """
    is_result = np.fromiter(map(("", "output").__eq__, map(split_slot, layout.fields.names)), bool, len(layout))
    is_output, is_error = (layout.mask(kind) & is_result for kind in (kinds.ACTV, kinds.ACTV_GRAD))
    watched = (layout.mask(kinds.ACTV, kinds.PARAM_ORIGIN) | is_error) & layout.derive(floating_rows)
    scalars = [row for name, row in layout.scalar_rows.items() if name in (records.LOSS, *records.NORMS)]
    watched[scalars] = True
    is_error[[row for row in scalars if layout.series[row].name == records.LOSS]] = True
    rows = np.flatnonzero(watched)
    stats = np.where(layout.mask(kinds.SCALARS)[rows], records.MEAN, records.RMS)
    floor = np.log(np.where(layout.mask(kinds.PARAM_ORIGIN)[rows], WEIGHT_FLOOR, FLOOR))
    return rows, stats, floor, is_output[rows], is_error[rows]


def _results(record: StepRecord) -> np.ndarray:
    """Mark all rows but the weights and the batch. Sizes multiply across layers, so these rows may grow faster."""
    is_batch = np.array([records.is_batch(series, record.pp_stage) for series in record.layout.series], bool)
    return ~record.layout.mask(kinds.PARAM_ORIGIN) & ~is_batch
