"""This module defines the `vanishing` rule, which finds weight gradients that are too small to train a weight."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.rule import NOTHING, Flags, RuleMemory, StepRule
from trainmon.detect.rules import streaks
from trainmon.detect.rules.groups import eps_of, groups_in
from trainmon.schema import kinds, records
from trainmon.schema.records import Layout, StepRecord
from trainmon.schema.validation import Number, Positive, Settings

LEAST_SIZE = 16
# A gradient that has grown by this factor is recovering, as it does behind a layer that starts at zero.
WAKING = 3
# A run has converged once its largest gradient, smoothed at TOP_RATE, has sunk to CONVERGED times its peak.
CONVERGED, TOP_RATE = 1e-3, 0.1
# Adam moves a weight at under a tenth of its usual pace if the gradient is under this share of `eps`.
UNDER_EPS = 0.1
# Hints are forgotten after this many steps without any, so that the next fault raises a doubt again.
HINT_STEPS = 128
LEAST = streaks.WIDTH


class Vanishing(StepRule):
    """`Vanishing` flags weight gradients that die out during the backward, or that sink under Adam's `eps`."""

    name = "vanishing"
    needs = (kinds.GRAD_UNREDUCED, kinds.GRAD_REDUCED)
    needs_live = "partly"
    is_lasting = True
    follows = ("dead_units", "no_gradient", "entropy_collapse", "router_collapse")
    baseline_width = LEAST + 1
    symptoms: ClassVar = {
        "depth": "has died out on its way back: its {op} is {value:.3g}, where later layers have up to {expected:.3g}",
        "eps": "has {op} {value:.3g}, far under the optimizer's eps of {expected:.3g}, so its weight hardly moves",
    }
    advice: ClassVar = {
        "depth": "Look at what follows this layer: a saturated or dead activation, a rounding or an argmax. Add "
        "residual connections or normalisation, or initialise for the activation in use.",
        "eps": "Lower the optimizer's eps. If all gradients are this small, check how the loss is scaled or averaged, "
        "and the limit of the clipping.",
    }

    class Args(Settings):
        """A gradient must stay under `ratio` times the step's largest, or under `eps`, for `steps` steps in a row."""

        ratio: Annotated[Number, Field(gt=0, lt=1)] = 1e-4
        steps: Positive = 20

    class Memory(RuleMemory):
        """`top` is the smoothed size of each step's largest gradient, and `highest` is the peak of `top`."""

        top: float = 0.0
        highest: float = 0.0
        # A streak rests on the gradients that the optimizer got, which a sentinel step does not read.
        is_under_eps: bool = False
        # The last step had no local gradients, so it could not extend a streak.
        lacked_rows: bool = False
        # These follow the sentinel steps that have only reduced gradients, which clipping may have scaled.
        reduced_top: float = 0.0
        reduced_highest: float = 0.0
        # No recent sentinel step has had more gradients than this that are small, or zero as behind dead units. One
        # that does raises a doubt.
        most_hints: int = 0
        last_hint: int = 0
        has_doubt: bool = False

    def skips_sentinel_steps(self) -> bool:
        return self.memory.is_under_eps

    def is_suspicious(self, record: StepRecord) -> bool:
        return self.memory.has_doubt or streaks.is_under_way(self.baselines)

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        rows, consumed = record.layout.derive(_watched)
        follows_gap = record.follows_gap and (self.memory.is_under_eps or self.memory.lacked_rows)
        self.memory.lacked_rows = not len(rows)
        if lacks_local := record.is_sentinel and not len(rows):
            rows = consumed = record.layout.derive(_reduced)
        self.memory.is_under_eps = self.memory.has_doubt = False
        # The RMS alone understates a sparse gradient.
        sizes = np.maximum(record.values[:, records.RMS], record.values[:, records.ABSMAX] / 10)
        size, valid = sizes[rows], (usable & (record.values[:, records.NUMEL] >= LEAST_SIZE) & (sizes < np.inf))[rows]
        if record.loop is not None and record.loop.missing_grads:  # These are left to `no_gradient`.
            keys = map(record.layout.keys.__getitem__, rows.tolist())
            valid &= ~np.fromiter(map(record.loop.missing_grads.__contains__, keys), bool, len(rows))
        if not valid.all():
            rows, consumed, size = rows[valid], consumed[valid], size[valid]
        if not len(rows):
            return NOTHING
        top, eps = float(size.max()), eps_of(record.layout, groups_in(record))[rows]
        was_converged = self._follow_top(top, lacks_local)
        consumed_size = np.where(consumed >= 0, sizes[consumed], 0)
        is_deep, is_under_eps = size <= self.args.ratio * top, (consumed_size > 0) & (consumed_size < UNDER_EPS * eps)
        if is_deep.any():  # Reduced gradients are read in the model's order, against which a backward mostly runs.
            is_deep &= _is_cut_off(size, record.seq[rows] * (-1 if lacks_local else 1), self.args.ratio * top)
        if record.is_sentinel and not was_converged:
            hints = int(((size <= UNDER_EPS * eps) | (is_deep & lacks_local)).sum())
            self._follow_hints(hints, record.step)
        if lacks_local:
            return NOTHING
        slots = self.baselines.slots(record.layout)[rows]
        if not (is_deep.any() or is_under_eps.any()):
            self.baselines.table[slots, streaks.LENGTH] = 0
            return NOTHING

        state = self.baselines.table[slots]
        is_new = state[:, streaks.LENGTH] == 0
        holds = (is_deep | is_under_eps) & np.where(is_new, not was_converged, size <= WAKING * state[:, LEAST])
        state[is_new, LEAST] = size[is_new]
        values = record.values[np.where(is_deep, rows, consumed), records.RMS]
        streaks.extend(state, holds, record.step, values, follows_gap)
        self.baselines.table[slots] = state
        self.memory.is_under_eps = bool((holds & ~is_deep).any())
        flagged = state[:, streaks.LENGTH] >= self.args.steps
        if (flagged & is_deep).any():
            return streaks.flags_of(rows, state, flagged & is_deep, records.RMS, top, "depth")
        return streaks.flags_of(rows, state, flagged, records.RMS, eps, "eps")

    def _follow_hints(self, hints: int, step: int) -> None:
        memory = self.memory
        most = memory.most_hints if step - memory.last_hint <= HINT_STEPS else 0
        memory.has_doubt, memory.most_hints = hints > most, max(hints, most)
        memory.last_hint = step if hints else memory.last_hint

    def _follow_top(self, top: float, is_reduced: bool) -> bool:
        """Update the smoothed largest gradient, and return whether the run had converged before this step."""
        memory = self.memory
        was_converged = memory.top < CONVERGED * memory.highest
        was_converged |= memory.reduced_top < CONVERGED * memory.reduced_highest
        if is_reduced:
            memory.reduced_top, memory.reduced_highest = _smoothed(memory.reduced_top, memory.reduced_highest, top)
        else:
            memory.top, memory.highest = _smoothed(memory.top, memory.highest, top)
        return was_converged


def _smoothed(usual: float, highest: float, top: float) -> tuple[float, float]:
    usual = usual * min(max(top / usual, 0.1), 10) ** TOP_RATE if usual else top
    return usual, max(highest, usual)


def _is_cut_off(size: np.ndarray, seq: np.ndarray, limit: float) -> np.ndarray:
    """Mark the gradients that are within `limit`, as are all that the backward reaches after them.

    Small gradients in a side branch are not marked, because larger ones follow them.
    """
    order = np.argsort(seq)[::-1]
    is_small = np.empty(len(size), bool)
    is_small[order] = np.maximum.accumulate(size[order]) <= limit
    # One small gradient alone may only have a small input.
    is_clear = limit > 0 and (is_small.sum() > 1 or size[order[0]] == 0)
    return is_small & is_clear


def _watched(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of each weight's last local gradient and of the gradient that the optimizer gets."""
    rows = _of_weights(layout, kinds.GRAD_UNREDUCED)
    return rows, layout.rows_like(rows, kinds.GRAD_REDUCED)


def _reduced(layout: Layout) -> np.ndarray:
    return _of_weights(layout, kinds.GRAD_REDUCED)


def _of_weights(layout: Layout, kind: str) -> np.ndarray:
    """Leave out the biases, because a bias before a normalisation has a zero gradient by design."""
    last = layout.rows_by_key(kind).items()
    return np.array(sorted([row for (name, _), row in last if "bias" not in name.rpartition(".")[2]]), int)
