"""This module streams a rank folder's CSV files, as rows or as the step records that they were written from."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from trainmon.schema import kinds, records
from trainmon.schema.errors import InputError, suggest
from trainmon.schema.names import JOURNAL_FILE
from trainmon.schema.records import Layout, Series, Shape, StepRecord
from trainmon.schema.tables import Numbering, RowTable
from trainmon.store import msprobe_rows as msprobe
from trainmon.store.csv_reader import read_rows
from trainmon.store.journal import read_journal
from trainmon.store.runs import CsvFile, RankFolder, Run


@dataclass(frozen=True)
class Selection:
    """A `Selection` picks the steps in [start, stop) of the given kinds, or of all kinds if `kinds` is None."""

    start: float = 0
    stop: float = math.inf
    kinds: Collection[str] | None = None
    # The files are being written, so nobody has sorted their rows, and a read may skip to `start`.
    is_live: bool = False

    def files(self, folder: RankFolder) -> list[CsvFile]:
        return [
            file
            for file in folder.csv_files
            if (self.kinds is None or kind_of(file) in self.kinds)
            and file.last >= self.start
            and _earliest(folder, file) < self.stop
        ]


def kind_of(file: CsvFile) -> str:
    return msprobe.KIND_NAMES.get(file.kind, file.kind)


def check_kinds(kind_names: Collection[str] | None, runs: Sequence[Run]) -> None:
    """Raise InputError for an unknown kind. A known kind that `runs` merely lack is not an error."""
    folders = (folder for run in runs for folder in run.folders) if kind_names else ()
    known = {kind_of(file) for folder in folders for file in folder.csv_files}
    for kind in kind_names or ():
        if kind not in {*known, *kinds.KINDS, "exp_avg", "exp_avg_sq"}:
            raise InputError(f"no kind {kind!r}{suggest(str(kind), sorted(known))}")


def _earliest(folder: RankFolder, file: CsvFile) -> int:
    return file.first - (not folder.has_run_file and file.kind in msprobe.LAGGING_KINDS)


def in_our_terms(folder: RankFolder, rows: RowTable) -> RowTable:
    """Return `rows`, converted to trainmon's conventions if msProbe wrote them."""
    return rows if folder.has_run_file or "seq" in rows.keys else msprobe.normalise(rows)


def read_file(folder: RankFolder, file: CsvFile, selection: Selection, notes: list[str]) -> RowTable | None:
    rows = read_rows(file.path, file.kind, notes, selection.start if selection.is_live else 0)
    if rows is None:
        return None
    rows = in_our_terms(folder, rows)
    wanted = (rows.keys["step"] >= selection.start) & (rows.keys["step"] < selection.stop)
    return rows if wanted.all() else rows.take(np.flatnonzero(wanted))


def last_step(folder: RankFolder) -> int:
    """Return the last step in a folder's CSV files, else in its journal, else -1. Every recorded step has scalars."""
    for file in reversed(Selection(kinds=[kinds.SCALARS]).files(folder) or folder.csv_files):
        if rows := read_file(folder, file, Selection(), []):
            return int(rows.keys["step"].max())
    return max((last for _, last in read_journal(folder.path / JOURNAL_FILE, []).judged.values()), default=-1)


class _Block(NamedTuple):
    """A `_Block` holds one file's rows of one step."""

    ids: np.ndarray
    values: np.ndarray
    present: np.ndarray
    seq: np.ndarray | None
    extra_columns: tuple[str, ...]
    shapes: list[Shape | None]


class RecordReader:
    """A `RecordReader` rebuilds step records from CSV files, with one range of steps in memory at a time.

    The rebuilt records have no derived statistics. They have only the batch's shapes, since a rescan needs no others.
    """

    def __init__(self, notes: list[str], on_file: Callable[[CsvFile], object] = lambda file: None) -> None:
        self._notes, self._on_file = notes, on_file
        self._ids: Numbering[tuple[Series, str]] = Numbering()
        self._layout = lru_cache(maxsize=16)(self._make_layout)

    def read(self, folder: RankFolder, selection: Selection) -> Iterator[StepRecord]:
        """Yield the selected records of `folder` in ascending order of step."""
        pending: dict[int, list[_Block]] = {}
        done = -1
        for file in sorted(selection.files(folder), key=lambda file: _earliest(folder, file)):
            for done in sorted(step for step in pending if step < _earliest(folder, file)):
                yield self._record(done, pending.pop(done))
            rows = read_file(folder, file, selection, self._notes)
            for step, block in self._blocks(rows) if rows else ():
                if step > done:
                    pending.setdefault(step, []).append(block)
                else:
                    self._notes.append(f"{file.path}: skipped step {step}, which is outside the range in its name")
            self._on_file(file)
        for step in sorted(pending):
            yield self._record(step, pending[step])

    def records_of(self, tables: list[RowTable]) -> Iterator[StepRecord]:
        """Combine row tables of several kinds into records, in ascending order of step."""
        by_step: dict[int, list[_Block]] = {}
        for step, block in (item for rows in tables for item in self._blocks(rows)):
            by_step.setdefault(step, []).append(block)
        return (self._record(step, by_step[step]) for step in sorted(by_step))

    def _blocks(self, rows: RowTable) -> Iterator[tuple[int, _Block]]:
        if (np.diff(rows.keys["step"]) < 0).any():
            rows = rows.take(np.argsort(rows.keys["step"], kind="stable"))
        extra, (values, present) = rows.extra_columns, rows.statistics()
        ids, steps, seq = self._identify(rows), rows.keys["step"], rows.keys.get("seq")
        edges = [0, *(np.flatnonzero(np.diff(steps)) + 1).tolist(), len(rows)]
        shapes = _batch_shapes(rows)
        for part in map(slice, edges, edges[1:]):
            order = None if seq is None else seq[part]
            yield int(steps[part.start]), _Block(ids[part], values[part], present[part], order, extra, shapes[part])

    def _identify(self, rows: RowTable) -> np.ndarray:
        """Return an id for each row's series and dtype. The ids are the same across files."""
        names, dtypes = rows.texts["name"], rows.texts.get("dtype")
        micro_steps, calls = rows.keys.get("micro_step"), rows.keys.get("call")
        combined = names.codes
        for column in (rows.keys["vpp_stage"], micro_steps, calls, dtypes.codes if dtypes else None):
            if column is not None and column.min() != column.max():
                combined = _numbered(combined)[1] * len(rows) + _numbered(column)[1]
        firsts, inverse = _numbered(combined)
        ids = []
        for row in firsts.tolist():
            micro_step = None if micro_steps is None else int(micro_steps[row])
            call = 0 if calls is None else int(calls[row])
            name, stage = names.words[names.codes[row]], int(rows.keys["vpp_stage"][row])
            series = Series(rows.kind, name, stage, micro_step, call)
            ids.append(self._ids((series, dtypes.words[dtypes.codes[row]] if dtypes else "")))
        return np.array(ids, np.int64)[inverse]

    def _make_layout(self, ids: bytes) -> tuple[Layout, np.ndarray]:
        """Return the layout for `ids` and the indices of its rows. If a series repeats, its last row wins."""
        known = [self._ids.keys[number] for number in np.frombuffer(ids, np.int64).tolist()]
        rows = list({series: row for row, (series, _) in enumerate(known)}.values())
        return Layout(tuple(known[row][0] for row in rows), tuple(known[row][1] for row in rows)), np.array(rows)

    def _record(self, step: int, blocks: list[_Block]) -> StepRecord:
        layout, rows = self._layout(b"".join([block.ids.tobytes() for block in blocks]))
        extra = tuple(dict.fromkeys(name for block in blocks for name in block.extra_columns))
        values = np.concatenate([_widened(block.values, block.extra_columns, extra) for block in blocks])
        present = np.concatenate([_widened(block.present, block.extra_columns, extra) for block in blocks])
        given = [block.seq for block in blocks if block.seq is not None]
        seq = np.concatenate(given)[rows] if len(given) == len(blocks) else layout.derive(msprobe.execution_order)
        shapes = list(chain.from_iterable(block.shapes for block in blocks))
        if len(rows) < len(values):
            values, present, shapes = values[rows], present[rows], [shapes[row] for row in rows.tolist()]
        return StepRecord(step, layout, values, present, shapes, seq, (*records.STATS, *extra))


def _batch_shapes(rows: RowTable) -> list[Shape | None]:
    if rows.kind != kinds.BATCH or "shape" not in rows.texts:
        return [None] * len(rows)
    return [tuple(map(int, re.findall(r"\d{1,18}", text))) if text else None for text in rows.texts["shape"].decoded()]


def _numbered(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index of each distinct value, and each element's index among the distinct values."""
    _, firsts, inverse = np.unique(column, return_index=True, return_inverse=True)
    return firsts, inverse


def _widened(cells: np.ndarray, own: tuple[str, ...], extra: tuple[str, ...]) -> np.ndarray:
    if own == extra:
        return cells
    fixed = len(records.STATS)
    wide = np.zeros((len(cells), fixed + len(extra)), cells.dtype)
    wide[:, [*range(fixed), *(fixed + extra.index(name) for name in own)]] = cells
    return wide
