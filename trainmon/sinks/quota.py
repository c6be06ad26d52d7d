"""This module keeps a run within `max_gb` by writing ever less. It deletes nothing."""

import contextlib
import math
from pathlib import Path

from trainmon.config import MonitorConfig
from trainmon.schema import names
from trainmon.schema.errors import InputError
from trainmon.schema.metadata import RunMetadata
from trainmon.sinks.file_writer import Write
from trainmon.store.runs import described_folder
from trainmon.utils.threads import call_with_timeout

# Ordinary steps may fill this share of the room, and the steps around incidents the second. Findings have no limit.
ORDINARY, AROUND_INCIDENTS = 0.75, 0.95
SCAN_SECONDS = 10.0


class Quota:
    """A `Quota` counts one rank's bytes against its share of `max_gb`, with those of the run's earlier attempts."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._room = folder, math.inf
        self._own = self._earlier = 0
        self._scanned_for = ""
        self._begun: set[Path] = set()

    def configure(self, config: MonitorConfig, metadata: RunMetadata) -> None:
        self._room = math.inf if config.max_gb is None else config.max_gb * 1e9 / len(_writers(config, metadata))
        if config.max_gb is not None and metadata.attempt and self._scanned_for != metadata.run_id:
            self._scanned_for = metadata.run_id
            call_with_timeout(lambda: self._scan(config, metadata), SCAN_SECONDS)

    def _scan(self, config: MonitorConfig, metadata: RunMetadata) -> None:
        """Count this rank's earlier files, or its share of an attempt on other ranks, going by the first of those."""
        self._earlier, writers = 0, _writers(config, metadata)
        for rank in {writers[0], metadata.rank}:
            for folder in self._folder.parent.glob(names.rank_folder("*", rank, "*")):
                with contextlib.suppress(OSError, InputError):
                    found = described_folder(folder, []) if folder != self._folder else None
                    if found is None or found.metadata.run_id != metadata.run_id:
                        continue
                    earlier = _writers(config, found.metadata)
                    if rank == (metadata.rank if earlier == writers else writers[0]):
                        size = sum(file.stat().st_size for file in folder.iterdir())
                        self._earlier += size * len(earlier) // len(writers)

    @property
    def sparseness(self) -> int:
        """Return the factor by which ordinary steps are thinned. It quadruples each time that the room left halves."""
        left = 1 - (self._own + self._earlier) / (ORDINARY * self._room)
        return 4 ** int(-math.log2(max(left, 2**-16)))

    @property
    def has_room_for_context(self) -> bool:
        """Return whether the steps around an incident may be written. The rest of the room is for incidents' own."""
        return self._own + self._earlier < (ORDINARY + AROUND_INCIDENTS) / 2 * self._room

    def admit(self, writes: list[Write], is_near_incident: bool) -> list[Write]:
        """Return `writes` and count them if they fit, and else return none of them."""
        size = sum(len(write.data) + len(write.header) * (write.path not in self._begun) for write in writes)
        if self._own + self._earlier + size > (AROUND_INCIDENTS if is_near_incident else ORDINARY) * self._room:
            return []
        self._own += size
        self._begun.update(write.path for write in writes)
        return writes


def _writers(config: MonitorConfig, metadata: RunMetadata) -> list[int]:
    """Return the ranks that write files in the attempt that `metadata` describes."""
    ranks = range(metadata.topology.world_size)
    return sorted(set(config.module_ranks).intersection(ranks) or ranks)
