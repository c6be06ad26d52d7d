"""This module tests sends between every pair of ranks, and checks each collective against its known result.

The ranks synchronize and pool their results through the rendezvous store, because the links themselves are in doubt.
"""

import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from trainmon.engines.distributed import default_store
from trainmon.linkcheck import checks
from trainmon.linkcheck.checks import Result

_probe_numbers = itertools.count()
# Each rank sends pattern + rank * _STRIDE, so the ranks' words differ and their sum is known.
_STRIDE = 0x01234567


class Trial(NamedTuple):
    """A `Trial` is one rank's side of a transfer: `action(received, sent)` should turn `before` into `expected`."""

    sent: torch.Tensor
    before: torch.Tensor
    expected: torch.Tensor
    action: Callable[[torch.Tensor, torch.Tensor], object]


def _exchange(shift: int, base: torch.Tensor) -> Trial:
    rank, size = dist.get_rank(), dist.get_world_size()
    source, target = (rank - shift) % size, (rank + shift) % size

    def action(received: torch.Tensor, sent: torch.Tensor) -> None:
        operations = [dist.P2POp(dist.isend, sent, target), dist.P2POp(dist.irecv, received, source)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    return Trial(_words(base, rank), checks.marked(len(base)), _words(base, source), action)


def _words(base: torch.Tensor, rank: int) -> torch.Tensor:
    return (base.long() + rank * _STRIDE).int()


def _collective(name: str, base: torch.Tensor) -> Trial:
    """Return this rank's trial of the collective `name`. The length of `base` must be a multiple of the world size."""
    rank, size = dist.get_rank(), dist.get_world_size()
    own, marker, mine = _words(base, rank), checks.marked(len(base)), base.chunk(size)[rank]
    total = (base.long() * size + _STRIDE * size * (size - 1) // 2).int()
    everyones = torch.cat([_words(mine, other) for other in range(size)])
    if name == "all_reduce":
        return Trial(own, own, total, lambda received, _: dist.all_reduce(received))
    if name == "broadcast":
        return Trial(own, marker if rank else own, _words(base, 0), lambda received, _: dist.broadcast(received, 0))
    if name == "all_gather":
        parts = torch.cat([_words(part, other) for other, part in enumerate(base.chunk(size))])
        share = own.chunk(size)[rank]
        return Trial(share, marker, parts, lambda got, sent: dist.all_gather(list(got.chunk(size)), sent))
    if name == "reduce_scatter":
        part = total.chunk(size)[rank]
        return Trial(own, marker[: len(part)], part, lambda got, sent: dist.reduce_scatter(got, list(sent.chunk(size))))
    return Trial(own, marker, everyones, lambda received, sent: dist.all_to_all_single(received, sent))


def _schedule() -> Iterator[tuple[str, Callable[[torch.Tensor], Trial]]]:
    rank, size = dist.get_rank(), dist.get_world_size()
    yield from ((f"rank {(rank - shift) % size} to {rank}", partial(_exchange, shift)) for shift in range(1, size))
    names = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
    yield from ((name, partial(_collective, name)) for name in names)


class _Meeting:
    def __init__(self, store: Any, limit: float) -> None:
        self._store, self._limit = dist.PrefixStore(f"trainmon/probe/{next(_probe_numbers)}", store), limit
        self._numbers = itertools.count()

    def all_say(self, word: Any) -> list[Any]:
        """Exchange `word` through the store, and return each rank's value, with None for a rank that times out."""
        keys = [f"{number}/{rank}" for number in [next(self._numbers)] for rank in range(dist.get_world_size())]
        self._store.set(keys[dist.get_rank()], json.dumps(word))
        # Another rank may first have to wait for its own transfer to time out.
        deadline = time.monotonic() + 2 * self._limit + 5
        while not (are_there := self._store.check(keys)) and time.monotonic() < deadline:
            time.sleep(0.002)
        return [json.loads(self._store.get(key)) if are_there or self._store.check([key]) else None for key in keys]


def probe_ranks(device: torch.device, sizes: Sequence[int], repeats: int, limit: float) -> list[Result]:
    """Test all links and collectives. Every rank must call this function, and every rank gets all the results.

    After a transfer that gets no answer, the remaining transfers are not tested.
    """
    meeting, size = _Meeting(default_store(), limit), dist.get_world_size()
    results, seeds, is_broken = [], itertools.count(), size < 2
    for what, make in _schedule() if size > 1 else ():
        results.append(result := Result(what))
        for count in (max(1, one // 4 // size) * size for one in sizes for _ in range(repeats)):
            if is_broken:
                result.add(checks.UNTESTED, "an earlier transfer had no answer")
                break
            is_broken = _run_trial(make(checks.pattern(count, next(seeds))), device, limit, meeting, result)
    pooled: dict[str, Result] = {}
    for rank, theirs in enumerate(meeting.all_say([dataclasses.astuple(result) for result in results])):
        silence = [(f"rank {rank}", checks.NO_ANSWER, "", 0)]
        for what, verdict, detail, bandwidth in silence if theirs is None else theirs:
            where = f"on rank {rank}: " if detail and not what.startswith("rank") else ""
            pooled.setdefault(what, Result(what)).add(verdict, where + detail, bandwidth)
    with contextlib.suppress(RuntimeError):  # The rank that hosts the store may have exited.
        meeting.all_say(True)
    return sorted(pooled.values(), key=lambda result: not result.what.startswith("rank"))


def _run_trial(trial: Trial, device: torch.device, limit: float, meeting: _Meeting, result: Result) -> bool:
    """Run `trial` and add its verdict to `result`. Return True if any rank gave no answer, which ends the test."""
    try:
        tensors = trial.before.to(device, copy=True), trial.sent.to(device, copy=True)
    except RuntimeError as error:
        tensors = None
        result.add(checks.UNTESTED, checks.first_line(error))
    ready = meeting.all_say(tensors is not None)
    if tensors is None or not all(ready):
        result.add(checks.UNTESTED, result.detail or "another rank was not ready")
        return None in ready

    def transfer() -> None:
        if device.type != "cpu":  # Each thread has its own current device.
            torch.accelerator.set_device_index(device.index)
        trial.action(*tensors)
        checks.finish(device)

    start, has_answered = time.perf_counter(), True
    try:
        checks.within(limit, transfer)
        seconds = time.perf_counter() - start
        result.add(*checks.judge(trial.before, tensors[0].cpu(), trial.expected), trial.expected.nbytes / seconds)
    except (TimeoutError, RuntimeError) as error:
        has_answered = isinstance(error, NotImplementedError) or "support" in str(error)
        result.add(checks.UNTESTED if has_answered else checks.NO_ANSWER, checks.first_line(error))
    return not all(meeting.all_say(has_answered))
