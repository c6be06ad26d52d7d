"""This module puts off reads on an accelerator, so that one launch serves the many small tensors of a block.

A tensor that waits may be changed in place, and custom kernels and collectives do that without a new version. So each
place in the model is first read both at once and late, and waits only if the two readings have agreed.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch

from trainmon.engines.autograd import version_of
from trainmon.schema import records
from trainmon.stats.kernel import Kernel, Scale

# The tensors that wait take at most this much memory. A launch is cheap beside the reading of a larger tensor.
MAX_BYTES = 32 << 20
TRIALS = 2
_COMPARED = [records.MIN, records.MAX, records.NORM]


class Waiting(NamedTuple):
    """A `Waiting` is a tensor whose read into `row` has been put off. `place` is its address, size and dtype code."""

    tensor: torch.Tensor
    version: int | None
    place: tuple[int, int, int]
    row: int
    site: Hashable

    @property
    def is_intact(self) -> bool:
        return version_of(self.tensor) == self.version and self.tensor.data_ptr() == self.place[0]


class Sites:
    """`Sites` knows at which places of a model a tensor keeps its values while it waits."""

    def __init__(self) -> None:
        self._passed: dict[Hashable, int] = {}
        self._changing: set[Hashable] = set()

    def is_changing(self, site: Hashable) -> bool:
        return site in self._changing

    def is_trusted(self, site: Hashable) -> bool:
        return self._passed.get(site, 0) >= TRIALS

    def note_change(self, site: Hashable) -> None:
        self._changing.add(site)

    def note_trial(self, site: Hashable, first: int, late: int, values: np.ndarray) -> None:
        """Compare the rows `first` and `late` of `values`. Zeros prove nothing, since scaling leaves them alike."""
        if not np.allclose(values[first, _COMPARED], values[late, _COMPARED], rtol=1e-4, atol=0, equal_nan=True):
            self.note_change(site)
        elif values[first, records.NORM] > 0:
            self._passed[site] = self._passed.get(site, 0) + 1


class Batch:
    """A `Batch` holds tensors that `kernel`, or else torch ops, will read on `stream` and divide by `scale`."""

    def __init__(self, kernel: Kernel | None, stream: torch.Stream | None, scale: Scale, sites: Sites) -> None:
        self.kernel, self.stream, self.scale, self.sites = kernel, stream, scale, sites
        self.waiting: list[Waiting] = []
        self.bytes = 0

    def takes(self, kernel: Kernel | None, stream: torch.Stream | None, scale: Scale, size: int) -> bool:
        is_alike = kernel is self.kernel and stream == self.stream and scale is self.scale
        return is_alike and self.bytes + size <= MAX_BYTES
