"""The quick part of `scripts/score.sh`: every fault, and the healthy runs that need no download."""

import pandas as pd
import pytest
from scoring import peers
from scoring.healthy import HEALTHY
from scoring.trials import run_trial

from trainmon.demo.faults import FAULTS, LATER

SEED = 7
# Faults that take long to show run all their steps.
SLOW_TO_SHOW = ("negative-decay", "ascent", "spent-schedule", "logit-growth", "router-collapse", "dying-relu")
SHORTENED = {"gpt": 120, "noisy-gpt": 60, "moe": 100, "lstm": 100}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_the_first_incident_names_the_fault(name):
    trial = run_trial(name, SEED, None if name in SLOW_TO_SHOW else LATER + 5 if FAULTS[name].is_sudden else 25)
    assert trial.is_right, [str(incident) for incident in trial.incidents]
    assert trial.is_same_in_rescan
    assert all(incident.message and incident.advice for incident in trial.incidents)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in HEALTHY if name not in ("fine-tuning", "lora")])
def test_a_healthy_run_is_quiet(name):
    trial = run_trial(name, SEED, SHORTENED.get(name, 300))
    assert ([str(incident) for incident in trial.incidents], trial.is_same_in_rescan) == ([], True)


def rows(kind, name, column, values):
    cells = {"seq": 0, "micro_step": 0, "call": 0, "nans": 0, "infs": 0, "mean": 0.0, column: values}
    return pd.DataFrame({"kind": kind, "name": name, "step": range(len(values)), **cells})


def test_the_peers_rules_are_restated_rightly():
    assert peers.msprobe(rows("actv", "a", "norm", [1, 1.49, 1.52, 1, 2.0])).step.tolist() == [2, 4]
    losses = [1.0, 2.0] * 50
    losses[10], losses[70], losses[80], losses[90] = 5, 4, 7, float("nan")
    assert peers.six_sigma(rows("scalars", "loss", "value", losses)).step.tolist() == [80, 90]
