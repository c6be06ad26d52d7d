"""Trouble in and around the monitor: failing disks, dying processes, and our own bugs."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import trainmon
from tests.support import OUTPUT, ROOT, rank_folder, with_path
from tests.support.events import points_in
from tests.support.harness import assert_harmless, simple_loop
from tests.support.models import fault_at, mixer_net, mlp_and_adamw, train_step
from tests.support.ranks import fresh_process
from trainmon import TrainerMon
from trainmon.analysis.report import analyse
from trainmon.schema.errors import logger
from trainmon.sinks import file_writer
from trainmon.sinks.folder import FolderSink

ROWS_PER_STEP = 49


def facts():
    return json.loads((rank_folder() / "run.json").read_text())


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def train_through_a_full_disk(log, small_buffer):
    """The kernel refuses to let any file grow past a size, which cuts writes short as a full disk does."""
    messages = []
    logger.addFilter(lambda record: messages.append(record.levelname))
    if small_buffer:
        file_writer.MAX_WAITING_BYTES = 30_000
    model, optimizer = mlp_and_adamw()
    with TrainerMon({"format": "csv"}).set_monitor(model, optimizer) as monitor:
        for step in range(60):
            if step in (3, 50):
                monitor.flush()
                size = 1200 if step == 3 else resource.RLIM_INFINITY
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
            train_step(model, optimizer, float("nan") if step == 10 else 1)
            if step % 5 == 0:
                monitor.flush()
    log.write_text(" ".join(messages))


@pytest.mark.slow
@pytest.mark.parametrize("small_buffer", [False, True])
def test_a_full_disk(small_buffer, caplog):
    process = fresh_process(train_through_a_full_disk, Path("log"), small_buffer)
    process.join(120)
    assert process.exitcode == 0
    assert Path("log").read_text().split().count("WARNING") == 1
    frame, dropped = trainmon.load(OUTPUT), facts()["dropped"]
    assert caplog.records == []
    assert (bool(dropped), set(dropped) <= {"csv_rows"}) == (small_buffer, True)
    assert len(frame) + dropped.get("csv_rows", 0) == 60 * ROWS_PER_STEP
    assert len(frame.query("step >= 50")) == 10 * ROWS_PER_STEP
    report = analyse(OUTPUT)
    assert (report.incidents[0].step, any("dropped" in note for note in report.notes)) == (10, small_buffer)


def test_a_deleted_output_folder(caplog):
    model = mixer_net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(6):
            fault_at(1, "last", "forward")(step, model)
            train_step(model, optimizer)
            if step == 2:
                monitor.flush()
                rows = len(trainmon.load(OUTPUT))
                shutil.rmtree(OUTPUT)
    assert len(warnings_in(caplog)) == 1
    assert facts()["dropped"] == {"csv_rows": rows, "events": 3}
    assert set(trainmon.load(OUTPUT).step) == {3, 4, 5}
    assert [step for step, _ in points_in(rank_folder())["scalars/lr_0/value"]] == [3, 4, 5]
    assert [(incident.step, incident.name) for incident in analyse(OUTPUT).incidents] == [(1, "last.output")]


def test_a_write_that_hangs(caplog, monkeypatch):
    monkeypatch.setattr(file_writer, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(file_writer, "MAX_WAITING_BYTES", 1000)
    model, optimizer = mlp_and_adamw()
    with TrainerMon({"format": "csv"}).set_monitor(model, optimizer) as monitor:
        # Opening a pipe for writing blocks until it has a reader.
        pipe = rank_folder() / "actv_0-99.csv"
        os.mkfifo(pipe)
        for step in range(60):
            train_step(model, optimizer, float("nan") if step == 10 else 1)
            if step == 0:
                monitor.flush()
        monitor.flush()
        assert monitor.incidents[0].step == 10
        assert monitor._session.worker.sinks[FolderSink]._files._waiting_bytes < 40_000  # The limit, and two steps.

        monkeypatch.setattr(file_writer, "STALL_SECONDS", 60)
        pipe.rename("pipe")
        reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
        monitor.flush()
        os.close(reader)
        train_step(model, optimizer)
    assert len(warnings_in(caplog)) == 1
    frame = trainmon.load(OUTPUT)
    assert len(frame) + facts()["dropped"]["csv_rows"] == 61 * ROWS_PER_STEP
    assert (len(frame.query("step == 60")), analyse(OUTPUT).incidents[0].step) == (ROWS_PER_STEP, 10)


def test_a_file_that_cannot_be_written_holds_up_no_other(caplog):
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer):
        (rank_folder() / "actv_0-99.csv").mkdir()
        for _ in range(3):
            train_step(model, optimizer)
    assert (facts()["dropped"], len(warnings_in(caplog))) == ({"csv_rows": 24}, 1)
    assert len(trainmon.load(OUTPUT)) == 3 * ROWS_PER_STEP - 24


def train_until_killed(output, flushed):
    logger.disabled = True
    model, optimizer = mlp_and_adamw()
    config = {"output_dir": output, "step_count_per_record": 4, "alert": {"dump": True}}
    monitor = TrainerMon(config).set_monitor(model, optimizer)
    for step in range(100_000):
        train_step(model, optimizer, float("nan") if step == 2 else 1)
        if step % 3 == 2:
            monitor.flush()
            flushed.value = step


@pytest.mark.slow
def test_kill_9_at_20_random_moments():
    moments = random.Random(0)
    for number in range(20):
        output, flushed = Path(f"killed {number}"), multiprocessing.get_context("forkserver").RawValue("q", -1)
        process = fresh_process(train_until_killed, output, flushed)
        while flushed.value < 0 and process.is_alive():
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.15))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL

        safe = list(range(flushed.value + 1))
        sizes = trainmon.load(output).groupby("step").size()
        assert list(sizes[safe]) == [ROWS_PER_STEP] * len(safe)
        assert [step for step, _ in points_in(rank_folder(output))["scalars/lr_0/value"]][: len(safe)] == safe
        assert json.loads(next(output.glob("anomaly_detected/*/anomaly.json")).read_text())
        report = analyse(output)
        assert [incident.step for incident in report.incidents if incident.rule != "killed"] == [2]
        assert all("torn" in note for note in report.notes)


ENDINGS = """
import os, signal, sys, torch
from tests.support.models import mlp_and_adamw, train_step
from trainmon import TrainerMon

signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background inherits an ignored SIGINT.

def end(*_):
    if sys.argv[1] == "Ctrl-C":
        os.kill(os.getpid(), signal.SIGINT)
    raise RuntimeError("out of luck")

model, optimizer = mlp_and_adamw()
TrainerMon().set_monitor(model, optimizer)
train_step(model, optimizer)
if sys.argv[1] in ("forward", "Ctrl-C"):
    model.fc2.forward = end
loss = model(torch.ones(3, 4) * (float("nan") if sys.argv[1] == "break on NaN" else 1)).sum()
if sys.argv[1] == "loss":
    end()
if sys.argv[1] == "backward":
    model.fc1.weight.register_hook(end)
if sys.argv[1] in ("backward", "unfinished"):
    loss.backward()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "last_row"),
    [
        ("forward", 1, ("actv", "fc2.input")),
        ("Ctrl-C", -signal.SIGINT, ("actv", "fc2.input")),
        ("loss", 1, ("actv", ".output")),
        ("backward", 1, ("actv_grad", "fc1.output")),
        ("unfinished", 0, ("grad_unreduced", "fc1.weight")),
        ("break on NaN", 0, ("actv", ".output")),
        ("evaluation", 0, None),
    ],
)
def test_the_end_of_the_process_keeps_the_evidence(ending, status, last_row):
    environment = with_path(ROOT)
    done = subprocess.run([sys.executable, "-c", ENDINGS, ending], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("Traceback")) == (status, status != 0)
    frame = trainmon.load(OUTPUT)
    assert len(frame.query("step == 0")) == ROWS_PER_STEP
    unfinished = frame.query("step == 1 and kind not in ('scalars', 'param_origin')")
    assert [*zip(unfinished.kind, unfinished.name, strict=True)][-1:] == ([last_row] if last_row else [])


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "backward", "optimizer"])
def test_training_that_goes_on_after_an_error_is_recorded_rightly(error, where):
    def fail(*_):
        handle.remove()
        raise error

    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        handle = {
            "forward": model.act.register_forward_pre_hook,
            "backward": model.fc1.bias.register_hook,
            "optimizer": optimizer.register_step_pre_hook,
        }[where](fail)
        with pytest.raises(error):
            train_step(model, optimizer)
        for _ in range(2):
            train_step(model, optimizer)
            assert set(monitor.latest().query("kind == 'grad_reduced'").name) == set(model.state_dict())
        assert (len(monitor.latest()), set(monitor.latest().step)) == (ROWS_PER_STEP, {1 + (where == "optimizer")})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_loader_workers_neither_write_nor_hang():
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:

        def collate(rows):
            for _ in range(12):
                model(torch.ones(1, 4)).sum().backward()
                optimizer.step()
                monitor.log(from_a_worker=1)
            monitor.flush()
            monitor.close()
            return torch.stack(rows)

        options = {"num_workers": 2, "multiprocessing_context": "fork", "collate_fn": collate, "timeout": 60}
        for _ in range(2):
            for batch in torch.utils.data.DataLoader(torch.randn(8, 4), 4, **options):
                train_step(model, optimizer, batch=batch)
    assert sum(len(path.read_text().splitlines()) - 1 for path in OUTPUT.glob("*/*.csv")) == 4 * ROWS_PER_STEP


@pytest.mark.parametrize(
    ("broken", "lost"),
    [
        ("collect.activations.ActivationReader._read", {"actv", "actv_grad"}),
        ("collect.activation_gradients._record", {"actv_grad"}),
        ("collect.gradients.GradientCollector._read", {"grad_unreduced", "grad_reduced"}),
        ("collect.optimizer_state._kind_of", {"exp_avg", "exp_avg_sq"}),
        ("detect.rules.spike.Spike.judge", set()),
        ("store.events.EventEncoder.encode", set()),
    ],
)
def test_a_bug_of_ours_turns_off_that_part_only(broken, lost, monkeypatch, caplog):
    def loop(model, optimizer, run):
        simple_loop(2)(model, optimizer, run)
        model.fc2.bias.data[0] = torch.nan
        simple_loop(1)(model, optimizer, run)

    monkeypatch.setattr(f"trainmon.{broken}", lambda *_: 1 / 0)
    monkeypatch.setenv("TRAINMON_STRICT", "0")
    frame = assert_harmless(mlp_and_adamw, loop)
    kinds = {"actv", "actv_grad", "grad_unreduced", "grad_reduced", "exp_avg", "exp_avg_sq"}
    assert kinds - set(frame.query("step == 1").kind) == lost
    (warning,) = warnings_in(caplog)
    assert "ZeroDivisionError" in warning and "ZeroDivisionError" in facts()["not_observed"][0]["reason"]
    assert "critical: non_finite at step 2" in caplog.text

    monkeypatch.setenv("TRAINMON_STRICT", "1")
    with pytest.raises(ZeroDivisionError):
        assert_harmless(mlp_and_adamw, loop)


def test_a_callback_that_raises_is_turned_off_alone(monkeypatch, caplog):
    monkeypatch.setenv("TRAINMON_STRICT", "0")
    model, optimizer = mlp_and_adamw()
    seen = []
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        monitor.on_incident(lambda incident: 1 / 0)
        monitor.on_incident(seen.append)
        for name in ("one", "other"):
            train_step(model, optimizer)
            monitor.log(**{name: float("nan")})
    assert ([incident.name for incident in seen], len(warnings_in(caplog))) == (["one", "other"], 1)


@pytest.mark.slow
def test_the_soak_script_runs():
    done = subprocess.run([sys.executable, ROOT / "scripts/soak.py", "--steps", "400"], capture_output=True, text=True)
    assert "400 steps recorded; 0 activations outlived their step" in done.stdout
