"""This module tells a jump of the loss that a few hard examples explain from one that shows a fault."""

import math

from trainmon.detect.diagnosis import first_batch_rows
from trainmon.detect.rule import RuleMemory
from trainmon.schema.records import StepRecord

# Once the loss is under FITTED, hard examples multiply it and all gradients, and lift it up to HARD.
FITTED, HARD = 0.05, 2.0
# A confident wrong answer has a loss of up to WRONG, which lifts the mean of a small batch over HARD.
WRONG = 16.0
# A loss that rises this many times has jumped, and may then have lifted the gradients by any factor.
HARD_RATIO = 5
# An example that is nearly wrong lifts a batch's loss less, and the gradients by up to this power of that rise.
NEARLY_WRONG = 2.5
# Hard examples come in several steps in a row by chance, but not in this many.
HARD_STEPS = 8
# After this many jumps that did not last, the data is known to have heavy tails.
HABIT = 3


class HardExamples(RuleMemory):
    """`HardExamples` counts the jumps of the loss since it last stayed high, and holds the highest of them."""

    jumps: int = 0
    highest: float = 0.0

    def allowance(self, record: StepRecord, loss: float, usual: float, is_flagged: bool, streak: int) -> float:
        """Return the factor by which hard examples may have lifted the gradients, and learn from `loss`.

        The factor is infinite if they explain a jump of the loss. A jump need not be flagged, since a quick fall leaves
        the loss's peak high. `streak` counts the steps in which the loss was flagged just before.
        """
        has_jumped = loss > HARD_RATIO * usual
        limit = max(HARD, WRONG / _batch_size(record)) if usual < FITTED else 0
        is_habit = has_jumped and self.jumps >= HABIT and loss <= self.highest
        if is_flagged and streak + 1 >= HARD_STEPS:
            self.jumps, self.highest = 0, 0.0
            return 1.0
        if has_jumped and not streak:
            self.jumps, self.highest = self.jumps + 1, max(self.highest, loss)
        if is_habit or ((is_flagged or has_jumped) and loss < limit):
            return math.inf
        return float((loss / usual) ** NEARLY_WRONG) if usual < loss < limit else 1.0


def _batch_size(record: StepRecord) -> float:
    """Return the length of the model's first input, over all micro steps, or infinity if it was not recorded."""
    shapes = (record.shapes[row] for row in record.layout.derive(first_batch_rows).tolist())
    return sum(shape[0] for shape in shapes if shape) or math.inf
