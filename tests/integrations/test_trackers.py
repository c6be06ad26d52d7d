"""The real clients of W&B, offline, and of MLflow, on a local store."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trainmon
from tests.support import OUTPUT, ROOT, rank_folder, with_path
from tests.support.depths import SPARSE, full_steps_at
from tests.support.harness import scalar
from tests.support.models import mlp_and_adamw, monitored_run, train_step
from trainmon import TrainerMon

pytestmark = pytest.mark.slow


def train(tracker, after_step):
    """Trains four steps, of which the last has a NaN."""
    torch.manual_seed(0)
    model, optimizer = mlp_and_adamw()
    with TrainerMon({"format": ["csv", tracker]}).set_monitor(model, optimizer) as monitor:
        for step in range(4):
            train_step(model, optimizer, math.nan if step == 3 else 1)
            monitor.log(**{"top-1 (%)": step, "../a//b": 1})
            monitor.flush()
            after_step(step)
    return monitor


def notes():
    return json.loads((rank_folder() / "run.json").read_text())["not_observed"]


def wandb_rows():
    from wandb.proto.wandb_internal_pb2 import Record

    data, position = next(Path().glob("wandb/offline-*/*.wandb")).read_bytes(), 7
    # The file is a LevelDB log: pieces with a header of 7 bytes, in blocks of 32 KiB.
    pieces, rows = b"", []
    while position + 7 <= len(data):
        if (left := -position % 32768) < 7:
            position += left
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pieces, position = pieces + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):
            record, pieces = Record.FromString(pieces), b""
            items = record.history.item
            rows += [{one.key or "/".join(one.nested_key): json.loads(one.value_json) for one in items}] * bool(items)
    return rows


@pytest.mark.parametrize("gives_steps", [False, True])
def test_wandb_gets_series_and_incidents_and_its_step_is_the_scripts_alone(gives_steps, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        with wandb.init(
            mode="offline", settings=wandb.Settings(silent=True, console="off", x_disable_stats=True)
        ) as run:
            monitor = train("wandb", lambda step: run.log({"own": step}, step if gives_steps else None, commit=True))
            (incident,) = run.summary["trainmon/incidents"]
    finally:
        wandb.teardown()
    rows, frame = wandb_rows(), trainmon.load(OUTPUT)
    assert [(row["_step"], row["own"], row["trainmon/step"]) for row in rows] == [(step,) * 3 for step in range(4)]
    losses = [row["trainmon/scalars/loss/value"] for row in rows]
    assert losses == pytest.approx(list(scalar(frame, "loss").values()), nan_ok=True)
    expected = frame.query("kind == 'grad_reduced' and name == 'fc1.weight' and step == 0").norm.item()
    assert rows[0]["trainmon/grad_reduced/fc1.weight/norm"] == pytest.approx(expected)
    assert (incident.startswith(str(monitor.incidents[0])), notes()) == (True, [])


def test_mlflow_gets_series_and_incidents_in_the_scripts_run(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    import mlflow

    with mlflow.start_run() as run:
        monitor = train("mlflow", lambda step: mlflow.log_metric("own", step, step=10 * step))
    client, frame = mlflow.MlflowClient(), trainmon.load(OUTPUT)

    def history(key):
        return {one.step: one.value for one in client.get_metric_history(run.info.run_id, key)}

    assert history("own") == {0: 0, 10: 1, 20: 2, 30: 3}
    assert history("trainmon/scalars/loss/value") == pytest.approx(scalar(frame, "loss"), nan_ok=True)
    assert history("trainmon/scalars/top-1 ___/value") == {step: step for step in range(4)}
    assert {0, 3} <= history("trainmon/grad_reduced/fc1.weight/norm").keys()
    (stored,) = client.search_runs(["0"])
    assert stored.data.tags["trainmon/incident_0_1"].startswith(str(monitor.incidents[0]))
    assert notes() == []


def test_sentinel_steps_do_not_crowd_out_the_series_of_a_full_step(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    import mlflow

    model, optimizer = mlp_and_adamw()
    with mlflow.start_run() as run, full_steps_at({2}), TrainerMon({**SPARSE, "format": "mlflow"}) as monitor:
        monitor.set_monitor(model, optimizer).flush()
        for _ in range(3):
            train_step(model, optimizer)
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "trainmon/update/fc1.weight/norm")
    assert [one.step for one in history] == [2]


def test_a_script_without_a_run_gets_none_and_no_import():
    source = """
import sys
from tests.support.models import monitored_run
monitored_run({"format": ["wandb", "mlflow"]})
assert not {"wandb", "mlflow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", source], check=True, env=with_path(ROOT))
    assert {note["name"] for note in notes()} == {"the output to wandb", "the output to mlflow"}


def test_a_client_that_fails_stops_nothing(monkeypatch):
    monkeypatch.setattr("trainmon.sinks.trackers.MlflowSink.on_training_thread", lambda sink: setattr(sink, "_run", 1))
    monkeypatch.setattr("trainmon.sinks.trackers.MlflowSink.send_steps", lambda *_: 1 / 0)
    monitored_run({"format": ["csv", "mlflow"]})
    assert set(trainmon.load(OUTPUT).step) == {0, 1, 2}
    assert [note["reason"] for note in notes()] == ["its client raised ZeroDivisionError"]
