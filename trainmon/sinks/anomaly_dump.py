"""Writes findings in the schema of msProbe's `anomaly.json`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainmon.detect.episodes import Finding, StepFindings
from trainmon.schema import records
from trainmon.sinks.file_writer import Write

FOLDER = "anomaly_detected"
FILE = "anomaly.json"
MAX_ENTRIES = 10_000
TAG_KINDS = {records.GRAD_UNREDUCED: "acc_grad", records.GRAD_REDUCED: "post_grad"}


def tag_name(kind: str, name: str, vpp_stage: int, micro_step: int | None, rank: int) -> str:
    return f"{vpp_stage}:{name}{'' if micro_step is None else f':{micro_step}'}/rank{rank}/{TAG_KINDS.get(kind, kind)}"


def entry_of(finding: Finding, group_mates: list[int], run: str) -> tuple[str, dict[str, Any]]:
    """The schema has no field for rule, op, value or run, so the message carries them, as its readers expect."""
    tag = tag_name(finding.kind, finding.name, finding.vpp_stage, finding.micro_step, finding.rank)
    seq = finding.place[-1]
    message = (
        f"Rule {finding.rule} reports anomaly signal in ('{tag}', '{finding.op}') at step {finding.step}, "
        f"current value {finding.value}, history mean {finding.expected}. [run {run}]"
    )
    return f"{tag}_step_{finding.step}_call_{seq}", {
        "rank": finding.rank,
        "step": finding.step,
        "micro_step": finding.micro_step or 0,
        "pp_stage": finding.pp_stage,
        "vpp_stage": finding.vpp_stage,
        "call_id": seq,
        "tag_name": tag,
        "message": message,
        "group_mates": group_mates,
    }


def as_json(entries: Mapping[str, Any]) -> bytes:
    return json.dumps(entries, indent=1).encode()


class AnomalyDump:
    """Keeps up one rank's file. All runs in an output folder share it, so what earlier ones found stays in it."""

    def __init__(self, output: Path, facts: Mapping[str, Any]) -> None:
        self._facts = facts
        self._path = output / FOLDER / f"rank{facts['rank']}" / FILE
        self._entries: dict[str, Any] = {}
        self._added = 0
        self._is_due = False
        try:
            self._entries.update(json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            self._is_due = True
        except (OSError, ValueError, TypeError, RecursionError):  # unreadable, so left as it is
            self._path = self._path.with_name(f"anomaly.{facts['attempt_id']}.json")

    def add(self, findings: list[StepFindings]) -> None:
        own: dict[str, Any] = {}
        for found in findings if self._added < MAX_ENTRIES else ():
            for finding in found.listed(MAX_ENTRIES - self._added - len(own)):
                own.setdefault(*entry_of(finding, self._facts["topology"]["pp_ranks"], self._facts["run_id"]))
        for key, entry in own.items():
            self._entries[f"{key}_{self._facts['attempt_id']}" if key in self._entries else key] = entry
        self._added += len(own)
        self._is_due |= bool(own)

    def writes(self) -> list[Write]:
        is_due, self._is_due = self._is_due, False
        return [Write(self._path, as_json(self._entries), replace=True)] if is_due else []
