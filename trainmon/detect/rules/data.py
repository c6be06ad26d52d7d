"""This module defines the rules on the data, such as `input_scale` and `leaked_labels`."""

import math
from typing import ClassVar

from pydantic import Field

from trainmon.detect.diagnosis import LOSS_SERIES, SLOW_SYMPTOMS, SYMPTOMS, DiagnosisRule, float_batch_rows
from trainmon.detect.rule import Diagnosis, RuleMemory
from trainmon.schema import kinds, records
from trainmon.schema.evidence import REGRESSION, SAMPLED_ROWS, Evidence
from trainmon.schema.records import Series, StepRecord

# Inputs are far from unit scale over this RMS, and a first loss is far above chance over this factor.
LARGE_INPUT, ABOVE_CHANCE = 10, 2
# A loss is almost nothing under this share of its chance level, and is suspect if it gets there within these steps.
ALMOST_NOTHING, EARLY_STEPS = 0.01, 1000
# It must be that low for this many sampled labels in a row, since a sound model often gets a small batch all right.
LEAK_LABELS = 5 * SAMPLED_ROWS
# A loss over this chance level is a language model's, which cannot get as low, and takes more passes to learn by heart.
MANY_CLASSES, ALMOST_NOTHING_OF_MANY, PASSES_OF_MANY = math.log(50), 0.05, 5
# Inputs have shifted if their spread is outside training's range by this factor, or their mean by this many spreads.
OTHER_SPREAD, OTHER_MEAN = 1.5, 0.5
# Of the last SAMPLES sampled batches, most must hold one label each. Twice as many show a label that is constant.
SAMPLES = 12


class InputScale(DiagnosisRule):
    """`InputScale` remarks on inputs far from unit scale, if the first loss is far above chance."""

    name = "input_scale"
    severity = "info"
    needs = (kinds.BATCH,)
    advice: ClassVar = {"": "Normalise the inputs to about zero mean and unit variance, such as pixels from 0 to 255."}

    def diagnose(self, record: StepRecord, evidence: Evidence) -> Diagnosis | None:
        rows = record.layout.derive(float_batch_rows)
        if record.step or not (len(rows) and evidence.criteria):
            return None
        row, criterion = rows[record.values[rows, records.RMS].argmax()], evidence.criteria[0]
        loss, chance, size = criterion.matched, criterion.chance, record.values[row, records.RMS]
        if loss is None or not chance or not size > LARGE_INPUT or loss <= ABOVE_CHANCE * chance:
            return None
        low, high = record.values[row, [records.MIN, records.MAX]]
        message = f"The inputs range from {low:.3g} to {high:.3g}, "
        message += f"and the first loss is {loss:.3g}, where chance is {chance:.3g}."
        return Diagnosis("", record.layout.series[row], message, 0, "info", (*SYMPTOMS, "non_finite"))


class InputShift(DiagnosisRule):
    """`InputShift` remarks on inputs whose scale in an evaluation, or after a resume, is unlike that in training."""

    name = "input_shift"
    severity = "info"
    needs = (kinds.BATCH,)
    advice: ClassVar = {
        "evaluation": "Give the evaluation's data the same scaling and normalisation as the training data.",
        "resume": "Save the normalisation's statistics with the checkpoint, and apply the same preprocessing after a "
        "resume.",
    }

    class Memory(RuleMemory):
        """The model's first floating-point input has had means and standard deviations within these ranges."""

        name: str | None = None
        batches: int = 0
        means: tuple[float, float] = math.inf, -math.inf
        spreads: tuple[float, float] = math.inf, -math.inf

    def diagnose(self, record: StepRecord, evidence: Evidence) -> Diagnosis | None:
        memory, found = self.memory, None
        for row in record.layout.derive(float_batch_rows)[:1].tolist():
            name, (mean, spread) = (
                record.layout.series[row].name,
                record.values[row, [records.MEAN, records.STD]].tolist(),
            )
            if evidence.is_first and (change := self._describe(name, mean, spread)):
                message = f"After the resume, {change}"
                found = Diagnosis("resume", record.layout.series[row], message, record.step, "info", SYMPTOMS)
            if memory.name in (None, name) and math.isfinite(spread):
                memory.name, memory.batches = name, memory.batches + 1
                memory.means = min(memory.means[0], mean), max(memory.means[1], mean)
                memory.spreads = min(memory.spreads[0], spread), max(memory.spreads[1], spread)
        return found

    def diagnose_evaluation(self, step: int, evidence: Evidence) -> Diagnosis | None:
        for name, mean, spread in evidence.evaluation_inputs:
            if change := self._describe(name, mean, spread):
                return Diagnosis("evaluation", Series(kinds.BATCH, name), f"In an evaluation, {change}", step, "info")
        return None

    def _describe(self, name: str, mean: float, spread: float) -> str:
        """Say how an input differs from those of training, or return "" if it does not. A dummy input is constant."""
        memory = self.memory
        (lowest, highest), (narrowest, widest) = memory.means, memory.spreads
        if name != memory.name or memory.batches < SAMPLES or not 0 < spread < math.inf:
            return ""
        is_spread_alike = narrowest / OTHER_SPREAD < spread < widest * OTHER_SPREAD
        if is_spread_alike and lowest - OTHER_MEAN * widest < mean < highest + OTHER_MEAN * widest:
            return ""
        return (
            f"the inputs have mean {mean:.3g} and standard deviation {spread:.3g}, where training has had means of "
            f"{lowest:.3g} to {highest:.3g} and standard deviations of {narrowest:.3g} to {widest:.3g}."
        )


class LeakedLabels(DiagnosisRule):
    """`LeakedLabels` remarks on a loss that soon falls from chance to almost nothing, on data that is not repeated."""

    name = "leaked_labels"
    severity = "info"
    advice: ClassVar = {
        "": "Check that the inputs do not hold the answer: a missing causal mask, labels that are not shifted by one, "
        "or the target among the features. Else compare with the loss on held-out data."
    }

    class Memory(RuleMemory):
        """`is_possible` is false once the run has begun below chance. `passes` counts the loader's finished passes.

        `streak` holds the step since which the loss has been almost nothing, and the labels sampled since then.
        """

        is_possible: bool | None = None
        passes: int = 0
        drawn: int = 0
        streak: tuple[int, int] = 0, 0

    def is_suspicious(self, record: StepRecord) -> bool:
        is_under_way = SAMPLED_ROWS <= self.memory.streak[1] < LEAK_LABELS
        return bool(self.memory.is_possible) and is_under_way and record.step < EARLY_STEPS

    def diagnose(self, record: StepRecord, evidence: Evidence) -> Diagnosis | None:
        memory = self.memory
        if evidence.loader is not None:
            memory.passes += evidence.loader.drawn < memory.drawn
            memory.drawn = evidence.loader.drawn
        one = evidence.criteria[0] if len(evidence.criteria) == 1 and not evidence.has_objectives else None
        if one is None or one.matched is None or not one.chance or one.name == REGRESSION or record.step > EARLY_STEPS:
            return None
        memory.is_possible = one.matched > one.chance / 2 if memory.is_possible is None else memory.is_possible
        since, length = memory.streak
        share, passes = (ALMOST_NOTHING_OF_MANY, PASSES_OF_MANY) if one.chance > MANY_CLASSES else (ALMOST_NOTHING, 1)
        streak = since if length else record.step, length + min(one.labels or one.rows, SAMPLED_ROWS)
        memory.streak = streak if one.matched < share * one.chance else (0, 0)
        if not memory.is_possible or memory.passes >= passes or memory.streak[1] < LEAK_LABELS:
            return None
        message = (
            f"The loss fell from its chance level of {one.chance:.3g} to {one.matched:.2g} within {since + 1:,} steps."
        )
        return Diagnosis("", LOSS_SERIES, message, since, "info", SLOW_SYMPTOMS, chance=one.chance)


class UniformLabels(DiagnosisRule):
    """`UniformLabels` remarks on batches that each hold one label."""

    name = "uniform_labels"
    severity = "info"
    advice: ClassVar = {
        "sorted": "Shuffle the training data: it seems to be sorted by label.",
        "constant": "Look at the labels of a batch: a cast to integers, a division or a wrong column may have made "
        "them all alike. If the data is sorted by label, shuffle it.",
    }

    class Memory(RuleMemory):
        """`labels` holds the one label of each of the latest sampled batches, or None for a batch with several."""

        labels: list[float | None] = Field(default_factory=list)
        first_step: int | None = None
        is_sorted: bool = False
        # This label was found constant. It is merely common if others have since come between two batches of it.
        constant: float | None = None
        common: float | None = None

    def diagnose(self, record: StepRecord, evidence: Evidence) -> Diagnosis | None:
        if len(evidence.criteria) != 1 or evidence.has_objectives or evidence.criteria[0].name == REGRESSION:
            return None
        memory = self.memory
        memory.labels = [*memory.labels[1 - 2 * SAMPLES :], evidence.criteria[0].only_label]
        pure = [label for label in memory.labels if label is not None]
        memory.first_step = None if not pure else record.step if memory.first_step is None else memory.first_step
        explains = (*SYMPTOMS, "not_learning", "leaked_labels")
        if (label := memory.constant) is not None and memory.labels[-3:] == [label, None, label]:
            memory.constant, memory.common = None, label
            message = f"Other labels came by step {record.step}, so they may only be rare."
            return Diagnosis("constant", LOSS_SERIES, message, record.step, has_passed=True)
        if len(pure) == 2 * SAMPLES and len(set(pure)) == 1 and pure[0] != memory.common:
            memory.constant = pure[0]
            message = f"Every sampled label of the latest batches is {pure[0]:g}."
            return Diagnosis("constant", LOSS_SERIES, message, memory.first_step, "info", explains)
        pure = [label for label in memory.labels[-SAMPLES:] if label is not None]
        # Once found, the order counts as sorted for as long as any batch shows it.
        memory.is_sorted = bool(pure) if memory.is_sorted else 2 * len(pure) > SAMPLES and len(set(pure)) > 1
        if not memory.is_sorted:
            return None
        message = "Most batches hold a single label, and that label changes from one stretch of steps to the next."
        return Diagnosis("sorted", LOSS_SERIES, message, memory.first_step, "info", explains)
