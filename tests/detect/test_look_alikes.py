"""Sound loops that look like a fault, beside variants of faults that the scored runs lack."""

import copy
import math
from collections import OrderedDict

import pytest
import torch
from torch import nn

import trainmon
from tests.support import OUTPUT
from trainmon.analysis.report import analyse


def net(**middle):
    return nn.Sequential(OrderedDict(first=nn.Linear(8, 32), **middle, act=nn.ReLU(), last=nn.Linear(32, 4)))


def loss_of(model, dtype=torch.float32):
    x = torch.randn(32, 8, dtype=dtype)
    return (model(x) - x[:, :4].sin()).float().square().mean()


def sound_step(model, optimizer, step):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()


def found(make_model=net, train_step=sound_step, steps=60, make_optimizer=torch.optim.AdamW, config=None):
    """Rule, name and step of each incident, which a rescan must give too."""
    torch.manual_seed(0)
    model = make_model()
    optimizer = make_optimizer(model.parameters())
    with trainmon.TrainerMon({"format": "csv", **(config or {})}).set_monitor(model, optimizer) as monitor:
        for step in range(steps):
            train_step(model, optimizer, step)
    assert [one.id for one in analyse(OUTPUT, rescan=True).incidents] == [one.id for one in monitor.incidents]
    return [(one.rule, one.name, one.step) for one in monitor.incidents]


class Apply(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


CLEARINGS = {
    "to zero": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "through data": lambda model, optimizer: [p.grad.data.zero_() for p in model.parameters()],
    "by the model": lambda model, optimizer: model.zero_grad(),
}


@pytest.mark.parametrize("clearing", CLEARINGS)
def test_accumulation_with_any_way_of_clearing_is_quiet(clearing):
    def train_step(model, optimizer, step):
        for _ in range(3):
            loss_of(model).backward()
        optimizer.step()
        CLEARINGS[clearing](model, optimizer)

    assert found(train_step=train_step, steps=10) == []


def test_gradients_that_only_one_part_keeps_are_named():
    def train_step(model, optimizer, step):
        (model if step < 5 else model.last).zero_grad()
        loss_of(model).backward()
        optimizer.step()

    assert found(train_step=train_step) == [("stale_gradient", "first.bias", 5)]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("steps", "expected"), [({4}, []), (range(4, 20), [("stale_gradient", "last.bias", 4)])])
def test_clearing_before_the_step_is_a_fault_unless_it_drops_one_batch(set_to_none, steps, expected):
    def train_step(model, optimizer, step):
        optimizer.zero_grad()
        loss_of(model).backward()
        if step in steps:
            optimizer.zero_grad(set_to_none)
        optimizer.step()

    assert found(train_step=train_step, steps=20) == expected


def test_gradients_that_are_assigned_need_no_clearing():
    def train_step(model, optimizer, step):
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss_of(model), weights), strict=True):
            weight.grad = gradient
        optimizer.step()

    assert found(train_step=train_step, steps=10) == []


@pytest.mark.parametrize(("rate", "expected"), [(1e-3, []), (5e-2, [("update_ratio", "adapter.up.weight", 40)])])
def test_an_adapter_whose_only_trained_weights_began_at_zero_is_quiet_until_its_rate_jumps(rate, expected):
    def make():
        adapter = Apply(lambda self, x: x + self.up(self.down(x)), down=nn.Linear(32, 8), up=nn.Linear(8, 32, False))
        model = net(adapter=adapter).requires_grad_(False)
        nn.init.zeros_(adapter.up.weight).requires_grad_(True)
        return model

    def train_step(model, optimizer, step):
        optimizer.param_groups[0]["lr"] = 1e-3 if step < 40 else rate
        sound_step(model, optimizer, step)

    assert found(make, train_step, 42) == expected


def test_a_sharpness_aware_step_is_quiet():
    def train_step(model, optimizer, step):
        x = torch.randn(32, 8)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
        optimizer.step()

    assert found(train_step=train_step, steps=10) == []


def test_a_rarely_used_expert_is_quiet_and_a_forgotten_layer_is_not():
    def choose(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return self.experts[self.calls == 220](x)

    def make():
        return net(mix=Apply(choose, experts=nn.ModuleList(nn.Linear(32, 32) for _ in "abc"), spare=nn.Linear(2, 2)))

    assert found(make, steps=230) == [("no_gradient", "mix.spare.bias", 0)]


def test_a_teacher_that_follows_by_averaging_is_quiet():
    def make():
        student = net()
        both = Apply(lambda self, x: self.student(x) + self.teacher(x).detach(), student=student)
        both.teacher = copy.deepcopy(student)
        return both

    def train_step(model, optimizer, step):
        sound_step(model, optimizer, step)
        for teacher, student in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            teacher.data.lerp_(student.data, 0.1)

    assert found(make, train_step) == []


def test_a_part_with_an_optimizer_that_the_monitor_was_not_given_is_quiet():
    others = []

    def make_optimizer(parameters):
        parameters = list(parameters)
        others.append(torch.optim.SGD(parameters[2:], 0.0))
        return torch.optim.AdamW(parameters[:2])

    def train_step(model, optimizer, step):
        others[0].zero_grad()
        sound_step(model, optimizer, step)

    assert found(train_step=train_step, make_optimizer=make_optimizer, steps=10) == []


@pytest.mark.parametrize("config", [{}, {"ops": "norm"}], ids=["default ops", "norm"])
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float16).min])
def test_a_mask_is_neither_non_finite_nor_near_an_overflow(fill, config):
    def make():
        mask = Apply(lambda self, x: x.half().masked_fill(torch.arange(32) > 20, fill))
        return net(mask=mask, softmax=nn.Softmax(-1), widen=Apply(lambda self, x: x.float()))

    assert found(make, config=config) == []


@pytest.mark.parametrize(("dtype", "peak"), [(torch.float16, 4e4), (torch.float8_e4m3fn, 300)])
def test_a_narrow_tensor_near_its_end_is_named(dtype, peak):
    def make():
        narrow = Apply(lambda self, x: (x * peak / x.detach().abs().max()).to(dtype))
        return net(narrow=narrow, widen=Apply(lambda self, x: x.float() / peak))

    assert found(make, steps=5) == [("overflow_risk", "narrow.output", 0)]


def test_a_saturated_activation_is_named():
    def train_step(model, optimizer, step):
        model.first.bias.data += 30 * (step == 10)
        sound_step(model, optimizer, step)

    assert found(lambda: net(squash=nn.Sigmoid()), train_step, 19) == [("dead_units", "squash.output", 10)]


def test_a_layer_that_starts_at_zero_under_a_warm_up_from_zero_is_quiet():
    def make():
        branch = nn.Sequential(nn.Linear(32, 16, bias=False), nn.Linear(16, 32, bias=False))
        nn.init.zeros_(branch[1].weight)
        return net(adapter=Apply(lambda self, x: x + self.branch(x), branch=branch))

    def train_step(model, optimizer, step):
        optimizer.param_groups[0]["lr"] = 1e-3 * min(1, step / 95)
        sound_step(model, optimizer, step)

    assert found(make, train_step, 100) == []


def test_a_run_that_converges_to_nothing_gets_only_a_remark_on_its_batch():
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))

    def train_step(model, optimizer, step):
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()

    assert found(train_step=train_step, steps=400, make_optimizer=lambda given: torch.optim.SGD(given, 0.3)) == [
        ("repeated_batch", ".input", 0)
    ]


def test_growth_that_no_step_shows_is_named():
    def train_step(model, optimizer, step):
        model.first.weight.data *= 1.03
        sound_step(model, optimizer, step)

    incidents = found(lambda: net(norm=nn.LayerNorm(32)), train_step, 200)
    assert [(rule, name.partition(".")[0]) for rule, name, _ in incidents] == [("growth", "first")]


@pytest.mark.parametrize(("is_bad", "expected"), [(lambda step: step == 20, []), (lambda step: step >= 20, [20])])
def test_one_skipped_step_is_quiet_and_a_run_of_them_is_not(is_bad, expected):
    scaler = torch.amp.GradScaler("cpu")

    def train_step(model, optimizer, step):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (math.inf if is_bad(step) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()

    assert found(train_step=train_step, steps=30) == [("loss_scale", "loss_scale", step) for step in expected]


def test_a_scale_that_sinks_with_no_long_run_of_skips_is_named():
    scaler = torch.amp.GradScaler("cpu")

    def train_step(model, optimizer, step):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (math.inf if step > 10 and step % 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()

    assert found(train_step=train_step, steps=32) == [("loss_scale", "loss_scale", 29)]


@pytest.mark.parametrize(("factor", "expected"), [(10, []), (1000, [("spike", "first.bias", 30)])])
def test_one_gradient_alone_must_jump_far(factor, expected):
    def train_step(model, optimizer, step):
        with model.first.bias.register_hook(lambda gradient: gradient * (factor if step == 30 else 1)):
            sound_step(model, optimizer, step)

    assert found(train_step=train_step, steps=35) == expected


@pytest.mark.parametrize("mute", ["no_gradient", "first", {"rule": "no_gradient", "name": "first.*"}])
def test_a_loop_rule_can_be_muted(mute):
    def make():
        return net(cut=Apply(lambda self, x: x.detach()))

    assert found(make, steps=15) == [("no_gradient", "first.bias", 0)]
    assert found(make, steps=15, config={"alert": {"mute": [mute]}}) == []


@pytest.mark.parametrize("step", [0, 25])
@pytest.mark.parametrize(("part", "name"), [(lambda: {"relu": nn.ReLU()}, "relu.output"), (dict, "last.input")])
def test_dead_units_are_named_in_a_module_or_behind_a_function(step, part, name):
    def make():
        def forward(self, x):
            return self.last(getattr(self, "relu", torch.relu)(self.first(x)))

        return Apply(forward, first=nn.Linear(8, 32), last=nn.Linear(32, 4), **part())

    def train_step(model, optimizer, now):
        model.first.bias.data -= 20 * (now == step)
        sound_step(model, optimizer, now)

    assert found(make, train_step, 40) == [("dead_units", name, step)]


@pytest.mark.parametrize("budget", [None, 1e-9])
@pytest.mark.parametrize("dies", [False, True])
def test_a_relu_that_is_sparse_from_the_start_is_one_remark_that_hides_no_later_death(dies, budget):
    """Seven ReLUs of a pretrained DETR are zero in 98 to 99.9% of their elements."""
    torch.manual_seed(0)
    model = net(wide=nn.Linear(32, 1024), sparse=nn.ReLU(), narrow=nn.Linear(1024, 32))
    nn.init.constant_(model.wide.bias, -0.9)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    config = {"budget": budget, "alert": {"rules": ["dead_units", "vanishing"]}}
    with trainmon.TrainerMon(config).set_monitor(model, optimizer) as monitor:
        for step in range(120):
            model.wide.bias.data -= 20 * (dies and step == 60)
            sound_step(model, optimizer, step)
            monitor.flush()
    remark, *later = monitor.incidents
    assert (remark.rule, remark.severity, remark.name, remark.step) == ("dead_units", "info", "sparse.output", 0)
    assert "pretrained" in remark.advice
    assert [(one.severity, 60 <= one.step <= 62) for one in later] == [("warning", True)] * dies


def test_weights_that_all_start_at_zero_are_named_and_a_top_k_is_quiet():
    def make_zero():
        model = net()
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        return model

    def make_sparse():
        top = Apply(lambda self, x: x * (x == x.amax(-1, True)))
        return net(wide=nn.Linear(32, 128), top=top, narrow=nn.Linear(128, 32))

    assert found(make_zero, steps=25) == [("bad_init", "first.weight", 0)]
    assert found(make_sparse, steps=25) == []


def test_a_loss_that_is_cut_off_from_the_model_is_named():
    def train_step(model, optimizer, step):
        loss_of(model).detach().requires_grad_().backward()
        optimizer.step()

    assert found(train_step=train_step, steps=12) == [("no_gradient", "last.bias", 0)]


@pytest.mark.parametrize(
    ("size", "micro_steps", "wrong", "severity"),
    [(1, 1, 1, "info"), (2, 1, 1, "info"), (32, 1, 32, "warning"), (1, 16, 1, "warning")],
    ids=["one example", "one of two", "a whole batch", "a whole batch in micro steps"],
)
def test_a_fitted_model_s_wrong_answer_is_a_remark_and_a_wrong_batch_is_not(size, micro_steps, wrong, severity):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    config = {"format": "csv", "alert": {"rules": ["spike"]}}
    with trainmon.TrainerMon(config).set_monitor(model, optimizer) as monitor:
        for step in range(160):
            for _ in range(micro_steps):
                labels = torch.randint(2, (size,))
                x = 2 * labels[:, None] - 1 + 0.05 * torch.randn(size, 8)
                labels[:wrong] ^= step == 150
                loss = nn.functional.cross_entropy(model(x), labels)
                (loss / micro_steps).backward()
            optimizer.step()
            optimizer.zero_grad()
    for (incident,) in (monitor.incidents, analyse(OUTPUT, rescan=True).incidents):
        assert (incident.severity, incident.step, incident.name) == (severity, 150, "loss")
        assert incident.value > 2


def test_a_short_last_accumulation_and_a_rare_mask_are_no_spikes():
    def make():
        mask = Apply(lambda self, x: x.masked_fill((torch.arange(32) > 30) & self.is_on, -1e9))
        return net(mask=mask, tanh=nn.Tanh())

    def train_step(model, optimizer, step):
        model.mask.is_on, count = step == 25, 1 if step == 28 else 10
        optimizer.zero_grad()
        for _ in range(count):
            (loss_of(model) / count).backward()
        optimizer.step()

    assert found(make, train_step, 30) == []


@pytest.mark.parametrize(("rate", "expected"), [(0.4, []), (4.0, [("update_ratio", "weight", 0)])])
def test_a_large_step_of_plain_descent_counts_if_it_does_harm(rate, expected):
    def train_step(model, optimizer, step):
        optimizer.zero_grad()
        x = torch.randn(256, 8)
        (model(x) - 5 * x).square().sum(1).mean().backward()
        optimizer.step()

    assert found(lambda: nn.Linear(8, 8), train_step, 5, lambda given: torch.optim.SGD(given, rate)) == expected


def test_growth_is_named_under_a_loss_whose_gradient_is_bounded():
    def train_step(model, optimizer, step):
        optimizer.zero_grad()
        x = torch.randn(32, 8)
        nn.functional.cross_entropy(model(x * 1.05**step), x[:, :4].argmax(1)).backward()
        optimizer.step()

    assert [incident[:2] for incident in found(train_step=train_step, steps=120)] == [("growth", ".input")]


def test_skipped_steps_stay_one_incident_when_the_scale_has_run_out():
    scaler, model = torch.amp.GradScaler("cpu", 64.0), net()
    optimizer = torch.optim.AdamW(model.parameters())
    with trainmon.TrainerMon().set_monitor(model, optimizer) as monitor:
        for step in range(30):
            if step == 10:
                model.first.weight.register_hook(lambda gradient: gradient * math.inf)
            optimizer.zero_grad()
            scaler.scale(loss_of(model)).backward()
            scaler.step(optimizer)
            scaler.update()
    (incident,) = monitor.incidents
    assert (incident.rule, incident.step, incident.severity) == ("loss_scale", 10, "critical")
    assert incident.message.endswith("the first gradient to overflow was that of first.weight.")
