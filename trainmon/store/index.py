"""This module indexes a run's CSV rows as Parquet, by rank folder and kind, and reads only the bytes that are new."""

import hashlib
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from trainmon.schema import kinds
from trainmon.store.csv_reader import is_as_written, parse_rows
from trainmon.store.reader import in_our_terms, kind_of
from trainmon.store.runs import CsvFile, RankFolder, Run
from trainmon.store.segments import Segment, SegmentBuilder, Sources, open_segment
from trainmon.utils.files import MAX_LINE_BYTES, TooLarge, read_lines

FOLDER = ".trainmon_index"
SEGMENT_ROWS = 100_000
_TAIL_BYTES = 256


class Index:
    """An `Index` holds a run's rows as Parquet segments, in `folder` or, if that is None, in memory.

    Readers may use the index while `update` runs, because lists of segments are replaced and never changed in place.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._segments: dict[tuple[Path, str], list[Segment]] = {}
        self._stretches: list[tuple[RankFolder, float]] = []
        self._troubles: list[str] = []
        # `version` increases whenever the segments of any kind change.
        self.version = 0
        self.versions: dict[str, int] = {}

    @property
    def notes(self) -> list[str]:
        segments = itertools.chain(*self._segments.values())
        return [*self._troubles, *(note for segment in segments for note in segment.notes)]

    def segments_of(self, kind: str) -> Iterator[tuple[RankFolder, float, Segment]]:
        """Yield (rank folder, the folder's first abandoned step, segment) for each non-empty segment of `kind`."""
        for folder, stop in self._stretches:
            yield from ((folder, stop, one) for one in self._segments.get((folder.path, kind), ()) if one.size)

    def ops(self) -> dict[str, list[str]]:
        """Return the columns that can be plotted, by kind."""
        found = {}
        for kind in dict.fromkeys(kind for _, kind in self._segments):
            ops = dict.fromkeys(op for *_, segment in self.segments_of(kind) for op in segment.ops)
            ops.update({"rms": None} if {"norm", "numel"} <= ops.keys() else {})
            found[kind] = [op for op in ops if op not in kinds.BIN_COLUMNS]
        order = [*kinds.KINDS, *sorted(found)]
        return {kind: found[kind] for kind in order if found.get(kind)}

    def update(self, run: Run, on_progress: Callable[[int], object]) -> None:
        """Index what is new in the run's CSV files. Call `on_progress` with the total file count after each file."""
        stretches = [stretch for rank in run.ranks for stretch in run.stretches(rank)]
        by_kind: dict[str, dict[RankFolder, list[CsvFile]]] = {kind: {} for _, kind in self._segments}
        for folder, _ in stretches:
            for file in folder.csv_files:
                by_kind.setdefault(kind_of(file), {}).setdefault(folder, []).append(file)
        total, troubles = sum(len(folder.csv_files) for folder, _ in stretches), list[str]()
        has_moved = [(f.path, stop) for f, stop in stretches] != [(f.path, stop) for f, stop in self._stretches]
        self._stretches = stretches
        # Scalars are indexed first, so that the tab can show its timeline early.
        for kind in sorted(by_kind, key=lambda kind: kind != kinds.SCALARS):
            fresh = {}
            for folder, _ in stretches:
                kind_index = _KindIndex(folder, kind, self._folder, self._segments.get((folder.path, kind)))
                files = by_kind[kind].get(folder, [])
                fresh[folder.path, kind] = kind_index.take_in(files, partial(on_progress, total), troubles)
            if has_moved or any(segments != self._segments.get(key) for key, segments in fresh.items()):
                self._segments = {**self._segments, **fresh}
                self.versions[kind] = self.version = self.version + 1
        self._troubles = troubles


class _KindIndex:
    """A `_KindIndex` maintains the segments of one kind of one rank folder."""

    def __init__(self, folder: RankFolder, kind: str, home: Path | None, segments: list[Segment] | None) -> None:
        self._folder, self._kind, self._home = folder, kind, home
        self._segments = list(self._stored() if segments is None else segments)

    def _path(self, number: int) -> Path | None:
        return None if self._home is None else self._home / f"{self._folder.path.name}.{self._kind}.{number}.parquet"

    def _stored(self) -> list[Segment]:
        """Open the stored segments for as long as each continues the previous one.

        The sequence can be broken because another TensorBoard process may be writing the same files.
        """
        segments: list[Segment] = []
        for path in map(self._path, itertools.count()):
            segment = None if path is None else open_segment(path)
            if segment is None or segment.follows != _digest(segments):
                break
            segments.append(segment)
        return segments

    def take_in(self, files: list[CsvFile], on_file: Callable[[], object], troubles: list[str]) -> list[Segment]:
        sources = dict(self._segments[-1].sources) if self._segments else {}
        if not self._have_only_grown(sources):
            self._segments, sources = [], {}
        builder = None
        for file in files:
            try:
                if sources.get(file.path.name, [0])[1:3] != _size_and_time(file.path.stat()):
                    if builder is None:
                        has_room = self._segments and self._segments[-1].size < SEGMENT_ROWS
                        builder = SegmentBuilder(self._segments.pop() if has_room else None)
                    self._read(file, sources, builder)
            except OSError as error:
                troubles.append(f"{file.path}: skipped: {error.strerror}")
            if builder is not None and (builder.size >= SEGMENT_ROWS or file is files[-1]):
                path = self._path(len(self._segments))
                self._segments.append(builder.finish(dict(sources), _digest(self._segments), path))
                builder = None
            on_file()
        return self._segments

    def _have_only_grown(self, sources: Sources) -> bool:
        for name, (done, size, time, tail) in sources.items():
            try:
                now = _size_and_time((self._folder.path / name).stat())
                if now != [size, time]:
                    with (self._folder.path / name).open("rb") as file:
                        if now[0] <= size or not is_as_written(file.read(4096)) or _tail(file, done) != tail:
                            return False
            except OSError:
                return False
        return True

    def _read(self, file: CsvFile, sources: Sources, builder: SegmentBuilder) -> None:
        done = sources.get(file.path.name, [0])[0]
        with file.path.open("rb") as stream:
            state, header = _size_and_time(os.fstat(stream.fileno())), stream.readline(MAX_LINE_BYTES) if done else b""
            stream.seek(done)
            try:
                data = read_lines(stream, state[0] - done)
            except TooLarge as error:
                data = b""
                builder.notes.append(f"{file.path}: skipped: {error}")
            if is_as_written(header or data):  # An unterminated line is still being written.
                data = data[: data.rfind(b"\n") + 1]
            sources[file.path.name] = [done + len(data), *state, _tail(stream, done + len(data))]
        rows = parse_rows(header + data, file.path, file.kind, builder.notes) if data else None
        if rows and len(rows := in_our_terms(self._folder, rows)):
            builder.add(rows)


def _size_and_time(stat: os.stat_result) -> list[int]:
    return [stat.st_size, stat.st_mtime_ns]


def _tail(file: BinaryIO, end: int) -> int:
    start = file.seek(max(0, end - _TAIL_BYTES))
    return zlib.crc32(file.read(end - start))


def _digest(segments: list[Segment]) -> str:
    return hashlib.sha256(json.dumps(segments[-1].sources).encode()).hexdigest() if segments else ""
