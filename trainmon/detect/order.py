"""This module puts the rows of a step in causal order, within a rank and across ranks."""

import numpy as np

from trainmon.schema import kinds, records
from trainmon.schema.kinds import Phase
from trainmon.schema.records import Layout, StepRecord

_PHASE_OF_SCALAR = {records.LOSS: Phase.LOSS, **dict.fromkeys(records.NORMS, Phase.GRADIENT_NORM)}


def phases(layout: Layout) -> np.ndarray:
    """Return the `Phase` of each row of `layout`."""
    found = np.array([kinds.spec(series.kind).phase for series in layout.series], int)
    for name in layout.scalar_rows.keys() & _PHASE_OF_SCALAR:
        found[layout.scalar_rows[name]] = _PHASE_OF_SCALAR[name]
    return found


def _micro_steps(layout: Layout) -> np.ndarray:
    return np.array([-1 if series.micro_step is None else series.micro_step for series in layout.series], int)


def _stages(layout: Layout) -> np.ndarray:
    return np.array([series.vpp_stage for series in layout.series], int)


def positions(record: StepRecord, pp_stage: int) -> np.ndarray:
    """Return a key for each row that sorts causally: (micro step, phase, virtual stage, pipeline stage, seq).

    The stages are negated in the phases after the forward, because the backward runs through them in reverse.
    """
    layout = record.layout
    phase, own = layout.derive(phases), layout.derive(_micro_steps)
    by_time, own = np.argsort(record.seq, kind="stable"), own.copy()
    # A forward that a later backward reaches, such as a GAN generator's, still comes before those that ran after it.
    for stage in np.unique(layout.derive(_stages)):
        forward = by_time[((phase == Phase.FORWARD) & (layout.derive(_stages) == stage))[by_time]][::-1]
        own[forward] = np.minimum.accumulate(own[forward])
    # A row without a micro step belongs to the latest micro step that had begun when the row was recorded.
    latest = np.empty_like(own)
    latest[by_time] = np.maximum.accumulate(own[by_time]).clip(0)
    micro_step = np.where(phase == Phase.WEIGHTS, -1, np.where(own < 0, latest, own))
    direction = np.where(phase <= Phase.FORWARD, 1, -1)
    return np.stack([micro_step, phase, direction * layout.derive(_stages), direction * pp_stage, record.seq], axis=1)


def in_order(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Sort `rows` causally by `places`, which is the result of `positions`."""
    return rows[np.lexsort(places[rows].T[::-1])]
