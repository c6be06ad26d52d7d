"""How a kernel sees a tensor: which elements there are to read, in which order, and which are sampled."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

SAMPLE_SIZE = 1024
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Unobservable(Exception):
    """A tensor whose values cannot be read. The message is the reason."""


class Stored(NamedTuple):
    """A tensor as `elements`, each standing `repeats` times, plus `implicit_zeros`."""

    elements: torch.Tensor
    repeats: int
    implicit_zeros: int


def stored_elements(tensor: torch.Tensor) -> Stored:
    """A detached view of what `tensor` stores, with its axes in memory order."""
    _check_readable(tensor)
    tensor = tensor.detach()
    if tensor.is_nested:
        return Stored(stored_elements(tensor.values()).elements, 1, 0)
    if tensor.layout is not torch.strided:
        values = (tensor.coalesce() if tensor.layout is torch.sparse_coo else tensor).values()
        stored = stored_elements(values)
        return stored._replace(implicit_zeros=tensor.numel() - values.numel())
    if tensor._is_zerotensor() or not tensor.numel():
        return Stored(torch.empty(0), 1, tensor.numel())
    if not tensor.untyped_storage().nbytes():
        raise Unobservable("its memory has been freed")
    tensor = tensor.resolve_neg()
    axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride]
    axes.sort(key=lambda axis: -axis[1])
    view = tensor.as_strided([size for size, _ in axes], [stride for _, stride in axes])
    return Stored(view, tensor.numel() // view.numel(), 0)


def _check_readable(tensor: torch.Tensor) -> None:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unobservable(f"{type(tensor).__name__} is a tensor subclass with its own storage")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._C._functorch.is_legacy_batchedtensor(tensor):
        raise Unobservable("it is inside vmap or a torch.func transform")
    for unreadable, reason in (
        (tensor.is_meta, "a meta tensor has no values"),
        (tensor.is_complex(), "complex values have no order"),
        (tensor.is_quantized, "it is quantized"),
        (tensor.is_mkldnn, "it has oneDNN's layout"),
    ):
        if unreadable:
            raise Unobservable(reason)


@lru_cache(maxsize=1024)
def sample_plan(count: int) -> tuple[int, int]:
    """The sample of `count` elements is at `i * hop % count` for i below `size`; gives (hop, size).

    A hop near the golden section that shares no factor with the count spreads over all rows and columns.
    """
    if count <= SAMPLE_SIZE:
        return 1, count
    hop = int(count * 0.6180339887)
    while math.gcd(hop, count) != 1:
        hop += 1
    return hop, SAMPLE_SIZE
