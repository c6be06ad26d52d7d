"""This module lists the parameters, buffers and modules that a module has registered.

A model may override `parameters` to return groups for its optimizer, let `named_parameters` take fewer arguments, or
keep a list named `modules`. So these functions call torch's own methods.
"""

from collections.abc import Iterator

import torch
from torch import nn


def own_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the parameters of `module` itself, under each of their names."""
    return nn.Module.named_parameters(module, recurse=False, remove_duplicate=False)


def all_parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    """Yield each parameter of `module` and of the modules within it, once."""
    return (parameter for _, parameter in nn.Module.named_parameters(module))


def own_buffers(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return nn.Module.named_buffers(module, recurse=False)


def all_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield `module` and each module within it, once."""
    return nn.Module.modules(module)
