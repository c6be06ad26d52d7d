"""This module provides training data that needs no download: Python's own manual, and drawings of shapes."""

from functools import cache
from pydoc_data.topics import topics

import torch

SHAPES, SIDE = 4, 12


def manual_text() -> str:
    return "\n".join(topics[key] for key in sorted(topics))


@cache
def _manual_bytes() -> torch.Tensor:
    return torch.tensor(list(manual_text().encode()))


def windows(count: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `count` random sequences of `length` bytes from Python's manual, and their next-byte targets."""
    text = _manual_bytes()
    found = text[torch.randint(len(text) - length, (count, 1)) + torch.arange(length + 1)]
    return found[:, :-1], found[:, 1:]


def drawings(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `count` noisy pictures of a disc, a ring, a cross or a square, and their class labels."""
    labels, radius = torch.randint(SHAPES, (count,)), 2.5 + 1.5 * torch.rand(count, 1, 1)
    centres = SIDE / 2 - 1.5 + 2 * torch.rand(2, count, 1, 1)
    x, y = (torch.arange(SIDE) - centres[0]).abs(), (torch.arange(SIDE)[:, None] - centres[1]).abs()
    distance, edge = torch.hypot(x, y), torch.maximum(x, y)
    disc, ring = distance < radius, (distance - radius).abs() < 0.7
    shapes = disc, ring, (x * y < 1) & (edge < radius), (edge - radius).abs() < 0.6
    pictures = torch.stack(shapes)[labels, torch.arange(count)].float()
    return (pictures + 0.3 * torch.randn_like(pictures))[:, None], labels
