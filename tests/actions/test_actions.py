"""`stop`, `capture` and `breakpoint`."""

import contextlib
import copy
import math
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

import trainmon
from tests.support import OUTPUT
from tests.support.depths import SPARSE, full_steps_at
from tests.support.harness import assert_harmless, simple_loop, with_adamw
from tests.support.models import fault_at, mixer_net, monitored_run, train_step
from trainmon import TrainerMon, TrainingAnomaly
from trainmon.analysis.report import analyse

STOP = {"alert": {"action": "stop"}}


def started(config, make_optimizer=torch.optim.AdamW):
    torch.manual_seed(0)
    model = mixer_net()
    optimizer = make_optimizer(model.parameters())
    return model, optimizer, TrainerMon(config).set_monitor(model, optimizer)


def bundles():
    return [torch.load(path, weights_only=True) for path in sorted((OUTPUT / "captures").iterdir())]


@pytest.mark.parametrize(
    ("more", "kind"),
    [({}, "actv"), ({"step_interval": 10}, "grad_reduced"), ({"collect": "parameters"}, "scalars")],
)
def test_stop_raises_before_the_weights_are_spoilt_and_the_loop_may_go_on(more, kind):
    model, optimizer, monitor = started({**STOP, **more})
    with monitor:
        train_step(model, optimizer)
        before, model.mixer.fault = copy.deepcopy(model.state_dict()), "forward"
        with pytest.raises(TrainingAnomaly, match="non_finite at step 1") as raised:
            train_step(model, optimizer)
        assert all(torch.equal(before[name], tensor) for name, tensor in model.state_dict().items())
        assert (raised.value.incident.kind, pickle.loads(pickle.dumps(raised.value)).incident.step) == (kind, 1)
        if "collect" not in more:
            assert [incident.id for incident in analyse(OUTPUT).incidents] == [raised.value.incident.id]
        model.mixer.fault = None
        train_step(model, optimizer)
        assert monitor.state_dict()["step"] == 3
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("stepped", [0, 1], ids=["in a sentinel step", "before its own optimizer"])
def test_a_stop_at_a_gradient_that_the_loop_has_spoilt_is_recorded(stepped):
    model = mixer_net()
    optimizers = [torch.optim.AdamW(part.parameters()) for part in (model.first, model.last)]
    config = STOP if stepped else {**STOP, **SPARSE}
    with full_steps_at(()), TrainerMon(config).set_monitor(model, optimizers), pytest.raises(TrainingAnomaly):
        model(torch.randn(5, 4)).sum().backward()
        model.first.bias.grad.fill_(math.nan)
        optimizers[stepped].step()
    assert [(one.rule, one.name) for one in analyse(OUTPUT).incidents] == [("non_finite", "first.bias")]


def test_stop_works_within_a_closure_and_outside_strict_mode(monkeypatch):
    monkeypatch.delenv("TRAINMON_STRICT")
    model, optimizer, monitor = started(STOP)
    model.last.fault = "backward"
    with monitor, pytest.raises(TrainingAnomaly, match=r"last\.input"):
        optimizer.step(lambda: model(torch.ones(2, 4)).sum().backward())
    assert not optimizer.state


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_does_not_stop(fused):
    model, optimizer, monitor = started(STOP, lambda given: torch.optim.AdamW(given, fused=fused))
    scaler = torch.amp.GradScaler("cpu")
    with monitor:
        for factor in (1, math.inf, 1):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(2, 4)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (monitor.incidents, scaler.get_scale()) == ([], 2.0**15)


def test_a_healthy_run_with_a_mask_and_dropout_is_untouched_by_every_action():
    class Mask(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.arange(8) > 5, -math.inf)

    build = with_adamw(lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.BatchNorm1d(8), Mask(), nn.Softmax(-1)))
    assert_harmless(build, simple_loop(micro_steps=2), {"alert": {"action": ["capture", "breakpoint", "stop"]}})
    assert not (OUTPUT / "captures").exists()


def test_a_bundle_has_the_step_as_it_began():
    torch.manual_seed(0)
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with TrainerMon({"alert": {"action": "capture", "captures": 2}}).set_monitor(model, optimizer) as monitor:
        for step in range(5):
            batches = torch.randn(2, 3, 4)
            if step == 1:
                batches[1, 0, 0] = math.nan
                expected = copy.deepcopy(model.state_dict()), batches.clone(), torch.get_rng_state()
            for number, batch in enumerate(batches):
                monitor.keep(number=number, odd=object())
                with torch.autocast("cpu", torch.bfloat16):
                    model(batch).sum().backward()
            optimizer.step()
    first, second = bundles()
    assert (first["step"], second["step"], first["incident"]["name"]) == (1, 2, ".input")
    torch.testing.assert_close(first["weights"], dict(expected[0]), rtol=0, atol=0)
    torch.testing.assert_close(torch.stack([call["args"][0] for call in first["calls"]]), expected[1], equal_nan=True)
    assert torch.equal(first["calls"][0]["rng"]["cpu"], expected[2])
    assert (first["calls"][1]["autocast"], first["kept"]["number"]) == (torch.bfloat16, [0, 1])
    assert first["notes"] == ["a value of type object cannot be stored safely, and is None here"]


def test_what_is_over_the_size_limit_is_left_out_with_a_note():
    model = nn.Linear(1000, 1000)
    optimizer = torch.optim.SGD(model.parameters())
    config = {"alert": {"action": ["capture", "stop"], "capture_mb": 1}}
    with TrainerMon(config).set_monitor(model, optimizer), pytest.raises(TrainingAnomaly) as raised:
        model(torch.full((2, 1000), math.nan)).sum().backward()
        optimizer.step()
    assert (raised.value.bundle.stat().st_size < 2**20, "over alert.capture_mb" in bundles()[0]["notes"][0]) == (
        True,
        True,
    )


def test_the_debugger_opens_once_with_the_weights_still_whole(monkeypatch):
    seen, models = [], []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: seen.append(all(p.isfinite().all() for p in models[0].parameters()))
    )
    make = lambda: models.append(mixer_net()) or models[0]  # noqa: E731
    monitored_run({"alert": {"action": "breakpoint"}}, 5, fault_at(2, "last", "forward"), make)
    assert seen == [True]


def stop_on_ranks(rank, engine, fault, config):
    """Only rank 1 has the fault. Gives what each rank was told, whether its weights are whole, and where it paused."""
    torch.manual_seed(0)
    inner, pauses = mixer_net(), []
    sys.breakpointhook = lambda: pauses.append(rank)
    model = nn.parallel.DistributedDataParallel(inner) if engine == "DDP" else fsdp.fully_shard(inner)
    optimizer = torch.optim.AdamW(model.parameters())
    with TrainerMon(config).set_monitor(model, optimizer) as monitor, pytest.raises(TrainingAnomaly) as raised:
        for step in range(4):
            is_due = (step, rank) == (2, 1)
            inner.last.fault = "forward" if is_due and fault == "forward" else None
            optimizer.zero_grad()
            model(torch.randn(2, 4)).sum().backward()
            monitor.log(loss=math.nan if is_due and fault == "loss" else 1.0)
            optimizer.step()
    incident = raised.value.incident
    is_whole = all(getattr(p, "_local_tensor", p).isfinite().all() for p in model.parameters())
    return incident.step, incident.rank, incident.name, is_whole, pauses


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["DDP", "FSDP2"])
@pytest.mark.parametrize(("fault", "name"), [("forward", "last.output"), ("loss", "loss")])
def test_all_ranks_stop_at_one_step_with_the_origins_incident(two, engine, fault, name):
    found = two(stop_on_ranks, engine, fault, {"alert": {"action": ["capture", "breakpoint", "stop"]}})
    assert found == [(2, 1, name, True, []), (2, 1, name, True, [1])]
    shapes = {key: tensor.shape for key, tensor in mixer_net().state_dict().items()}
    assert [{key: one.shape for key, one in bundle["weights"].items()} for bundle in bundles()] == [shapes] * 2


def monitor_one_rank(rank):
    model = nn.parallel.DistributedDataParallel(mixer_net())
    optimizer = torch.optim.AdamW(model.parameters())
    with TrainerMon(STOP if rank else None).set_monitor(model, optimizer) as monitor:
        for _ in range(3):
            train_step(model, optimizer)
    return monitor.state_dict()["step"]


@pytest.mark.slow
def test_an_action_on_some_ranks_only_does_not_hang(two):
    assert two(monitor_one_rank) == [3, 3]


def test_an_unknown_action_is_refused():
    with pytest.raises(trainmon.ConfigError, match="stop"):
        TrainerMon({"alert": {"action": "stopp"}})


@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_second_optimizers_bad_gradient_stops_the_first_unless_a_scaler_will_skip_it(has_scaler):
    model, scaler = mixer_net(), torch.amp.GradScaler("cpu", enabled=has_scaler)
    optimizers = [torch.optim.AdamW(part.parameters()) for part in (model.last, model.first)]
    model.first.weight.register_hook(lambda gradient: gradient * math.inf)
    config = STOP if has_scaler else {**STOP, "collect": "activations"}
    stop = contextlib.nullcontext() if has_scaler else pytest.raises(TrainingAnomaly, match="was not observed")
    with TrainerMon(config).set_monitor(model, optimizers), stop:
        scaler.scale(model(torch.ones(2, 4)).sum()).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
    assert [bool(optimizer.state) for optimizer in optimizers] == [has_scaler, False]


def test_a_gradient_that_is_spoilt_between_two_optimizers_stops_the_second():
    model = mixer_net()
    optimizers = [torch.optim.AdamW(part.parameters()) for part in (model.last, model.first)]
    with TrainerMon(STOP).set_monitor(model, optimizers), pytest.raises(TrainingAnomaly, match=r"first\.bias"):
        model(torch.ones(2, 4)).sum().backward()
        optimizers[0].step()
        model.first.bias.grad.fill_(math.nan)
        optimizers[1].step()
    assert [bool(optimizer.state) for optimizer in optimizers] == [True, False]


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_loop_with_no_optimizer_is_told_that_it_will_not_be_stopped(has_optimizer, caplog):
    model, optimizer, monitor = started(STOP)
    with monitor:
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(2, 4)).sum().backward()
            if has_optimizer:
                optimizer.step()
            monitor.step()
    assert caplog.text.count("not observed: alert.action") == (not has_optimizer)


def test_autocast_that_is_turned_on_within_the_forward_is_captured():
    model = mixer_net()
    model._original_forward = model.forward  # as Accelerate leaves it
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    monitored_run({"alert": {"action": "capture"}}, 1, fault_at(0, "last", "forward"), lambda: model)
    assert bundles()[0]["calls"][0]["autocast"] == torch.bfloat16


def test_an_action_whose_rule_is_muted_is_refused():
    with pytest.raises(trainmon.ConfigError, match="cannot be muted"):
        TrainerMon({"alert": {"action": "stop", "mute": "non_finite"}})
