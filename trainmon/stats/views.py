"""This module decides which elements of a tensor a kernel reads, in which order, and which of them are sampled."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from trainmon.engines.dispatch import has_own_storage, is_functorch_tensor, is_zero_tensor, jagged_values
from trainmon.engines.dtensor import arrived
from trainmon.engines.float8 import decoded

SAMPLE_SIZE = 1024
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Unobservable(RuntimeError):
    """`Unobservable` is raised when a tensor's values cannot be read. The message gives the reason."""


class StoredElements(NamedTuple):
    """`StoredElements` describes a tensor as `repeats` copies of `elements`, plus `implicit_zeros` zeros."""

    elements: torch.Tensor
    repeats: int
    implicit_zeros: int


def stored_elements(tensor: torch.Tensor) -> StoredElements:
    """Return the elements that `tensor` stores, detached and with their dimensions in memory order."""
    tensor = decoded(arrived(tensor))
    if (values := jagged_values(tensor)) is not None:
        return stored_elements(values)
    _check_readable(tensor)
    tensor = tensor.detach()
    if tensor.is_nested:
        return StoredElements(stored_elements(tensor.values()).elements, 1, 0)
    if tensor.layout is not torch.strided:
        values = (tensor.coalesce() if tensor.layout is torch.sparse_coo else tensor).values()
        stored = stored_elements(values)
        return stored._replace(implicit_zeros=tensor.numel() - values.numel())
    if is_zero_tensor(tensor) or not tensor.numel():
        return StoredElements(torch.empty(0), 1, tensor.numel())
    if not tensor.untyped_storage().nbytes():
        raise Unobservable("its memory has been freed")
    tensor = tensor.resolve_neg()
    if tensor.is_complex():  # The real and imaginary parts count as elements, which keeps the norm true.
        tensor = torch.view_as_real(tensor.resolve_conj())
    view = tensor.as_strided(*memory_axes(tensor.shape, tensor.stride()))
    return StoredElements(view, tensor.numel() // view.numel(), 0)


@lru_cache(maxsize=1024)
def memory_axes(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return sizes and strides, outermost first, with broadcast dimensions dropped and adjoining dimensions merged."""
    axes: list[tuple[int, int]] = []
    for size, stride in sorted(zip(shape, strides, strict=True), key=lambda axis: -axis[1]):
        if size > 1 and stride:
            adjoins = axes and axes[-1][1] == size * stride
            axes.append((size * axes.pop()[0] if adjoins else size, stride))
    return tuple(size for size, _ in axes), tuple(stride for _, stride in axes)


def is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Return whether the elements fill a range of memory without gaps or overlap, as in a transposed matrix."""
    return memory_axes(shape, strides) == ((math.prod(shape),), (1,))


def _check_readable(tensor: torch.Tensor) -> None:
    if has_own_storage(tensor):
        raise Unobservable(f"{type(tensor).__name__} is a tensor subclass with its own storage")
    if is_functorch_tensor(tensor):
        raise Unobservable("it is inside vmap or a torch.func transform")
    for unreadable, reason in (
        (tensor.is_meta, "a meta tensor has no values"),
        (tensor.is_quantized, "it is quantized"),
        (tensor.is_mkldnn, "it has oneDNN's layout"),
    ):
        if unreadable:
            raise Unobservable(reason)


@lru_cache(maxsize=1024)
def sample_plan(count: int) -> tuple[int, int]:
    """Return (hop, size), so that the sample of `count` elements is at `i * hop % count` for `i` in `range(size)`.

    A hop that is near `0.618 * count` and coprime with `count` distributes the sample over all rows and columns.
    """
    if count <= SAMPLE_SIZE:
        return 1, count
    hop = int(count * 0.6180339887)
    while math.gcd(hop, count) != 1:
        hop += 1
    return hop, SAMPLE_SIZE
