"""Keeps track of how the recorded tensors are spread over the ranks, and says so in `run.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from trainmon.collect.model_index import ParamInfo
from trainmon.engines.distributed import has_peers, ranks_of, replicated_by
from trainmon.engines.shard_spec import Ranks, ShardSpec
from trainmon.engines.training_setup import TrainingSetup
from trainmon.schema.names import sharding_key

_OWN = ShardSpec((), 0, is_own=True)


class ShardingTracker:
    def __init__(self, setup: TrainingSetup) -> None:
        self._setup = setup
        self._rank = setup.topology.rank
        self._has_peers = has_peers()
        self._wrappers: set[int] = set()
        # By parameter, how many ranks DDP keeps it equal on.
        self._ddp_sizes: dict[int, int] = {}
        self._ddp_groups: set[Ranks] = set()
        self._specs: dict[tuple[ParamInfo, str], ShardSpec] = {}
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
        self._setup.join_pipeline(ranks)
        self._is_published = False

    def note(self, kind: str, shards: Mapping[ParamInfo, Any]) -> None:
        """Each value ends with a placement, as a `LocalShard` does."""
        # Where DDP alone spreads the model, what it keeps equal on fewer ranks or none is an expert or a local head.
        widest = 0 if self._setup.groups - self._ddp_groups else max(map(len, self._ddp_groups), default=0)
        for param, shard in shards.items() if self._has_peers else ():
            spec = shard[-1]
            if spec is None and self._ddp_sizes.get(id(param.parameter), 0) < widest:
                spec = _OWN
            if self._specs.get((param, kind)) != spec:
                self._is_published = False
                if spec is None:
                    del self._specs[param, kind]
                else:
                    self._specs[param, kind] = spec

    def is_counted_elsewhere(self, spec: ShardSpec | None) -> bool:
        return (spec is not None and spec.is_borrowed) or self._has_lower_replica(spec, False)

    def is_duplicate(self, spec: ShardSpec | None) -> bool:
        """Whether a lower rank has the same, within a group that the user named."""
        return bool(self._setup.named_groups) and self._has_lower_replica(spec, True)

    def _has_lower_replica(self, spec: ShardSpec | None, named_only: bool) -> bool:
        if spec is not None and spec.is_own:
            return False
        key = frozenset() if spec is None else spec.split_over, named_only
        if key not in self._is_copy:
            others = key[0] - {self._rank}
            groups = self._setup.named_groups if named_only else self._setup.groups | self._ddp_groups
            self._is_copy[key] = any(min(group) < self._rank and others.isdisjoint(group) for group in groups)
        return self._is_copy[key]

    def publish(self, facts: dict[str, Any]) -> None:
        """Each value is replaced, never changed, since another thread writes them."""
        if self._is_published and "shares_model_with" in facts["topology"]:
            return
        self._is_published = True
        groups = [group for group in self._setup.groups | self._ddp_groups if len(group) > 1]
        kinds: dict[str, dict[ShardSpec, list[str]]] = {}
        for (param, kind), spec in self._specs.items():
            kinds.setdefault(sharding_key(param.stage, param.name), {}).setdefault(spec, []).append(kind)
        layout = {key: value for key, value in dataclasses.asdict(self._setup.topology).items() if key != "rank"}
        firsts = sorted({min(group) for group in groups})
        facts["topology"] = {**facts["topology"], **layout, "shares_model_with": firsts}
        facts["sharding"] = {
            "*": "replicated" if groups else "whole",
            **{key: [_entry(*item) for item in specs.items()] for key, specs in kinds.items()},
        }


def _entry(spec: ShardSpec, kinds: list[str]) -> dict[str, Any]:
    if spec.is_own:
        return {"kinds": kinds, "own": True}
    entry = {"kinds": kinds, "shape": list(spec.shape), "part": spec.part, "size": spec.size}
    return {**entry, "partial": spec.partial, "terms": spec.terms} if spec.partial else entry
