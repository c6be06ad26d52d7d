"""This module defines the `state_reset` rule, which finds what a resume, a reload or a rebuilt optimizer has lost."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.diagnosis import LOSS_SERIES, DiagnosisRule, batch_rows, rates_of
from trainmon.detect.rule import Diagnosis, RuleMemory
from trainmon.schema import kinds, records
from trainmon.schema.evidence import Evidence
from trainmon.schema.findings import Severity
from trainmon.schema.loop import Key
from trainmon.schema.records import Layout, Series, StepRecord
from trainmon.utils.text import listed_with_count

SECOND_MOMENT = "exp_avg_sq"
# A weight was replaced if its norm or its sum moved by this share of its norm. A round trip through bf16 moves less.
REPLACED = 0.02
# A second moment decays by a few percent in a step at most, so one that falls to this share has been reset.
FORGOTTEN = 0.3
# A schedule that was rebuilt shows within this many steps of a resume, as one of the run's first this many rates.
RATES = 3
# A loss has jumped only if it is over its mean by this many times the RMS of its excess in the last steps.
OVER_NOISE, NOISE_STEPS = 5, 20
# These are the baseline's columns. ROUTINE marks a weight that the loop itself changes between steps, as by a clamp.
NORM, SUM, CHECKSUM, ROUTINE = range(4)
_EXPLAINS = ("spike", "update_ratio", "growth")


class StateReset(DiagnosisRule):
    """`StateReset` compares the weights, the optimizer's state and the rate with what the previous step left."""

    name = "state_reset"
    fits_other_ranks = False
    baseline_width = ROUTINE + 1
    advice: ClassVar = {
        "weights": "Check the loading: print what load_state_dict returns, since strict=False hides keys that do not "
        "match, such as those with a 'module.' prefix. Check that nothing initialises or replaces weights after it.",
        "moments": "Save optimizer.state_dict() with the weights, and load it after the optimizer is built.",
        "moments and schedule": "Save the state_dict() of the optimizer and of the scheduler with the weights, and "
        "load both after they are built.",
        "schedule": "Save scheduler.state_dict() with the weights, and load it after the scheduler is built.",
        "data": "Unless an epoch has just ended, save the sampler's or the generator's state, or skip the batches that "
        "were used.",
        "loss": "Check what is rebuilt at each launch and not saved with the weights: the vocabulary, the numbering of "
        "the labels, the inputs' normalisation, buffers.",
        "reloaded": "Unless a checkpoint was loaded or a layer reset on purpose, look for what assigns to these "
        "weights.",
        "rebuilt": "Unless a new phase begins here, build the optimizer once, outside the loop, and change its rate "
        "through param_groups.",
    }

    class Memory(RuleMemory):
        """The memory describes the run's first steps and its latest observed step."""

        step: int | None = None
        # The baselines hold the weights and the moments as this step left them.
        weights_step: int | None = None
        # They hold what the model had when the state was taken, which need not be what that step left.
        is_from_checkpoint: bool = False
        num_steps: int = 0
        optimizer_names: str = ""
        num_weights: int = 0
        states: int = 0
        rebuilds: int = 0
        first_rates: list[float] = Field(default_factory=list)
        rate: float = 0.0
        peak_rate: float = 0.0
        has_restarts: bool = False
        # The latest resume was at this step, and the rate before it was this.
        resume: tuple[int, float] | None = None
        first_batch: float | None = None
        has_epochs: bool = False
        first_loss: float | None = None
        loss: float | None = None
        squared_excess: float = 0.0

    def diagnose(self, record: StepRecord, evidence: Evidence) -> Diagnosis | None:
        if not evidence.updates:
            return None
        memory, rate = self.memory, max(rates_of(record), default=0.0)
        is_next, is_resumed = memory.weights_step == record.step - 1, evidence.is_first and memory.step is not None
        memory.resume = (record.step, memory.rate) if is_resumed else memory.resume
        # A layer that is inserted into the model gives its name to another.
        count = len(record.layout.derive(_weight_rows)[0])
        is_next = is_next and (is_resumed or (count == memory.num_weights and not memory.is_from_checkpoint))
        weights = [] if record.is_sentinel else self._replaced_weights(record, is_next, is_resumed)
        if not record.is_sentinel:
            memory.num_weights, memory.weights_step = count, record.step
        moments, schedule = self._lost_moments(record, evidence, is_next), self._restarted_schedule(record.step, rate)
        is_same_batch = self._is_first_batch(record, is_resumed)
        # A new phase has another optimizer, other trainable weights or a rate that the run has not had.
        is_same_phase = (evidence.optimizer_names, evidence.states) == (memory.optimizer_names, memory.states)
        is_same_phase &= not evidence.has_other_states
        is_same_phase &= not memory.rate or 0.5 < rate / memory.rate < 2 or self._is_a_first_rate(rate)
        if is_resumed:
            found = self._at_resume(record, weights, moments, schedule, is_same_phase)
            if found is None and is_same_batch:
                message = "After the resume, the data begins again with the run's first batch."
                found = Diagnosis(
                    "data", record.layout.series[record.layout.derive(batch_rows)[0]], message, record.step, "info"
                )
        else:
            found = self._within_attempt(record, evidence, weights, moments, is_same_phase) or schedule
        memory.is_from_checkpoint = False
        self._remember(record, evidence, rate)
        return found

    def note_checkpoint(self, record: StepRecord) -> None:
        rows, _ = record.layout.derive(_weight_rows)
        moments, slots = record.layout.rows_by_kind.get(SECOND_MOMENT, rows[:0]), self.baselines.slots(record.layout)
        self.baselines.table[slots[rows], :ROUTINE] = _fingerprints(record, rows)
        self.baselines.table[slots[moments], NORM] = record.values[moments, records.NORM]
        memory = self.memory
        memory.weights_step, memory.num_weights, memory.is_from_checkpoint = record.step, len(rows), True

    def _at_resume(
        self,
        record: StepRecord,
        weights: list[Key],
        moments: list[Key],
        schedule: Diagnosis | None,
        is_same_phase: bool,
    ) -> Diagnosis | None:
        memory, loss = self.memory, record.scalar(records.LOSS)
        sentences = [f"The resume lost the optimizer's state for {_names(moments)}."] if moments else []
        sentences += [schedule.message] if schedule else []
        severity: Severity = "warning" if is_same_phase else "info"
        went = (
            f"The loss went from {memory.loss:.4g} to {loss:.4g}."
            if loss is not None and memory.loss is not None
            else ""
        )
        has_jumped = went and (loss or 0) > memory.loss + OVER_NOISE * math.sqrt(memory.squared_excess)
        is_most = 2 * len(weights) > len(record.layout.rows_by_kind.get(kinds.PARAM_UPDATED, ()))
        if weights and is_most and memory.is_from_checkpoint and went and not (has_jumped or sentences):
            severity, sentences = "info", ["Averaged weights may have been swapped in when the state was taken."]
        if weights:
            message = " ".join(
                [f"After the resume, the weights are not those that were saved: {_names(weights)}.", went, *sentences]
            )
            return Diagnosis(
                "weights", Series(kinds.PARAM_ORIGIN, *weights[0]), message.strip(), record.step, severity, _EXPLAINS
            )
        is_back = (
            has_jumped
            and memory.first_loss > 2 * memory.loss > 0
            and (loss or 0) > (memory.first_loss + memory.loss) / 2
        )
        if is_back and kinds.PARAM_ORIGIN not in record.layout.rows_by_kind:
            message = " ".join([f"After the resume, the loss is back near its start. {went}", *sentences])
            return Diagnosis("weights", LOSS_SERIES, message, record.step, severity, _EXPLAINS)
        if moments:
            cause = "moments and schedule" if schedule else "moments"
            return Diagnosis(
                cause, Series(kinds.UPDATE, *moments[0]), " ".join(sentences), record.step, severity, _EXPLAINS
            )
        # A loss that has come far jumps many times over at any hard batch, so the jump is held against that way too.
        if (
            has_jumped
            and not (schedule or (record.evidence and record.evidence.has_moving_targets))
            and memory.loss > 0
            and (loss or 0) > memory.loss + max(memory.loss / 2, (memory.first_loss - memory.loss) / 4)
        ):
            message = f"After the resume, the loss is far higher, although no weight was seen to differ. {went}"
            severity = severity if (loss or 0) > memory.first_loss > 2 * memory.loss else "info"
            return Diagnosis("loss", LOSS_SERIES, message, record.step, severity, _EXPLAINS)
        return schedule

    def _within_attempt(
        self, record: StepRecord, evidence: Evidence, weights: list[Key], moments: list[Key], is_same_phase: bool
    ) -> Diagnosis | None:
        if len(weights) > 1:
            message = f"Between two steps, something other than the optimizer replaced {_names(weights)}."
            return Diagnosis(
                "reloaded", Series(kinds.PARAM_ORIGIN, *weights[0]), message, record.step, "info", ("spike",)
            )
        if moments:
            self.memory.rebuilds += is_same_phase
            is_habit = self.memory.rebuilds > 1
            message = f"The optimizer's state for {_names(moments)} began anew{' again and again' if is_habit else ''}."
            series = Series(kinds.UPDATE, *moments[0])
            return Diagnosis("rebuilt", series, message, record.step, "warning" if is_habit else "info", _EXPLAINS)
        # The monitor's own state may not have been saved, but a run that begins past step 0 has had an optimizer.
        if evidence.is_first and record.step and evidence.new_states and len(evidence.new_states) == evidence.states:
            message = f"The run goes on from step {record.step:,}, but the optimizer has no state from earlier steps."
            return Diagnosis(
                "moments", Series(kinds.UPDATE, *evidence.new_states[0]), message, record.step, "info", _EXPLAINS
            )
        return None

    def _replaced_weights(self, record: StepRecord, is_next: bool, is_resumed: bool) -> list[Key]:
        """Return the weights that differ from what the previous step left, if any of them differs by much."""
        before, after = record.layout.derive(_weight_rows)
        slots = self.baselines.slots(record.layout)[before]
        left, now = self.baselines.table[slots], _fingerprints(record, before)
        differs = (left[:, CHECKSUM] != now[:, CHECKSUM]) & (left[:, NORM] > 0) & (left[:, ROUTINE] == 0) & is_next
        if not (is_resumed or differs.any()):
            self.baselines.table[slots, :ROUTINE] = _fingerprints(record, after)
            return []
        moved = np.abs(now[:, :CHECKSUM] - left[:, :CHECKSUM]).max(axis=1, initial=0)
        is_far = differs & (moved > REPLACED * left[:, NORM])
        if is_resumed and is_next and not left[:, NORM].any() and self.memory.num_weights:
            # Every weight has a new name, which is why `strict=False` would have loaded none.
            differs = is_far = ~np.isin(now[:, CHECKSUM], self.baselines.table[:, CHECKSUM])
        self.baselines.table[slots, :ROUTINE] = _fingerprints(record, after)
        if not is_resumed:
            self.baselines.table[slots[differs], ROUTINE] = not is_far.any() or self.memory.num_steps < 5
        has_come_back = is_far.any() and (is_resumed or self.memory.num_steps >= 5)
        keys = [record.layout.series[row][1:3] for row in before[differs].tolist()] if has_come_back else []
        # A teacher or a target network, which no optimizer holds, is meant to be overwritten.
        return [key for key in keys if is_resumed or record.loop is None or key in record.loop.groups.numbers]

    def _lost_moments(self, record: StepRecord, evidence: Evidence, is_next: bool) -> list[Key]:
        rows = record.layout.rows_by_kind.get(SECOND_MOMENT, np.empty(0, int))
        slots, size = self.baselines.slots(record.layout)[rows], record.values[rows, records.NORM]
        has_fallen = size < FORGOTTEN * self.baselines.table[slots, NORM]
        self.baselines.table[slots, NORM] = size
        # The first gradient of a weight makes new state too, but then the optimizer holds more states than before.
        if self.memory.states and len(evidence.new_states) > max(0, evidence.states - self.memory.states):
            return evidence.new_states
        is_lost = is_next and 2 * has_fallen.sum() > len(rows)
        return [record.layout.series[row][1:3] for row in rows[has_fallen].tolist()] if is_lost else []

    def _is_a_first_rate(self, rate: float) -> bool:
        return any(math.isclose(rate, first, rel_tol=1e-6) for first in self.memory.first_rates)

    def _restarted_schedule(self, step: int, rate: float) -> Diagnosis | None:
        memory = self.memory
        if (
            memory.num_steps <= 2 * RATES
            or math.isclose(rate, memory.rate, rel_tol=0.05)
            or not self._is_a_first_rate(rate)
        ):
            return None
        if memory.resume is None or step >= memory.resume[0] + RATES:
            memory.has_restarts = True
        if memory.has_restarts:
            return None
        (since, before), memory.resume = memory.resume, None
        message = (
            f"After the resume, the learning rate went from {before:.3g} back to {rate:.3g}, as at the run's start."
        )
        # A first warm restart looks the same if the checkpoint was saved at the bottom of the cosine.
        severity: Severity = "info" if before < 0.02 * memory.peak_rate else "warning"
        return Diagnosis("schedule", Series(kinds.SCALARS, "lr_0"), message, since, severity, _EXPLAINS)

    def _is_first_batch(self, record: StepRecord, is_resumed: bool) -> bool:
        """Return whether the run's first batch has come again, for the first time."""
        memory, rows = self.memory, record.layout.derive(batch_rows)
        checksum = float(record.values[rows, records.CHECKSUM].sum()) if len(rows) else None
        if memory.step is None:
            memory.first_batch = checksum
            return False
        is_back = checksum is not None and checksum == memory.first_batch and not memory.has_epochs
        memory.has_epochs |= is_back and not is_resumed
        return is_back

    def _remember(self, record: StepRecord, evidence: Evidence, rate: float) -> None:
        memory, loss = self.memory, record.scalar(records.LOSS)
        memory.step, memory.num_steps = record.step, memory.num_steps + 1
        memory.optimizer_names, memory.states = evidence.optimizer_names, evidence.states
        memory.rate, memory.peak_rate = rate, max(memory.peak_rate, rate)
        memory.first_rates += [rate] if memory.num_steps <= RATES else []
        if loss is not None and math.isfinite(loss):
            memory.first_loss = loss if memory.first_loss is None else memory.first_loss
            excess = 0.0 if memory.loss is None else max(0.0, loss - memory.loss)
            memory.squared_excess += (excess * excess - memory.squared_excess) / min(memory.num_steps, NOISE_STEPS)
            memory.loss = loss if memory.loss is None else 0.8 * memory.loss + 0.2 * loss


def _weight_rows(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Return each weight's rows before and after the update. A frozen weight has only the first, which is both."""
    before = np.flatnonzero(layout.mask(kinds.PARAM_ORIGIN))
    after = layout.rows_like(before, kinds.PARAM_UPDATED)
    return before, np.where(after < 0, before, after)


def _fingerprints(record: StepRecord, rows: np.ndarray) -> np.ndarray:
    values = record.values.take(rows, axis=0)
    found = values.take([records.NORM, records.MEAN, records.CHECKSUM], axis=1)
    found[:, SUM] *= values[:, records.NUMEL]
    return found


def _names(keys: Sequence[Key]) -> str:
    return listed_with_count([name for name, _ in keys])
