"""This module loads runs as tidy pandas DataFrames."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trainmon.schema import records
from trainmon.schema.errors import InputError, logger
from trainmon.schema.kinds import CALL_LABELS, spec
from trainmon.schema.records import StepRecord
from trainmon.schema.tables import RowTable
from trainmon.store.gather import Gatherer
from trainmon.store.merge import Merger
from trainmon.store.reader import Selection, check_kinds, read_file
from trainmon.store.runs import Attempt, Run, choose_run, output_folder, require_runs
from trainmon.store.sharding import Sharding
from trainmon.utils.patterns import PatternError, Patterns

_KEY = ["run", "attempt", "rank", "pp_stage", "kind", "vpp_stage", "name", "step", "micro_step", "call"]
_FIRST = _KEY[:-1]
_LAST = ["value", "shape", "dtype", "infs", "numel", "seq", "call", "checksum", *CALL_LABELS, "partial", "abandoned"]
_TYPES = {**dict.fromkeys(("micro_step", "seq", "call", "checksum", "sequence", "bytes"), "Int64"), "partial": "bool"}


def load(
    path: str | os.PathLike[str],
    *,
    run: str | None = None,
    ranks: int | Iterable[int] | None = None,
    kinds: str | Iterable[str] | None = None,
    names: str | Iterable[str] | None = None,
    steps: int | Iterable[int] | None = None,
    abandoned: bool = False,
    merge: bool = False,
) -> pd.DataFrame:
    """Return every recorded row under `path`, an output folder or a rank folder written by trainmon or msProbe.

    Files that `run`, `ranks`, `kinds` and `steps` rule out are not opened. `names` takes patterns as `targets`
    does. With `abandoned`, steps that a resume repeated are included, and the columns `attempt` and `abandoned`
    distinguish them. With `merge`, each weight, reduced gradient, optimizer state and scalar has one row for all ranks.
    """
    notes: list[str] = []
    runs = require_runs(output_folder(os.fspath(path)), notes)
    runs = runs if run is None else [choose_run(runs, run)]
    check_kinds(_listed(kinds), runs)
    try:
        patterns = None if names is None else Patterns(_listed(names))
        frame = frame_of(runs, notes, _listed(ranks), _listed(kinds), patterns, _listed(steps), abandoned, merge)
    except PatternError as error:
        raise InputError(f"names: {error}") from None
    if notes and frame.empty:
        raise InputError(notes[0])
    filters = {"ranks": ranks, "names": names, "steps": steps}
    if frame.empty and (given := [key for key, one in filters.items() if one is not None]):
        thinning = "" if steps is None else ". A run may leave out the tensors of some steps"
        notes.append(f"load found no row; check {' and '.join(given)}{thinning}")
    for note in dict.fromkeys(notes):
        logger.warning("trainmon: %s", note)
    return frame


def frame_of(
    runs: list[Run],
    notes: list[str],
    ranks: Any = None,
    kinds: Any = None,
    patterns: Patterns | None = None,
    steps: Any = None,
    abandoned: bool = False,
    merge: bool = False,
) -> pd.DataFrame:
    """Return the rows of `runs` as `load` does, but add problems to `notes` instead of logging them."""
    (start, stop), frames = _bounds(steps), []
    for found in runs:
        for number, attempt in enumerate(found.attempts):
            selection = Selection(start, stop if abandoned else min(stop, attempt.abandoned_from), kinds)
            for rows, owner in _read(attempt, selection, ranks, merge, notes):
                if rows := _filtered(rows, patterns, steps):
                    frame = _frame(rows).assign(run=found.id, attempt=number, **owner)
                    frames.append(frame.assign(abandoned=frame["step"] >= attempt.abandoned_from))
    frame = _tidy(frames)
    return frame if abandoned else frame.drop(columns=["attempt", "abandoned"], errors="ignore")


def _read(
    attempt: Attempt, selection: Selection, ranks: Any, merge: bool, notes: list[str]
) -> Iterator[tuple[RowTable, dict[str, Any]]]:
    """Yield an attempt's row tables, each with the constant columns that the table lacks, such as `rank`."""
    merged = attempt.described if merge else []
    for tables in Merger(Sharding(merged, notes), Gatherer(notes)).merge(selection) if merged else ():
        for rows in tables:
            yield rows if ranks is None else rows.take(np.flatnonzero(np.isin(rows.keys["rank"], list(ranks)))), {}
    for folder in attempt.folders:
        owner = {"rank": folder.rank, **({"pp_stage": folder.pp_stage, "partial": False} if merge else {})}
        for file in selection.files(folder) if ranks is None or folder.rank in ranks else ():
            is_merged = merge and folder.has_run_file and spec(file.kind).is_mergeable
            if not is_merged and (found := read_file(folder, file, selection, notes)):
                yield found, owner


def record_frame(step_records: Sequence[StepRecord], ops: Sequence[str], run: str, rank: int) -> pd.DataFrame:
    """Return the DataFrame that `load` would return for the in-memory records of one step."""
    frames = []
    for record in step_records:
        for kind, rows in record.layout.rows_by_kind.items():
            series = [record.layout.series[row] for row in rows]
            cells: dict[str, Any] = {
                **{key: [getattr(one, key) for one in series] for key in ("vpp_stage", "name", "micro_step", "call")},
                "step": record.step,
                "shape": ["" if (shape := record.shapes[row]) is None else str(list(shape)) for row in rows],
                "dtype": [record.layout.dtypes[row] for row in rows],
                "seq": record.seq[rows],
                **{key: [record.labels.get(one, {}).get(key) for one in series] for key in spec(kind).labels},
            }
            values = np.where(record.present[rows], record.values[rows], np.nan)
            cells.update(zip(record.columns, values.T, strict=True), value=values[:, records.MEAN])
            frame = pd.DataFrame({column: cells[column] for column in record.layout.csv_columns(kind, ops)})
            frames.append(frame.assign(run=run, rank=rank, kind=kind))
    return _tidy(frames)


def _listed(value: Any) -> Any:
    if value is None or isinstance(value, range):
        return value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _bounds(steps: Any) -> tuple[float, float]:
    if steps is None:
        return 0, np.inf
    ends = [steps[0], steps[-1]] if isinstance(steps, range) and steps else steps
    if not all(isinstance(step, int | np.integer) for step in ends):
        raise InputError(f"steps must be whole numbers, not {steps!r}")
    return (min(ends), max(ends) + 1) if ends else (0, 0)


def _filtered(rows: RowTable, patterns: Patterns | None, steps: Any) -> RowTable:
    kept = np.ones(len(rows), bool)
    if steps is not None:
        kept &= np.isin(rows.keys["step"], [step for step in np.unique(rows.keys["step"]).tolist() if step in steps])
    if patterns is not None:
        names, stages = rows.texts["name"], rows.keys["vpp_stage"]
        for stage in np.unique(stages).tolist():
            matching = np.array([patterns.matches(word, stage) for word in names.words], bool)
            kept &= matching[names.codes] | (stages != stage)
    return rows.take(np.flatnonzero(kept))


def _frame(rows: RowTable) -> pd.DataFrame:
    measures = dict(zip(rows.measures, np.where(rows.present, rows.values, np.nan).T, strict=True))
    texts = {name: column.decoded() for name, column in rows.texts.items()}
    return pd.DataFrame({**rows.keys, **texts, **measures, "kind": rows.kind})


def _tidy(frames: list[pd.DataFrame]) -> pd.DataFrame:
    if not frames:
        return pd.DataFrame(columns=[name for name in _FIRST if name not in ("attempt", "pp_stage")])
    frame = pd.concat(frames, ignore_index=True)
    frame = frame.drop_duplicates([name for name in _KEY if name in frame], keep="last")
    frame = frame.astype({name: kind for name, kind in _TYPES.items() if name in frame})
    run_order = {run: number for number, run in enumerate(frame["run"].unique())}
    by = [name for name in ("run", "attempt", "rank", "step", "seq") if name in frame]
    frame = frame.sort_values(by, key=lambda column: column.map(run_order) if column.name == "run" else column)
    middle = [name for name in frame if name not in _FIRST + _LAST]
    return frame[[name for name in (*_FIRST, *middle, *_LAST) if name in frame]].reset_index(drop=True)
