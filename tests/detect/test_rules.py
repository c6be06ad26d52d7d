"""The rules on series of chosen numbers."""

import math

import numpy as np
import pytest

from trainmon import MonitorConfig
from trainmon.detect.incidents import rank_incidents
from trainmon.detect.runner import RuleRunner
from trainmon.schema import records
from trainmon.schema.records import Series, StepRecord

INF, NAN = math.inf, math.nan
GRADIENT, OUTPUT, LOSS = Series("grad_reduced", "w"), Series("actv", "a.output", 0, 0), Series("scalars", "loss")


def record(step, rows):
    """`rows` maps a series to a number, which stands for a tensor of that one element, or to some statistics."""
    values = np.zeros((len(rows), len(records.STATS)))
    present = np.zeros(values.shape, bool)
    for row, given in enumerate(rows.values()):
        stats = given if isinstance(given, dict) else {"mean": given, "max": given, "norm": abs(given), "numel": 1}
        for stat, value in stats.items():
            values[row, records.STATS.index(stat)], present[row, records.STATS.index(stat)] = value, True
    records.derive_stats(values, present)
    layout = records.shared_layout(tuple(rows), ("torch.float32",) * len(rows))
    return StepRecord(step, layout, values, present, [None] * len(rows), np.arange(len(rows)))


def judged(steps, rank=0, pp_stage=0, **alert):
    config = MonitorConfig(alert=alert).alert
    runner = RuleRunner(rank, pp_stage)
    runner.configure(config.build_rules(), config.build_mutes())
    flagged = [step for step, rows in enumerate(steps) if runner.judge(record(step, rows))]
    return flagged, runner.episodes


def flagged_steps(values, rule, series=GRADIENT, **args):
    return judged([{series: value} for value in values], rules=[{"rule_name": rule, "args": args}])[0]


def noise(count, spread=0.1, seed=0):
    return np.exp(np.random.default_rng(seed).normal(0, spread, count)).tolist()


@pytest.mark.parametrize("rule", ["non_finite", "AnomalyNan"])
def test_nan_and_both_infinities_are_flagged_and_large_values_are_not(rule):
    assert flagged_steps([1, NAN, 1e300, INF, 0, -INF], rule) == [1, 3, 5]


def test_anomaly_nan_s_threshold_flags_larger_magnitudes():
    assert flagged_steps([1, -2e10, 9e9, NAN], "AnomalyNan", threshold=1e10) == [1, 3]


@pytest.mark.parametrize("rule", ["spike", "AnomalyTurbulence"])
@pytest.mark.parametrize("poison", [NAN, INF, 1e30])
@pytest.mark.parametrize("when", [5, 40])
def test_a_nan_or_an_outlier_never_poisons_a_baseline(rule, poison, when):
    values = noise(60, 0.02)
    values[when], values[45] = poison, 30.0
    assert [step for step in flagged_steps(values, rule) if step != when] == [45]


def test_an_outlier_as_the_first_value_does_not_blind_a_rule():
    values = [1e30, *noise(59, 0.02)]
    values[45] = 30.0
    assert flagged_steps(values, "spike") == flagged_steps(values, "AnomalyTurbulence") == [45]


def test_turbulence_compares_with_a_slow_average():
    assert flagged_steps([1, 1.49, 1.51, 1.52, -1.7, 0.1], "AnomalyTurbulence", threshold=0.5) == [2, 3, 4]


@pytest.mark.parametrize(
    "values",
    [
        noise(3000, 0.1),
        noise(3000, 1.0),
        [value * 0.99**step for step, value in enumerate(noise(1000))],
        [value * (step / 100) ** 2 for step, value in enumerate(noise(300))],
        [0.0] * 50 + noise(50),
        [1.0] * 100,
    ],
    ids=["steady", "noisy", "decaying", "warming up", "from zero", "constant"],
)
def test_spike_is_quiet_on_healthy_series(values):
    assert flagged_steps(values, "spike") == []


def test_spike_fires_after_a_flat_history_and_its_ratio_can_be_set():
    assert flagged_steps([1.0] * 30 + [20.0], "spike") == [30]
    assert flagged_steps([1.0] * 30 + [20.0], "spike", gradient_ratio=25) == []


def test_a_larger_batch_is_no_spike():
    sizes = [100] * 30 + [1_000_000]
    assert flagged_steps([{"norm": size**0.5, "numel": size} for size in sizes], "spike", OUTPUT) == []


def test_bloom_s_first_loss_spike_is_one_incident_before_the_loss_peaks():
    """The nine last points are from BigScience's chronicle of BLOOM-176B, steps 31214 to 31222."""
    losses = [2.2 * value for value in noise(300, 0.007)] + [
        2.199,
        2.22,
        2.595,
        2.242,
        2.345,
        5.098,
        3.492,
        3.213,
        2.805,
    ]
    norms = [0.24 * value for value in noise(300, 0.12, 1)] + [0.242, 0.947, 2.39, 15.9, 145, 960, 353, 379, 650]
    steps = [{LOSS: loss, Series("scalars", "grad_norm"): norm} for loss, norm in zip(losses, norms, strict=True)]
    (incident,) = rank_incidents(judged(steps)[1])
    assert (incident.name, incident.step, incident.last_step) == ("grad_norm", 302, 308)
    assert incident.severity == "warning"


def test_blips_of_the_loss_are_one_remark_and_a_tensor_that_jumps_a_hundredfold_is_a_warning():
    steps = [{LOSS: 3 * value, GRADIENT: value} for value in noise(500, 0.02)]
    for step in (100, 200, 300):
        steps[step][LOSS] *= 1.8
    steps[400][GRADIENT] *= 100
    blips, jump = rank_incidents(judged(steps)[1])
    assert [(one.severity, one.step) for one in (blips, jump)] == [("info", 100), ("warning", 400)]
    assert "came back 2 times, last at step 300" in blips.message


@pytest.mark.parametrize("fitted_for", [20, 1500], ids=["just fitted", "long fitted"])
@pytest.mark.parametrize(
    ("loss", "at", "severity"),
    [(0.25, GRADIENT, "info"), (0.005, GRADIENT, "warning"), (9, GRADIENT, "warning"), (0.25, OUTPUT, "warning")],
    ids=["a hard example", "the gradient alone", "more than an example", "an activation"],
)
def test_one_hard_example_does_a_fitted_model_no_harm(fitted_for, loss, at, severity):
    """A pretrained DistilBERT fell so within 80 steps. A wrong answer then multiplied its gradients by 1,000."""
    losses = [0.7] * 25 + np.geomspace(0.7, 0.004, 55).tolist() + [0.004] * fitted_for
    steps = [{LOSS: one, OUTPUT: value, GRADIENT: value} for one, value in zip(losses, noise(2000, 0.02), strict=False)]
    last = {**steps[-1], LOSS: loss, at: {"norm": 2000, "numel": 4}}
    (incident,) = rank_incidents(judged([*steps, last], rules=["spike"])[1])
    assert (incident.severity, incident.step) == (severity, len(steps))


@pytest.mark.parametrize(
    ("usual", "rise", "severity"), [(5e-4, 100, "info"), (5e-4, 4000, "warning"), (1, 100, "warning")]
)
def test_an_example_that_is_nearly_wrong_lifts_a_fitted_model_s_gradients_far_more_than_its_loss(usual, rise, severity):
    """A pretrained DistilBERT's loss so rose 4 times, and the norm of its gradients 100 times."""
    # The loss is too noisy to be flagged itself.
    steps = [{LOSS: usual * loss, GRADIENT: value} for loss, value in zip(noise(100, 0.4), noise(100), strict=True)]
    (incident,) = rank_incidents(judged([*steps, {LOSS: 3 * usual, GRADIENT: rise}], rules=["spike"])[1])
    assert (incident.severity, incident.step) == (severity, 100)


@pytest.mark.parametrize(("length", "severity"), [(3, "info"), (7, "info"), (8, "warning")])
def test_a_fitted_loss_does_harm_once_it_stays_high_for_longer_than_hard_examples_come_in_a_row(length, severity):
    losses = [0.004 * value for value in noise(100)] + [0.4] * length + [0.004] * 20
    (incident,) = rank_incidents(judged([{LOSS: loss} for loss in losses], rules=["spike"])[1])
    assert (incident.severity, incident.step) == (severity, 100)


@pytest.mark.parametrize(
    ("last", "expected"),
    [([40], []), ([90], [700]), ([40] * 8, [700]), ([40] * 8 + [0.3] * 42 + [40], [700, 750])],
    ids=["as before", "higher", "lasting", "after one that lasted"],
)
def test_jumps_of_the_loss_that_keep_coming_are_warnings_only_three_times(last, expected):
    """A class with 0.2% of the examples and a weight of 400 gave 41 such jumps in 5,000 steps."""
    losses = [0.3 * value for value in noise(700)] + last
    losses[100:700:100] = [50] * 6
    incidents = rank_incidents(judged([{LOSS: loss, GRADIENT: loss} for loss in losses], rules=["spike"])[1])
    assert [one.step for one in incidents if one.severity == "warning"] == [100, 200, 300, *expected]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("swings", "jumps", "expected"),
    [(LOSS, GRADIENT, [("warning", 600)]), (LOSS, LOSS, []), (GRADIENT, GRADIENT, [])],
    ids=["the gradient outruns the loss", "it follows the loss", "it swings by itself"],
)
def test_a_gradient_that_swings_with_a_fitted_loss_is_judged_against_that_loss(swings, jumps, expected, seed):
    """A fine-tuned DINOv2 had losses from 0.0005 to 0.5 at random, and gradients nearly in proportion to them."""
    swing = [*np.exp(np.random.default_rng(seed).uniform(-3.5, 3.5, 600)), 1000]
    losses = [0.015 * value if swings == LOSS else 0.015 for value in swing[:-1]] + [15 if jumps == LOSS else 0.015]
    steps = [{LOSS: loss, GRADIENT: a * b} for loss, a, b in zip(losses, swing, noise(601, 0.4, seed), strict=True)]
    steps = [{**rows, Series("scalars", "grad_norm"): rows[GRADIENT]} for rows in steps]
    assert [(one.severity, one.step) for one in rank_incidents(judged(steps, rules=["spike"])[1])] == expected


@pytest.mark.parametrize("at", [OUTPUT, GRADIENT])
@pytest.mark.parametrize("harmful", [300, 1800])
def test_blips_that_keep_coming_do_not_take_in_a_harmful_spike(at, harmful):
    """GPT-2 has such blips, whenever a batch holds a token that gets a huge activation. By step 1,800, over 200."""
    steps = [{OUTPUT: value, GRADIENT: value} for value in noise(harmful + 1, 0.02)]
    for rows in steps[30::7]:
        rows[OUTPUT] *= 10
    steps[harmful][at] *= 1000
    blips, jump = rank_incidents(judged(steps)[1])
    assert (blips.severity, blips.step, blips.count) == ("info", 30, len(steps[30::7]))
    assert ("at least 199 times" in blips.message) == (harmful == 1800)
    assert f"last at step {range(30, harmful, 7)[-1]}." in blips.message
    assert (jump.severity, jump.step, jump.name) == ("warning", harmful, at.name)


@pytest.mark.parametrize("first", [OUTPUT, GRADIENT])
@pytest.mark.parametrize("second", [OUTPUT, GRADIENT])
@pytest.mark.parametrize("length", [1, 2])
def test_blips_do_not_keep_a_harmful_spike_open_for_the_next(first, second, length):
    steps = [{OUTPUT: value, GRADIENT: value} for value in noise(400, 0.02)]
    for step in range(30, 400):
        steps[step][OUTPUT] *= 10 if step % 7 < length else 1
    steps[102][first] *= 1000
    steps[305][second] *= 1000
    incidents = rank_incidents(judged(steps)[1])
    assert [(one.severity, one.step) for one in incidents] == [("info", 35), ("warning", 102), ("warning", 305)]
    assert [one.name for one in incidents[1:]] == [first.name, second.name]
    assert incidents[1].last_step < 130


def test_a_first_blip_is_the_origin_of_a_harmful_spike_soon_after():
    steps = [{OUTPUT: value, GRADIENT: value} for value in noise(60, 0.02)]
    steps[40][OUTPUT] *= 10
    steps[45][GRADIENT] *= 1000
    (incident,) = rank_incidents(judged(steps)[1])
    assert (incident.severity, incident.step, incident.name, incident.last_step) == ("warning", 40, OUTPUT.name, 45)


def test_a_spike_that_harms_one_rank_takes_in_the_blips_of_the_others():
    def episodes(rank, factor):
        return judged([{OUTPUT: value} for value in [*noise(40, 0.02), factor]], rank)[1]

    (incident,) = rank_incidents([*episodes(0, 1000), *episodes(1, 10), *episodes(2, 10)])
    assert (incident.severity, incident.ranks) == ("warning", [0, 1, 2])


def test_a_lasting_jump_is_one_incident_and_then_the_new_level():
    values = noise(50) + [100 * value for value in noise(150)]
    values[180] = 1e5
    incidents = rank_incidents(judged([{GRADIENT: value} for value in values])[1])
    assert [(incident.step, incident.last_step) for incident in incidents] == [(50, 99), (180, 180)]
    assert incidents[0].expected == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize(
    ("usual", "later", "largest", "expected"),
    [(8e-6, 2e-3, 1, []), (8e-6, 100, 1, [45]), (2e-3, 0.5, 1, [45]), (2e-2, 5, 3e3, [45])],
    ids=["a layer that starts at zero wakes", "it outgrows its peers", "a small layer", "one beside a huge layer"],
)
def test_an_activation_that_rises_from_next_to_nothing_is_no_spike(usual, later, largest, expected):
    peers = {Series("actv", f"{name}.output", 0, 0): size for name, size in {"b": 0.5, "c": 1, "d": largest}.items()}
    values = [usual * value for value in noise(45, 0.02)] + [later]
    assert judged([{OUTPUT: value, **peers} for value in values], rules=["spike"])[0] == expected


def test_a_mask_of_minus_infinity_is_no_fault_and_is_not_blamed_for_one():
    mask = {Series("actv", "a.input_mask", 0, 0): {"min": -INF, "max": 0, "infs": 3, "nans": 0}}
    flagged, (episode,) = judged([{**mask, OUTPUT: 1.0}, {**mask, OUTPUT: NAN}])
    assert (flagged, episode.origin.name) == ([1], "a.output")
    _, (episode,) = judged([{OUTPUT: 1.0, LOSS: 1.0}, {OUTPUT: -INF, LOSS: INF}])
    assert episode.origin.name == "a.output"


@pytest.mark.parametrize(
    ("mute", "expected"),
    [("non_finite", []), ("a", [1]), ("re:^w$", [0]), ({"rule": "spike", "name": "a"}, [0, 1]), ({"name": "*"}, [])],
)
def test_muting_by_rule_and_name(mute, expected):
    assert judged([{OUTPUT: NAN, GRADIENT: 1}, {OUTPUT: 1, GRADIENT: NAN}], mute=[mute])[0] == expected


def test_a_fault_elsewhere_is_another_incident_and_a_relapse_is_not():
    steps = [{OUTPUT: NAN if step in (2, 6) else 1, GRADIENT: NAN if step == 9 else 1} for step in range(12)]
    incidents = rank_incidents(judged(steps)[1])
    assert [(one.name, one.step, one.last_step, one.count) for one in incidents] == [
        ("a.output", 2, 6, 2),
        ("w", 9, 9, 1),
    ]


def test_a_spike_does_not_swallow_the_nan_that_follows_it():
    incidents = rank_incidents(judged([{GRADIENT: value} for value in [1.0] * 30 + [1e3, 1e9, NAN]])[1])
    assert [(incident.rule, incident.step) for incident in incidents] == [("spike", 30), ("non_finite", 32)]


@pytest.mark.parametrize(("kind", "first"), [("actv", 0), ("actv_grad", 1)])
def test_pipeline_stages_ascend_forward_and_descend_backward(kind, first):
    episodes = [judged([{Series(kind, "a.output", 0, 0): NAN}], 1 - stage, stage)[1][0] for stage in (0, 1)]
    assert rank_incidents(episodes)[0].pp_stage == first


def test_a_rank_that_made_a_nan_outranks_one_that_received_it():
    received = judged([{Series("actv", "a.input", 0, 0): NAN, OUTPUT: NAN}], rank=0)[1]
    made = judged([{Series("actv", "a.input", 0, 0): 1, OUTPUT: NAN}], rank=1)[1]
    assert rank_incidents(received + made)[0].rank == 1


@pytest.mark.parametrize(
    ("pp_stage", "vpp_stage", "severity"), [(0, 0, "warning"), (1, 0, "info"), (0, 1, "info")], ids=str
)
def test_only_the_first_stage_s_input_is_a_batch_that_must_be_steady(pp_stage, vpp_stage, severity):
    steps = [{Series("actv", ".input", vpp_stage, 0): size} for size in [1.0] * 30 + [10.0] * 4 + [1.0]]
    assert [episode.severity for episode in judged(steps, pp_stage=pp_stage, rules=["spike"])[1]] == [severity]


@pytest.mark.parametrize(("pp_stage", "found"), [(0, [".input"]), (1, [])])
def test_a_later_stage_s_input_may_grow_towards_large_targets_as_a_batch_may_not(pp_stage, found):
    def step(size):
        tensor = {"norm": 8 * size, "numel": 64}
        error = {"norm": 100.0, "numel": 64, "absmax": 50.0}
        outputs = {Series("actv", ".output", 0, 0): tensor, Series("actv_grad", ".output", 0, 0): error}
        return {Series("actv", ".input", 0, 0): tensor, **outputs}

    steps = [step(1.15 ** max(0, number - 30)) for number in range(70)]
    assert [episode.origin.name for episode in judged(steps, pp_stage=pp_stage, rules=["growth"])[1]] == found


@pytest.mark.parametrize(("loss", "has_doubt"), [(1.0, True), (-1.0, False)])
def test_a_gradient_norm_after_a_gap_raises_no_doubt_where_the_loss_has_no_floor(loss, has_doubt):
    config, runner = MonitorConfig(alert={"rules": ["growth"]}).alert, RuleRunner(0, 0)
    runner.configure(config.build_rules(), config.build_mutes())
    for step in range(301):
        norm = {Series("scalars", "grad_norm"): 1e4 if step == 300 else 1.0} if step % 300 < 30 else {}
        runner.judge(last := record(step, {LOSS: loss, Series("scalars", "full_step"): float(bool(norm)), **norm}))
    assert bool(runner.suspicions(last)) == has_doubt
