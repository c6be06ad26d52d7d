"""This module reads msProbe's `anomaly_detected` folder into episodes, to be ranked like trainmon's own."""

import json
import math
import re
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainmon.detect.episodes import StepFindings
from trainmon.detect.folding import EpisodeTracker
from trainmon.detect.registry import RULES
from trainmon.detect.rule import Flags
from trainmon.schema import kinds, records
from trainmon.schema.findings import Episode
from trainmon.schema.records import Layout, Series, StepRecord
from trainmon.store import msprobe_anomalies
from trainmon.store.msprobe_rows import LAGGING_KINDS, execution_order, may_be_missing, own_names
from trainmon.utils.files import TooLarge, read_json_bytes
from trainmon.utils.text import decode

_KINDS = {**{tag: kind for kind, tag in msprobe_anomalies.TAG_KINDS.items()}, "pre_grad": kinds.GRAD_UNREDUCED}
_TAG = re.compile(r"(?:\d+:)?(?P<name>.*?)(?::(?P<micro_step>\d+))?(?:/rank\d+/(?P<kind>\w+))?", re.DOTALL)
_MESSAGE = re.compile(
    r"Rule (?P<rule>\w+) .*, '(?P<op>\w+)'\) at step \d+"
    r"(?:, current value (?P<value>\S+), history mean (?P<expected>\S+))?\.(?: \[run (?P<run>\w+)\])?"
)


class StoredFinding(NamedTuple):
    """A `StoredFinding` is one entry of an `anomaly.json`. Its `run` is the run's id, or None if msProbe wrote it."""

    rank: int
    step: int
    rule: str
    call_id: int
    pp_stage: int
    series: Series
    op: str
    value: float | None
    expected: float | None
    run: str | None


def find_files(folder: Path) -> list[Path]:
    """Return the anomaly files under `folder`: an output folder, its `anomaly_detected`, or a rank's folder in that."""
    name = msprobe_anomalies.FILE
    patterns = f"{msprobe_anomalies.FOLDER}/rank*/{name}", f"rank*/{name}", name
    return next((found for pattern in patterns if (found := sorted(folder.glob(pattern)))), [])


def read_findings(path: Path, notes: list[str]) -> list[StoredFinding] | None:
    """Read one `anomaly.json`. If the file is unusable, add the reason to `notes` and return None."""
    try:
        entries = list(json.loads(decode(read_json_bytes(path))).values())
    except TooLarge as error:
        notes.append(f"{path}: skipped: {error}")
        return None
    except (OSError, ValueError, AttributeError, RecursionError):
        notes.append(f"{path}: skipped: it is not a JSON object of anomalies")
        return None
    found = [stored for entry in entries if (stored := _parse(entry)) is not None]
    if len(found) < len(entries):
        notes.append(f"{path}: skipped {len(entries) - len(found)} of {len(entries)} entries, which are malformed")
        if not found:
            return None
    found = _without_placeholders(found)
    names = own_names(stored.series.name for stored in found if stored.run is None)
    renamed = [(stored, stored.series.name if stored.run else names[stored.series.name]) for stored in found]
    return [stored._replace(series=stored.series._replace(name=name)) for stored, name in renamed if name is not None]


def _without_placeholders(found: list[StoredFinding]) -> list[StoredFinding]:
    """Drop the findings about the `nan` that msProbe writes for a missing tensor, which its AnomalyNan flags too."""
    nans = [stored for stored in found if stored.run is None and math.isnan(stored.value or 0)]
    # A real NaN leaves its counts finite, and reaches some tensor that is never missing.
    real_steps = {stored.step for stored in nans if not may_be_missing(*stored.series[:2])}
    missing = {
        stored.series
        for stored in nans
        if stored.op in ("nans", "zeros") or (stored.step not in real_steps and math.isnan(stored.expected or 0))
        if may_be_missing(*stored.series[:2])
    }
    return [stored for stored in found if stored.series not in missing]


def _parse(entry: Any) -> StoredFinding | None:
    try:
        tag, message = _TAG.fullmatch(entry["tag_name"]), _MESSAGE.fullmatch(entry["message"])
        if tag is None or message is None or message["rule"] not in RULES:
            return None
        kind = _KINDS.get(tag["kind"], tag["kind"] or kinds.PARAM_ORIGIN)
        micro_step = None if tag["micro_step"] is None else int(tag["micro_step"])
        series = Series(kind, tag["name"], int(entry["vpp_stage"]), micro_step)
        step = max(0, int(entry["step"]) - (kind in LAGGING_KINDS and message["run"] is None))
        value, expected = (None if one in (None, "None") else float(one) for one in message.group("value", "expected"))
        keys = int(entry["rank"]), step, message["rule"], int(entry["call_id"]), int(entry["pp_stage"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return StoredFinding(*keys, series, message["op"], value, expected, message["run"])


def episodes_of(findings: list[StoredFinding]) -> list[Episode]:
    """Fold stored findings into episodes, separately for each rank and rule."""
    episodes: list[Episode] = []
    ordered = sorted(findings, key=lambda stored: (stored.rank, stored.rule, stored.step, stored.call_id))
    for _, of_rule in groupby(ordered, lambda stored: (stored.rank, stored.rule)):
        tracker = EpisodeTracker()
        for step, of_step in groupby(of_rule, lambda stored: stored.step):
            tracker.now = step
            tracker.add(step, _step_findings(list(of_step)))
        episodes += tracker.episodes
    return episodes


def _step_findings(found: list[StoredFinding]) -> StepFindings:
    """Build a `StepFindings` over a record of only the flagged tensors, each with its one known statistic."""
    layout = Layout(tuple(stored.series for stored in found), ("",) * len(found))
    rows = np.arange(len(found))
    stats = np.array([records.STATS.index(s.op) if s.op in records.STATS else records.MEAN for s in found])
    values = np.zeros((len(found), len(records.STATS)))
    present = np.zeros(values.shape, bool)
    values[rows, stats] = [stored.value or 0.0 for stored in found]
    present[rows, stats] = [stored.value is not None for stored in found]
    expected = np.array([stored.expected for stored in found], float)
    first = found[0]
    record = StepRecord(first.step, layout, values, present, [None] * len(found), execution_order(layout))
    return StepFindings(RULES[first.rule], record, Flags(rows, stats, expected), first.rank, first.pp_stage)
