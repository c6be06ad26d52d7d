"""This module trains transformers' Llama, with random weights, in each of the set-ups that the check covers."""

import itertools
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support import graphs

# The tokens come from so few that a short run can learn something, and looks healthy.
TOKENS_IN_USE = 256


class Size(NamedTuple):
    """A `Size` gives the dimensions of the model and of its batches."""

    layers: int
    width: int
    vocabulary: int
    batch: int
    length: int


TINY = Size(layers=2, width=64, vocabulary=256, batch=2, length=16)
SMALL = Size(layers=4, width=512, vocabulary=4096, batch=4, length=512)
BILLION = Size(layers=16, width=2048, vocabulary=32000, batch=4, length=2048)


class Llama:
    """A `Llama` is a model with its optimizer. The seed is fixed, so that two of them do the same arithmetic."""

    def __init__(self, setup: str, size: Size, device: str, is_exact: bool) -> None:
        """`is_exact` chooses attention by plain ops, since the backward of the fused kind is not repeatable."""
        torch.manual_seed(0)
        self._setup, self._device, self._graph = setup, device, None
        self._scaler = torch.amp.GradScaler(device, 1024.0, enabled=setup == "fp16 with a scaler")
        config = LlamaConfig(
            vocab_size=size.vocabulary,
            hidden_size=size.width,
            intermediate_size=3 * size.width,
            num_hidden_layers=size.layers,
            num_attention_heads=max(2, size.width // 128),
            use_cache=False,
            attn_implementation="eager" if is_exact else "sdpa",
        )
        # The weights stay in fp32. In bf16, those of the norms would lose their updates, which is an incident.
        self._dtype = torch.float16 if self._scaler.is_enabled() else torch.bfloat16
        with torch.device(device):
            self.inner = LlamaForCausalLM(config)
            rises = torch.randint(1, 9, (512, size.batch, size.length))
            self._batches = itertools.cycle(rises.cumsum(2) % TOKENS_IN_USE)
            self._batch = next(self._batches).clone()
            # With a ready mask the model asks nothing of the device, which a capture would forbid.
            causal = torch.full((size.batch, 1, size.length, size.length), -1e4).triu(1)
        self._mask = causal if is_exact else None
        self.model = self._wrapped(self.inner)
        is_captured = setup == "a CUDA graph" and device == "cuda"
        # With no warm-up and no clipping, a wide model needs a lower rate, or else it has a spike.
        rate = 0.05 / size.width
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate, fused=True, capturable=is_captured)

    def _wrapped(self, model: Any) -> Any:
        if self._setup in ("compile", "reduce-overhead"):
            if self._device == "cpu":
                return torch.compile(model, backend="aot_eager")
            return torch.compile(model, mode="default" if self._setup == "compile" else self._setup)
        if self._setup == "FSDP2":
            mesh = torch.distributed.init_device_mesh(self._device, (1,))
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh)
        return DistributedDataParallel(model) if self._setup == "DDP" else model

    def _train(self) -> None:
        with torch.autocast(self._device, self._dtype, cache_enabled=False):
            loss = self.model(input_ids=self._batch, labels=self._batch, attention_mask=self._mask).loss
        self._scaler.scale(loss).backward()
        self._scaler.step(self.optimizer)
        self._scaler.update()

    def _capture(self) -> Any:
        with graphs.warming_up():
            for _ in range(3):
                self._train()
                self.optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self._train()
        return graph

    def step(self) -> None:
        self._batch.copy_(next(self._batches))
        if self._setup == "a CUDA graph":
            self._graph = self._graph or self._capture()
            self._graph.replay()
        else:
            self._train()
            self.optimizer.zero_grad()

    def weights(self) -> dict[str, torch.Tensor]:
        named = self.inner.named_parameters()
        return {name: getattr(one, "to_local", one.detach)().detach().clone() for name, one in named}
