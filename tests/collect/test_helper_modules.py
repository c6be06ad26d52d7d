"""Models that hold a criterion and metrics beside their network, as a `LightningModule` does."""

import pytest
import torch
from torch import nn

import trainmon
from tests.support import OUTPUT
from tests.support.depths import SPARSE, full_steps_at
from trainmon import TrainerMon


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
