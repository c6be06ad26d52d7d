"""Loops in which an optimizer steps that the monitor was not given."""

import copy

import pytest
import torch
from torch import nn

import trainmon
from tests.support import OUTPUT, reference
from tests.support.depths import at_both_depths, counting_builds, full_steps_at
from tests.support.harness import check, rows_by_key, scalar, simple_loop
from tests.support.models import mlp, mlp_and_adamw, train_step
from trainmon import TrainerMon


def test_an_optimizer_that_is_rebuilt_takes_the_old_one_s_place():
    def loop(model, optimizer, run):
        simple_loop(2)(model, optimizer, run)
        simple_loop(2)(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), run)

    assert scalar(check(mlp_and_adamw, loop), "lr_0") == {0: 0.01, 1: 0.01, 2: 0.1, 3: 0.1}


def new_head(model):
    model.requires_grad_(False).fc2 = nn.Linear(8, 2)
    return model.fc2


def unfrozen_head(model):
    return model.fc2


def assigned_weights(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return model


@at_both_depths
@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("begin_phase", [new_head, unfrozen_head, assigned_weights])
def test_the_optimizer_of_a_new_phase_joins_although_it_has_other_weights(begin_phase, is_given, config):
    model, losses = mlp(), []
    model.fc2.requires_grad_(False)
    optimizer = torch.optim.SGD(model.fc1.parameters())
    with full_steps_at({0}), TrainerMon(config).set_monitor(model, optimizer if is_given else None):
        for step in range(14):
            if step == 10:
                optimizer = torch.optim.SGD(begin_phase(model).requires_grad_().parameters())
            model.zero_grad()
            losses.append(model(torch.randn(5, 4)).square().mean())
            losses[-1].backward()
            optimizer.step()
    frame = trainmon.load(OUTPUT)
    recorded = scalar(frame, "loss")
    assert [recorded[step] for step in (9, 11, 13)] == pytest.approx([loss.item() for loss in losses[9::2]], rel=1e-5)
    row = rows_by_key(frame)["grad_unreduced", "fc2.weight", 13, None, None]
    reference.assert_statistics(row, model.fc2.weight.grad)


def test_an_optimizer_that_was_left_out_from_the_start_stays_out():
    model = mlp()
    given, other = (torch.optim.SGD(layer.parameters()) for layer in (model.fc1, model.fc2))
    with TrainerMon().set_monitor(model, given):
        for step in range(20):
            train_step(model, given)
            if step % 5 == 4:
                other.step()
    assert set(trainmon.load(OUTPUT, kinds="grad_reduced").name) == {"fc1.weight", "fc1.bias"}


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))


def optimizers_of(model, parts):
    """Each part lists the numbers of its layers. Optimizer n has the rate (n + 1) / 1000."""
    held = ([weight for number in part for weight in model[int(number)].parameters()] for part in parts)
    return [torch.optim.Adam(weights, (number + 1) / 1000) for number, weights in enumerate(held)]


def take_turn(model, optimizer):
    model.zero_grad()
    loss = model(torch.randn(5, 4)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_turns_are_recorded(losses, steps, shift=0):
    frame = trainmon.load(OUTPUT)
    assert frame.step.max() == len(losses) - 1 + shift
    for number in range(len(losses[-1])):
        rates, recorded = scalar(frame, f"lr_{number}"), scalar(frame, f"loss_{number}")
        assert [rates[step + shift] for step in steps] == pytest.approx([(number + 1) / 1000] * len(steps))
        assert [recorded[step + shift] for step in steps] == pytest.approx([losses[step][number] for step in steps])


OVERLAPS = pytest.mark.parametrize(
    "parts",
    [("0", "12", "012"), ("01", "02"), ("01", "2", "0"), ("01", "0", "2"), ("012", "0"), ("01", "12", "02")],
    ids=["InfoGAN", "shared encoder", "CURL", "adversarial autoencoder", "a part again", "a ring"],
)


@at_both_depths
@OVERLAPS
def test_optimizers_that_share_some_weights_make_one_step(parts, config):
    model = layers()
    optimizers = optimizers_of(model, parts)
    with full_steps_at({0}), TrainerMon(config).set_monitor(model, None) as monitor:
        losses = [[take_turn(model, optimizer) for optimizer in optimizers] for _ in range(6)]
    assert_turns_are_recorded(losses, range(6))
    assert monitor.incidents == []


@at_both_depths
@pytest.mark.parametrize("is_given", [True, False])
def test_an_optimizer_that_begins_to_share_weights_later_joins_and_leaves_the_index_alone(is_given, config):
    model = layers()
    first = optimizers_of(model, ["012"])[0]
    with full_steps_at({0}), TrainerMon(config).set_monitor(model, first if is_given else None):
        losses = [[take_turn(model, first)] for _ in range(12)]
        optimizers = first, optimizers_of(model, ["0", "0"])[1]
        losses += [[take_turn(model, optimizer) for optimizer in optimizers] for _ in range(3)]
        with counting_builds() as build:
            losses += [[take_turn(model, optimizer) for optimizer in optimizers] for _ in range(3)]
    assert not build.called
    assert_turns_are_recorded(losses, range(13, 18), shift=1)


@OVERLAPS
def test_each_rebuilt_optimizer_takes_the_place_of_the_one_with_its_weights(parts):
    model, losses = layers(), []
    optimizers = optimizers_of(model, parts)
    with TrainerMon().set_monitor(model, optimizers):
        for step in range(6):
            optimizers = optimizers_of(model, parts) if step == 3 else optimizers
            losses.append([take_turn(model, optimizer) for optimizer in optimizers])
    assert_turns_are_recorded(losses, range(6))


@at_both_depths
@pytest.mark.parametrize(
    ("parts", "length", "is_rebuilt"),
    [(("2", "012"), 10, False), (("012", "012"), 1, False), (("2", "012"), 10, True), (("2", "2"), 1, True)],
    ids=["long phases", "the same weights", "rebuilt for each phase", "rebuilt at each step"],
)
def test_optimizers_that_follow_each_other_each_make_steps_of_their_own(parts, length, is_rebuilt, config):
    model, losses = layers(), []
    optimizers = optimizers_of(model, parts)
    with full_steps_at({0}), TrainerMon(config).set_monitor(model, None):
        for phase in (0, 1, 0, 1):
            optimizers = optimizers_of(model, parts) if is_rebuilt else optimizers
            losses += [take_turn(model, optimizers[phase]) for _ in range(length)]
    frame = trainmon.load(OUTPUT)
    assert scalar(frame, "loss") == pytest.approx(dict(enumerate(losses)))
    assert list(scalar(frame, "lr_0").values()) == pytest.approx(([0.001] * length + [0.002] * length) * 2)
