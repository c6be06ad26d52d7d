"""Nothing that a long or careless script does makes the monitor grow, and no input makes it hang."""

import gc
import json
import pickle
import sys
import threading
import tracemalloc
import weakref

import pytest
import torch
from torch import nn

import trainmon
from tests.support import OUTPUT, rank_folder
from tests.support.models import mlp_and_adamw, train_step
from tests.support.processes import wait_for
from trainmon import ConfigError, InputError, TrainerMon
from trainmon.analysis.report import analyse
from trainmon.collect import scalars, timing
from trainmon.sinks import file_writer
from trainmon.utils import files, patterns


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("trainmon")}


@pytest.mark.parametrize("config", [{}, "full", {"alert": {"action": "capture"}}])
def test_monitors_that_are_never_closed_go_with_their_models(config):
    before, weights = own_threads(), []
    for _ in range(4):
        model, optimizer = mlp_and_adamw()
        TrainerMon(config).set_monitor(model, optimizer)
        gc.collect()  # The monitor stays for as long as its model does.
        train_step(model, optimizer)
        weights.append(weakref.ref(model.fc1.weight))
        # A write that is held up, as by a long collection, brings on a second thread for the disk.
        names = sorted(thread.name for thread in own_threads() - before if thread.name != "trainmon-disk")
        assert names == ["trainmon-watchdog", "trainmon-worker"]
    del model, optimizer
    gc.collect()
    wait_for(lambda: own_threads() <= before)
    gc.collect()
    assert [weight() for weight in weights] == [None] * 4
    assert trainmon.load(OUTPUT, kinds="actv").groupby("run").ngroups == 4
    assert analyse(OUTPUT).standing.summary.startswith("finished after step 0 (its model was freed")


def test_no_python_callback_of_a_weak_reference_runs_in_a_step():
    model, optimizer = mlp_and_adamw()
    called = set()
    with TrainerMon().set_monitor(model, optimizer):
        for step in range(6):
            if step == 3:
                gc.collect()
                sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code))
            model(torch.ones(3, 4, requires_grad=True)).sum().backward()
            optimizer.step()
        sys.setprofile(None)
    assert any("trainmon" in code.co_filename for code in called)
    names = {code.co_name for code in called if "weakref" in code.co_filename or code.co_name == "__del__"}
    assert not names & {"_remove", "remove", "__call__", "__del__"}


def test_the_state_does_not_grow_with_micro_steps():
    def state_bytes(micro_steps):
        model, optimizer = mlp_and_adamw()
        with TrainerMon({"format": "api"}).set_monitor(model, optimizer) as monitor:
            for _ in range(micro_steps):
                model(torch.randn(3, 4)).sum().backward()
            optimizer.step()
            return len(pickle.dumps(monitor.state_dict()))

    assert state_bytes(64) < 1.05 * state_bytes(4)


@pytest.mark.parametrize("is_within_a_step", [False, True])
def test_logging_through_a_long_evaluation_takes_no_memory_and_gives_the_mean(is_within_a_step):
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        train_step(model, optimizer)
        if is_within_a_step:
            model(torch.ones(3, 4)).sum().backward()
        tracemalloc.start()
        for number in range(6000):
            monitor.log(val=torch.tensor(float(number)))
        monitor.flush()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        optimizer.step() if is_within_a_step else None
        assert monitor.latest().query("name == 'val'").value.tolist() == pytest.approx([2999.5])
    assert peak < 15e6  # Each call that was kept would take over 5 kB.
    assert trainmon.load(OUTPUT, names="val").value.tolist() == pytest.approx([2999.5])


def test_forwards_that_no_backward_follows_take_no_memory(monkeypatch):
    monkeypatch.setattr(timing, "KEPT_STAMPS", 16)
    model, optimizer = mlp_and_adamw()
    with TrainerMon({"collect": ["gradients", "timing"]}).set_monitor(model, optimizer) as monitor:
        for _ in range(10):
            train_step(model, optimizer)
        monitor.flush()
        tracemalloc.start()
        for _ in range(2000):
            model(torch.ones(3, 4))
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert kept < 2e5  # The stamps of each forward would take 400 bytes.


def test_values_that_are_logged_after_evaluation_forwards_do_not_pile_up():
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor, torch.no_grad():
        with torch.enable_grad():
            train_step(model, optimizer)
        for number in range(300):
            model(torch.ones(3, 4))
            monitor.log(val=number)
        assert monitor.latest().query("name == 'val'").value.tolist() == [299]
        assert len(monitor._session.worker.steps.latest) == 2
    assert trainmon.load(OUTPUT, names="val").value.tolist() == [299]


def test_names_that_never_repeat_are_refused_once(monkeypatch, caplog):
    monkeypatch.setattr(scalars, "MAX_NAMES", 5)
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(9):
            train_step(model, optimizer)
            monitor.log(loss=1.0, **{f"loss_{step}": 1.0})
    assert caplog.text.count("different names have been logged") == 1
    assert trainmon.load(OUTPUT, names="loss*").groupby("name").size().tolist() == [9, 1, 1, 1, 1]


def test_a_step_larger_than_the_queue_is_written(monkeypatch, caplog):
    monkeypatch.setattr(file_writer, "MAX_WAITING_BYTES", 1000)
    writer, big = file_writer.AsyncFileWriter(file_writer.BackgroundClock()), b"x" * 50_000
    OUTPUT.mkdir()
    with writer._changed:  # The disk's thread cannot begin before the small write has come.
        writer.submit([file_writer.Write(OUTPUT / "rows", big, label="csv_rows")])
        writer.submit([file_writer.Write(OUTPUT / "journal", b"y")])
    writer.flush()
    writer.close()
    assert ((OUTPUT / "rows").read_bytes(), writer.dropped, caplog.text) == (big, {}, "")


SLOW = r"^(\w|\w\w|\.)+\.bias\d$"


@pytest.mark.parametrize("pattern", [SLOW, r"^(\w+\.?)+\.bias$", "((a{9999}){9999}){9999}"])
def test_a_pattern_that_would_hang_is_answered_or_refused_in_one_line(pattern, monkeypatch, cli):
    monkeypatch.setattr(patterns, "MATCH_SECONDS", 0.05)
    model = nn.ModuleDict({"a_rather_long_name_for_the_attention_block_of_a_model": nn.Linear(2, 2)})
    optimizer = torch.optim.SGD(model.parameters())
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        optimizer.step()
        uses = [
            lambda: TrainerMon({"targets": f"re:{pattern}"}).set_monitor(model, optimizer).close(),
            lambda: monitor.reconfigure(exclude=f"re:{pattern}"),
            lambda: (monitor.flush(), trainmon.load(OUTPUT, names=f"re:{pattern}")),
        ]
        refusals = []
        for use in uses:
            try:
                use()
            except (ConfigError, InputError) as error:
                refusals.append(str(error))
    assert len(refusals) == 3 or pattern.endswith("bias$")
    assert all("\n" not in text and ("s to match" in text or "counted repeats" in text) for text in refusals)


def test_a_pattern_that_is_slow_only_on_this_models_names_is_refused(monkeypatch):
    monkeypatch.setattr(patterns, "MATCH_SECONDS", 0.05)
    model = nn.ModuleDict({"z" * 60: nn.Linear(2, 2)})
    with pytest.raises(ConfigError, match="s to match"):
        TrainerMon({"targets": r"re:^(z|zz)+\d$"}).set_monitor(model, None)


def three_steps():
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer):
        for _ in range(3):
            train_step(model, optimizer)


@pytest.mark.parametrize("name", ["actv_0-99.csv", "anomalies.jsonl", "run.json", "status.json"])
def test_a_line_of_two_gigabytes_is_refused_with_the_limit(name, cli):
    three_steps()
    with (rank_folder() / name).open("ab") as file:
        file.truncate(2 << 30)
    tracemalloc.start()
    status, _, err = cli("anomaly-analyse", OUTPUT, "--rescan")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, name in err, "over the limit of" in err) == (0, True, True)
    assert peak < 4 * files.MAX_LINE_BYTES


def test_a_zeroed_block_costs_only_its_rows(caplog):
    three_steps()
    path = rank_folder() / "actv_0-99.csv"
    lines = path.read_bytes().splitlines(keepends=True)
    whole, start = trainmon.load(OUTPUT, kinds="actv"), len(b"".join(lines[:5])) + 7
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(len(lines[5]) + len(lines[6])))
    assert trainmon.load(OUTPUT, kinds="actv").equals(whole.drop([4, 5, 6]).reset_index(drop=True))
    assert "zero bytes" in caplog.text


def test_a_rules_arguments_leave_the_other_rules_on():
    alert = trainmon.MonitorConfig(alert={"args": {"spike": {"ratio": 9}, "AnomalyNan": {}}}).alert
    rules = {rule.name: rule for rule in alert.build_rules()}
    assert rules.keys() == {*(rule.name for rule in trainmon.MonitorConfig().alert.build_rules()), "AnomalyNan"}
    assert rules["spike"].args.ratio == 9
    assert trainmon.MonitorConfig(**json.loads(json.dumps({"alert": alert.model_dump(mode="json")}))).alert == alert
    for args, said in (({"spik": {}}, "did you mean 'spike'"), ({"spike": {"rato": 2}}, "did you mean 'ratio'")):
        with pytest.raises(ConfigError, match=said):
            TrainerMon({"alert": {"args": args}})
