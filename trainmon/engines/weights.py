"""This module lists the parameters that modules have registered.

A model may override `parameters` or `named_parameters`, to leave some out, to take fewer arguments or to return groups
for its optimizer. So these functions call torch's own method.
"""

from collections.abc import Iterator

from torch import nn


def own_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the parameters of `module` itself, under each of their names."""
    return nn.Module.named_parameters(module, recurse=False, remove_duplicate=False)


def all_parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    """Yield each parameter of `module` and of the modules within it, once."""
    return (parameter for _, parameter in nn.Module.named_parameters(module))
