"""This module pools a cube onto two of its axes. Each cell shows its worst value, and records where that value is."""

from typing import Any, NamedTuple

import numpy as np

from trainmon.reading import Cube, Span, badness
from trainmon_tb import deviations

AXES = ("rank", "layer", "step")
SCALES = ("value", "log", "history", "peers")
MISSING, FINITE, INFINITE, NOT_A_NUMBER, NOT_COMPARABLE = range(5)


class View(NamedTuple):
    """A `View` holds the parameters of a heat map: its axes, scale, filters and largest size in cells.

    `layers` slices the layers that remain after `search` has filtered them.
    """

    x: str
    y: str
    scale: str
    span: Span
    search: str
    layers: slice
    rank: int | None
    width: int
    height: int


def heat_map(cube: Cube, view: View) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Return the axes with the cells' edges, and four arrays that list the cells row by row.

    The arrays hold the score, the value, the flat rank x layer x step index and the state of each cell's worst value.
    """
    words = view.search.lower().split()
    rows = [row for row, label in enumerate(cube.labels) if all(word in label.lower() for word in words)][view.layers]
    cube = cube if len(rows) == len(cube.labels) else cube.of_layers(rows)
    plane = None if view.rank is None else cube.plane_of(view.rank)
    ranks, steps = slice(None) if plane is None else slice(plane, plane + 1), cube.columns_within(view.span)
    values, present = cube.values[ranks, :, steps], cube.present[ranks, :, steps]
    axes = {"rank": cube.ranks[ranks], "layer": cube.labels, "step": cube.steps[steps].tolist()}
    if not values.size:
        return {"axes": axes, "x_edges": [0], "y_edges": [0]}, []

    scores = values
    if view.scale == "history":
        scores = deviations.from_history(cube.values[ranks], cube.present[ranks])[..., steps]
    elif view.scale == "peers":
        scores = deviations.from_peers(cube.values[..., steps], cube.present[..., steps])[ranks]
    is_finite = np.isfinite(values)
    worth = (badness(np.where(is_finite, np.nan_to_num(scores), values)).astype(np.int64) + 1) * present
    # Each key has its value's index in the low bits, so one max() finds both the worst value and its position.
    keys = worth << 31 | np.arange(values.size).reshape(values.shape)
    y, x = AXES.index(view.y), AXES.index(view.x)
    keys = keys.max(axis=3 - x - y)
    keys = keys if y < x else keys.T
    y_edges, x_edges = _edges(keys.shape[0], view.height), _edges(keys.shape[1], view.width)
    keys = np.maximum.reduceat(np.maximum.reduceat(keys, x_edges[:-1], axis=1), y_edges[:-1], axis=0)
    places = (keys & (1 << 31) - 1).ravel()
    worst = np.unravel_index(places, values.shape)
    value, score = values[worst], scores[worst]
    conditions = [~present[worst], np.isnan(value), np.isinf(value), np.isnan(score)]
    states = np.select(conditions, [MISSING, NOT_A_NUMBER, INFINITE, NOT_COMPARABLE], FINITE)
    about = {"axes": axes, "x_edges": x_edges.tolist(), "y_edges": y_edges.tolist()}
    return about, [score.astype("<f4"), value.astype("<f4"), places.astype("<i4"), states.astype(np.uint8)]


def _edges(count: int, most: int) -> np.ndarray:
    cells = min(count, most)
    return np.arange(cells + 1) * count // cells
