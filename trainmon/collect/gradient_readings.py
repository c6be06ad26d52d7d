"""This module keeps the latest reading of each gradient within a step."""

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any, NamedTuple

from trainmon.collect.buffers import RowBuffer
from trainmon.collect.model_index import ModelIndex, ParamInfo
from trainmon.engines.shard_spec import ShardSpec
from trainmon.stats.table import Readings, StatTable

# A reading is (table, row, sequence number, shape, dtype, shard spec).
Reading = tuple[StatTable, int, int, Any, Any, ShardSpec | None]


class ListReading(NamedTuple):
    """A `ListReading` holds the readings of a list of gradients as columns."""

    params: list[ParamInfo]
    table: StatTable
    readings: Readings
    seqs: list[int]
    specs: list[ShardSpec | None]

    def by_param(self) -> dict[ParamInfo, Reading]:
        rows, shapes, dtypes = self.readings
        return dict(zip(self.params, zip(repeat(self.table), rows, self.seqs, shapes, dtypes, self.specs), strict=True))

    def rows_in_order(self, index: ModelIndex, kind: str, seq_of: Mapping[ParamInfo, int], stage: int) -> RowBuffer:
        """Return a row for each target of `stage` in `seq_of`, even without a shard, so that ranks number alike."""
        params, rows = index.targets_among(index.in_stage(list(seq_of), stage)), RowBuffer(self.table)
        row_of, empty = dict(zip(self.params, self.readings.rows, strict=True)), self.table.reserve(1)
        readings = Readings(list(map(row_of.get, params, repeat(empty))), [None] * len(params), [""] * len(params))
        rows.add_many(index.series_of(params, kind), readings, map(seq_of.__getitem__, params))
        return rows


class GradientReadings(Mapping[ParamInfo, Reading]):
    """`GradientReadings` maps each parameter to its latest reading.

    Most steps read one list of gradients and record that same list, so a lone list stays in its columns.
    """

    def __init__(self, by_param: dict[ParamInfo, Reading] | None = None) -> None:
        self._list: ListReading | None = None
        self._by_param = by_param or {}

    @property
    def by_param(self) -> dict[ParamInfo, Reading]:
        if self._list is not None and not self._by_param:
            self._by_param = self._list.by_param()
        return self._by_param

    @property
    def params(self) -> list[ParamInfo]:
        return list(self._by_param) if self._list is None else self._list.params

    def __len__(self) -> int:
        return len(self._by_param if self._list is None else self._list.params)

    def __iter__(self) -> Iterator[ParamInfo]:
        return iter(self.params)

    def __getitem__(self, param: ParamInfo) -> Reading:
        return self.by_param[param]

    def add(self, later: ListReading) -> None:
        if not self or self._are_all(later.params):
            self._list, self._by_param = later, {}
        elif later.params:
            self.by_param.update(later.by_param())
            self._list = None

    def _are_all(self, params: list[ParamInfo]) -> bool:
        return len(params) == len(self) and params == self.params

    def put(self, param: ParamInfo, reading: Reading) -> None:
        self.by_param[param], self._list = reading, None

    def among(self, params: list[ParamInfo]) -> list[ParamInfo]:
        """Return those of `params` that have a reading."""
        return params if not params or self._are_all(params) else list(filter(self.by_param.__contains__, params))

    def row_buffers(self, index: ModelIndex, kind: str, params: list[ParamInfo]) -> list[RowBuffer]:
        """Return the readings of `params` as rows of `kind`."""
        if not (chosen := self.among(params)):
            return []
        series = index.series_of(chosen, kind)
        if self._list is not None and chosen == self._list.params:
            rows = RowBuffer(self._list.table)
            rows.add_many(series, self._list.readings, self._list.seqs)
            return [rows]
        tables, row_numbers, when, shapes, dtypes, _ = zip(*map(self.by_param.__getitem__, chosen), strict=True)
        row_buffers = [RowBuffer(table) for table in dict.fromkeys(tables)]
        for rows in row_buffers:
            rows.add_many(series, Readings(row_numbers, shapes, dtypes), when)
            if len(row_buffers) > 1:
                rows.keep([table is rows.table for table in tables])
        return row_buffers
