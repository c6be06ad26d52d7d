"""This module follows the loss in blocks of steps, beside what tells whether the model has learnt anything."""

import math
import statistics

import numpy as np
from pydantic import Field

from trainmon.detect.rule import RuleMemory
from trainmon.schema import kinds, records
from trainmon.schema.evidence import Evidence
from trainmon.schema.records import Layout, StepRecord

BLOCKS = 5
# The predictions say nothing if they are under LEAST_SKILL better than mismatched ones, or within the noise of that.
LEAST_SKILL, CLEAR_SKILL = 0.01, 0.05
# This many skills are remembered from before the blocks, whose own may be too few to show a slight one.
EARLIER_SKILLS = 32


class Block(RuleMemory):
    """A `Block` holds the losses of some steps, and what the sampled ones among them showed."""

    losses: list[float] = Field(default_factory=list)
    # Each skill is `1 - matched / mismatched` of a step's best criterion. Older states lack `mismatched`.
    skills: list[float] = Field(default_factory=list)
    mismatched: list[float] = Field(default_factory=list)
    spreads: list[float] = Field(default_factory=list)
    updates: list[float] = Field(default_factory=list)

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses)

    def add(self, loss: float, record: StepRecord, evidence: Evidence | None) -> None:
        self.losses.append(loss)
        if evidence is None:
            return
        if (best := _best_skill(evidence, loss)) is not None:
            self.skills.append(best[0])
            self.mismatched.append(best[1])
        if evidence.output_spread is not None and math.isfinite(evidence.output_spread):
            self.spreads.append(evidence.output_spread)
            self.updates += [] if (update := median_update(record)) is None else [update]

    def take_skills(self, later: "Block") -> None:
        self.skills = [*self.skills, *later.skills][-EARLIER_SKILLS:]
        self.mismatched = [*self.mismatched, *later.mismatched][-EARLIER_SKILLS:]


def median_update(record: StepRecord) -> float | None:
    """Return the median ratio of an update to its weight, or None if the step shows none."""
    ratios = record.values[record.layout.derive(_update_rows), records.NORM]
    return statistics.median_low(ratios.tolist()) if len(ratios) and np.isfinite(ratios).all() else None


def _update_rows(layout: Layout) -> np.ndarray:
    """Return the rows of the updates. A bias often starts at zero, which makes its ratio meaningless."""
    return np.array(
        [row for (name, _), row in layout.rows_by_key(kinds.UPDATE).items() if not name.endswith("bias")], int
    )


def _best_skill(evidence: Evidence, loss: float) -> tuple[float, float] | None:
    """Return the best criterion's skill and mismatched loss, or None unless the loss is that of supervised learning."""
    skills = []
    for one in evidence.criteria:
        if one.matched is None or not one.mismatched or one.mismatched < 0:
            return None
        # A policy gradient weighs a cross-entropy with advantages.
        if one.is_weighted and not 0.5 < loss / one.mismatched < 2:
            return None
        skills.append((1 - one.matched / one.mismatched, one.mismatched))
    return max(skills, default=None)


def has_skill(blocks: list[Block]) -> bool | None:
    """Return whether the predictions say something of their own targets, or None if too few samples can tell."""
    skills = [skill for block in blocks for skill in block.skills]
    if len(skills) < 5:
        return None
    # A small batch whose targets happen to be alike has a wild ratio, so each skill counts by its mismatched loss.
    if len(sizes := [size for block in blocks for size in block.mismatched]) == len(skills):
        skills = (np.multiply(skills, sizes) / np.mean(sizes)).tolist()
    noise = 3 * statistics.stdev(skills) / math.sqrt(len(skills))
    return statistics.fmean(skills) > min(CLEAR_SKILL, max(LEAST_SKILL, noise))


def mean_of(blocks: list[Block], field: str) -> float | None:
    values = [value for block in blocks for value in getattr(block, field)]
    return statistics.fmean(values) if values else None
