"""Loops in which it is not plain which optimizer attempts a step, or when."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainmon
from tests.support import OUTPUT, reference
from tests.support.depths import at_both_depths, full_steps_at
from tests.support.harness import (
    assert_harmless,
    assert_true,
    check,
    keep,
    rows_by_key,
    scalar,
    simple_loop,
    with_adamw,
)
from tests.support.models import mlp, mlp_and_adamw, mlp_and_sgd, train_step, train_with_own_masters
from trainmon import TrainerMon


def test_a_step_that_no_optimizer_ends_is_bounded(monkeypatch, caplog):
    monkeypatch.setattr("trainmon.collect.step_tracker.MAX_MICRO_STEPS", 4)
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer):
        for _ in range(10):
            model(torch.ones(4)).sum().backward()
    assert trainmon.load(OUTPUT).groupby("step").micro_step.max().to_dict() == {0: 3, 1: 3, 2: 1}
    assert caplog.text.count("not observed: optimizer steps") == 1


def test_endless_backward_passes_after_a_training_are_no_steps_of_it(monkeypatch, caplog):
    monkeypatch.setattr("trainmon.collect.step_tracker.MAX_MICRO_STEPS", 4)
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer):
        for passes in (1, 9):
            for _ in range(passes):
                model(torch.ones(4)).sum().backward()
            optimizer.step()
    assert trainmon.load(OUTPUT).groupby("step").micro_step.max().to_dict() == {0: 0, 1: 0}
    assert caplog.text.count("those were left out") == 1


def gan():
    models = {"D": nn.Sequential(nn.Linear(2, 1)), "G": mlp().requires_grad_(False)}
    return models, [torch.optim.SGD(model.parameters(), 0.1) for model in models.values()]


def toggling_loop(models, optimizers, run):
    """The generator is frozen but for its own turn, and keeps its old gradients until then."""
    for step in range(4):
        optimizers[0].zero_grad()
        run.backward(models["D"](torch.randn(3, 2)).square().mean())
        run.update(optimizers[0], ends_step=False)
        models["G"].requires_grad_(True)
        optimizers[1].zero_grad()
        run.backward(models["D"](models["G"](torch.randn(3, 4))).square().mean() * (1 + step))
        run.update(optimizers[1])
        models["G"].requires_grad_(False)


@pytest.mark.parametrize("interval", [1, 2])
def test_parameters_that_are_unfrozen_within_each_step(interval):
    frame, kept = assert_harmless(gan, toggling_loop, {"step_interval": interval}), keep(gan, toggling_loop)
    assert_true(frame, {key: kept[key] for key in kept if key[2] % interval == 0})


def test_a_change_of_config_within_a_step_leaves_that_step_out(caplog):
    models, optimizers = gan()
    with TrainerMon().set_monitor(models, optimizers) as monitor:
        for step in range(4):
            train_step(models["D"], optimizers[0], batch=torch.ones(3, 2))
            if step == 0:
                monitor.reconfigure(eps=1e-6)
    assert set(trainmon.load(OUTPUT).step) == {0, 2, 3}
    assert ["step 1: the config changed" in record.getMessage() for record in caplog.records] == [True]


class CallingUp(torch.amp.GradScaler):
    def update(self):
        super().update()


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, CallingUp])
def test_a_step_that_the_loop_skips_itself_under_a_scaler(scaler_class):
    model, optimizer = mlp_and_adamw()
    scaler = scaler_class("cpu")
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(3, 4)).sum() * (1e38 if step == 1 else 1)).backward()
            scaler.unscale_(optimizer)
            if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
                scaler.step(optimizer) if step else optimizer.step()
            scaler.update()
    assert (scalar(trainmon.load(OUTPUT), "skipped"), monitor.incidents) == ({0: 0, 1: 1, 2: 0, 3: 0}, [])


def test_a_scaled_backward_in_two_parts(caplog):
    def loop(model, optimizer, run):
        scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        for _ in range(3):
            optimizer.zero_grad()
            output = model(torch.ones(3, 4))
            cut = output.detach().requires_grad_()
            scaler.scale(cut.sum()).backward()
            output.backward(cut.grad)
            run.update(optimizer, partial(scaler.step, optimizer))
            scaler.update()

    bias = assert_harmless(mlp_and_adamw, loop).query("name == 'fc2.bias'").set_index(["kind", "step"])["mean"]
    assert (bias["grad_unreduced"].to_dict(), bias["grad_reduced"].to_dict()) == ({1: 3, 2: 3}, {0: 3, 1: 3, 2: 3})
    assert caplog.text.count("did not begin at the scaled loss") == 1


def test_a_module_that_is_checkpointed_and_then_called_without_grad():
    class Distilling(nn.Module):
        def __init__(self, call):
            super().__init__()
            self.first, self.shared, self.call = nn.Linear(4, 4), nn.Linear(4, 4), call

        def forward(self, x):
            student = self.call(self.shared, self.first(x))
            with torch.no_grad():
                teacher = self.shared(x + 1)
            return student - teacher

    calls = partial(checkpoint, use_reentrant=True), lambda module, x: module(x)
    build, twin = (with_adamw(partial(Distilling, call)) for call in calls)
    check(build, simple_loop(), twin)


def test_parameters_whose_tensors_are_swapped():
    model, optimizer = mlp_and_sgd()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        train_step(model, optimizer)
        for parameter in model.parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach() * 2))
        train_step(model, optimizer)
    row = rows_by_key(monitor.latest())["grad_unreduced", "fc1.weight", 1, None, None]
    reference.assert_statistics(row, model.fc1.weight.grad)


class Wrapper(torch.optim.Optimizer):
    """Like BAdam, it lets an inner optimizer step copies of the weights, and then writes those back."""

    def __init__(self, weights, dtype):
        super().__init__(weights, {"lr": 1e-6})
        self.weights = self.param_groups[0]["params"]
        self.copies = [weight.detach().to(dtype, copy=True) for weight in self.weights]
        self.inner = torch.optim.Adam(self.copies, 1e-6)

    def step(self):
        for weight, own in zip(self.weights, self.copies, strict=True):
            own.grad = weight.grad.to(own.dtype)
        self.inner.step()
        for weight, own in zip(self.weights, self.copies, strict=True):
            weight.data.copy_(own)


@pytest.mark.parametrize("config", [{}, {"exclude": ["fc1"]}], ids=["all weights", "some weights"])
@pytest.mark.parametrize(("dtype", "is_lost"), [(torch.float32, False), (torch.bfloat16, True)])
def test_an_update_is_not_rounded_away_if_an_inner_optimizer_steps_wider_copies(dtype, is_lost, config, caplog):
    model = mlp().bfloat16()
    optimizer = Wrapper(model.parameters(), dtype)
    with TrainerMon(config).set_monitor(model, optimizer) as monitor:
        for _ in range(12):
            optimizer.zero_grad()
            model(torch.randn(5, 4).bfloat16()).square().mean().backward()
            optimizer.step()
    assert [incident.rule for incident in monitor.incidents] == ["stuck_weights"] * is_lost
    kinds = set(trainmon.load(OUTPUT).kind)
    assert "param_updated" in kinds
    assert ("update" in kinds, "master weights of its own" in caplog.text) == (is_lost, not is_lost)


@at_both_depths
@pytest.mark.parametrize("requires_grad", [True, False])
def test_master_weights_that_the_loop_keeps_itself(config, requires_grad):
    with full_steps_at({0, 1}):
        norms, incidents = train_with_own_masters(mlp(), config, requires_grad)
    assert incidents == []
    assert scalar(trainmon.load(OUTPUT), "grad_norm") == pytest.approx(norms)


class Delegating(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__([torch.zeros(1)], {"lr": 1.0})
        self.inner = inner

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("has_the_weights", [True, False])
def test_weights_that_only_an_inner_optimizer_holds_are_trained(has_the_weights):
    model = mlp()
    optimizer = Delegating(torch.optim.Adam((model if has_the_weights else mlp()).parameters()))
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for _ in range(3):
            model.zero_grad()
            model(torch.randn(5, 4)).square().mean().backward()
            optimizer.step()
    assert [incident.rule for incident in monitor.incidents] == (
        [] if has_the_weights else ["not_learning", "not_in_optimizer"]
    )
