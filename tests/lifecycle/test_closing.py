"""A `close()` that is called within the monitor's own work leaves the monitor's results and state right."""

import math

import torch

from tests.support.models import mlp_and_adamw, train_step
from trainmon import TrainerMon


def test_the_state_counts_the_step_whose_update_a_close_interrupted():
    model, optimizer = mlp_and_adamw()
    monitor = TrainerMon({"format": "api"}).set_monitor(model, optimizer)
    for _ in range(3):
        train_step(model, optimizer)
    optimizer.register_step_pre_hook(lambda *_: monitor.close())  # A signal handler may run at this point.
    train_step(model, optimizer)
    assert monitor.state_dict()["step"] == 4


def test_a_callback_at_close_may_move_the_monitor_to_another_model():
    model, optimizer = mlp_and_adamw()
    following = mlp_and_adamw()
    monitor = TrainerMon({"format": "api"}).set_monitor(model, optimizer)
    monitor.on_incident(lambda _: monitor.set_monitor(*following))
    model(torch.full((2, 4), math.nan)).sum().backward()
    monitor.close()
    for _ in range(5):
        train_step(*following)
    assert (monitor.incidents, monitor.state_dict()["step"]) == ([], 5)
    monitor.close()
    assert not following[1]._optimizer_step_post_hooks
