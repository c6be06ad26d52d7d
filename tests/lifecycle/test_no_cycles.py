"""With the garbage collector off, as torchtitan runs, no source may hold a tensor or leave a cycle behind."""

import contextlib
import gc
import weakref
from functools import partial
from typing import get_args

import pytest
import torch

from tests.support import torch_engines as engines
from tests.support.jobs import Job
from tests.support.models import mixer_net, train_step
from trainmon import TrainerMon
from trainmon.config import Source
from trainmon.runtime.session import MANY_WEIGHTS

EVERYTHING = {"collect": get_args(Source), "format": "api", "budget": None}


def alone(rank):
    model = mixer_net()
    optimizer = torch.optim.AdamW(model.parameters())
    return Job(model, optimizer, lambda step: train_step(model, optimizer))


def left_behind(rank, build, config):
    """How many more tensors live after 6 steps than before, and how many of all objects are then garbage."""
    job, counts = build(rank), []
    monitor = config and TrainerMon(config).set_monitor(job.model, job.optimizer)
    with monitor or contextlib.nullcontext():
        for step in range(10):
            job.train(step)
        gc.collect()
        gc.disable()
        try:
            for first in (10, 16):
                for step in range(first, first + 6):
                    job.train(step)
                    if monitor:
                        monitor.flush()
                counts.append(sum(issubclass(type(one), torch.Tensor) for one in gc.get_objects()))
            gc.set_debug(gc.DEBUG_SAVEALL)
            gc.collect()
            garbage = [type(one).__qualname__ for one in gc.garbage]
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
            gc.enable()
    return counts[1] - counts[0], garbage


def assert_adds_nothing(plain, monitored):
    assert monitored[0] <= plain[0]
    assert len(monitored[1]) <= len(plain[1]), sorted(set(monitored[1]))


@pytest.mark.parametrize("config", [{**EVERYTHING, "alert": {"action": "capture"}}, "auto"])
def test_one_process(config):
    assert_adds_nothing(left_behind(0, alone, None), left_behind(0, alone, config))


def train_and_return(monitor, references, has_error=False, spare_weights=1):
    job, batch = alone(0), torch.ones(1)
    job.model.spare = torch.nn.Parameter(torch.zeros(spare_weights), requires_grad=False)
    references.update(optimizer=weakref.ref(job.optimizer), batch=weakref.ref(batch))
    references.update({name: weakref.ref(weight) for name, weight in job.model.named_parameters()})
    with monitor.set_monitor(job.model, job.optimizer):
        for step in range(3):
            job.train(step)
        if has_error:
            job.model(None)


def living(references):
    return {name for name, reference in references.items() if reference() is not None}


@pytest.fixture
def no_collector():
    train_and_return(TrainerMon(EVERYTHING), {})  # Imports leave cycles of their own.
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("has_error", [False, True])
@pytest.mark.parametrize("config", [{**EVERYTHING, "alert": {"action": "capture"}}, "auto"], ids=["everything", "auto"])
def test_a_closed_monitor_keeps_its_results_and_nothing_of_the_script(config, has_error, no_collector):
    monitor, references = TrainerMon(config), {}
    with pytest.raises(TypeError) if has_error else contextlib.nullcontext():
        train_and_return(monitor, references, has_error)
    assert "batch" not in living(references)
    gc.collect()
    assert living(references) == set()
    assert (set(monitor.latest().step), monitor.state_dict()["step"]) == ({2 + has_error}, 3 + has_error)
    assert ("crashed" in [one.rule for one in monitor.incidents]) == has_error


def test_a_large_model_frees_that_of_the_last_fold(no_collector):
    train_and_return(TrainerMon("auto"), references := {})
    train_and_return(TrainerMon("auto"), {}, spare_weights=MANY_WEIGHTS)
    assert living(references) == set()


@pytest.mark.slow
@pytest.mark.parametrize("build", [partial(engines.ddp, has_hook=True), engines.fsdp2])
def test_two_ranks(two, build):
    for plain, monitored in zip(two(left_behind, build, None), two(left_behind, build, EVERYTHING), strict=True):
        assert_adds_nothing(plain, monitored)
