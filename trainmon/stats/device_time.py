"""This module times some launches, to tell whether the monitor holds up the device or the host.

A device that keeps up with its host has time to spare for a kernel. One that lags behind hides the host's work instead.
"""

import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from trainmon.stats import streams

# Events cost about as much as a launch, so only one short launch in this many is timed.
TIMED_LAUNCHES = 13
# The multiples of this number choose the timed launches, since they meet every place in a step of any length.
_GOLDEN = (math.sqrt(5) - 1) / 2
# A device that keeps up is seldom idle at a given moment, so it is asked again, this many seconds after the launch.
# A later answer says nothing, since the host may have waited for the device meanwhile.
EARLIEST_ANSWER, LATEST_ANSWER = 0.001, 0.005


class Timing:
    """A `Timing` stands for `weight` launches. It is made just before one, and `end` is called just after."""

    def __init__(self, stream: torch.Stream, weight: int) -> None:
        self.weight, self.keeps_up = weight, stream.query()
        if not self.keeps_up:
            self._watch = streams.Stopwatch(stream.device)
            self._began = self._ended = self._watch.stamp()
        self.launched_at = time.perf_counter()

    def end(self) -> None:
        if not self.keeps_up:
            self._ended = self._watch.stamp()

    def ask_again(self) -> None:
        self.keeps_up = self.keeps_up or self._ended.query()

    def seconds(self) -> float:
        return 0.0 if self.keeps_up else self._watch.seconds([(self._began, self._ended)])


class LaunchTimer:
    """A `LaunchTimer` chooses which of a kernel's launches are timed."""

    def __init__(self) -> None:
        self._launches = itertools.count(1)
        self._unanswered: Timing | None = None

    def begin(self, stream: torch.Stream, is_long: bool) -> Timing | None:
        """Call this just before each launch. It returns a `Timing` if that launch is to be timed."""
        earlier = self._unanswered
        if earlier is not None and (waited := time.perf_counter() - earlier.launched_at) >= EARLIEST_ANSWER:
            self._unanswered = None
            if waited <= LATEST_ANSWER:
                earlier.ask_again()
        one_in = 1 if is_long else TIMED_LAUNCHES
        if next(self._launches) * _GOLDEN % 1 * one_in >= 1:
            return None
        timing = Timing(stream, one_in)
        self._unanswered = self._unanswered or timing
        return timing


class DeviceTime(NamedTuple):
    """A `DeviceTime` holds the seconds for which a step's launches held up a device that lagged behind its host.

    `host_share` is the share of them at which the device kept up, or None if no launch was timed.
    """

    seconds: float = 0.0
    host_share: float | None = None


def total_of(timings: Sequence[Timing]) -> DeviceTime:
    """Add up a step's timings. This waits for the device, so do not call it on the training thread."""
    if not timings:
        return DeviceTime()
    share = sum(one.weight for one in timings if one.keeps_up) / sum(one.weight for one in timings)
    return DeviceTime(sum(one.weight * one.seconds() for one in timings), share)
