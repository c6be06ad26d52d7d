"""The `non_finite` rule: NaN and infinities."""

import math
from typing import ClassVar

import numpy as np

from trainmon import records
from trainmon.detect.order import Phase, phases
from trainmon.detect.rule import Flags, Rule
from trainmon.records import Layout, StepRecord, split_slot

_UNSEEN, _SEEN, _MASK = range(3)


class NonFinite(Rule):
    """Flags every tensor with a NaN or an infinity, but for masks and logged infinities, such as a best loss so far.

    An activation whose only non-finite values are -inf is a mask if that has done no harm in some step, or if it
    is an input that has never been seen without.
    """

    name = "non_finite"
    severity = "critical"
    patience = 0
    advice: ClassVar = {
        "data": "Check this step's batch and its preprocessing: the values were bad before the model saw them.",
        "forward": "Look there for a division by zero, a log or root of a negative, an exp that overflows, "
        "or a softmax over a fully masked row; in fp16, try bf16 or run that part in fp32.",
        "loss": "Check the targets and the loss function: a log of zero, or a mean over a batch with no valid label.",
        "backward": "Look there for a root, norm or power at zero, or a torch.where that hides a non-finite branch; "
        "torch.autograd.detect_anomaly() on this step names the operator.",
        "reduction": "Check what touches gradients between backward and the optimizer: reduction, clipping, "
        "unscaling, and ranks that are not monitored.",
        "weights": "Check what changes weights outside the optimizer: initialisation, a loaded checkpoint, "
        "averaging. Resume from a checkpoint before this step.",
        "optimizer": "Check the learning rate, and the optimizer's eps against the dtype of its state "
        "(1e-8 is zero in fp16). Resume from a checkpoint before this step.",
        "collective": "Monitor the ranks that this one communicates with: it began on one of them, or on the way.",
        "logged": "Check how this value is computed.",
    }

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        is_activation, is_input, is_logged = record.layout.derive(_roles)
        slots = self.baselines.slots(record.layout)
        history = self.baselines.table[:, 0]
        flagged = record.non_finite() & usable & ~(is_logged & np.isinf(record.values[:, records.MEAN]))
        if flagged.any():
            mask_like = flagged & is_activation & record.present[:, records.MAX]
            mask_like &= record.values[:, records.MAX] < np.inf
            is_harmless = not (flagged & ~mask_like & ~is_logged).any()
            history[slots[mask_like & (is_harmless | (is_input & (history[slots] == _UNSEEN)))]] = _MASK
            flagged &= ~(mask_like & (history[slots] == _MASK))
        history[slots] = np.maximum(history[slots], _SEEN)
        rows = np.flatnonzero(flagged)
        return Flags(rows, telling_stats(record, rows), np.full(len(rows), np.nan))

    @classmethod
    def symptom(cls, op: str, value: float | None, expected: float | None) -> str:
        if value is None:
            return "is not finite"
        if op in ("nans", "infs"):
            return f"has {value:,.0f} {'NaN' if op == 'nans' else 'infinite'} value{'' if value == 1 else 's'}"
        shown = "NaN" if math.isnan(value) else f"{value:.4g}"
        return f"is {shown}" if op == "value" else f"has {op} {shown}"


def _roles(layout: Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    is_input = np.array([split_slot(series.name)[1] == "input" for series in layout.series], bool)
    return layout.mask(records.ACTV), is_input, phases(layout) == Phase.LOGGED


def telling_stats(record: StepRecord, rows: np.ndarray) -> np.ndarray:
    """For each non-finite row, the statistic that says most: a count where there is one."""
    values, present = record.values[rows], record.present[rows]
    candidates = [records.NANS, records.INFS, *records.MAGNITUDES, records.STD, records.ZEROS]
    telling = ~np.isfinite(values)
    telling[:, [records.NANS, records.INFS]] = values[:, [records.NANS, records.INFS]] > 0
    return np.array(candidates)[(telling & present)[:, candidates].argmax(axis=1)]
