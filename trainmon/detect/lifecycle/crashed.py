"""This module defines the `crashed` rule."""

from collections.abc import Sequence
from typing import ClassVar

from trainmon.detect.cross_rank.rule import listed
from trainmon.detect.lifecycle.rule import LifecycleRule, failures
from trainmon.schema import records
from trainmon.schema.findings import Episode
from trainmon.schema.status import Ending, RankState


class Crashed(LifecycleRule):
    """`Crashed` reports the exception that ended an attempt, on the rank that failed first."""

    name = "crashed"
    advice: ClassVar = {
        "": "Look at that line and at this step's batch. That rank's log has the whole traceback.",
        "out of memory": "If the inputs are larger than usual, cap their length or size. If memory grew, look for "
        "tensors that are kept with their graphs. Else use smaller batches or activation checkpointing.",
        "device": "A device reports an error late, so its cause may lie before that line; CUDA_LAUNCH_BLOCKING=1 shows "
        "the true one. A device-side assert is most often a token or a label that is out of range.",
        "lost peer": "This rank only lost a peer. Read the log of the rank that left first, and its machine's.",
        "timeout": "This rank only waited in vain. Look at the rank that did not come, and at the network.",
    }

    def check(self, ranks: Sequence[RankState], is_resumed: bool) -> list[Episode]:
        dead = failures(ranks)
        if not dead or dead[0].state != "crashed":
            return []
        first, ending = dead[0], dead[0].ending
        if ending is None:
            message = f"the run ended within the forward of step {first.position.step}, by an exception or Ctrl-C."
            return [self.episode([(rank, rank.position) for rank in dead], message)]
        if ending.reason == "stopped":  # The non-finite step has an incident of its own.
            return []
        said = f": {ending.message.rstrip('.')}" if ending.message else ""
        sentences = [f"{ending.error} {first.position}{said}.", ending.evidence, *_aftermath(ending, dead, ranks)]
        covered = [(rank, rank.position) for rank in dead]
        return [self.episode(covered, " ".join(filter(None, sentences)), ending.cause or "")]


def _aftermath(ending: Ending, dead: list[RankState], ranks: Sequence[RankState]) -> list[str]:
    """Return sentences on what the other ranks did."""
    alike = [rank.rank for rank in dead[1:] if rank.ending and _sort_of(rank.ending) == _sort_of(ending)]
    sentences = [f"The same error ended {listed(alike)}."] if alike else []
    if ending.cause in ("lost peer", "timeout"):
        absent = (rank for rank in ranks if rank is not dead[0] and rank.rank not in alike)
        for rank in sorted(absent, key=lambda rank: rank.position.phase == records.COMMUNICATION)[:1]:
            verb = "had finished" if rank.state == "finished" else "was last seen"
            sentences.append(f"Rank {rank.rank} {verb} {rank.position}.")
    elif followers := [rank.rank for rank in dead[1:] if rank.rank not in alike]:
        sentences.append(f"After that, {listed(sorted(followers))} ended too.")
    return sentences


def _sort_of(ending: Ending) -> tuple[str | None, str | None]:
    return ending.error, ending.cause
