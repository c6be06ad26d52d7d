"""This module knows which weights and states bitsandbytes and TransformerEngine store as codes.

Codes are never read as numbers, since their statistics would be false.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainmon.engines.engine import AnyOptimizer, EngineOptimizer

_BYTES = (torch.uint8, torch.int8)
_CODE_BOOKS = frozenset({"qmap1", "qmap2", "absmax1", "absmax2"})


def is_coded_weight(module: nn.Module, key: str, parameter: object) -> bool:
    """Return whether bitsandbytes packs the parameter. FSDP replaces a parameter, so its module is asked too."""
    marks = vars(parameter)
    is_4_bit = "quant_state" in marks or (key == "weight" and "quant_state" in vars(module))
    return is_4_bit or ("SCB" in marks and not marks.get("has_fp16_weights"))


def _inner(optimizer: AnyOptimizer) -> list[Any]:
    return optimizer.inner if isinstance(optimizer, EngineOptimizer) else [optimizer]


def state_refusal(optimizer: AnyOptimizer) -> Callable[[Any, torch.Tensor], str | None]:
    """Return a function of a state's key and tensor, which says why that tensor must not be read."""
    is_paged = any(vars(one).get("is_paged") for one in _inner(optimizer))
    is_scaled = any(hasattr(one, "get_unscaled_state") for one in _inner(optimizer))
    coded_dtypes = {*_BYTES, *((torch.float16, torch.int16) if is_scaled else ())}

    def refusal(key: Any, value: torch.Tensor) -> str | None:
        if is_paged and getattr(value, "is_paged", False):
            return "it is paged, and reading it would move it to the host"
        return "it holds codes or scaled values" if value.dtype in coded_dtypes or key in _CODE_BOOKS else None

    return refusal


def hides_master_weights(optimizer: AnyOptimizer) -> bool:
    """Return whether the optimizer steps private copies of the weights, which the weights follow only when rounded."""
    return any(vars(one).get("master_weights") is True for one in _inner(optimizer))
