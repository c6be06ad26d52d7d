"""The autograd engine and dispatcher, as far as hooks need them."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from trainmon.engines.dtensor import local_of

# Where a tensor's gradient arrives, as plain numbers, so that holding one keeps no graph alive:
# (number of its node, which output of that it is), or (LEAF, its id).
Edge = tuple[int, int]
LEAF = -1

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Whether an `autograd.Function`, such as a reentrant checkpoint, turned grad off, and not plain `no_grad`."""
    return not torch._C._is_fwd_grad_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the current backward ends. One queued by such a callback runs after DDP's reduction."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    """None outside a backward."""
    return torch._C._current_autograd_node()


def leaf_just_accumulated() -> torch.Tensor | None:
    """Within a hook, the parameter whose gradient the running node has added to."""
    return getattr(running_node(), "variable", None)


def is_transformed() -> bool:
    """Whether a tracer or a `torch.func` transform is running the model, on stand-ins for its tensors."""
    return torch._C._get_tracing_state() is not None or torch._C._are_functorch_transforms_active()


@contextmanager
def unintercepted() -> Iterator[None]:
    """Hide our ops from autograd, autocast and modes. Selective checkpointing would replay them as the model's."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def version_of(tensor: torch.Tensor) -> int | None:
    """A count of in-place changes; None for an inference tensor, which has none."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def shape_of(tensor: torch.Tensor) -> torch.Size | None:
    """Of what this rank has of it. None for a nested tensor, which has none."""
    if tensor.is_nested:
        return None
    return _shared(tensor.shape) if type(tensor) is torch.Tensor else local_of(tensor).shape


@lru_cache(maxsize=1024)
def _shared(shape: torch.Size) -> torch.Size:
    """A shape is kept until its step is written, and the garbage collector counts each."""
    return shape


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def is_sum(node: Any) -> bool:
    return type(node).__name__ == "AddBackward0"


def uses_of(edges: Collection[Edge], outputs: Iterable[torch.Tensor], oldest: int) -> dict[Edge, list[tuple[Any, int]]]:
    """By edge, each (node, index of its input) that feeds it, among the nodes behind `outputs` from number `oldest`."""
    uses: dict[Edge, list[tuple[Any, int]]] = {}
    numbers = {number for number, _ in edges}
    accumulator = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    pending: list[Any] = list({tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None})
    visited = set(pending)
    while pending:
        node, index = pending.pop(), -1
        for source, output in node.next_functions:
            index += 1
            if source is None:
                continue
            number = LEAF if type(source) is accumulator else source._sequence_nr()
            if number in numbers and (edge := (number, id(source.variable) if number == LEAF else output)) in edges:
                uses.setdefault(edge, []).append((node, index))
            if number >= oldest and source not in visited:
                visited.add(source)
                pending.append(source)
    return uses


def covered_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `tensor` is a view of, if the view has each of its elements once and it has a history."""
    base = tensor._base
    if base is None or base.is_leaf or base.numel() != tensor.numel() or base.dtype != tensor.dtype:
        return None
    return base if tensor.is_contiguous() or 0 not in tensor.stride() else None


class AccumulationHook:
    """Runs after a parameter's gradient has been accumulated, also if the parameter is unfrozen only later."""

    def __init__(self, parameter: torch.Tensor, hook: Callable[[torch.Tensor], None], goes_first: bool) -> None:
        self._parameter, self._body, self._hook, self._goes_first = parameter, parameter._cdata, hook, goes_first
        if not parameter._post_accumulate_grad_hooks:
            # An empty table may belong to the body that `swap_tensors` took away.
            parameter._post_accumulate_grad_hooks = OrderedDict()
        is_trainable = parameter.requires_grad
        try:
            self._key = parameter.requires_grad_().register_post_accumulate_grad_hook(hook).id
        finally:
            parameter.requires_grad_(is_trainable)
        self._table: Any = parameter._post_accumulate_grad_hooks
        self.set_active(True)

    @staticmethod
    def fits(parameter: torch.Tensor) -> bool:
        if torch.nn.parameter.is_lazy(parameter) or not parameter.is_leaf:
            return False
        is_plain = type(parameter) is torch.nn.Parameter and not parameter.is_inference()
        return parameter.requires_grad or (is_plain and parameter.is_floating_point())

    def is_in_place(self) -> bool:
        """Whether it still runs; and, unless it goes first, after the user's own hooks."""
        parameter, table = self._parameter, self._table
        if parameter._cdata != self._body or parameter._post_accumulate_grad_hooks is not table:
            return False
        return self._key in table and (len(table) == 1 or self._goes_first or next(reversed(table)) == self._key)

    def set_active(self, is_active: bool) -> None:
        if is_active:
            self._table[self._key] = self._hook
            # torch reads the table as a plain dict, whose order `move_to_end` does not change.
            for key in [key for key in self._table if key != self._key] if self._goes_first else ():
                self._table[key] = self._table.pop(key)
        else:
            self.remove()

    def remove(self) -> None:
        self._table.pop(self._key, None)
