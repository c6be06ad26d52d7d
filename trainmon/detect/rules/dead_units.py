"""This module defines the `dead_units` rule, which finds activations that have become zero or constant."""

from functools import lru_cache
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.diagnosis import rows_of
from trainmon.detect.rule import NOTHING, Flags, RuleMemory, StepRule, floating_rows
from trainmon.detect.rules import streaks
from trainmon.schema import kinds, records
from trainmon.schema.records import Layout, Series, StepRecord, split_slot
from trainmon.schema.validation import Number, Positive, Settings

LEAST_SIZE = 32
# The share of live elements must have fallen by this factor, so that outputs that are sparse by design pass.
FALL = 20
# If rms >= FLAT * absmax, all elements have practically the same magnitude.
FLAT = 0.9995
# An output that has never been alive may just be starting from zero, so its streak must be this many times as long.
DEAD_FROM_START_WAIT = 4
# This column holds the largest share of an activation's elements that were alive at once.
BEST = streaks.WIDTH


class DeadUnits(StepRule):
    """`DeadUnits` flags an activation whose elements stay almost all zero, or all of one magnitude."""

    name = "dead_units"
    needs = (kinds.ACTV,)
    is_lasting = needs_full_steps = True
    follows = ("vanishing",)
    baseline_width = BEST + 1
    symptoms: ClassVar = {
        "zero": "is zero in {value:.1%} of its elements, where at most {expected:.0%} was expected",
        "sparse": "has been zero in about {value:.1%} of its elements from the start",
        "constant": "has one magnitude in all its elements, {value:.4g}, where they should differ",
    }
    advice: ClassVar = {
        "zero": "Look at the bias and weights that feed it. Lower the learning rate, normalise its input, or use an "
        "activation with a slope below zero, such as GELU or LeakyReLU.",
        "sparse": "That is usual for the ReLUs of a pretrained transformer. In another model, look at the bias and "
        "weights that feed it.",
        "constant": "It is saturated or has collapsed. Normalise its input, make the weights that feed it smaller, or "
        "lower the learning rate.",
    }

    class Args(Settings):
        """An activation is dead once at least `share` of its elements have been dead for `steps` steps in a row."""

        share: Annotated[Number, Field(gt=0, le=1)] = 0.98
        steps: Positive = 5

    class Memory(RuleMemory):
        """Sparse activations get one remark in a run, so that their episode does not take in a later fault."""

        has_seen_sparse: bool = False

    def is_suspicious(self, record: StepRecord) -> bool:
        return not record.is_sentinel and streaks.is_under_way(self.baselines)

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        rows, sources, is_input = record.layout.derive(_watched)
        if not len(rows):
            return NOTHING
        values, slots = record.values[rows], self.baselines.slots(record.layout)[rows]
        valid = usable[rows] & record.present[rows, records.ZEROS] & record.present[rows, records.ABSMAX]
        valid &= (values[:, records.NUMEL] >= LEAST_SIZE) & np.isfinite(values[:, records.RMS])
        if not valid.all():
            rows, sources, is_input, values, slots = (one[valid] for one in (rows, sources, is_input, values, slots))
        state, zeros, peak = self.baselines.table[slots], values[:, records.ZEROS], values[:, records.ABSMAX]
        alive = (1 - zeros) * (values[:, records.RMS] < FLAT * peak)
        holds, is_zero = alive <= 1 - self.args.share, zeros >= self.args.share
        was_never_alive = state[:, BEST] <= 2 * (1 - self.args.share)
        # A trained ReLU may keep only a few elements alive. It is dead once it loses most of those too.
        is_sparse = was_never_alive & (FALL * state[:, BEST] > 1 - self.args.share) & (FALL * alive > state[:, BEST])
        if self.memory.has_seen_sparse:
            holds &= ~is_sparse
        if holds.any():
            # A top-k is sparse by design, and is recognised by keeping the same share at every step.
            is_by_design = (alive > 0) & (np.abs(alive - state[:, BEST]) < 1e-6) & (state[:, streaks.LENGTH] <= 1)
            holds &= np.where(was_never_alive, ~is_by_design, alive * FALL <= state[:, BEST])
            doubtful = np.flatnonzero(holds & (was_never_alive | is_input))
            holds[doubtful] = _was_killed(record, rows[doubtful], sources[doubtful], self.args.share)
        streaks.extend(state, holds, record.step, np.where(is_zero, zeros, peak), record.follows_gap)
        state[:, BEST] = np.maximum(state[:, BEST], alive)
        self.baselines.table[slots] = state

        flagged = state[:, streaks.LENGTH] >= self.args.steps * np.where(was_never_alive, DEAD_FROM_START_WAIT, 1)
        if not flagged.any():
            return NOTHING
        if is_sparse[flagged].all():
            self.memory.has_seen_sparse = True
            return streaks.flags_of(rows, state, flagged, records.ZEROS, np.nan, "sparse")._replace(severity="info")
        flagged &= ~is_sparse
        first = np.flatnonzero(flagged)[np.lexsort((record.seq[rows[flagged]], state[flagged, streaks.SINCE]))[0]]
        if is_zero[first]:
            return streaks.flags_of(rows, state, flagged & is_zero, records.ZEROS, self.args.share, "zero")
        flags = streaks.flags_of(rows, state, flagged & ~is_zero, records.ABSMAX, np.nan, "constant")
        # A critic saturates its tanh to reach large returns, and the policy learns all the same.
        is_critic = record.evidence is not None and record.evidence.has_moving_targets and not was_never_alive[first]
        return flags._replace(severity="info") if is_critic else flags


def _was_killed(record: StepRecord, rows: np.ndarray, sources: np.ndarray, share: float) -> np.ndarray:
    """Mark the `rows` that are dead although the tensor that they were computed from is alive.

    A mask, which has no gradient, is not marked. Nor is the output of a layer whose weight is about to leave zero.
    """
    (given, gradient, weight, weight_gradient), values = sources.T, record.values
    varies = values[:, records.MAX] - values[:, records.MIN] > 1e-6 * values[:, records.ABSMAX]
    lives = varies & (values[:, records.ZEROS] < share)
    is_waking = (weight >= 0) & (values[weight, records.NORM] == 0)
    is_waking &= (weight_gradient < 0) | (values[weight_gradient, records.NORM] > 0)
    return ~lives[rows] & (given >= 0) & lives[given] & (gradient >= 0) & ~is_waking


def _watched(layout: Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the activation rows to check, the rows related to each, and a mask of the module inputs among them.

    The related rows are its source, its gradient, the module's weight and that weight's gradient; -1 means none. An
    output's source is its module's input. An input stands for a functional activation such as `F.relu`, and its source
    is the previous activation row.
    """
    row_of = layout.derive(rows_of)
    rows, sources, is_input, before = [], [], [], [-1, -1, -1]
    for row in np.flatnonzero(layout.mask(kinds.ACTV) & layout.derive(floating_rows)).tolist():
        side, its_gradient, related = _relatives(layout.series[row])
        given, *weights = [row_of.get(one, -1) for one in related] if side == "output" else before
        gradient = row_of.get(its_gradient, -1)
        if side == "output" or gradient >= 0:
            rows.append(row)
            sources.append([given, gradient, *weights])
            is_input.append(side != "output")
        before = [row, -1, -1]
    return np.array(rows, int), np.array(sources, int), np.array(is_input, bool)


@lru_cache(maxsize=1 << 12)
def _relatives(series: Series) -> tuple[str, Series, tuple[Series, ...]]:
    """Return an activation's side and gradient, and the input, weight and weight gradient of its module."""
    module, side = split_slot(series.name)
    weight = Series(kinds.PARAM_ORIGIN, f"{module}.weight".lstrip("."), series.vpp_stage)
    related = series._replace(name=f"{module}.input"), weight, weight._replace(kind=kinds.GRAD_UNREDUCED)
    return side, series._replace(kind=kinds.ACTV_GRAD), related
