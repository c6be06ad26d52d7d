"""This module lists the communication ops of c10d, and says which arguments are their inputs and outputs."""

from typing import Any, NamedTuple

import torch


class Op(NamedTuple):
    """An `Op` describes one kind of communication.

    `inputs` and `outputs` are argument positions. `operators` are the op's names in the dispatcher, and `methods` its
    names on `ProcessGroup`. `rooted` names the side, "input" or "output", that counts only on the root rank.
    """

    name: str
    inputs: int | None
    outputs: int | None
    operators: tuple[str, ...]
    methods: tuple[str, ...]
    rooted: str = ""


SEND, RECV = "send", "recv"
_GATHERS = ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_")
_GATHER_METHODS: tuple[str, ...] = ("allgather", "_allgather_base", "allgather_coalesced")
_GATHER_METHODS += ("all_gather_single", "all_gather_single_coalesced")
_SCATTERS = ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_")
_SCATTER_METHODS = (
    "reduce_scatter",
    "_reduce_scatter_base",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
)

OPS = (
    Op("all_reduce", 0, 0, ("allreduce_", "allreduce_coalesced_"), ("allreduce", "allreduce_coalesced")),
    Op("all_gather", 1, 0, _GATHERS, _GATHER_METHODS),
    Op("reduce_scatter", 1, 0, _SCATTERS, _SCATTER_METHODS),
    Op("all_to_all", 1, 0, ("alltoall_", "alltoall_base_"), ("alltoall", "alltoall_base", "all_to_all_single")),
    Op("broadcast", 0, 0, ("broadcast_",), ("broadcast",), rooted="input"),
    Op("reduce", 0, 0, ("reduce_",), ("reduce",), rooted="output"),
    Op("gather", 1, 0, ("gather_",), ("gather",)),
    Op("scatter", 1, 0, ("scatter_",), ("scatter",)),
    Op(SEND, 0, None, ("send",), ("send",)),
    Op(RECV, None, 0, ("recv_", "recv_any_source_"), ("recv", "recv_anysource")),
    Op("barrier", None, None, ("barrier", "monitored_barrier_"), ("barrier", "monitored_barrier")),
)


def tensors_at(args: tuple[Any, ...], index: int | None) -> list[torch.Tensor]:
    """Return the tensors in `args[index]` as a flat list, which is empty if `index` is None."""
    return [] if index is None else _flattened(args[index])


def _flattened(value: Any) -> list[torch.Tensor]:
    return [value] if isinstance(value, torch.Tensor) else [tensor for item in value for tensor in _flattened(item)]
