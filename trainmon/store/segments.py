"""This module writes and reads segments, the Parquet files of the index."""

import contextlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from trainmon.schema.tables import RowTable, Texts, as_float32
from trainmon.utils.files import replace_file

VERSION = 1
KEYS = ("step", "micro_step", "call", "seq")
_NO_OPS = ("code", *KEYS, "checksum")

# A `Name` pairs a name with its virtual stage.
Name = tuple[str, int]
# Each CSV file's name maps to [bytes read, size, mtime, checksum of the last bytes read].
Sources = dict[str, list[int]]


@dataclass(eq=False)
class Segment:
    """A `Segment` holds rows of one kind and rank folder, and records which CSV bytes they came from."""

    data: Any
    names: list[Name]
    # `sources` covers all segments up to this one. `follows` is a digest of the previous segment's `sources`.
    sources: Sources
    follows: str
    notes: list[str]
    first_step: int
    last_step: int
    size: int
    columns: list[str]

    @property
    def ops(self) -> list[str]:
        return [name for name in self.columns if name not in _NO_OPS]

    @cached_property
    def steps(self) -> np.ndarray:
        return np.unique(self.read(["step"])["step"].to_numpy())

    def read(self, columns: list[str] | None = None) -> Any:
        return parquet.ParquetFile(pa.BufferReader(self.data)).read(columns, use_threads=False)

    def rows_at(self, kind: str, step: int) -> RowTable:
        table = self.read()
        table = table.take(np.flatnonzero(table["step"].to_numpy() == step))
        codes, ops = table["code"].to_numpy(), self.ops
        keys = {key: table[key].to_numpy() for key in KEYS if key in self.columns and not table[key].null_count}
        keys["vpp_stage"] = np.array([stage for _, stage in self.names])[codes]
        values = np.array([table[op].to_numpy() for op in ops], float).reshape(len(ops), -1).T
        present = np.array([table[op].is_valid().to_numpy() for op in ops], bool).reshape(len(ops), -1).T
        return RowTable(kind, keys, {"name": Texts(codes, [name for name, _ in self.names])}, ops, values, present)


class SegmentBuilder:
    """A `SegmentBuilder` collects the rows of a new segment, optionally starting from the rows of a small segment."""

    def __init__(self, start: Segment | None) -> None:
        self._tables = [start.read()] if start else []
        self._codes = {name: code for code, name in enumerate(start.names if start else ())}
        self.notes = list(start.notes if start else ())
        self.size = start.size if start else 0

    def add(self, rows: RowTable) -> None:
        names, stages = rows.texts["name"], np.unique(rows.keys["vpp_stage"], return_inverse=True)
        combined = stages[1] * len(names.words) + names.codes
        _, firsts, inverse = np.unique(combined, return_index=True, return_inverse=True)
        codes = np.empty(len(firsts), np.int32)
        for place in np.argsort(firsts).tolist():  # Codes are assigned in execution order.
            name = names.words[names.codes[firsts[place]]], int(rows.keys["vpp_stage"][firsts[place]])
            codes[place] = self._codes.setdefault(name, len(self._codes))
        columns = {"code": codes[inverse], **{key: rows.keys[key] for key in KEYS if key in rows.keys}}
        narrow = as_float32(rows.values)
        for index, op in enumerate(rows.measures):
            if op not in _NO_OPS:
                columns[op] = pa.array(narrow[:, index], mask=~rows.present[:, index])
        self._tables.append(pa.table(columns))
        self.size += len(rows)

    def finish(self, sources: Sources, follows: str, path: Path | None) -> Segment:
        """Write the segment to `path` and return it. The segment stays in memory if it cannot be written."""
        empty = pa.table({"code": np.empty(0, np.int32), "step": np.empty(0, np.int64)})
        table = pa.concat_tables(self._tables or [empty], promote_options="default")
        steps = table["step"].to_numpy()
        ends = {"first_step": int(steps.min(initial=2**62)), "last_step": int(steps.max(initial=-1))}
        fields = {"names": list(self._codes), "sources": sources, "follows": follows, "notes": self.notes, **ends}
        sink, about = pa.BufferOutputStream(), {"trainmon": json.dumps([VERSION, fields])}
        keys = [name for name in ("code", *KEYS, "nans", "infs", "numel") if name in table.column_names]
        parquet.write_table(table.replace_schema_metadata(about), sink, use_dictionary=keys, write_statistics=False)
        data = sink.getvalue().to_pybytes()
        if path is not None:
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                replace_file(path, data)
                if (stored := open_segment(path)) is not None and stored.sources == sources:
                    return stored
        return _segment_of(pa.py_buffer(data))


def open_segment(path: Path) -> Segment | None:
    """Memory-map the segment at `path`, or return None if the file is missing, damaged or of another version.

    The mapping stays valid when the file is replaced.
    """
    try:
        with pa.memory_map(str(path)) as file:
            return _segment_of(file.read_buffer())
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        return None


def _segment_of(data: Any) -> Segment:
    file = parquet.ParquetFile(pa.BufferReader(data))
    version, fields = json.loads(file.schema_arrow.metadata[b"trainmon"])
    if version != VERSION:
        raise ValueError("another version")
    fields["names"] = [(str(name), int(stage)) for name, stage in fields["names"]]
    return Segment(data, **fields, size=file.metadata.num_rows, columns=file.schema_arrow.names)
