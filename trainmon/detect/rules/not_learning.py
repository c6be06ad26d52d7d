"""This module defines the `not_learning` rule, which finds a run that cannot learn, or that has learnt nothing."""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.diagnosis import (
    LOSS_SERIES,
    SLOW_SYMPTOMS,
    SYMPTOMS,
    DiagnosisRule,
    batch_rows,
    float_batch_rows,
    rates_of,
)
from trainmon.detect.rule import Diagnosis, RuleMemory
from trainmon.detect.rules.progress import BLOCKS, Block, has_skill, mean_of, median_update
from trainmon.schema import kinds, records
from trainmon.schema.evidence import CROSS_ENTROPY, IGNORED, Criterion, Evidence
from trainmon.schema.findings import Severity
from trainmon.schema.records import Series, StepRecord
from trainmon.schema.validation import Positive, Settings

# Gradients are nil after this many steps at zero, or under this share of a loss that does not change.
NIL_STEPS, NIL_SHARE = 10, 1e-5
# A loss is flat if it falls by less than this share over the window. It has learnt once it falls by the second.
FLAT, LEARNT = 0.03, 0.15
# Once the loss has risen by this many of its standard deviations, what the model could do before no longer counts.
JUMP = 1.2
# Healthy updates are about 1e-3 of their weights.
SMALL_UPDATE, LARGE_UPDATE = 1e-4, 0.3
# Weights have decayed once their norm is under this share of its start.
DECAYED = 0.5
# An output is constant if it varies over the batch by less than this share of its size.
CONSTANT = 0.02
# A loss that rests at the labels' entropy gives a warning only after this many windows.
PRIOR_WAIT = 3
# A regression's chance level differs from batch to batch, so it is averaged over about this many.
CHANCE_SAMPLES = 32
# Without an optimizer's step, this many backward passes are more than most loops accumulate.
MANY_BACKWARDS = 50
_GRAD_NORM = Series(kinds.SCALARS, records.GRAD_NORM)
_OF_NOTHING = (*SYMPTOMS, "no_gradient", "stale_gradient")


class NotLearning(DiagnosisRule):
    """`NotLearning` flags a run with nothing to train, no labels, no gradients, or a loss that stays at chance."""

    name = "not_learning"
    follows = (
        *("not_in_optimizer", "no_gradient", "stale_gradient", "stuck_weights", "vanishing", "dead_units"),
        *("update_ratio", "growth", "loss_scale", "non_finite"),
    )
    advice: ClassVar = {
        "nothing trainable": "Check what freezes the weights: set requires_grad=True on those that are to learn, and "
        "build the optimizer from them. An adapter may have been loaded for inference, or its targets match nothing.",
        "no step": "Call optimizer.step() after the backward, and check the condition under which the loop calls it. "
        "If the backward itself updates the weights, as with LOMO, call the monitor's step() after it.",
        "no labels": "Look at the labels of a batch: masking the prompt or the padding, or truncating the sequence, "
        "has left only the ignore_index (-100).",
        "nil": "Check that the loss can prefer anything: rewards that differ within a group, chosen and rejected "
        "answers that still differ after truncation, labels or a mask that leave some term.",
        "dead output": "Look for a ReLU, a clamp or a saturated activation at the model's end or on every path to it. "
        "Leave the last layer linear, and lower the learning rate if the output died in training.",
        "decay": "Lower the weight decay, or the penalty on the weights.",
        "other terms": "Check the balance of the loss's terms: a KL term or a penalty that is summed beside a mean "
        "outweighs it. Reduce all terms alike.",
        "small updates": "Raise the learning rate, and check its schedule and the limit of the clipping.",
        "large updates": "Lower the learning rate, or warm it up.",
        "run down": "Check the schedule: it may be stepped at each batch and count epochs, or have too few steps in "
        "all.",
        "input scale": "Normalise the inputs to about unit scale.",
        "frozen": "Check that the layers that have to learn, such as a new head, require grad and are in the "
        "optimizer.",
        "labels": "Check that each input still has its own label: shuffling or sorting only one of them, or a reshape "
        "that mixes the batch's rows, separates them. Then try to overfit one batch, also at a lower learning rate.",
        "flat": "If this loss is meant to fall, try to overfit one batch, and check the learning rate.",
    }

    class Args(Settings):
        """The loss must stay flat for `steps` steps after the warm-up."""

        steps: Positive = 100

    class Memory(RuleMemory):
        """The memory holds the latest blocks, the extremes so far, and the findings that may yet pass."""

        blocks: list[Block] = Field(default_factory=list)
        # This block has only skills. They are from before the window, and from after the loss last jumped.
        earlier: Block = Field(default_factory=Block)
        first_loss: float | None = None
        last_loss: float = math.nan
        has_learnt: bool = False
        peak_rate: float = 0.0
        peak_update: float = 0.0
        first_weights: float | None = None
        # A recent full step had this norm of the weights, and this median ratio of an update to its weight.
        weights: float = 0.0
        update: float | None = None
        has_other_terms: bool = False
        is_output_dead: bool = False
        chance: float | None = None
        num_chances: int = 0
        has_had_labels: bool = False
        has_had_gradients: bool = False
        # A streak of nil gradients has this first step and length.
        nil: tuple[int, int] = 0, 0
        # A plateau has been reported with this cause, at this loss and at this step.
        plateau: tuple[str, float, int] | None = None

    def subject(self, record: StepRecord) -> StepRecord | None:
        # A loss that is logged late, or in a step that is not observed, comes without evidence.
        found = self._cannot_learn(record, record.evidence) if record.evidence else None
        found = found or self._follow_loss(record)
        return self.subject_of(found, record.step, record) if found else None

    def is_suspicious(self, record: StepRecord) -> bool:
        """Ask for full steps just before a plateau is judged, since they show its cause."""
        blocks = self.memory.blocks
        is_due = len(blocks) == BLOCKS and len(blocks[-1].losses) == len(blocks[0].losses) // 2
        is_flat = is_due and self.memory.plateau is None and blocks[-2].loss > (1 - FLAT) * blocks[1].loss
        return is_flat and not self._has_skill(blocks)

    def _has_skill(self, blocks: list[Block]) -> bool | None:
        return has_skill([self.memory.earlier, *blocks]) or has_skill(blocks)

    def _cannot_learn(self, record: StepRecord, evidence: Evidence) -> Diagnosis | None:
        step, memory = record.step, self.memory
        if evidence.updates and evidence.weights and not evidence.trainable:
            message = f"None of the model's {evidence.weights:,} weights both requires grad and is in an optimizer."
            return Diagnosis("nothing trainable", LOSS_SERIES, message, step, "critical", _OF_NOTHING)
        if evidence.is_first and evidence.optimizers and not evidence.updates and evidence.backwards >= MANY_BACKWARDS:
            message = f"The loop ran {evidence.backwards:,} backward passes, and the optimizer never stepped."
            return Diagnosis("no step", LOSS_SERIES, message, step, "warning" if evidence.has_discarded else "info")
        counted = [one for one in evidence.criteria if one.labels is not None]
        counted = counted or _given_labels(record)
        if counted and not any(one.labels for one in counted):
            is_nan = math.isnan(record.scalar(records.LOSS) or 0)
            # One batch without labels does no harm among batches that have some, unless it makes the loss NaN.
            if is_nan or not memory.has_had_labels:
                message = f"All {counted[0].rows:,} labels of this step's batch are ignored, so the loss has no term."
                explains = (*_OF_NOTHING, "non_finite")
                return Diagnosis("no labels", LOSS_SERIES, message, step, "critical" if is_nan else "warning", explains)
        memory.has_had_labels |= any(one.labels for one in counted) or memory.has_had_gradients
        memory.is_output_dead = memory.is_output_dead if evidence.output_spread is None else not evidence.output_spread
        memory.has_other_terms = evidence.has_other_terms if evidence.has_graph else memory.has_other_terms
        is_sampled = evidence.has_graph or memory.first_weights is None or record.scalar(records.FULL_STEP)
        if is_sampled and not record.is_sentinel:
            memory.weights, memory.update = _weight_norm(record), median_update(record)
            memory.first_weights = memory.weights if memory.first_weights is None else memory.first_weights
        return self._follow_gradients(record)

    def _follow_gradients(self, record: StepRecord) -> Diagnosis | None:
        memory, norm, loss = self.memory, _gradient_norm(record), record.scalar(records.LOSS)
        if norm is None or record.scalar(records.SKIPPED):
            return None
        is_noise = (
            loss is not None and norm < NIL_SHARE * abs(loss) and math.isclose(loss, memory.last_loss, rel_tol=1e-5)
        )
        since, length = memory.nil
        if norm == 0 or (is_noise and not memory.has_had_gradients):
            memory.nil = since, length = (since if length else record.step - (norm > 0)), length + 1
            if length < NIL_STEPS:
                return None
            what = "exactly zero" if norm == 0 else "no more than rounding noise"
            message = f"All gradients are {what} at every step" + (
                "." if loss is None else f", and the loss is {loss:.4g}."
            )
            if memory.is_output_dead:
                message += " The model's output is the same for every input."
                return Diagnosis("dead output", _GRAD_NORM, message, since, explains=SYMPTOMS)
            # A hinge loss that is met, or a task that is solved, rightly leaves no gradient.
            if memory.has_had_gradients:
                return Diagnosis("nil", _GRAD_NORM, message, since, "info", SLOW_SYMPTOMS)
            return Diagnosis("nil", _GRAD_NORM, message, since, explains=SYMPTOMS)
        memory.nil, had_gradients = (0, 0), memory.has_had_gradients
        memory.has_had_gradients |= norm > NIL_SHARE * abs(loss or 0)
        if length >= NIL_STEPS and not had_gradients:
            return Diagnosis("nil", _GRAD_NORM, f"Gradients came at step {record.step}.", since, has_passed=True)
        return None

    def _follow_loss(self, record: StepRecord) -> Diagnosis | None:
        memory, evidence, loss = self.memory, record.evidence, record.scalar(records.LOSS)
        rate = max(rates_of(record), default=0.0)
        if rate > 1.001 * memory.peak_rate and memory.plateau is None:  # The window begins after the warm-up.
            memory.blocks.clear()
        memory.peak_rate = max(memory.peak_rate, rate)
        if loss is None or not math.isfinite(loss) or (evidence and evidence.has_objectives):
            return None
        memory.last_loss, memory.first_loss = loss, loss if memory.first_loss is None else memory.first_loss
        chance = evidence.criteria[0].chance if evidence and evidence.criteria else None
        if chance is not None and math.isfinite(chance):
            memory.num_chances = min(memory.num_chances + 1, CHANCE_SAMPLES)
            memory.chance = (memory.chance or 0) + (chance - (memory.chance or 0)) / memory.num_chances
        size = -(-self.args.steps // BLOCKS)
        if not memory.blocks or len(memory.blocks[-1].losses) >= size:
            memory.blocks = [*memory.blocks[1 - BLOCKS :], Block()]
        memory.blocks[-1].add(loss, record, evidence)
        if len(memory.blocks[-1].losses) < size:
            return None
        memory.peak_update = max([memory.peak_update, *memory.blocks[-1].updates])
        return self._judge_window(record, rate) if len(memory.blocks) == BLOCKS else None

    def _judge_window(self, record: StepRecord, rate: float) -> Diagnosis | None:
        memory = self.memory
        blocks, steps = memory.blocks, self.args.steps
        earlier, level = mean_of(blocks[1:3], "losses") or 0, mean_of(blocks[3:], "losses") or 0
        memory.earlier.take_skills(blocks[0])
        if level > blocks[0].loss + JUMP * np.std(blocks[0].losses):
            memory.earlier = Block()
        skill, spread = self._has_skill(blocks[1:]), mean_of(blocks[1:], "spreads")
        if memory.plateau is not None:
            cause, stuck_at, since = memory.plateau
            if blocks[-1].loss < (1 - (FLAT if skill else LEARNT)) * stuck_at and skill is not False:
                memory.plateau, message = None, f"The loss had begun to fall by step {record.step}."
                return Diagnosis(cause, LOSS_SERIES, message, record.step, has_passed=True)
            steps += record.step - since
        memory.has_learnt |= level < (1 - LEARNT) * memory.first_loss
        is_constant = spread is not None and spread < CONSTANT
        if skill or min(block.loss for block in blocks) <= 0 or level < (1 - FLAT) * earlier:
            return None
        if skill is None and (
            memory.has_learnt or not memory.has_had_gradients or abs(level / blocks[0].loss - 1) > FLAT
        ):
            return None
        # A critic's loss says nothing of progress. An autoencoder's, beside its prior, does if it rests at chance.
        is_moving = record.evidence is not None and record.evidence.has_moving_targets
        if is_moving and not (skill is False and 0.3 * (memory.chance or 0) < level < 1.5 * (memory.chance or 0)):
            return None
        sentences = [f"The loss has stayed at about {level:.4g} for {steps:,} steps"]
        sentences[0] += (
            f", where chance is {memory.chance:.4g}." if memory.chance else f", and began at {memory.first_loss:.4g}."
        )
        if is_constant:
            sentences.append("The model's output hardly depends on its input.")
        elif skill is False:
            sentences.append("The predictions fit other rows' targets as well as their own.")
        cause, fact = self._likeliest_cause(record, rate)
        cause = "flat" if skill is None and cause == "labels" else cause
        memory.plateau = memory.plateau or (cause, level, record.step)
        # A model first learns how common each label is, and often rests there for a while.
        knows_prior = level < (1 - LEARNT) * min(memory.first_loss, memory.chance or 0) and not is_constant
        is_early = knows_prior and steps < PRIOR_WAIT * self.args.steps
        severity: Severity = "info" if skill is None or is_moving or is_early else "warning"
        cause = memory.plateau[0]
        return Diagnosis(
            cause, LOSS_SERIES, " ".join([*sentences, fact]).strip(), record.step, severity, chance=memory.chance
        )

    def _likeliest_cause(self, record: StepRecord, rate: float) -> tuple[str, str]:
        memory, evidence, update = self.memory, record.evidence, mean_of(self.memory.blocks, "updates")
        update = memory.update if update is None else update
        share = evidence.trainable / evidence.weights if evidence and evidence.weights else 1.0
        facts = f"The learning rate is {rate:.3g}" + (
            f", and an update is {update:.2g} of its weight." if update else "."
        )
        facts += f" Of the weights, {share:.2%} are trainable." if share < 1 else ""
        sizes = record.values[record.layout.derive(float_batch_rows), records.RMS]
        if len(sizes) and (sizes.max() > 30 or sizes.max() < 0.01):
            return "input scale", f"The inputs have an RMS of {sizes.max():.3g}."
        if memory.peak_update < SMALL_UPDATE if update is not None else 0 < memory.peak_rate < 1e-6:
            return "small updates", facts
        if rate < 0.01 * memory.peak_rate and (update or 0) < SMALL_UPDATE:
            return "run down", f"{facts} The rate was {memory.peak_rate:.3g} at its peak."
        if memory.peak_update > LARGE_UPDATE:
            return "large updates", f"{facts} Updates have reached {memory.peak_update:.2g} of their weights."
        if 0 < (weights := memory.weights) < DECAYED * (memory.first_weights or 0):
            return "decay", f"The norm of the weights has shrunk from {memory.first_weights:.3g} to {weights:.3g}."
        return (
            "frozen" if share < 0.05 else "other terms" if memory.has_other_terms and memory.chance else "labels",
            facts,
        )


def _given_labels(record: StepRecord) -> list[Criterion]:
    """Describe the `labels` that the model was given if all are ignored, since a fused loss shows no criterion."""
    rows = [
        row for row in record.layout.derive(batch_rows).tolist() if record.layout.series[row].name.endswith("labels")
    ]
    if not rows or (record.values[rows, records.MAX] != IGNORED).any():
        return []
    return [Criterion(CROSS_ENTROPY, labels=0, rows=int(record.values[rows[0], records.NUMEL]))]


def _weight_norm(record: StepRecord) -> float:
    return float(np.linalg.norm(record.values[record.layout.mask(kinds.PARAM_UPDATED), records.NORM]))


def _gradient_norm(record: StepRecord) -> float | None:
    """Return the norm of the gradients before clipping, or of this rank's own where that is not known."""
    if (norm := record.scalar(records.GRAD_NORM)) is not None:
        return norm
    rows = record.layout.rows_by_kind.get(kinds.GRAD_UNREDUCED)
    return None if rows is None else float(np.linalg.norm(record.values[rows, records.NORM]))
