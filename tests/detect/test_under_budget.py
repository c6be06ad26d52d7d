"""The rules name the same faults, and leave the same runs alone, if most steps are sentinel steps."""

import pytest
import torch
from scoring.trials import run_trial
from torch import nn

import trainmon
from tests.detect.test_mistakes import CASES, verdict
from tests.support import OUTPUT
from tests.support.depths import SPARSE, full_steps, full_steps_at
from tests.support.loops import Apply, Loop, adam, at, batch, classifier, plain_update, rate
from tests.support.models import Faulty, fault_at, monitored_run
from trainmon.analysis.report import analyse
from trainmon.collect import depth
from trainmon.demo.faults import LATER


def run(loop):
    """The rules have seen each step before the next begins, as they have in any training that is not tiny."""
    before = loop.before
    loop.config, loop.before = {**loop.config, **SPARSE}, lambda loop: (loop.monitor.incidents, before(loop))
    loop.run()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_mistake_is_named_and_its_twin_is_quiet(name, monkeypatch):
    monkeypatch.setattr(depth, "FIRST_FULL_STEPS", 3)
    make, (rule, severity, _), advice = CASES[name]
    run(make(True))
    assert verdict()[0][:2] == (rule, severity)
    assert advice in analyse(OUTPUT).incidents[0].advice
    twin = make(False)
    twin.config = {**twin.config, "output_dir": "twin"}
    run(twin)
    assert verdict("twin") == []


def blocks():
    parts = (nn.Sequential(nn.Linear(8, 8), Faulty(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(3))
    return nn.Sequential(nn.Linear(4, 8), *parts, nn.Linear(8, 2))


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_nan_in_a_sentinel_step_is_named_to_its_block_and_full_steps_follow(fault):
    monitors, spoil = [], fault_at(40, "2.1", fault)

    def before_step(step, model):
        spoil(step, model)
        monitors[0].flush()

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        enter = trainmon.TrainerMon.__enter__
        patch.setattr(trainmon.TrainerMon, "__enter__", lambda self: monitors.append(self) or enter(self))
        monitored_run(SPARSE, 46, before_step, blocks)
    for rescan in (False, True):
        (incident,) = analyse(OUTPUT, rescan=rescan).incidents
        assert (incident.rule, incident.step, incident.module) == ("non_finite", 40, "2")
        assert f"the {fault} of 2" in incident.message
        assert "sentinel step" in incident.message
    assert full_steps(trainmon.load(OUTPUT)) == [*range(32), *range(42, 46)]


def detaching(loop):
    loop.model[1].function = lambda _, x: x.detach()


def killing(loop):
    loop.model[0].bias.data.fill_(-100)


def with_switch():
    return classifier(Apply(lambda _, x: x))


def update_without_clearing(loop, loss):
    loop.optimizer.zero_grad() if loop.step < 60 else None
    loss.backward()
    loop.optimizer.step()


@pytest.mark.parametrize(
    ("rule", "parts"),
    [
        ("no_gradient", {"make_model": with_switch, "before": at(60, detaching)}),
        ("dead_units", {"before": at(60, killing)}),
        ("stale_gradient", {"update": update_without_clearing}),
        ("stuck_weights", {"before": rate(lambda step: 1e-2 * (step < 60))}),
        ("update_ratio", {"before": rate(lambda step: 1e-3 if step < 60 else 0.1)}),
    ],
)
def test_a_fault_that_only_full_steps_show_brings_them_on(rule, parts):
    run(Loop(125, **{"update": plain_update, **parts}))
    (incident,) = [one for one in analyse(OUTPUT).incidents if one.severity != "info"]
    assert rule in {incident.rule, *(link["rule"] for link in incident.chain)}
    assert 60 <= incident.step <= 65


def test_a_fault_that_goes_on_asks_for_no_more_full_steps_once_it_is_reported():
    run(Loop(150, with_switch, before=at(60, detaching), update=plain_update))
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.rule, incident.step) == ("no_gradient", 60)
    # The rule doubts from the third step without a gradient, and is sure at the twentieth.
    assert full_steps(trainmon.load(OUTPUT)) == [*range(32), *range(64, 91)]


def test_a_lasting_fault_is_one_incident_across_the_gaps():
    def make_model():
        return nn.Sequential(classifier(), Apply(lambda _, x: x, spare=nn.Linear(2, 2)))

    def use_spare(loop, loss):
        plain_update(loop, loss + 0.01 * loop.model[1].spare.weight.sum())

    with full_steps_at({*range(8), 60, 120}):
        run(Loop(125, make_model, lambda weights: adam(list(weights)[:-2]), update=use_spare))
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.rule, incident.step, incident.last_step) == ("not_in_optimizer", 0, 120)


def test_what_grows_slowly_between_full_steps_is_no_spike_and_no_growth():
    def make_model():
        inner = nn.Sequential(nn.Linear(16, 16), Apply(lambda module, x: x * module.gain, gain=1.0), nn.LayerNorm(16))
        return Apply(lambda module, x: module.body(x), body=nn.Sequential(nn.Sequential(inner), classifier()))

    def grow(loop):
        loop.model.body[0][0][1].gain = 1 + loop.step / 4

    with full_steps_at({*range(32), 400, 401}):
        run(Loop(402, make_model, before=grow, data=lambda loop: batch(16)))
    assert verdict() == []


def test_a_warm_up_between_full_steps_is_no_jump():
    with full_steps_at({*range(32), 300}):
        run(Loop(301, before=rate(lambda step: 5e-2 * min(1, (step + 1) / 280))))
    assert verdict() == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nan", "backward", "raw-batch", "clipped-spike", "skipped-steps"])
def test_a_scored_fault_that_strikes_late_is_found(name):
    trial = run_trial(name, 7, LATER + 12, budget=1e-9)
    assert trial.is_right, [str(incident) for incident in trial.incidents]


@pytest.mark.slow
def test_a_block_that_diverges_is_found_although_the_output_is_noisy():
    trial = run_trial("negative-decay", 2, 300, budget=1e-9)
    assert trial.is_right, [str(incident) for incident in trial.incidents]
