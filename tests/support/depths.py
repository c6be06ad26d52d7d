"""Runs under a budget, in which the test and not the machine's speed says which steps are full."""

import contextlib
from unittest import mock

import pytest

from tests.support.harness import scalar
from trainmon.collect import depth
from trainmon.collect.model_index import ModelIndex

# No step is this cheap, so only the first steps, every 256th and those after a suspicion are full.
SPARSE = {"budget": 1e-9, "record_interval": 1}
at_both_depths = pytest.mark.parametrize("config", [{}, SPARSE], ids=["in full", "in sentinel steps"])


@contextlib.contextmanager
def full_steps_at(chosen):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(depth.DepthSchedule, "is_full", lambda self, step, index, count: step in chosen)
        yield


def counting_builds():
    return mock.patch.object(ModelIndex, "_build", autospec=True, side_effect=ModelIndex._build)


def full_steps(frame):
    return [step for step, is_full in scalar(frame, "full_step").items() if is_full]
