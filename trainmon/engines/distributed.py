"""This module locates the process in a distributed job. Nothing here issues a collective or waits for a peer."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from trainmon.engines import private
from trainmon.schema.errors import ConfigError
from trainmon.schema.metadata import Topology
from trainmon.utils.signal_handlers import SuppressOwn

_agreements = itertools.count()
_SHARING = "agreement between ranks"
_C10D = "torch.distributed.distributed_c10d"
default_store = private.find_distributed(f"{_C10D}:_get_default_store", _SHARING)
collective_device = private.find_distributed(f"{_C10D}:_get_object_coll_device", _SHARING)
_world = private.find_distributed(f"{_C10D}:_world", "changes by collectives", None)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_peers() -> bool:
    return is_distributed() and dist.get_world_size() > 1


def find_topology(pp_group: Any, tp_group: Any, dp_group: Any) -> Topology:
    if is_distributed():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    else:
        rank, world_size = _from_launcher("RANK", 0), _from_launcher("WORLD_SIZE", 1)
    stages = _named_ranks("process_group", pp_group) or [rank]
    tp_ranks, dp_ranks = _named_ranks("tp_group", tp_group), _named_ranks("dp_group", dp_group)
    return Topology(rank, world_size, stages.index(rank), stages, tp_ranks, dp_ranks)


def _from_launcher(variable: str, default: int) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else default


def ranks_of(group: Any) -> tuple[int, ...]:
    """Return the global ranks of `group`. As in torch, None stands for the default group."""
    return tuple(dist.get_process_group_ranks(dist.group.WORLD if group is None else group))


def _named_ranks(argument: str, group: Any) -> list[int] | None:
    if group is None:
        return None
    if not (is_distributed() and isinstance(group, dist.ProcessGroup)):
        raise ConfigError(f"{argument} must be a process group that holds this rank, not {group!r}")
    return list(ranks_of(group))


def has_store() -> bool:
    """Return whether the ranks can share values. Torch's fake backend has no other ranks to share with."""
    return has_peers() and private.has_all(_SHARING) and dist.get_backend() != "fake"


def agree(proposal: str) -> str:
    """Return the proposal of the first rank to make this call. All ranks must make these calls in the same order."""
    if not has_store():
        return proposal
    key = f"trainmon/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(_agreements)}"
    return first_of(key, proposal)


def first_of(key: str, proposal: str) -> str:
    """Return the value that any rank has first proposed for `key`."""
    return default_store().compare_set(key, "", proposal).decode()


def collective_counter() -> Callable[[], object]:
    """Return a function whose result changes whenever a collective is issued.

    Collectives write in place without bumping a tensor's version counter.
    """
    if not has_peers():
        return int
    with SuppressOwn(RuntimeError, AttributeError):
        counters = [group._get_sequence_number_for_group for group in _world.pg_map]

        def count() -> int:
            return sum(counter() for counter in counters)

        count()
        return count
    return object  # This backend does not count collectives, so no two results may be equal.
