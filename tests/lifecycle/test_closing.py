"""A `close()` that meets the monitor's own work under way leaves the monitor's results and state right."""

import math
import threading

import pytest
import torch

from tests.support.models import mlp_and_adamw, train_step
from trainmon import TrainerMon
from trainmon.runtime import worker
from trainmon.runtime.memory_evidence import MemoryHistory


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


@pytest.mark.parametrize("budget", [None, 0.02])
def test_a_worker_that_hangs_holds_up_neither_close_nor_what_is_asked_after_it(budget, monkeypatch):
    freed = threading.Event()
    monkeypatch.setattr(worker, "CLOSE_SECONDS", 0.05)
    monkeypatch.setattr(MemoryHistory, "add", lambda *_: freed.wait(30) or freed.set())
    model, optimizer = mlp_and_adamw()
    with TrainerMon({"format": "api", "budget": budget}).set_monitor(model, optimizer) as monitor:
        train_step(model, optimizer)
    assert (monitor.incidents, monitor.state_dict()["step"]) == ([], 1)
    assert not freed.is_set()
    freed.set()
