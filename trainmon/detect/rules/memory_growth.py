"""This module defines the `memory_growth` rule."""

import itertools
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from trainmon.detect.rule import NOTHING, Diagnosis, Flags, RuleMemory, StepRule
from trainmon.schema import records
from trainmon.schema.findings import Severity
from trainmon.schema.records import StepRecord
from trainmon.schema.validation import Number, Settings
from trainmon.utils.text import byte_size

# The rule looks at the lowest value of each of the last `BLOCKS` blocks, for blocks of 4, 8, 16, ... observed steps.
BLOCKS = 8
SHORTEST_BLOCK = 4
SCALES = 12
# Each block must add at least this share of the mean rise, which rules out one jump and a curve that levels off.
LEAST_SHARE = 1 / 3
# The later half of the blocks must add this share of what the earlier half did, which a cache that fills does not.
LEAST_PACE = 0.8
# A climb has levelled off if, for twice its length, memory has moved by under this share of its height.
LEVEL_SHARE = 0.5
# Memory over this share of the limit may have stopped only because there is no more.
FULL_SHARE = 0.9

# A point is a step and the bytes in use after it.
Point = tuple[int, float]


class _Climb(NamedTuple):
    """A `_Climb` is a steady rise over the last blocks of one scale."""

    first: Point
    last: Point
    scale: int

    @property
    def bytes_per_step(self) -> float:
        return (self.last[1] - self.first[1]) / max(1, self.last[0] - self.first[0])

    @property
    def middle(self) -> float:
        return (self.first[1] + self.last[1]) / 2


class _Ascent(RuleMemory):
    """An `_Ascent` is a run of overlapping climbs, of which `climb` is the latest. It makes one episode."""

    since: int
    climb: _Climb
    may_pass: bool


class MemoryGrowth(StepRule):
    """`MemoryGrowth` flags host or device memory that climbs steadily, and says how many steps are left."""

    name = "memory_growth"
    needs_live = "wholly"
    stands_alone = is_job_wide = is_gradual = True
    fits_other_ranks = False
    patience = 50
    advice: ClassVar = {
        "": "Look for something that is kept from every step: a loss or an output that is summed or appended without "
        ".item() or .detach(), a cache without a limit, or a hook that is registered again and again."
    }

    class Args(Settings):
        """Memory must have climbed by `megabytes` in all, at a rate that uses up the rest within `steps_left`."""

        megabytes: Annotated[Number, Field(gt=0)] = 64.0
        steps_left: Annotated[Number, Field(gt=0)] = 1e6

    class Memory(RuleMemory):
        """For each scalar and each scale, the memory has the lowest point of the last blocks and of the open one."""

        counts: dict[str, int] = Field(default_factory=dict)
        lows: dict[str, list[list[Point]]] = Field(default_factory=dict)
        ascents: dict[str, _Ascent] = Field(default_factory=dict)

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        """Flag one kind of memory: the first whose climb has just levelled off, or else the first to run out."""
        passed: Flags | None = None
        climbing: list[tuple[float, Flags]] = []
        for name, limit in record.resources.memory_limits.items() if record.resources else ():
            row, value = record.layout.scalar_rows.get(name), record.scalar(name)
            if row is None or value is None or not usable[row]:
                continue
            climb = self._learn(name, (record.step, value))
            if climb and (left := max(0.0, limit - value) / climb.bytes_per_step) < self.args.steps_left:
                message = (
                    f"{name} climbs step after step. It went from {byte_size(climb.first[1])} at step {climb.first[0]} "
                    f"to {byte_size(value)} at step {record.step}, by {byte_size(climb.bytes_per_step)} a step. At "
                    f"that rate, it reaches the limit of {byte_size(limit)} in about {float(f'{left:.2g}'):,.0f} steps."
                )
                self._extend_ascent(name, climb)
                climbing.append((left, self._flags(record, name, message)))
            elif passed is None and value < FULL_SHARE * limit and self._has_levelled_off(name):
                self.memory.ascents[name].may_pass = False
                message = f"It has since levelled off, and was at {byte_size(value)} at step {record.step}."
                passed = self._flags(record, name, message, has_passed=True)
        return passed or min(climbing, key=lambda one: one[0], default=(0, NOTHING))[1]

    def _extend_ascent(self, name: str, climb: _Climb) -> None:
        ascent = self.memory.ascents.get(name)
        if ascent and climb.first[0] <= ascent.climb.last[0]:
            ascent.climb = climb
        else:
            # A cache fills once. Memory that climbs again without having been freed may do so in every epoch.
            may_pass = ascent is None or climb.first[1] < ascent.climb.middle
            self.memory.ascents[name] = _Ascent(since=climb.first[0], climb=climb, may_pass=may_pass)

    def _has_levelled_off(self, name: str) -> bool:
        """Return whether memory has been level since its climb. A restart frees it all, which proves nothing."""
        ascent = self.memory.ascents.get(name)
        if ascent is None or not ascent.may_pass:
            return False
        climb = ascent.climb
        steps, lows = zip(*self.memory.lows[name][min(climb.scale + 1, SCALES - 1)], strict=True)
        is_level = len(lows) > BLOCKS and np.ptp(lows[:-1]) < LEVEL_SHARE * (climb.last[1] - climb.first[1])
        return bool(is_level and steps[0] >= climb.last[0] and min(lows) > climb.middle)

    def _flags(self, record: StepRecord, name: str, message: str, has_passed: bool = False) -> Flags:
        ascent, row = self.memory.ascents[name], record.layout.scalar_rows[name]
        severity: Severity = "info" if has_passed else "warning"
        cause = f"{name} from step {ascent.since}"
        found = Diagnosis(cause, record.layout.series[row], message, ascent.since, severity, has_passed=has_passed)
        rows = np.array([row]), np.array([records.MEAN]), np.array([ascent.climb.first[1]])
        return Flags(*rows, "", np.array([ascent.since]), severity=severity, diagnosis=found)

    def _learn(self, name: str, point: Point) -> _Climb | None:
        """Add `point`, and return the climb at the shortest scale that shows one."""
        count = self.memory.counts[name] = self.memory.counts.get(name, -1) + 1
        climbs = []
        for scale, lows in enumerate(self.memory.lows.setdefault(name, [[] for _ in range(SCALES)])):
            if count % (SHORTEST_BLOCK << scale) == 0:
                lows[:] = [*lows[-BLOCKS:], point]
            elif point[1] < lows[-1][1]:
                lows[-1] = point
            if len(lows) > BLOCKS and lows[-1][1] - lows[0][1] >= self.args.megabytes * 2**20:
                rises = [later[1] - earlier[1] for earlier, later in itertools.pairwise(lows)]
                keeps_pace = sum(rises[BLOCKS // 2 :]) >= LEAST_PACE * sum(rises[: BLOCKS // 2])
                if keeps_pace and min(rises) >= LEAST_SHARE * sum(rises) / BLOCKS:
                    climbs.append(_Climb(lows[0], lows[-1], scale))
        return climbs[0] if climbs else None
