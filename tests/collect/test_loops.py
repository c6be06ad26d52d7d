"""Training loops of many shapes: each is bit-identical under the monitor, and each row is true."""

import contextlib
import copy
import dataclasses
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpoints

from tests.support import OUTPUT, rank_folders, reference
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
from tests.support.models import mixer_net, mlp, mlp_and_adamw, train_step
from trainmon import TrainerMon
from trainmon.analysis.report import analyse


def loop_with(before_step, steps=4):
    def loop(model, optimizer, run):
        for step in range(steps):
            before_step(step, model, optimizer, run)
            simple_loop(1)(model, optimizer, run)

    return loop


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_scheduler_built_before_or_after(when):
    def schedule(optimizer):
        optimizer.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def build():
        model, optimizer = mlp_and_adamw()
        if when == "before":
            schedule(optimizer)
        return model, optimizer

    def before_step(step, model, optimizer, run):
        if step:
            optimizer.schedule.step()
        elif when == "after":
            schedule(optimizer)

    assert scalar(check(build, loop_with(before_step)), "lr_0") == {step: 1e-2 / 2**step for step in range(4)}


def test_optimizer_state_loaded_mid_run():
    def before_step(step, model, optimizer, run):
        if step == 1:
            run.saved = copy.deepcopy(optimizer.state_dict())
        if step == 3:
            optimizer.load_state_dict(run.saved)

    check(mlp_and_adamw, loop_with(before_step))


@pytest.mark.parametrize("how", ["unfrozen", "unfrozen and added as a group"])
def test_parameters_that_join_later(how):
    def build():
        model = mlp()
        model.fc1.requires_grad_(False)
        return model, torch.optim.AdamW(model.parameters() if how == "unfrozen" else model.fc2.parameters())

    def before_step(step, model, optimizer, run):
        if step == 2:
            model.fc1.requires_grad_(True)
            if how != "unfrozen":
                optimizer.add_param_group({"params": model.fc1.parameters(), "lr": 0.1})

    frame = check(build, loop_with(before_step), is_complete=how == "unfrozen")
    first = frame[frame.name == "fc1.weight"].groupby("kind").step.min()
    assert (first["param_origin"], first["grad_unreduced"], first["exp_avg"], first["update"]) == (0, 2, 2, 2)


def test_a_module_replaced_mid_run():
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        train_step(model, optimizer)
        old, model.fc2 = model.fc2, nn.Linear(8, 2, bias=False)
        optimizer.add_param_group({"params": model.fc2.parameters()})
        train_step(model, optimizer)
        rows = rows_by_key(monitor.latest())
        assert not old._forward_hooks
    reference.assert_statistics(rows["grad_unreduced", "fc2.weight", 1, None, None], model.fc2.weight.grad)
    assert ("actv", "fc2.output", 1, 0, 0) in rows


@pytest.mark.filterwarnings("error:The .grad attribute")
@pytest.mark.parametrize("trained", ["the model's weights", "the tensors of the call"])
def test_trained_weights_keep_their_names_under_functional_call(trained):
    model = mlp()
    weights = dict(model.named_parameters())
    if trained == "the tensors of the call":
        weights = {name: weight.detach().clone().requires_grad_() for name, weight in weights.items()}
    optimizer = torch.optim.SGD(weights.values())
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for _ in range(3):
            optimizer.zero_grad()
            given = {
                name: 2 * weight if isinstance(weight, nn.Parameter) else weight for name, weight in weights.items()
            }
            torch.func.functional_call(model, given, torch.randn(5, 4)).sum().backward()
            optimizer.step()
        rows = rows_by_key(monitor.latest())
    assert {key[1] for key in rows if key[0] == "param_origin"} == weights.keys()
    for name, weight in weights.items():
        reference.assert_statistics(rows["grad_unreduced", name, 2, None, None], weight.grad)


class Branchy(nn.Module):
    """One layer is called twice, one on some steps only, and two share a weight."""

    def __init__(self):
        super().__init__()
        self.twice, self.rare, self.tied = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.twice.weight

    def forward(self, x):
        x = self.twice(self.twice(x).tanh())
        return self.tied(self.rare(x) if len(x) % 2 else x)


def test_modules_called_twice_or_rarely_tied_weights_changing_shapes_and_a_short_last_window():
    def loop(model, optimizer, run):
        for sizes in ([3, 4, 6], [2, 4, 8], [5]):
            optimizer.zero_grad()
            for size in sizes:
                run.backward(model(torch.randn(size, 4)).square().mean())
            run.update(optimizer)

    frame = check(with_adamw(Branchy), loop)
    assert set(frame.query("name == 'rare.weight' and kind == 'grad_reduced'").step) == {0, 2}
    assert "tied.weight" not in set(frame.name)


def test_two_forwards_with_one_backward_are_calls_of_one_micro_step():
    def loop(model, optimizer, run):
        for _ in range(2):
            optimizer.zero_grad()
            run.backward((model(torch.randn(3, 4)) * model(torch.randn(3, 4))).sum())
            run.update(optimizer)

    assert set(check(mlp_and_adamw, loop).query("kind == 'actv_grad'").call) == {0, 1}


def test_a_gradient_that_was_zeroed_after_a_discarded_backward():
    def loop(model, optimizer, run):
        run.backward(model(torch.randn(3, 4)).sum())
        optimizer.zero_grad(set_to_none=False)
        run.backward(model(torch.randn(2, 4)).sum())
        run.update(optimizer)

    frame = check(with_adamw(Branchy), loop)
    assert frame.query("kind == 'grad_unreduced' and name == 'rare.bias'").norm.item() == 0


OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "AdamW foreach": partial(torch.optim.AdamW, foreach=True, amsgrad=True),
    "AdamW fused": partial(torch.optim.AdamW, fused=True),
    "NAdam": torch.optim.NAdam,
    "Adafactor": torch.optim.Adafactor,
    **(
        {"Muon": lambda parameters: torch.optim.Muon([one for one in parameters if one.dim() == 2])}
        if hasattr(torch.optim, "Muon")
        else {}
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    def build():
        model = mlp()
        model.fc1.bias = model.fc2.bias = None
        return model, OPTIMIZERS[name](model.parameters())

    check(build, simple_loop())


def test_an_optimizer_that_calls_its_parent_s_step_is_one_step():
    class Halving(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data /= 2

    def build():
        model = mlp()
        torch.optim.SGD(model.parameters())  # torch hooks a class's step when it is first used
        return model, Halving(model.parameters(), 0.1)

    assert set(check(build, simple_loop()).step) == {0, 1, 2}


@pytest.mark.parametrize(
    "optimizer_type", [torch.optim.Adam, partial(torch.optim.LBFGS, max_iter=3)], ids=["Adam", "LBFGS"]
)
def test_closures(optimizer_type):
    def build():
        model = mlp()
        return model, optimizer_type(model.parameters())

    def loop(model, optimizer, run):
        def closure():
            optimizer.zero_grad()
            loss = model(torch.ones(3, 4)).square().mean()
            run.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            return loss

        run.update(optimizer, lambda: optimizer.step(closure=closure))
        run.update(optimizer, lambda: optimizer.step(closure))

    frame = check(build, loop)
    assert frame.micro_step.max() == (0 if optimizer_type is torch.optim.Adam else 2)


@pytest.mark.parametrize("critic_steps", [1, 3])
def test_a_gan_with_two_optimizers(critic_steps):
    def build():
        models = {"D": nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), "G": mlp()}
        return models, [torch.optim.Adam(model.parameters()) for model in models.values()]

    def loop(models, optimizers, run):
        for _ in range(2):
            for turn in range(critic_steps):
                with run.evaluating():
                    fake = models["G"](torch.randn(3, 4)).detach()
                optimizers[0].zero_grad()
                run.backward(models["D"](fake).mean() - models["D"](torch.randn(3, 2)).mean())
                run.update(optimizers[0], ends_step=turn < critic_steps - 1)
            optimizers[1].zero_grad()
            run.backward(-models["D"](models["G"](torch.randn(3, 4))).mean())
            run.update(optimizers[1])

    frame = check(build, loop, is_complete=critic_steps == 1)
    assert frame.step.max() == 2 * critic_steps - 1
    assert set(frame.query("name == 'G.output'").step) == {critic_steps - 1, 2 * critic_steps - 1}


def test_two_monitors_in_a_process_one_of_them_under_a_scaler():
    (scaled, scaled_optimizer), (plain, plain_optimizer) = mlp_and_adamw(), mlp_and_adamw()
    scaler = torch.amp.GradScaler("cpu")
    with contextlib.ExitStack() as stack:
        monitors = [
            stack.enter_context(TrainerMon().set_monitor(*pair))
            for pair in ((scaled, scaled_optimizer), (plain, plain_optimizer), (plain, plain_optimizer))
        ]
        loss = scaler.scale(scaled(torch.ones(3, 4)).sum())
        for _ in range(2):
            plain_optimizer.zero_grad()
            plain(torch.ones(3, 4)).sum().backward()
            plain_optimizer.step()
        loss.backward()
        scaler.step(scaled_optimizer)
    assert len(rank_folders()) == 3
    for monitor, step in zip(monitors, (0, 1, 1), strict=True):
        rows = rows_by_key(monitor.latest())
        assert rows["actv_grad", ".output", step, 0, 0]["mean"] == 1
        assert rows["grad_unreduced", "fc2.bias", step, None, None]["mean"] == 3


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_in_training_mode", [True, False])
def test_evaluation_between_steps_and_micro_steps_records_nothing(mode, is_in_training_mode):
    def loop(model, optimizer, run):
        def evaluate():
            with run.evaluating(), mode():
                model.train(is_in_training_mode)(100 * torch.randn(7, 4))
            model.train()

        for _ in range(2):
            evaluate()
            optimizer.zero_grad()
            for _ in range(2):
                run.backward(model(torch.randn(5, 4)).square().mean())
                evaluate()
            run.update(optimizer)
            evaluate()

    check(mlp_and_adamw, loop)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_frozen_part_in_eval_mode_within_a_training_forward(mode):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).eval().requires_grad_(False)
            self.head = nn.Linear(4, 2)

        def forward(self, x):
            with mode():
                features = self.frozen(x)
            return self.head(features.clone())

    assert "frozen.1.output" in set(check(with_adamw(Net), simple_loop()).name)


def test_a_gradient_penalty():
    def loop(model, optimizer, run):
        for _ in range(3):
            optimizer.zero_grad()
            x = torch.randn(5, 4, requires_grad=True)
            output = model(x)
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
            run.backward(output.square().mean() + slope.square().sum())
            run.update(optimizer)

    assert set(check(mlp_and_adamw, loop).micro_step.dropna()) == {0}


def test_gradients_assigned_by_hand_are_recorded_as_consumed(caplog):
    def loop(model, optimizer, run):
        for _ in range(2):
            gradients = torch.autograd.grad(model(torch.randn(5, 4)).sum(), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
        loop.last = gradients[0]

    rows = rows_by_key(assert_harmless(mlp_and_adamw, loop))
    reference.assert_statistics(rows["grad_reduced", "fc1.weight", 1, None, None], loop.last)
    assert "grad_unreduced" not in {key[0] for key in rows}
    assert caplog.text.count("not observed: grad_unreduced") == 1


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_scaler_under_autocast_with_skipped_steps(is_fused, clips, dtype):
    scales = {}

    def build():
        model = mixer_net()
        return model, torch.optim.Adam(model.parameters(), fused=is_fused)

    def loop(model, optimizer, run):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)
        for step in range(5):
            optimizer.zero_grad()
            scales[step] = scaler.get_scale()
            for _ in range(2):
                with torch.autocast("cpu", dtype):
                    loss = model(torch.randn(5, 4)).float().square().mean()
                run.backward(loss * (1e38 if step == 2 else 1), scaler)
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            run.update(optimizer, partial(scaler.step, optimizer))
            scaler.update()

    frame, kept = assert_harmless(build, loop), keep(build, loop)
    # A fused step that is skipped leaves its gradients scaled, so the reference has nothing to compare there.
    assert_true(frame, {key: kept[key] for key in kept if key[::2][:2] != ("grad_reduced", 2)}, is_complete=False)
    assert scalar(frame, "loss_scale") == scales == {0: 1024, 1: 1024, 2: 2048, 3: 1024, 4: 1024}
    assert scalar(frame, "skipped") == {0: 0, 1: 0, 2: 1, 3: 0, 4: 0}
    squares = sum(kept[key].square().sum() for key in kept if key[::2][:2] == ("grad_unreduced", 4))
    assert scalar(frame, "grad_norm")[4] == pytest.approx(math.sqrt(squares), rel=1e-5)
    assert analyse(OUTPUT).incidents == analyse(OUTPUT, rescan=True).incidents == []


def save_everything():
    return checkpoints.create_selective_checkpoint_contexts(lambda *_, **__: checkpoints.CheckpointPolicy.MUST_SAVE)


def save_reductions():
    aten = torch.ops.aten
    return checkpoints.create_selective_checkpoint_contexts([aten.max.default, aten.mean.default, aten.addmm.default])


CHECKPOINTS = {
    "reentrant": partial(checkpoints.checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoints.checkpoint, use_reentrant=False),
    "selective, all": partial(checkpoints.checkpoint, use_reentrant=False, context_fn=save_everything),
    "selective, reductions": partial(checkpoints.checkpoint, use_reentrant=False, context_fn=save_reductions),
}


class Jitter(nn.Module):
    """Draws random numbers, unlike Dropout with no in-place op, which selective checkpointing refuses to save."""

    def forward(self, x):
        return x * torch.rand_like(x)


class Segment(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.jitter, self.outer = nn.Linear(4, 4), Jitter(), nn.Linear(4, 4)

    def forward(self, x):
        x = self.inner(self.jitter(self.inner(x.tanh())))
        return self.outer(x * x.max() - x.mean())


class Checkpointed(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.first, self.segment, self.last, self.call = nn.Linear(4, 4), Segment(), nn.Linear(4, 2), call

    def forward(self, x):
        return self.last(self.call(self.segment, self.call(self.segment, self.first(x))))


@pytest.mark.parametrize("how", CHECKPOINTS)
def test_activation_checkpointing(how, kernel):
    twin = with_adamw(partial(Checkpointed, lambda module, x: module(x)))
    check(with_adamw(partial(Checkpointed, CHECKPOINTS[how])), simple_loop(2, micro_steps=2), twin)


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant"])
def test_a_checkpoint_around_the_whole_model(how):
    def loop(call, model, optimizer, run):
        for _ in range(2):
            optimizer.zero_grad()
            run.backward(call(model, torch.randn(5, 4, requires_grad=True)).square().mean())
            run.update(optimizer)

    frame = assert_harmless(mlp_and_adamw, partial(loop, CHECKPOINTS[how]))
    assert_true(frame, keep(mlp_and_adamw, partial(loop, lambda model, x: model(x))))


def test_a_module_that_changes_its_input():
    class Doubling(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2) if self.in_place else x * 2)

    def net(in_place):
        model = nn.Sequential(nn.Linear(4, 4), Doubling(4, 2))
        model[1].in_place = in_place
        return model

    check(with_adamw(partial(net, True)), simple_loop(), with_adamw(partial(net, False)))


def test_a_leaf_input_that_is_used_at_every_step():
    prompt = torch.randn(5, 4, requires_grad=True)

    def loop(model, optimizer, run):
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                run.backward(model(prompt).square().mean())
            run.update(optimizer)

    frame = assert_harmless(mlp_and_adamw, loop)
    assert not prompt._backward_hooks
    assert_true(frame, keep(mlp_and_adamw, loop))


def test_dict_and_dataclass_arguments():
    @dataclasses.dataclass
    class Batch:
        features: dict
        weight: torch.Tensor

    class Net(nn.Linear):
        def forward(self, batch):
            return {"score": super().forward(batch.features["x"][0]) * batch.weight, "step": 1}

    batch = Batch({"x": [torch.randn(3, 4)]}, torch.rand(3, 1))

    def loop(model, optimizer, run):
        run.backward(model(batch)["score"].sum())
        run.update(optimizer)

    rows = rows_by_key(check(with_adamw(partial(Net, 4, 2)), loop, is_complete=False))
    reference.assert_statistics(rows["actv", ".input_features_x_0", 0, 0, 0], batch.features["x"][0])
    reference.assert_statistics(rows["actv", ".input_weight", 0, 0, 0], batch.weight)
    reference.assert_statistics(rows["actv_grad", ".output", 0, 0, 0], torch.ones(3, 2))


def test_sparse_gradients_have_the_statistics_of_the_dense_ones(monkeypatch):
    def build():
        model = nn.Embedding(50, 4, sparse=True)
        return model, torch.optim.SparseAdam(model.parameters())

    def loop(model, optimizer, run):
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                run.backward(model(torch.randint(6, (9,))).square().mean())
            run.update(optimizer)

    check(build, loop)
    model, optimizer = build()
    monkeypatch.setattr(torch.Tensor, "to_dense", None)
    with TrainerMon({"format": "api"}).set_monitor(model, optimizer) as monitor:
        model(torch.tensor([1, 1])).sum().backward()
        optimizer.step()
    assert monitor.latest().query("kind == 'grad_reduced'").zeros.item() == 49 / 50
