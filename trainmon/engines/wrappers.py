"""Sees through what engines and trainers wrap around the user's modules and optimizers."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from trainmon.engines.adapters import ADAPTERS
from trainmon.engines.patches import is_instance
from trainmon.utils.patterns import WRAPPER_NAMES

_MODULE_WRAPPERS = [wrapper for adapter in ADAPTERS for wrapper in adapter.wrappers]
# Each keeps the user's as `optimizer`.
_OPTIMIZER_WRAPPERS = (
    ("accelerate.optimizer", "AcceleratedOptimizer"),
    ("lightning.pytorch.core.optimizer", "LightningOptimizer"),
    ("pytorch_lightning.core.optimizer", "LightningOptimizer"),
)


def unwrapped_optimizer(optimizer: Any) -> Any:
    while any(is_instance(optimizer, *wrapper) for wrapper in _OPTIMIZER_WRAPPERS):
        optimizer = optimizer.optimizer
    return optimizer


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside, if `module` is a wrapper."""
    if any(is_instance(module, *wrapper) for wrapper in _MODULE_WRAPPERS):
        return module.get_submodule("module")
    return next((child for name, child in module.named_children() if name in WRAPPER_NAMES), None)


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


def own_modules(roots: list[tuple[int, str, nn.Module]]) -> list[tuple[str, nn.Module]]:
    """All but wrappers, by `staged_name`."""
    visited: set[nn.Module] = set()
    found = [(stage, *one) for stage, prefix, root in roots for one in walk(root, prefix, visited)]
    return [(staged_name(roots, stage, name), module) for stage, name, module, is_wrapper in found if not is_wrapper]


def staged_name(roots: list[tuple[int, str, nn.Module]], stage: int, name: str) -> str:
    """With the virtual stage in front where there are several."""
    return f"{stage}:{name}" if roots[-1][0] else name


def has_wrapped_forward(module: nn.Module) -> bool:
    """Accelerate puts its autocast around `forward` itself, within the module's hooks."""
    return "_original_forward" in vars(module)


def tensor_name(module: str, key: str) -> str:
    """Of a parameter or buffer of a module that `own_modules` names."""
    return f"{module}.{key}".lstrip(".").replace(":.", ":")
