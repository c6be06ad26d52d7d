"""This module defines the `spike` rule, which finds sudden jumps. docs/rules.md gives the formula."""

from functools import cached_property
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from trainmon.detect.rule import NOTHING, Flags, RuleMemory, StepRule, floating_rows
from trainmon.detect.rules.hard_examples import HardExamples
from trainmon.detect.rules.overflow import MASK_SHARE
from trainmon.schema import kinds, records
from trainmon.schema.findings import Severity
from trainmon.schema.records import MASK_FILL, Layout, StepRecord
from trainmon.schema.validation import Number, Settings

WARM_UP = 20
# A series that stays high for this many steps has a new level, and is learnt again.
LASTING = 50
# So is a series that sentinel steps have left out for longer than this.
LONGEST_GAP = 16
LEVEL_RATE, SPREAD_RATE, PEAK_RATE = 0.1, 0.02, 0.005
# A value must exceed the recent peak by a factor of `ratio ** OVER_PEAK`.
OVER_PEAK = 0.5
# A gradient outruns the loss if it rises `gradient_ratio ** OVER_LOSS` times further. Hard examples nearly do.
OVER_LOSS = 1.75
# A single gradient is flagged only if it exceeds every threshold by this factor, on the logarithmic scale.
ALONE = 1.75
# A series that warms up shares in a spike if it has risen by this share of the spike's logarithm since its last value.
ALIKE = 0.75
# A spike does harm if a tensor reaches this many times its level within SUDDEN steps; noise blurs a hundredfold jump.
HARMFUL_RATIO, SUDDEN = 80, 3
# A spike also does harm if the loss, or the size of the batch, stays high for this many steps.
HARMFUL_STEPS = 3
# This share of its peers is next to nothing, as is the gradient of a bias before a normalisation, or the output of a
# layer that starts at zero.
NOISE = 1e-4
# These are the baseline's columns. The warm-up's values begin at WINDOW. Levels are logarithms.
SEEN, LEVEL, SPREAD, PEAK, STREAK, SIZE, WINDOW = range(7)
# After the warm-up, the first two columns of the window hold the latest values.
LAST, BEFORE_LAST = WINDOW, WINDOW + 1
LOSS, ACTIVATION, WHOLE_GRADIENT, ACTIVATION_GRADIENT, UNREDUCED, REDUCED = range(6)
_ROLE_OF_KIND = {
    kinds.ACTV: ACTIVATION,
    kinds.ACTV_GRAD: ACTIVATION_GRADIENT,
    kinds.GRAD_UNREDUCED: UNREDUCED,
    kinds.GRAD_REDUCED: REDUCED,
}


class _High(NamedTuple):
    """A `_High` describes a step's flagged rows. `steps` counts for how long each has been high."""

    rows: np.ndarray
    roles: np.ndarray
    size: np.ndarray
    usual: np.ndarray
    steps: np.ndarray


class _Young(NamedTuple):
    """A `_Young` describes a step's rows whose series warm up. `last` is the level of each before, or else zero."""

    rows: np.ndarray
    stats: np.ndarray
    roles: np.ndarray
    level: np.ndarray
    last: np.ndarray


class Spike(StepRule):
    """`Spike` flags a sudden jump in the loss, a gradient or an activation, relative to the series' own history."""

    name = "spike"
    may_pass = True
    baseline_width = WINDOW + WARM_UP
    advice: ClassVar = {
        "data": "Look at this step's batch: it is far larger than the batches before it.",
        "forward": "Look at this step's batch, and at whether that module's weights or outputs have been growing; "
        "a lower learning rate or a normalisation there may help.",
        "loss": "Look at this step's batch and labels. If the loss does not recover, resume from before this step "
        "with a lower learning rate.",
        **dict.fromkeys(
            ("backward", "gradients"),
            "Look at this step's batch, and clip gradients if you do not yet. If spikes return, lower the learning "
            "rate or lengthen the warm-up.",
        ),
        "": "Look at this step's batch and labels, and check the clipping and the loss scaling. With several ranks, "
        "compare their grad_unreduced.",
    }

    class Args(Settings):
        """A spike must exceed the series' level by a factor, and by `sigmas` standard deviations of its logarithm.

        The factor is `ratio` for activations, `gradient_ratio` for gradients and `loss_ratio` for the loss.
        """

        ratio: Annotated[Number, Field(gt=1)] = 5.0
        gradient_ratio: Annotated[Number, Field(gt=1)] = 8.0
        loss_ratio: Annotated[Number, Field(gt=1)] = 1.5
        sigmas: Annotated[Number, Field(ge=0)] = 6.0

    class Memory(RuleMemory):
        """`hard_examples` follows the jumps of the loss."""

        hard_examples: HardExamples = Field(default_factory=HardExamples)

    @cached_property
    def _least(self) -> np.ndarray:
        """Return the least rise of the level that counts, for each role."""
        return np.log([self.args.loss_ratio, self.args.ratio, *[self.args.gradient_ratio] * 4])

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        rows, roles, leeway, stats = record.layout.derive(_watched)
        if (is_stale := self.baselines.close_gaps(record, counts_thinned=False) > LONGEST_GAP).any():
            self.baselines.table[self.baselines.slots(record.layout)[is_stale, None], [SEEN, STREAK, SIZE]] = 0
        # Files without element counts have no RMS, so the norm stands in for it.
        if not (is_present := record.present[rows, stats]).all():
            stats = np.where(is_present | (stats == records.MEAN), stats, records.NORM)
            is_present = record.present[rows, stats]
        size = record.values[rows, stats]
        valid = usable[rows] & is_present & (size > 0) & (size < np.inf)
        low = record.values[:, records.MIN][rows]
        if (is_masked := low <= MASK_FILL).any():
            valid &= ~(is_masked & (roles == ACTIVATION) & (record.values[rows, records.MAX] < -low * MASK_SHARE))
        if not valid.all():
            rows, stats, roles, size, leeway = (one[valid] for one in (rows, stats, roles, size, leeway))
        level = np.log(size) - leeway * self._shrinkage(record)
        slots = self.baselines.slots(record.layout)[rows]

        # The rule works column by column, which is fastest if each column is contiguous.
        state = np.asfortranarray(self.baselines.table.take(slots, axis=0)[:, : BEFORE_LAST + 1])
        armed, young = state[:, SEEN] >= WARM_UP, None
        if not armed.all():
            young = _Young(*(one[~armed] for one in (rows, stats, roles, level, state[:, LEVEL])))
            self._warm_up(slots[~armed], level[~armed])
            rows, stats, roles, level, slots, state = (one[armed] for one in (rows, stats, roles, level, slots, state))
        least = self._least[roles]
        # A margin over 1 means that the value exceeds every one of its thresholds.
        margin = (level - state[:, PEAK]) / (OVER_PEAK * least)
        if is_any := (flagged := margin > 1).any():
            margin = np.minimum(margin, self._over_noise(level - state[:, LEVEL], state[:, SPREAD], roles))
            flagged = margin > 1
            was_noise = flagged & _is_noise(state[:, LEVEL], level - least, roles)
            margin[was_noise], state[was_noise, :SIZE] = 0, 0
            is_any = (margin > 1).any() and _matters(margin, roles)
            flagged = (margin > 1) & is_any
        expected = np.exp(state[:, LEVEL][flagged])
        allowance = self._allowance(record, state, level, flagged, roles) if is_any else 1.0
        self.baselines.table[slots, : BEFORE_LAST + 1] = _learn(state, level, flagged, least)
        if not is_any:
            return NOTHING
        # A gradient that has jumped is harmless while it is still under what the largest of its peers usually is.
        is_minor = (roles > WHOLE_GRADIENT) & (level < _top_of_peers(state[:, LEVEL], roles))
        harmful_rise = np.log(HARMFUL_RATIO * np.where(roles >= WHOLE_GRADIENT, allowance, 1))
        is_steep = (level - state[:, LEVEL] >= harmful_rise) & ~is_minor
        high = _High(rows[flagged], roles[flagged], np.exp(level[flagged]), expected, state[flagged, STREAK])
        severity: Severity | None = None if _harms(record, high, is_steep[flagged], allowance == np.inf) else "info"
        flags = Flags(high.rows, stats[flagged], expected, severity=severity)
        return flags if young is None else self._with_young(flags, high, young)

    def _over_noise(self, rise: np.ndarray, spread: np.ndarray, roles: np.ndarray) -> np.ndarray:
        """Return the margin of each rise: its ratio to the least rise that counts, given the series' spread.

        A fitted model's gradients swing by orders of magnitude with its loss, and so wide a spread would hide a fault.
        So a gradient is judged a second time, with the loss's rise and variance subtracted from its own.
        """
        least = self._least[roles]
        margin = rise / np.maximum(least, self.args.sigmas * spread)
        if not (is_loss := roles == LOSS).any():
            return margin
        own_rise = rise - max(rise[is_loss].item(), 0)
        own_spread = np.sqrt(np.maximum(spread**2 - spread[is_loss] ** 2, 0))
        own_margin = own_rise / np.maximum(OVER_LOSS * least, self.args.sigmas * own_spread)
        return np.where(roles >= WHOLE_GRADIENT, np.maximum(margin, own_margin), margin)

    def _allowance(
        self, record: StepRecord, state: np.ndarray, level: np.ndarray, flagged: np.ndarray, roles: np.ndarray
    ) -> float:
        """Return the factor by which this step's hard examples may have lifted the gradients."""
        if not (is_loss := roles == LOSS).any():
            return 1.0
        row = is_loss.argmax()
        loss, usual = np.exp([level[row], state[row, LEVEL]]).tolist()
        hard_examples: HardExamples = self.memory.hard_examples
        return hard_examples.allowance(record, loss, usual, flagged[row], state[row, STREAK])

    def _with_young(self, flags: Flags, high: _High, young: _Young) -> Flags:
        """Add the young series that have jumped with the flagged ones, since the spike may have begun there."""
        rise, joins = young.level - young.last, np.zeros(len(young.rows), bool)
        for family in ([ACTIVATION], range(WHOLE_GRADIENT, REDUCED + 1)):
            if len(jumps := np.log(high.size / high.usual)[np.isin(high.roles, family)]):
                joins |= np.isin(young.roles, family) & (rise > ALIKE * np.median(jumps))
        joins &= (young.last != 0) & (rise > self._least[young.roles])
        added = young.rows[joins], young.stats[joins], np.exp(young.last[joins])
        rows, stats, expected = map(np.concatenate, zip(flags[:3], added, strict=True))
        order = rows.argsort()
        return flags._replace(rows=rows[order], stats=stats[order], expected=expected[order])

    def _shrinkage(self, record: StepRecord) -> float:
        """Return `max(0, log(usual batch size / this batch size))`, estimated from the activations' element counts."""
        rows = record.layout.derive(_activation_rows)
        counts = record.values[:, records.NUMEL]
        rows = rows[(record.present[:, records.NUMEL] & (counts > 0))[rows]]
        slots = self.baselines.slots(record.layout)[rows]
        size = np.log(counts[rows] * record.layout.derive(_micro_steps_apart))
        usual = self.baselines.table[:, SIZE][slots]
        if (usual == size).all():
            return 0.0
        is_known = usual > 0
        self.baselines.table[slots, SIZE] = np.where(is_known, usual + LEVEL_RATE * (size - usual), size)
        return max(0.0, float(np.median((usual - size)[is_known]))) if is_known.any() else 0.0

    def _warm_up(self, slots: np.ndarray, level: np.ndarray) -> None:
        table = self.baselines.table
        table[slots, WINDOW + table[slots, SEEN].astype(int)] = level
        table[slots, LEVEL] = level
        table[slots, SEEN] += 1
        full = slots[table[slots, SEEN] == WARM_UP]
        if len(full):
            # Medians keep an outlier within the warm-up from setting the baseline.
            window = table[full, WINDOW:]
            middle = np.median(window, axis=1, keepdims=True)
            spread = 1.4826 * np.median(np.abs(window - middle), axis=1, keepdims=True)
            table[full, LEVEL] = np.median(window[:, WARM_UP // 2 :], axis=1)
            table[full, SPREAD] = spread[:, 0]
            peak = np.where(window <= middle + 4 * spread, window, middle).max(axis=1, keepdims=True)
            table[full[:, None], [PEAK, LAST, BEFORE_LAST]] = peak


def _matters(margin: np.ndarray, roles: np.ndarray) -> bool:
    """Return whether the step's high values are worth flagging.

    Among hundreds of gradients, some jump at every unusual batch, so their jump must be widespread or steep.
    """
    high, every = np.bincount(roles, margin > 1, REDUCED + 1), np.bincount(roles, minlength=REDUCED + 1)
    # An activation's gradient does no harm unless a weight's gradient jumps too.
    first = UNREDUCED if every[UNREDUCED:].any() else 0
    is_broad, is_steep = (2 * high > every)[first:].any(), margin[roles >= first].max() > ALONE
    return bool(high[: WHOLE_GRADIENT + 1].any() or is_broad or is_steep)


def _harms(record: StepRecord, high: _High, is_steep: np.ndarray, has_hard_example: bool) -> bool:
    """Return whether a step's high values deserve a warning."""
    rows, roles, _, _, steps = high
    is_loss, is_activation = roles == LOSS, roles == ACTIVATION
    is_steep = is_steep & ((steps <= SUDDEN) | is_loss | (roles == WHOLE_GRADIENT))
    loss_may_swing = has_hard_example or (record.evidence is not None and record.evidence.has_moving_targets)
    if loss_may_swing:
        is_steep &= is_activation & (record.values[rows, records.NUMEL] > 1)
    is_batch = np.array([records.is_batch(record.layout.series[row], record.pp_stage) for row in rows.tolist()])
    must_be_steady = is_batch | (is_loss & (not loss_may_swing))
    return bool((is_steep | (must_be_steady & (steps >= HARMFUL_STEPS))).any())


def _top_of_peers(usual: np.ndarray, roles: np.ndarray) -> np.ndarray:
    top = np.full(REDUCED + 1, -np.inf)
    np.maximum.at(top, roles, usual)
    return top[roles]


def _is_noise(usual: np.ndarray, level: np.ndarray, roles: np.ndarray) -> np.ndarray:
    """Mark the weight gradients and activations that were next to nothing beside their peers, and stay under them.

    An activation's gradient is small by nature, above all beside that of a loss that the model returns, which is 1.
    """
    peers, is_activation = _top_of_peers(usual, roles), roles == ACTIVATION
    if is_activation.any():  # Some healthy models have a few activations that dwarf all others.
        peers[is_activation] = np.median(usual[is_activation])
    return (is_activation | (roles >= UNREDUCED)) & (usual < peers + np.log(NOISE)) & (level < peers)


def _learn(state: np.ndarray, level: np.ndarray, flagged: np.ndarray, least: np.ndarray) -> np.ndarray:
    """Learn `level` in place. A flagged row only lengthens its streak."""
    _, usual, spread, peak, streak, _, last, before_last = state.T
    held = state[flagged]
    reach, variance = np.maximum(3 * spread, least / 2), spread * spread
    rise = np.minimum(np.maximum(level - usual, -reach), reach)
    usual += LEVEL_RATE * rise
    np.sqrt(variance + SPREAD_RATE * (rise * rise - variance), out=spread)
    # The peak lags by two values, so that a spike that builds up does not raise its own threshold.
    np.maximum(peak + PEAK_RATE * (usual - peak), before_last, out=peak)
    before_last[:], last[:], streak[:] = last, level, 0
    if len(held):
        held[:, BEFORE_LAST], held[:, LAST] = held[:, LAST], held[:, LEVEL]
        held[:, STREAK] += 1
        held[held[:, STREAK] >= LASTING, :SIZE] = 0
        state[flagged] = held
    return state


def _activation_rows(layout: Layout) -> np.ndarray:
    return np.flatnonzero(layout.mask(kinds.ACTV, kinds.ACTV_GRAD))


def _micro_steps_apart(layout: Layout) -> int:
    """Count the activations' micro steps. Where those are merged, the batch's rows still have their own."""
    return 1 + max((layout.series[row].micro_step or 0 for row in layout.derive(_activation_rows).tolist()), default=0)


def _watched(layout: Layout) -> tuple[np.ndarray, ...]:
    """Return the rows to check, and each one's role, leeway and statistic.

    The leeway is the row's exponent in the allowance for small batches.
    """
    masks = [layout.mask(kind) & layout.derive(floating_rows) for kind in _ROLE_OF_KIND]
    roles = np.select(masks, list(_ROLE_OF_KIND.values()), -1)
    for name, row in layout.scalar_rows.items():
        roles[row] = LOSS if name == records.LOSS else WHOLE_GRADIENT if name in records.NORMS else -1
    rows = np.flatnonzero(roles >= 0)
    # Under a mean loss, a smaller batch makes activation gradients larger and averages over the batch noisier.
    leeway = np.select([roles == ACTIVATION, roles == ACTIVATION_GRADIENT], [0.0, 1.0], 0.5)
    stats = np.where((roles == LOSS) | (roles == WHOLE_GRADIENT), records.MEAN, records.RMS)
    return rows, roles[rows], leeway[rows], stats[rows]
