"""This module measures mixture-of-experts routers: their entropy, their load, and how alike their weight's rows are."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from trainmon.collect.collector import CollectorContext
from trainmon.collect.model_index import ModuleInfo
from trainmon.collect.signals.common import ForwardSignal, named_by, plain
from trainmon.collect.slots import output_tensors
from trainmon.engines.dtensor import is_split
from trainmon.engines.members import all_parameters
from trainmon.engines.module_hooks import child_dicts
from trainmon.schema import kinds, records
from trainmon.stats.torch_kernel import widened

_ROUTER_WORDS = ("router", "gate", "gating", "gating_network", "wg")
_TOP_K_NAMES = ("top_k", "topk", "k", "num_experts_per_tok", "num_selected_experts")
# With fewer choices per expert than this, an uneven load is chance.
MIN_LOAD = 4


class MoeSignal(ForwardSignal):
    """The `MoeSignal` finds routers by their names or through `l2_targets`, and records a row for each router call."""

    component = kind = kinds.MOE
    absence = "no router, a module named so or a gate beside experts, ran"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._named = named_by(self._config, "moe_router_weight_hook", "moe_router_logit_hook")

    def follow(self, modules: Sequence[ModuleInfo]) -> None:
        self._by_name = {(info.stage, info.name): info for info in modules}
        routers: list[ModuleInfo] = []
        for info in modules:
            is_wanted = self._named.matches(info.name, info.stage) if self._named else self._is_router(info)
            if is_wanted and not any(self._holds(router, info) for router in routers):
                routers.append(info)
                self.hook(info, self._on_call)

    @staticmethod
    def _holds(outer: ModuleInfo, inner: ModuleInfo) -> bool:
        return outer.stage == inner.stage and records.is_inside(inner.name, outer.name)

    def _parent(self, info: ModuleInfo) -> torch.nn.Module:
        return self._by_name.get((info.stage, info.name.rpartition(".")[0]), info).module

    def _is_router(self, info: ModuleInfo) -> bool:
        word = info.name.rpartition(".")[2].lower()
        siblings = (name for table in child_dicts(self._parent(info), with_parameters=True) for name in table)
        has_experts = any("expert" in name.lower() for name in siblings)
        return info.is_target and (word == "router" or (word in _ROUTER_WORDS and has_experts))

    def _on_call(self, info: ModuleInfo, args: Any, output: Any) -> None:
        matrices = [one for one in all_parameters(info.module) if one.ndim == 2]
        weight = matrices[-1] if matrices and not is_split(matrices[-1]) else None
        tensors = [tensor for _, tensor in output_tensors(output) if tensor.ndim]
        fitting = [one for one in tensors if weight is None or one.shape[-1:] == weight.shape[:1]]
        floats = [one for one in fitting if one.is_floating_point()]
        if not floats:
            self._errors.not_observed("it gives no score for each expert", f"{self.kind}/{info.name}")
            return
        chosen = next((one for one in tensors if not one.is_floating_point()), None)
        owners = info.module, self._parent(info)
        top_k = next((k for one in owners for name in _TOP_K_NAMES if type(k := getattr(one, name, None)) is int), 1)
        self.add(info, partial(_measure, floats[0], chosen, top_k, weight), _finish)


def _measure(scores: torch.Tensor, chosen: Any, top_k: int, weight: torch.Tensor | None) -> torch.Tensor | None:
    """Return `[tokens, mean entropy, mean cosine similarity of the weight's rows, *load per expert]`.

    The result is None if there are no tokens or fewer than two experts.
    """
    experts = scores.shape[-1]
    scores = widened(plain(scores)).reshape(-1, experts)
    if not len(scores) or experts < 2:
        return None
    # Some routers give probabilities, or those of the chosen experts only.
    are_shares = (scores.min() >= 0) & (scores.sum(-1).max() <= 1.02)
    shares = torch.where(are_shares, scores / scores.sum(-1, keepdim=True).clamp(min=1e-30), scores.softmax(-1))
    chosen = None if chosen is None else plain(chosen)
    if chosen is not None and chosen.numel() == scores.numel() and top_k < experts:  # Each expert has a flag.
        load = chosen.reshape(-1, experts).sum(0)
    else:
        if chosen is None or chosen.numel() % len(scores) or chosen.numel() > scores.numel():
            chosen = scores.topk(min(top_k, experts)).indices
        load = (chosen.reshape(-1, 1) == torch.arange(experts, device=scores.device)).sum(0)
    similarity = scores.new_full((), torch.nan)
    if weight is not None:
        rows = functional.normalize(widened(plain(weight)), dim=1, eps=1e-30)
        similarity = (rows.sum(0).square().sum() - rows.square().sum()) / (experts * (experts - 1))
    numbers = [scores.new_full((), len(scores)), torch.special.entr(shares).sum(-1).mean(), similarity]
    return torch.cat([torch.stack([number.to(scores.dtype) for number in numbers]), load.to(scores.dtype)])


def _finish(numbers: np.ndarray) -> dict[str, float]:
    (tokens, entropy, similarity), load = numbers[:3].tolist(), numbers[3:]
    found = {"router_entropy": entropy, **({} if math.isnan(similarity) else {"router_weight_similarity": similarity})}
    if load.any():
        found["load_imbalance"] = load.max() / load.mean()
    shares, per_token = load[load > 0] / load.sum(), load.sum() / tokens
    if load.mean() >= MIN_LOAD and per_token < len(load):
        found["load_spread"] = (math.exp(-(shares * np.log(shares)).sum()) - per_token) / (len(load) - per_token)
    return found


COLLECTOR = MoeSignal
