"""This module converts msProbe's CSV rows to trainmon's names, kinds and step numbers."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from trainmon.schema import kinds
from trainmon.schema.records import Layout, split_slot
from trainmon.schema.tables import RowTable, Texts
from trainmon.utils.patterns import drop_wrapper_names

# msProbe reads these kinds on entry to the optimizer step, so its row n holds the result of step n - 1.
LAGGING_KINDS = ("exp_avg", "exp_avg_sq")
KIND_NAMES = {"param": kinds.PARAM_ORIGIN}

_KIND_ORDER = (kinds.PARAM_ORIGIN, kinds.ACTV, kinds.ACTV_GRAD, kinds.GRAD_UNREDUCED, kinds.GRAD_REDUCED)


def own_names(names: Iterable[str]) -> dict[str, str | None]:
    """Map each of msProbe's names to the name in the unwrapped model, or to None for a wrapper's input or output."""
    own: dict[str, str | None] = {name: _in_root(drop_wrapper_names(name)) for name in names}
    # DDP prefixes every name with `module.`, and Megatron does so twice. The root's slots then belong to the wrapper.
    while inner := {key: name for key, name in own.items() if name and not name.startswith(".")}:
        if not all(name.startswith("module.") for name in inner.values()):
            break
        own = {key: _in_root(inner[key].removeprefix("module.")) if key in inner else None for key in own}
    return own


def _in_root(name: str) -> str:
    return f".{name}" if "." not in name and name.partition("_")[0] in ("input", "output") else name


def normalise(rows: RowTable) -> RowTable:
    """Convert msProbe's rows to trainmon's names, kinds and steps, and drop the rows of placeholders and wrappers."""
    names = rows.texts["name"]
    renamed = own_names(names.words)
    kept = np.array([renamed[word] is not None for word in names.words], bool)[names.codes] & ~_placeholders(rows)
    texts = {**rows.texts, "name": Texts(names.codes, [renamed[word] or "" for word in names.words])}
    keys = {**rows.keys, "step": rows.keys["step"] - (rows.kind in LAGGING_KINDS)}
    rows = replace(rows, kind=KIND_NAMES.get(rows.kind, rows.kind), keys=keys, texts=texts)
    return rows.take(np.flatnonzero(kept & (keys["step"] >= 0)))


def _placeholders(rows: RowTable) -> np.ndarray:
    """Return a mask of the `nan` rows that stand for a missing tensor. A real NaN has a dtype and finite counts."""
    blank = (np.isnan(rows.values) | ~rows.present).all(axis=1)
    if "dtype" in rows.texts:
        dtypes = rows.texts["dtype"]
        return blank & np.array([word.lower() in ("nan", "") for word in dtypes.words], bool)[dtypes.codes]
    if {"nans", "zeros"} & set(rows.measures):
        return blank
    # Without a dtype or counts, a NaN is taken as real if its step also has one in a tensor that is never missing.
    names = rows.texts["name"]
    is_optional = np.array([may_be_missing(rows.kind, word) for word in names.words], bool)[names.codes]
    return blank & ~np.isin(rows.keys["step"], rows.keys["step"][blank & ~is_optional])


def may_be_missing(kind: str, name: str) -> bool:
    """Return whether msProbe may write a placeholder for a row: one of several slots, or an input's gradient."""
    slot = name.rpartition(".")[2]
    return kind in (kinds.ACTV, kinds.ACTV_GRAD) and ("_" in slot or (kind, slot) == (kinds.ACTV_GRAD, "input"))


def execution_order(layout: Layout) -> np.ndarray:
    """Return each row's `seq` in execution order. msProbe writes its rows in the order in which modules finish."""
    spans: dict[tuple[object, ...], tuple[int, int]] = {}
    for row, series in enumerate(layout.series):
        if series.kind in (kinds.ACTV, kinds.ACTV_GRAD):
            module = series.name
            while module:
                module = module.rpartition(".")[0]
                key = (series.kind, series.vpp_stage, series.micro_step, module)
                spans[key] = (spans.get(key, (row,))[0], row)

    def position(row: int) -> tuple[int, ...]:
        series = layout.series[row]
        kind = _KIND_ORDER.index(series.kind) if series.kind in _KIND_ORDER else len(_KIND_ORDER)
        if series.kind not in (kinds.ACTV, kinds.ACTV_GRAD):
            return kind + (series.kind == kinds.PARAM_UPDATED), row
        module, side = split_slot(series.name)
        first, last = spans.get((series.kind, series.vpp_stage, series.micro_step, module), (row, row))
        opens = (side == "input") == (series.kind == kinds.ACTV)
        return kind, series.micro_step or 0, *((first, 0, len(module)) if opens else (last, 1, -len(module)))

    return np.argsort(sorted(range(len(layout)), key=position))
