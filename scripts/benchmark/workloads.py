"""This module defines the timed trainings. It does not import trainmon, since msProbe's environment also runs it."""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 256


class Workload(NamedTuple):
    """A `Workload` gives the size of a GPT or a Llama, and the shape of its batches."""

    layers: int
    width: int
    heads: int
    batch: int
    length: int
    is_llama: bool = False
    # Each block may have experts, of which it calls half: always the same, or others at every step.
    experts: int = 0
    is_routing_fixed: bool = True
    device: str = "cpu"


DEEP = Workload(layers=24, width=64, heads=4, batch=4, length=64)
WIDE = Workload(layers=4, width=512, heads=8, batch=4, length=256)
LLAMA = DEEP._replace(layers=32, is_llama=True)
EXPERTS = DEEP._replace(layers=8, experts=8)


def _mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Experts(nn.ModuleList):
    """`Experts` shares the positions among about half of its MLPs, and leaves the others without gradients."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(_mlp(workload.width) for _ in range(workload.experts))
        self._router = None if workload.is_routing_fixed else random.Random(torch.randint(1 << 30, ()).item())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        chosen: Sequence[int] = range(len(self) // 2)
        if self._router:
            chosen = sorted(self._router.sample(range(len(self)), len(chosen) + self._router.randint(-1, 1)))
        return torch.cat([self[one](part) for one, part in zip(chosen, x.tensor_split(len(chosen), 1), strict=True)], 1)


class Block(nn.Module):
    """A `Block` is a pre-norm transformer layer with causal attention."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width, self.heads = workload.width, workload.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = Experts(workload) if workload.experts else _mlp(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    """A `GPT` is a decoder-only transformer of the size that a `Workload` gives."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width = workload.width
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(workload.length, width)
        self.blocks = nn.ModuleList(Block(workload) for _ in range(workload.layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def _llama(workload: Workload) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": workload.width, "intermediate_size": 3 * workload.width, "vocab_size": VOCABULARY}
    depth = {"num_hidden_layers": workload.layers, "num_attention_heads": workload.heads}
    return LlamaForCausalLM(LlamaConfig(**sizes, **depth, use_cache=False))


class Training:
    """A `Training` trains on rising runs of tokens. The seed is fixed, so equal workloads do identical arithmetic."""

    def __init__(self, workload: Workload) -> None:
        torch.manual_seed(0)
        self.model = (_llama if workload.is_llama else GPT)(workload).to(workload.device)
        # The tokens can be learnt in part, so that the monitor sees a healthy run.
        rises = torch.randint(1, 9, (2048, workload.batch, workload.length + 1), device=workload.device)
        self._batches = itertools.cycle((rises.cumsum(2) + torch.randint_like(rises[..., :1], VOCABULARY)) % VOCABULARY)
        self._is_llama = workload.is_llama
        # The Llama learns nothing at the GPT's rate.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4 if workload.is_llama else 1e-3)

    def _loss(self, batch: torch.Tensor) -> torch.Tensor:
        if self._is_llama:
            return self.model(input_ids=batch, labels=batch).loss
        return functional.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def step(self, micro_steps: int = 1) -> None:
        self.optimizer.zero_grad()
        for batch in itertools.islice(self._batches, micro_steps):
            self._loss(batch).backward()
        self.optimizer.step()
