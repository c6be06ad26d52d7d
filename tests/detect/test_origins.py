"""Faults in real trainings, and where they are said to begin."""

import logging
import math
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import OUTPUT
from tests.support.depths import SPARSE, full_steps_at
from tests.support.models import Faulty, Spoil, fault_at, mixer_net, mlp_and_adamw, monitored_run, train_step, with_nan
from trainmon import TrainerMon
from trainmon.analysis.report import analyse


def the_incident(monitor):
    """The one incident, which the live run, its journal and its CSV files agree on."""
    (incident,) = monitor.incidents
    assert analyse(OUTPUT).to_dict()["incidents"] == [incident.to_dict()]
    (rescanned,) = analyse(OUTPUT, rescan=True).incidents
    for field in ("id", "module", "candidates", "message", "count", "last_step"):
        assert getattr(rescanned, field) == getattr(incident, field)
    return incident


@pytest.mark.parametrize(
    ("module", "fault", "kind", "name", "blamed"),
    [
        ("first", "forward", "actv", "first.output", "first"),
        ("mixer.v", "forward", "actv", "mixer.v.output", "mixer.v"),
        ("mixer", "forward", "actv", "mixer.out.input", "mixer"),
        ("last", "backward", "actv_grad", "last.input", "last"),
        ("mixer.out", "backward", "actv_grad", "mixer.out.input", "mixer.out"),
        ("mixer.q", "backward", "actv_grad", "mixer.q.input", "mixer.q"),
        ("mixer.k", "backward", "actv_grad", "mixer.k.input", "mixer.k"),
        ("mixer.v", "backward", "actv_grad", "mixer.v.input", "mixer.v"),
        ("mixer", "between", "actv_grad", "mixer.input", "mixer"),
        ("mixer", "residual", "actv_grad", "mixer.input", "mixer"),
        ("mixer", "shared", "actv_grad", "mixer.input", "mixer"),
    ],
)
def test_the_module_that_made_the_nan_is_named(module, fault, kind, name, blamed):
    incident = the_incident(monitored_run(None, 5, fault_at(2, module, fault), mixer_net))
    assert (incident.step, incident.kind, incident.name, incident.module) == (2, kind, name, blamed)
    assert (incident.rule, incident.severity, incident.last_step, incident.candidates) == (
        "non_finite",
        "critical",
        4,
        [],
    )
    assert {"grad_reduced", "param_updated"} <= {link["kind"] for link in incident.chain}


def test_modules_that_share_an_input_are_candidates_when_their_parts_were_not_read():
    monitored_run(None, 3, fault_at(2, "mixer.k", "backward"), mixer_net)
    next(OUTPUT.glob("*/actv_grad_part_*.csv")).unlink()
    (incident,) = analyse(OUTPUT, rescan=True).incidents
    assert sorted(incident.candidates) == ["mixer.k.input", "mixer.q.input", "mixer.v.input"]
    assert incident.module is None


@pytest.mark.parametrize(
    ("fault", "kind", "name", "advice"),
    [
        ("batch", "actv", ".input", "batch"),
        ("loss", "scalars", "loss", "loss function"),
        ("loss backward", "actv_grad", ".output", "root"),
        ("gradient", "grad_reduced", "fc2.bias", "clipping"),
        ("weight", "param_origin", "fc2.bias", "checkpoint"),
        ("state", "exp_avg", "fc2.bias", "eps"),
    ],
)
def test_faults_outside_modules_in_the_first_of_two_micro_steps(fault, kind, name, advice):
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        train_step(model, optimizer)
        optimizer.zero_grad()
        model.fc2.bias.data[0] *= math.inf if fault == "weight" else 1
        for now in (fault, None):
            output = model(with_nan(torch.ones(3, 4)) if now == "batch" else torch.ones(3, 4))
            loss = (Spoil.apply(output) if now == "loss backward" else output).sum() * (
                math.nan if now == "loss" else 1
            )
            monitor.log(loss=loss)
            loss.backward()
        model.fc2.bias.grad[0] *= math.nan if fault == "gradient" else 1
        optimizer.state[model.fc2.bias]["exp_avg"][0] *= math.nan if fault == "state" else 1
        optimizer.step()
    incident = the_incident(monitor)
    assert (incident.step, incident.kind, incident.name) == (1, kind, name)
    assert advice in incident.advice


def test_an_earlier_micro_step_s_backward_outranks_a_later_one_s_forward():
    model = mixer_net()
    with TrainerMon().set_monitor(model, None) as monitor:
        for last, first in ((None, None), ("backward", None), (None, "forward")):
            model.last.fault, model.first.fault = last, first
            model(torch.randn(3, 4)).sum().backward()
    incident = the_incident(monitor)
    assert (incident.micro_step, incident.name) == (1, "last.input")


def test_a_spike_is_found_although_clipping_hides_it_from_the_optimizer():
    model, optimizer = mlp_and_adamw()

    @optimizer.register_step_pre_hook
    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    with TrainerMon("light").set_monitor(model, optimizer) as monitor:
        for step in range(40):
            train_step(model, optimizer, 100 if step == 30 else 1)
    incident = the_incident(monitor)
    assert (incident.rule, incident.step, incident.kind, incident.last_step) == ("spike", 30, "scalars", 30)
    assert {link["kind"] for link in incident.chain} == {"scalars", "grad_unreduced"}


@pytest.mark.parametrize("config", [None, {"collect": ["micro_gradients"]}, SPARSE], ids=["full", "micro", "sentinel"])
def test_a_norm_that_jumps_with_no_single_gradient_is_put_down_to_the_backward(config):
    model = nn.ParameterList([torch.ones(()) for _ in range(3)])
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with full_steps_at({0}), TrainerMon(config).set_monitor(model, optimizer) as monitor:
        for step in range(50):
            # The weights take turns to have the large gradient, so only their total is steady.
            sizes = torch.tensor([1, 1e-2, 1e-4]).roll(step) * (20 if step == 40 else 1)
            optimizer.zero_grad()
            for _ in range(2):
                (
                    sum(size * (weight - weight.detach()) for size, weight in zip(sizes, model, strict=True)) + 1
                ).backward()
            optimizer.step()
    (incident,) = [one for one in monitor.incidents if one.rule == "spike"]
    assert (incident.step, incident.name) == (40, "grad_norm")
    assert "backward made it. The largest gradient is that of 1, with a norm of 40." in incident.message
    assert "clip" in incident.advice


@pytest.mark.parametrize(
    ("late", "place"), [(1, "This rank's backward made it"), (1000, "between this rank's backward")]
)
def test_a_reduced_gradient_that_jumps_alone_is_put_after_the_backward_only_if_it_has_changed_since(late, place):
    model = nn.ParameterList([torch.ones(())])
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    config = {**SPARSE, "alert": {"rules": ["spike"]}}
    with full_steps_at(range(0, 62, 2)), TrainerMon(config).set_monitor(model, optimizer) as monitor:
        for step in range(62):
            # Large gradients are usual in the sentinel steps, which have no reduced ones.
            optimizer.zero_grad()
            ((model[0] - model[0].detach()) * (1000 // late if step % 2 or step == 60 else 1) + 1).backward()
            model[0].grad *= late if step == 60 else 1
            optimizer.step()
    (incident,) = monitor.incidents
    assert (incident.step, incident.kind) == (60, "grad_reduced")
    assert place in incident.message


def test_a_nan_in_the_gradient_of_a_weight_that_is_no_target_is_not_put_after_the_backward():
    model, optimizer = mlp_and_adamw()
    with TrainerMon({"targets": ["fc2"]}).set_monitor(model, optimizer) as monitor:
        train_step(model, optimizer)
        model.fc1.weight.register_hook(with_nan)
        train_step(model, optimizer)
    incident = the_incident(monitor)
    assert (incident.step, incident.name) == (1, "grad_norm")
    assert "from a weight that is no target" in incident.message
    assert "without `targets`" in incident.advice


def test_the_console_and_callbacks_get_one_message_per_incident(caplog):
    model = mixer_net()
    optimizer = torch.optim.AdamW(model.parameters())
    calls = []
    config = {"alert": {"rules": ["non_finite", "AnomalyNan", "spike"]}}
    with TrainerMon(config).set_monitor(model, optimizer) as monitor:
        monitor.on_incident(lambda incident: calls.append((incident.id, threading.current_thread())))
        for step in range(30):
            fault_at(25, "mixer.k", "forward")(step, model)
            train_step(model, optimizer)
            if step == 25:
                monitor.flush()
                assert len(calls) == 1
    assert calls == [(monitor.incidents[0].id, threading.current_thread())]
    (message,) = [record for record in caplog.records if record.name == "trainmon"]
    assert message.levelno == logging.ERROR
    assert (
        "step 25, rank 0: mixer.k.output has 1 NaN value. It began in the forward of mixer.k." in message.getMessage()
    )


def test_a_healthy_run_is_silent(caplog):
    # The targets are noise, so the loss cannot fall.
    assert monitored_run({"alert": {"mute": "not_learning"}}, 150, make_model=mixer_net).incidents == []
    # The default config is dear for so small a model, and says so.
    assert [one.getMessage() for one in caplog.records if 'TrainerMon("auto")' not in one.getMessage()] == []


def test_a_generator_is_blamed_although_only_a_later_backward_reaches_it():
    generator, critic = Faulty(4, 4), nn.Linear(4, 1)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (critic, generator)]
    generator.fault = "forward"
    with TrainerMon().set_monitor({"G": generator, "D": critic}, optimizers) as monitor:
        critic(torch.randn(3, 4)).sum().backward()
        fake = generator(torch.randn(3, 4))
        critic(fake.detach()).sum().backward()
        optimizers[0].step()
        critic(fake).sum().backward()
        optimizers[1].step()
    assert the_incident(monitor).name == "G.output"


def test_a_causal_mask_is_not_blamed_for_a_fault_in_the_first_observed_step():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.last = nn.TransformerEncoderLayer(4, 2, 8), Faulty(4, 2)

        def forward(self, x):
            return self.last(self.layer(x, nn.Transformer.generate_square_subsequent_mask(len(x))))

    monitor = monitored_run({"start_step": 2}, 3, fault_at(2, "last", "forward"), Net)
    assert monitor.latest().query("name == 'layer.input_1'").infs.item() > 0
    assert the_incident(monitor).name == "last.output"
    monitored_run({"start_step": 2, "ops": "norm", "output_dir": "norm"}, 3, fault_at(2, "last", "forward"), Net)
    assert [one.name for one in analyse(Path("norm"), rescan=True).incidents] == ["last.output"]


def test_a_lasting_logged_nan_or_infinity_hides_no_later_fault():
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(8):
            train_step(model, optimizer, batch=with_nan(torch.ones(3, 4)) if step == 4 else None)
            monitor.log(best=math.inf, accuracy=math.nan)
    for incidents in (monitor.incidents, analyse(OUTPUT).incidents, analyse(OUTPUT, rescan=True).incidents):
        assert [(incident.name, incident.step) for incident in incidents] == [("accuracy", 0), (".input", 4)]


def test_a_short_last_batch_is_no_spike():
    torch.manual_seed(0)
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(1, 121):
            monitor.log(loss=train_step(model, optimizer, batch=torch.randn(64 if step % 40 else 2, 4)))
    assert monitor.incidents == []


def test_a_nan_that_outlasts_the_loss_scale_is_reported():
    model = mixer_net()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", init_scale=8)
    model.last.fault = "backward"
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for _ in range(6):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(2, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    (incident,) = monitor.incidents
    assert (incident.rule, incident.severity, incident.step, incident.last_step) == ("loss_scale", "critical", 0, 5)
    assert [incident.chain[-1][key] for key in ("rule", "step", "name")] == ["non_finite", 3, "last.input"]


@pytest.mark.parametrize(
    ("config", "fault", "said", "advice"),
    [
        ("light", "forward", "What led up to it was not observed", "default `collect`"),
        ("light", "backward", "What led up to it was not observed", "default `collect`"),
        ({"step_interval": 4}, "forward", "This step's tensors were not observed", "step_interval"),
        ({"step_interval": 4, "alert": {"mute": {"name": "loss"}}}, "forward", "after step 0, the last", "no later"),
        ({"alert": {"mute": "mixer.v"}}, "forward", "came from mixer.v.output, which is muted", "Take the mute off"),
        ({"alert": {"mute": "mixer.v"}}, "backward", "mixer.v.input, which is muted", "Take the mute off"),
    ],
)
def test_nothing_is_blamed_for_what_began_out_of_sight(config, fault, said, advice):
    incident = the_incident(monitored_run(config, 5, fault_at(2, "mixer.v", fault), mixer_net))
    assert (incident.module, said in incident.message, advice in incident.advice) == (None, True, True)


def test_rules_that_were_muted_or_had_no_rows_are_not_listed_as_checked():
    monitored_run({"collect": "gradients", "alert": {"mute": "spike"}})
    assert analyse(OUTPUT).rules & {"spike", "dead_units", "update_ratio", "vanishing"} == {"vanishing"}


def test_a_loop_that_never_steps_is_told_so():
    model, optimizer = mlp_and_adamw()
    with TrainerMon().set_monitor(model, optimizer):
        for _ in range(3):
            model(torch.ones(2, 4)).sum().backward()
    assert ["none came in 3 backward passes" in entry["reason"] for entry in analyse(OUTPUT).not_observed] == [True]


class WithLoss(nn.Module):
    """It returns its loss, as a Hugging Face model does. The gradients within are a millionth of the loss's own."""

    def __init__(self):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)

    def forward(self, x):
        return self.last(self.act(self.first(x))).sub(1).square().mean() * 1e-5


def test_a_spike_in_the_backward_is_placed_although_the_model_returns_its_loss():
    torch.manual_seed(0)
    model, factor = WithLoss(), [1]
    model.act.register_forward_hook(lambda _, args, output: output.detach() + (output - output.detach()) * factor[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(30):
            factor[0] = 1e4 if step == 25 else 1
            optimizer.zero_grad()
            model(torch.randn(64, 4)).backward()
            optimizer.step()
    incident = the_incident(monitor)
    assert (incident.rule, incident.step, incident.name, incident.module) == ("spike", 25, "act.input", "act")


class Seq2Seq(nn.Module):
    """It returns its encoder's output too, which `readers` layers have taken."""

    def __init__(self, readers):
        super().__init__()
        self.encoder, self.readers = nn.Linear(4, 8), nn.ModuleList(Faulty(8, 2) for _ in range(readers))

    def forward(self, x):
        hidden = self.encoder(x)
        return {"logits": sum(reader(hidden) for reader in self.readers), "hidden": hidden}


@pytest.mark.parametrize("readers", [1, 2])
@pytest.mark.parametrize(
    ("is_in_loss", "name", "module"), [(False, "readers.0.input", "readers.0"), (True, ".output_hidden", None)]
)
def test_a_hidden_state_that_the_model_returns_is_followed_to_its_faulty_use(readers, is_in_loss, name, module):
    model = Seq2Seq(readers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(3):
            model.readers[0].fault = "backward" if step == 2 and not is_in_loss else None
            optimizer.zero_grad()
            logits, hidden = model(torch.randn(16, 4)).values()
            hidden = Spoil.apply(hidden) if step == 2 and is_in_loss else hidden
            (logits.square().mean() + hidden.square().mean()).backward()
            optimizer.step()
    incident = the_incident(monitor)
    assert (incident.step, incident.name, incident.module, incident.candidates) == (2, name, module, [])
    assert ("beyond the model's output" in incident.message) == is_in_loss

    next(OUTPUT.glob("*/actv_grad_part_*.csv")).unlink()
    (incident,) = analyse(OUTPUT, rescan=True).incidents
    assert sorted(incident.candidates) == [".output_hidden", *(f"readers.{one}.input" for one in range(readers))]


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("module", ["mixer.k", "mixer.out", "last"])
def test_the_module_is_named_within_a_checkpoint_around_several_modules(module, use_reentrant):
    def make_model():
        def rest(x):
            return model.last(model.mixer(model.norm(x)))

        model = mixer_net()
        model.norm = nn.LayerNorm(8)
        model.forward = lambda x: checkpoint(rest, model.first(x), use_reentrant=use_reentrant)
        return model

    incident = the_incident(monitored_run(None, 3, fault_at(2, module, "backward"), make_model))
    assert (incident.name, incident.module, incident.candidates) == (f"{module}.input", module, [])


@pytest.mark.parametrize(("config", "module"), [({}, "mixer.v"), (SPARSE, "mixer")], ids=["full", "sentinel"])
def test_a_nan_that_an_evaluation_shows_first_is_named_by_the_forward_that_has_it_too(config, module):
    def before_step(step, model):
        fault_at(2, "mixer.v", "forward")(step, model)
        with torch.no_grad():
            model(torch.randn(16, 4))

    with full_steps_at({0}):
        incident = the_incident(monitored_run(config, 3, before_step, mixer_net))
    assert (incident.step, incident.kind, incident.module) == (2, "actv", module)


@pytest.mark.parametrize("gives", ["the targets", "the input"])
def test_a_nan_that_training_takes_from_a_call_without_grad_begins_there(gives):
    models = {"teacher": Faulty(4, 4), "student": nn.Sequential(nn.Linear(4, 4), nn.Tanh())}
    optimizer = torch.optim.SGD(models["student"].parameters(), lr=0.01)
    with TrainerMon().set_monitor(models, optimizer) as monitor:
        for step in range(3):
            models["teacher"].fault, batch = "forward" if step == 2 else None, torch.randn(16, 4)
            with torch.no_grad():
                result = models["teacher"](batch)
            x, y = (batch, result) if gives == "the targets" else (result, batch)
            optimizer.zero_grad()
            (models["student"](x) - y).square().mean().backward()
            optimizer.step()
    incident = the_incident(monitor)
    assert (incident.step, incident.kind, incident.name) == (2, "evaluation", "teacher.output")
    assert "a teacher's" in incident.advice
