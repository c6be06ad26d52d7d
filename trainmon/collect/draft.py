"""A step while it is being collected. Hooks only append here; `assemble.py` makes a record of it, off their thread."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trainmon.records import Series
from trainmon.stats.table import StatTable

# Kinds that exist only in a draft. They end up as scalars, unless the user has logged one of the same name.
OWN_SCALAR = "(own scalar)"
NORM_PART = "(norm part)"

# A module, by virtual stage and name.
ModuleKey = tuple[int, str]
# series, row in the table, moment, shape, dtype
Entry = tuple[Series, int, int, Any, Any]

moments = itertools.count()


class Sheet:
    """Entries that share a table and a micro step."""

    __slots__ = ("earlier_calls", "entries", "micro_step", "stage", "table")

    def __init__(self, table: StatTable, stage: int = 0) -> None:
        self.table = table
        self.entries: list[Entry] = []
        self.stage = stage
        self.micro_step = 0
        # Calls that other forwards of the same micro step made first; entries count from their own forward's start.
        self.earlier_calls: Counter[ModuleKey] = Counter()

    def add_many(self, series: Sequence[Series], rows: Iterable[int], tensors: Sequence[torch.Tensor]) -> None:
        shapes, dtypes = [tensor.shape for tensor in tensors], [tensor.dtype for tensor in tensors]
        self.entries += zip(series, rows, moments, shapes, dtypes, strict=False)

    def add_scalar(self, name: str, value: float | torch.Tensor, kind: str = OWN_SCALAR) -> None:
        row = self.table.read(value) if isinstance(value, torch.Tensor) else self.table.put(value)
        self.entries.append((Series(kind, name), row, next(moments), (), None))


@dataclass(eq=False)
class Draft:
    step: int
    table: StatTable
    sheets: list[Sheet] = field(default_factory=list)
    # Backward passes that have reached parameters, per virtual stage.
    micro_steps: Counter[int] = field(default_factory=Counter)

    def drop(self, *kinds: str) -> None:
        for sheet in self.sheets:
            sheet.entries = [entry for entry in sheet.entries if entry[0].kind not in kinds]

    def new_sheet(self) -> Sheet:
        self.sheets.append(Sheet(self.table))
        return self.sheets[-1]
