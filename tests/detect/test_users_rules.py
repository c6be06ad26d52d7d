"""Rules that users add, and what a lasting or restless fault costs in storage."""

import pytest

import trainmon
from tests.detect.test_rules import GRADIENT, NAN, judged
from tests.support import OUTPUT
from tests.support.models import monitored_run
from trainmon.analysis.report import analyse
from trainmon.detect.folding import MAX_EPISODES
from trainmon.detect.registry import RULES


@pytest.fixture(autouse=True)
def forget_rules():
    built_in = set(RULES)
    yield
    for name in RULES.keys() - built_in:
        del RULES[name]


def add_rule():
    @trainmon.rule(severity="critical", advice="Scale it down.")
    def loud_loss(rows):
        return rows[(rows.name == "loss") & (rows.value > 50)]["value"]


def loud_from_three(step, model):
    return 1000 if step >= 3 else 1


def test_a_rule_of_a_few_lines_gives_one_incident_that_outlives_its_code():
    add_rule()
    (incident,) = monitored_run(steps=8, before_step=loud_from_three).incidents
    assert (incident.rule, incident.severity, incident.advice) == ("loud_loss", "critical", "Scale it down.")
    assert (incident.name, incident.step, incident.last_step, incident.count) == ("loss", 3, 7, 5)
    del RULES["loud_loss"]
    assert analyse(OUTPUT).incidents == analyse(OUTPUT, rescan=True).incidents == [incident]


def test_the_column_that_it_returns_is_the_one_reported():
    @trainmon.rule()
    def any_maximum(rows):
        return rows[rows.kind == "grad_reduced"]["max"]

    (incident,) = monitored_run(steps=1).incidents
    rows = trainmon.load(OUTPUT, kinds=["grad_reduced"], names=[incident.name])
    assert (incident.op, incident.value) == ("max", pytest.approx(rows["max"].item()))


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (lambda rows: (rows.micro_step == 1) & (rows["max"] > 1000), []),
        (lambda rows: None, []),
        (lambda rows: rows[rows.name == "loss"], ["loss"]),
        (lambda rows: (rows.micro_step == 0) & (rows.name == ".input"), [".input"]),
    ],
)
def test_masks_with_gaps_frames_and_none_will_do(check, expected):
    @trainmon.rule
    def mine(rows):
        return check(rows)

    assert [incident.name for incident in monitored_run(steps=1).incidents] == expected


@pytest.mark.parametrize("alert", [{"mute": ["loud_loss"]}, {"rules": ["spike"]}])
def test_it_can_be_muted_or_left_out(alert):
    add_rule()
    assert monitored_run({"alert": alert}, steps=5, before_step=loud_from_three).incidents == []


def test_a_broken_one_is_reported_once_and_the_others_go_on(monkeypatch, caplog):
    monkeypatch.delenv("TRAINMON_STRICT")

    @trainmon.rule()
    def broken(rows):
        return True

    add_rule()
    assert [one.rule for one in monitored_run(steps=5, before_step=loud_from_three).incidents] == ["loud_loss"]
    assert caplog.text.count("the rule broken: stopped by TypeError: it must return a column") == 1


def test_a_bad_severity_or_name_is_refused():
    def spike(rows): ...

    with pytest.raises(trainmon.ConfigError, match="did you mean 'warning'"):
        trainmon.rule(severity="warn")
    for function in (spike, lambda rows: rows):
        with pytest.raises(trainmon.ConfigError, match="needs a function with a name"):
            trainmon.rule()(function)


def test_a_fault_that_keeps_returning_is_stored_in_bounded_room():
    steps = [{GRADIENT: NAN if step % 25 == 0 else 1.0} for step in range(25 * (MAX_EPISODES + 10))]
    episodes = judged(steps, rules=["non_finite"])[1]
    assert (len(episodes), sum(episode.count for episode in episodes)) == (MAX_EPISODES, MAX_EPISODES + 10)
