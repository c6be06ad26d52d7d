"""What a plain training run records, against tensors kept by plain hooks."""

import dataclasses
import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import trainmon
from tests.support import OUTPUT, reference
from tests.support.harness import Plain, assert_harmless, assert_true, check, keep, scalar, simple_loop, with_adamw
from tests.support.models import mixer_net, mlp, mlp_and_adamw, monitored_run, train_step
from trainmon import TrainerMon
from trainmon.analysis.report import analyse
from trainmon.stats.table import StatTable


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_every_statistic_of_every_kind_with_accumulation_and_clipping(dtype, kernel):
    def loop(model, optimizer, run):
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                run.backward(model(torch.randn(5, 4, dtype=dtype)).square().mean())
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            run.update(optimizer)

    frame = check(with_adamw(lambda: mixer_net().to(dtype)), loop)
    assert set(frame.kind) == {
        *("batch", "actv", "actv_grad", "grad_unreduced", "grad_reduced", "param_origin", "param_updated", "update"),
        *("exp_avg", "exp_avg_sq", "scalars"),
    }
    assert set(frame.dtype) - {None} >= {str(dtype)}


def test_scalars_are_the_loop_s_own_numbers():
    model, optimizer = mlp_and_adamw()
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.5})
    losses, norms = {}, {}
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(3):
            optimizer.zero_grad()
            parts = [model(torch.randn(5, 4)).square().mean() for _ in range(2)]
            for part in parts:
                monitor.log(loss=part)
                part.backward()
            norms[step] = nn.utils.clip_grad_norm_(model.parameters(), 1e-3).item()
            optimizer.step()
            monitor.log(after=step * 10)
            losses[step] = sum(parts).item() / 2
    frame = trainmon.load(OUTPUT)
    assert scalar(frame, "loss") == pytest.approx(losses, rel=1e-6)
    assert scalar(frame, "grad_norm") == pytest.approx(norms, rel=1e-5)
    assert scalar(frame, "after") == {0: 0, 1: 10, 2: 20}
    assert (scalar(frame, "lr_0")[2], scalar(frame, "lr_1")[2], scalar(frame, "skipped")[2]) == (1e-2, 0.5, 0)
    assert scalar(frame, "wall_time")[2] == pytest.approx(OUTPUT.stat().st_mtime, abs=600)


def conv_net(inplace):
    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace)]

    return nn.Sequential(*block(3, 6), nn.MaxPool2d(2), *block(6, 4), nn.Dropout(0.2), nn.Flatten(), nn.Linear(64, 3))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_conv_net_with_batch_norm_and_in_place_relu(layout):
    builds = [with_adamw(lambda inplace=inplace: conv_net(inplace).to(memory_format=layout)) for inplace in (1, 0)]
    check(builds[0], simple_loop(shape=(4, 3, 8, 8), micro_steps=2), twin=builds[1])


class LinearThen(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.first, self.linear, self.then = nn.Linear(4, 4), nn.Linear(4, 4), then

    def forward(self, x):
        x = self.first(x)
        return self.then(self.linear(x), x)


@pytest.mark.parametrize(
    ("in_place", "twin"),
    [(lambda y, x: y.relu_(), lambda y, x: y.relu()), (torch.Tensor.add_, torch.add), (torch.Tensor.mul_, torch.mul)],
    ids=["relu_", "add_", "mul_"],
)
def test_linear_on_3d_input_keeps_its_output_gradient_after_an_in_place_op(in_place, twin):
    builds = [with_adamw(partial(LinearThen, then)) for then in (in_place, twin)]
    frame = check(builds[0], simple_loop(shape=(2, 3, 4)), twin=builds[1])
    assert len(frame.query("kind == 'actv_grad' and name == 'linear.output'")) == 3


def test_a_view_of_a_module_s_input_keeps_its_gradient_after_an_in_place_module():
    def net(inplace):
        return nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (2, 3)), nn.ReLU(inplace), nn.Linear(3, 1))

    check(with_adamw(partial(net, True)), simple_loop(), twin=with_adamw(partial(net, False)))


@pytest.mark.slow
def test_distilgpt2_on_real_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from trainmon.demo.data import manual_text

    text = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(manual_text()[:3000], return_tensors="pt")
    batches = text["input_ids"][0, : 2 * 2 * 24].view(2, 2, 24)
    losses = {}

    def build():
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        return model, torch.optim.AdamW(model.parameters(), lr=1e-4)

    def loop(model, optimizer, run):
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            loss = model(input_ids=batch, labels=batch).loss
            run.backward(loss)
            run.update(optimizer)
            losses[step] = loss.item()

    frame = assert_harmless(build, loop)
    # The last step of one block and the tied embedding is enough, and keeps this quick.
    kept = keep(build, loop, ("transformer.h.3", "transformer.wte", "lm_head"))
    assert_true(frame, {key: kept[key] for key in kept if key[2]}, is_complete=False)
    assert scalar(frame, "loss") == pytest.approx(losses, rel=1e-7)
    assert {".input_input_ids", ".output_logits", ".output_loss"} <= set(frame.name)
    assert frame.query("kind == 'grad_reduced'").name.nunique() == len(list(build()[0].parameters()))
    assert analyse(OUTPUT).incidents == []


def test_an_unchanged_tensor_is_read_once_and_a_changed_one_again(monkeypatch):
    reads, read = [], StatTable.read
    monkeypatch.setattr(StatTable, "read", lambda table, tensor, *rest: reads.append(1) or read(table, tensor, *rest))
    for inplace in (False, True):
        reads.clear()
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace), nn.Linear(8, 2))
        with TrainerMon({"collect": "activations"}).set_monitor(model, None) as monitor:
            model(torch.randn(3, 4)).sum().backward()
            monitor.step()
            assert (len(reads), len(monitor.latest().query("kind == 'actv'"))) == (
                5,
                8,
            )  # The fifth read is of the loss.


@dataclasses.dataclass
class Result:
    hidden: torch.Tensor
    extra: dict
    note: str = ""


class Nested(nn.Linear):
    def forward(self, x, pair, flag=True, mask=None):
        y = super().forward(x)
        return Result(y, {"a.b": y * 2, "none": None, "list": [y * 3]})


def test_tuples_dicts_and_dataclasses_are_looked_into():
    model, x = Nested(4, 2), torch.randn(3, 4)
    with TrainerMon().set_monitor(model, None) as monitor:
        result = model(x, (None, x + 1), mask=x > 0)
        (result.hidden + result.extra["a.b"]).sum().backward()
        monitor.step()
    rows = monitor.latest().set_index(["kind", "name"])
    expected = {
        ".input_0": x,
        ".input_1_1": x + 1,
        ".input_mask": x > 0,
        ".output_hidden": result.hidden,
        ".output_extra_a_b": result.hidden * 2,
        ".output_extra_list_0": result.hidden * 3,
    }
    assert list(rows.loc["actv"].index) == list(expected)
    for name, tensor in expected.items():
        reference.assert_statistics(rows.loc["actv", name].to_dict(), tensor, name)
    assert rows.loc["actv_grad"]["mean"].to_dict() == {".output_extra_a_b": 1, ".output_hidden": 3}


def test_seq_is_the_order_of_execution():
    monitored_run(steps=1)
    frame = trainmon.load(OUTPUT).query("kind != 'scalars'").sort_values("seq")
    assert list(frame.query("kind == 'actv'").name) == [
        *(".input", "fc1.input", "fc1.output", "act.input", "act.output", "fc2.input", "fc2.output", ".output")
    ]
    assert list(frame.query("kind == 'actv_grad'").name) == [
        *(".output", "fc2.output", "fc2.input", "act.output", "act.input", "fc1.output")
    ]
    assert list(frame.query("kind == 'grad_unreduced'").name.str[:3]) == ["fc2", "fc2", "fc1", "fc1"]
    assert list(dict.fromkeys(frame.kind))[:5] == ["batch", "actv", "actv_grad", "grad_unreduced", "param_origin"]
    assert frame.seq.is_unique


def test_weights_carry_the_checksum_of_their_bits():
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer):
        before = reference.checksum(model.fc1.weight)
        train_step(model, optimizer)
    found = trainmon.load(OUTPUT, names="fc1.weight").set_index("kind").checksum
    assert (found["param_origin"], found["param_updated"]) == (before, reference.checksum(model.fc1.weight))


@pytest.mark.parametrize("hint", [None, 1, 2, 7])
def test_a_wrong_accumulation_hint_changes_nothing(hint):
    loop = simple_loop(micro_steps=3, clip=1e-3)
    torch.manual_seed(0)
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer, grad_acc_steps=hint):
        loop(model, optimizer, Plain())
    assert_true(trainmon.load(OUTPUT), keep(mlp_and_adamw, loop))


def test_a_list_of_models_is_virtual_stages_and_a_dict_gives_prefixes():
    first, second = nn.Linear(4, 4), nn.Linear(4, 2)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1)
    staged = TrainerMon({"format": "api"}).set_monitor([first, second], optimizer)
    named = TrainerMon({"format": "api"}).set_monitor({"G": first, "D": second}, optimizer)
    with staged, named:
        train_step(nn.Sequential(first, second), optimizer)
    rows = staged.latest().query("kind == 'grad_reduced' and name == 'bias'")
    assert dict(zip(rows.vpp_stage, rows["shape"], strict=True)) == {0: "[4]", 1: "[2]"}
    assert {"G.weight", "D.bias", "G.input", "D.output"} <= set(named.latest().name)


def test_no_activation_is_kept_alive():
    model, optimizer = mlp_and_adamw()
    seen = []
    model.act.register_forward_hook(lambda module, args, output: seen.extend(map(weakref.ref, (*args, output))))
    gc.disable()
    try:
        with TrainerMon().set_monitor(model, optimizer):
            train_step(model, optimizer)
            model(torch.randn(3, 4))
            assert [tensor() for tensor in seen] == [None] * 4
    finally:
        gc.enable()


def test_what_a_user_s_later_hook_returns_is_the_output():
    model = mlp()
    with TrainerMon().set_monitor(model, None) as monitor:
        model.act.register_forward_hook(lambda module, args, output: output * 0 + 7)
        model(torch.randn(3, 4)).sum().backward()
        monitor.step()
    assert monitor.latest().query("kind == 'actv' and name == 'act.output'")["min"].item() == 7


@pytest.mark.parametrize("entry", ["the root", "inner modules"])
def test_a_step_that_is_not_observed_has_hooks_only_where_a_forward_begins(entry):
    model = nn.Sequential(nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    hooked = []
    with TrainerMon({"step_interval": 3}).set_monitor(model, optimizer) as monitor:
        for step in range(4):
            modules = {name for name, module in model.named_modules() if module._forward_hooks}
            hooked.append((modules, sum(len(weight._post_accumulate_grad_hooks) for weight in model.parameters())))
            x = torch.randn(3, 4)
            loss = (model(x) if entry == "the root" else model[0][1](model[0][0](x))).sum()
            monitor.log(mark=step)
            loss.backward()
            optimizer.step()
    entries = {"", "0"} if entry == "the root" else {"", "0", "0.0", "0.1"}
    everywhere = {name for name, _ in model.named_modules()}, 4
    assert hooked == [everywhere, (entries, 0), (entries, 0), everywhere]
    frame = trainmon.load(OUTPUT)
    assert scalar(frame, "mark") == {step: step for step in range(4)}
    first, last = (frame[frame.step == step][["kind", "name"]].to_numpy().tolist() for step in (0, 3))
    assert first == last


@pytest.mark.parametrize("start_step", [0, 1])
def test_a_step_that_is_not_observed_may_begin_at_a_module_of_its_own(start_step):
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2)])})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with TrainerMon({"step_interval": 2, "start_step": start_step}).set_monitor(model, optimizer) as monitor:
        for step in range(4):
            loss = model["blocks"][step % 2](torch.randn(3, 4)).sum()
            monitor.log(mark=step)
            loss.backward()
            optimizer.step()
    assert scalar(trainmon.load(OUTPUT), "mark") == {step: step for step in range(start_step, 4)}


def test_a_monitor_that_attaches_while_another_rests_leaves_its_hooks_alone():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    resting, other = TrainerMon({"format": "api", "start_step": 2}), TrainerMon({"format": "api"})
    with resting.set_monitor(model, optimizer), other:
        for step in range(3):
            if step == 1:
                assert not model[0][0]._forward_hooks
                other.set_monitor(model, optimizer)
            model(torch.randn(3, 4)).sum().backward()
            optimizer.step()
        for monitor in (resting, other):
            assert set(monitor.latest().query("name in ('0.0.output', '0.0.bias')").kind) >= {"actv", "grad_unreduced"}
