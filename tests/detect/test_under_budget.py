"""The rules name the same faults, and leave the same runs alone, if most steps are sentinel steps."""

import copy
from functools import partial

import pytest
import torch
from scoring.trials import run_trial
from torch import nn

import trainmon
from tests.detect.test_mistakes import CASES, verdict
from tests.support import OUTPUT
from tests.support.depths import SPARSE, full_steps, full_steps_at
from tests.support.loops import Apply, Loop, adam, at, batch, classifier, plain_update, rate
from trainmon.analysis.report import analyse
from trainmon.collect import depth
from trainmon.demo.faults import LATER
from trainmon.detect.rules import not_learning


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


def weak_signal(loop):
    x = torch.randn(32, 2)
    return x, 0.2 * x[:, :1] + torch.randn(32, 1)


@pytest.mark.slow
def test_a_model_that_has_learnt_all_of_a_weak_signal_is_left_alone():
    run(Loop(1200, partial(nn.Linear, 2, 1), data=weak_signal, loss=nn.functional.mse_loss))
    assert verdict() == []


def test_the_steps_that_a_plateau_brings_on_all_sample_the_predictions(monkeypatch):
    counts, has_skill = [], not_learning.has_skill
    monkeypatch.setattr(
        not_learning, "has_skill", lambda blocks: counts.append(len(blocks[-1].skills)) or has_skill(blocks)
    )
    run(Loop(100, data=lambda loop: (batch()[0], batch()[1])))
    assert verdict() == [("not_learning", "warning", 99)]
    assert counts[-1] >= 9


@pytest.mark.parametrize(("noise", "found"), [(0, 519), (32, 459)])
def test_what_a_model_had_learnt_does_not_excuse_a_later_plateau(noise, found):
    def data(loop):
        x, y = batch()
        wrong = noise if loop.step < 400 else len(y)
        return x, torch.cat([torch.randint(4, (wrong,)), y[wrong:]])

    run(Loop(560, data=data))
    origins = [(link["rule"], link["step"]) for one in analyse(OUTPUT).incidents for link in one.chain]
    assert [step for rule, step in origins if rule == "not_learning"] == [found]


def detaching(loop):
    loop.model[1].function = detached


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


def skipping_zero_grad(is_skipped):
    def update(loop, loss):
        None if is_skipped(loop.step) else loop.optimizer.zero_grad()
        loss.backward()
        loop.optimizer.step()

    return update


def scaling_the_loss(factor, start):
    return lambda loop, loss: plain_update(loop, loss * (factor if loop.step >= start else 1))


def scaling_a_gradient(factor, steps):
    def update(loop, loss):
        loop.optimizer.zero_grad()
        loss.backward()
        for weight in list(loop.model.parameters())[: None if factor == 0 else 1]:
            weight.grad.mul_(factor if loop.step in steps else 1)
        loop.optimizer.step()

    return update


@pytest.mark.parametrize(
    ("update", "found"),
    [
        (skipping_zero_grad(lambda step: step == 50), ("stale_gradient", "warning", 50)),
        (skipping_zero_grad(bool), ("stale_gradient", "warning", 1)),
        (scaling_a_gradient(0, range(5, 300)), ("stale_gradient", "warning", 5)),
        (scaling_a_gradient(1e-9, range(300)), ("vanishing", "warning", 0)),
        (scaling_the_loss(1e-9, 130), ("vanishing", "warning", 132)),
    ],
    ids=["cleared but once", "never cleared", "zeroed before the step", "under eps", "under eps from late on"],
)
def test_a_mistake_in_the_gradients_is_one_incident_as_it_is_without_a_budget(update, found):
    run(Loop(290, make_optimizer=lambda weights: adam(weights, 1e-3), update=update))
    assert [one for one in verdict() if one[0] == found[0]] == [found]


@pytest.mark.parametrize("lag", [2, 3])
@pytest.mark.parametrize(("factor", "found"), [(3, []), (30, [("update_ratio", "warning", 100)])])
def test_a_jump_of_the_rate_is_dated_from_its_sentinel_step(lag, factor, found):
    with full_steps_at({*range(32), *range(100 + lag, 112)}):
        run(Loop(115, before=rate(lambda step: 1e-3 * (factor if step >= 100 else 1))))
    assert verdict() == found
    assert all(f"read at step {100 + lag}" in one.message for one in analyse(OUTPUT).incidents)


def two_heads():
    heads = nn.ModuleDict({name: nn.Linear(4, 4) for name in "ab"})
    return Apply(lambda module, x: module.heads["a"](module.body(x)), body=with_switch(), heads=heads)


def test_a_head_that_is_not_used_asks_for_no_full_steps_and_leaves_them_for_a_fault():
    run(Loop(190, two_heads, before=at(150, lambda loop: setattr(loop.model.body[1], "function", detached))))
    assert verdict() == [("no_gradient", "warning", 150)]
    assert not set(full_steps(trainmon.load(OUTPUT))) & set(range(32, 150))


def detached(_, x):
    return x.detach()


@pytest.mark.parametrize("has_stem", [True, False])
def test_a_cut_after_a_block_is_named_to_that_block(has_stem):
    def make_model():
        stack = nn.ModuleList(classifier(outputs=16) for _ in range(2))
        parts = {"stem": nn.Linear(16, 16) if has_stem else nn.Identity(), "stack": stack, "head": nn.Linear(16, 4)}
        return Apply(lambda module, x: module.head(stack[1](stack[0](module.stem(x)))), **parts)

    def cut(loop):
        loop.model.stack[0].register_forward_hook(lambda _, __, output: output.detach())

    run(Loop(100, make_model, before=at(60, cut)))
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.rule, incident.step, incident.module) == ("no_gradient", 60, "stack.0.2")


def test_a_fault_that_goes_on_asks_for_no_more_full_steps_once_it_is_reported():
    run(Loop(150, with_switch, before=at(60, detaching), update=plain_update))
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.rule, incident.step) == ("no_gradient", 60)
    # The rule doubts from the third step without a gradient, and is sure at the twentieth full step.
    assert full_steps(trainmon.load(OUTPUT)) == [*range(32), *range(64, 95)]


def test_a_lasting_fault_is_one_incident_across_the_gaps():
    def make_model():
        return nn.Sequential(classifier(), Apply(lambda _, x: x, spare=nn.Linear(2, 2)))

    def use_spare(loop, loss):
        plain_update(loop, loss + 0.01 * loop.model[1].spare.weight.sum())

    with full_steps_at({*range(8), 60, 120}):
        run(Loop(125, make_model, lambda weights: adam(list(weights)[:-2]), update=use_spare))
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.rule, incident.step, incident.last_step) == ("not_in_optimizer", 0, 124)


def test_what_grows_slowly_between_full_steps_is_no_spike_and_no_growth():
    def make_model():
        inner = nn.Sequential(nn.Linear(16, 16), Apply(lambda module, x: x * module.gain, gain=1.0), nn.LayerNorm(16))
        return Apply(lambda module, x: module.body(x), body=nn.Sequential(nn.Sequential(inner), classifier()))

    def grow(loop):
        loop.model.body[0][0][1].gain = 1 + loop.step / 4

    with full_steps_at({*range(32), 400, 401}):
        run(Loop(402, make_model, before=grow, data=lambda loop: batch(16)))
    assert verdict() == []


@pytest.mark.parametrize(("steps", "found"), [([256], []), (range(256, 275), ["growth"])], ids=["one batch", "lasting"])
def test_one_large_value_after_a_gap_is_no_growth_but_brings_on_full_steps(steps, found):
    def make_model():
        inner = nn.Sequential(nn.Linear(16, 16), Apply(lambda module, x: x * module.gain, gain=1.0), nn.LayerNorm(16))
        return nn.Sequential(nn.Sequential(inner), classifier())

    def before(loop):
        loop.model[0][0][1].gain = 100 if loop.step in steps else 1

    run(Loop(275, make_model, before=before))
    assert [rule for rule, *_ in verdict()] == found
    assert 260 in full_steps(trainmon.load(OUTPUT))


def test_a_short_last_batch_in_a_full_step_is_no_spike():
    def loss(output, labels):
        """A mean over a batch that is 16 times smaller has four times the noise."""
        return nn.functional.cross_entropy(output, labels) * (64 / len(labels)) ** 0.5

    def make_model():
        return nn.Sequential(*(classifier(outputs=16) for _ in range(2)), nn.Linear(16, 4))

    with full_steps_at({*range(32), 64}):
        run(Loop(65, make_model, loss=loss, data=lambda loop: batch(4 if loop.step == 64 else 64)))
    assert verdict() == []


def resuming_after_close(lost):
    """Lightning's `fit` closes the monitor, and `save_checkpoint` takes its state afterwards."""

    def restore(loop, weights, moments):
        loop.model.load_state_dict({name: one for name, one in weights.items() if name not in lost}, strict=False)
        loop.optimizer.load_state_dict(moments)

    return lambda loop: (loop.monitor.close(), loop.resume(restore))


@pytest.mark.parametrize(("lost", "found"), [((), []), (("0.weight",), [("state_reset", "warning", 50)])])
def test_a_state_that_is_taken_after_close_knows_the_weights(lost, found):
    run(Loop(52, before=at(50, resuming_after_close(lost))))
    assert verdict() == found
    assert all(one.name in lost for one in analyse(OUTPUT).incidents)


@pytest.mark.parametrize(("loads", "severity"), [(True, "info"), (False, "warning")])
def test_a_state_that_is_taken_with_averaged_weights_swapped_in_is_no_warning(loads, severity):
    def swap_and_resume(loop):
        own = copy.deepcopy(loop.model.state_dict())
        loop.model.load_state_dict({name: 0.9 * one for name, one in own.items()})

        def restore(loop, _, moments):
            loop.model.load_state_dict(own if loads else {}, strict=False)
            loop.optimizer.load_state_dict(moments)

        loop.resume(restore)

    run(Loop(82, before=at(80, swap_and_resume)))
    assert verdict() == [("state_reset", severity, 80)]


def test_weights_that_are_swapped_only_while_the_state_is_taken_were_not_replaced():
    def save_averaged(loop):
        own = copy.deepcopy(loop.model.state_dict())
        loop.model.load_state_dict({name: 0.9 * one for name, one in own.items()})
        loop.monitor.state_dict()
        loop.model.load_state_dict(own)

    run(Loop(22, before=at(20, save_averaged)))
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


def test_a_late_warm_up_that_begins_with_a_rise_is_no_jump():
    run(Loop(140, before=rate(lambda step: 3e-4 + 2e-2 * min(1, max(0, step - 100) / 30))))
    assert verdict() == []


def with_a_branch(is_live):
    """The branch is beside the main path, and its ReLU gives only zeros in each step that is not live."""

    def make_model():
        branch = nn.Sequential(nn.Linear(16, 32), Apply(lambda unit, x: (x - unit.threshold).relu()), nn.Linear(32, 4))
        return Apply(lambda net, x: net.body(x) + net.branch(x), body=classifier(), branch=branch)

    def before(loop):
        loop.model.branch[1].threshold = 0 if is_live(loop.step) else 100

    return {"make_model": make_model, "before": before}


@pytest.mark.parametrize("budget", [1e-9, None], ids=["full", "written"])
def test_units_that_rest_in_every_other_step_are_not_dead_if_only_those_steps_are_seen(budget):
    loop = Loop(120, **with_a_branch(lambda step: step % 2))
    loop.config |= {"budget": budget, "record_interval": 1 if budget else 4}
    with full_steps_at({*range(32), *range(32, 120, 8)}):
        loop.run()
    assert "dead_units" not in {
        one.rule for rescan in (False, True) for one in analyse(OUTPUT, rescan=rescan).incidents
    }


def test_dead_units_beside_the_main_path_are_found_at_once_and_last_through_the_sentinel_steps():
    run(Loop(150, **with_a_branch(lambda step: step < 60)))
    (incident,) = analyse(OUTPUT, steps=[range(140, 150)]).incidents
    assert (incident.rule, incident.step, incident.last_step) == ("dead_units", 62, 149)
    assert max(full_steps(trainmon.load(OUTPUT))) < 100


def test_a_fault_that_the_last_full_step_lacked_does_not_go_on():
    with full_steps_at(range(70)):
        run(Loop(100, **with_a_branch(lambda step: not 50 <= step < 66)))
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.rule, incident.step, incident.last_step) == ("dead_units", 50, 65)


def test_a_fault_that_comes_after_one_was_cured_is_an_incident_of_its_own():
    run(Loop(330, **with_a_branch(lambda step: not (60 <= step < 100 or step >= 300))))
    first, second = analyse(OUTPUT).incidents
    assert (first.rule, first.step, first.last_step) == ("dead_units", 62, 255)
    assert (second.rule, second.step, second.last_step) == ("dead_units", 302, 329)


@pytest.mark.parametrize(("skips", "found"), [(3, []), (4, [("loss_scale", 21)])])
def test_skipped_steps_count_at_either_depth(skips, found):
    scaler = torch.amp.GradScaler("cpu")

    def update(loop, loss):
        loop.optimizer.zero_grad()
        scaler.scale(loss * (1e38 if 21 <= loop.step < 21 + skips else 1)).backward()
        scaler.step(loop.optimizer)
        scaler.update()

    with full_steps_at(range(0, 60, 2)):
        Loop(30, update=update, config=SPARSE).run()
    for rescan in (False, True):
        assert [(one.rule, one.step) for one in analyse(OUTPUT, rescan=rescan).incidents] == found


@pytest.mark.parametrize(("length", "found"), [(19, []), (20, [("vanishing", 21)])])
def test_gradients_that_die_out_count_at_either_depth(length, found):
    def make_model():
        gate = Apply(lambda module, x: x.detach() + module.share * (x - x.detach()), share=1)
        return nn.Sequential(classifier(outputs=16), gate, nn.Linear(16, 4))

    def before(loop):
        loop.model[1].share = 1e-6 if 21 <= loop.step < 21 + length else 1

    with full_steps_at(range(0, 60, 2)):
        Loop(42, make_model, partial(torch.optim.SGD, lr=0.1), before=before, config=SPARSE).run()
    assert [(one.rule, one.step) for one in analyse(OUTPUT).incidents if one.rule != "spike"] == found
