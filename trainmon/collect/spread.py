"""Keeps track of how the recorded tensors are spread over the ranks, and says so in `run.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from trainmon.collect.roster import Weight
from trainmon.engines.distributed import has_peers, ranks_of, replicated_by
from trainmon.engines.placement import Placement, Ranks
from trainmon.engines.stack import Stack
from trainmon.store.names import sharding_key

_OWN = Placement((), 0, is_own=True)


class Spread:
    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._rank = stack.topology.rank
        self._has_peers = has_peers()
        self._wrappers: set[int] = set()
        # By parameter, how many ranks DDP keeps it equal on.
        self._ddp_sizes: dict[int, int] = {}
        self._ddp_groups: set[Ranks] = set()
        self._placed: dict[tuple[Weight, str], Placement] = {}
        self._is_copy: dict[tuple[frozenset[int], bool], bool] = {}
        self._is_published = False

    @property
    def has_ddp(self) -> bool:
        return bool(self._wrappers)

    def add_ddp(self, ddp: DistributedDataParallel) -> None:
        if id(ddp) not in self._wrappers:
            self._wrappers.add(id(ddp))
            ranks = ranks_of(ddp.process_group)
            self._ddp_sizes.update(dict.fromkeys(map(id, replicated_by(ddp)), len(ranks)))
            self._ddp_groups.add(ranks)
            self._is_copy.clear()
            self._is_published = False

    def join_pipeline(self, ranks: Ranks) -> None:
        self._stack.join_pipeline(ranks)
        self._is_published = False

    def note(self, kind: str, pieces: Mapping[Weight, Any]) -> None:
        """Each value ends with a placement, as a `Piece` does."""
        # Where DDP alone spreads the model, what it keeps equal on fewer ranks or none is an expert or a local head.
        widest = 0 if self._stack.groups - self._ddp_groups else max(map(len, self._ddp_groups), default=0)
        for weight, piece in pieces.items() if self._has_peers else ():
            placed = piece[-1]
            if placed is None and self._ddp_sizes.get(id(weight.parameter), 0) < widest:
                placed = _OWN
            if self._placed.get((weight, kind)) != placed:
                self._is_published = False
                if placed is None:
                    del self._placed[weight, kind]
                else:
                    self._placed[weight, kind] = placed

    def is_counted_elsewhere(self, placed: Placement | None) -> bool:
        return (placed is not None and placed.is_borrowed) or self._has_lower_replica(placed, False)

    def is_duplicate(self, placed: Placement | None) -> bool:
        """Whether a lower rank has the same, within a group that the user named."""
        return bool(self._stack.named_groups) and self._has_lower_replica(placed, True)

    def _has_lower_replica(self, placed: Placement | None, named_only: bool) -> bool:
        if placed is not None and placed.is_own:
            return False
        key = frozenset() if placed is None else placed.split_over, named_only
        if key not in self._is_copy:
            others = key[0] - {self._rank}
            groups = self._stack.named_groups if named_only else self._stack.groups | self._ddp_groups
            self._is_copy[key] = any(min(group) < self._rank and others.isdisjoint(group) for group in groups)
        return self._is_copy[key]

    def publish(self, facts: dict[str, Any]) -> None:
        """Each value is replaced, never changed, since another thread writes them."""
        if self._is_published and "shares_model_with" in facts["topology"]:
            return
        self._is_published = True
        groups = [group for group in self._stack.groups | self._ddp_groups if len(group) > 1]
        kinds: dict[str, dict[Placement, list[str]]] = {}
        for (weight, kind), placed in self._placed.items():
            kinds.setdefault(sharding_key(weight.stage, weight.name), {}).setdefault(placed, []).append(kind)
        layout = {key: value for key, value in dataclasses.asdict(self._stack.topology).items() if key != "rank"}
        firsts = sorted({min(group) for group in groups})
        facts["topology"] = {**facts["topology"], **layout, "shares_model_with": firsts}
        facts["sharding"] = {
            "*": "replicated" if groups else "whole",
            **{key: [_entry(*item) for item in placements.items()] for key, placements in kinds.items()},
        }


def _entry(placed: Placement, kinds: list[str]) -> dict[str, Any]:
    if placed.is_own:
        return {"kinds": kinds, "own": True}
    entry = {"kinds": kinds, "shape": list(placed.shape), "part": placed.part, "size": placed.size}
    return {**entry, "partial": placed.partial, "terms": placed.terms} if placed.partial else entry
