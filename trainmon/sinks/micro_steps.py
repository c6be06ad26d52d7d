"""This module merges a step's micro steps, so that gradient accumulation does not multiply the rows on disk."""

from typing import NamedTuple

import numpy as np

from trainmon.schema import kinds, records
from trainmon.schema.records import Layout, Series, Shape, StepRecord


class _Merge(NamedTuple):
    """A `_Merge` lists, for each row of `layout`, the rows that it pools."""

    layout: Layout
    groups: list[list[int]]
    order: np.ndarray
    starts: np.ndarray


def merge_micro_steps(record: StepRecord) -> StepRecord:
    """Return `record` with each series pooled over the micro steps, as if its tensors were stacked, in micro step 0."""
    merge = record.layout.derive(_plan)
    if merge is None:
        return record
    values, present = records.pool_stats(
        record.values[merge.order], record.present[merge.order], merge.starts, record.columns
    )
    shapes = [_stacked([record.shapes[row] for row in group]) for group in merge.groups]
    seq = record.seq[merge.order[merge.starts]]
    return StepRecord(record.step, merge.layout, values, present, shapes, seq, record.columns, record.labels)


def _stacked(shapes: list[Shape | None]) -> Shape | None:
    first = shapes[0]
    if len(shapes) == 1 or first is None:
        return first
    return (len(shapes), *first) if shapes.count(first) == len(shapes) else None


def _plan(layout: Layout) -> _Merge | None:
    groups: dict[Series, list[int]] = {}
    for row, series in enumerate(layout.series):
        is_pooled = kinds.spec(series.kind).merges_micro_steps
        groups.setdefault(series._replace(micro_step=0) if is_pooled else series, []).append(row)
    if len(groups) == len(layout):
        return None
    rows = list(groups.values())
    merged = records.shared_layout(tuple(groups), tuple(layout.dtypes[group[0]] for group in rows))
    return _Merge(merged, rows, np.concatenate(rows), np.cumsum([0, *map(len, rows[:-1])]))
