"""This module makes one layer of a model faulty for a step, and grades where the monitors say that the fault began."""

import contextlib
import math
import random
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from architectures.models import make_batch, make_model
from trainmon import Incident, TrainerMon
from trainmon.schema.records import is_inside

# No step meets this budget, so the faults strike in sentinel steps, unless the rules have a doubt of their own.
CONFIGS: dict[str, dict[str, Any]] = {"default": {}, "budget": {"budget": 1e-9}}
HEALTHY = "healthy"


class Fault(NamedTuple):
    """A `Fault` multiplies a layer's output, or the gradient within its backward, by `factor` at `step`."""

    step: int
    factor: float
    is_in_backward: bool


FAULTS = {
    "spike in the backward": Fault(36, 1e4, True),
    "NaN in the backward": Fault(50, math.nan, True),
    "NaN in the forward": Fault(60, math.nan, False),
}
# A NaN ends a run. The last fault's run is healthy up to it.
RUNS = (list(FAULTS)[:2], list(FAULTS)[2:])


class Grade(NamedTuple):
    """A `Grade` is `right`, `wrong` or `silent` for a fault, and `quiet` or `alarm` for the healthy steps."""

    case: str
    config: str
    outcome: str
    detail: str


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, factor: float) -> torch.Tensor:
        context.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * context.factor, None


def _train(name: str, model: Any, faults: Mapping[Fault, str]) -> tuple[dict[str, list[Incident]], set[Fault]]:
    """Return each config's incidents, and the faults that struck. A model may skip a layer in the fault's step."""
    optimizer, struck, step = torch.optim.AdamW(model.parameters(), 1e-3), set(), 0

    def spoil(fault: Fault, module: nn.Module, args: Any, output: torch.Tensor) -> Any:
        if step != fault.step:
            return output
        struck.add(fault)
        return _ScaleGradient.apply(output, fault.factor) if fault.is_in_backward else output * fault.factor

    for fault, layer in faults.items():
        model.get_submodule(layer).register_forward_hook(partial(spoil, fault))
    with contextlib.ExitStack() as stack:
        monitors = {key: TrainerMon({"format": "api", **config}) for key, config in CONFIGS.items()}
        for monitor in monitors.values():
            stack.enter_context(monitor.set_monitor(model, optimizer))
        while step <= max(faults).step:
            optimizer.zero_grad()
            model(**make_batch(name)).loss.backward()
            optimizer.step()
            step += 1
    return {key: monitor.incidents for key, monitor in monitors.items()}, struck


def _grade(case: str, config: str, layer: str, incidents: list[Incident]) -> Grade:
    found = next((one for one in incidents if one.step == FAULTS[case].step), None)
    if found is None:
        return Grade(case, config, "silent", layer)
    is_right = found.module == layer or any(is_inside(one, layer) for one in found.candidates)
    if config == "budget" and found.module and _is_in_a_block(found.module):
        is_right |= is_inside(layer, found.module)
    return Grade(case, config, "right" if is_right else "wrong", f"{layer}: {found.message}")


def _is_in_a_block(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))


def _can_be_spoilt(name: str, module: Any) -> bool:
    is_plain = type(module) in (nn.Linear, nn.Conv2d, Conv1D) and _is_in_a_block(name)
    return is_plain and module.weight.grad is not None and bool(module.weight.grad.any())


def run_trial(name: str, seed: int, layer: str | None = None) -> list[Grade]:
    """Grade each fault in `layer`, or else in a random one. The list is empty for a model that does not train."""
    torch.manual_seed(seed)
    try:
        model = make_model(name)
    except Exception:  # The sizes do not fit every architecture, and some need further packages or inputs.
        return []
    layers = [layer] if layer else [one for one, module in model.named_modules() if _can_be_spoilt(one, module)]
    chooser, grades = random.Random(f"{name}{seed}"), []
    for cases in RUNS if layers else ():
        chosen = {FAULTS[case]: chooser.choice(layers) for case in cases}
        found, struck = _train(name, make_model(name), chosen)
        for config, incidents in found.items():
            grades += [
                _grade(case, config, chosen[FAULTS[case]], incidents) for case in cases if FAULTS[case] in struck
            ]
            if cases is RUNS[-1]:
                alarms = [str(one) for one in incidents if one.step < min(chosen).step and one.severity != "info"]
                grades.append(Grade(HEALTHY, config, "alarm" if alarms else "quiet", " ".join(alarms)))
    return grades
