"""What a one-pass kernel does. It works on addresses, so only on tensors that `survey.locate` has passed."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch

from trainmon.stats.results import ResultRows

# The columns of `jobs`, which has a line per tensor. Its result goes to row `first + INDEX`.
ADDRESS, COUNT, CODE, INDEX, SAMPLE_HOP, SAMPLE_COUNT = range(6)

Scale = torch.Tensor | None


class Kernel(Protocol):
    codes: Mapping[torch.dtype, int]

    def read(self, rows: ResultRows, row: int, address: int, count: int, code: int, scale: Scale) -> None: ...

    def read_many(self, rows: ResultRows, first: int, jobs: np.ndarray, scale: Scale, checksum: bool) -> None: ...

    def read_strided(self, rows: ResultRows, row: int, elements: torch.Tensor, scale: Scale, checksum: bool) -> bool:
        """Read what `views.stored_elements` gave. False if its layout is beyond this kernel."""

    def sample(self, jobs: np.ndarray) -> Any: ...

    def read_changes(self, rows: ResultRows, first: int, jobs: np.ndarray, before: Any) -> None:
        """Read `(sample - before) / norm(before)`. A `before` of zeros gives a row of no elements."""
