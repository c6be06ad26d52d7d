"""This module encodes a step as one TensorBoard event, for both live runs and `csv2tb`."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from trainmon.schema import kinds, records
from trainmon.schema.records import Layout, StepRecord
from trainmon.schema.tables import FLOAT32_MAX, as_float32

_HISTOGRAM = "histogram"

# A tag's key is (kind, name with its stage, op).
TagKey = tuple[str, str, str]
# A `TagChoice` takes all the tags that a step could have, and returns which of them to write.
TagChoice = Callable[[list[TagKey]], list[bool]]


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _framed(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return b"".join((length, _masked_crc(length), payload, _masked_crc(payload)))


def file_header(first_step: int, wall_time: float) -> bytes:
    """Return an event file's header, which makes TensorBoard drop what older files hold from `first_step` on.

    The START event is written twice because TensorBoard's Python loader, unlike its Rust loader, ignores the first.
    """
    start = Event(wall_time=wall_time, step=first_step, session_log=SessionLog(status=SessionLog.START))
    events = (Event(wall_time=wall_time, file_version="brain.Event:2"), start, start)
    return b"".join(_framed(event.SerializeToString()) for event in events)


def _ops_of(kind: str, ops: Sequence[str], columns: Sequence[str]) -> Sequence[str]:
    entry = kinds.spec(kind)
    if entry.is_histogram:
        return [_HISTOGRAM] if set(kinds.BIN_COLUMNS).issubset(columns) else []
    if entry.measures:
        return [name for name in entry.measures if name in columns]
    return ["value"] if entry.is_value else ops


def _histograms(record: StepRecord, rows: Mapping[str, int]) -> bytes:
    event = Event()
    bins = [record.columns.index(name) for name in kinds.BIN_COLUMNS]
    for tag, row in rows.items():
        counts, ends = record.values[row, bins], record.values[row, [records.MIN, records.MAX]]
        low, high = np.nan_to_num(ends).clip(-FLOAT32_MAX, FLOAT32_MAX)
        histogram = event.summary.value.add(tag=tag).histo
        histogram.min, histogram.max, histogram.num = low, high, counts.sum()
        histogram.bucket_limit.extend([*np.linspace(-1, 1, kinds.BINS + 1), max(high, 1.0)])
        histogram.bucket.extend(counts)
    return bytes(event.SerializeToString())


class _Tags:
    """`_Tags` holds the tags of a layout, and the rows that are pooled into each tag."""

    def __init__(
        self, layout: Layout, columns: tuple[str, ...], ops: Sequence[str], with_stage: bool, choose: TagChoice | None
    ) -> None:
        ops = [*ops, *(name for name in columns[len(records.STATS) :] if name not in kinds.BIN_COLUMNS)]
        groups: dict[tuple[str, str], list[int]] = {}
        for row, series in enumerate(layout.series):
            if (series.kind, series.name) != (kinds.SCALARS, records.WALL_TIME):  # A timestamp needs more than float32.
                has_stage = with_stage and (entry := kinds.spec(series.kind)).is_of_model and not entry.is_value
                name = f"{series.vpp_stage}:{series.name}" if has_stage else series.name
                groups.setdefault((series.kind, name), []).append(row)
        # Per-micro-step rows of `grad_unreduced` describe the accumulated gradient, so only the last row is used.
        groups = {key: rows[-1:] if key[0] == kinds.GRAD_UNREDUCED else rows for key, rows in groups.items()}
        keys = [(kind, name, op) for kind, name in groups for op in _ops_of(kind, ops, columns)]
        if choose is not None:
            keys = [key for key, is_chosen in zip(keys, choose(keys), strict=True) if is_chosen]
        self.histograms = {"/".join(key): groups[key[:2]][-1] for key in keys if key[2] == _HISTOGRAM}
        keys = [key for key in keys if key[2] != _HISTOGRAM]
        used = {group: index for index, group in enumerate(dict.fromkeys(key[:2] for key in keys))}
        self.tags = ["/".join(key) for key in keys]
        self.groups = np.array([used[key[:2]] for key in keys], int)
        self.stats = np.array([columns.index("mean" if key[2] == "value" else key[2]) for key in keys], int)
        self.rows = np.array([row for group in used for row in groups[group]], int)
        self.starts = np.cumsum([0, *(len(groups[group]) for group in used)])[:-1]
        self.template = lru_cache(maxsize=4)(self._make_template)

    def _make_template(self, presence: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Return a serialised event with a zero for each present tag, and the byte offsets of those zeros."""
        event, sizes = Event(), []
        for tag, is_present in zip(self.tags, presence, strict=True):
            if is_present:
                size = event.summary.value.add(tag=tag, simple_value=0.0).ByteSize()
                sizes.append(1 + (size.bit_length() + 6) // 7 + size)  # A field is a key, a varint length and content.
        data = np.frombuffer(event.SerializeToString(), np.uint8)
        # Fields are serialised by number, so each value ends with its float.
        ends = len(data) - sum(sizes) + np.cumsum(sizes)
        return data, (ends[:, None] + np.arange(-4, 0)).ravel()


class EventEncoder:
    """An `EventEncoder` encodes step records as TensorBoard events with the tags `<kind>/<name>/<op>`.

    Micro steps and calls are pooled as if their tensors were concatenated.
    """

    def __init__(self, ops: Sequence[str], with_stage: bool, choose: TagChoice | None = None) -> None:
        self._tags = lru_cache(maxsize=16)(lambda layout, columns: _Tags(layout, columns, ops, with_stage, choose))

    def encode(self, record: StepRecord, wall_time: float) -> bytes:
        """Return the step's event as a TFRecord, or empty bytes if the step has nothing to show."""
        tags = self._tags(record.layout, record.columns)
        content = _scalars(record, tags) + (_histograms(record, tags.histograms) if tags.histograms else b"")
        # Concatenated protobuf messages parse as one merged message.
        return _framed(Event(wall_time=wall_time, step=record.step).SerializeToString() + content) if content else b""


def _scalars(record: StepRecord, tags: _Tags) -> bytes:
    values, present = record.values[tags.rows], record.present[tags.rows]
    if len(tags.starts) < len(tags.rows):
        values, present = records.pool_stats(values, present, tags.starts, record.columns)
    shown = present[tags.groups, tags.stats]
    if not shown.any():
        return b""
    numbers = as_float32(values[tags.groups, tags.stats][shown])
    template, offsets = tags.template(shown.tobytes())
    data = template.copy()
    data[offsets] = numbers.astype("<f4").view(np.uint8)
    return data.tobytes()
