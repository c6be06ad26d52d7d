"""This module reads a CSV file that was saved again from a spreadsheet or an editor, or that has malformed rows."""

import contextlib
import csv
import io
import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from trainmon.schema import records
from trainmon.schema.tables import KEY_COLUMNS, TEXT_COLUMNS
from trainmon.utils.text import counted, decode

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:([.,])\d{3})(?:\1\d{3})*")
_SPELLINGS = str.maketrans({"\u2212": "-", "\u221e": "inf", **dict.fromkeys(" \xa0\u202f'\u2019", "")})


def read_resaved(data: bytes, note: Callable[[str], None]) -> Any:
    """Parse `data` into an Arrow table, skipping unreadable rows with a note.

    Raise ValueError if `data` is not a CSV file of monitor output.
    """
    header, lines = _split(decode(data))
    marks = _decimal_marks(header, lines)
    wanted = [(index, name) for index, name in enumerate(header) if name and _is_useful(name, index, lines, marks)]
    columns: dict[str, list[Any]] = {name: [] for _, name in wanted}
    width = max(index for index, name in wanted) + 1
    skipped: list[str] = []
    for number, cells in lines:
        try:
            if len(cells) < width:
                raise ValueError(f"has {len(cells)} cells where the header has {len(header)}")
            row = [_cell(name, cells[index], marks) for index, name in wanted]
            # msProbe pads some rows with nan.
            if any(cell not in ("", "nan") for cell in cells[len(header) :]):
                raise ValueError(f"has {len(cells)} cells where the header has {len(header)}")
        except ValueError as error:
            skipped.append(f"line {number} {error}")
            continue
        for column, value in zip(columns.values(), row, strict=True):
            column.append(value)
    if skipped:
        note(f"skipped {counted(len(skipped), 'malformed row')}; {skipped[0]}")
    types = {**dict.fromkeys(TEXT_COLUMNS, pa.string()), **dict.fromkeys(KEY_COLUMNS, pa.int64())}
    return pa.table({name: pa.array(column, types.get(name, pa.float64())) for name, column in columns.items()})


def _split(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Find the header, and return it with the numbered rows below it, without empty rows and repeated headers."""
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            for _, cells in zip(range(_HEADER_WITHIN), reader, strict=False):
                header = _as_header(cells)
                if {"name", "step"} <= set(header):
                    if repeated := [name for name in header if name and header.count(name) > 1]:
                        raise ValueError(f"the column {repeated[0]!r} is there twice")
                    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
                    return header, [(n, row) for n, row in rows if any(row) and _as_header(row) != header]
        except csv.Error as error:
            raise ValueError(f"line {reader.line_num} is not CSV: {error}") from None
    raise ValueError("it has no header with the columns 'name' and 'step'")


def _as_header(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]


def _is_useful(name: str, index: int, lines: list[tuple[int, list[str]]], marks: set[str]) -> bool:
    """Return whether a column is known or numeric, which rules out a column of remarks that a user added."""
    if name in (*KEY_COLUMNS, *TEXT_COLUMNS, *records.STATS, "value"):
        return True
    with contextlib.suppress(ValueError, IndexError):
        return any([_cell(name, cells[index], marks) is not None for _, cells in lines])  # noqa: C419
    return False


def _decimal_marks(header: list[str], lines: list[tuple[int, list[str]]]) -> set[str]:
    """Return the characters that the file unambiguously uses as a decimal point."""
    numeric = [index for index, name in enumerate(header) if name in records.STATS or name == "value"]
    cells = (row[index] for _, row in lines for index in numeric if index < len(row))
    found = (re.search(r"([.,])\d+(?:[eE][-+]?\d+)?$", cell) for cell in cells if not _GROUPED.fullmatch(cell))
    return {mark[1] for mark in found if mark}


def _cell(column: str, cell: str, marks: set[str]) -> Any:
    if column in TEXT_COLUMNS:
        return cell
    if not cell and column not in KEY_COLUMNS:
        return None
    try:
        number = _number(cell.translate(_SPELLINGS), marks, column in (*KEY_COLUMNS, *records.COUNTS))
    except ValueError:
        raise ValueError(f"has {cell[:40]!r} for {column}, which is not clearly a number") from None
    if column not in KEY_COLUMNS:
        return number
    if not (number.is_integer() and 0 <= number < 2**62):
        raise ValueError(f"has {cell[:40]!r} for {column}, which is not a whole number")
    return int(number)


def _number(cell: str, marks: set[str], is_count: bool) -> float:
    if cell.endswith("%"):
        return _number(cell[:-1], marks, False) / 100
    if cell.startswith("(") and cell.endswith(")"):
        return -_number(cell[1:-1], marks, is_count)
    grouped = _GROUPED.fullmatch(cell)
    if grouped is None:
        if "," in cell and "." in cell:
            cell = cell.replace(min(",.", key=cell.rindex), "")
        return float(cell.replace(",", "."))
    # In 1,234 or 1.234, the rest of the file decides whether the mark is a decimal point or a thousands separator.
    mark = grouped[1]
    if cell.count(mark) > 1 or (is_count and not cell.endswith("000")) or (marks and mark not in marks):
        return float(cell.replace(mark, ""))
    if not marks and mark == ",":
        raise ValueError(cell)
    return float(cell.replace(",", "."))
