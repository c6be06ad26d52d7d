"""Monitors a loop under Accelerate. Run with python, torchrun or accelerate launch."""

import torch
from accelerate import Accelerator
from torch import nn

from trainmon import TrainerMon

accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

with TrainerMon().set_monitor(model, optimizer) as monitor:
    for x in torch.randn(20, 16, 8, device=accelerator.device):
        with accelerator.accumulate(model):
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            monitor.log(loss=loss)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
accelerator.end_training()
