"""This module lists how the ranks of a run's last attempt stand, with those that differ from the rest first."""

import statistics
from collections import Counter
from typing import Any

from trainmon.analysis.report import Report
from trainmon.detect.lifecycle.rule import failures
from trainmon.schema.status import RankState

# A rank is odd if its own work, or its memory, is this many times that of the usual rank of its pipeline stage.
ODD_RATIO = 1.3
# Differences of time under this many seconds are noise.
LEAST_SECONDS = 0.005
# Heartbeats come at different moments, so a running rank may seem to be this many seconds behind.
LAG_SECONDS = 10
_MEASURES = {"work_seconds": "time for its own work", "host_memory": "host memory", "device_memory": "device memory"}


def rank_table(report: Report) -> list[dict[str, Any]]:
    """Return a row for each rank. Its `odd` lists what sets it apart."""
    ranks = report.standing.ranks
    rows = {rank.rank: _row(rank) for rank in ranks}
    if not rows:
        return []
    first_dead = [rank.rank for rank in failures(ranks)[:1]]
    ((usual_state, _),) = Counter(rank.state for rank in ranks).most_common(1)
    usual_step = statistics.median_high(row["step"] for row in rows.values())
    origins = {one.rank: one.rule for one in reversed(report.incidents) if not one.abandoned and one.severity != "info"}
    for row in rows.values() if len(rows) > 1 else ():
        behind, slack = usual_step - row["step"], 1 + LAG_SECONDS / (row["step_seconds"] or LAG_SECONDS)
        row["odd"] += ["failed first"] if row["rank"] in first_dead else []
        row["odd"] += [f"origin of {origins[row['rank']]}"] if row["rank"] in origins else []
        row["odd"] += [row["status"]] if row["status"] not in (usual_state, "running", "finished") else []
        row["odd"] += [f"{behind:,} steps behind"] if behind > (slack if usual_state == "running" else 1) else []
    for stage in {rank.pp_stage for rank in ranks}:
        _compare([row for row in rows.values() if row["pp_stage"] == stage])
    order = sorted(rows, key=lambda rank: (rank not in first_dead, rank not in origins, -len(rows[rank]["odd"]), rank))
    return [rows[rank] for rank in order]


def _row(rank: RankState) -> dict[str, Any]:
    status = rank.status
    seconds = status and status.step_seconds
    host, device = (status.host_memory, status.device_memory) if status else (None, None)
    return {
        "rank": rank.rank,
        "pp_stage": rank.pp_stage,
        "host": status and status.process.host,
        "status": rank.state,
        "step": rank.position.step,
        "phase": None if rank.state == "finished" else rank.position.phase or None,
        "step_seconds": seconds,
        "work_seconds": seconds - (status.waiting_seconds or 0) if status and seconds else None,
        "host_memory": host and host[0],
        "device_memory": device and device[0],
        "odd": ["near its memory limit"] if rank.is_short_of_memory else [],
    }


def _compare(peers: list[dict[str, Any]]) -> None:
    for key, phrase in _MEASURES.items():
        known = [row for row in peers if row[key]]
        usual = statistics.median_low(row[key] for row in known) if known else 0
        for row in known:
            if row[key] > max(ODD_RATIO * usual, usual + LEAST_SECONDS):
                row["odd"].append(f"{row[key] / usual:.1f} times the usual {phrase}")
