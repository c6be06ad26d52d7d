"""This module recovers the values and the scales of torchao's float8 tensors."""

from typing import Any

import torch

from trainmon.engines.dtensor import local_of
from trainmon.engines.patches import is_instance

_CAST_FOR_GATHER = "torchao.float8.fsdp_utils", "WeightWithDynamicFloat8CastTensor"
_FLOAT8 = "torchao.quantization", "Float8Tensor"
_FLOAT8_IN_TRAINING = "torchao.float8.float8_training_tensor", "Float8TrainingTensor"


def decoded(tensor: Any) -> torch.Tensor:
    """Return the values that one of torchao's float8 tensors stands for, or else `tensor`."""
    if is_instance(tensor, *_CAST_FOR_GATHER):
        return tensor._tensor
    if is_instance(tensor, *_FLOAT8):
        return tensor.dequantize()
    if is_instance(tensor, *_FLOAT8_IN_TRAINING):
        return tensor._data.detach().float() / tensor._scale.detach()
    return tensor


def scale_of(weight: torch.Tensor) -> torch.Tensor | None:
    """Return the float8 scale that is kept with a weight, as the factor from its fp8 codes to its values."""
    local: Any = local_of(weight)
    if is_instance(local, *_FLOAT8):
        return local.scale
    if is_instance(local, *_CAST_FOR_GATHER) and local._precomputed_scale is not None:
        return local._precomputed_scale.reciprocal()
    return None


def has_scale(weight: torch.Tensor) -> bool:
    return is_instance(local := local_of(weight), *_FLOAT8) or is_instance(local, *_CAST_FOR_GATHER)
