"""This module merges the ranks' shards into the rows that one process with the whole model would have written."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from trainmon.schema import kinds, records
from trainmon.schema.records import CHECKSUM, INFS, MEAN, NANS, NORM, NUMEL
from trainmon.schema.tables import Gathered, Numbering, RowTable, ShardKey, Texts, changes
from trainmon.store.gather import Gatherer, windows
from trainmon.store.reader import Selection, kind_of
from trainmon.store.sharding import Sharding

_ALL_STATS = list(range(len(records.STATS)))


class Merger:
    """A `Merger` merges the rows of one attempt's ranks into one row per tensor and step.

    Merged rows gain the keys `rank` (the lowest rank that holds the tensor), `pp_stage` and `partial`.
    """

    def __init__(self, sharding: Sharding, gatherer: Gatherer) -> None:
        self._sharding = sharding
        self._gatherer = gatherer

    def merge(self, selection: Selection) -> Iterator[list[RowTable]]:
        """Yield, for each window of steps, a list with the merged rows of each mergeable kind."""
        folders = self._sharding.folders
        stored = {kind_of(file) for folder in folders for file in selection.files(folder)}
        kind_names = sorted(kind for kind in stored if kinds.spec(kind).is_mergeable)
        for window in windows(folders, Selection(selection.start, selection.stop, kind_names)):
            gathered = ((kind, self._gatherer.gather(self._sharding, window, kind, _ALL_STATS)) for kind in kind_names)
            yield [rows for kind, found in gathered if found and (rows := self._merged(kind, found))]

    def _merged(self, kind: str, found: Gathered) -> RowTable:
        shards = self._gatherer.shards.keys
        if kind != kinds.SCALARS:
            found = found.take(np.flatnonzero(changes(found.step, found.shard)))  # The lowest rank's replica is kept.
        tensors: Numbering[tuple[int, int, str]] = Numbering()
        tensor = np.array([tensors(shard[:3]) for shard in shards])[found.shard]
        order = np.lexsort((tensor, found.step))
        found, starts = found.take(order), np.flatnonzero(changes(found.step[order], tensor[order]))
        merged = found.take(starts)
        merged.seq = np.minimum.reduceat(found.seq, starts)
        if kind == kinds.SCALARS:
            is_whole = self._merge_scalars(found, starts, merged)
        else:
            is_whole = self._merge_tensors(kind, found, starts, merged)
        return self._as_rows(kind, merged.take(np.flatnonzero(is_whole)), np.logical_or.reduce(found.present))

    def _per_shard(self, found: Gathered, fact: Callable[[ShardKey], object]) -> np.ndarray:
        return np.array(list(map(fact, tuple(self._gatherer.shards.keys))))[found.shard]

    def _merge_tensors(self, kind: str, found: Gathered, starts: np.ndarray, merged: Gathered) -> np.ndarray:
        merged.values, merged.present = records.pool_stats(found.values, found.present, starts)
        # A statistic that one shard lacks, for example under different `ops`, would describe only the other shards.
        merged.present &= np.logical_and.reduceat(found.present, starts)
        is_shard = self._per_shard(merged, lambda shard: bool(shard.part))
        sizes = self._per_shard(found, lambda shard: shard.size)
        size = np.add.reduceat(sizes, starts)
        wanted = self._per_shard(merged, lambda shard: math.prod(shard.shape or ()) * shard.terms)
        if kind == kinds.UPDATE:
            # Each shard's update is relative to the shard's own norm, whose square is assumed proportional to its size.
            with np.errstate(all="ignore"):
                estimate = np.sqrt(np.add.reduceat(found.values[:, NORM] ** 2 * sizes, starts) / size)
            merged.values[is_shard, NORM] = estimate[is_shard]
            merged.present[is_shard] &= np.isin(_ALL_STATS, (NORM, NANS, INFS, NUMEL))
            merged.shape[is_shard] = self._gatherer.texts("")
            return self._noting_gaps(kind, ~is_shard | (size == wanted))

        shapes = self._per_shard(merged, lambda shard: self._gatherer.texts(str(list(shard.shape or ()))))
        merged.shape = np.where(self._per_shard(merged, lambda shard: shard.shape is not None), shapes, merged.shape)
        merged.present[is_shard, CHECKSUM] = False
        is_whole = ~is_shard | ((size == wanted) & (np.add.reduceat(found.values[:, NUMEL], starts) == size))
        # Where each rank holds one term of a sum, as in a `Partial` DTensor, only the sum's mean and size are known.
        terms, is_sum = (self._per_shard(merged, fact) for fact in (lambda p: p.terms, lambda p: p.partial == "sum"))
        merged.values[:, MEAN] *= terms
        merged.values[:, NUMEL] /= terms
        merged.present[terms > 1] &= np.isin(_ALL_STATS, (MEAN, NUMEL))
        merged.present[(terms > 1) & ~is_sum, MEAN] = False
        return self._noting_gaps(kind, is_whole)

    def _noting_gaps(self, kind: str, is_whole: np.ndarray) -> np.ndarray:
        if not is_whole.all():
            note = f"some tensors of {kind} are left out of the merge: not all their shards were recorded"
            self._gatherer.notes.append(note)
        return is_whole

    def _merge_scalars(self, found: Gathered, starts: np.ndarray, merged: Gathered) -> np.ndarray:
        value, counts = found.values[:, MEAN], np.diff(starts, append=len(found))
        names = self._per_shard(merged, lambda shard: shard.name)
        is_part = names == records.GRAD_NORM_PART
        low, high = np.minimum.reduceat(value, starts), np.maximum.reduceat(value, starts)
        with np.errstate(all="ignore"):
            mean = np.where((low == high) | (names == records.SKIPPED), high, np.add.reduceat(value, starts) / counts)
        for row in np.flatnonzero(is_part).tolist():
            mean[row] = records.total_norm(value[starts[row] : starts[row] + counts[row]].tolist())
        merged.values[:, MEAN] = mean

        steps, step_of = np.unique(merged.step, return_inverse=True)
        has_all_ranks = np.bincount(step_of, counts * is_part, len(steps)) >= self._sharding.world_size
        is_logged = np.bincount(step_of, names == records.GRAD_NORM, len(steps)) > 0
        if (is_part & ~(has_all_ranks | is_logged)[step_of]).any():
            self._gatherer.notes.append("grad_norm is left out of the merge at steps that not all ranks recorded")
        as_norm = self._per_shard(merged, lambda shard: self._gatherer.shards(shard._replace(name=records.GRAD_NORM)))
        merged.shard = np.where(is_part, as_norm, merged.shard)
        return ~is_part | (has_all_ranks & ~is_logged)[step_of]

    def _as_rows(self, kind: str, merged: Gathered, is_known: np.ndarray) -> RowTable:
        def column(fact: Callable[[ShardKey], object]) -> np.ndarray:
            return self._per_shard(merged, fact).astype(np.int64)

        stages = {folder.rank: folder.pp_stage for folder in self._sharding.folders} | self._sharding.pp_stages
        keys = {
            "rank": column(lambda shard: shard.home),
            "pp_stage": column(lambda shard: stages.get(shard.home, 0)),
            "vpp_stage": column(lambda shard: shard.vpp_stage),
            "step": merged.step,
            "seq": merged.seq.astype(np.int64),
            "partial": column(lambda shard: shard.terms > 1),
        }
        texts = {"name": Texts(merged.shard, [shard.name for shard in self._gatherer.shards.keys])}
        if kind == kinds.SCALARS:
            return RowTable(kind, keys, texts, ["value"], merged.values[:, [MEAN]], merged.present[:, [MEAN]])
        texts.update((name, Texts(vars(merged)[name], self._gatherer.texts.keys)) for name in ("shape", "dtype"))
        stats = [stat for stat in _ALL_STATS if is_known[stat] and records.STATS[stat] in self._gatherer.measures]
        measures = [records.STATS[stat] for stat in stats]
        return RowTable(kind, keys, texts, measures, merged.values[:, stats], merged.present[:, stats])


def with_unique_names(tables: list[RowTable]) -> list[RowTable]:
    """Prefix each name that stands for several tensors with its pipeline stage or, if that is ambiguous, its rank."""
    owners: dict[tuple[int, str], set[tuple[int, int]]] = {}
    keyed = []
    for rows in tables:
        columns = [rows.keys["vpp_stage"], rows.texts["name"].codes, rows.keys["pp_stage"], rows.keys["rank"]]
        distinct, inverse = np.unique(np.stack(columns, axis=1), axis=0, return_inverse=True)
        keys = [(stage, rows.texts["name"].words[code], *owner) for stage, code, *owner in distinct.tolist()]
        keyed.append((keys, inverse.ravel()))
        for key in keys:
            owners.setdefault(key[:2], set()).add(key[2:])

    def unique_name(vpp_stage: int, name: str, pp_stage: int, rank: int) -> str:
        holders = owners[vpp_stage, name]
        if len(holders) == 1:
            return name
        is_one_per_stage = len({stage for stage, _ in holders}) == len(holders)
        return f"stage{pp_stage}/{name}" if is_one_per_stage else f"rank{rank}/{name}"

    for rows, (keys, inverse) in zip(tables, keyed, strict=True):
        rows.texts["name"] = Texts(inverse, [unique_name(*key) for key in keys])
    return tables
