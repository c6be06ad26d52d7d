"""This module measures what the monitor costs, and chooses the full steps so that the cost meets the `budget`."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from trainmon.collect.buffers import TimeSpent
from trainmon.collect.depth import LONGEST_INTERVAL, DepthSchedule
from trainmon.config import FIRST_FULL_STEPS
from trainmon.detect.runner import Suspicion
from trainmon.schema.errors import log
from trainmon.stats.device_time import DeviceTime
from trainmon.utils.threads import BackgroundClock

# The first steps compile kernels and fill caches, which no later step does.
SET_UP_STEPS = 4
# The cost is that of this many steps, which hold whole cycles of any interval. It is worked out every few steps.
WINDOW, REFRESH = 2 * LONGEST_INTERVAL, 4
FULL_STEPS_KEPT = 16
# Without a budget, a cost over this share is pointed out.
DEAR = 0.1
# Each suspicion makes this many steps full. It has an allowance of such steps, which grows back slowly.
BURST, ALLOWANCE, REGROWTH = 10, 64, 1 / LONGEST_INTERVAL
# The host gets this share of a step, and at most so many seconds, to fill its device's queue.
LEAD_SHARE, LONGEST_LEAD = 0.2, 0.1


class StepCost(NamedTuple):
    """A `StepCost` holds the seconds that the monitor has spent on a step, and those that training itself has."""

    own: float
    plain: float
    is_full: bool


class CostMeter:
    """A `CostMeter` works out what each step has cost. Only the slower of a host and its device holds training up.

    `lead` says for how many seconds of a step the host should be left to itself, to get ahead of a busy device.
    """

    def __init__(self, background: BackgroundClock) -> None:
        self._background, self._background_seconds = background, background.seconds
        # A step in which no launch was timed takes the share of the last step of its depth that had one.
        self._host_shares = {False: 1.0, True: 1.0}
        self.lead = 0.0

    def measure(self, spent: TimeSpent, device: DeviceTime, is_full: bool) -> StepCost:
        earlier, self._background_seconds = self._background_seconds, self._background.tick()
        if device.host_share is not None:
            self._host_shares[is_full] = device.host_share
        share = self._host_shares[is_full]
        self.lead = min(LONGEST_LEAD, (1 - share) * LEAD_SHARE * spent.total)
        in_step = share * spent.in_hooks + device.seconds
        beside, rest = share * (self._background_seconds - earlier), spent.total - in_step
        # The other threads take their time from the step by way of the GIL, but not all of a burst on an idle core.
        return StepCost(in_step + beside, rest - min(beside, rest / 2), is_full)


class Budget:
    """A `Budget` follows the cost of each observed step on the worker thread, and sets the fields of `depths`."""

    def __init__(self, depths: DepthSchedule) -> None:
        self._depths = depths
        self._has_spoken = False
        self.configure(None)

    def configure(self, share: float | None) -> None:
        """Begin anew with the budget `share`, since another config has another cost."""
        self._share, self._num_steps, self._depths.cost = share, 0, None
        self._window: deque[StepCost] = deque(maxlen=WINDOW)
        self._full: deque[float] = deque(maxlen=FULL_STEPS_KEPT)
        self._sentinel: float | None = None
        # Each suspicion maps to the full steps that it has left, and to the step at which it had them.
        self._allowances: dict[Suspicion, tuple[float, int]] = {}

    def add(self, cost: StepCost) -> None:
        self._num_steps += 1
        if self._num_steps <= SET_UP_STEPS:
            return
        # The first full steps are paid once, so they would overstate what the run goes on to cost.
        if not cost.is_full and self._num_steps <= 2 * FIRST_FULL_STEPS and self._sentinel is None:
            self._window.clear()
            self._sentinel = cost.own
        self._window.append(cost)
        self._full.extend([cost.own] if cost.is_full else [])
        if self._num_steps % (REFRESH if self._num_steps < 2 * FIRST_FULL_STEPS else FIRST_FULL_STEPS) == 0:
            self._plan()

    def _plan(self) -> None:
        own, plain, is_full = zip(*self._window, strict=True)
        if (pace := statistics.fmean(plain)) <= 0:
            return
        self._depths.cost = cost = statistics.fmean(own) / pace
        if self._share is None:
            if cost > DEAR and len(own) >= 2 * FIRST_FULL_STEPS:
                self._say(f'monitoring adds {cost:.0%} to each step; TrainerMon("auto") reads less in most steps')
            return
        if sentinels := [seconds for seconds, full in zip(own, is_full, strict=True) if not full]:
            self._sentinel = statistics.fmean(sentinels)
        sentinel = (self._sentinel or 0.0) / pace
        extra, room = statistics.median(self._full or own) / pace - sentinel, self._share - sentinel
        needed = extra / room if room > 0 else math.inf
        self._depths.interval = 2 ** math.ceil(math.log2(min(max(1, needed), LONGEST_INTERVAL)))
        if room <= 0 and len(sentinels) >= 2 * FIRST_FULL_STEPS:
            self._say(
                f"sentinel steps alone add {sentinel:.1%}, which is over the budget of {self._share * 100:g}%. Every "
                f"step is still watched, and every {LONGEST_INTERVAL}th in full; step_interval would cost less"
            )

    def _say(self, message: str) -> None:
        if not self._has_spoken:
            self._has_spoken = True
            log(logging.WARNING, message)

    def look_closer(self, step: int, step_interval: int, suspicions: Iterable[Suspicion]) -> None:
        """Make the steps after `step` full, unless each of the `suspicions` has used up its allowance."""
        for subject in suspicions:
            left, since = self._allowances.get(subject, (ALLOWANCE, step))
            left = min(ALLOWANCE, left + REGROWTH * (step - since) / step_interval)
            until = step + (1 + BURST) * step_interval
            if left >= BURST and until > self._depths.full_until:
                left -= (until - max(step + step_interval, self._depths.full_until)) / step_interval
                self._depths.full_until = until
            if left >= BURST and subject.severity is not None:  # The rule's doubt was right, so it is paid back.
                self._allowances.pop(Suspicion(subject.rule), None)
            self._allowances[subject] = left, step
