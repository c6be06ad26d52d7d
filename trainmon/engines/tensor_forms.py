"""Checks in one native call that a list of tensors looks as an earlier one did, with Dynamo's own tensor guards."""

from collections.abc import Callable, Sequence

import torch
from torch._C._dynamo.guards import TensorGuards


def form_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A function of as many tensors: whether each has the same class, device, dtype, layout, shape and strides.

    It keeps no tensor alive. It also says no when the grad mode or another dispatcher state differs.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
