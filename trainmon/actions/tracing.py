"""This module follows non-finite values from operator to operator, so that a harmless value is not blamed."""

import math
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trainmon.engines import autograd
from trainmon.engines.dispatch import (
    TorchDispatchMode,
    is_mutating,
    storage_id,
    stored_values,
    tree_leaves,
    tree_map_only,
)

# To bound memory, inputs are kept for only this many of the operators that make a non-finite value.
MOST_KEPT = 32
_TORCH, _OWN = str(Path(torch.__file__).parent), str(Path(__file__).parent)


@dataclass
class CallSite:
    """A `CallSite` holds the name of the module in which an operator ran, and the user's frames of the call stack."""

    module: str | None
    stack: list[traceback.FrameSummary]


@dataclass
class Origin:
    """An `Origin` is the operator, input or weight that a non-finite value came from.

    `phase` is `forward`, `backward`, `batch` or `weights`. `number` orders the origins in time. `is_meant` marks a
    value that looks deliberate, such as a mask's fill value or uninitialized memory.
    """

    number: int
    phase: str
    name: str
    is_meant: bool
    site: CallSite = field(default_factory=lambda: CallSite(None, []))
    node: str | None = None
    inputs: Any = None


def has_non_finite(tensor: object) -> bool:
    if not (isinstance(tensor, torch.Tensor) and (tensor.is_floating_point() or tensor.is_complex())) or tensor.is_meta:
        return False
    values = stored_values(tensor)
    values = values.float() if values.itemsize == 1 else values
    return values.layout is torch.strided and not values.isfinite().all()


def _has_nan(tensor: Any) -> bool:
    return has_non_finite(tensor) and bool(tensor.to_dense().float().isnan().any())


def _users_frames() -> list[traceback.FrameSummary]:
    """Return the stack frames inside the replay, outermost first, without those of torch and of this package."""
    frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    inner = frames[: next((n for n, f in enumerate(frames) if f.filename.startswith(_OWN) and f.name == "_rerun"), 0)]
    return [frame for frame in reversed(inner) if not frame.filename.startswith((_TORCH, _OWN))]


class Tracer(TorchDispatchMode):
    """A `Tracer` is a dispatch mode that records the `Origin` of each storage that holds a non-finite value.

    `modules` names the running modules, innermost last. `own_seconds` is the time spent on the tracer's own checks,
    which the replay subtracts from the modules' times.
    """

    def __init__(self) -> None:
        super().__init__()
        self.modules: list[str] = []
        self.own_seconds = 0.0
        self._origins: dict[int, Origin] = {}
        self._count = 0
        self._names: dict[int, str] = {}
        self._sites: dict[int, CallSite] = {}

    def note_given(self, phase: str, name: str, tensor: torch.Tensor) -> None:
        """Register a tensor of the `batch` or the `weights`, which is its own origin if it is already non-finite."""
        if phase == "weights":
            self._names[id(tensor)] = name
        if has_non_finite(tensor):
            is_mask = not (tensor.isnan().any() or tensor.isposinf().any())
            self._origins[storage_id(tensor)] = Origin(-1, phase, name, is_mask, inputs=([tensor.detach().clone()], {}))

    def origin_of(self, tensors: list[Any]) -> Origin | None:
        """Return the earliest origin of the non-finite `tensors`. A deliberate value counts only as a last resort."""
        found = [self._origins.get(storage_id(tensor)) for tensor in tensors if has_non_finite(tensor)]
        return min(filter(None, found), key=lambda origin: (origin.is_meant, origin.number), default=None)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        start, given = time.perf_counter(), (args, kwargs or {})
        inherited = self.origin_of(tree_leaves(given))
        # An in-place operator may overwrite the inputs that would explain its result.
        inputs = _cloned(given) if is_mutating(func) else given
        site = CallSite(self.modules[-1] if self.modules else None, _users_frames())
        if torch.is_grad_enabled() or not autograd.in_backward():  # Checkpointing creates nodes in the backward too.
            self._sites.setdefault(autograd.next_node_number() - 1, site)
        middle = time.perf_counter()
        result = func(*given[0], **given[1])
        took = time.perf_counter() - middle
        written = tree_leaves(result) if result is not None else tree_leaves(args[:1])
        if non_finite := [tensor for tensor in written if has_non_finite(tensor)]:
            origin = self._origin(func, inputs, non_finite, inherited, site)
            self._origins.update(dict.fromkeys(map(storage_id, non_finite), origin))
        self.own_seconds += time.perf_counter() - start - took
        return result

    def _origin(self, op: Any, inputs: Any, non_finite: list[Any], inherited: Origin | None, site: CallSite) -> Origin:
        makes_nan = any(map(_has_nan, non_finite)) and not any(map(_has_nan, tree_leaves(inputs)))
        if inherited is not None and not (inherited.is_meant and makes_nan):
            return inherited
        is_filled = any(isinstance(one, float) and math.isinf(one) for one in tree_leaves(inputs)) and not makes_nan
        is_meant = is_filled or any(word in op.__name__ for word in ("empty", "resize", "lift_fresh"))
        origin = Origin(self._count, "forward", str(op), is_meant, site)
        if (node := autograd.running_node()) is not None:
            made_at = self._sites.get(autograd.node_number(node), site)
            origin.phase, origin.node = "backward", node.name()
            origin.site = CallSite(made_at.module, site.stack or made_at.stack)
            if (name := self._names.get(id(autograd.leaf_just_accumulated()))) is not None:
                origin.node, origin.site = f"adding to the gradient of {name}", CallSite(name.rpartition(".")[0], [])
        if not is_meant:
            self._count += 1
            origin.inputs = _cloned(inputs) if self._count <= MOST_KEPT else None
        return origin


def _cloned(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)
