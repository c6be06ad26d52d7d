"""Sees through the modules that engines wrap around the user's, so that names are the user's own."""

from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from trainmon.patterns import WRAPPER_PARTS


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside, if `module` is a wrapper."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return module.module
    return next((child for name, child in module.named_children() if name in WRAPPER_PARTS), None)


def walk(module: nn.Module, name: str, visited: set[nn.Module]) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each (name, module, is a wrapper) once, parents first. A wrapper has the name of what it wraps."""
    if module in visited:
        return
    visited.add(module)
    inner = wrapped_by(module)
    yield name, module, inner is not None
    if inner is not None:
        yield from walk(inner, name, visited)
        return
    for key, child in module.named_children():
        yield from walk(child, f"{name}.{key}" if name else key, visited)
