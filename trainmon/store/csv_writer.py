"""Formats a step's rows as CSV, with one format string per kind, made once per layout."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from trainmon import records
from trainmon.records import Layout, Shape, StepRecord
from trainmon.store.disk import Write
from trainmon.store.names import escape_cell

_PER_CALL_KINDS = (records.ACTV, records.ACTV_GRAD, *records.EVIDENCE_KINDS)
_CHECKSUM_KINDS = (records.PARAM_ORIGIN, records.PARAM_UPDATED)
_STEP = "\0"


def columns_of(kind: str, ops: Sequence[str]) -> list[str]:
    if kind == records.SCALARS:
        return ["vpp_stage", "name", "step", "value", "seq"]
    per_call = kind in _PER_CALL_KINDS
    return [
        *("vpp_stage", "name", "step"),
        *["micro_step"] * per_call,
        *ops,
        *("shape", "dtype", "infs", "numel", "seq"),
        *["call"] * per_call,
        *["checksum"] * (kind in _CHECKSUM_KINDS),
    ]


def _quoted(text: str) -> str:
    if any(mark in text for mark in ',";\t') or text != text.strip():
        text = '"' + text.replace('"', '""') + '"'
    return text.replace("%", "%%")


@lru_cache(maxsize=4096)
def _shape_cell(shape: Shape | None) -> str:
    return "" if shape is None else _quoted(str(list(shape)))


class CsvWriter:
    """A file begins no earlier than `first_step`, so that a change of columns can start a new one."""

    def __init__(self, folder: Path, ops: Sequence[str], ndigits: int, steps_per_file: int, first_step: int) -> None:
        self._folder = folder
        self._ops = ops
        self._number = f"%.{min(ndigits, 17)}g"
        self._steps_per_file = steps_per_file
        self._first_step = first_step
        self._pieces = lru_cache(maxsize=64)(self._make_pieces)
        self._templates: dict[str, tuple[object, str]] = {}

    def writes(self, record: StepRecord, kinds: Sequence[str]) -> Iterator[Write]:
        first = record.step // self._steps_per_file * self._steps_per_file
        span = f"{max(first, min(self._first_step, record.step))}-{first + self._steps_per_file - 1}"
        for kind in kinds:
            columns, rows = columns_of(kind, self._ops), record.layout.rows_by_kind[kind]
            text = self._scalars(record, rows) if kind == records.SCALARS else self._format(record, kind, columns, rows)
            header = (",".join(columns) + "\n").encode()
            yield Write(self._folder / f"{kind}_{span}.csv", text.encode(), header, label="csv_rows", amount=len(rows))

    def _scalars(self, record: StepRecord, rows: np.ndarray) -> str:
        lines = []
        for row in rows.tolist():
            name, value = record.layout.series[row].name, float(record.values[row, records.MEAN])
            is_count = value.is_integer() and abs(value) < 2**53
            number = "%.3f" if name == records.WALL_TIME else "%d" if is_count else self._number
            lines.append(f"0,{_quoted(escape_cell(name))},{record.step},{number},{record.seq[row]}\n" % value)
        return "".join(lines)

    def _format(self, record: StepRecord, kind: str, columns: list[str], rows: np.ndarray) -> str:
        stats = [records.STATS.index(name) for name in columns if name in records.STATS]
        cells = rows[:, None], stats
        present = record.present[cells]
        shapes = [record.shapes[row] for row in rows.tolist()]
        seq = record.seq[rows]
        key = (record.layout, present.tobytes(), seq.tobytes(), shapes)
        if self._templates.get(kind, (None,))[0] != key:
            pieces = self._pieces(record.layout, kind, present.tobytes())
            lines = [
                f"{head}{_shape_cell(shape)}{middle}{position}{tail}"
                for (head, middle, tail), shape, position in zip(pieces, shapes, seq.tolist(), strict=True)
            ]
            self._templates[kind] = key, "".join(lines)
        template = self._templates[kind][1].replace(_STEP, str(record.step))
        return template % tuple(record.values[cells][present].tolist())

    def _make_pieces(self, layout: Layout, kind: str, presence: bytes) -> list[tuple[str, str, str]]:
        """Per row, the format string before its shape, between that and its seq, and after."""
        columns, rows = columns_of(kind, self._ops), layout.rows_by_kind[kind].tolist()
        present = iter(presence)
        pieces = []
        for row in rows:
            series = layout.series[row]
            fixed = {
                "vpp_stage": str(series.vpp_stage),
                "name": _quoted(escape_cell(series.name)),
                "step": _STEP,
                "micro_step": str(series.micro_step),
                "call": str(series.call),
                "dtype": _quoted(layout.dtypes[row]),
                "shape": "\1",
                "seq": "\2",
            }
            cells = [
                fixed[name] if name in fixed else ("%d" if name in records.COUNTS else self._number) * next(present)
                for name in columns
            ]
            head, _, rest = (",".join(cells) + "\n").partition("\1")
            middle, _, tail = rest.partition("\2")
            pieces.append((head, middle, tail))
        return pieces
