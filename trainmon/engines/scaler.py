"""Finds loss scalers without being given them, by wrapping three methods of `GradScaler` while a monitor runs."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.amp.grad_scaler import GradScaler, OptState


class ScalerListener(Protocol):
    def on_scaled(self, loss: torch.Tensor, scale: torch.Tensor) -> None: ...

    def before_scaler_step(self, optimizer: Any) -> None: ...

    def after_scaler_step(self, optimizer: Any, scaler: GradScaler | None) -> None:
        """`scaler` is None if the step raised."""

    def before_scaler_update(self, scaler: GradScaler) -> None: ...


_listeners: list[ScalerListener] = []
_patches: dict[tuple[type, str], tuple[Any, Any]] = {}


def _with_subclasses(cls: type[GradScaler]) -> list[type[GradScaler]]:
    return [cls, *(found for subclass in cls.__subclasses__() for found in _with_subclasses(subclass))]


def listen(listener: ScalerListener) -> None:
    _listeners.append(listener)
    # FSDP's `ShardedGradScaler` overrides methods without calling up.
    for owner in _with_subclasses(GradScaler):
        for name, wrap in (("scale", _wrap_scale), ("step", _wrap_step), ("update", _wrap_update)):
            if name in vars(owner) and (owner, name) not in _patches:
                original = getattr(owner, name)
                _patches[owner, name] = original, _patch(owner, name, wrap(original))


def _patch(owner: type, name: str, telling: Callable[..., Any]) -> Any:
    original = getattr(owner, name)

    # Traced into a graph, it would tell no listener.
    @torch.compiler.disable
    @functools.wraps(original)
    def method(self: GradScaler, *args: Any, **kwargs: Any) -> Any:
        # An override that does call up must not tell twice.
        outermost = next((cls for cls in type(self).__mro__ if (cls, name) in _patches), None)
        return (telling if outermost is owner else original)(self, *args, **kwargs)

    setattr(owner, name, method)
    return method


def stop_listening(listener: ScalerListener) -> None:
    _listeners.remove(listener)
    for (owner, name), (original, patch) in list(_patches.items()):
        # Under somebody's later patch ours has to stay; with no listeners it does nothing.
        if not _listeners and getattr(owner, name) is patch:
            setattr(owner, name, original)
            del _patches[owner, name]


def _wrap_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self._enabled and self._scale is not None:
            for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
                if isinstance(loss, torch.Tensor) and loss.grad_fn is not None:
                    for listener in _listeners:
                        listener.on_scaled(loss, self._scale)
        return scaled

    return scale


def _wrap_step(original: Callable[..., Any]) -> Callable[..., Any]:
    def step(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        listeners = list(_listeners) if self._enabled else []
        for listener in listeners:
            listener.before_scaler_step(optimizer)
        finished = None
        try:
            result = original(self, optimizer, *args, **kwargs)
            finished = self
            return result
        finally:
            for listener in listeners:
                listener.after_scaler_step(optimizer, finished)

    return step


def _wrap_update(original: Callable[..., Any]) -> Callable[..., Any]:
    def update(self: GradScaler, *args: Any, **kwargs: Any) -> Any:
        for listener in list(_listeners) if self._enabled else ():
            listener.before_scaler_update(self)
        return original(self, *args, **kwargs)

    return update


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
