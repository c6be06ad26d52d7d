"""This module finds the tensors in a module's arguments or output, and names their slots, such as `input_0`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from trainmon.utils.text import printable

MAX_DEPTH = 6
LOSS_SLOT = "loss"
_OPAQUE = (type(None), bool, int, float, str)

_Keys = tuple[Any, ...]
Slots = list[tuple[str, torch.Tensor]]


def input_tensors(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Slots:
    if len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor):
        return [("input", args[0])]
    found: list[tuple[_Keys, torch.Tensor]] = []
    _search(args, (), found)
    _search(kwargs, (), found)
    return _named("input", found)


def output_tensors(output: Any) -> Slots:
    """Return the tensors of a module's output by slot. A `loss` field comes once more at the end, as `LOSS_SLOT`."""
    if isinstance(output, torch.Tensor):
        return [("output", output)]
    found: list[tuple[_Keys, torch.Tensor]] = []
    _search(output, (), found)
    loss = loss_field(output)
    return _named("output", found) + ([(LOSS_SLOT, loss)] if isinstance(loss, torch.Tensor) else [])


def loss_field(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


def asks_for_loss_share(inputs: Slots) -> bool:
    """Return whether the `loss` field will hold only this micro step's share of the loss, as transformers can ask."""
    return any(slot.endswith("num_items_in_batch") for slot, _ in inputs)


def _search(value: Any, path: _Keys, found: list[tuple[_Keys, torch.Tensor]]) -> None:
    if isinstance(value, torch.Tensor):
        found.append((path, value))
    elif len(path) < MAX_DEPTH:
        for key, item in _items(value):
            if not isinstance(item, _OPAQUE):
                _search(item, (*path, key), found)


def _items(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return zip(value._fields, value, strict=True) if hasattr(value, "_fields") else enumerate(value)
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return ()


def _named(side: str, found: list[tuple[_Keys, torch.Tensor]]) -> Slots:
    if len(found) < 2:
        return [(side, tensor) for _, tensor in found]
    # A container that holds all the tensors, such as a lone dict argument, is left out of their names.
    shared = 0
    while all(len(path) > shared + 1 and path[shared] == found[0][0][shared] for path, _ in found):
        shared += 1
    return [("_".join([side, *[_word(key) for key in path[shared:]]]), tensor) for path, tensor in found]


def _word(key: Any) -> str:
    text = str(key)
    # The last dot of a name must be the one between module and slot.
    return (text if text.isprintable() else printable(text)).replace(".", "_")
