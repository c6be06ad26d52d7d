"""What a sentinel step holds, which steps are full, and what the monitor says of its cost."""

import itertools
import json
import logging
import time
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainmon
from tests.support import OUTPUT
from tests.support.depths import SPARSE, full_steps, full_steps_at
from tests.support.harness import assert_harmless, assert_true, keep, rows_by_key, scalar, simple_loop, with_adamw
from tests.support.loops import Apply
from tests.support.models import mlp, mlp_and_adamw, monitored_run, train_step
from trainmon import TrainerMon
from trainmon.collect.buffers import TimeSpent
from trainmon.collect.depth import DepthSchedule
from trainmon.detect.runner import Suspicion
from trainmon.runtime.budget import Budget, CostMeter, StepCost
from trainmon.stats.device_time import DeviceTime


def block(in_place=False):
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(in_place), nn.Linear(8, 8))


class Stack(nn.Module):
    def __init__(self, call=lambda block, x: block(x), make_block=block):
        super().__init__()
        self.call = call
        self.embed, self.body, self.head = nn.Linear(4, 8), nn.Module(), nn.Linear(8, 2)
        self.body.blocks = nn.ModuleList(make_block() for _ in range(3))

    def forward(self, x):
        x = self.embed(x)
        for one in self.body.blocks:
            x = self.call(one, x)
        return self.head(x)


BLOCKS = [".input", "body.blocks.0.input", *(f"body.blocks.{index}.output" for index in range(3)), ".output"]
FORMS = {
    "plain": Stack,
    "changed in place": lambda: Stack(lambda one, x: one(x).mul_(1), lambda: block(True)),
    "checkpointed": lambda: Stack(lambda one, x: checkpoint(one, x, use_reentrant=False)),
    "reentrant": lambda: Stack(lambda one, x: checkpoint(one, x, use_reentrant=True)),
}


def names_at(frame, step, kind="actv"):
    return list(frame[(frame.step == step) & (frame.kind == kind)].sort_values("seq").name)


@pytest.mark.parametrize("form", FORMS)
def test_a_sentinel_step_has_true_rows_for_the_blocks_and_the_gradients(form):
    loop = simple_loop(6, clip=0.01)
    with full_steps_at({0, 3}):
        frame = assert_harmless(with_adamw(FORMS[form]), loop, SPARSE)
    kept = keep(with_adamw(Stack), loop)
    wanted = {
        key: tensor
        for key, tensor in kept.items()
        if key[2] in (0, 3) or key[0] == "grad_unreduced" or (key[0] == "actv" and key[1] in BLOCKS)
    }
    assert_true(frame, wanted)
    assert (full_steps(frame), names_at(frame, 1), names_at(frame, 5)) == ([0, 3], BLOCKS, BLOCKS)
    for step, norm in scalar(frame, "grad_norm").items():
        gradients = [tensor.flatten() for key, tensor in kept.items() if key[::2][:2] == ("grad_unreduced", step)]
        assert norm == pytest.approx(float(torch.cat(gradients).norm()), rel=1e-5)
    assert len(scalar(frame, "grad_norm")) == len(scalar(frame, "loss")) == 6


def layers_of_lists():
    model = Stack()
    model.body.blocks = nn.ModuleList(nn.ModuleList([block(), block()]) for _ in range(2))
    model.call = lambda pair, x: pair[1](pair[0](x))
    return model


def one_shared_layer():
    class Body(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(4, 4)])

        def forward(self, x):
            return self.layers[0](self.layers[0](x))

    return nn.Sequential(Body(), nn.Linear(4, 2))


def a_body_beside_a_repeating_head():
    body = Apply(lambda own, x: own.down(own.up(x)), up=nn.Linear(4, 8), down=nn.Linear(8, 8))
    return Apply(lambda own, x: own.head(own.body(x)), body=body, head=nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)))


def one_layer_after_a_stack():
    body = Apply(
        lambda own, x: own.layers[0](own.norm(x)), norm=nn.LayerNorm(8), layers=nn.ModuleList([nn.Linear(8, 2)])
    )
    tower = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8))
    return Apply(lambda own, x: own.body(own.tower(x)), tower=tower, body=body)


def a_parametrized_weight():
    model = mlp()
    nn.utils.parametrizations.weight_norm(model.fc2)
    return model


def mixtures():
    def mixture():
        return nn.Sequential(nn.Linear(8, 8), nn.Sequential(block(), block()))

    return Stack(make_block=mixture)


@pytest.mark.parametrize(
    ("make_model", "expected"),
    [
        (mlp, ["fc1.input", "fc1.output", "act.output", "fc2.output"]),
        (a_parametrized_weight, ["fc1.input", "fc1.output", "act.output", "fc2.output"]),
        (mixtures, BLOCKS[1:-1]),
        (
            one_layer_after_a_stack,
            ["tower.0.input", "tower.0.output", "tower.1.output", "body.layers.0.input", "body.layers.0.output"],
        ),
        (
            a_body_beside_a_repeating_head,
            ["body.input", "body.output", "head.0.input", "head.0.output", "head.1.output"],
        ),
        (one_shared_layer, ["0.input", *["0.layers.0.input", "0.layers.0.output"] * 2, "0.output", "1.output"]),
        (layers_of_lists, ["body.blocks.0.0.input", *(f"body.blocks.{n // 2}.{n % 2}.output" for n in range(4))]),
    ],
)
def test_the_blocks_are_the_outermost_modules_that_repeat(make_model, expected):
    with full_steps_at({0}):
        monitored_run(SPARSE, 2, make_model=make_model)
    assert names_at(trainmon.load(OUTPUT), 1) == [".input", *expected, ".output"]


def test_a_loop_that_calls_the_parts_itself_keeps_its_steps():
    def loop(model, optimizer, run):
        for _ in range(4):
            optimizer.zero_grad()
            x = model.embed(torch.randn(5, 4))
            run.backward(model.body.blocks[1](model.body.blocks[0](x)).square().mean())
            run.update(optimizer)

    with full_steps_at({0}):
        frame = assert_harmless(with_adamw(Stack), loop, SPARSE)
    kept = keep(with_adamw(Stack), loop)
    assert_true(frame, {key: kept[key] for key in kept if key[:2] == ("actv", "body.blocks.1.output")}, False)


def test_the_first_steps_are_full_and_then_those_on_the_grid():
    monitored_run(SPARSE, 70, start_iteration=200)
    assert full_steps(trainmon.load(OUTPUT)) == [*range(200, 232), 256]


def test_the_default_config_has_only_full_steps_and_no_new_scalar():
    monitored_run(None, 40)
    frame = trainmon.load(OUTPUT)
    assert set(frame[frame.kind == "actv_grad"].step) == set(range(40))
    assert {"full_step", "monitor_cost"}.isdisjoint(frame.name)


@pytest.mark.parametrize("interval", [4, 256])
def test_frozen_weights_are_read_seldom_and_on_steps_that_all_ranks_share(interval):
    def make_model():
        model = mlp()
        model.fc1.requires_grad_(False)
        return model

    full = [step for step in range(240, 270) if step < 250 or step % interval == 0]
    with full_steps_at(full):
        monitored_run(SPARSE, 30, make_model=make_model, start_iteration=240)
    rows = rows_by_key(trainmon.load(OUTPUT, kinds="param_origin"))
    assert [key[2] for key in rows if key[1] == "fc1.weight"] == [*range(240, 248), 256]
    assert [key[2] for key in rows if key[1] == "fc2.weight"] == full


def planned(share, sentinel, full, steps=2000):
    """Runs a budget over steps of one second, and gives its schedule and the share that they cost after step 500."""
    depths, spent = DepthSchedule(), []
    budget = Budget(depths)
    budget.configure(share)
    for step in range(steps):
        is_full = share is None or depths.is_full(step, step, step)
        spent.append((full if is_full else sentinel) + 10 * (step == 0))
        budget.add(StepCost(spent[-1], 1.0, is_full))
    return depths, sum(spent[-1024:]) / 1024


@pytest.mark.parametrize(
    ("sentinel", "full", "interval"), [(0.001, 0.015, 1), (0.005, 0.05, 4), (0.01, 0.5, 64), (0.015, 1.0, 256)]
)
def test_full_steps_come_as_often_as_the_budget_allows(sentinel, full, interval, caplog):
    depths, cost = planned(0.02, sentinel, full)
    assert depths.interval == interval
    assert cost <= 0.02
    assert depths.cost == pytest.approx(cost, rel=1e-6)
    assert not caplog.records


def test_a_sentinel_over_budget_is_said_once_and_watching_goes_on(caplog):
    depths, _ = planned(0.02, 0.05, 0.5)
    assert depths.interval == 256
    (record,) = caplog.records
    assert "sentinel steps alone add 5.0%, which is over the budget of 2%" in record.message


@pytest.mark.parametrize(("cost", "times"), [(0.09, 0), (0.3, 1)])
def test_a_dear_config_without_a_budget_names_auto_once(cost, times, caplog):
    planned(None, 0, cost)
    assert ['adds 30% to each step; TrainerMon("auto")' in one.message for one in caplog.records] == [True] * times


def test_another_config_has_no_cost_until_that_is_measured():
    depths, _ = planned(0.02, 0.005, 0.05)
    Budget(depths).configure(0.01)
    assert depths.cost is None


def test_a_suspicion_that_never_ends_gets_few_full_steps():
    depths, full = DepthSchedule(), []
    budget = Budget(depths)
    for step in range(1000, 11_000):
        full += [step] * (step <= depths.full_until)
        budget.look_closer(step, 1, [Suspicion("one"), *[Suspicion("another")] * (step == 2000)])
    assert full[:50] == list(range(1001, 1051))
    assert 2005 in full
    assert len(full) < 130


@pytest.mark.parametrize(
    ("findings", "least", "most"), [((), 50, 70), ((1100,), 110, 140), (range(1100, 3000, 100), 200, 500)]
)
def test_a_doubt_that_leads_to_a_finding_gets_its_full_steps_back_a_few_times(findings, least, most):
    depths, full = DepthSchedule(), 0
    budget = Budget(depths)
    for step in range(1000, 3000):
        full += step <= depths.full_until
        budget.look_closer(step, 1, [*[Suspicion("one", "warning")] * (step in findings), Suspicion("one")])
    assert least <= full <= most


def test_the_cost_counts_the_hooks_and_the_worker_and_is_in_the_verdict(cli, monkeypatch, caplog):
    """The clocks are the test's own: a step takes 1 s, and waits 0.03 s for the worker and 0.02 s for a hook."""
    now, worked = [1.0], [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr("trainmon.utils.threads.BackgroundClock.seconds", property(lambda _: worked[0]))

    def advance(clock, seconds):
        return lambda *_: clock.__setitem__(0, clock[0] + seconds)

    monkeypatch.setattr("trainmon.collect.loop.LoopCollector.begin_backward", advance(now, 0.02))
    monkeypatch.setattr("trainmon.runtime.memory_evidence.MemoryHistory.add", advance(worked, 0.03))
    model, optimizer = mlp_and_adamw()
    with caplog.at_level(logging.ERROR), TrainerMon("auto").set_monitor(model, optimizer) as monitor:
        for _ in range(50):
            now[0] += 1 + 0.03
            train_step(model, optimizer)
            monitor.flush()
    assert scalar(trainmon.load(OUTPUT), "monitor_cost")[49] == pytest.approx(0.05)
    assert "Cost: monitoring added 5.0% to the latest steps." in cli("anomaly-analyse", OUTPUT)[1]
    assert json.loads(cli("anomaly-analyse", OUTPUT, "--json")[1])["cost"] == pytest.approx(0.05)


def test_the_hosts_time_counts_as_far_as_the_device_waits_for_it():
    meter = CostMeter(Mock(seconds=0.0, tick=itertools.count(0.03, 0.03).__next__))

    def measured(device, is_full=False):
        return *meter.measure(TimeSpent(0.25, 0.02), device, is_full)[:2], meter.lead

    for device in (DeviceTime(), DeviceTime(0.0, 1.0)):
        assert measured(device) == pytest.approx((0.05, 0.2, 0))
    assert measured(DeviceTime(0.004, 0.5)) == pytest.approx((0.029, 0.221, 0.025))
    assert measured(DeviceTime(0.004, 0.0)) == pytest.approx((0.004, 0.246, 0.05))
    # In these steps no launch was timed.
    assert measured(DeviceTime()) == pytest.approx((0, 0.25, 0.05))
    assert measured(DeviceTime(), is_full=True) == pytest.approx((0.05, 0.2, 0))
    # The other threads have worked for longer than this step has lasted.
    assert meter.measure(TimeSpent(0.012, 0.002), DeviceTime(), True)[:2] == pytest.approx((0.032, 0.005))


def test_a_step_that_waits_for_the_hosts_lead_is_judged_by_the_next_task_at_the_latest(monkeypatch):
    monkeypatch.setattr(CostMeter, "lead", property(lambda _: 3600.0, lambda *_: None), raising=False)
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        train_step(model, optimizer)
        model(torch.ones(4))
        time.sleep(0.1)
        assert monitor._session.worker.steps.latest == []
        assert set(monitor.latest().step) == {0}


def test_an_evaluation_runs_without_the_inner_hooks_and_training_gets_them_back():
    model, optimizer = with_adamw(Stack)()
    inner, seen = model.body.blocks[1][0], []
    model.head.register_forward_pre_hook(lambda *_: seen.append(len(inner._forward_hooks)))
    with TrainerMon().set_monitor(model, optimizer):
        for fails in (False, True):
            train_step(model, optimizer)
            with torch.no_grad(), pytest.raises(RuntimeError) if fails else torch.no_grad():
                model(torch.randn(5, 4 + fails))
        train_step(model, optimizer)
    assert seen == [1, 0, 1, 1]
    assert list(trainmon.load(OUTPUT, kinds="actv", names="body.blocks.1.0.output").step) == [0, 1, 2]


def test_the_blocks_after_one_that_is_removed_have_their_new_names_at_once():
    model, optimizer = with_adamw(Stack)()
    with full_steps_at({0}), TrainerMon(SPARSE).set_monitor(model, optimizer) as monitor:
        for _ in range(10):
            train_step(model, optimizer)
        del model.body.blocks[0]
        train_step(model, optimizer)
        rows = monitor.latest().set_index(["kind", "name"]).norm
    assert [name for name in rows["actv"].index if "blocks" in name] == BLOCKS[1:4]
    expected = model.body.blocks[1][0].weight.grad.norm().item()
    assert rows["grad_unreduced", "body.blocks.1.0.weight"] == pytest.approx(expected)


@pytest.mark.parametrize("full", [{0}, {0, 1}], ids=["sentinel", "full"])
def test_a_gradient_that_the_loop_drops_before_the_step_is_no_part_of_the_norm(full):
    model, optimizer = with_adamw(Stack)()
    optimizer.register_step_pre_hook(lambda *_: setattr(model.head.weight, "grad", None))
    with full_steps_at(full), TrainerMon(SPARSE).set_monitor(model, optimizer):
        for _ in range(2):
            train_step(model, optimizer)
    kept = torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])
    assert scalar(trainmon.load(OUTPUT), "grad_norm")[1] == pytest.approx(kept.norm().item(), rel=1e-5)
