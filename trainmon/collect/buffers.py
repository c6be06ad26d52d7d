"""The buffers here hold a step's rows while it runs. Hooks append to them, and `RecordBuilder` makes the record."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from trainmon.schema import kinds
from trainmon.schema.evidence import Evidence
from trainmon.schema.loop import LoopReport
from trainmon.schema.records import Labels, Resources, Series
from trainmon.stats.table import Readings, StatTable

# These kinds exist only in buffers. They become scalars, unless the user has logged a scalar of the same name.
OWN_SCALAR = "(own scalar)"
NORM_TERM = "(norm part)"
# SHARDED_NORM_TERM replaces NORM_TERM where other ranks hold further parts of the gradients.
SHARDED_NORM_TERM = "(norm share)"
# The roots of a step's backward passes add up to its loss.
LOSS_TERM = "(loss part)"

# This kind marks a gradient that the last step left uncleared. Its norm goes into the step's `LoopReport`.
CARRIED = "(carried)"

# A `Finish` turns the numbers that a device computed into the measures of a row, by column name.
Finish = Callable[[np.ndarray], Mapping[str, float]]
# A `Note` adds to a step's evidence what the numbers that a device computed show.
Note = Callable[[Evidence, np.ndarray], None]
# A `ModuleKey` is a module's virtual stage and name.
ModuleKey = tuple[int, str]

seq_counter = itertools.count()


def measure_key(series: Series) -> ModuleKey:
    """Return the key under which a forward counts a signal's or a batch's rows, apart from the module's calls."""
    return series.vpp_stage, f"{series.kind}/{series.name}"


class RowBuffer:
    """A `RowBuffer` holds entries that share a `StatTable` and a micro step.

    The entries are stored as columns: an object for each would trigger full garbage collections, which cost more than
    all the rest.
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
        self.notes: dict[int, Note] = {}
        self.stage = stage
        self.micro_step = 0
        # Entries number calls within their own forward, so the calls of the micro step's earlier forwards are added.
        self.earlier_calls: dict[ModuleKey, int] = {}

    @property
    def is_logged(self) -> bool:
        """Return whether the entries come from a `log` call, which gets a buffer of its own."""
        return bool(self.series) and self.series[0].kind == kinds.SCALARS

    def add(self, series: Series, row: int, shape: Any, dtype: Any) -> None:
        self.series.append(series)
        self.table_rows.append(row)
        self.seqs.append(next(seq_counter))
        self.shapes.append(shape)
        self.dtypes.append(dtype)

    def add_many(self, series: Sequence[Series], readings: Readings, when: Iterable[int] = seq_counter) -> None:
        """Add an entry for each of `series`. `when` yields the entries' sequence numbers."""
        self.series += series
        self.table_rows += readings.rows
        self.seqs += itertools.islice(when, len(series))
        self.shapes += readings.shapes
        self.dtypes += readings.dtypes

    def add_scalar(self, name: str, value: float | torch.Tensor, kind: str = OWN_SCALAR) -> None:
        row = self.table.read(value) if isinstance(value, torch.Tensor) else self.table.put(value)
        self.add(Series(kind, name), row, (), None)

    def add_measures(self, series: Series, numbers: torch.Tensor, finish: Finish) -> None:
        """Add a signal's row, whose measures `finish` computes from `numbers` once these are on the host."""
        row = self.table.carry(numbers)
        self.finishes[row] = finish
        self.add(series, row, None, "")

    def add_note(self, numbers: torch.Tensor, note: Note) -> None:
        """Call `note` with `numbers` once these are on the host. A note makes no row in the record."""
        self.notes[self.table.carry(numbers)] = note

    def keep(self, is_kept: Sequence[bool]) -> None:
        columns: list[list[Any]] = [self.series, self.table_rows, self.seqs, self.shapes, self.dtypes]
        for column in columns:
            column[:] = itertools.compress(column, is_kept)


class TimeSpent(NamedTuple):
    """`TimeSpent` holds the seconds since the previous observed step, and those of them that hooks have taken."""

    total: float
    in_hooks: float


@dataclass(eq=False)
class StepBuffer:
    """A `StepBuffer` holds all that has been collected for one step.

    `micro_steps` counts the backward passes that have reached parameters, per virtual stage. `module_calls` counts each
    module's calls, for each forward of the step. `unreduced_covers` is the phrase for `run.json` that says which micro
    steps `grad_unreduced` sums.
    """

    step: int
    table: StatTable
    row_buffers: list[RowBuffer] = field(default_factory=list)
    micro_steps: Counter[int] = field(default_factory=Counter)
    module_calls: list[dict[ModuleKey, int]] = field(default_factory=list)
    has_unscaled_backward: bool = False
    unreduced_covers: str | None = None
    loop: LoopReport | None = None
    resources: Resources | None = None
    is_observed: bool = True
    spent: TimeSpent | None = None
    evidence: Evidence = field(default_factory=Evidence)
    dropped: tuple[str, ...] = ()

    def keep_scalars_only(self) -> None:
        """Reduce the buffer to what a step that is not observed records."""
        own = (rows for rows in self.row_buffers if rows.is_logged or {s.kind for s in rows.series} == {OWN_SCALAR})
        self.row_buffers, self.loop, self.resources, self.is_observed = list(own), None, None, False

    def drop(self, *unwanted: str) -> None:
        """Remove every entry of the `unwanted` kinds, and note these in `dropped`."""
        self.dropped += unwanted
        for rows in self.row_buffers:
            rows.keep([series.kind not in unwanted for series in rows.series])

    @cached_property
    def optimizer_scalars(self) -> RowBuffer:
        """Return the rows that all optimizers of the step share for their learning rates, loss scales and skips."""
        return self.new_rows()

    def new_rows(self) -> RowBuffer:
        self.row_buffers.append(RowBuffer(self.table))
        return self.row_buffers[-1]
