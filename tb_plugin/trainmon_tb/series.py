"""This module builds the charts' lines. Downsampling keeps each bucket's extremes, so a one-step spike survives."""

from typing import Any

import numpy as np

from trainmon.reading import Cube, Cubes, InputError, Span, badness, suggest
from trainmon_tb import deviations

STRETCHES = 500
# When there are more other ranks than this, a chart shows only their minimum, median and maximum.
MOST_OTHERS = 7
# The view of an incident shows this many steps before and after it, and more in a long run.
STEPS_BEFORE, STEPS_AFTER, STEPS_PER_REACH = 100, 40, 2000
# However seldom a series is recorded, that view has this many of its points from before the incident.
POINTS_BEFORE = 3


def series(cubes: Cubes, kind: str, op: str, label: str, rank: int | None, span: Span) -> dict[str, Any]:
    """Return the line of one statistic on `rank`, with the other ranks' lines.

    If `rank` is None, the line follows the worst value of all ranks at each step.
    """
    cube = cubes.get(kind, op, span, label)
    if label not in cube.labels:
        raise InputError(f"name: {kind} has no {label!r}{suggest(label, cubes.layers(kind)[1])}")
    cube = cube.of_layers([cube.labels.index(label)])
    values, present = cube.values[:, 0], cube.present[:, 0]
    if rank is None:
        return {**_line(cube, *worst(values, present), {}, span), "full_steps": _full_steps(cubes, span)}
    plane, gapped = cube.plane_of(rank), np.where(present & np.isfinite(values), values, np.nan)
    is_peer = present.any(axis=1) & (cube.parts[:, 0] == cube.parts[plane, 0])
    peers = [other for other in np.flatnonzero(is_peer).tolist() if other != plane]
    others = {f"rank {cube.ranks[other]}": gapped[other] for other in peers}
    if len(peers) > MOST_OTHERS:
        ordered = np.sort(gapped[peers].T)
        shares = {"lowest": 0.0, "median": 0.5, "highest": 1.0}
        others = {f"{word} of {len(peers)} others": deviations.quantile(ordered, at) for word, at in shares.items()}
    return {**_line(cube, values[plane], present[plane], others, span), "full_steps": _full_steps(cubes, span)}


def timeline(cubes: Cubes, span: Span) -> dict[str, Any]:
    """Return the lines of the loss and the gradient norm, with None in place of a line that the run lacks."""
    norm, made_from = cubes.gradient_norm(span)
    found: dict[str, Any] = {
        name: cube and _line(cube, *worst(cube.values[:, 0], cube.present[:, 0]), {}, span)
        for name, cube in (("loss", cubes.scalar("loss", span)), ("grad_norm", norm))
    }
    if made_from:
        found["grad_norm"]["made_from"] = made_from
    return {**found, "full_steps": _full_steps(cubes, span)}


def with_spans(cubes: Cubes, step: int, links: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add to each link of an incident that began at `step` the first and last step of its chart, as `around`."""
    full = cubes.full_steps((0, max(link.get("step", step) for link in links)))
    return [{**link, "around": _span_around(cubes, step, link, full)} for link in links]


def _span_around(cubes: Cubes, step: int, link: dict[str, Any], full: np.ndarray | None) -> tuple[int, int]:
    reach, own_step = 1 + step // STEPS_PER_REACH, link.get("step", step)
    recorded = cubes.steps(link["kind"])
    # A tensor that a full step has shown may be one that sentinel steps lack.
    if link["kind"] != "scalars" and full is not None and own_step in full:
        recorded = np.intersect1d(recorded, full)
    first = recorded[recorded < step][-POINTS_BEFORE:].min(initial=max(0, step - reach * STEPS_BEFORE))
    return int(first), max(step, own_step) + reach * STEPS_AFTER


def _full_steps(cubes: Cubes, span: Span) -> list[int] | None:
    """Return the full steps, or of many the first in each stretch of the chart."""
    steps = cubes.full_steps(span)
    if steps is not None and len(steps) > 2 * STRETCHES:
        steps = steps[np.unique((steps - steps[0]) * 2 * STRETCHES // np.ptp(steps), return_index=True)[1]]
    return None if steps is None else steps.tolist()


def worst(values: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not len(values):
        return np.empty(0), np.empty(0, bool)
    planes = ((badness(values).astype(np.int64) + 1) * present).argmax(axis=0)
    return np.take_along_axis(values, planes[None], 0)[0], np.logical_or.reduce(present)


def _line(cube: Cube, values: np.ndarray, present: np.ndarray, others: dict[str, Any], span: Span) -> dict[str, Any]:
    within = np.arange(len(cube.steps))[cube.columns_within(span)]
    within = within[present[within] | np.any([~np.isnan(line[within]) for line in others.values()], axis=0)]
    is_finite = np.isfinite(values)
    own, non_finite = np.where(present & is_finite, values, np.nan), np.where(present & ~is_finite, 1.0, np.nan)
    at = within[_extremes([line[within] for line in (own, non_finite, *others.values())])]
    low, high = deviations.band(own, at)
    marked = at[present[at] & ~is_finite[at]]
    return {
        "steps": cube.steps[at].tolist(),
        **{key: _listed(line) for key, line in (("values", own[at]), ("low", low), ("high", high))},
        "others": {label: _listed(line[at]) for label, line in others.items()},
        "nans": cube.steps[marked[np.isnan(values[marked])]].tolist(),
        "infs": cube.steps[marked[np.isinf(values[marked])]].tolist(),
    }


def _extremes(lines: list[np.ndarray]) -> np.ndarray:
    count = len(lines[0])
    if count <= 2 * STRETCHES:
        return np.arange(count)
    length = -(-count // STRETCHES)
    stretches = np.pad(lines, ((0, 0), (0, -count % length)), constant_values=np.nan).reshape(len(lines), -1, length)
    places = [np.nan_to_num(sign * stretches, nan=-np.inf).argmax(-1) for sign in (1, -1)]
    return np.unique([0, count - 1, *(np.array(places) + length * np.arange(stretches.shape[1])).ravel()])


def _listed(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.7g}") if np.isfinite(value) else None for value in values.tolist()]
