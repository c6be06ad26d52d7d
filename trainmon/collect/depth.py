"""This module decides which steps are observed in full under a `budget`."""

from trainmon.config import FIRST_FULL_STEPS

LONGEST_INTERVAL = 256


class DepthSchedule:
    """A `DepthSchedule` says which steps are full. The worker sets its fields, and the training thread reads them.

    `interval` is a power of two, so ranks that choose differently still share full steps, and need no collective.
    """

    def __init__(self) -> None:
        self.interval = LONGEST_INTERVAL
        # Something suspicious keeps the steps full up to this one.
        self.full_until = -1
        # The monitor has lately added this share to the training's time.
        self.cost: float | None = None

    def is_full(self, step: int, index: int, num_observed: int) -> bool:
        """Return whether `step` is full. `index` numbers the observed steps alike on all ranks."""
        return num_observed < FIRST_FULL_STEPS or step <= self.full_until or index % self.interval == 0
