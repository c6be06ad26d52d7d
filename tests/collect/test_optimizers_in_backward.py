"""Loops with one optimizer per parameter, and loops that update the weights within the backward pass."""

import copy
from collections import Counter, OrderedDict
from contextlib import suppress
from unittest import mock

import pytest
import torch
from torch import nn

import trainmon
from tests.support import OUTPUT, reference
from tests.support.depths import SPARSE, at_both_depths, counting_builds, full_steps_at
from tests.support.harness import assert_true, keep, rows_by_key, scalar, simple_loop
from tests.support.models import Faulty, mlp, mlp_and_sgd, sgd
from trainmon import TrainerMon
from trainmon.stats.table import StatTable


def three_blocks():
    return nn.Sequential(OrderedDict(a=Faulty(4, 4), b=Faulty(4, 4), c=Faulty(4, 4)))


def backward(model):
    model(torch.randn(5, 4)).square().mean().backward()


class PerParameter:
    def __init__(self, model, in_backward=True):
        self.optimizers, self.gradients = {parameter: sgd([parameter]) for parameter in model.parameters()}, {}
        for parameter in self.optimizers if in_backward else ():
            parameter.register_post_accumulate_grad_hook(self.update)

    def update(self, parameter):
        self.gradients[parameter] = parameter.grad
        self.optimizers[parameter].step()
        self.optimizers[parameter].zero_grad()


def assert_gradients(frame, step, model, gradients):
    rows = rows_by_key(frame)
    for name, parameter in model.named_parameters():
        reference.assert_statistics(rows["grad_unreduced", name, step, None, None], gradients[parameter])
    assert scalar(frame, "grad_norm")[step] == pytest.approx(nn.utils.get_total_norm(gradients.values()).item())


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("in_backward", [True, False])
def test_one_optimizer_per_parameter_gives_the_rows_of_a_single_one(is_given, in_backward):
    torch.manual_seed(0)
    model = mlp()
    each = PerParameter(model, in_backward)
    with counting_builds() as builds, TrainerMon().set_monitor(model, list(each.optimizers.values()) * is_given):
        for _ in range(3):
            backward(model)
            for parameter in () if in_backward else each.optimizers:
                each.update(parameter)
    assert_true(trainmon.load(OUTPUT), keep(mlp_and_sgd, simple_loop()))
    assert builds.call_count == 1


def test_optimizers_in_the_backward_take_the_place_of_a_dummy():
    torch.manual_seed(0)
    model, optimizer = mlp(), sgd([torch.zeros(1)])
    PerParameter(model)
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for _ in range(3):
            backward(model)
            optimizer.step()
    assert_true(trainmon.load(OUTPUT), keep(mlp_and_sgd, simple_loop()))
    assert monitor.incidents == []


def test_optimizers_in_the_backward_leave_a_real_one_its_steps():
    model = mlp()
    PerParameter(model.fc1)
    optimizer = sgd(model.fc2.parameters())
    with TrainerMon().set_monitor(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            backward(model)
            backward(model)
            optimizer.step()
    frame = trainmon.load(OUTPUT, kinds="update")
    assert (set(frame.step), set(frame.name)) == ({0, 1, 2}, {"fc2.weight", "fc2.bias"})


def test_each_optimizer_in_the_backward_has_its_rate_as_it_steps():
    model = mlp()
    each = PerParameter(model)
    with TrainerMon().set_monitor(model, list(each.optimizers.values())):
        for step in range(2):
            for number, optimizer in enumerate(each.optimizers.values()):
                optimizer.param_groups[0]["lr"] = 0.1 + number / 100 + step / 1000
            backward(model)
    for number in range(4):
        expected = {0: 0.1 + number / 100, 1: 0.101 + number / 100}
        assert scalar(trainmon.load(OUTPUT), f"lr_{number}") == pytest.approx(expected)


def test_a_sentinel_step_reads_a_gradient_once_if_its_optimizer_steps_in_the_backward():
    model = mlp()
    each = PerParameter(model)
    with full_steps_at({0}), TrainerMon(SPARSE).set_monitor(model, None):
        for _ in range(3):
            backward(model)
    frame = trainmon.load(OUTPUT)
    assert set(frame[frame.kind == "grad_reduced"].step) == {0}
    assert_gradients(frame, 2, model, each.gradients)


@pytest.mark.parametrize("actions", [[], ["stop"]], ids=["going on", "stopped"])
def test_a_sentinel_step_blames_the_same_block_as_with_a_single_optimizer(actions):
    def message(in_backward):
        torch.manual_seed(0)
        model = three_blocks()
        optimizer = None if in_backward and PerParameter(model) else sgd(model.parameters())
        config = {**SPARSE, "run_name": f"in_backward_{in_backward}", "alert": {"action": actions}}
        monitor = TrainerMon(config)
        with suppress(trainmon.TrainingAnomaly), full_steps_at({0}), monitor.set_monitor(model, optimizer):
            for step in range(3):
                model.c.fault = "backward" if step == 2 else None
                model.zero_grad()
                backward(model)
                if optimizer:
                    optimizer.step()
        return monitor.incidents[0].message

    assert message(True) == message(False)
    assert "It began in the backward of b, or between it and the next layer" in message(True)


@pytest.mark.parametrize(("fault", "updated"), [("forward", set()), ("backward", {"b", "c"})])
def test_a_bundle_says_if_optimizers_in_the_backward_have_run(fault, updated):
    model = three_blocks()
    PerParameter(model)
    with TrainerMon({"alert": {"action": ["capture", "stop"]}}).set_monitor(model, None):
        backward(model)
        before, model.b.fault = copy.deepcopy(model.state_dict()), fault
        with pytest.raises(trainmon.TrainingAnomaly, match=f"It began in the {fault} of b") as raised:
            backward(model)
    bundle = torch.load(raised.value.bundle)
    assert {name[0] for name, weight in bundle["weights"].items() if not weight.equal(before[name])} == updated
    assert [note.partition(" had ")[0] for note in bundle["notes"]] == ["other optimizers"] * bool(updated)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_an_action_reads_a_gradient_at_most_twice_however_many_optimizers_step():
    model = three_blocks()
    each = PerParameter(model, in_backward=False)
    config = {"collect": "activations", "alert": {"action": "stop"}}
    with TrainerMon(config).set_monitor(model, list(each.optimizers.values())):
        backward(model)
        gradients = {id(parameter.grad): parameter.grad for parameter in model.parameters()}
        with mock.patch.object(StatTable, "read_many", autospec=True, side_effect=StatTable.read_many) as reads:
            for optimizer in each.optimizers.values():
                optimizer.step()
    counts = Counter(id(tensor) for call in reads.call_args_list for tensor in call.args[1])
    assert [counts[key] for key in gradients] == [1, 2, 2, 2, 2, 2]


class Fused:
    """Like LOMO, it uses and frees each gradient when the next one arrives, and the last one after the backward."""

    def __init__(self, model):
        self.parameters, self.gradients = list(model.parameters()), {}
        for parameter in self.parameters:
            parameter.register_hook(self.update)

    def update(self, _=None):
        for parameter in (one for one in self.parameters if one.grad is not None):
            self.gradients[parameter], parameter.grad = parameter.grad, None
            parameter.data.add_(self.gradients[parameter], alpha=-0.1)


@at_both_depths
def test_gradients_that_the_loop_frees_within_the_backward(config, caplog):
    model = mlp()
    fused = Fused(model)
    with full_steps_at({0}), TrainerMon(config).set_monitor(model, sgd(model.parameters())) as monitor:
        for _ in range(12):
            backward(model)
            fused.update()
            monitor.step()
    frame = trainmon.load(OUTPUT)
    assert_gradients(frame, 11, model, fused.gradients)
    assert list(scalar(frame, "grad_norm")) == list(range(1, 12))
    assert caplog.text.count("some gradients at step 0") == 1
    assert "param_updated" in set(frame.kind)
    assert "param_origin" not in set(frame.kind)
    assert monitor.incidents == []


def test_gradients_that_a_hook_frees_at_once_are_named_as_not_observed(caplog):
    def update(parameter):
        parameter.data.add_(parameter.grad, alpha=-0.1)
        parameter.grad = None

    model = mlp()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    with TrainerMon().set_monitor(model, None) as monitor:
        for _ in range(3):
            backward(model)
            monitor.step()
    assert caplog.text.count("not observed: grad_unreduced, grad_norm") == 1
    assert scalar(trainmon.load(OUTPUT), "grad_norm") == {}
