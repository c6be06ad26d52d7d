"""This module finds weights that take part in the loss, but that neither the model nor any optimizer holds."""

from collections.abc import Sequence

import torch

from trainmon.collect.model_index import ModelIndex
from trainmon.engines.accessors import ParamAccessor
from trainmon.engines.engine import living_optimizers, parameters_of
from trainmon.engines.loss_graph import weights_under
from trainmon.schema.evidence import Strays


def find_strays(root: torch.Tensor, index: ModelIndex, forwards: Sequence[range]) -> Strays | None:
    """Search the graph under `root`. `forwards` holds the numbers of the nodes that the model's forwards made."""
    # An engine that shards the weights computes with tensors of its own.
    if any(type(param.accessor) is not ParamAccessor for param in index.params):
        return None
    found = [(weight, node) for weight, node in weights_under(root) if not index.params_in([weight])]
    if found:
        held = {id(weight) for one in living_optimizers() for weight in parameters_of(one)}
        found = [(weight, node) for weight, node in found if id(weight) not in held]
    inside = [(weight, node) for weight, node in found if any(node in forward for forward in forwards)]
    chosen = inside or found
    return (
        Strays(len(chosen), tuple(max((one for one, _ in chosen), key=torch.numel).shape), bool(inside))
        if chosen
        else None
    )
