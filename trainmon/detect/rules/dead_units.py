"""The `dead_units` rule: a module's output has gone almost all zero, or constant."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from trainmon import records
from trainmon.detect.rule import NOTHING, Flags, Rule, floating_rows
from trainmon.detect.rules import streaks
from trainmon.records import Layout, Series, StepRecord, split_slot
from trainmon.validation import Number, Positive, Settings

LEAST_SIZE = 32
# The share of live elements must have fallen this many times, so that outputs that are sparse by design pass.
FALL = 20
# An RMS this close to the largest magnitude leaves no room for differences.
FLAT = 0.9995
# An output that has never been alive may only be starting from zero, so it gets this many times the steps.
STILLBORN_WAIT = 4
# The largest share of its elements that were alive at once.
BEST = streaks.WIDTH


class DeadUnits(Rule):
    name = "dead_units"
    severity = "warning"
    is_lasting = True
    follows = ("vanishing",)
    baseline_width = BEST + 1
    symptoms: ClassVar = {
        "zero": "is zero in {value:.1%} of its elements, where at most {expected:.0%} was expected",
        "constant": "has one magnitude in all its elements, {value:.4g}, where they should differ",
    }
    advice: ClassVar = {
        "zero": "Look at the bias and weights that feed it. Lower the learning rate, normalise its input, or use an "
        "activation with a slope below zero, such as GELU or LeakyReLU.",
        "constant": "It is saturated or has collapsed. Normalise its input, make the weights that feed it smaller, or "
        "lower the learning rate.",
    }

    class Args(Settings):
        share: Annotated[Number, Field(gt=0, le=1)] = 0.98
        steps: Positive = 5

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        rows, sources = record.layout.derive(_watched)
        if not len(rows):
            return NOTHING
        values = record.values[rows]
        valid = usable[rows] & record.present[rows, records.ZEROS] & record.present[rows, records.ABSMAX]
        valid &= (values[:, records.NUMEL] >= LEAST_SIZE) & np.isfinite(values[:, records.RMS])
        rows, sources, values = rows[valid], sources[valid], values[valid]
        slots = self.baselines.slots(record.layout)[rows]
        state, zeros, peak = self.baselines.table[slots], values[:, records.ZEROS], values[:, records.ABSMAX]
        alive = (1 - zeros) * (values[:, records.RMS] < FLAT * peak)
        holds = (alive <= 1 - self.args.share) & (alive * FALL <= state[:, BEST])
        stillborn = np.flatnonzero(holds & (state[:, BEST] == 0))
        holds[stillborn] = _kills_its_input(record, rows[stillborn], sources[stillborn])
        is_zero = zeros >= self.args.share
        streaks.extend(state, holds, record.step, np.where(is_zero, zeros, peak))
        state[:, BEST] = np.maximum(state[:, BEST], alive)
        self.baselines.table[slots] = state

        flagged = state[:, streaks.LENGTH] >= self.args.steps * np.where(state[:, BEST] > 0, 1, STILLBORN_WAIT)
        if not flagged.any():
            return NOTHING
        first = np.flatnonzero(flagged)[np.lexsort((record.seq[rows[flagged]], state[flagged, streaks.SINCE]))[0]]
        if is_zero[first]:
            return streaks.flags_of(rows, state, flagged & is_zero, records.ZEROS, self.args.share, "zero")
        return streaks.flags_of(rows, state, flagged & ~is_zero, records.ABSMAX, np.nan, "constant")


def _kills_its_input(record: StepRecord, rows: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Not so for a mask, which has no gradient, or for a layer whose weight starts at zero."""
    (given, gradient, weight), values = sources.T, record.values
    varies = values[:, records.MAX] - values[:, records.MIN] > 1e-6 * values[:, records.ABSMAX]
    has_weight = (weight < 0) | (values[weight, records.NORM] > 0)
    return ~varies[rows] & (given >= 0) & varies[given] & (gradient >= 0) & has_weight


def _watched(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The outputs; and of each, the rows of its module's input, its own gradient and its module's weight."""
    row_of = {series: row for row, series in enumerate(layout.series)}
    rows, sources = [], []
    for row in np.flatnonzero(layout.mask(records.ACTV) & layout.derive(floating_rows)).tolist():
        series = layout.series[row]
        module, side = split_slot(series.name)
        if side == "output":
            weight = Series(records.PARAM_ORIGIN, f"{module}.weight".lstrip("."), series.vpp_stage)
            related = series._replace(name=f"{module}.input"), series._replace(kind=records.ACTV_GRAD), weight
            rows.append(row)
            sources.append([row_of.get(one, -1) for one in related])
    return np.array(rows, int), np.array(sources, int)
