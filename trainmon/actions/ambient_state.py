"""What a forward depends on beside its arguments and weights: torch's random generators, and autocast."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def _generators(device: torch.device) -> dict[str, torch.Tensor]:
    states = {"cpu": torch.get_rng_state()}
    if device.type not in ("cpu", "meta"):
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def _set_generators(states: Mapping[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def autocast_of(model: nn.Module) -> torch.dtype | None:
    kind = device_of(model).type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def surroundings_of(model: nn.Module) -> dict[str, Any]:
    return {"rng": _generators(device_of(model)), "autocast": autocast_of(model)}


@contextlib.contextmanager
def generators_as(call: Mapping[str, Any], model: nn.Module) -> Iterator[None]:
    """The caller's are put back afterwards."""
    device = device_of(model)
    own = _generators(device)
    _set_generators(call["rng"], device)
    try:
        yield
    finally:
        _set_generators(own, device)


def autocast_as(call: Mapping[str, Any], model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device_of(model).type, call["autocast"], enabled=call["autocast"] is not None)
