"""This module explains an out-of-memory error: how memory had developed, and what was unusual about the last step."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence

from trainmon.schema import kinds, records
from trainmon.schema.records import Layout, Shape, StepRecord
from trainmon.utils.text import byte_size

STEPS_KEPT = 20
TREND_POINTS = 64
ROWS_SHOWN = 3


class MemoryHistory:
    """A `MemoryHistory` keeps the shapes of the latest observed steps, and the latest values of each memory scalar."""

    def __init__(self) -> None:
        self._shapes: deque[tuple[int, Layout, Sequence[Shape | None]]] = deque(maxlen=STEPS_KEPT)
        self._curves: dict[str, deque[tuple[int, float]]] = {}

    def add(self, record: StepRecord) -> None:
        if kinds.ACTV in record.layout.rows_by_kind:
            self._shapes.append((record.step, record.layout, record.shapes))
        for name in (records.DEVICE_MEMORY, records.HOST_MEMORY) if record.resources else ():
            if (value := record.scalar(name)) is not None:
                self._curves.setdefault(name, deque(maxlen=TREND_POINTS)).append((record.step, value))

    def explain(self, step: int, running_inputs: Mapping[str, Shape]) -> str:
        """Return sentences on the failure in `step`. `running_inputs` has the running modules' inputs."""
        steps = {number: _activations(layout, shapes) for number, layout, shapes in self._shapes}
        own = {**steps.pop(step, {}), **running_inputs}

        def against_usual(name: str) -> str:
            earlier = sorted((found[name] for found in steps.values() if name in found), key=math.prod)
            text = f"{name.removeprefix('.')} {list(own[name])}"
            if not earlier:
                return text
            usual = earlier[len(earlier) // 2]
            if tuple(usual) == tuple(own[name]):
                return f"{text} (as usual)"
            ratio = float(f"{math.prod(own[name]) / max(1, math.prod(usual)):.3g}")
            return f"{text} (usually {list(usual)}; {ratio:,.10g} times as large)"

        outermost = records.split_slot(next(iter(running_inputs or own), ""))[0]
        inputs = [name for name in own if records.split_slot(name) == (outermost, "input")][:ROWS_SHOWN]
        largest = sorted((name for name in own if name not in inputs), key=lambda name: -math.prod(own[name]))
        sentences = [_trend(name, list(curve)) for name, curve in self._curves.items()]
        for title, names in (("Inputs", inputs), ("Largest activations", largest[:ROWS_SHOWN])):
            if names:
                sentences.append(f"{title} in this step: {', '.join(map(against_usual, names))}.")
        return " ".join(sentences)


def _activations(layout: Layout, shapes: Sequence[Shape | None]) -> dict[str, Shape]:
    rows = layout.rows_by_kind[kinds.ACTV].tolist()
    return {layout.series[row].name: shape for row in rows if (shape := shapes[row]) is not None}


def _trend(name: str, curve: list[tuple[int, float]]) -> str:
    subject, (last_step, last) = name.replace("_", " ").capitalize(), curve[-1]
    # The first step allocates the optimizer's state, which is no trend.
    first_step, first = curve[min(1, len(curve) - 1)]
    if last - first < 0.02 * last:
        usual = statistics.median(value for _, value in curve)
        return f"{subject} was steady at {byte_size(usual)} between steps, up to step {last_step}."
    return f"{subject} grew from {byte_size(first)} at step {first_step} to {byte_size(last)} at step {last_step}."
