"""Loops that keep changing the model or what its optimizer holds: the monitor follows, and redoes no costly search."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional

import trainmon
from tests.support import OUTPUT, reference
from tests.support.depths import SPARSE, at_both_depths, counting_builds, full_steps_at
from tests.support.harness import rows_by_key
from trainmon import TrainerMon
from trainmon.collect import loop


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(3))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def train(model, optimizer):
    model.zero_grad()
    model(torch.randn(5, 4)).square().mean().backward()
    optimizer.step()


def counting_searches():
    return patch.object(loop, "living_optimizers", side_effect=loop.living_optimizers)


def warned_by(monitor):
    return {incident.rule for incident in monitor.incidents if incident.severity != "info"}


def swap_the_group(model, optimizer, weights):
    """BAdam gives its one optimizer the weights of the block whose turn it is."""
    optimizer.param_groups[0]["params"] = weights
    return optimizer


def keep_the_group(model, optimizer, weights):
    return optimizer


def make_an_optimizer(model, optimizer, weights):
    return torch.optim.Adam(weights)


@at_both_depths
@pytest.mark.parametrize("switch", [swap_the_group, keep_the_group, make_an_optimizer])
@pytest.mark.parametrize(("order", "rules"), [("012012", set()), ("000000", {"state_reset"})], ids=["moves", "stays"])
def test_state_that_begins_anew_is_a_mistake_only_if_the_block_stays_the_same(order, rules, switch, config):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    with full_steps_at({0}), counting_searches() as search, TrainerMon(config).set_monitor(model, optimizer) as monitor:
        for number in order:
            model.requires_grad_(False)
            trained = (part.requires_grad_() for part in (model.blocks[int(number)], model.head))
            optimizer.state.clear()
            optimizer = switch(model, optimizer, [weight for part in trained for weight in part.parameters()])
            for _ in range(5):
                train(model, optimizer)
    assert warned_by(monitor) == rules
    assert not search.called
    row = rows_by_key(trainmon.load(OUTPUT))["grad_unreduced", f"blocks.{number}.0.weight", 29, None, None]
    reference.assert_statistics(row, model.blocks[int(number)][0].weight.grad)


@at_both_depths
def test_a_group_that_is_added_counts_as_held_at_once(config):
    model = Net()
    model.blocks.requires_grad_(False)
    optimizer = torch.optim.SGD(model.head.parameters())
    with full_steps_at({0}), counting_searches() as search, TrainerMon(config).set_monitor(model, optimizer) as monitor:
        for step in range(30):
            if step == 17:
                optimizer.add_param_group({"params": list(model.blocks.requires_grad_().parameters())})
            train(model, optimizer)
    assert warned_by(monitor) == set()
    assert not search.called


def test_the_process_is_searched_only_once_for_the_optimizer_of_a_weight():
    model = Net()
    with counting_searches() as search, TrainerMon().set_monitor(model, None):
        for step in range(12):
            train(model, torch.optim.SGD([*model.blocks[step % 3].parameters(), *model.head.parameters()]))
    assert search.call_count == 2


@pytest.mark.parametrize(("make", "builds"), [(nn.MSELoss, 0), (lambda: nn.Linear(2, 2), 6)], ids=["none", "some"])
def test_a_sentinel_step_rebuilds_the_index_only_for_a_replaced_module_with_weights(make, builds):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    with full_steps_at({0}), TrainerMon(SPARSE).set_monitor(model, optimizer):
        for steps in (9, 6):
            with counting_builds() as build:
                for _ in range(steps):
                    model.spare = make()
                    train(model, optimizer)
    assert build.call_count == builds


@pytest.mark.filterwarnings("error:The .grad attribute")
@at_both_depths
@pytest.mark.parametrize("is_first_kept", [False, True], ids=["the slot is empty at first", "it holds a copy"])
def test_a_dropped_weight_in_a_parameter_s_place_is_no_parameter(is_first_kept, config):
    """Weight dropout, as in AWD-LSTM, trains a raw weight and puts a function of it into the layer at each call."""
    model = Net()
    layer = model.head
    layer.weight_raw = nn.Parameter(layer.weight.data)
    optimizer = torch.optim.SGD(model.parameters())
    if not is_first_kept:
        del layer.weight
    with full_steps_at({0, 20}), TrainerMon(config).set_monitor(model, optimizer):
        for _ in range(21):
            layer._parameters["weight"] = functional.dropout(layer.weight_raw, 0.1)
            optimizer.zero_grad()
            model(torch.randn(5, 4)).square().mean().backward()
            optimizer.step()
    rows = rows_by_key(trainmon.load(OUTPUT))
    reference.assert_statistics(rows["grad_unreduced", "head.weight_raw", 20, None, None], layer.weight_raw.grad)
    assert ("grad_unreduced", "head.weight", 20, None, None) not in rows
