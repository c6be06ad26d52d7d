"""Models that hold a criterion and metrics beside their network, as a `LightningModule` does."""

import contextlib
import math

import pytest
import torch
from torch import nn

import trainmon
from tests.support import OUTPUT
from tests.support.depths import SPARSE, at_both_depths, full_steps_at
from tests.support.harness import scalar
from trainmon import TrainerMon
from trainmon.analysis.report import analyse


class System(nn.Module):
    """The loop calls its parts one by one. The metric's hash changes with each call."""

    def __init__(self):
        from torchmetrics.classification import BinaryAccuracy

        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())
        self.criterion, self.accuracy = nn.BCELoss(), BinaryAccuracy()
        self.optimizer = torch.optim.Adam(self.parameters())

    def loss(self):
        x = torch.randn(16, 4)
        output, target = self.net(x), (x[:, :1] > 0).float()
        self.accuracy(output, target)
        return self.criterion(output, target)

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.accuracy.reset()

    def train_for(self, steps):
        for _ in range(steps):
            self.update(self.loss())


@pytest.mark.parametrize("config", [{}, {"step_interval": 2}, SPARSE])
def test_a_module_whose_hash_changes_stops_nothing(config):
    system = System()
    with full_steps_at({0, 1, 4}), TrainerMon(config).set_monitor(system, system.optimizer) as monitor:
        system.train_for(3)
        system.added = nn.Identity()
        system.train_for(2)
        with torch.no_grad():
            system.loss()
        system.train_for(2)
    frame = trainmon.load(OUTPUT, kinds="actv", names="net.2.output")
    assert list(frame.step) == list(range(0, 7, config.get("step_interval", 1)))
    assert (monitor.incidents, system.accuracy._forward_hooks) == ([], {})


def spoil_once(module, after_calls=0):
    calls = iter(range(after_calls + 1))
    module.register_forward_hook(
        lambda _, __, output: output * math.nan if next(calls, None) == after_calls else output, prepend=True
    )


@at_both_depths
@pytest.mark.parametrize("criterion_raises", [True, False])
def test_a_nan_that_ends_the_run_before_the_backward_is_traced_past_the_criterion(criterion_raises, config):
    system = System()
    system.accuracy.validate_args, system.criterion = False, nn.BCELoss() if criterion_raises else nn.MSELoss()
    ending = pytest.raises(RuntimeError, match="between 0 and 1") if criterion_raises else contextlib.nullcontext()
    with full_steps_at({0}), ending, TrainerMon(config).set_monitor(system, system.optimizer):
        system.train_for(3)
        spoil_once(system.net[2])
        assert system.loss().isnan()
    first = analyse(OUTPUT).incidents[0]
    assert (first.rule, first.step, first.name) == ("non_finite", 3, "net.2.output")


def test_a_nan_early_in_a_long_chain_of_calls_is_traced_without_a_backward():
    cell = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    optimizer = torch.optim.SGD(cell.parameters())
    with TrainerMon().set_monitor(cell, optimizer) as monitor:
        for step in range(3):
            spoil_once(cell[0], 5) if step == 2 else None
            state = torch.randn(3, 4)
            for _ in range(40):
                state = cell(state)
            if state.isnan().any():
                break
            optimizer.zero_grad()
            state.sum().backward()
            optimizer.step()
    assert [(one.rule, one.step, one.name) for one in monitor.incidents] == [("non_finite", 2, "0.output")]


def test_a_nan_that_is_kept_from_an_earlier_step_s_evaluation_makes_no_last_step():
    system = System()
    with TrainerMon().set_monitor(system, system.optimizer) as monitor:
        kept = system.net(torch.full((1, 4), math.nan))
        system.train_for(3)
        system.loss()
    assert (kept.isnan().all(), trainmon.load(OUTPUT).step.max(), monitor.incidents) == (True, 2, [])


@pytest.mark.parametrize("is_the_next_loss", [True, False])
def test_a_nan_from_a_module_without_weights_is_a_fault_only_after_a_forward_of_the_network(is_the_next_loss):
    system = System()
    with TrainerMon().set_monitor(system, system.optimizer) as monitor:
        system.train_for(3)
        spoil_once(system.criterion)
        assert (system.loss() if is_the_next_loss else system.criterion(torch.rand(1), torch.rand(1))).isnan()
    assert [one.name for one in monitor.incidents] == (["criterion.output"] if is_the_next_loss else [])
    assert trainmon.load(OUTPUT).step.max() == 2 + is_the_next_loss


def test_what_is_logged_now_and_then_after_a_metric_stays_in_its_step_even_if_that_crashes():
    system = System()
    with pytest.raises(ZeroDivisionError), TrainerMon().set_monitor(system, system.optimizer) as monitor:
        for step in range(7):
            loss = system.loss()
            system.accuracy(torch.ones(1), torch.ones(1))
            if step % 3 == 0:
                monitor.log(occasional=step)
            system.update(loss * (1 / (6 - step)))
    assert scalar(trainmon.load(OUTPUT), "occasional") == {0: 0, 3: 3, 6: 6}


@at_both_depths
def test_a_loss_that_is_logged_after_the_update_and_a_metric_stays_in_its_step(config):
    system = System()
    with full_steps_at({0}), TrainerMon(config).set_monitor(system, system.optimizer) as monitor:
        for step in range(4):
            system.train_for(1)
            system.accuracy(torch.ones(1), torch.ones(1))
            monitor.log(loss=step)
    assert scalar(trainmon.load(OUTPUT), "loss") == {step: step for step in range(4)}
