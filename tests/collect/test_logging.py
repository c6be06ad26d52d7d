"""Which step a logged value belongs to, and what it may be."""

import numpy as np
import pytest
import torch

import trainmon
from tests.support import OUTPUT
from tests.support.harness import scalar
from tests.support.models import mlp, mlp_and_adamw, train_step
from trainmon import TrainerMon


@pytest.mark.parametrize("interval", [1, 2])
def test_a_value_belongs_to_the_latest_training_forward(interval):
    model, optimizer = mlp_and_adamw()
    with TrainerMon({"step_interval": interval}).set_monitor(model, optimizer) as monitor:
        for step in range(4):
            loss = model(torch.ones(2, 4)).sum()
            monitor.log(before_backward=step)
            loss.backward()
            monitor.log(before_step=step)
            optimizer.step()
            monitor.log(after_step=step)
            with torch.no_grad():
                model(torch.ones(2, 4))
            monitor.log(after_evaluation=step)
    frame = trainmon.load(OUTPUT)
    for name in ("before_backward", "before_step", "after_step", "after_evaluation"):
        assert scalar(frame, name) == {step: step for step in range(4)}, name


def test_a_value_after_an_evaluation_with_grad_left_on():
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(3):
            train_step(model, optimizer)
            model(torch.ones(2, 4))
            monitor.log(validation=step)
    assert scalar(trainmon.load(OUTPUT), "validation") == {0: 0, 1: 1, 2: 2}


def test_values_when_an_optimizer_s_second_attempt_ends_the_step():
    models = {"D": mlp(), "G": mlp()}
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models.values()]
    with TrainerMon().set_monitor(models, optimizers) as monitor:
        for step in range(6):
            train_step(models["D"], optimizers[0])
            monitor.log(critic=step)
            if step % 3 == 2:
                train_step(models["G"], optimizers[1])
    assert scalar(trainmon.load(OUTPUT), "critic") == {step: step for step in range(6)}


def test_a_logged_value_wins_over_trainmon_s_own_and_counts_are_exact(caplog):
    model, optimizer = mlp_and_adamw()
    given = {"grad_norm": torch.tensor(7.5), "lr_0": 5, "tokens": 123456789012, "array": np.array([1, 2])}
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for _ in range(2):
            train_step(model, optimizer)
            monitor.log(**given, nothing=None, text="high", wall_time=0)
    frame = trainmon.load(OUTPUT)
    assert [scalar(frame, name)[1] for name in given] == [7.5, 5, 123456789012, 1.5]
    assert not {"nothing", "text"} & set(frame.name)
    assert (caplog.text.count("log(text)"), caplog.text.count("log(wall_time)")) == (1, 1)


def test_step_by_hand_does_not_double_the_optimizer_s():
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(3):
            if step == 1:
                model(torch.ones(2, 4)).sum().backward()
            else:
                train_step(model, optimizer)
            monitor.log(number=step)
            monitor.step()
    assert scalar(trainmon.load(OUTPUT), "number") == {0: 0, 1: 1, 2: 2}
    assert set(trainmon.load(OUTPUT, kinds="param_updated").step) == {0, 2}
    assert set(trainmon.load(OUTPUT, kinds="actv").step) == {0, 1, 2}
