"""Evaluations that run backward passes, as those of forces, saliency maps and adversarial attacks do."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F

import trainmon
from tests.support import OUTPUT
from tests.support.harness import scalar
from tests.support.loops import adam, batch, classifier
from trainmon import TrainerMon


def saliency(model):
    x = batch()[0].requires_grad_()
    torch.autograd.grad(model(x).sum(), x)


def attack(model):
    x, y = batch()
    model.eval()
    F.cross_entropy(model(x.requires_grad_()), y, reduction="sum").backward()
    model.train()


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        x, y = batch()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.fixture
def parts():
    torch.manual_seed(0)
    model = classifier()
    return model, adam(model.parameters(), 1e-3)


@pytest.mark.parametrize("config", [None, "auto"])
@pytest.mark.parametrize("evaluate", [saliency, attack])
def test_an_evaluation_is_no_step_no_loss_and_no_spike(parts, evaluate, config):
    losses = []
    with TrainerMon(config).set_monitor(*parts) as monitor:
        for epoch in range(3):
            losses += train(*parts, 25)
            for _ in range(3):
                evaluate(parts[0])
            monitor.log(score=epoch)
    frame = trainmon.load(OUTPUT)
    assert (frame.step.max(), monitor.state_dict()["step"], monitor.incidents) == (74, 75, [])
    assert scalar(frame, "loss") == pytest.approx(dict(enumerate(losses)))
    assert scalar(frame, "score") == {24: 0, 49: 1, 74: 2}


@pytest.mark.parametrize("evaluate", [saliency, attack])
def test_a_last_evaluation_is_kept_if_it_holds_a_nan(parts, evaluate):
    model = parts[0]
    with TrainerMon().set_monitor(*parts) as monitor:
        train(*parts, 3)
        handle = model[1].register_forward_hook(lambda _, __, output: output * math.nan, prepend=True)
        evaluate(model)
        handle.remove()
        evaluate(model)
    assert [(one.rule, one.step) for one in monitor.incidents] == [("non_finite", 3)]


@pytest.mark.parametrize("evaluate", [saliency, attack])
def test_a_last_evaluation_is_kept_if_an_exception_ends_it(parts, evaluate):
    with pytest.raises(ZeroDivisionError), TrainerMon().set_monitor(*parts):
        train(*parts, 3)
        evaluate(parts[0])
        raise ZeroDivisionError
    assert trainmon.load(OUTPUT, kinds="actv_grad").step.max() == 3


@pytest.mark.parametrize("is_training", [True, False])
def test_an_unfinished_step_like_those_before_it_is_kept(parts, is_training):
    model = parts[0].train(is_training)
    with TrainerMon().set_monitor(*parts):
        train(*parts, 3)
        model(batch()[0]).sum().backward()
    assert trainmon.load(OUTPUT, kinds="actv_grad").step.max() == 3


def test_what_is_logged_between_a_penalty_s_two_passes_stays_in_its_step(parts):
    model, optimizer = parts
    with TrainerMon().set_monitor(*parts) as monitor:
        train(*parts, 2)
        x = batch()[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        monitor.log(penalty=1)
        slope.square().sum().backward()
        optimizer.step()
    assert scalar(trainmon.load(OUTPUT), "penalty") == {2: 1}


def test_a_skipped_batch_of_training_still_shows_in_the_loss(parts):
    with TrainerMon().set_monitor(*parts):
        train(*parts, 2)
        (parts[0](batch()[0]).sum() + math.nan).backward()
        train(*parts, 1)
    assert math.isnan(scalar(trainmon.load(OUTPUT), "loss")[2])


@pytest.mark.parametrize("evaluate", [saliency, attack])
def test_an_endless_evaluation_piles_nothing_up(parts, evaluate, monkeypatch):
    monkeypatch.setattr("trainmon.collect.step_tracker.MAX_MICRO_STEPS", 10)
    sizes = []
    with TrainerMon().set_monitor(*parts) as monitor:
        train(*parts, 2)
        monitor.flush()
        for passes in (20, 500):
            for _ in range(passes):
                evaluate(parts[0])
            gc.collect()
            sizes.append(sum(len(one) for one in gc.get_objects() if type(one) is list))
    assert sizes[1] - sizes[0] < 400


@pytest.mark.parametrize("evaluate", [saliency, attack])
def test_what_is_logged_within_an_endless_evaluation_is_kept(parts, evaluate, monkeypatch):
    monkeypatch.setattr("trainmon.collect.step_tracker.MAX_MICRO_STEPS", 4)
    with TrainerMon().set_monitor(*parts) as monitor:
        train(*parts, 2)
        for number in range(9):
            evaluate(parts[0])
            monitor.log(**{f"score_{number}": number})
        train(*parts, 1)
    frame = trainmon.load(OUTPUT)
    assert [scalar(frame, f"score_{number}") for number in range(9)] == [{1: number} for number in range(9)]
