"""A fault that strikes in a sentinel step is named to its block, live and in a rescan."""

import pytest
import torch
from torch import nn

import trainmon
from tests.support import OUTPUT
from tests.support.depths import SPARSE, full_steps, full_steps_at
from tests.support.loops import Apply, Loop, at, classifier
from tests.support.models import Faulty, fault_at, monitored_run, train_step
from trainmon.analysis.report import analyse


def blocks():
    parts = (nn.Sequential(nn.Linear(8, 8), Faulty(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(3))
    return nn.Sequential(nn.Linear(4, 8), *parts, nn.Linear(8, 2))


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_nan_in_a_sentinel_step_is_named_to_its_block_and_full_steps_follow(fault):
    monitors, spoil = [], fault_at(40, "2.1", fault)

    def before_step(step, model):
        spoil(step, model)
        monitors[0].flush()

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        enter = trainmon.TrainerMon.__enter__
        patch.setattr(trainmon.TrainerMon, "__enter__", lambda self: monitors.append(self) or enter(self))
        monitored_run(SPARSE, 46, before_step, blocks)
    for rescan in (False, True):
        (incident,) = analyse(OUTPUT, rescan=rescan).incidents
        assert (incident.rule, incident.step, incident.module) == ("non_finite", 40, "2")
        assert f"the {fault} of 2" in incident.message
        assert "sentinel step" in incident.message
        assert ("an earlier update may have spoilt" in incident.message) == (fault == "forward")
    assert full_steps(trainmon.load(OUTPUT)) == [*range(32), *range(42, 46)]


@pytest.mark.parametrize("block", [0, 1, 2])
def test_a_compiled_backward_that_gives_all_gradients_at_once_is_named_to_its_block(block):
    class Root(nn.Linear):
        """The root of a square has a finite value at zero, and a NaN as its gradient."""

        def forward(self, x):
            return super().forward(x) + (x * self.gate).square().sqrt()

    def make_model():
        parts = [nn.Sequential(nn.Linear(16, 16), Root(16, 16)) for _ in range(3)]
        for part in parts:
            part[1].register_buffer("gate", torch.ones(()))
        torch.compiler.reset()
        layers = {"stem": nn.Linear(16, 16), "stack": nn.Sequential(*parts), "head": nn.Linear(16, 4)}
        return torch.compile(Apply(lambda net, x: net.head(net.stack(net.stem(x))), **layers), backend="aot_eager")

    with full_steps_at({0}):
        Loop(4, make_model, before=at(3, lambda loop: loop.model.stack[block][1].gate.zero_()), config=SPARSE).run()
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.rule, incident.step, incident.module) == ("non_finite", 3, f"stack.{block}")


def late_incident(make_model, module, fault, **config):
    """Gives the incident of a fault that strikes `module` in a sentinel step, which a rescan must give too."""
    with full_steps_at({0}):
        monitored_run({**SPARSE, **config}, 3, fault_at(2, module, fault), make_model)
    (incident,) = analyse(OUTPUT).incidents
    assert [one.message for one in analyse(OUTPUT, rescan=True).incidents] == [incident.message]
    return incident


@pytest.mark.parametrize(
    ("step", "module", "advice"), [(6, None, "step_interval 1"), (8, "2", "Look there")], ids=["unobserved", "observed"]
)
def test_a_sentinel_step_does_not_blame_its_forward_for_the_steps_that_were_left_out(step, module, advice):
    torch.manual_seed(0)
    model, spoil = blocks(), fault_at(step, "2.1", "forward")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with full_steps_at({0}), trainmon.TrainerMon({**SPARSE, "step_interval": 4}).set_monitor(model, optimizer):
        for now in range(9):
            spoil(now, model)
            train_step(model, optimizer)
    for rescan in (False, True):
        (incident,) = analyse(OUTPUT, rescan=rescan).incidents
        assert (incident.step, incident.module) == (8, module)
        assert ("It began after step 4," in incident.message) == (module is None)
        assert advice in incident.advice


@pytest.mark.parametrize(
    ("config", "module"),
    [
        ({"targets": ["*.1"]}, "2.1"),
        ({"targets": ["2.3", "3.3"]}, None),
        ({"exclude": ["2"]}, ""),
    ],
    ids=["in a target", "before the targets", "in an excluded block"],
)
def test_the_outermost_targets_stand_in_for_blocks_that_are_not_recorded(config, module):
    incident = late_incident(blocks, "2.1", "forward", **config)
    assert (incident.kind, incident.module) == ("actv", module)


def test_a_nan_between_two_stacks_is_not_blamed_on_the_second():
    class Reader(nn.Linear):
        def forward(self, x, memory):
            return super().forward(x) + memory

    def forward(module, x):
        memory = module.norm(module.encoder(x))
        return module.decoder[1](module.decoder[0](x, memory), memory)[:, :2]

    def make_model():
        encoder, decoder = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.ModuleList(Reader(4, 4) for _ in "ab")
        return Apply(forward, encoder=encoder, norm=Faulty(4, 4), decoder=decoder)

    incident = late_incident(make_model, "norm", "forward")
    assert (incident.name, incident.module) == ("decoder.0.input_1", "")


def stages():
    def stage(width):
        stem, *body = (
            nn.Sequential(nn.Linear(size, width), Faulty(width, width)) for size in (width // 2, *[width] * 3)
        )
        return Apply(lambda own, x: own.body(own.stem(x)), stem=stem, body=nn.Sequential(*body))

    return nn.Sequential(stage(8), stage(16), nn.Linear(16, 2))


@pytest.mark.parametrize("fault", ["forward", "backward"])
@pytest.mark.parametrize(
    ("layer", "block"), [("1.body.1.1", "1.body.1"), ("0.body.2.1", "0.body.2"), ("1.stem.1", "1")]
)
def test_a_nan_in_a_stage_is_named_to_the_block_within_it(layer, block, fault):
    assert late_incident(stages, layer, fault).module == block


def layer_around(feed_forward):
    parts = {"norm": nn.LayerNorm(4), "attention": Faulty(4, 4), "feed_forward": feed_forward, "gate": Faulty(4, 4)}
    return Apply(lambda own, x: own.gate(own.feed_forward(own.attention(own.norm(x)))), **parts)


def mixture():
    experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)) for _ in range(3))
    # The first expert gets no token, so its input says nothing of the others'.
    return Apply(lambda own, x: own.experts[1](x) + own.experts[2](x), experts=experts)


def dense():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


@pytest.mark.parametrize(("layer", "fault"), [("attention", "forward"), ("attention", "backward"), ("gate", "forward")])
@pytest.mark.parametrize("feed_forwards", [[mixture], [dense], [dense, mixture]], ids=["mixture", "dense", "both"])
def test_a_layer_without_a_twin_is_a_block_although_its_parts_repeat(feed_forwards, layer, fault):
    def make_model():
        layers = nn.ModuleList(layer_around(make()) for make in feed_forwards)
        parts = {"embed": nn.Linear(4, 4), "layers": layers, "head": nn.Linear(4, 2)}
        return Apply(lambda own, x: own.head(nn.Sequential(*own.layers)(own.embed(x))), **parts)

    block = f"layers.{len(feed_forwards) - 1}"
    assert late_incident(make_model, f"{block}.{layer}", fault).module == block


def test_a_nan_from_the_code_between_two_blocks_is_said_to_be_possible():
    def make_model():
        parts = {"stack": nn.ModuleList([dense(), dense()]), "between": Faulty(4, 4)}
        return Apply(lambda own, x: own.stack[1](own.between(own.stack[0](x)))[:, :2], **parts)

    incident = late_incident(make_model, "between", "forward")
    assert incident.module == "stack.1"
    assert "what runs between two blocks" in incident.message


def test_a_backward_nan_among_frozen_layers_is_not_blamed_on_the_loss_alone():
    def make_model():
        model = blocks().requires_grad_(False)
        model[3][0].requires_grad_(True)
        return model

    incident = late_incident(make_model, "3.1", "backward")
    assert (incident.module, "frozen layers" in incident.message) == ("3", True)


@pytest.mark.parametrize("passes", ["one", "side by side", "chained"])
def test_a_backward_nan_is_said_to_be_in_any_block_only_if_one_pass_may_have_fed_another(passes):
    forwards = {
        "one": lambda own, x: own.stack(x),
        "side by side": lambda own, x: own.stack(x) + own.stack(-x),
        "chained": lambda own, x: own.stack(own.stack(x)),
    }

    def make_model():
        stack = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), Faulty(4, 4)) for _ in range(3)))
        return Apply(lambda own, x: own.head(forwards[passes](own, x)), stack=stack, head=nn.Linear(4, 2))

    incident = late_incident(make_model, "stack.1.1", "backward")
    is_chained = passes == "chained"
    assert incident.module == ("stack.2" if is_chained else "stack.1")
    assert ("Any block that ran several times" in incident.message) == is_chained


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_the_action_stop_names_the_block_as_the_stored_incident_does(fault):
    with full_steps_at({0}), pytest.raises(trainmon.TrainingAnomaly) as raised:
        monitored_run({**SPARSE, "alert": {"action": "stop"}}, 3, fault_at(2, "2.1", fault), blocks)
    stored = next(one for one in analyse(OUTPUT).incidents if one.rule == "non_finite")
    assert (raised.value.incident.module, raised.value.incident.message) == ("2", stored.message)


def test_a_rescan_of_thinned_records_names_the_block_of_a_spike():
    def make_model():
        gain = Apply(lambda module, x: x * module.gain, gain=1.0)
        return nn.Sequential(classifier(outputs=16), classifier(gain, outputs=16), nn.Linear(16, 4))

    spike = at(505, lambda loop: setattr(loop.model[1][1], "gain", 1e3))
    with full_steps_at({0}):
        Loop(506, make_model, before=spike, config={**SPARSE, "record_interval": 20}).run()
    for rescan in (False, True):
        (incident,) = analyse(OUTPUT, rescan=rescan).incidents
        assert (incident.rule, incident.step, incident.module) == ("spike", 505, "1")


@pytest.mark.parametrize("faulty", ["critic", "actor"])
def test_each_optimizer_s_backward_is_followed_by_itself(faulty):
    models = {"actor": blocks(), "critic": nn.Sequential(nn.Linear(2, 4), *blocks())}
    optimizers = {name: torch.optim.SGD(models[name].parameters(), 0.01) for name in ("critic", "actor")}
    trap = models[faulty][-3][1]
    with full_steps_at({0}), trainmon.TrainerMon(SPARSE).set_monitor(models, [*optimizers.values()]):
        for step in range(3):
            for name, optimizer in optimizers.items():
                trap.fault = "backward" if (step, name) == (2, faulty) else None
                actions = models["actor"](torch.randn(5, 4)) if name == "actor" else torch.randn(5, 2)
                optimizer.zero_grad()
                models["critic"](actions).sum().backward()
                optimizer.step()
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.step, incident.module) == (2, {"critic": "critic.3", "actor": "actor.2"}[faulty])


@pytest.mark.parametrize("interval", [1, 16])
def test_a_rescan_says_so_if_too_few_steps_were_written_to_show_a_spike(interval):
    def make_model():
        gain = Apply(lambda module, x: x * module.gain, gain=1)
        return nn.Sequential(nn.Sequential(nn.Linear(16, 16), gain), nn.Sequential(nn.LayerNorm(16), classifier()))

    def spike(loop):
        loop.model[0][1].gain = 1000 if loop.step == 60 else 1

    Loop(62, make_model, before=spike, config={**SPARSE, "record_interval": interval}).run()
    assert [(one.rule, one.step) for one in analyse(OUTPUT).incidents] == [("spike", 60)]
    report = analyse(OUTPUT, rescan=True)
    notes = [note for note in report.notes if "the live run found spike at step 60, which this rescan does not" in note]
    assert (len(report.incidents), len(notes)) == ((1, 0) if interval == 1 else (0, 1))


def test_experts_that_only_an_earlier_micro_step_used_do_not_move_a_nan_into_the_blocks():
    def block():
        experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        return Apply(lambda own, x: own.experts[own.chosen](x), experts=experts)

    stack = nn.Sequential(block(), block())
    model = Apply(lambda net, x: net.head(net.norm(net.stack(x))), stack=stack, norm=nn.LayerNorm(8), head=Faulty(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with full_steps_at({0}), trainmon.TrainerMon(SPARSE).set_monitor(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            for chosen in range(2):
                stack[0].chosen = stack[1].chosen = chosen
                model.head.fault = "backward" if (step, chosen) == (2, 1) else None
                model(torch.randn(5, 8)).sum().backward()
            optimizer.step()
    (incident,) = analyse(OUTPUT).incidents
    assert (incident.step, incident.module) == (2, "norm")


def test_merged_micro_steps_are_not_taken_for_a_larger_batch_in_a_rescan():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with trainmon.TrainerMon(SPARSE).set_monitor(model, optimizer) as monitor:
        for step in range(46):
            for _ in range(16):
                model(torch.randn(4, 4)).sum().backward()
            monitor.log(loss=3.0 if step >= 40 else 1.0)
            optimizer.step()
            optimizer.zero_grad()
    for rescan in (False, True):
        spikes = [one for one in analyse(OUTPUT, rescan=rescan).incidents if one.rule == "spike"]
        assert [(one.step, one.severity) for one in spikes] == [(40, "warning")]


@pytest.mark.parametrize("way", ["forward", "backward"])
def test_a_spike_in_a_full_step_after_a_long_gap_is_named_to_its_layer(way):
    def scale(module, x):
        return module.gain * x if way == "forward" else x.detach() + module.gain * (x - x.detach())

    def make_model():
        block = nn.Sequential(nn.Linear(16, 16), Apply(scale, gain=1), nn.Linear(16, 16))
        return nn.Sequential(classifier(outputs=16), block, nn.Linear(16, 4))

    with full_steps_at({*range(32), 60, 90}):
        Loop(91, make_model, before=at(90, lambda loop: setattr(loop.model[1][1], "gain", 1e3)), config=SPARSE).run()
    for rescan in (False, True):
        (incident,) = analyse(OUTPUT, rescan=rescan).incidents
        assert (incident.rule, incident.step, incident.module) == ("spike", 90, "1.1")


@pytest.mark.parametrize("loss_jumps", [True, False])
@pytest.mark.parametrize("faulty", [0, 1, 2, None], ids=["first", "middle", "last", "none but the loss"])
def test_a_spike_that_a_huge_activation_hides_is_named_to_the_block_whose_gradients_stand_out(faulty, loss_jumps):
    """From its twelfth layer on, a pretrained SmolLM2 has a few activations of 25,000 among others of about 6."""

    def adapt(own, x):
        return x + nn.functional.pad(own.gain * own.adapter(own.norm(x[:, 1:])), (1, 0))

    def forward(net, x):
        return net.head(net.stack(nn.functional.pad(x, (1, 0), value=25_000))[:, 1:])

    def make_model():
        parts = (Apply(adapt, norm=nn.LayerNorm(16), adapter=nn.Linear(16, 16), gain=0.01) for _ in range(3))
        return Apply(forward, stack=nn.Sequential(*parts), head=nn.Linear(16, 4).requires_grad_(False))

    def strike(loop):
        if faulty is not None:
            loop.model.stack[faulty].gain *= 1000
            loop.model.stack[2].norm.weight.register_hook(lambda gradient: 20 * gradient)  # Some jump at any odd batch.

    def loss(logits, y):
        value = nn.functional.cross_entropy(logits, y) * (1000 if faulty is None and loop.step == 50 else 1)
        return value if loss_jumps else value - value.detach() + 1

    loop = Loop(51, make_model, loss=loss, before=at(50, strike), config={**SPARSE, "alert": {"rules": ["spike"]}})
    with full_steps_at({0}):
        loop.run()
    for rescan in (False, True):
        (incident,) = analyse(OUTPUT, rescan=rescan).incidents
        assert (incident.step, incident.name == "loss") == (50, loss_jumps)
        assert faulty is None or incident.module == f"stack.{faulty}"
        assert faulty is not None or "far more than all others" not in incident.message
