"""This module turns a step's row buffers into a `StepRecord`, with one row per series in the order of execution."""

import math
from collections import deque
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import compress, starmap
from operator import itemgetter, not_
from typing import Any

import numpy as np

from trainmon.collect.buffers import (
    CARRIED,
    LOSS_TERM,
    NORM_TERM,
    OWN_SCALAR,
    SHARDED_NORM_TERM,
    RowBuffer,
    measure_key,
)
from trainmon.schema import kinds, records
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.evidence import Evidence
from trainmon.schema.loop import LoopReport
from trainmon.schema.records import Layout, Series, StepRecord
from trainmon.stats.device_time import DeviceTime
from trainmon.stats.results import Transfer, row_of

_POOLED_KINDS = (kinds.SCALARS, kinds.ACTV_GRAD_PART, kinds.COLLECTIVES, kinds.EVALUATION)
_NORMS = {NORM_TERM: records.GRAD_NORM, SHARDED_NORM_TERM: records.GRAD_NORM_PART}
_FINAL_NORMS = {kind: Series(kinds.SCALARS, name) for kind, name in _NORMS.items()}
_SPECIAL_KINDS = frozenset((*_POOLED_KINDS, *_NORMS, OWN_SCALAR, LOSS_TERM, CARRIED))
_KIND = itemgetter(0)
_NEED_ELEMENTS = [records.MIN, records.MAX, records.MEAN, records.STD, records.ZEROS]


class RecordBuilder:
    """A `RecordBuilder` starts the copy from the devices as it is made, so that `finish` can run on another thread."""

    def __init__(
        self,
        step: int,
        buffers: Sequence[RowBuffer],
        errors: ErrorBoundary,
        loop: LoopReport | None = None,
        evidence: Evidence | None = None,
    ) -> None:
        self.step, self._loop, self._evidence, self._errors = step, loop, evidence, errors
        self._row_buffers = [rows for rows in buffers if rows.series or (rows.notes and evidence)]
        tables = list(dict.fromkeys(rows.table for rows in self._row_buffers))
        for table in tables:
            table.launch()
        self._transfer = Transfer(tables)
        offsets = dict(zip(tables, self._transfer.offsets, strict=False))
        self._offsets = [offsets[rows.table] for rows in self._row_buffers]

    @property
    def logged_names(self) -> set[str]:
        return {key.name for rows in self._row_buffers if rows.is_logged for key in rows.series}

    @property
    def device_time(self) -> DeviceTime:
        """Return how long the kernels of these rows took on their devices. Call this after `finish`."""
        return self._transfer.device_time

    def wait(self) -> None:
        """Wait until the devices have finished the step and its copy."""
        self._transfer.wait_for_copies()

    def extend(self, later: "RecordBuilder") -> None:
        """Take over the rows of `later`, which were logged for the same step."""
        transfer, row_buffers, offsets = later._transfer, later._row_buffers, later._offsets  # noqa: SLF001
        shift = self._transfer.extend(transfer)
        self._row_buffers += row_buffers
        self._offsets += [offset + shift for offset in offsets]

    def finish(self) -> StepRecord | None:
        """Wait for the copy and return the record, or None if nothing was observed."""
        if not self._row_buffers:
            return None
        series: list[Series] = []
        row_numbers: list[int] = []
        seqs: list[int] = []
        shapes: list[Any] = []
        dtypes: list[Any] = []
        for rows in self._row_buffers:
            series += _placed(rows)
            row_numbers += rows.table_rows
            seqs += rows.seqs
            shapes += rows.shapes
            dtypes += rows.dtypes
        offsets = np.array(self._offsets).repeat([len(rows.table_rows) for rows in self._row_buffers])
        table_rows = np.fromiter(row_numbers, np.int64, len(row_numbers)) + offsets
        measured = self._transfer.wait().take(table_rows, axis=0)
        if self._transfer.vectors:
            self._apply_notes()

        order = np.fromiter(seqs, np.int64, len(seqs)).argsort(kind="stable")
        if not (measured[:, records.NUMEL].all() and np.isfinite(measured[:, records.MEAN]).all()):
            order = order[self._observed(series, table_rows, measured)[order]]
        if not len(order):
            return None
        # Some kinds only show where a value became non-finite, so they are dropped from a step in which none did.
        plan = _plan_for(series, dtypes, order)
        idle = tuple(kind for kind, own in plan.evidence.items() if _is_clean(kind, measured[own]))
        for index in plan.carried:
            if self._loop is not None:
                self._loop.note_carried(series[index][1:3], float(measured[index, records.NORM]))
        plan = plan.without((*idle, CARRIED) if plan.carried else idle)
        if not len(plan.order):
            return None
        record = plan.apply(self.step, measured, shapes)
        record.loop, record.evidence = self._loop, self._evidence
        if any(rows.finishes for rows in self._row_buffers):
            self._add_measures(record, table_rows[plan.last])
        record.labels = {key: labels for rows in self._row_buffers for key, labels in rows.labels.items()}
        return record

    def _apply_notes(self) -> None:
        for rows, offset in zip(self._row_buffers, self._offsets, strict=True):
            for row, note in rows.notes.items():
                if self._evidence is not None:
                    with np.errstate(all="ignore"):
                        note(self._evidence, self._transfer.vectors[offset + row].astype(float))

    def _add_measures(self, record: StepRecord, table_rows: np.ndarray) -> None:
        record.columns = record.layout.derive(_columns)
        added = (0, 0), (0, len(record.columns) - len(records.STATS))
        record.values, record.present = np.pad(record.values, added), np.pad(record.present, added)
        placed = zip(self._row_buffers, self._offsets, strict=True)
        finishes = {offset + row: finish for rows, offset in placed for row, finish in rows.finishes.items()}
        for row in np.flatnonzero(record.layout.where(lambda kind: kind.measures)).tolist():
            with np.errstate(all="ignore"):
                found = finishes[table_rows[row]](self._transfer.vectors[table_rows[row]].astype(float))
            columns = list(map(record.columns.index, found))
            record.values[row, columns], record.present[row, columns] = list(found.values()), True

    def _observed(self, series: list[Series], table_rows: np.ndarray, measured: np.ndarray) -> np.ndarray:
        observed = np.ones(len(series), bool)
        missed: dict[str, list[str]] = {}
        for index in np.flatnonzero(measured[:, records.NUMEL] == 0).tolist():
            key, reason = series[index], self._transfer.unobservable.get(int(table_rows[index]))
            if reason is not None:
                key = _final(key)
                missed.setdefault(reason, []).append(f"{key.kind}/{key.name}")
                if key.kind == kinds.ACTV and self._evidence is not None:
                    self._evidence.unseen.add((records.split_slot(key.name)[0], key.vpp_stage))
            observed[index] = reason is None and key.kind not in (kinds.UPDATE, kinds.SCALARS, OWN_SCALAR)
        for reason, names in missed.items():
            self._errors.not_observed(reason, *names)
        if any(f"{kinds.SCALARS}/{norm}" in names for names in missed.values() for norm in _NORMS.values()):
            observed &= [key.kind not in _NORMS for key in series]  # The norm of only some gradients would mislead.
        roots = [
            index
            for index in np.flatnonzero(~np.isfinite(measured[:, records.MEAN]))
            if series[index].kind == LOSS_TERM
        ]
        if roots and any(key.name == records.LOSS_SCALE for key in series):
            observed &= [key.kind != LOSS_TERM for key in series]  # The scale may be what made the root overflow.
        return observed


def _is_clean(kind: str, measured: np.ndarray) -> bool:
    """Return whether rows hold no bad value. In a buffer or an output, -inf is a mask."""
    if kinds.spec(kind).is_gradient:
        return bool(np.isfinite(measured[:, : records.NANS]).all())
    return bool((measured[:, records.MAX] < np.inf).all())


def _final(key: Series) -> Series:
    return Series(kinds.SCALARS, key.name) if key.kind in (OWN_SCALAR, LOSS_TERM) else _FINAL_NORMS.get(key.kind, key)


def _placed(rows: RowBuffer) -> Sequence[Series]:
    if not rows.micro_step and not rows.earlier_calls:
        return rows.series
    return _shifted(tuple(rows.series), rows.micro_step, tuple(rows.earlier_calls.items()))


@lru_cache(maxsize=256)
def _shifted(keys: tuple[Series, ...], micro_step: int, earlier_calls: tuple[Any, ...]) -> tuple[Series, ...]:
    earlier = dict(earlier_calls)

    def shift(key: Series) -> Series:
        is_counted_apart = kinds.spec(key.kind).measures or key.kind == kinds.BATCH
        module = measure_key(key) if is_counted_apart else (key.vpp_stage, records.split_slot(key.name)[0])
        return key._replace(micro_step=micro_step, call=key.call + earlier.get(module, 0))

    return tuple(key if key.micro_step is None else shift(key) for key in keys)


def _members(series: list[Series], listed: list[int]) -> dict[Series, list[int]]:
    """Group the entries `listed`, which are of `_SPECIAL_KINDS`, by the series of the row that they make."""
    logged = {series[index] for index in listed if series[index].kind == kinds.SCALARS}
    # A logged loss replaces the one in the model's output, and either replaces the roots of the backward.
    own = {series[index].name for index in listed if series[index].kind == OWN_SCALAR}
    members: dict[Series, list[int]] = {}
    for index in listed:
        entry = series[index]
        key = _final(entry)
        if (key is entry or key not in logged) and not (entry.kind == LOSS_TERM and entry.name in own):
            members.setdefault(key, []).append(index)
    return members


@cache
def _dtype_name(kind: str, dtype: object) -> str:
    return "" if kinds.spec(kind).is_value else str(dtype)


class _Plan:
    """A `_Plan` maps the entries of a step's buffers to the rows of its record.

    Entries of one series are pooled for the kinds in `_POOLED_KINDS`. For any other kind, the last entry is kept.
    """

    def __init__(self, series: list[Series], dtypes: list[Any], order: np.ndarray) -> None:
        """Plan the rows for the entries whose indices `order` lists, in the order of execution."""
        self.series, self.dtypes, self.order, self.order_bytes = series, dtypes, order, order.tobytes()
        listed = order.tolist()
        is_special = list(map(_SPECIAL_KINDS.__contains__, map(_KIND, map(series.__getitem__, listed))))
        members = _members(series, list(compress(listed, is_special)))
        # Most entries are ordinary, and are only passed through calls that run no Python.
        ordinary = list(compress(listed, map(not_, is_special)))
        last = dict(zip(map(series.__getitem__, ordinary), ordinary, strict=True))
        last.update((key, group[-1]) for key, group in members.items())
        key_of = dict(zip(last.values(), last, strict=True))
        self._last_listed = list(filter(key_of.__contains__, listed))
        self.last, keys = np.array(self._last_listed, int), tuple(map(key_of.__getitem__, self._last_listed))
        forms = zip(map(_KIND, keys), map(dtypes.__getitem__, self._last_listed), strict=True)
        self._layout = records.shared_layout(keys, tuple(starmap(_dtype_name, forms)))

        rows = compress(range(len(keys)), map(members.__contains__, keys))
        groups = {row: members[keys[row]] for row in rows}
        self._norms = {row: np.array(group) for row, group in groups.items() if series[group[-1]].kind in _NORMS}
        self._sums = {row: np.array(group) for row, group in groups.items() if series[group[-1]].kind == LOSS_TERM}
        combined = self._norms.keys() | self._sums.keys()
        self._pooled_rows = [row for row, group in groups.items() if len(group) > 1 and row not in combined]
        self._pooled_entries = np.array([index for row in self._pooled_rows for index in groups[row]], int)
        self._pooled_starts = np.cumsum([0, *(len(groups[row]) for row in self._pooled_rows[:-1])])

        # Each kind of evidence maps to its own entries and to the entries that it would explain.
        self.evidence = {
            kind: self.last[self._layout.mask(kind, subject)]
            for kind in self._layout.rows_by_kind
            if (subject := kinds.spec(kind).explains)
        }
        self.carried = [index for key, group in members.items() if key.kind == CARRIED for index in group]
        self._without: dict[tuple[str, ...], _Plan] = {}

    def without(self, idle: tuple[str, ...]) -> "_Plan":
        if idle and idle not in self._without:
            order = self.order[~records.each(idle.__contains__, list(map(_KIND, self.series)))[self.order]]
            self._without[idle] = _Plan(self.series, self.dtypes, order)
        return self._without[idle] if idle else self

    def apply(self, step: int, measured: np.ndarray, shapes: list[Any]) -> StepRecord:
        values = _widened(measured.take(self.last, axis=0))
        if self._pooled_rows:
            pooled = _widened(measured[self._pooled_entries])
            values[self._pooled_rows], _ = records.pool_stats(pooled, np.ones(pooled.shape, bool), self._pooled_starts)
        for row, entries in self._norms.items():
            values[row, : records.MEASURED] = row_of(records.total_norm(measured[entries, records.NORM].tolist()))
        for row, entries in self._sums.items():
            values[row, : records.MEASURED] = row_of(sum(measured[entries, records.MEAN].tolist()))
        skipped = self._layout.scalar_rows.get(records.SKIPPED)
        if skipped is not None:
            values[skipped, records.MEAN] = math.ceil(min(1.0, values[skipped, records.MEAN]))

        if values[:, records.NUMEL].all():
            present = self._layout.derive(_all_stats).copy()
            values[:, records.RMS] = values[:, records.NORM] / np.sqrt(values[:, records.NUMEL])
            values[:, records.ABSMAX] = np.abs(np.maximum(-values[:, records.MIN], values[:, records.MAX]))
        else:
            present = self._layout.derive(_measured_stats).copy()
            present[np.flatnonzero(values[:, records.NUMEL] == 0)[:, None], _NEED_ELEMENTS] = False
            records.derive_stats(values, present)
        kept_shapes = list(map(shapes.__getitem__, self._last_listed))
        return StepRecord(step, self._layout, values, present, kept_shapes, np.arange(len(values)))


_recent_plans: deque[_Plan] = deque(maxlen=16)


def _plan_for(series: list[Series], dtypes: list[Any], order: np.ndarray) -> _Plan:
    """Return a cached or new plan. A steady run repeats the same objects, so comparing is far cheaper than hashing."""
    order_bytes = order.tobytes()
    for plan in tuple(_recent_plans):
        if plan.order_bytes == order_bytes and plan.series == series and plan.dtypes == dtypes:
            plan.series = series
            return plan
    plan = _Plan(series, dtypes, order)
    _recent_plans.appendleft(plan)
    return plan


def _widened(measured: np.ndarray) -> np.ndarray:
    values = np.zeros((len(measured), len(records.STATS)))
    values[:, : records.MEASURED] = measured
    return values


def _measured_stats(layout: Layout) -> np.ndarray:
    present = np.zeros((len(layout), len(records.STATS)), bool)
    present[:, : records.CHECKSUM] = True
    present[:, records.CHECKSUM] = layout.where(lambda kind: kind.has_checksum)
    present[layout.where(lambda kind: kind.is_value)] = np.arange(len(records.STATS)) == records.MEAN
    present[layout.where(lambda kind: kind.measures)] = False
    return present


def _all_stats(layout: Layout) -> np.ndarray:
    """Mark the measured and the derived statistics, for a step in which no tensor is empty."""
    present = _measured_stats(layout)
    records.derive_stats(np.ones(present.shape), present)
    return present


def _columns(layout: Layout) -> tuple[str, ...]:
    own = (name for kind, entry in kinds.KINDS.items() if kind in layout.rows_by_kind for name in entry.measures)
    return tuple(dict.fromkeys((*records.STATS, *own)))
