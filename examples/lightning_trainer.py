"""Monitors a Lightning Trainer. Run with python."""

import lightning
import torch
from torch import nn

from trainmon.integrations.lightning import TrainmonCallback


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return (self.net(x) - x.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(max_steps=10, logger=False, callbacks=[TrainmonCallback()])
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(512, 8), batch_size=16))
