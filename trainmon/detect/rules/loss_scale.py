"""This module defines the `loss_scale` rule, which finds a loss scaler that cannot stop the overflows."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.rule import NOTHING, Flags, StepRule
from trainmon.detect.rules import streaks
from trainmon.schema import kinds, records
from trainmon.schema.records import StepRecord
from trainmon.schema.validation import Number, Positive, Settings

# A scaler starts high on purpose. It has found its level once this many steps have run without being skipped.
SETTLED = 5
# Until the scaler has found its level, a streak of skipped steps must be at least this long to be flagged.
SEARCH_STEPS = 32
# The usual scale halves in this many steps, since gradients do grow over a long run.
HALF_LIFE = 1000
RAN, USUAL = streaks.WIDTH, streaks.WIDTH + 1


class LossScale(StepRule):
    """`LossScale` flags a streak of skipped steps, and a skipped step at a scale that has collapsed."""

    name = "loss_scale"
    follows = ("overflow_risk",)
    is_lasting = True
    baseline_width = USUAL + 1
    symptoms: ClassVar = {
        "skips": "was {value:g} when a run of skipped steps began, where at most {expected:g} in a row are usual",
        "collapse": "has fallen to {value:g}, where about {expected:.4g} was expected",
    }
    advice: ClassVar = {
        "": "The gradients overflow whatever the scale. Try bf16, or keep the loss and the normalisations in fp32. "
        "Where the first one overflows, look for a root, log or division near zero."
    }

    class Args(Settings):
        """The rule flags `steps` skipped steps in a row, or a skipped step with `scale * ratio <= usual scale`."""

        steps: Positive = 4
        ratio: Annotated[Number, Field(gt=1)] = 256.0

    def is_suspicious(self, record: StepRecord) -> bool:
        return bool(self.baselines.table[:, streaks.LENGTH].max(initial=0) > 1)

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        row, skipped = record.layout.scalar_rows.get(records.LOSS_SCALE), record.scalar(records.SKIPPED)
        if row is None or skipped is None or not usable[row]:
            return NOTHING
        rows, slot = np.array([row]), self.baselines.slots(record.layout)[row]
        state, scale = self.baselines.table[slot : slot + 1], record.values[row, records.MEAN]
        streaks.extend(state, np.array([bool(skipped)]), record.step, np.array([scale]), follows_gap=False)
        state[0, RAN] += not skipped
        is_settled = state[0, RAN] >= SETTLED
        if is_settled and not skipped:
            state[0, USUAL] = max(state[0, USUAL] * 0.5 ** (1 / HALF_LIFE), scale)

        limit = self.args.steps if is_settled else max(self.args.steps, SEARCH_STEPS)
        if skipped and (state[0, streaks.LENGTH] >= limit or scale < 1):
            flags = streaks.flags_of(rows, state, np.array([True]), records.MEAN, self.args.steps - 1, "skips")
            return flags._replace(remark=_first_overflow(record))
        if skipped and scale * self.args.ratio <= state[0, USUAL]:
            usual = state[:, USUAL].copy()
            return Flags(rows, np.array([records.MEAN]), usual, "collapse", remark=_first_overflow(record))
        return NOTHING


def _first_overflow(record: StepRecord) -> str:
    rows = np.flatnonzero(record.non_finite() & record.layout.mask(kinds.ACTV_GRAD, kinds.GRAD_UNREDUCED))
    if not len(rows):
        return ""
    name = record.layout.series[rows[record.seq[rows].argmin()]].name
    name = f"the model's {name[1:]}" if name.startswith(".") else name
    return f" At step {record.step} the first gradient to overflow was that of {name}."
