"""This module saves and restores the global state that a forward depends on: the RNG states and autocast."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from trainmon.engines.members import all_parameters


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter, or the CPU if the model has no parameters."""
    return next((parameter.device for parameter in all_parameters(model)), torch.device("cpu"))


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
    """Return the current autocast dtype for the model's device, or None if autocast is off."""
    kind = device_of(model).type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def ambient_state_of(model: nn.Module) -> dict[str, Any]:
    """Return the current RNG states and autocast dtype, in the form that a captured call stores."""
    return {"rng": _generators(device_of(model)), "autocast": autocast_of(model)}


def device_type_in(call: Mapping[str, Any]) -> str:
    """Return the type of device on which `call` was captured."""
    return next((kind for kind in call["rng"] if kind != "cpu"), "cpu")


@contextlib.contextmanager
def generators_as(call: Mapping[str, Any], model: nn.Module) -> Iterator[None]:
    """Set the RNG states to those of the captured `call`, and restore the caller's states on exit."""
    device = device_of(model)
    own = _generators(device)
    _set_generators(call["rng"], device)
    try:
        yield
    finally:
        _set_generators(own, device)


def autocast_as(call: Mapping[str, Any], model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that sets autocast as it was during the captured `call`."""
    return torch.autocast(device_of(model).type, call["autocast"], enabled=call["autocast"] is not None)
