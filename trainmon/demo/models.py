"""This module defines the demo's models. Some faults replace a layer or its `forward` with a faulty version."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from trainmon.demo.data import SHAPES, SIDE

VOCABULARY, WIDTH, HEADS, LAYERS, CONTEXT = 256, 64, 4, 3, 64


class RootMeanSquareNorm(nn.Module):
    """This layer computes RMSNorm: weight * x / sqrt(mean(x^2) + 1e-6)."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype)


class Attention(nn.Module):
    """This layer computes causal multi-head self-attention. `scale` overrides the default of 1 / sqrt(head size)."""

    scale: float | None = None

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


def feed_forward(width: int = 4 * WIDTH) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, width), nn.GELU(), nn.Linear(width, WIDTH))


class Mixture(nn.Module):
    """A `Mixture` routes each token to one of eight experts. Each forward sets `balance`, the load-balancing loss."""

    top_k = 1

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, 8, bias=False)
        self.experts = nn.ModuleList(feed_forward(WIDTH) for _ in range(8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        shares = self.router(tokens).softmax(-1)
        gate, choice = shares.max(-1)
        load = choice.bincount(minlength=len(self.experts)) / len(tokens)
        self.balance = len(self.experts) * (load * shares.mean(0)).sum()
        mixed = torch.zeros_like(tokens)
        for number in choice.unique().tolist():
            mixed[choice == number] = self.experts[number](tokens[choice == number])
        return (gate[:, None] * mixed).view_as(x)


class Block(nn.Module):
    """A `Block` is a pre-norm transformer layer, with attention followed by `mlp`."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm = RootMeanSquareNorm()
        self.attention = Attention()
        self.mlp_norm = RootMeanSquareNorm()
        self.mlp = mlp

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """A `Transformer` is a small decoder-only model that predicts the next byte."""

    def __init__(self, make_mlp: Callable[[], nn.Module] = feed_forward) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block(make_mlp()) for _ in range(LAYERS)))
        self.norm = RootMeanSquareNorm()
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))


def perceptron(depth: int = 2, activation: Callable[[], nn.Module] = nn.ReLU, outputs: int = SHAPES) -> nn.Sequential:
    layers: dict[str, nn.Module] = {"flatten": nn.Flatten()}
    for number in range(depth):
        layers[f"fc{number}"], layers[f"act{number}"] = nn.Linear(WIDTH if number else SIDE**2, WIDTH), activation()
    return nn.Sequential(OrderedDict(layers, head=nn.Linear(WIDTH, outputs)))


def convolutional() -> nn.Sequential:
    def stage(given: int, made: int, stride: int) -> nn.Module:
        conv = nn.Conv2d(given, made, 3, stride, 1)
        return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(made), act=nn.ReLU(inplace=True)))

    stages = OrderedDict(stem=stage(1, 8, 1), middle=stage(8, 16, 2), top=stage(16, 32, 2))
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(OrderedDict(stages, pool=pool, head=nn.Linear(32, SHAPES)))
