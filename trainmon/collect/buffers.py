"""A step while it is being collected. Hooks only append here; `assemble.py` makes a record of it, off their thread."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainmon.schema.loop import LoopFacts
from trainmon.schema.records import Labels, Series
from trainmon.stats.table import Readings, StatTable

# Kinds that exist only in a draft. They end up as scalars, unless the user has logged one of the same name.
OWN_SCALAR = "(own scalar)"
NORM_PART = "(norm part)"
# The same, where other ranks have further parts.
NORM_SHARE = "(norm share)"

# A gradient that the last step left behind. It ends up in the step's `LoopFacts`.
CARRIED = "(carried)"

# Makes the measures of a row, by column, from the numbers that a device computed.
Finish = Callable[[np.ndarray], Mapping[str, float]]
# A module, by virtual stage and name.
ModuleKey = tuple[int, str]

seq_counter = itertools.count()


def measure_key(series: Series) -> ModuleKey:
    """What a forward counts a module's rows of measures under, apart from the module's own calls."""
    return series.vpp_stage, f"{series.kind}/{series.name}"


class RowBuffer:
    """Entries that share a table and a micro step.

    They are kept as columns: an object for each would bring on full garbage collections, which cost more than all else.
    """

    def __init__(self, table: StatTable, stage: int = 0) -> None:
        self.table = table
        self.series: list[Series] = []
        self.table_rows: list[int] = []
        self.seqs: list[int] = []
        self.shapes: list[Any] = []
        self.dtypes: list[Any] = []
        self.labels: dict[Series, Labels] = {}
        self.finishes: dict[int, Finish] = {}
        self.stage = stage
        self.micro_step = 0
        # Calls that other forwards of the same micro step made first; entries count from their own forward's start.
        self.earlier_calls: dict[ModuleKey, int] = {}

    def add(self, series: Series, row: int, shape: Any, dtype: Any) -> None:
        self.series.append(series)
        self.table_rows.append(row)
        self.seqs.append(next(seq_counter))
        self.shapes.append(shape)
        self.dtypes.append(dtype)

    def add_many(self, series: Sequence[Series], readings: Readings, when: Iterable[int] = seq_counter) -> None:
        self.series += series
        self.table_rows += readings.rows
        self.seqs += itertools.islice(when, len(series))
        self.shapes += readings.shapes
        self.dtypes += readings.dtypes

    def add_scalar(self, name: str, value: float | torch.Tensor, kind: str = OWN_SCALAR) -> None:
        row = self.table.read(value) if isinstance(value, torch.Tensor) else self.table.put(value)
        self.add(Series(kind, name), row, (), None)

    def add_measures(self, series: Series, numbers: torch.Tensor, finish: Finish) -> None:
        row = self.table.carry(numbers)
        self.finishes[row] = finish
        self.add(series, row, None, "")

    def keep(self, is_kept: Sequence[bool]) -> None:
        columns: list[list[Any]] = [self.series, self.table_rows, self.seqs, self.shapes, self.dtypes]
        for column in columns:
            column[:] = itertools.compress(column, is_kept)


@dataclass(eq=False)
class StepBuffer:
    step: int
    table: StatTable
    row_buffers: list[RowBuffer] = field(default_factory=list)
    # Backward passes that have reached parameters, per virtual stage.
    micro_steps: Counter[int] = field(default_factory=Counter)
    # These count each module's calls, for each forward that belongs to the step.
    module_calls: list[dict[ModuleKey, int]] = field(default_factory=list)
    has_unscaled_backward: bool = False
    # This phrase says which micro steps `grad_unreduced` sums, for `run.json`.
    unreduced_covers: str | None = None
    loop: LoopFacts | None = None

    def drop(self, *unwanted: str) -> None:
        for rows in self.row_buffers:
            rows.keep([series.kind not in unwanted for series in rows.series])

    def new_rows(self) -> RowBuffer:
        self.row_buffers.append(RowBuffer(self.table))
        return self.row_buffers[-1]
