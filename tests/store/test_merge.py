"""Merging stored shards, on folders that are written here as a rank would write them."""

import json
import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trainmon
from tests.support import ALL_OPS, DATA, OUTPUT, rank_folders
from tests.support.harness import scalar
from tests.support.reference import assert_statistics, statistics
from trainmon.analysis.report import analyse
from trainmon.config import MonitorConfig
from trainmon.runtime import launch
from trainmon.schema.metadata import Topology
from trainmon.store import gather

COLUMNS = [*ALL_OPS, "infs", "numel"]


def write_ranks(tensors, cuts, replicas=1, kind="grad_reduced"):
    """`tensors` has the whole one of each step. Ranks have the stretches between `cuts`, `replicas` times over."""
    shutil.rmtree(OUTPUT, ignore_errors=True)
    stretches = [*pairwise([0, *cuts, tensors[0].numel()])] * replicas
    first = launch.begin_attempt(MonitorConfig(), Topology(0, 1, 0, [0]), 0)
    for rank, (start, stop) in enumerate(stretches):
        topology = Topology(rank, len(stretches), 0, [rank], shares_model_with=[max(0, rank - 1)])
        placed = {"kinds": [kind], "shape": list(tensors[0].shape), "part": f"[{start}:{stop}]", "size": stop - start}
        metadata = replace(first, rank=rank, topology=topology, sharding={"*": "replicated", "0:w": [placed]})
        folder = launch.make_folder(OUTPUT, metadata)
        (folder / "run.json").write_text(json.dumps(metadata.to_dict()))
        lines = [",".join(["vpp_stage", "name", "step", *COLUMNS, "seq"])]
        for step, tensor in enumerate(tensors if stop > start else ()):
            found = statistics(tensor.flatten()[start:stop])
            lines.append(",".join(["0", "w", str(step), *(repr(float(found[op])) for op in COLUMNS), "0"]))
        (folder / f"{kind}_0-99.csv").write_text("\n".join(lines) + "\n")


values = st.one_of(st.floats(-1e30, 1e30, width=64), st.sampled_from([0.0, 1e-30, np.nan, np.inf, -np.inf]))


@given(st.lists(values, min_size=6, max_size=6), st.lists(st.integers(0, 6), max_size=4), st.integers(1, 2))
def test_any_cuts_merge_into_the_whole_tensors_statistics(numbers, cuts, replicas):
    tensor = torch.tensor(numbers, dtype=torch.float64).view(2, 3)
    write_ranks([tensor], sorted(cuts), replicas)
    (row,) = trainmon.load(OUTPUT, merge=True).to_dict("records")
    spread = row.pop("std")
    assert_statistics(row, tensor)
    if tensor.isfinite().all():
        assert spread == pytest.approx(statistics(tensor)["std"], abs=1e-9 * statistics(tensor)["rms"])
    assert (row["rank"], row["shape"], row["partial"]) == (0, "[2, 3]", False)


def test_reading_in_many_stretches_gives_the_same(monkeypatch):
    write_ranks(list(torch.randn(30, 9)), [2, 7], replicas=2)
    at_once = trainmon.load(OUTPUT, merge=True, steps=range(3, 25))
    monkeypatch.setattr(gather, "MAX_BYTES", 1000)
    assert trainmon.load(OUTPUT, merge=True, steps=range(3, 25)).equals(at_once)
    assert list(at_once.step) == list(range(3, 25))


def test_a_replica_stands_in_for_a_shard_that_is_gone_and_nothing_else_does(caplog):
    tensors = list(torch.randn(3, 9))
    write_ranks(tensors, [4], replicas=2)
    for rank, steps in ((1, [0, 1, 2]), (3, [0])):
        file = next(OUTPUT.glob(f"*-rank{rank}-*/*.csv"))
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:2]))
        frame = trainmon.load(OUTPUT, merge=True)
        assert list(frame.norm) == pytest.approx([float(tensors[step].norm()) for step in steps])
        assert ("not all their shards" in caplog.text) == (rank == 3)


@pytest.mark.parametrize("damage", [[{"kinds": ["grad_reduced"]}], "text", [None], 3])
def test_a_damaged_placement_leaves_the_rows_per_rank(damage, caplog):
    write_ranks([torch.ones(4)], [2])
    for folder in rank_folders():
        facts = json.loads((folder / "run.json").read_text())
        (folder / "run.json").write_text(json.dumps({**facts, "sharding": {"0:w": damage}}))
    assert list(trainmon.load(OUTPUT, merge=True)["rank"]) == [0, 1]
    assert "damaged placement" in caplog.text


def test_an_update_is_estimated_with_each_shard_weighed_by_its_size():
    write_ranks([torch.tensor([0.3, 0.0, 0.0, 0.1])], [3], kind="update")
    (row,) = trainmon.load(OUTPUT, merge=True).to_dict("records")
    assert row["norm"] == pytest.approx((0.75 * 0.3**2 + 0.25 * 0.1**2) ** 0.5)
    assert np.isnan(row["mean"])


def test_msprobes_folders_stay_per_rank(msprobe_sample):
    folder = msprobe_sample("26.2.0-ddp-nan")
    assert trainmon.load(folder, merge=True).drop(columns=["pp_stage", "partial"]).equals(trainmon.load(folder))


def test_the_stored_sharded_run_of_format_1_opens_whole(caplog):
    stored = shutil.copytree(DATA / "format_1_sharded", "stored")
    lines = sum(len(path.read_text().splitlines()) - 1 for path in (DATA / "format_1_sharded").glob("*/*.csv"))
    assert len(trainmon.load(stored)) == lines
    frame = trainmon.load(stored, merge=True)
    assert frame[frame.kind == "exp_avg"].groupby("name").numel.max().to_dict() == {"bias": 3, "weight": 12}
    norms = frame[frame.kind == "grad_reduced"].groupby("step").norm.agg(np.linalg.norm)
    assert scalar(frame, "grad_norm") == pytest.approx(norms.to_dict())
    report = analyse(stored)
    assert ({"collective_mismatch", "straggler"} <= report.rules, report.incidents, caplog.records) == (True, [], [])
