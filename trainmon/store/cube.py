"""This module arranges one statistic of one kind as an array over ranks, layers and steps."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from trainmon.schema import kinds, records
from trainmon.schema.errors import InputError, suggest
from trainmon.schema.tables import as_float32
from trainmon.store.index import Index
from trainmon.store.runs import RankFolder
from trainmon.store.segments import Segment
from trainmon.store.sharding import part_of

# A cube with more cells than this has its steps pooled.
MOST_CELLS = 8_000_000
_BACKWARD_KINDS = {kinds.ACTV_GRAD: kinds.ACTV, kinds.GRAD_UNREDUCED: kinds.GRAD_REDUCED}
# These statistics grow with a tensor's size: those of its parts add up, once raised to these powers.
_ADDED_POWERS = {"norm": 2, "numel": 1, "nans": 1, "infs": 1}

# A layer is a name, its virtual stage and its pipeline stage.
Layer = tuple[str, int, int]
Span = tuple[float, float]
EVERY_STEP = (0, np.inf)


def badness(values: np.ndarray) -> np.ndarray:
    """Return integer sort keys that order `values` by magnitude, followed by infinity and then NaN."""
    return values.astype(np.float32, copy=False).view(np.int32) & 0x7FFFFFFF


@dataclass
class Cube:
    """A `Cube` holds one statistic as `values[rank, layer, step]`, which counts only where `present` is true.

    If `is_pooled`, each column holds the worst value of several steps, and `steps` lists the first step of each column.
    Two ranks hold the same part of a layer's tensor if they have the same `parts[rank, layer]`.
    """

    ranks: list[int]
    layers: list[Layer]
    labels: list[str]
    steps: np.ndarray
    values: np.ndarray
    present: np.ndarray
    parts: np.ndarray
    is_pooled: bool = False

    def of_layers(self, rows: list[int]) -> "Cube":
        layers, labels = [self.layers[row] for row in rows], [self.labels[row] for row in rows]
        arrays = {key: getattr(self, key)[:, rows] for key in ("values", "present", "parts")}
        return replace(self, layers=layers, labels=labels, **arrays)

    def columns_within(self, span: Span) -> slice:
        return slice(int(np.searchsorted(self.steps, span[0])), int(np.searchsorted(self.steps, span[1], "right")))

    def plane_of(self, rank: int) -> int:
        """Return the index of `rank` on the first axis. Raise InputError if the cube lacks that rank."""
        if rank not in self.ranks:
            raise InputError(f"rank: rank {rank} has recorded none of this")
        return self.ranks.index(rank)


class Cubes:
    """`Cubes` builds cubes from a run's index and caches the most recent ones."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._cached = lru_cache(maxsize=6)(self._build)
        self._cached_layers = lru_cache(maxsize=32)(self._list_layers)
        self._cached_steps = lru_cache(maxsize=32)(self._list_steps)
        self._lock = threading.Lock()

    def get(self, kind: str, op: str, span: Span = EVERY_STEP, label: str | None = None) -> Cube:
        """Return a cube that covers at least the steps in `span` and the layer `label`.

        Where a step has several micro steps or calls, the cube holds the value with the highest `badness`.
        """
        self._check(kind, op)
        with self._lock:
            version = self._index.versions.get(kind)
            whole = self._cached(kind, op, EVERY_STEP, None, version)
            return self._cached(kind, op, span, label, version) if whole.is_pooled else whole

    def at_step(self, kind: str, op: str, step: int) -> Cube:
        """Return the cube of one step, for which only the segments that hold that step are read."""
        self._check(kind, op)
        return self._build(kind, op, (step, step), None, None)

    def _check(self, kind: str, op: str) -> None:
        ops = self._index.ops()
        if kind not in ops:
            raise InputError(f"kind: the run has no {kind!r}{suggest(kind, ops)}")
        if op not in ops[kind]:
            raise InputError(f"op: {kind} has no {op!r}{suggest(op, ops[kind])}")

    def steps(self, kind: str) -> np.ndarray:
        """Return the current steps at which any rank has a row of `kind`. Do not change the array."""
        return self._cached_steps(kind, self._index.version)

    def _list_steps(self, kind: str, version: int) -> np.ndarray:
        every = (segment.steps[segment.steps < stop] for _, stop, segment in self._index.segments_of(kind))
        return np.unique(np.concatenate([np.empty(0, int), *every]))

    def full_steps(self, span: Span) -> np.ndarray | None:
        """Return the steps in `span` that were full on any rank, or None if the run has no sentinel steps."""
        if (cube := self.scalar(records.FULL_STEP, span)) is None:
            return None
        columns = cube.columns_within(span)
        return cube.steps[columns][(cube.values[:, 0, columns] > 0).any(axis=0)]

    def scalar(self, name: str, span: Span) -> Cube | None:
        """Return a cube whose only layer is the scalar `name`, or None if the run lacks that scalar."""
        if name not in self.layers(kinds.SCALARS)[1]:
            return None
        cube = self.get(kinds.SCALARS, "value", span, name)
        return cube.of_layers([cube.labels.index(name)])

    def gradient_norm(self, span: Span) -> tuple[Cube | None, str | None]:
        """Return the global gradient norm as a cube of one layer (None if unknown), and its source kind.

        The kind is None unless no scalar holds the norm and it is computed from the per-parameter norms of that kind.
        """
        if (cube := self.scalar(records.GRAD_NORM_PART, span)) is not None:
            present = np.logical_and.reduce(cube.present)[None]
            return replace(cube, values=_total_norms(cube.values, 0), present=present), None
        cube, ops = self.scalar(records.GRAD_NORM, span), self._index.ops()
        kind = next((kind for kind in (kinds.GRAD_UNREDUCED, kinds.GRAD_REDUCED) if "norm" in ops.get(kind, ())), None)
        if cube is not None or kind is None:
            return cube, None
        cube = self.get(kind, "norm", span)
        present = np.logical_or.reduce(cube.present, 1)[:, None]
        return replace(cube, values=_total_norms(cube.values, 1), present=present), kind

    def layers(self, kind: str) -> tuple[list[Layer], list[str]]:
        """Return the layers of `kind` in the model's order, and their labels. Do not change the lists."""
        return self._cached_layers(kind, self._index.version)

    def _list_layers(self, kind: str, version: int) -> tuple[list[Layer], list[str]]:
        found = self._in_execution_order(kind)
        if kind in _BACKWARD_KINDS:
            known = set(found)
            forward = [layer for layer in self._in_execution_order(_BACKWARD_KINDS[kind]) if layer in known]
            found = list(dict.fromkeys([*forward, *reversed(found)]))
        # A layer that first ran late, such as an expert, still belongs with its parent.
        firsts: dict[object, int] = {}

        def place(layer: Layer) -> list[int]:
            atoms = layer[0].split(".") if not layer[0].startswith(".") else [layer[0]]
            within = [firsts.setdefault((layer[1:], *atoms[: depth + 1]), len(firsts)) for depth in range(len(atoms))]
            return [*layer[1:], *within]

        layers = sorted(found, key=place)
        stages = {stage: number for number, stage in enumerate(sorted({layer[1:] for layer in layers}))}
        return layers, [f"{stages[layer[1:]]}:{layer[0]}" if len(stages) > 1 else layer[0] for layer in layers]

    def _in_execution_order(self, kind: str) -> list[Layer]:
        stages = {
            (self._stage(kind, folder.pp_stage), id(segment)): segment
            for folder, _, segment in self._index.segments_of(kind)
        }
        return list(dict.fromkeys((*name, stage) for (stage, _), segment in stages.items() for name in segment.names))

    @staticmethod
    def _stage(kind: str, pp_stage: int) -> int:
        return 0 if kinds.spec(kind).is_value else pp_stage

    def _build(self, kind: str, op: str, span: Span, label: str | None, version: int | None) -> Cube:
        layers, labels = self.layers(kind)
        if label is not None:
            layers = [layer for layer, own in zip(layers, labels, strict=True) if own == label]
            labels = [label] * len(layers)
        segments = list(self._index.segments_of(kind))
        found = [one for one in segments if one[2].first_step <= span[1] and span[0] <= one[2].last_step]
        ranks = sorted({folder.rank for folder, *_ in found})
        steps = self.steps(kind)
        steps = steps[(span[0] <= steps) & (steps <= span[1])]
        pool = max(1, -(-len(steps) * len(ranks) * len(layers) // MOST_CELLS))
        shape = len(ranks), len(layers), len(steps[::pool])
        values, present = np.zeros(shape, np.float32), np.zeros(shape, bool)
        rows = {layer: row for row, layer in enumerate(layers)}
        is_merged = kinds.spec(kind).merges_micro_steps and any(one.metadata.has_had_budget for one, *_ in segments)
        for folder, stop, segment in found:
            for codes, at, numbers in _points(segment, op, is_merged):
                stage = self._stage(kind, folder.pp_stage)
                row = np.array([rows.get((*name, stage), -1) for name in segment.names])[codes]
                kept = (row >= 0) & (at < stop) & (span[0] <= at) & (at <= span[1])
                cells = row[kept] * shape[2] + np.searchsorted(steps, at[kept]) // pool
                plane = ranks.index(folder.rank)
                # If a scalar was logged twice at a step, the later value wins.
                _fill(values[plane].ravel(), cells, numbers[kept], kind == kinds.SCALARS and pool == 1)
                present[plane].ravel()[cells] = True
        parts = _parts({folder.rank: folder for folder, *_ in found}, kind, layers)
        return Cube(ranks, layers, labels, steps[::pool], values, present, parts, pool > 1)


def _parts(folders: dict[int, RankFolder], kind: str, layers: list[Layer]) -> np.ndarray:
    parts, numbers = np.zeros((len(folders), len(layers)), np.int32), {"": 0}
    for plane, (_, folder) in enumerate(sorted(folders.items())):
        if len(folders) > 1 and folder.metadata.sharding:
            own = (part_of(folder, kind, stage, name) for name, stage, _ in layers)
            parts[plane] = [numbers.setdefault(part, len(numbers)) for part in own]
    return parts


def _total_norms(values: np.ndarray, axis: int) -> np.ndarray:
    if not values.size:
        return values.sum(axis, keepdims=True)
    return np.apply_along_axis(lambda norms: [records.total_norm(norms.tolist())], axis, values)


def _points(segment: Segment, op: str, is_merged: bool) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the name codes, steps and values of `op`, if the segment has that statistic.

    `is_merged` says that some steps were written with their micro steps merged. The others are then merged alike.
    """
    wanted = [op] if op in segment.columns else ["norm", "numel"] if op == "rms" else [op]
    if set(wanted) <= set(segment.columns):
        adds_up = is_merged and op in _ADDED_POWERS and "call" in segment.columns
        keys = ["code", "step", "call"] if adds_up else ["code", "step"]
        table = segment.read([*keys, *wanted])
        table = table.drop_null() if any(table[name].null_count for name in wanted) else table
        numbers = table[wanted[0]].to_numpy()
        if len(wanted) > 1:
            numbers = numbers / np.sqrt(np.maximum(table["numel"].to_numpy(), 1))
        if adds_up:
            powers = table.select(keys).append_column(op, [numbers.astype(float) ** _ADDED_POWERS[op]])
            table = powers.group_by(keys, use_threads=False).aggregate([(op, "sum")])
            numbers = as_float32(table[f"{op}_sum"].to_numpy() ** (1 / _ADDED_POWERS[op]))
        yield table["code"].to_numpy(), table["step"].to_numpy(), numbers


def _fill(plane: np.ndarray, cells: np.ndarray, numbers: np.ndarray, does_replace: bool) -> None:
    if does_replace:
        plane[cells] = numbers
    # Each pass writes one of the values that compete for a cell, and keeps only the worse values for the next pass.
    while not does_replace and (is_worse := badness(numbers) > badness(plane[cells])).any():
        cells, numbers = cells[is_worse], numbers[is_worse]
        plane[cells] = numbers
