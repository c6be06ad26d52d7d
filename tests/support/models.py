from collections import OrderedDict

import pytest
import torch
from torch import nn

from trainmon import TrainerMon


def mlp(width=8):
    return nn.Sequential(OrderedDict(fc1=nn.Linear(4, width), act=nn.Tanh(), fc2=nn.Linear(width, 2)))


def mlp_and_adamw():
    model = mlp()
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.5)


def mlp_and_sgd():
    model = mlp()
    return model, sgd(model.parameters())


class Spoil(torch.autograd.Function):
    """The identity, with a NaN in its backward."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return with_nan(gradient)


def with_nan(tensor, value=float("nan")):
    poison = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    poison.view(-1)[0] = value
    return tensor + poison


class Faulty(nn.Linear):
    """A Linear that makes a NaN in its forward or backward while `fault` says so."""

    fault = None

    def forward(self, x):
        y = super().forward(Spoil.apply(x) if self.fault == "backward" else x)
        return with_nan(y) if self.fault == "forward" else y


class Mixer(nn.Module):
    """Three modules share an input. Its own code can spoil what passes between its children."""

    fault = None

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (Faulty(8, 8) for _ in range(4))

    def forward(self, x):
        mixed = self.q(x) * self.k(x).tanh() + self.v(x)
        if self.fault == "shared":
            mixed = mixed + Spoil.apply(x)
        if self.fault == "residual":
            return self.out(mixed) + (mixed * 0).sqrt()
        mixed = {"between": Spoil.apply, "forward": with_nan}.get(self.fault, torch.tanh)(mixed)
        return self.out(mixed)


def mixer_net():
    return nn.Sequential(OrderedDict(first=Faulty(4, 8), mixer=Mixer(), last=Faulty(8, 2)))


def train_step(model, optimizer, scale=1.0, batch=None):
    optimizer.zero_grad()
    x = torch.randn(16, 4) if batch is None else batch
    loss = (model(x) - torch.randn(len(x), 2)).square().mean() * scale
    loss.backward()
    optimizer.step()
    return loss


def monitored_run(config=None, steps=3, before_step=None, make_model=mlp, **arguments):
    """Trains with a monitor on, and gives the closed monitor. `before_step` may return a factor for the loss."""
    torch.manual_seed(0)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    first = arguments.get("start_iteration", 0)
    with TrainerMon(config).set_monitor(model, optimizer, **arguments) as monitor:
        for step in range(first, first + steps):
            scale = before_step(step, model) if before_step else None
            monitor.log(loss=train_step(model, optimizer, scale or 1.0))
    return monitor


def fault_at(when, module, fault):
    """A `before_step` for `mixer_net`."""
    return lambda step, model: setattr(model.get_submodule(module), "fault", fault if step == when else None)


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(model)


def train_with_own_masters(model, config=None, requires_grad=True):
    """The loop copies the gradients to master weights, and never clears those. Gives the norms and incidents."""
    masters = {weight: weight.detach().clone().requires_grad_(requires_grad) for weight in model.parameters()}
    optimizer, norms = torch.optim.Adam(masters.values(), 1e-2), {}
    with TrainerMon(config).set_monitor(model, optimizer) as monitor:
        for step in range(12):
            model.zero_grad()
            model(torch.randn(5, 4)).square().mean().backward()
            norms[step] = nn.utils.get_total_norm([weight.grad for weight in masters]).item()
            for weight, master in masters.items():
                master.grad = weight.grad.clone()
            optimizer.step()
            for weight, master in masters.items():
                weight.data.copy_(master)
    return norms, monitor.incidents
