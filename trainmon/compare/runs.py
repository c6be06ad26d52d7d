"""This module finds the first tensor, in execution order, whose statistics diverge between two runs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trainmon.compare.renaming import Renaming
from trainmon.detect import order
from trainmon.schema import kinds, records
from trainmon.schema.errors import InputError
from trainmon.schema.records import Layout, Series, StepRecord
from trainmon.store.frame import frame_of
from trainmon.store.msprobe_rows import execution_order
from trainmon.store.reader import Selection, last_step, read_file
from trainmon.store.runs import Run, choose_run, output_folder, require_runs
from trainmon.utils.progress import file_progress

WINDOW = 100
GROWTH_LINES = 12
# A gradient under NOISE * the step's largest RMS of its kind may be only rounding noise, so that is the least scale.
NOISE = 1e-3
_KEY = ["step", "kind", "name", "micro_step", "call", "owner", "stage"]
_SIZES = ("value", "norm", "rms", "std", "absmax")
_PLACES = ("min", "max", "mean")
_COUNTS = ("numel", "nans", "infs")
_LEFT_OUT = (kinds.UPDATE, *kinds.where(lambda kind: kind.is_auxiliary))
_PER_RANK = kinds.where(lambda kind: not kind.is_mergeable)
_OF_WEIGHTS = (kinds.PARAM_ORIGIN, kinds.PARAM_UPDATED, kinds.GRAD_REDUCED)
# msProbe rounds to six decimal places by default.
_MSPROBES_ROUNDING = 1e-6


def compare_runs(paths: list[Path], wanted: list[str | None], rename: Renaming, rtol: float) -> dict[str, Any]:
    """Compare the runs in two output folders, and return the result that `trainmon compare --json` prints."""
    notes: list[str] = []
    runs = [choose_run(require_runs(output_folder(one), notes), name) for one, name in zip(paths, wanted, strict=True)]
    leads = [run.attempts[-1].lead for run in runs]
    setups = [
        {"ranks": len(run.ranks), **lead.metadata.flat_setup(mapping)}
        for run, lead, mapping in zip(runs, leads, (rename, Renaming()), strict=True)
    ]
    by_rank = runs[0].ranks == runs[1].ranks
    if not by_rank:
        local = "activations and unreduced gradients, which are each rank's own"
        notes.append(f"the ranks differ, so {local}, are left out")
    tally = _Tally(rtol, 0.0 if all(lead.has_run_file for lead in leads) else _MSPROBES_ROUNDING)
    windows = list(_windows(runs))
    with file_progress("comparing", len(windows)) as advance:
        for window in windows:
            first = _rows(runs[0], window, rename, by_rank, notes)
            tally.add(first, _rows(runs[1], window, Renaming(), by_rank, notes))
            advance(window)
    spans = [_span_of(run) for run in runs]
    extent = "A has steps {} to {}, and B {} to {}".format(*spans[0], *spans[1])
    if not tally.kinds - {kinds.SCALARS}:
        raise InputError(f"the runs have no statistic of a tensor in common; {extent}; check collect, ops and --map")
    if spans[0] != spans[1]:
        notes.append(f"{extent}; only the steps that both recorded are compared")
    elif tally.lacks_steps:
        notes.append("the runs wrote the tensors of different steps; only the steps that both recorded are compared")
    if lapses := "; ".join(f"{', '.join(names)} at step {step}" for step, names in tally.lapses):
        notes.append(f"the runs may have parted unseen; these were last compared, and alike: {lapses}")
    if left_out := sorted(tally.seen - tally.kinds):
        notes.append(f"not compared, as the runs do not record them alike: {', '.join(left_out)}")
    if not all(lead.metadata.setup for lead in leads):
        notes.append("a run has not recorded its set-up, so that is not compared")
    if runs[0].attempts[0].lead.path.resolve() == runs[1].attempts[0].lead.path.resolve():
        notes.append("A and B are the same run; --run-a and --run-b choose others")
    only = [sorted(own - other) for own, other in (tally.weights, tally.weights[::-1])]
    return {
        "compared": "runs",
        "a": runs[0].label,
        "b": runs[1].label,
        "rtol": rtol,
        "differ": bool(tally.first or any(only)),
        "setup": _setup_differences(*setups),
        "steps": {"first": tally.steps[0]["step"], "last": tally.steps[-1]["step"], "count": len(tally.steps)},
        "kinds": sorted(tally.kinds),
        "rows": sum(step["rows"] for step in tally.steps),
        "largest_gap": max(step["gap"] for step in tally.steps),
        "only_in_a": only[0],
        "only_in_b": only[1],
        "first": tally.first,
        "growth": _thinned(tally.since_first()),
        "notes": list(dict.fromkeys(notes)),
    }


def _span_of(run: Run) -> tuple[int, int]:
    """Return the run's first and last step, as found in the first and last CSV files of its first rank."""
    folders = [attempt.lead for attempt in run.attempts if attempt.lead.csv_files]
    if not folders:
        raise InputError(f"run {run.label}: its first rank has no CSV files, so it cannot be compared")
    first = read_file(folders[0], folders[0].csv_files[0], Selection(), [])
    return int(first.keys["step"].min()) if first else 0, last_step(folders[-1])


def _windows(runs: list[Run]) -> Iterator[range]:
    """Yield ranges of `WINDOW` steps that cover all the steps for which both runs have files."""
    spans = [sorted({file[:2] for f in run.folders for file in f.csv_files}) for run in runs]
    if not all(spans):
        raise InputError(f"{'B' if spans[0] else 'A'} has no CSV files, so it cannot be compared")
    start, stop = max(own[0][0] for own in spans), min(max(last for _, last in own) for own in spans) + 1
    while start < stop:
        start = max(min(max(first, start) for first, last in own if last >= start) for own in spans)
        yield range(start, start + WINDOW)
        start += WINDOW


def _rows(run: Run, steps: range, rename: Renaming, by_rank: bool, notes: list[str]) -> pd.DataFrame:
    rows = frame_of([run], notes, steps=steps, merge=True)
    rows = rows[~rows.kind.isin(_LEFT_OUT if by_rank else (*_LEFT_OUT, *_PER_RANK))]
    rows = rows[(rows.kind != kinds.SCALARS) | ~rows.name.isin(records.OF_THE_MACHINE)]
    rows = rows[~rows["partial"]] if "partial" in rows else rows
    keys = {key: rows[key].fillna(0).astype(int) if key in rows else 0 for key in ("micro_step", "call", "pp_stage")}
    rows = rows.assign(**keys, name=rows.name.map({name: rename(name) for name in rows.name.unique()}))
    # Merged rows have no rank of their own, and pipeline stages are matched only if both runs have the same ranks.
    rows = rows.assign(owner=rows["rank"] * (by_rank & (rows.kind.isin(_PER_RANK) | (rows.pp_stage > 0))))
    return rows.assign(stage=rows.vpp_stage * by_rank).drop_duplicates(_KEY)


class _Tally:
    """A `_Tally` accumulates the gaps between two runs, one window of steps at a time.

    `seen` holds the kinds that either run has, and `kinds` holds the kinds that were compared. `lapses` holds the kinds
    that could not be compared all the way up to the first difference, under the last step at which they were.
    """

    def __init__(self, rtol: float, atol: float) -> None:
        self._rtol, self._atol = rtol, atol
        self.first: dict[str, Any] | None = None
        self.steps: list[dict[str, Any]] = []
        self.weights: tuple[set[str], set[str]] = set(), set()
        self.seen: set[str] = set()
        self.kinds: set[str] = set()
        self.lacks_steps = False
        self.lapses: list[tuple[int, list[str]]] = []
        self._last_alike: dict[str, int] = {}
        self._with_tensors: set[int] = set()

    def add(self, first: pd.DataFrame, second: pd.DataFrame) -> None:
        shared = set(first.kind) & set(second.kind) & set(_OF_WEIGHTS)
        for names, rows in zip(self.weights, (first, second), strict=True):
            names.update(rows.name[rows.kind.isin(shared)].unique())
        self.seen.update(first.kind.unique(), second.kind.unique())
        steps = [set(rows.step[rows.kind != kinds.SCALARS]) for rows in (first, second)]
        self.lacks_steps |= steps[0] != steps[1]
        if len(first) and len(second):
            # Per-call rows do not correspond where the runs split a batch differently, or only one merged the parts.
            last = [rows.groupby("step").micro_step.max() for rows in (first, second)]
            unlike = first.step.map(last[0]) != first.step.map(last[1])
            first = first[~(unlike & first.kind.isin(kinds.where(lambda kind: kind.is_per_call)))]
        pairs = first.merge(second, on=_KEY, suffixes=("", "_b")) if len(first) and len(second) else first[:0]
        ops = [op for op in (*_SIZES, *_PLACES, *_COUNTS) if op in pairs and f"{op}_b" in pairs]
        if not set(ops) - {"value", *_COUNTS}:
            pairs = pairs[pairs.kind == kinds.SCALARS]
        if not (len(pairs) and ops):
            return
        self.kinds.update(pairs.kind.unique())
        gaps = np.stack([self._gap(pairs, op) for op in ops], axis=1)
        pairs = pairs.assign(gap=gaps.max(axis=1), op=np.array(ops)[gaps.argmax(axis=1)])
        for step, rows in pairs.groupby("step"):
            worst, parted = rows.loc[rows.gap.idxmax()], rows.gap > self._rtol
            counts = {"step": int(step), "rows": len(rows), "parted": int(parted.sum())}
            self.steps.append({**counts, "gap": float(worst.gap), "kind": worst.kind, "name": worst["name"]})
            compared = set(rows.kind.unique())
            if compared - {kinds.SCALARS}:
                self._with_tensors.add(int(step))
            if not parted.any():
                self._last_alike.update(dict.fromkeys(compared, int(step)))
            elif self.first is None:
                self.first = _described(_earliest(rows, parted))
                self.lapses = self._lapses_at(int(step), compared)

    def _lapses_at(self, step: int, compared: set[str]) -> list[tuple[int, list[str]]]:
        by_step: dict[int, list[str]] = {}
        for kind, last in sorted(self._last_alike.items()):
            if last < step - 1 or kind not in compared:
                by_step.setdefault(last, []).append(kind)
        return sorted(by_step.items(), reverse=True)

    def since_first(self) -> list[dict[str, Any]]:
        """Return the step that parts first and the later ones, of which those with tensors are preferred."""
        steps = [step for step in self.steps if self.first and step["step"] >= self.first["step"]]
        return steps[:1] + ([step for step in steps[1:] if step["step"] in self._with_tensors] or steps[1:])

    def _gap(self, pairs: pd.DataFrame, op: str) -> np.ndarray:
        """Return max(|a - b| - atol, 0) / scale for the statistic `op` of each pair of rows.

        The scale takes the tensor's RMS into account, so that a mean near zero does not produce a large gap.
        """
        one, other = (pairs[name].to_numpy(float, na_value=np.nan) for name in (op, f"{op}_b"))
        scale = np.fmax(np.abs(one), np.abs(other))
        with np.errstate(all="ignore"):
            if op not in _COUNTS and "norm" in pairs:
                count = np.sqrt(pairs["numel"].to_numpy(float, na_value=np.nan)) if "numel" in pairs else 1.0
                rms = pd.Series(np.nan_to_num(pairs["norm"].to_numpy(float) / count, posinf=0), pairs.index)
                largest = rms.groupby([pairs.step, pairs.kind]).transform("max").to_numpy()
                floor = NOISE * largest * ~pairs.kind.isin((kinds.ACTV, *_OF_WEIGHTS[:2])).to_numpy()
                scale = np.fmax(scale, np.maximum(rms.to_numpy(), floor) * (count if op == "norm" else 1))
            gap = np.maximum(np.abs(one - other) - self._atol, 0) / scale
        is_same = (one == other) | (np.isnan(one) & np.isnan(other))
        # A NaN may only mean that merged shards lack the statistic. A real NaN shows in the norm and the counts.
        is_unknown = (np.isnan(one) | np.isnan(other)) & (op not in ("norm", "value"))
        return np.where(is_same | is_unknown, 0, np.nan_to_num(gap, nan=np.inf, posinf=np.inf))


def _earliest(rows: pd.DataFrame, parted: pd.Series) -> pd.Series:
    places = {}
    for (rank, stage), own in rows.groupby(["rank", "pp_stage"]):
        keys = own[["kind", "name", "vpp_stage", "micro_step", "call"]].itertuples(index=False)
        series = (Series(*key) if kinds.spec(key[0]).is_per_call else Series(*key[:3]) for key in keys)
        layout = Layout(tuple(series), ("",) * len(own))
        seq = own.seq.to_numpy(int) if "seq" in own and own.seq.notna().all() else execution_order(layout)
        record = StepRecord(0, layout, np.empty(0), np.empty(0), [], seq)
        found = order.positions(record, stage).tolist()
        places.update({index: (*place, rank) for index, place in zip(own.index, found, strict=True)})
    return rows.loc[min(rows.index[parted], key=places.__getitem__)]


def _described(row: pd.Series) -> dict[str, Any]:
    place = {key: int(row[key]) for key in ("step", "micro_step", "rank", "vpp_stage")}
    values = {"a": float(row[row.op]), "b": float(row[f"{row.op}_b"]), "gap": float(row.gap)}
    return {**place, "kind": row.kind, "name": row["name"], "op": row.op, **values}


def _thinned(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return at most `GROWTH_LINES` of `steps`, spaced geometrically so that the earliest are closest together."""
    if len(steps) <= GROWTH_LINES:
        return steps
    return [steps[place - 1] for place in np.unique(np.geomspace(1, len(steps), GROWTH_LINES).round().astype(int))]


def _setup_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[dict[str, Any]]:
    """List the settings that differ, within the sections that both runs recorded.

    A package that only one run imported is skipped, because its version in the other run is unknown.
    """
    sections = {key.partition(".")[0] for key in first} & {key.partition(".")[0] for key in second}
    keys = (key for key in {**first, **second} if key.partition(".")[0] in sections)
    keys = (key for key in keys if not key.startswith("packages.") or (key in first and key in second))
    return [{"key": key, "a": a, "b": b} for key in keys if (a := first.get(key)) != (b := second.get(key))]
