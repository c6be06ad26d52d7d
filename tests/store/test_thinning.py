"""How a long run writes ever less: thinning, longer files, merged micro steps, and `max_gb`."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import trainmon
from tests.support import OUTPUT, rank_folder, rank_folders
from tests.support.depths import SPARSE, full_steps_at
from tests.support.harness import assert_harmless, keep, rows_by_key, simple_loop
from tests.support.loops import Apply, Loop
from tests.support.models import fault_at, mixer_net, mlp_and_adamw, monitored_run, train_step
from tests.support.reference import assert_statistics
from trainmon import MonitorConfig, TrainerMon
from trainmon.analysis.report import analyse
from trainmon.sinks.schedule import RecordSchedule


def written(steps, is_resumed=False, is_sentinel=False, **config):
    schedule = RecordSchedule(MonitorConfig(**config))
    records = (SimpleNamespace(step=step, is_sentinel=is_sentinel) for step in steps)
    return [record.step for record in records if schedule.admit(record, is_resumed)]


def test_auto_thins_after_a_thousand_steps_and_after_ten_thousand():
    assert written(range(10_300)) == [*range(1000), *range(1000, 10_000, 10), 10_000, 10_100, 10_200]


def test_thinning_goes_on_after_a_resume_but_not_in_a_new_run():
    assert written(range(20_050, 20_400), is_resumed=True) == [*range(20_050, 20_082), 20_100, 20_200, 20_300]
    assert written(range(20_050, 20_400)) == list(range(20_050, 20_400))


def test_under_a_budget_the_written_steps_are_those_of_the_grid():
    steps = written(range(100_000), budget=0.02)
    assert steps[:68] == [*range(64), 64, 66, 68, 70]
    assert [step for step in steps if step > 97_000] == [97_280, 98_304, 99_328]
    assert len(steps) < 450
    assert written(range(1000, 1100), budget=0.02, record_interval=50) == [1000, 1024, 1088]
    assert written(range(1000, 1101), is_sentinel=True, budget=0.02, record_interval=50) == [1000, 1050, 1100]


def resumed_at(step, config, steps, before_step=None):
    state = {**monitored_run(config, 1, make_model=mixer_net).state_dict(), "step": step, "rules": {}}
    model = mixer_net()
    optimizer = torch.optim.AdamW(model.parameters())
    with TrainerMon(config).set_monitor(model, optimizer) as monitor:
        monitor.load_state_dict(state)
        for _ in range(steps):
            train_step(model, optimizer)
    return monitor.output_path


@pytest.mark.parametrize(
    ("config", "first", "spans"),
    [
        ({}, 990, ["900-999", "1000-1999"]),
        ({}, 9_990, ["9000-9999", "10000-19999"]),
        ({"step_count_per_record": 100}, 9_990, ["9900-9999", "10000-10099"]),
        ({"record_interval": 1}, 9_990, ["9900-9999", "10000-10099"]),
    ],
)
def test_files_cover_more_steps_as_records_thin_out(config, first, spans):
    folder = resumed_at(first, {"format": "csv", **config}, 20)
    found = [re.search(r"\d+-\d+", path.name)[0] for path in folder.glob("actv_[0-9]*.csv")]
    assert sorted(found) == sorted(spans)
    assert list(trainmon.load(OUTPUT, names="loss").step) == [0, *range(first, first + 20)]


def test_micro_steps_are_merged_under_a_budget():
    loop = simple_loop(2, micro_steps=3)
    with full_steps_at({0}):
        frame = assert_harmless(mlp_and_adamw, loop, SPARSE)
    kept, rows = keep(mlp_and_adamw, loop), rows_by_key(frame)
    for kind, name, step in [("actv", "act.output", 0), ("actv_grad", "fc1.output", 0), ("actv", "fc2.output", 1)]:
        stacked = torch.stack([kept[kind, name, step, micro_step, 0] for micro_step in range(3)])
        assert_statistics(rows[kind, name, step, 0, 0], stacked)
        assert rows[kind, name, step, 0, 0]["shape"] == str(list(stacked.shape))
    assert set(frame[frame.kind == "actv"].micro_step) == {0}
    assert list(frame[frame.kind == "batch"].micro_step) == [0, 1, 2] * 2


def test_micro_steps_stay_apart_around_an_incident():
    model = mixer_net()
    optimizer = torch.optim.AdamW(model.parameters())
    with TrainerMon(SPARSE).set_monitor(model, optimizer):
        for step in range(4):
            optimizer.zero_grad()
            for micro_step in range(2):
                model.last.fault = "forward" if (step, micro_step) == (2, 1) else None
                model(torch.randn(5, 4)).square().mean().backward()
            optimizer.step()
    rows = trainmon.load(OUTPUT, kinds="actv", names="last.output")
    assert list(zip(rows.step, rows.micro_step, strict=True)) == [(0, 0), (1, 0), (2, 0), (2, 1), (3, 0), (3, 1)]
    (incident,) = analyse(OUTPUT, rescan=True).incidents
    assert (incident.step, incident.micro_step, incident.module) == (2, 1, "last")


def size_of_rows():
    files = (path for path in Path(OUTPUT).rglob("*") if path.suffix == ".csv" or "tfevents" in path.name)
    return sum(path.stat().st_size for path in files)


def test_max_gb_caps_a_run_and_leaves_room_for_a_late_incident():
    config = {"max_gb": 1e-3, "alert": {"rules": ["non_finite"]}}
    monitored_run(config, 400, fault_at(390, "last", "forward"), mixer_net)
    assert 0.6e6 < size_of_rows() <= 1e6
    steps = sorted(set(trainmon.load(OUTPUT, kinds="actv").step))
    assert steps[:10] == list(range(10))
    assert any(100 < step < 380 for step in steps)
    assert 390 in steps
    report = analyse(OUTPUT, rescan=True)
    assert (390, "last") in [(one.step, one.module) for one in report.incidents if one.rule == "non_finite"]
    assert (report.notes, "max_gb" in report.not_observed[0]["reason"]) == ([], True)


def test_max_gb_counts_the_earlier_attempts_and_deletes_nothing():
    config, state = {"max_gb": 3e-4, "format": "csv", "alert": {"rules": ["non_finite"]}}, {}
    for attempt in range(3):
        model, optimizer = mlp_and_adamw()
        with TrainerMon(config).set_monitor(model, optimizer) as monitor:
            monitor.load_state_dict(state)
            for _ in range(60):
                train_step(model, optimizer)
        state = monitor.state_dict()
        if not attempt:
            first = {path: path.read_bytes() for path in rank_folder().glob("*.csv")}
    assert len(rank_folders()) == 3
    assert size_of_rows() <= 3e5
    assert first == {path: path.read_bytes() for path in first}


def train_under_a_cap(rank, first):
    model, optimizer = mlp_and_adamw()
    config = {"max_gb": 1e-3, "format": "csv", "run_name": "capped", "alert": {"rules": ["non_finite"]}}
    with TrainerMon(config).set_monitor(model, optimizer, start_iteration=first):
        for step in range(first, first + 200):
            train_step(model, optimizer, batch=torch.full((5, 4), torch.nan if step == 399 else 1.0))


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)])
def test_max_gb_holds_if_a_resume_changes_the_number_of_ranks(two, sizes):
    for first, size in zip((0, 200), sizes, strict=True):
        two(train_under_a_cap, first) if size == 2 else train_under_a_cap(0, first)
    assert size_of_rows() <= 0.95e6
    assert set(trainmon.load(OUTPUT, kinds="actv", steps=range(399, 400))["rank"]) == set(range(sizes[1]))


def test_max_gb_that_holds_no_step_still_keeps_the_findings():
    monitored_run({"max_gb": 1e-9}, 5, fault_at(3, "last", "forward"), mixer_net)
    assert size_of_rows() == 0
    assert [(one.rule, one.step) for one in analyse(OUTPUT).incidents] == [("non_finite", 3)]


def rescan_of(gain, steps, rule):
    """Gives the rescan of a run whose activations follow `gain`, and which writes each 32nd step after the first 30."""

    def make_model():
        return nn.Sequential(nn.Linear(16, 16), Apply(lambda own, x: x * own.gain, gain=1.0), nn.LayerNorm(16))

    def before(loop):
        loop.monitor.reconfigure(record_interval=32) if loop.step == 30 else None
        loop.model[1].gain = gain(loop.step)

    Loop(steps, make_model, partial(torch.optim.SGD, lr=0), before=before).run()
    return [(one.step, one.severity) for one in analyse(OUTPUT, rescan=True).incidents if one.rule == rule]


@pytest.mark.parametrize(("power", "count"), [(1, 0), (2, 1)])
def test_a_rescan_counts_the_steps_that_were_not_written_towards_what_may_grow(power, count):
    assert len(rescan_of(lambda step: (1 + step / 20) ** power, 700, "growth")) == count


def test_a_fault_that_goes_on_over_thinned_steps_is_one_incident_in_a_rescan():
    assert rescan_of(lambda step: 1000 if step >= 40 else 1, 130, "spike") == [(40, "warning")]


def test_a_step_that_was_not_written_is_named_as_a_reason_for_no_rows(caplog):
    monitored_run({"record_interval": 2})
    assert trainmon.load(OUTPUT, kinds="actv", steps=1).empty
    assert "check steps. A run may leave out the tensors" in caplog.text


@pytest.mark.parametrize(("error", "steps"), [(IndexError, [0, *range(14, 20)]), (KeyboardInterrupt, [0])])
def test_the_steps_before_a_crash_are_written(error, steps):
    def fail(step, model):
        if step == 20:
            raise error

    with pytest.raises(error):
        monitored_run({"record_interval": 100}, 21, fail)
    assert trainmon.load(OUTPUT, kinds="actv", names=".input").step.tolist() == steps
