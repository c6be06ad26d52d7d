"""This module formats findings in the schema of msProbe's `anomaly.json`."""

import json
from collections.abc import Mapping
from typing import Any

from trainmon.schema import kinds
from trainmon.schema.findings import Finding

FOLDER = "anomaly_detected"
FILE = "anomaly.json"
TAG_KINDS = {kinds.GRAD_UNREDUCED: "acc_grad", kinds.GRAD_REDUCED: "post_grad"}


def tag_name(kind: str, name: str, vpp_stage: int, micro_step: int | None, rank: int) -> str:
    return f"{vpp_stage}:{name}{'' if micro_step is None else f':{micro_step}'}/rank{rank}/{TAG_KINDS.get(kind, kind)}"


def entry_of(finding: Finding, group_mates: list[int], run: str) -> tuple[str, dict[str, Any]]:
    """Return the key and the entry of `finding` in `anomaly.json`.

    The schema has no field for rule, op, value or run, so the message carries them, as msProbe's readers expect.
    """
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
