"""Monitors a DeepSpeed engine under ZeRO 3. Run with torchrun or deepspeed."""

import deepspeed
import torch
from torch import nn

from trainmon import TrainerMon

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU, this saves building a C++ extension
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
config = {"train_micro_batch_size_per_gpu": 16, "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000}}
engine, optimizer, _, _ = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
)

with TrainerMon().set_monitor(engine, optimizer) as monitor:
    for x in torch.randn(10, 16, 8, device=engine.device):
        loss = (engine(x) - x.sum(1, keepdim=True)).square().mean()
        monitor.log(loss=loss)
        engine.backward(loss)
        engine.step()
torch.distributed.destroy_process_group()
