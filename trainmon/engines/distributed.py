"""Where this process stands in a distributed job. Nothing here issues a collective or waits for a peer."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainmon.schema.errors import ConfigError

_agreements = itertools.count()
_within: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[DistributedDataParallel]]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Topology:
    rank: int
    world_size: int
    pp_stage: int
    pp_ranks: list[int]
    tp_ranks: list[int] | None
    dp_ranks: list[int] | None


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
    return Topology(
        rank,
        world_size,
        stages.index(rank),
        stages,
        _named_ranks("tp_group", tp_group),
        _named_ranks("dp_group", dp_group),
    )


def _from_launcher(variable: str, default: int) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else default


def ranks_of(group: Any) -> tuple[int, ...]:
    """None stands for all ranks, as in torch."""
    return tuple(dist.get_process_group_ranks(dist.group.WORLD if group is None else group))


def _named_ranks(argument: str, group: Any) -> list[int] | None:
    if group is None:
        return None
    if not (is_distributed() and isinstance(group, dist.ProcessGroup)):
        raise ConfigError(f"{argument} must be a process group that holds this rank, not {group!r}")
    return list(ranks_of(group))


def agree(proposal: str) -> str:
    """The proposal of whichever rank gets here first. Every rank must agree on the same things in the same order."""
    if not has_peers():
        return proposal
    key = f"trainmon/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(_agreements)}"
    return dist.distributed_c10d._get_default_store().compare_set(key, "", proposal).decode()


def ddp_wrappers_of(outermost: nn.Module) -> list[DistributedDataParallel]:
    """As its forward begins: the wrapper around it, whether or not the monitor was given that, or those in it."""
    around = DistributedDataParallel._get_active_ddp_module()
    if around is not None or not is_distributed():
        return [] if around is None else [around]
    if outermost not in _within:
        _within[outermost] = [weakref.ref(m) for m in outermost.modules() if isinstance(m, DistributedDataParallel)]
    return [ddp for reference in _within[outermost] if (ddp := reference()) is not None]


def replicated_by(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    return [parameter for name, parameter in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]


def collective_counter() -> Callable[[], object]:
    """A function whose result changes whenever a collective is issued. Those write in place and bump no version."""
    if not has_peers():
        return int
    with contextlib.suppress(RuntimeError, AttributeError):
        counters = [group._get_sequence_number_for_group for group in dist.distributed_c10d._world.pg_map]  # type: ignore[attr-defined]

        def count() -> int:
            return sum(counter() for counter in counters)

        count()
        return count
    return object  # a backend that does not count: never the same twice
