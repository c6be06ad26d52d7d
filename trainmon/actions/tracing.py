"""Follows non-finite values from operator to operator, so that a harmless one is not taken for the cause."""

import math
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainmon.engines import autograd
from trainmon.engines.dispatch import is_mutating, storage_id, stored_values

# Of so many operators that make a non-finite value, the inputs are kept.
MOST_KEPT = 32
_TORCH, _OWN = str(Path(torch.__file__).parent), str(Path(__file__).parent)


@dataclass
class CallSite:
    module: str | None
    stack: list[traceback.FrameSummary]


@dataclass
class Origin:
    """Where a non-finite value came from. `phase` is `forward`, `backward`, `batch` or `weights`."""

    number: int
    phase: str
    name: str
    # A mask's fill value, or memory that is yet to be written.
    is_meant: bool
    site: CallSite = field(default_factory=lambda: CallSite(None, []))
    node: str | None = None
    inputs: Any = None


def has_non_finite(tensor: object) -> bool:
    if not (isinstance(tensor, torch.Tensor) and (tensor.is_floating_point() or tensor.is_complex())) or tensor.is_meta:
        return False
    values = stored_values(tensor)
    return values.layout is torch.strided and not bool(
        (values.float() if values.itemsize == 1 else values).isfinite().all()
    )


def _has_nan(tensor: Any) -> bool:
    return has_non_finite(tensor) and bool(tensor.to_dense().float().isnan().any())


def _users_frames() -> list[traceback.FrameSummary]:
    """Those within the replay, less torch's and our own."""
    frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    inner = frames[: next((n for n, f in enumerate(frames) if f.filename.startswith(_OWN) and f.name == "_rerun"), 0)]
    return [frame for frame in reversed(inner) if not frame.filename.startswith((_TORCH, _OWN))]


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.modules: list[str] = []
        # What the checks have taken, to leave out of the modules' times.
        self.own_seconds = 0.0
        self._origins: dict[int, Origin] = {}
        self._count = 0
        self._names: dict[int, str] = {}
        self._sites: dict[int, CallSite] = {}

    def note_given(self, phase: str, name: str, tensor: torch.Tensor) -> None:
        if phase == "weights":
            self._names[id(tensor)] = name
        if has_non_finite(tensor):
            is_mask = not (tensor.isnan().any() or tensor.isposinf().any())
            self._origins[storage_id(tensor)] = Origin(-1, phase, name, is_mask, inputs=([tensor.detach().clone()], {}))

    def origin_of(self, tensors: list[Any]) -> Origin | None:
        """The earliest of those that are not finite; one that was meant only where there is no other."""
        found = [self._origins.get(storage_id(tensor)) for tensor in tensors if has_non_finite(tensor)]
        return min(filter(None, found), key=lambda origin: (origin.is_meant, origin.number), default=None)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        start, given = time.perf_counter(), (args, kwargs or {})
        inherited = self.origin_of(tree_leaves(given))
        # It may overwrite the very inputs that would show why.
        inputs = _cloned(given) if is_mutating(func) else given
        site = CallSite(self.modules[-1] if self.modules else None, _users_frames())
        if torch.is_grad_enabled() or not autograd.in_backward():  # a checkpoint makes nodes within the backward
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

    def _origin(
        self, func: Any, inputs: Any, non_finite: list[Any], inherited: Origin | None, site: CallSite
    ) -> Origin:
        makes_nan = any(map(_has_nan, non_finite)) and not any(map(_has_nan, tree_leaves(inputs)))
        if inherited is not None and not (inherited.is_meant and makes_nan):
            return inherited
        is_filled = any(isinstance(one, float) and math.isinf(one) for one in tree_leaves(inputs)) and not makes_nan
        is_meant = is_filled or any(word in func.__name__ for word in ("empty", "resize", "lift_fresh"))
        origin = Origin(self._count, "forward", str(func), is_meant, site)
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
