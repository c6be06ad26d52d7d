"""This module defines the `collective_mismatch` rule, which compares the checksums of communicated tensors."""

import itertools
from typing import Any, ClassVar

import numpy as np

from trainmon.detect.cross_rank.rule import CrossRankRule, RankFinding, RankWindow, listed, name_candidates, odd_ones
from trainmon.schema import kinds, records
from trainmon.schema.kinds import Phase
from trainmon.schema.records import Series
from trainmon.schema.tables import Numbering, RowTable, changes

# Within one call, all the compared rows must hold the same bits. A source row, if there is one, is the reference.
_SOURCES = ("send.input", "broadcast.input")
_COMPARED = (*_SOURCES, "recv.output", "broadcast.output", "all_reduce.output", "all_gather.output")
_COLUMNS = GROUP, SEQUENCE, NAME, FOLDER, STEP, SEQ, SITE, NUMEL, CHECKSUM, IS_NON_FINITE = range(10)


class CollectiveMismatch(CrossRankRule):
    """`CollectiveMismatch` flags a call whose result differs between ranks, or differs from what was sent."""

    name = "collective_mismatch"
    severity = "critical"
    reads = (kinds.COLLECTIVES,)
    advice: ClassVar = {
        "": "Check that nothing touches the buffer between the call and its wait(), and that all ranks make the same "
        "calls in the same order. If so, suspect the link or the device, and resume from before this step."
    }

    def compare(self, window: RankWindow) -> None:
        groups: Numbering[tuple[int, str]] = Numbering()
        sites: Numbering[str] = Numbering()
        read = window.read_rows(kinds.COLLECTIVES)
        tables = [self._table(window, index, rows, groups, sites) for index, rows in read if _is_complete(rows)]
        table = np.concatenate(tables or [np.zeros((0, len(_COLUMNS)), np.int64)])
        if not len(table):
            return
        table = table[np.lexsort(table[:, [FOLDER, NAME, NUMEL, SEQUENCE, GROUP]].T)]
        starts = np.flatnonzero(changes(*table[:, [GROUP, SEQUENCE, NUMEL]].T))
        stops = np.append(starts[1:], len(table))
        self.has_compared |= len(starts) < len(table)
        differs = np.minimum.reduceat(table[:, CHECKSUM], starts) != np.maximum.reduceat(table[:, CHECKSUM], starts)
        # NaNs that all ranks have may differ in their payload bits.
        differs &= np.minimum.reduceat(table[:, IS_NON_FINITE], starts) == 0
        calls = [table[start:stop] for start, stop in zip(starts[differs], stops[differs], strict=True)]
        for call in sorted(calls, key=lambda call: (call[:, STEP].max(), call[:, SEQ].max())):
            self._report(window, call, groups.keys[call[0, GROUP]][1], sites.keys)

    def _table(
        self, window: RankWindow, index: int, rows: RowTable, groups: Numbering[Any], sites: Numbering[str]
    ) -> np.ndarray:
        names = rows.texts["name"]
        wanted = [word in _COMPARED and not window.mutes.is_muted(self.name, word) for word in names.words]
        name = np.array([_COMPARED.index(word) if ok else -1 for word, ok in zip(names.words, wanted, strict=True)])
        values, present = rows.statistics()
        # Sequence numbers agree only between ranks that began to count at the same step.
        began = np.array([0, *sorted(window.ranks[index].metadata.collectives_counted_from or ())])
        epoch = np.searchsorted(began, rows.keys["step"], "right") - 1
        labels = rows.texts["group"]
        numbers = np.array([[groups((start, word)) for word in labels.words] for start in began.tolist()])
        site = np.array(list(map(sites, rows.texts["site"].words)))[rows.texts["site"].codes]
        sizes_and_checksums = np.nan_to_num(values[:, [records.NUMEL, records.CHECKSUM]]).T
        columns = [
            *(numbers[epoch, labels.codes], rows.keys["sequence"], name[names.codes], np.full(len(rows), index)),
            *(rows.keys["step"], rows.keys["seq"], site, *sizes_and_checksums),
            (present > np.isfinite(values)).any(axis=1),
        ]
        table = np.stack(columns, axis=1).astype(np.int64)
        return table[(table[:, NAME] >= 0) & present[:, records.CHECKSUM]]

    def _report(self, window: RankWindow, call: np.ndarray, group: str, sites: list[str]) -> None:
        has_source = call[0, NAME] < len(_SOURCES)
        odd, is_tie = (call[:, CHECKSUM] != call[0, CHECKSUM], False) if has_source else odd_ones(call[:, CHECKSUM])
        infos = [window.ranks[index] for index in call[:, FOLDER]]
        first, right = call[odd.argmax()], call[odd.argmin()]
        name, info = _COMPARED[first[NAME]], infos[odd.argmax()]
        checksums = float(first[CHECKSUM]), float(right[CHECKSUM])
        where = info, int(first[STEP]), Series(kinds.COLLECTIVES, name)
        found = RankFinding(*where, Phase.TRANSFER, int(first[SEQ]), "checksum", *checksums)
        wrong, others = (listed(sorted({one.rank for one in itertools.compress(infos, side)})) for side in (odd, ~odd))
        what = f"{name.partition('.')[0]} {first[SEQUENCE]} of group {group}, at {sites[first[SITE]]},"
        than = f"what rank {infos[0].rank} sent" if has_source else f"what it gave {others}"
        doubt = " Which side is right cannot be told." if is_tie else ""
        message = f"what {what} gave {wrong} differs from {than}.{doubt}"
        episode = self.report([found], message, self.patience * info.metadata.step_interval)
        if is_tie and episode.count == 1:
            name_candidates(episode, infos)


def _is_complete(rows: RowTable) -> bool:
    return {"group", "site"} <= rows.texts.keys() and {"sequence", "seq"} <= rows.keys.keys()
