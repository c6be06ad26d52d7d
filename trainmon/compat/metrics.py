"""This module converts a step's rows into the dicts that msProbe's `generate_*_metrics` methods return."""

from collections.abc import Sequence
from typing import Any

import torch

from trainmon.schema import records
from trainmon.schema.records import StepRecord
from trainmon.store.msprobe_anomalies import tag_name

Metrics = dict[str, dict[str, Any]]


def metrics_of(record: StepRecord | None, kind: str, ops: Sequence[str], rank: int) -> Metrics:
    """Return the statistics `ops` of the rows of `kind`, under keys such as `0:fc1.input:0/rank0/actv`.

    If a module was called twice in a micro step, its last row wins.
    """
    metrics: Metrics = {}
    if record is None:
        return metrics
    stats = {op: records.STATS.index(op) for op in ops}
    for row in record.layout.rows_by_kind.get(kind, ()):
        series, shape = record.layout.series[row], record.shapes[row]
        metrics[tag_name(kind, series.name, series.vpp_stage, series.micro_step, rank)] = {
            **{op: torch.tensor(record.values[row, stat]) for op, stat in stats.items() if record.present[row, stat]},
            "shape": shape,
            "dtype": getattr(torch, record.layout.dtypes[row].removeprefix("torch.")),
        }
    return metrics
