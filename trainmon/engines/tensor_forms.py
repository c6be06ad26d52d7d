"""This module uses Dynamo's tensor guards to compare the metadata of two lists of tensors in one native call."""

from collections.abc import Callable, Sequence
from operator import attrgetter

import torch

from trainmon.engines import private

_TensorGuards = private.find("torch._C:_dynamo.guards.TensorGuards", "the reuse of launch plans", None)
_IS_NESTED = attrgetter("is_nested")


def form_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a function that checks its arguments against `tensors`, without keeping any tensor alive.

    The check compares class, device, dtype, layout, shape and strides. It also fails if the grad mode or other
    dispatcher state has changed.
    """
    if _TensorGuards is None:
        return lambda *_: False
    check = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    # Torch aborts the whole process if its guards meet a nested tensor.
    return lambda *given: not any(map(_IS_NESTED, given)) and check(*given)
