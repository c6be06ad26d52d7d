"""This module reruns a captured step operator by operator, to find the operator that made a non-finite value."""

import contextlib
import inspect
import os
import pickle
import time
import traceback
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainmon.actions.ambient_state import autocast_as, device_of, device_type_in, generators_as
from trainmon.actions.capture import BUNDLE_VERSION, FIELDS, save_atomically
from trainmon.actions.tracing import Origin, Tracer
from trainmon.collect.slots import loss_field
from trainmon.collect.step_tracker import unmonitored
from trainmon.engines.dispatch import keystr, tree_flatten_with_path, tree_leaves, tree_map_only
from trainmon.engines.members import all_parameters, own_buffers, own_parameters
from trainmon.engines.module_hooks import is_scripted
from trainmon.engines.training_setup import find_roots
from trainmon.engines.wrappers import own_modules, tensor_name
from trainmon.schema import kinds
from trainmon.schema.errors import InputError

_GIVEN = {"batch": "came in with the batch", "weights": "was in the weights before this step"}


@dataclass
class Replay:
    """A `Replay` says where a captured step's non-finite value came from. docs/actions.md describes each field."""

    step: int
    phase: str | None = None
    operator: str | None = None
    node: str | None = None
    module: str | None = None
    source: str | None = None
    stack: str = ""
    inputs: list[dict[str, Any]] = field(default_factory=list)
    inputs_path: Path | None = None
    trace: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def is_clean(self) -> bool:
        return self.phase is None

    def __str__(self) -> str:
        if self.phase is None:
            elsewhere = "That points at hardware, non-determinism or another rank."
            doubt = "What the notes name may be why." if self.notes else elsewhere
            lines = [f"Step {self.step} is clean this time. {doubt}"]
        elif self.phase in _GIVEN:
            lines = [f"Step {self.step}: the non-finite value {_GIVEN[self.phase]}, in {self.operator}."]
        else:
            within = "the loss" if self.module is None else self.module or "the model"
            within += f" ({self.node})" if self.node else ""
            lines = [f"Step {self.step}: {self.operator} made a non-finite value, in the {self.phase} of {within}."]
        lines += [f"Source: {self.source}"] if self.source else []
        lines += [f"Input {one['place']}: {_format(one)}" for one in self.inputs]
        lines += [f"Its inputs are in {self.inputs_path}"] if self.inputs_path else []
        lines += [f"Call stack, innermost last:\n{self.stack.rstrip()}"] if self.stack else []
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


def replay(bundle: str | os.PathLike[str], model: Any, loss_fn: Callable[..., torch.Tensor] | None = None) -> Replay:
    """Rerun the step in `bundle` on `model`, with the captured weights, and return where it became non-finite.

    `loss_fn` receives the model's output and the values that were passed to `TrainerMon.keep`.
    """
    if not isinstance(bundle, str | os.PathLike):
        raise InputError(f"replay needs a bundle's path, not {bundle!r}; is `capture` on, and within alert.captures?")
    path, roots = Path(bundle), find_roots(model)
    content, modules = _load(path), own_modules(roots)
    result, tracer = Replay(content["step"], notes=list(content["notes"])), Tracer()
    if not content["calls"]:
        raise InputError(f"{path}: {'; '.join(content['notes'])}")
    if len(roots) <= max(call["root"] for call in content["calls"]):
        raise InputError(f"{path}: needs all the models that the monitor was given")
    if (was_on := device_type_in(content["calls"][0])) != (is_on := device_of(roots[0][2]).type):
        differences = "which rounds otherwise and has other random numbers, as for dropout"
        result.notes.append(f"the step ran on {was_on}, and this model is on {is_on}, {differences}")
    loss_fn = loss_fn and _taking(loss_fn, list(content["kept"]))
    origin, lent = None, _as_captured(path, content["weights"], modules, result.notes)
    with unmonitored(), lent as tensors, _timing(modules, tracer, result), torch.enable_grad():
        for name, tensor in tensors.items():
            tracer.note_given("weights", name, tensor)
        for number, call in enumerate(content["calls"]):
            for name, module in modules:
                module.training = name not in call["evaluating"]
            # The nth value kept under a name goes with the nth forward.
            kept = {name: values[min(number, len(values) - 1)] for name, values in content["kept"].items()}
            origin = origin or _rerun(roots[call["root"]][2], call, kept, loss_fn, tracer, result.notes)
        if origin is not None:
            _describe(origin, result, path)
    if origin is not None:
        if result.phase == "forward" and result.module is None and content["calls"][0]["autocast"]:
            result.notes.append("loss_fn ran under the forward's autocast; if your loop's does not, turn it off there")
    elif (live := content["incident"])["rank"] != content["rank"]:
        result.notes.append(f"it began on rank {live['rank']}, so replay that rank's bundle")
    elif live["kind"] == kinds.GRAD_REDUCED:
        result.notes.append(f"a replay ends with the backward, and the monitor said: {live['message']}")
    return result


def _taking(loss_fn: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """Adapt `loss_fn` to take the kept values: by name if it can, or else as many as it needs, in the order kept."""
    signature = inspect.signature(loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn)
    with contextlib.suppress(TypeError):
        signature.bind(None, **dict.fromkeys(names))
        return loss_fn
    for count in range(len(names) + 1):
        with contextlib.suppress(TypeError):
            signature.bind(None, *names[:count])
            return lambda output, **kept: loss_fn(output, *list(kept.values())[:count])
    raise InputError(f"loss_fn{signature} cannot take an output and what keep() was given: {names or 'nothing'}")


def _rebuilt(value: Any) -> Any:
    """Rebuild each captured named tuple or dataclass as a generic named tuple.

    Restoring the original class would let the file choose code to run.
    """
    if isinstance(value, dict):
        items = {key: _rebuilt(item) for key, item in value.get(FIELDS, value).items()}
        return namedtuple("Fields", items, rename=True)(*items.values()) if FIELDS in value else items
    return type(value)(map(_rebuilt, value)) if type(value) in (list, tuple) else value


def _load(path: Path) -> dict[str, Any]:
    content = None
    damage = pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError
    try:
        with path.open("rb") as file, contextlib.suppress(*damage):
            content = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if not (isinstance(content, dict) and isinstance(content.get("trainmon_bundle"), int)):
        raise InputError(f"{path}: is not a bundle that alert.action `capture` saved")
    if content["trainmon_bundle"] > BUNDLE_VERSION:
        raise InputError(f"{path}: has version {content['trainmon_bundle']}; upgrade trainmon to replay it")
    return content


@contextlib.contextmanager
def _as_captured(
    path: Path, weights: Mapping[str, Any], modules: list[tuple[str, nn.Module]], notes: list[str]
) -> Iterator[dict[str, Any]]:
    """Swap the captured weights into the model, and yield its parameters and buffers by name.

    The model may still be in training, so its tensors, gradients and modes are restored on exit.
    """
    own = {
        tensor_name(name, key): tensor
        for name, module in modules
        for key, tensor in (*own_parameters(module), *own_buffers(module))
    }
    for name, tensor in weights.items():
        if name not in own or own[name].shape != tensor.shape:
            raise InputError(f"{path}: has {name} of shape {list(tensor.shape)}, and this model has not")
    restored = {id(own[name]): tensor for name, tensor in weights.items()}
    if weights and (others := [name for name, tensor in own.items() if id(tensor) not in restored]):
        notes.append(f"the bundle lacks {len(others)} of this model's tensors, such as {others[0]}")
    tensors = [(tensor, tensor.data, tensor.grad) for tensor in own.values() if tensor.is_leaf]
    modes = [(module, module.training, dict(own_buffers(module))) for _, module in modules]
    try:
        for tensor, data, _ in tensors:
            # A buffer that the bundle lacks is cloned, because a forward may change it in place.
            stand_in = restored.get(id(tensor), data if isinstance(tensor, nn.Parameter) else data.clone())
            tensor.grad, tensor.data = None, stand_in.to(data.device)
        yield own
    finally:
        for tensor, data, gradient in tensors:
            tensor.data, tensor.grad = data, gradient
        for module, is_training, buffers in modes:
            module.training = is_training
            for key, buffer in buffers.items():
                setattr(module, key, buffer)


def _rerun(model: nn.Module, call: Any, kept: Any, loss_fn: Any, tracer: Tracer, notes: list[str]) -> Origin | None:
    device = device_of(model)
    given = _rebuilt({"args": call["args"], "kwargs": call["kwargs"], "kept": kept})
    given = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), given)
    for place, tensor in tree_flatten_with_path(given)[0]:
        tracer.note_given("batch", keystr(place), tensor)
    # An accelerator's backward would run on a thread of its own, with another stack and other numbers for its nodes.
    with generators_as(call, model), torch.autograd.set_multithreading_enabled(False), tracer:
        with autocast_as(call, model):
            output = _entry_of(model, call)(*given["args"], **given["kwargs"])
            loss = _own_loss(output) if loss_fn is None else loss_fn(output, **given["kept"])
        if isinstance(loss, torch.Tensor) and loss.requires_grad:
            loss.sum().backward()
        elif (note := "there was no loss with a gradient, so only the forward ran; see loss_fn") not in notes:
            notes.append(note)
    results = tree_leaves(output) if loss is None else [loss, *(parameter.grad for parameter in all_parameters(model))]
    origin = tracer.origin_of(results)
    return None if origin is None or (origin.is_meant and loss is None) else origin


def _entry_of(model: Any, call: Any) -> Any:
    if call["is_training_step"] and not hasattr(model, "training_step"):
        raise InputError("this step was captured under Lightning, so replay needs the LightningModule")
    return model.training_step if call["is_training_step"] else model


def _own_loss(output: Any) -> Any:
    return (output if output.ndim == 0 else None) if isinstance(output, torch.Tensor) else loss_field(output)


@contextlib.contextmanager
def _timing(modules: list[tuple[str, nn.Module]], tracer: Tracer, result: Replay) -> Iterator[None]:
    """Hook the modules to keep `tracer.modules` current, and write their call tree with times to `result.trace`."""
    lines: list[str] = []
    begun: list[tuple[int, float]] = []

    def enter(name: str, module: nn.Module) -> None:
        begun.append((len(lines), time.perf_counter() - tracer.own_seconds))
        lines.append(f"{'  ' * len(tracer.modules)}{name or '(model)'}: {type(module).__name__}")
        tracer.modules.append(name)

    def leave(*_: Any) -> None:
        place, start = begun.pop()
        tracer.modules.pop()
        lines[place] = f"{1e3 * (time.perf_counter() - tracer.own_seconds - start):10.3f} ms  {lines[place]}"

    with contextlib.ExitStack() as hooks:
        for name, module in (one for one in modules if not is_scripted(one[1])):
            hooks.enter_context(module.register_forward_pre_hook(lambda own, _, n=name: enter(n, own), prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
    result.trace = "\n".join(lines)


def _describe(origin: Origin, result: Replay, bundle: Path) -> None:
    result.phase, result.operator, result.node = origin.phase, origin.name, origin.node
    result.module, result.stack = origin.site.module, "".join(traceback.format_list(origin.site.stack))
    for frame in origin.site.stack[-1:]:
        result.source = f"{frame.filename}:{frame.lineno}: {frame.line}"
    if origin.inputs is None:
        return
    args, kwargs = origin.inputs
    result.inputs = [{"place": place, **_statistics(value)} for place, value in (*enumerate(args), *kwargs.items())]
    try:
        path = bundle.with_suffix(".operator.pt")
        save_atomically({"operator": origin.name, "args": list(args), "kwargs": kwargs}, path)
        result.inputs_path = path
    except OSError as error:
        result.notes.append(f"its inputs could not be saved: {error.strerror}")


def _statistics(value: Any) -> dict[str, Any]:
    if not isinstance(value, torch.Tensor):
        return {"value": [_statistics(one) for one in value] if isinstance(value, list) else value}
    found: dict[str, Any] = {"shape": list(value.shape), "dtype": str(value.dtype)}
    numbers = (value.abs() if value.is_complex() else value).to_dense().cpu().double()
    if (finite := numbers[numbers.isfinite()]).numel():
        found.update(min=finite.min().item(), max=finite.max().item(), mean=finite.mean().item())
    counts = {"zeros": numbers == 0, "nans": numbers.isnan(), "infs": numbers.isinf()}
    return {**found, **{name: int(chosen.sum()) for name, chosen in counts.items()}}


def _format(stats: dict[str, Any]) -> str:
    shown = ((key, f"{value:.4g}" if isinstance(value, float) else value) for key, value in stats.items())
    return ", ".join(f"{key} {value}" for key, value in shown if key != "place")
