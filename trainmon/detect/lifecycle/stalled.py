"""This module defines the `stalled` rule: when a pause is a stall, and which rank holds the others up."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from trainmon.detect.cross_rank.rule import listed
from trainmon.detect.lifecycle.rule import LifecycleRule
from trainmon.schema import records, status
from trainmon.schema.findings import Episode
from trainmon.schema.status import Collective, Position, RankState, Stall
from trainmon.schema.validation import Number, Settings
from trainmon.utils.text import duration

_Stalls = list[tuple[RankState, Stall]]


class Stalled(LifecycleRule):
    """`Stalled` reports a stretch in which training made no progress. The watchdog records each rank's stalls."""

    name = "stalled"
    advice: ClassVar = {
        "": "Look at that line; `py-spy dump --native` shows more while the process lives. If the pause is meant, "
        "raise this rule's `seconds`, and close() the monitor when training is over.",
        status.DATA: "Look at the DataLoader's workers and at the storage that they read. With num_workers=0, the "
        "stack shows the line that hangs.",
        "mismatch": "Make every rank call the same collectives in the same order: look for one inside a branch that "
        "depends on the rank or on the data.",
        "waiting": "Look at the ranks that are not monitored, if there are any, and at the network and the devices.",
    }

    class Args(Settings):
        """A stall lasts longer than `seconds`, and than `ratio` times the run's longest earlier pause.

        Time spent compiling, or on a checkpoint, counts apart, and may last `busy_seconds`.
        """

        seconds: Annotated[Number, Field(gt=0)] = 300.0
        ratio: Annotated[Number, Field(ge=1)] = 4.0
        busy_seconds: Annotated[Number, Field(gt=0)] = 1800.0

    def limit(self, longest_pause: float) -> float:
        return max(self.args.seconds, self.args.ratio * longest_pause)

    def is_stall(self, seconds: float, busy_seconds: float, longest_pause: float) -> bool:
        """Return whether a pause is a stall. `busy_seconds` of its `seconds` went into compiling or a checkpoint."""
        limit = self.limit(longest_pause)
        return seconds - busy_seconds > limit or busy_seconds > max(limit, self.args.busy_seconds)

    def check(self, ranks: Sequence[RankState], is_resumed: bool) -> list[Episode]:
        stalls = [(rank, stall) for rank in ranks if rank.status for stall in rank.status.stalls]
        stalls += [(rank, _frozen(rank)) for rank in ranks if rank.state == "stalled" and not rank.open_stall]
        groups: list[_Stalls] = []
        for rank, stall in sorted(stalls, key=lambda pair: pair[1].since):
            if not groups or all(_is_over(earlier, stall.since) for _, earlier in groups[-1]):
                groups.append([])
            groups[-1].append((rank, stall))
        return [self._episode(group, ranks, is_resumed) for group in groups]

    def _episode(self, stalls: _Stalls, ranks: Sequence[RankState], is_resumed: bool) -> Episode:
        has_passed = all(stall.has_passed for _, stall in stalls)
        waiting = [(rank, stall) for rank, stall in stalls if _is_waiting(stall)]
        absent = [(rank, stall.position) for rank, stall in stalls if not _is_waiting(stall)]
        if waiting and not absent and not has_passed:  # The rank that is missing may have finished, or be elsewhere.
            silent = [rank for rank in ranks if all(rank is not other for other, _ in stalls)]
            absent = [(rank, rank.position) for rank in silent if rank.position.phase not in _WAITING_PHASES]
        covered = [*absent, *((rank, stall.position) for rank, stall in waiting)]
        longest = max((stall for _, stall in stalls), key=lambda stall: stall.seconds)
        before = f" The longest pause before was {duration(longest.longest_pause)}." if longest.longest_pause else ""
        sentences = [
            f"no progress for {duration(longest.seconds)}{', which has passed' if has_passed else ''}.{before}"
        ]
        cause, suspects = covered[0][1].phase, []
        if waiting and absent:
            (rank, position), (_, stall) = absent[0], waiting[0]
            verb = "has finished" if rank.state == "finished" and not has_passed else "is"
            sentences.append(f"Rank {rank.rank} is not waiting for the others: it {verb} {position}.")
            sentences.append(f"Waiting: {listed(sorted(rank.rank for rank, _ in waiting))}, in {_awaited(stall)}.")
            suspects = [rank.rank for rank, _ in absent]
        elif len(waiting) > 1:
            odd, cause, sentence = _disagreement(waiting)
            covered.sort(key=lambda pair: pair[0].rank not in odd)
            sentences += [sentence, f"Rank {covered[0][0].rank} is {covered[0][1]}."]
            suspects = odd
        else:
            awaited = f" It waits in {_awaited(waiting[0][1])}." if waiting else ""
            sentences.append(f"Training is {covered[0][1]}.{awaited}")
            suspects = [rank.rank for rank, _ in absent]
        if covered[0][1].stack:
            sentences.append(f"Stack: {' > '.join(covered[0][1].stack)}.")
        severity = "info" if has_passed or is_resumed else self.severity
        return self.episode(covered, " ".join(sentences), cause, severity, suspects if len(suspects) > 1 else ())


_WAITING_PHASES = records.COMMUNICATION, records.BACKWARD


def _is_over(stall: Stall, when: float) -> bool:
    return stall.has_passed and stall.since + stall.seconds <= when + 1


def _frozen(rank: RankState) -> Stall:
    """Return the stall of a process that exists but gives no heartbeat."""
    reason = "no heartbeat: the process is stopped, or a call keeps Python's lock, or its disk hangs"
    position = Position(rank.position.step, rank.position.phase, source=f"{rank.position.source}; {reason}")
    return Stall(position, time.time() - rank.silent_seconds, rank.silent_seconds)


def _pending(stall: Stall) -> Collective | None:
    return next((call for call in stall.collectives if not call.is_done), None)


def _is_waiting(stall: Stall) -> bool:
    return _pending(stall) is not None or stall.position.phase == records.COMMUNICATION


def _awaited(stall: Stall) -> str:
    call = _pending(stall)
    if call is None:
        names = (line.rpartition(" ")[2] for line in reversed(stall.position.stack) if "c10d.py" in line)
        return next(names, "a call of torch.distributed")
    return f"{call} ({f'call {call.sequence} of ' if call.sequence >= 0 else ''}process group {call.group})"


def _disagreement(waiting: _Stalls) -> tuple[list[int], str, str]:
    """Return the ranks that differ from the most, the cause and a sentence, where every stalled rank waits."""
    calls: dict[tuple[int, str], dict[int, Collective]] = {}
    for rank, stall in waiting:
        for call in (call for call in stall.collectives if call.sequence >= 0):
            calls.setdefault((call.sequence, call.group), {})[rank.rank] = call
    for (sequence, group), by_rank in sorted(calls.items()):
        # Only these collectives need inputs of one shape on every rank.
        said = {
            rank: str(call) if "reduce" in call.op or call.op == "broadcast" else call.op
            for rank, call in by_rank.items()
        }
        if len(set(said.values())) > 1 and not all(call.is_done for call in by_rank.values()):
            odd, sides = _sides(said)
            return odd, "mismatch", f"The ranks disagree on call {sequence} of process group {group}: {sides}."
    odd, sides = _sides({rank.rank: _awaited(stall) for rank, stall in waiting})
    if odd:
        return odd, "mismatch", f"The ranks wait in different calls: {sides}."
    return [], "waiting", f"Every rank that has stalled waits in {_awaited(waiting[0][1])}."


def _sides(said: dict[int, str]) -> tuple[list[int], str]:
    """Return the ranks outside the majority, or all in a tie, and a list of what the ranks call."""
    counts = Counter(said.values()).most_common()
    is_tie = len(counts) > 1 and counts[0][1] == counts[1][1]
    sides = (f"{text} on {listed(sorted(rank for rank in said if said[rank] == text))}" for text, _ in counts[:4])
    return sorted(rank for rank in said if is_tie or said[rank] != counts[0][0]), "; ".join(sides)
