"""This module captures a non-finite step as a bundle, a file from which `replay` can rerun the step."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trainmon.actions.ambient_state import ambient_state_of, autocast_of
from trainmon.collect.model_index import ModelIndex
from trainmon.collect.step_tracker import StepState, StepTracker
from trainmon.engines import autograd, compiler
from trainmon.engines.cuda_graphs import refuses_hooks
from trainmon.engines.dtensor import is_dtensor, local_of
from trainmon.engines.members import all_modules, all_parameters, own_buffers
from trainmon.engines.module_hooks import ModuleHooks
from trainmon.engines.training_setup import TrainingSetup
from trainmon.engines.wrappers import has_wrapped_forward, own_modules, staged_name, tensor_name
from trainmon.schema.error_boundary import ErrorBoundary
from trainmon.schema.errors import logger
from trainmon.schema.findings import Incident
from trainmon.utils.files import replacing

BUNDLE_VERSION = 1
# A bundle stores a named tuple or a dataclass as a dict with this single key.
FIELDS = "(fields)"
_MOST_DEPTH = 8


class Capture:
    """A `Capture` copies the inputs of the open step's forwards, so that `save` can write them if the step is bad."""

    def __init__(self, setup: TrainingSetup, steps: StepTracker, errors: ErrorBoundary) -> None:
        self._setup, self._steps, self._errors = setup, steps, errors
        self._hooks: list[ModuleHooks] = []
        self._has_training_steps = False
        self._begin(-1)

    def _begin(self, step: int) -> None:
        self._step, self._size, self._is_autocast_unknown = step, 0, False
        self._calls: list[dict[str, Any]] = []
        self._kept: dict[str, list[Any]] = {}
        self._buffers: dict[str, torch.Tensor] = {}
        self._notes: dict[str, None] = {}

    def _follow_step(self) -> None:
        if self._step != self._steps.buffer.step:
            self._begin(self._steps.buffer.step)

    def set_active(self, is_active: bool, max_mb: int = 0) -> None:
        """Register or remove the hooks. A bundle's inputs and its weights may each take up to `max_mb` MiB."""
        self._max_bytes = max_mb * 2**20
        if is_active and not self._hooks:
            roots = enumerate(root for *_, root in self._setup.roots)
            self._hooks = [self._hook(number, root) for number, root in roots if not refuses_hooks(root)]
            self._hooks += self._hooks_within_autocast()
        elif not is_active:
            while self._hooks:
                self._hooks.pop().remove()
            self._begin(-1)

    def _hook(self, number: int, root: nn.Module) -> ModuleHooks:
        on_call = self._errors.guard("capturing", partial(self._on_call, number))

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            if torch.compiler.is_compiling() or self._has_training_steps or self._steps.state is StepState.DRY_RUN:
                return
            if torch.is_grad_enabled() and not autograd.in_backward():
                on_call(args, kwargs)

        compiler.never_compile(before.__code__)
        hooks = ModuleHooks(root, before, lambda *_: None)
        hooks.move_first()  # A replay reruns the user's pre-hooks, so it needs the inputs from before them.
        return hooks

    def _hooks_within_autocast(self) -> list[ModuleHooks]:
        """Hook the leaf modules to read the autocast dtype, if any module's `forward` is wrapped.

        Accelerate enables autocast inside the model's `forward`, where a hook on the model itself cannot see it.
        """

        def before(module: nn.Module, *_: Any) -> None:
            if not torch.compiler.is_compiling() and self._is_autocast_unknown:
                self._is_autocast_unknown = False
                self._calls[-1]["autocast"] = autocast_of(module)

        def is_layer(module: nn.Module) -> bool:
            return next(module.children(), None) is None and next(all_parameters(module), None) is not None

        compiler.never_compile(before.__code__)
        modules = [module for *_, root in self._setup.roots for module in all_modules(root)]
        if not any(map(has_wrapped_forward, modules)):
            return []
        refusing = {inner for one in modules if refuses_hooks(one) for inner in all_modules(one)}
        return [ModuleHooks(one, before, lambda *_: None) for one in modules if is_layer(one) and one not in refusing]

    def _on_call(self, number: int, args: Any, kwargs: Any) -> None:
        self._follow_step()
        modules = own_modules(self._setup.roots)
        if not self._calls:  # Buffers are copied before the first forward changes running statistics.
            own = ((tensor_name(name, key), one) for name, m in modules for key, one in own_buffers(m))
            self._buffers = {name: self._copy(buffer) for name, buffer in own}
        evaluating = [name for name, module in modules if not module.training]
        given = {"root": number, "args": self._copy(args), "kwargs": self._copy(kwargs), "evaluating": evaluating}
        ambient = ambient_state_of(self._setup.roots[number][2])
        self._calls.append({**given, **ambient, "is_training_step": self._has_training_steps})
        self._is_autocast_unknown = ambient["autocast"] is None

    def on_training_step(self, args: tuple[Any, ...]) -> None:
        """Capture the arguments of the model's `training_step`, which may never call the model's `forward`."""
        self._has_training_steps = True
        if self._hooks:
            self._on_call(0, args, {})

    def keep(self, values: Mapping[str, Any]) -> None:
        """Add copies of `values`, such as labels, to the current step's bundle while capturing is active."""
        if self._hooks:
            self._follow_step()
            for name, value in values.items():
                self._kept.setdefault(name, []).append(self._copy(value))

    def _fits(self, size: int) -> bool:
        is_within = self._size + size <= self._max_bytes
        self._size += size if is_within else 0
        return is_within

    def _copy(self, value: Any, depth: int = 0) -> Any:
        """Copy `value` into types that `torch.load(weights_only=True)` accepts.

        A value of another type, or a tensor over the size limit, becomes None and leaves a note.
        """
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            value = torch.from_numpy(np.array(value)) if value.ndim else value.item()
        if isinstance(value, torch.Tensor):
            tensor = local_of(value)
            if self._fits(tensor.numel() * tensor.element_size()):
                with autograd.unintercepted():
                    return tensor.detach().as_subclass(torch.Tensor).clone().requires_grad_(value.requires_grad)
            self._notes["some of the step's tensors are left out, as they are over alert.capture_mb"] = None
        elif value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size):
            return value
        elif (fields := _fields_of(value)) and depth < _MOST_DEPTH:
            return {FIELDS: {name: self._copy(getattr(value, name), depth + 1) for name in fields}}
        elif isinstance(value, Mapping) and depth < _MOST_DEPTH:
            return {self._copy(key): self._copy(item, depth + 1) for key, item in value.items()}
        elif isinstance(value, list | tuple) and depth < _MOST_DEPTH:
            return (list if isinstance(value, list) else tuple)(self._copy(item, depth + 1) for item in value)
        else:
            self._notes[f"a value of type {type(value).__name__} cannot be stored safely, and is None here"] = None
        return None

    def _weights(self, model_index: ModelIndex, may_gather: bool) -> dict[str, torch.Tensor]:
        """Return CPU copies of the full parameters by name, or leave a note and return an empty dict.

        All ranks must reach the same decision here, because gathering a DTensor is a collective.
        """
        has_shards = any(weight.accessor.is_split for weight in model_index.params)
        split = (param.parameter for param in model_index.params if param.accessor.is_split)
        if has_shards and not (may_gather and all(map(is_dtensor, split))):
            self._notes["the weights are left out, as this rank has only shards of them"] = None
            return {}
        size = sum(weight.parameter.numel() * weight.parameter.element_size() for weight in model_index.params)
        if size > self._max_bytes:
            self._notes["the weights are left out, as they are over alert.capture_mb"] = None
            return {}
        named = partial(staged_name, self._setup.roots)
        found: dict[str, Any] = {named(w.stage, w.name): w.parameter.detach() for w in model_index.params}
        return {key: (one.full_tensor() if is_dtensor(one) else one).to("cpu", copy=True) for key, one in found.items()}

    def save(self, path: Path, incident: Incident, model_index: ModelIndex, may_gather: bool) -> Path:
        """Write the current step's bundle to `path`. Set `may_gather` only if every rank makes this call."""
        self._follow_step()
        backwards = self._steps.buffer.micro_steps.total() + autograd.in_backward()
        if not self._calls:
            self._notes["there is no batch: the loop must call the very module that the monitor was given"] = None
        elif self._steps.observing and len(self._calls) > backwards:
            self._notes["the step had more forwards than backwards, and a replay takes a loss for each forward"] = None
        if self._steps.num_optimizers > 1:
            self._notes["other optimizers had run earlier in the step, so their weights are the updated ones"] = None
        weights = {**self._weights(model_index, may_gather), **self._buffers}
        bundle = {
            "trainmon_bundle": BUNDLE_VERSION,
            "step": self._step,
            "rank": self._setup.topology.rank,
            "incident": incident.to_dict(),
            "calls": self._calls,
            "kept": self._kept,
            "weights": {name: tensor for name, tensor in weights.items() if tensor is not None},
            "notes": list(self._notes),
        }
        save_atomically(bundle, path)
        logger.warning("trainmon: step %d is captured in %s", self._step, "; ".join([str(path), *self._notes]))
        return path


def _fields_of(value: Any) -> list[str]:
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, Mapping):
        return [field.name for field in dataclasses.fields(value)]
    return list(getattr(value, "_fields", ())) if isinstance(value, tuple) else []


def save_atomically(content: object, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(content, file)
