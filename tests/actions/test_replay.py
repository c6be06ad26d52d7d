"""A captured step, rerun on a fresh model."""

import copy
import dataclasses
import math
import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional

import trainmon
from tests.support import DATA


class Middle(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net(function):
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), Middle(function), nn.Linear(8, 3))


def loss_fn(output, labels):
    return functional.cross_entropy(output, labels)


def captured(function, spoil=lambda model, x, labels: None, autocast=False):
    """The bundle of the first bad step."""
    torch.manual_seed(0)
    model = net(function)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monitor = trainmon.TrainerMon({"alert": {"action": ["capture", "stop"]}}).set_monitor(model, optimizer)
    with monitor, pytest.raises(trainmon.TrainingAnomaly) as raised:
        for _ in range(200):
            x, labels = torch.randn(1, 4), torch.randint(3, (1,))
            spoil(model, x, labels)
            monitor.keep(labels=labels)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16, autocast):
                loss = loss_fn(model(x), labels)
            loss.backward()
            monitor.log(loss=loss)
            optimizer.step()
    return raised.value.bundle


def divide_by_what_dropout_left(x):
    harmless = torch.where(x > 0, x.detach().log(), 0)
    return harmless + x / x.abs()


def root_at_zero(x):
    y = x + 1 - 1
    return y.abs().sqrt()


def softmax_of_nothing(x):
    return x.masked_fill(x > -100, -math.inf).softmax(-1)


def exponent_in_place(x):
    return (x + 100).exp_()


@pytest.mark.parametrize(
    ("function", "phase", "operator", "line"),
    [
        (divide_by_what_dropout_left, "forward", "aten.div.Tensor", "x / x.abs()"),
        (root_at_zero, "backward", "aten.div.Tensor", "y.abs().sqrt()"),
        (softmax_of_nothing, "forward", "aten._softmax.default", ".softmax(-1)"),
        (exponent_in_place, "forward", "aten.exp_.default", ".exp_()"),
    ],
)
def test_the_first_harmful_operator_is_named_with_its_line_and_inputs(function, phase, operator, line):
    bundle = captured(function)
    model = net(function).eval()
    state = torch.get_rng_state()
    result = trainmon.replay(bundle, model, loss_fn)
    assert (result.phase, result.operator, result.module, result.is_clean) == (phase, operator, "2", False)
    assert result.source.startswith(__file__) and result.source.endswith(line)
    assert (result.source in str(result), f"in {function.__name__}" in result.stack) == (True, True)
    assert torch.equal(torch.get_rng_state(), state)
    saved = torch.load(result.inputs_path, weights_only=True)
    assert result.inputs[0]["nans"] == 0
    packet, overload = operator.split(".")[1:]
    assert not getattr(getattr(torch.ops.aten, packet), overload)(*saved["args"], **saved["kwargs"]).isfinite().all()
    assert [line.split("ms")[1].split()[0] for line in result.trace.splitlines()] == [
        "(model):",
        "0:",
        "1:",
        "2:",
        "3:",
    ]


@pytest.mark.parametrize(
    ("spoil", "phase", "operator", "module"),
    [
        (lambda model, x, labels: x.fill_(math.nan), "batch", "['args'][0]", None),
        (lambda model, x, labels: model[3].bias.data.fill_(math.inf), "weights", "3.bias", None),
        (lambda model, x, labels: labels.fill_(-100), "forward", "aten.nll_loss_forward.default", None),
        (lambda model, x, labels: x.mul_(1e6), "forward", "aten._to_copy.default", "0"),
    ],
)
def test_a_bad_batch_weight_loss_or_cast_is_told_as_such(spoil, phase, operator, module):
    result = trainmon.replay(captured(torch.relu, spoil, autocast=True), net(torch.relu), loss_fn)
    assert (result.phase, result.operator, result.module) == (phase, operator, module)


def test_a_step_that_is_clean_this_time_says_so():
    bundle = captured(lambda x: x * math.nan)
    result = trainmon.replay(bundle, net(torch.relu), loss_fn)
    assert (result.is_clean, "points at hardware" in str(result)) == (True, True)
    assert "only the forward ran" in str(trainmon.replay(bundle, net(torch.relu)))


def test_a_wrong_file_or_model_is_refused():
    bundle = captured(softmax_of_nothing)
    with pytest.raises(trainmon.InputError, match=r"has 0\.weight of shape"):
        trainmon.replay(bundle, nn.Sequential(nn.Linear(2, 2)))
    for content in (b"", b"text", bundle.read_bytes()[:-40]):
        bundle.write_bytes(content)
        with pytest.raises(trainmon.InputError, match="is not a bundle"):
            trainmon.replay(bundle, net(torch.relu))
    with pytest.raises(trainmon.InputError, match="No such file"):
        trainmon.replay("absent.pt", net(torch.relu))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_reentrant_checkpoint_keeps_the_source_line(device):
    def function(x):
        return torch.utils.checkpoint.checkpoint(root_at_zero, x, use_reentrant=True)

    with torch.device(device):
        assert trainmon.replay(captured(function), net(function), loss_fn).source.endswith("y.abs().sqrt()")


def test_a_replay_on_another_type_of_device_says_that_it_may_differ():
    content = torch.load(bundle := captured(root_at_zero))
    content["calls"][0]["rng"]["cuda"] = torch.zeros(16, dtype=torch.uint8)
    torch.save(content, bundle)
    (note,) = trainmon.replay(bundle, net(root_at_zero), loss_fn).notes
    assert note.startswith("the step ran on cuda, and this model is on cpu")


def test_a_loss_may_take_the_kept_values_in_order_or_not_at_all():
    bundle = captured(root_at_zero)
    for function in (nn.CrossEntropyLoss(), lambda output, y: loss_fn(output, y), lambda output: output.sum()):
        assert trainmon.replay(bundle, net(root_at_zero), function).phase == "backward"
    with pytest.raises(trainmon.InputError, match=r"what keep\(\) was given: \['labels'\]"):
        trainmon.replay(bundle, net(root_at_zero), lambda output, labels, weights: 0)
    with pytest.raises(trainmon.InputError, match="needs a bundle's path"):
        trainmon.replay(None, net(root_at_zero))


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


def test_a_dataclass_batch_replays_and_a_fault_after_the_backward_is_not_put_down_to_hardware():
    def make():
        return nn.Sequential(Middle(lambda batch: batch.x), nn.Linear(4, 1), Middle(torch.sum))

    model = make()
    optimizer = torch.optim.SGD(model.parameters())
    monitor = trainmon.TrainerMon({"alert": {"action": ["capture", "stop"]}}).set_monitor(model, optimizer)
    with monitor, pytest.raises(trainmon.TrainingAnomaly) as raised:
        model(Batch(torch.ones(2, 4))).backward()
        model[1].weight.grad /= 0
        optimizer.step()
    result = trainmon.replay(raised.value.bundle, make().append(nn.PReLU()))
    assert (result.is_clean, "hardware" in str(result), len(result.notes)) == (True, False, 2)
    assert ("such as 3.weight" in result.notes[0], "between this rank's backward" in result.notes[1]) == (True, True)


def test_a_replay_on_the_model_in_training_leaves_it_and_its_record_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Middle(torch.sum))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainmon.TrainerMon({"alert": {"action": ["capture", "stop"]}}).set_monitor(model, optimizer) as monitor:

        def train(batch):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()

        with pytest.raises(trainmon.TrainingAnomaly) as raised:
            train(torch.full((2, 4), math.nan))
        model[1].reset_running_stats()
        train(torch.randn(2, 4))
        model[0].eval()
        before = copy.deepcopy([model.state_dict(), [parameter.grad for parameter in model.parameters()]])
        assert trainmon.replay(raised.value.bundle, model).phase == "batch"
        after = [model.state_dict(), [parameter.grad for parameter in model.parameters()]]
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert not model[0].training
        train(torch.randn(2, 4))
    assert (monitor.incidents[0].last_step, set(monitor.latest().micro_step.dropna())) == (0, {0})


def test_a_stored_bundle_of_version_1_replays():
    bundle = shutil.copy(DATA / "bundle_1.pt", "bundle.pt")
    result = trainmon.replay(bundle, net(divide_by_what_dropout_left), loss_fn)
    assert (result.operator, result.module, result.notes) == ("aten.div.Tensor", "2", [])
