"""This module defines the `non_finite` rule, which finds NaNs and infinities."""

import math
from typing import ClassVar

import numpy as np

from trainmon.detect.order import phases
from trainmon.detect.rule import NOTHING, Flags, StepRule
from trainmon.schema import kinds, records
from trainmon.schema.kinds import Phase
from trainmon.schema.records import Layout, StepRecord, split_slot

_UNSEEN, _SEEN, _OWN = range(3)


class NonFinite(StepRule):
    """`NonFinite` flags every tensor with a NaN or an infinity, except for infinities that are intended.

    An activation's infinities count as intended once they have done no harm in some step. So do infinities that a
    weight has had from the start, the -inf of an input that has always had it, and a logged infinity other than the
    loss or the gradient norm.
    """

    name = "non_finite"
    severity = "critical"
    patience = 0
    follows = ("loss_scale",)
    advice: ClassVar = {
        "data": "Check this step's batch and its preprocessing: the values were bad before the model saw them.",
        "forward": "Look there for a division by zero, a log or root of a negative, an exp that overflows, "
        "or a softmax over a fully masked row; in fp16, try bf16 or run that part in fp32.",
        "loss": "Check the targets and the loss function: a log of zero, or a mean over a batch with no valid label.",
        "backward": "Look there for a root, norm or power at zero, or a torch.where that hides a non-finite branch; "
        "with alert.action `capture`, trainmon.replay names the operator.",
        "beyond": "Check the targets and the loss function: a log of zero, a root at zero, or a mean over nothing.",
        "reduction": "With several ranks it has most likely come from another, which `trainmon anomaly-analyse` "
        "names if it is monitored. Else check what touches gradients before the optimizer: clipping, unscaling.",
        "unrecorded": "With several ranks it has most likely come from another, which `trainmon anomaly-analyse` "
        "names if it is monitored. Else run this step again without `targets` or `exclude`.",
        "unobserved": "Run this step again with the default `collect`, which names the module; or with alert.action "
        "`capture`, and trainmon.replay names the operator.",
        "unseen": "Look in each of these places for a division by zero, or a log or root of a negative. Run this step "
        "without CUDA graphs, TorchScript, torch.func or the tensor subclass to see which it is.",
        "unobserved steps": "Resume from a checkpoint no later than that step, with step_interval 1 to see where it "
        "begins. The alert.action `stop` checks every step, observed or not.",
        "muted": "Take the mute off, and run this step again to see where it begins.",
        "weights": "Check what changes weights outside the optimizer: initialisation, a loaded checkpoint, "
        "averaging. Resume from a checkpoint before this step.",
        "optimizer": "Check the learning rate, and the optimizer's eps against the dtype of its state "
        "(1e-8 is zero in fp16). Resume from a checkpoint before this step.",
        "collective": "Monitor the ranks that this one communicates with: it began on one of them, or on the way.",
        "buffer": "Check what updates this buffer, and the batch that it was updated from. Restore it from a "
        "checkpoint before this step: no skipped step undoes the damage.",
        "evaluation": "It began in a call without grad, such as an evaluation or a teacher's. Check that call's data "
        "and weights, and what differs in eval mode: running statistics, a fast path for attention with a fully masked "
        "row, another dtype.",
        "logged": "Check how this value is computed.",
    }

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        slots = self.baselines.slots(record.layout)
        flagged = record.non_finite() & usable & record.layout.derive(_tensor_rows)
        if flagged.any():
            flagged &= ~self._is_placeholder(record, slots)
            flagged &= ~self._excused(record, flagged, slots)
        history = self.baselines.table[:, 0]
        history[slots] = np.maximum(history[slots], _SEEN)
        rows = flagged.nonzero()[0]
        return Flags(rows, non_finite_stats(record, rows), np.full(len(rows), np.nan)) if len(rows) else NOTHING

    def _is_placeholder(self, record: StepRecord, slots: np.ndarray) -> np.ndarray:
        """Mark the buffers and evaluation outputs that are masks, or that stand for "not yet known"."""
        is_buffer, is_statistic = record.layout.mask(kinds.BUFFER), record.layout.derive(_running_statistics)
        history, high = self.baselines.table[:, 0], _highest(record)
        is_other = is_buffer & ~is_statistic
        if not history.any() or (record.evidence is not None and record.evidence.is_first):
            history[slots[is_other & np.isnan(high)]] = _OWN
        is_mask = (is_buffer | record.layout.mask(kinds.EVALUATION)) & (high < np.inf)
        return is_mask | (is_other & (~np.isnan(high) | (history[slots] == _OWN)))

    def _excused(self, record: StepRecord, flagged: np.ndarray, slots: np.ndarray) -> np.ndarray:
        is_activation, is_input, is_logged, is_witness, weight = record.layout.derive(_roles)
        history, high = self.baselines.table[:, 0], _highest(record)
        is_infinite = flagged & ~np.isnan(high)
        is_mask = is_infinite & is_activation & (high < np.inf)
        is_old = is_infinite & (weight == np.arange(len(weight))) & (history[slots] != _SEEN)
        # What is computed from an infinite weight is not finite either: the weight's update is inf - inf.
        is_derived = (weight >= 0) & is_old[weight] & (is_infinite | record.layout.mask(kinds.UPDATE))
        if not (flagged & ~(is_infinite & is_activation) & ~is_derived & ~is_logged).any():
            # An overflow gives +inf, so +inf is excused only if a finite loss or gradient shows that it did no harm.
            is_shown = is_witness.any() and not record.scalar(records.SKIPPED)
            history[slots[is_mask | is_old | (is_infinite & is_activation & is_shown)]] = _OWN
        history[slots[is_mask & is_input & (history[slots] == _UNSEEN)]] = _OWN
        is_own = history[slots] == _OWN
        is_logged_infinity = is_logged & np.isinf(record.values[:, records.MEAN])
        return (is_infinite & is_own) | (is_derived & is_own[weight]) | is_logged_infinity

    @classmethod
    def symptom(cls, op: str, value: float | None, expected: float | None) -> str:
        if value is None:
            return "is not finite"
        if op in ("nans", "infs"):
            return f"has {value:,.0f} {'NaN' if op == 'nans' else 'infinite'} value{'' if value == 1 else 's'}"
        shown = "NaN" if math.isnan(value) else f"{value:.4g}"
        return f"is {shown}" if op == "value" else f"has {op} {shown}"


def _highest(record: StepRecord) -> np.ndarray:
    """Return the maximum of each non-finite row, or a stand-in where the files lack it.

    The sign of an infinity is then unknown. It counts as a mask's in a module's input or in an evaluation.
    """
    values, present = record.values, record.present
    # The mean and the spread come last, since infinities alone can make them NaN.
    tells = np.array([records.NANS, records.MIN, records.ABSMAX, records.NORM, records.MEAN, records.STD])
    best = tells[present[:, tells].argmax(axis=1)]
    shown = values[np.arange(len(values)), best]
    has_nan = np.where(best == records.NANS, shown > 0, np.isnan(shown))
    may_be_mask = record.layout.derive(_inputs) | record.layout.mask(kinds.EVALUATION)
    stand_in = np.where(has_nan, np.nan, np.where(may_be_mask, -np.inf, np.inf))
    return np.where(present[:, records.MAX], values[:, records.MAX], stand_in)


def _inputs(layout: Layout) -> np.ndarray:
    # The model's own `.input` is the batch, so it is never taken for a mask.
    return np.array([split_slot(one.name)[1] == "input" and one.name != ".input" for one in layout.series], bool)


def _tensor_rows(layout: Layout) -> np.ndarray:
    """Mark all rows but the signals. A signal that is not finite only repeats what the rows of its tensors show."""
    return ~layout.where(lambda kind: kind.measures)


def _running_statistics(layout: Layout) -> np.ndarray:
    return np.array([series.name.rpartition(".")[2].startswith("running_") for series in layout.series], bool)


def _roles(layout: Layout) -> tuple[np.ndarray, ...]:
    """Return four masks over the rows, and the row of the weight that each row describes, or -1.

    The masks mark activations, module inputs, logged values, and the losses and gradients that would show harm.
    """
    is_input = layout.derive(_inputs)
    phase, weight = phases(layout), layout.rows_like(np.arange(len(layout)), kinds.PARAM_ORIGIN)
    shows_weight = layout.mask(kinds.PARAM_ORIGIN, kinds.PARAM_UPDATED, kinds.UPDATE)
    is_witness = (phase >= Phase.LOSS) & (phase <= Phase.REDUCTION)
    return layout.mask(kinds.ACTV), is_input, phase == Phase.LOGGED, is_witness, np.where(shows_weight, weight, -1)


def non_finite_stats(record: StepRecord, rows: np.ndarray) -> np.ndarray:
    """Return the most informative statistic of each non-finite row, preferring a count of NaNs or infinities."""
    values, present = record.values[rows], record.present[rows]
    candidates = [records.NANS, records.INFS, *records.MAGNITUDES, records.STD, records.ZEROS]
    is_bad = ~np.isfinite(values)
    is_bad[:, [records.NANS, records.INFS]] = values[:, [records.NANS, records.INFS]] > 0
    return np.array(candidates)[(is_bad & present)[:, candidates].argmax(axis=1)]
