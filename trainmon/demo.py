"""The demo's training: a byte-level transformer on Python's own manual, with a fault part-way."""

from collections.abc import Iterable
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

from trainmon.monitor import TrainerMon

STEPS = 120
FAULT_STEP = 80
VOCABULARY, WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 256, 64, 4, 3, 64, 8


class RootMeanSquareNorm(nn.Module):
    """With `eps` inside the root it is safe. The faults take that away, and feed it a row of zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.fault: str | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.fault is None:
            return self.weight * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        x = x * (torch.arange(x.shape[1]) > 0)[:, None]
        root = x.square().mean(-1, keepdim=True).sqrt()
        return self.weight * x / (root if self.fault == "nan" else root + 1e-6)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = RootMeanSquareNorm()
        self.attention = Attention()
        self.mlp_norm = RootMeanSquareNorm()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = RootMeanSquareNorm()
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))


def manual_text() -> str:
    return "\n".join(topics[key] for key in sorted(topics))


def train(fault: str, output_dir: str, steps: Iterable[int]) -> str:
    """Train with the monitor on, and return the run's id."""
    torch.manual_seed(0)
    text = torch.tensor(list(manual_text().encode()))
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    norm = next(module for name, module in model.named_modules() if name == "blocks.1.mlp_norm")

    with TrainerMon({"output_dir": output_dir, "run_name": f"demo-{fault}"}).set_monitor(model, optimizer) as monitor:
        for step in steps:
            now = fault if step == FAULT_STEP else None
            norm.fault = now if now in ("nan", "backward") else None
            if now == "weight":
                model.get_parameter("blocks.1.attention.out.weight").data[3, 5] = torch.inf
            windows = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
            logits, targets = model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()
            loss = functional.cross_entropy(logits, targets, reduction="sum" if now == "spike" else "mean")
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            monitor.log(loss=loss)
        return str(monitor.state_dict()["run_id"])
