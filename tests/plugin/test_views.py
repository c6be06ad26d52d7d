"""What the routes of the heat map, the layers, the checks and the ranks say, on runs whose truth is known."""

import json
import math
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import trainmon
from tests.support import OUTPUT, jobs
from tests.support import torch_engines as engines
from tests.support.depths import SPARSE, full_steps_at
from tests.support.loops import Loop, at, classifier
from tests.support.models import Faulty, fault_at, mixer_net, mlp_and_adamw, monitored_run, train_step
from tests.support.ranks import fresh_process
from tests.support.tab import Tab, many_ranks, write_rows
from trainmon import TrainerMon
from trainmon.detect.registry import RULES
from trainmon_tb import heatmap

NORMS = {"kind": "grad_unreduced", "op": "norm"}


def settled(*arguments):
    tab = Tab(*arguments)
    tab.settled()
    return tab


@pytest.mark.parametrize(("factor", "first"), [(100, 0), (100, 10), (0.01, 10)])
@pytest.mark.parametrize("culprit", [0, 1])
def test_of_two_ranks_the_one_that_has_left_is_named(culprit, factor, first):
    noise = np.random.default_rng(0).lognormal(0, 0.1, (2, 80))
    noise[culprit, first:] *= factor
    for rank in (0, 1):
        write_rows(rank, [("w", step, value) for step, value in enumerate(noise[rank])])
    cells = settled().heatmap(**NORMS, scale="peers", first=first + 5)
    assert set(cells.places.ravel() // len(cells.axes["step"])) == {culprit}
    assert cells.scores == pytest.approx(math.log2(factor), abs=1)


@pytest.mark.slow
def test_shards_are_not_compared_as_if_they_were_replicas(two):
    two(jobs.run_job, engines.fsdp2, jobs.EVERYTHING)
    tab = settled()
    for kind, state in (("grad_reduced", heatmap.NOT_COMPARABLE), ("grad_unreduced", heatmap.FINITE)):
        cells = tab.heatmap(kind=kind, op="norm", scale="peers")
        assert set(cells.states.ravel()) == {state}
        others = tab.get("series", kind=kind, op="norm", name=cells.axes["layer"][0], rank=0)["others"]
        assert len(others) == (state == heatmap.FINITE)


def test_a_bias_that_starts_at_zero_is_no_deviation_but_a_later_jump_is():
    write_rows(0, [("bias", step, max(0, step - 1) * (1000 if step == 40 else 1)) for step in range(50)])
    scores = settled().heatmap(**NORMS, scale="history").scores[0]
    assert np.abs(np.delete(scores, 40)).max() <= 2 and scores[40] > 10


def test_the_step_axis_is_even_where_the_steps_are_not():
    write_rows(0, [("w", step, step) for step in (*range(1000), *range(1000, 5000, 100))])
    cells = settled().heatmap(**NORMS, width=100)
    assert cells.step_starts == list(range(0, 5000, 50))
    for start, state, value in zip(cells.step_starts, cells.states[0], cells.values[0], strict=False):
        is_empty = start > 1000 and start % 100
        assert state == heatmap.MISSING if is_empty else start <= value < start + 50


def test_the_clock_is_among_the_scalars_only_by_search_and_the_model_is_found_by_its_shown_name():
    monitored_run()
    tab, scalars = settled(), {"kind": "scalars", "op": "value"}
    assert {"wall_time", "host_memory", "loss"} & set(tab.heatmap(**scalars).axes["layer"]) == {"loss"}
    assert tab.heatmap(**scalars, search="wall").axes["layer"] == ["wall_time"]
    assert tab.heatmap(kind="actv", op="rms", search="(model)").axes["layer"] == [".input", ".output"]


def test_layers_are_grouped_by_role_at_the_last_full_step():
    def make():
        blocks = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))
        return nn.Sequential(*blocks, nn.Linear(4, 2))

    monitored_run({"budget": 1e-9, "alert": {"rules": ["non_finite"]}}, 45, make_model=make)
    tab, frame = settled(), trainmon.load(OUTPUT)
    last_full = frame.query("kind == 'update' and step <= 40").step.max()
    assert tab.get("timeline")["full_steps"] == sorted(set(frame.query("kind == 'update'").step))
    panels = tab.get("layers", step=40)["panels"]
    assert last_full < 40 and {one["step"] for one in panels.values()} == {last_full}
    assert [role for role, _ in panels["activations"]["roles"]] == ["0.output", "1.output", "output"]
    rows = frame.query(f"kind == 'update' and step == {last_full}").set_index("name")
    expected = [[depth, f"{depth}.0.weight", pytest.approx(rows.norm[f"{depth}.0.weight"])] for depth in range(3)]
    assert (panels["updates"]["blocks"], dict(panels["updates"]["roles"])["0.weight"]) == (
        ["0", "1", "2", "3"],
        expected,
    )


def test_each_rule_has_passed_has_flagged_or_says_why_not():
    monitored_run({"alert": {"mute": [{"rule": "spike"}]}}, 4, lambda step, _: math.nan if step == 2 else 1)
    checks = {one["rule"]: one for one in settled().settled()["checks"]}
    assert checks.keys() == RULES.keys() and all(one["purpose"] for one in checks.values())
    assert (next(iter(checks)), checks["non_finite"]["incident"]["step"]) == ("non_finite", 2)
    assert checks["growth"]["state"] == "passed"
    assert all(one["reason"] for one in checks.values() if one["state"] == "not checked")
    assert [checks[name]["reason"] for name in ("spike", "router_collapse", "straggler")] == [
        "it is muted",
        "the run did not collect moe",
        "it compares ranks, and this run has one",
    ]


def test_the_odd_ranks_come_first():
    many_ranks(12, slow=7, large=3)
    rows = settled().get("ranks")
    assert [(row["rank"], row["odd"]) for row in rows[:3]] == [
        (3, ["2.0 times the usual host memory"]),
        (7, ["4.0 times the usual time for its own work"]),
        (0, []),
    ]


def test_the_origin_of_an_incident_comes_before_a_rank_that_is_only_slow_and_large():
    many_ranks(4, slow=2, large=2)
    spoilt = monitored_run({"output_dir": "spoilt"}, before_step=lambda step, _: math.nan).output_path
    shutil.copy(spoilt / "anomalies.jsonl", next(OUTPUT.glob("*-rank0-*")))
    assert [(row["rank"], len(row["odd"])) for row in settled().get("ranks")] == [(0, 1), (2, 2), (1, 0), (3, 0)]


def test_a_change_of_config_is_stored_with_its_step_and_a_heartbeat_has_the_step_time():
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(5):
            if step == 3:
                monitor.reconfigure({"ndigits": 3})
            train_step(model, optimizer)
    tab = settled()
    (attempt,) = tab.get("facts")["attempts"]
    assert attempt["config_changes"] == [{"step": 3, "before": {"ndigits": TrainerMon().config.ndigits}}]
    assert tab.get("ranks")[0]["step_seconds"] > 0


def test_runs_are_named_by_their_place_as_tensorboard_names_them():
    for name in ("exp_lr1e-2", "exp_lr1e-3"):
        monitored_run({"output_dir": f"all/{name}/monitor_output"})
    assert [run["place"] for run in Tab("all").get("runs")["runs"]] == ["exp_lr1e-3", "exp_lr1e-2"]
    for tab, start in ((Tab("all"), "exp_lr1e-3/"), (Tab("", "mine:all"), "mine/exp_lr1e-3/")):
        tab.convert()
        (name,) = tab.wait("convert", lambda job: job["is_running"])["runs"]
        assert name.startswith(f"{start}monitor_output/csv2tb/")


def test_a_linked_output_folder_is_found_once_or_has_its_notice():
    monitored_run({"output_dir": "outside"})
    Path("logs").mkdir()
    Path("logs/linked").symlink_to(Path("outside").absolute())
    tab = Tab("logs")
    assert tab.plugin.is_active() and "links out of the log folder" in tab.get("runs")["notes"][0]
    assert len(Tab(".").get("runs")["runs"]) == 1


def look_at(folder):
    tab = Tab(folder)
    report = tab.settled()
    tab.convert()
    refusal = tab.wait("convert", lambda job: job["is_running"])["error"]
    found = report["lead"]["rule"], report["indexing"]["error"], report["notes"], refusal
    return [*found, len(tab.get("layers")["panels"]), tab.heatmap(kind="actv", op="rms").states.shape[1]]


def look_as_a_user(folder, answer):
    look_at(OUTPUT)  # The user may be unable to read Python's own files, so all is imported first.
    with Path(answer).open("w") as file:
        if os.geteuid() == 0:
            os.setgid(65534)
            os.setuid(65534)
        json.dump(look_at(folder), file)


def test_a_read_only_log_folder_as_a_user_who_is_not_root():
    monitored_run(steps=4, before_step=lambda step, _: math.nan if step == 2 else 1)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(OUTPUT, folder, dirs_exist_ok=True)
        files = sorted(Path(folder).rglob("*"))
        for path in (*files, Path(folder)):
            path.chmod(0o555)
        process = fresh_process(look_as_a_user, folder, "answer.json")
        process.join()
        assert sorted(Path(folder).rglob("*")) == files
    rule, error, notes, refusal, panels, steps = json.loads(Path("answer.json").read_text())
    assert (rule, error, notes, panels, steps) == ("non_finite", None, [], 3, 4)
    assert "Permission denied" in refusal


def test_layers_show_the_sentinel_step_in_which_a_run_broke():
    with full_steps_at({0, 1}):
        monitored_run(SPARSE, 6, fault_at(5, "last", "forward"), mixer_net)
    tab = settled()
    panels, earlier = tab.get("layers")["panels"], tab.get("layers", step=4)["panels"]
    shown = {name: (one["step"], one["is_sentinel"]) for name, one in panels.items()}
    assert shown == {"activations": (5, True), "gradients": (5, True), "updates": (1, False)}
    assert {one["step"] for one in earlier.values()} == {1}


def test_an_incident_s_chart_reaches_back_to_the_full_steps_before_it():
    def kill(loop):
        loop.model[0][0].bias.data.fill_(-100)

    def make_model():
        return nn.Sequential(classifier(outputs=16), classifier())

    with full_steps_at({*range(32), 60, 90, *range(200, 210)}):
        Loop(210, make_model, before=at(200, kill), config=SPARSE).run()
    tab = settled()
    links = tab.get("chain", incident=tab.get("report")["incidents"][0]["id"])
    origin = next(link for link in links if link["state"] == "origin")
    assert (origin["name"], origin["around"]) == ("0.1.output", [31, 240])


@pytest.mark.parametrize("budget_ends", [None, 8])
def test_a_norm_does_not_dip_where_micro_steps_are_written_apart(budget_ends):
    model = nn.Sequential(nn.Linear(4, 4), Faulty(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with trainmon.TrainerMon(SPARSE).set_monitor(model, optimizer) as monitor:
        for step in range(20):
            if step == budget_ends:
                monitor.reconfigure(budget=None)
            model[1].fault = "backward" if step == 17 else None
            for _ in range(4):
                model(torch.ones(4, 4)).sum().backward()
            optimizer.zero_grad() if step == 17 else None
            optimizer.step()
            optimizer.zero_grad()
    assert set(trainmon.load(OUTPUT, kinds="actv").groupby("step").micro_step.max()) == {0, 3}
    line = settled().get("series", kind="actv", op="norm", name=".input")
    assert line["values"] == [8] * 20


@pytest.mark.parametrize(("kind", "shown"), [("actv_grad", 5), ("grad_unreduced_earlier", 4)])
def test_the_sums_that_earlier_reductions_got_are_not_added_up(kind, shown):
    folder = monitored_run({**SPARSE, "collect": []}).output_path
    (folder / f"{kind}_0-9.csv").write_text("vpp_stage,name,step,micro_step,call,norm\n0,w,1,0,0,3\n0,w,1,1,0,4\n")
    assert settled().get("series", kind=kind, op="norm", name="w")["values"] == [shown]
