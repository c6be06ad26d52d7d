"""Finds loss scalers without being given them, by wrapping three methods of `GradScaler` while a monitor runs."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch.amp.grad_scaler import GradScaler, OptState

from trainmon.engines.patches import Patches


class ScalerListener(Protocol):
    def on_scaled(self, loss: torch.Tensor, scale: torch.Tensor) -> None: ...

    def before_scaler_step(self, optimizer: Any) -> None: ...

    def after_scaler_step(self, optimizer: Any, scaler: GradScaler | None) -> None:
        """`scaler` is None if the step raised."""

    def before_scaler_update(self, scaler: GradScaler) -> None: ...


_listeners: list[ScalerListener] = []
_patches = Patches()


def _with_subclasses(cls: type[GradScaler]) -> list[type[GradScaler]]:
    return [cls, *(found for subclass in cls.__subclasses__() for found in _with_subclasses(subclass))]


def listen(listener: ScalerListener) -> None:
    _listeners.append(listener)
    _patches.remove()
    for name, wrapper in (("scale", _scale), ("step", _step), ("update", _update)):
        # FSDP's `ShardedGradScaler` overrides methods without calling up.
        owners = {cls for cls in _with_subclasses(GradScaler) if name in vars(cls)}
        for owner in owners:
            # Traced into a graph, the patch would tell no listener.
            _patches.wrap(owner, name, partial(_once, wrapper, owners, owner), torch.compiler.disable)


def _once(wrapper: Any, owners: set[Any], owner: type, method: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the wrapper for the outermost override alone, since one that calls up must not tell twice."""
    is_outermost = next(cls for cls in type(scaler).__mro__ if cls in owners) is owner
    return (partial(wrapper, method) if is_outermost and scaler._enabled else method)(scaler, *args, **kwargs)


def stop_listening(listener: ScalerListener) -> None:
    _listeners.remove(listener)
    if not _listeners:
        _patches.remove()


def _scale(method: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
    scaled = method(scaler, outputs)
    for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
        if scaler._scale is not None and isinstance(loss, torch.Tensor) and loss.grad_fn is not None:
            for listener in _listeners:
                listener.on_scaled(loss, scaler._scale)
    return scaled


def _step(method: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    listeners, finished = list(_listeners), None
    for listener in listeners:
        listener.before_scaler_step(optimizer)
    try:
        result, finished = method(scaler, optimizer, *args, **kwargs), scaler
        return result
    finally:
        for listener in listeners:
            listener.after_scaler_step(optimizer, finished)


def _update(method: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
    for listener in list(_listeners):
        listener.before_scaler_update(scaler)
    return method(scaler, *args, **kwargs)


def is_unscaled_only(scaler: GradScaler, optimizer: Any) -> bool:
    return scaler._per_optimizer_states.get(id(optimizer), {}).get("stage") is OptState.UNSCALED


def step_outcome(scaler: GradScaler, optimizer: Any) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
    """Between `step` and `update`: the scale, and per device a flag that is non-zero if the step was skipped."""
    return scaler._scale, list(scaler._found_inf_per_device(optimizer).values())


def scale_left_in_gradients(optimizer: Any) -> torch.Tensor | None:
    """A fused optimizer gets its gradients still scaled, with the scale beside them."""
    scale = getattr(optimizer, "grad_scale", None)
    return scale if isinstance(scale, torch.Tensor) else None


def will_skip(optimizer: Any) -> bool:
    """A fused optimizer runs whatever the scaler found, and skips by itself. This waits for the device."""
    found = getattr(optimizer, "found_inf", None)
    return isinstance(found, torch.Tensor) and bool(found.any())
