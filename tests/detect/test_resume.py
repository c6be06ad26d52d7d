"""A run that is cut at any step and resumed gives the incidents of the straight run."""

import copy
import io
import json
from pathlib import Path

import pytest
import torch

from tests.detect.test_across_ranks import FlipBit, ScaleBackward
from tests.detect.test_rules import LOSS, noise, record
from tests.support import DATA, OUTPUT, UNRESTORED, jobs
from tests.support import torch_engines as engines
from tests.support.models import mlp_and_adamw, monitored_run, train_step
from trainmon import MonitorConfig, TrainerMon, load
from trainmon.analysis.report import analyse
from trainmon.config import DEFAULT_SOURCES
from trainmon.demo.faults import FAULTS, LATER
from trainmon.detect.diagnosis import DiagnosisRule
from trainmon.detect.registry import RULES
from trainmon.detect.rule import StepRule
from trainmon.detect.rules.memory_growth import MemoryGrowth
from trainmon.detect.rules.slowdown import Slowdown
from trainmon.detect.rules.users import UserRule
from trainmon.detect.runner import RuleRunner
from trainmon.store.journal import read_journal

# Each demo fault, with the steps that it takes and the rules that it raises. Every rule runs on each of them.
CASES = [
    ("half-adam", 4, {"non_finite", "AnomalyNan"}),
    ("new-head", 22, {"not_in_optimizer"}),
    ("no-zero-grad", 12, {"stale_gradient"}),
    ("early-zero-grad", 12, {"stale_gradient"}),
    ("detach", 22, {"no_gradient"}),
    ("near-overflow", 22, {"overflow_risk"}),
    ("ascent", 90, {"growth"}),
    ("dying-relu", 40, {"dead_units"}),
    ("deep-sigmoid", 22, {"vanishing"}),
    ("lr-jump", LATER + 10, {"update_ratio", "spike", "AnomalyTurbulence"}),
    ("spent-schedule", 65, {"stuck_weights"}),
    ("skipped-steps", LATER + 20, {"loss_scale"}),
    ("logit-growth", 70, {"logit_growth", "entropy_collapse"}),
    ("router-collapse", 45, {"router_collapse"}),
]
# test_resources.py resumes two rules on made-up times and sizes, since real ones differ from run to run.
# test_mistakes.py resumes the rules that make diagnoses.
LEFT_OUT = (DiagnosisRule, UserRule, MemoryGrowth, Slowdown)
STEP_RULES = [name for name, rule in RULES.items() if issubclass(rule, StepRule) and not issubclass(rule, LEFT_OUT)]


def through_a_checkpoint(state):
    assert json.loads(json.dumps(state)).keys() == state.keys()
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def summary(output):
    return [
        (one.rule, one.step, one.last_step, one.kind, one.name, one.count, one.message)
        for one in analyse(output).incidents
    ]


def train_in_pieces(fault, steps, piece):
    """Gives the incidents, and where each rule's episodes began, since an incident hides the rules that it folds."""
    training, state, output = FAULTS[fault].training(7), {}, Path(f"in {piece}")
    config = {"collect": [*DEFAULT_SOURCES, *training.signals], "output_dir": output, "alert": {"rules": STEP_RULES}}
    for first in range(0, steps, piece):
        with TrainerMon({**config, "format": "csv"}).set_monitor(training.model, training.optimizer) as monitor:
            monitor.load_state_dict(state)
            for training.step in range(first, min(first + piece, steps)):
                monitor.log(loss=training.train_step())
            state = monitor.state_dict()
    journals = (read_journal(path, []) for path in output.glob("*/anomalies.jsonl"))
    return summary(output), {episode.identity for journal in journals for episode in journal.numbered.values()}


def test_every_step_rule_has_a_case():
    assert set().union(*(rules for _, _, rules in CASES)) == set(STEP_RULES)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "steps", "rules"), CASES, ids=[case[0] for case in CASES])
def test_a_resume_at_every_step_gives_the_incidents_of_the_straight_run(fault, steps, rules):
    incidents, origins = train_in_pieces(fault, steps, steps)
    assert {rule for rule, *_ in origins} >= rules
    assert train_in_pieces(fault, steps, 1) == (incidents, origins)


def test_a_loss_that_was_negative_before_a_resume_or_a_new_config_does_not_grow():
    losses = [-1.0] * 5 + [0.01 * 1.05**step * value for step, value in enumerate(noise(200, 0.01))]
    alert = MonitorConfig(alert={"rules": ["growth"]}).alert

    def flagged(losses, at_each_step):
        runner = RuleRunner(0, 0)
        runner.configure(alert.build_rules(), alert.build_mutes())
        found = []
        for step, loss in enumerate(losses):
            runner = at_each_step(runner)
            found += runner.judge(record(step, {LOSS: loss}))
        return bool(found)

    def resume(runner):
        fresh = reconfigure(RuleRunner(0, 0))
        assert fresh.load_state_dict(through_a_checkpoint(runner.state_dict())) == []
        return fresh

    def reconfigure(runner):
        runner.configure(alert.build_rules(), alert.build_mutes())
        return runner

    for at_each_step in (lambda runner: runner, resume, reconfigure):
        assert (flagged(losses, at_each_step), flagged(losses[5:], at_each_step)) == (False, True)


def spike_after(state):
    """Gives the closed monitor of a resume whose first step has 1,000 times the usual loss."""
    torch.manual_seed(1)
    model, optimizer = mlp_and_adamw()
    with TrainerMon(UNRESTORED).set_monitor(model, optimizer) as monitor:
        monitor.load_state_dict(state)
        monitor.log(loss=train_step(model, optimizer, 1000))
    return monitor


def test_the_first_releases_state_still_knows_the_baselines():
    state = json.loads((DATA / "state_dict_1.json").read_text())
    assert [(one.rule, one.step) for one in spike_after(state).incidents] == [("spike", 30)]
    assert analyse(OUTPUT).not_observed == []


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.update(version=99),
        lambda state: state.update(table=[[*row, 0.0] for row in state["table"]]),
        lambda state: state.update(series=7),
        lambda state: state.clear(),
    ],
    ids=["another version", "one more column", "damaged", "empty"],
)
def test_a_state_that_no_longer_fits_is_learnt_anew_with_a_note(change):
    state = through_a_checkpoint(monitored_run({"format": "api"}, 30).state_dict())
    change(state["rules"]["spike"])
    assert spike_after(state).incidents == []
    assert [entry["name"] for entry in analyse(OUTPUT).not_observed] == ["the history of spike"]


def test_another_ranks_state_gives_its_baselines_and_not_its_incidents():
    state = monitored_run({"format": "api"}, 30, lambda step, model: 1000 if step == 29 else 1).state_dict()
    assert [one.step for one in spike_after(state).incidents] == [29]
    assert [one.step for one in spike_after({**state, "rank": 1, "world_size": 2}).incidents] == [30]


class DelayedActor:
    """The actor is trained in even steps only, as in TD3, so nothing shows that an odd step is over."""

    def __init__(self):
        torch.manual_seed(0)
        self.models, self.optimizers = zip(mlp_and_adamw(), mlp_and_adamw(), strict=True)

    def monitor(self, config=None):
        models = torch.nn.ModuleDict(zip(("critic", "actor"), self.models, strict=True))
        return TrainerMon(config).set_monitor(models, list(self.optimizers))

    def train(self, monitor, steps):
        for step in steps:
            for part in range(2 - step % 2):
                train_step(self.models[part], self.optimizers[part])
            monitor.log(own_step=step)


@pytest.mark.parametrize("config", [None, "auto"])
@pytest.mark.parametrize("samples_first", [False, True])
@pytest.mark.parametrize("cut", [2, 41, 42])
def test_a_resume_keeps_a_step_that_no_last_optimizer_has_ended(config, samples_first, cut):
    training, state = DelayedActor(), {}
    for steps in (range(cut), range(cut, 46)):
        with training.monitor(config) as monitor:
            monitor.load_state_dict(state)
            training.train(monitor, steps)
            if samples_first:
                training.models[1](torch.randn(3, 4))
            state = through_a_checkpoint(monitor.state_dict())
        assert state["step"] == monitor.state_dict()["step"] == steps.stop
        assert analyse(OUTPUT).standing.summary == f"finished after step {steps[-1]}"
    logged = load(OUTPUT, names="own_step", abandoned=True)
    assert logged.step.tolist() == logged.value.tolist() == list(range(46))
    assert not logged.abandoned.any()
    assert analyse(OUTPUT).incidents == []


@pytest.mark.parametrize("config", [None, "auto"])
def test_a_resume_from_such_a_step_finds_weights_that_were_not_loaded(config):
    training = DelayedActor()
    with training.monitor(config) as monitor:
        training.train(monitor, range(42))
        state = monitor.state_dict()
    training.models[0].fc1.reset_parameters()
    with training.monitor(config) as monitor:
        monitor.load_state_dict(state)
        training.train(monitor, range(42, 44))
    (incident,) = monitor.incidents
    assert (incident.rule, incident.step, incident.name) == ("state_reset", 42, "critic.fc1.weight")


@pytest.mark.parametrize("value", [1.0, float("nan")])
@pytest.mark.parametrize("reached", ["forward", "backward", "optimizer"])
def test_a_rollback_keeps_the_unfinished_step_that_led_to_it(reached, value):
    training = DelayedActor()
    critic, optimizer = training.models[0], training.optimizers[0]
    with training.monitor() as monitor:
        training.train(monitor, range(3))
        state, saved = copy.deepcopy((monitor.state_dict(), (critic.state_dict(), optimizer.state_dict())))
        optimizer.zero_grad()
        loss = critic(value * torch.randn(3, 4)).square().mean()
        if reached != "forward":
            loss.backward()
        if reached == "optimizer":
            optimizer.step()
        optimizer.zero_grad()
        critic.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        monitor.load_state_dict(state)
        training.train(monitor, range(3, 6))
    assert [(one.rule, one.step) for one in analyse(OUTPUT).incidents] == [("non_finite", 3)] * (value != 1)
    assert load(OUTPUT, names="own_step").step.tolist() == list(range(6))


def job_in_pieces(rank, before_step, piece):
    job, state = engines.ddp(rank), {}
    for first in range(0, jobs.STEPS, piece):
        with TrainerMon({"output_dir": f"in {piece}"}).set_monitor(job.model, job.optimizer) as monitor:
            monitor.load_state_dict(state)
            for step in range(first, min(first + piece, jobs.STEPS)):
                before_step(rank, step, job)
                job.train(step)
            state = monitor.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "fault"), [("rank_outlier", ScaleBackward(1, 100)), ("replica_mismatch", FlipBit(1, "head.0.bias"))]
)
def test_the_rules_across_ranks_find_the_same_origin_over_resumes(two, rule, fault):
    for piece in (jobs.STEPS, 1):
        two(job_in_pieces, fault, piece)
    (straight,), (resumed,) = summary(f"in {jobs.STEPS}"), summary("in 1")
    assert straight[0] == rule
    assert resumed[:5] == straight[:5]
