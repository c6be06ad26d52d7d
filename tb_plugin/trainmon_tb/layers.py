"""This module lays one step's sizes out against depth, with a line for each role that the model's blocks repeat."""

import math
import re
from typing import Any

import numpy as np

from trainmon.reading import Cubes
from trainmon_tb.series import worst

# Each panel shows the first of its kinds that has the step, and the first of its statistics that the kind has.
PANELS = {
    "activations": (("actv",), ("rms", "norm")),
    "gradients": (("grad_unreduced", "grad_reduced"), ("rms", "norm")),
    "updates": (("update",), ("norm",)),
}
_NUMBERED = re.compile(r"((?:\d+:)?(?:[^.]*\.)*?\d+)\.(.+)")
_INPUT = re.compile(r"\.input[^.]*$")


def profiles(
    cubes: Cubes, ops: dict[str, list[str]], wanted: int | None, rank: int | None, onsets: list[int]
) -> dict[str, Any]:
    """Return the panels at the last step worth showing up to `wanted`, and the range of such steps.

    `onsets` lists the steps at which incidents began.
    """
    full, panels, ends = cubes.full_steps((0, math.inf)), dict[str, Any](), []
    for panel, (kinds, statistics) in PANELS.items():
        choices = []
        for kind in kinds:
            op = next((op for op in statistics if op in ops.get(kind, ())), None)
            if op and len(steps := _worth_showing(cubes.steps(kind), full, onsets)):
                place = -1 if wanted is None else max(0, int(np.searchsorted(steps, wanted, "right")) - 1)
                choices.append((kind, op, int(steps[place])))
                ends += [int(steps[0]), int(steps[-1])]
        if choices:
            kind, op, step = max(choices, key=lambda choice: choice[2])
            about = {"kind": kind, "op": op, "step": step, "is_sentinel": full is not None and step not in full}
            panels[panel] = {**about, **_profile(cubes, kind, op, step, rank)}
    return {"first": min(ends, default=0), "last": max(ends, default=0), "panels": panels}


def _worth_showing(steps: np.ndarray, full: np.ndarray | None, onsets: list[int]) -> np.ndarray:
    """Keep the full steps, which have all layers, and the steps at which an incident has made the last one stale."""
    if full is None or not (is_full := np.isin(steps, full)).any():
        return steps
    incidents = np.searchsorted(sorted(onsets), steps, "right")
    return steps[is_full | (incidents > np.maximum.accumulate(incidents * is_full))]


def _profile(cubes: Cubes, kind: str, op: str, step: int, rank: int | None) -> dict[str, Any]:
    """Return the blocks in the model's order, and for each role its (depth, label, value) in each block that has it."""
    cube = cubes.at_step(kind, op, step)
    planes = [plane for plane, own in enumerate(cube.ranks) if rank in (None, own)]
    values, present = worst(cube.values[planes, :, 0], cube.present[planes, :, 0])
    blocks: dict[str, int] = {}
    roles: dict[str, dict[int, tuple[int, str, float]]] = {}
    for row in np.flatnonzero(present).tolist():
        label, value = cube.labels[row], float(values[row])
        if not (kind == "actv" and (_INPUT.search(label) or label.partition(".")[0][-1:] in ("", ":"))):
            block, role = _split(label)
            depth, points = blocks.setdefault(block, len(blocks)), roles.setdefault(role, {})
            # Experts share a role within a block, and the largest stands for them.
            if depth not in points or not (abs(value) <= abs(points[depth][2]) or math.isnan(points[depth][2])):
                points[depth] = depth, label, value
    return {"blocks": list(blocks), "roles": [[role, list(points.values())] for role, points in roles.items()]}


def _split(label: str) -> tuple[str, str]:
    """Return the block, which ends with the name's first number, and the role. A layer without one is its own block."""
    if found := _NUMBERED.fullmatch(label):
        return found[1], re.sub(r"(?<![^.])\d+(?=\.)", "*", found[2]) if "expert" in found[2] else found[2]
    block, _, last = label.rpartition(".")
    return block or label, f"other {last}"
