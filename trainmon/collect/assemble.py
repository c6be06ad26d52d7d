"""Turns a finished draft into a StepRecord: one row per key, in the order of execution."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from trainmon import records
from trainmon.collect.draft import NORM_PART, OWN_SCALAR, Sheet
from trainmon.faults import Faults
from trainmon.records import Layout, Series, StepRecord
from trainmon.stats.table import Transfer

_POOLED_KINDS = (records.SCALARS, records.ACTV_GRAD_PART)
_NEED_ELEMENTS = [records.MIN, records.MAX, records.MEAN, records.STD, records.ZEROS]


class Assembly:
    """Starts the copy from the devices at once; `finish` may then run on another thread."""

    def __init__(self, step: int, sheets: Sequence[Sheet], faults: Faults) -> None:
        self._step = step
        self._faults = faults
        sheets = [sheet for sheet in sheets if sheet.entries]
        tables = list(dict.fromkeys(sheet.table for sheet in sheets))
        self._transfer = Transfer(tables)
        self._offsets = dict(zip(tables, self._transfer.offsets, strict=False))
        self._sheets = sheets

    def finish(self) -> StepRecord | None:
        if not self._sheets:
            return None
        series: list[Series] = []
        rows: list[np.ndarray] = []
        moments: list[int] = []
        shapes: list[Any] = []
        dtypes: list[Any] = []
        for sheet in self._sheets:
            keys, own_rows, own_moments, own_shapes, own_dtypes = zip(*sheet.entries, strict=True)
            series += _placed(keys, sheet)
            rows.append(np.array(own_rows) + self._offsets[sheet.table])
            moments += own_moments
            shapes += own_shapes
            dtypes += own_dtypes
        table_rows = np.concatenate(rows)
        measured = self._transfer.wait()[table_rows]

        order = np.argsort(moments, kind="stable")
        order = order[self._observed(series, table_rows, measured)[order]]
        listed = order.tolist()
        if not listed:
            return None
        plan = _plan(tuple([series[index] for index in listed]), tuple([dtypes[index] for index in listed]))
        return plan.apply(self._step, measured[order], [shapes[index] for index in listed])

    def _observed(self, series: list[Series], table_rows: np.ndarray, measured: np.ndarray) -> np.ndarray:
        reasons = {
            offset + row: reason
            for table, offset in self._offsets.items()
            for row, reason in table.unobservable.copy().items()
            if row < self._transfer.sizes[table]
        }
        observed = np.ones(len(series), bool)
        missed: dict[str, list[str]] = {}
        for index in np.flatnonzero(measured[:, records.NUMEL] == 0).tolist():
            key, reason = series[index], reasons.get(int(table_rows[index]))
            if reason is not None:
                key = _final(key)
                missed.setdefault(reason, []).append(f"{key.kind}/{key.name}")
            observed[index] = reason is None and key.kind not in (records.UPDATE, records.SCALARS, OWN_SCALAR)
        for reason, names in missed.items():
            self._faults.not_observed(reason, *names)
        if any(f"{records.SCALARS}/{records.GRAD_NORM}" in names for names in missed.values()):
            observed &= [key.kind != NORM_PART for key in series]  # the norm of some gradients would mislead
        return observed


def _final(key: Series) -> Series:
    if key.kind in (OWN_SCALAR, NORM_PART):
        return Series(records.SCALARS, records.GRAD_NORM if key.kind == NORM_PART else key.name)
    return key


def _placed(keys: tuple[Series, ...], sheet: Sheet) -> tuple[Series, ...]:
    if not sheet.micro_step and not sheet.earlier_calls:
        return keys
    return _shifted(keys, sheet.micro_step, tuple(sheet.earlier_calls.items()))


@lru_cache(maxsize=256)
def _shifted(keys: tuple[Series, ...], micro_step: int, earlier_calls: tuple[Any, ...]) -> tuple[Series, ...]:
    earlier = dict(earlier_calls)

    def shift(key: Series) -> Series:
        calls = earlier.get((key.vpp_stage, records.split_slot(key.name)[0]), 0)
        return key._replace(micro_step=micro_step, call=key.call + calls)

    return tuple(key if key.micro_step is None else shift(key) for key in keys)


class _Plan:
    """Which entries make which row. Scalars and gradient parts pool their entries; elsewhere the last one stands."""

    def __init__(self, series: tuple[Series, ...], dtypes: tuple[Any, ...]) -> None:
        logged = {key for key in series if key.kind == records.SCALARS}
        members: dict[Series, list[int]] = {}
        for index, entry in enumerate(series):
            key = _final(entry)
            if key is entry or key not in logged:
                group = members.pop(key, [])
                members[key] = group if key.kind in _POOLED_KINDS else []
                members[key].append(index)
        groups = list(members.values())
        self.last = [group[-1] for group in groups]
        names = ("" if key.kind == records.SCALARS else str(dtypes[group[-1]]) for key, group in members.items())
        self.layout = records.shared_layout(tuple(members), tuple(names))

        self.pooled_rows = [row for row, group in enumerate(groups) if len(group) > 1]
        self.pooled_entries = [index for row in self.pooled_rows for index in groups[row]]
        self.pooled_starts = np.cumsum([0, *(len(groups[row]) for row in self.pooled_rows[:-1])])
        self.norm_rows = [row for row, index in enumerate(self.last) if series[index].kind == NORM_PART]

    def apply(self, step: int, measured: np.ndarray, shapes: list[Any]) -> StepRecord:
        entries = np.zeros((len(measured), len(records.STATS)))
        entries[:, : records.MEASURED] = measured
        values = entries[self.last]
        if self.pooled_rows:
            pooled = entries[self.pooled_entries]
            values[self.pooled_rows], _ = records.pool_stats(pooled, np.ones(pooled.shape, bool), self.pooled_starts)
        values[self.norm_rows, records.MEAN] = values[self.norm_rows, records.NORM]
        skipped = self.layout.scalar_rows.get(records.SKIPPED)
        if skipped is not None:
            values[skipped, records.MEAN] = math.ceil(min(1.0, values[skipped, records.MEAN]))

        present = self.layout.derive(_measured_stats).copy()
        present[np.flatnonzero(values[:, records.NUMEL] == 0)[:, None], _NEED_ELEMENTS] = False
        records.derive_stats(values, present)
        kept_shapes = [shapes[index] for index in self.last]
        return _without_idle_evidence(
            StepRecord(step, self.layout, values, present, kept_shapes, np.arange(len(values)))
        )


_plan = lru_cache(maxsize=16)(_Plan)


def _measured_stats(layout: Layout) -> np.ndarray:
    present = np.zeros((len(layout), len(records.STATS)), bool)
    present[:, : records.CHECKSUM] = True
    present[:, records.CHECKSUM] = layout.mask(records.PARAM_ORIGIN, records.PARAM_UPDATED)
    present[layout.mask(records.SCALARS)] = np.arange(len(records.STATS)) == records.MEAN
    return present


def _without_idle_evidence(record: StepRecord) -> StepRecord:
    """Some kinds only serve to tell where a gradient was spoilt, so a step in which none was keeps none."""
    rows = record.layout.rows_by_kind
    if rows.keys().isdisjoint(records.EVIDENCE_KINDS):
        return record
    spoilt = record.non_finite()
    idle = [kind for kind, subject in records.EVIDENCE_KINDS.items() if not spoilt[rows.get(subject, [])].any()]
    return record.take(np.flatnonzero(~record.layout.mask(*idle)))
