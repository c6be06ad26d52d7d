"""What an unedited script trains is found, whatever its form. Each script runs in a process of its own."""

import json

import pytest

import trainmon
from tests.support import OUTPUT
from trainmon.analysis.report import analyse
from trainmon.store.runs import find_runs

pytestmark = pytest.mark.slow

HEAD = """
import copy, os, torch
from torch import nn
from trainmon.autostart.starter import STARTER

STARTER.install()

class Net(nn.Sequential):
    def __init__(self, outputs=2):
        super().__init__(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))

def adam(*models):
    return torch.optim.Adam([parameter for model in models for parameter in model.parameters()])

def train(forward, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        forward(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()
"""
NET = {"0.weight", "2.weight"}
# Each script comes with the weights and the steps of each run that it should leave.
SCRIPTS = {
    "a teacher runs first, and an average is kept": (
        """
teacher, model = Net(4), Net()
average, optimizer = copy.deepcopy(model), adam(model)
train(lambda x: model(teacher(x).detach()), optimizer)
""",
        [(NET, [0, 1, 2])],
    ),
    "the model overrides how its members are listed": (
        """
class Grouped(Net):
    modules = ["a list of its own"]
    def named_parameters(self, prefix=""):
        return super().named_parameters(prefix)
    def parameters(self):
        return [{"params": [weight]} for _, weight in self.named_parameters()]
model = Grouped(); train(model, torch.optim.Adam(model.parameters()))
""",
        [(NET, [0, 1, 2])],
    ),
    "forward is called directly": ("model = Net(); train(model.forward, adam(model))", [(NET, [0, 1, 2])]),
    "the forward is in a closure, under a scheduler": (
        """
model, x = Net(), torch.randn(5, 4)
optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
def closure():
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    return loss
for _ in range(3):
    optimizer.step(closure); scheduler.step()
""",
        [(NET, [0, 1, 2])],
    ),
    "the optimizer's step is compiled": (
        """
model = Net(); optimizer = adam(model)
optimizer.step = torch.compile(optimizer.step, backend="eager")
train(model, optimizer)
""",
        [(NET, [0, 1, 2])],
    ),
    "the optimizer is copied": (
        "model = Net(); model, optimizer = copy.deepcopy((model, adam(model))); train(model, optimizer)",
        [(NET, [0, 1, 2])],
    ),
    "two models share an optimizer": (
        "first, second = Net(4), Net(); train(lambda x: second(first(x)), adam(first, second))",
        [({f"{model}.{name}" for model in ("Net", "Net_2") for name in NET}, [0, 1, 2])],
    ),
    "a GAN steps in another order than it was built": (
        """
class Critic(Net): ...
generator, critic = Net(4), Critic(1)
makes, judges = adam(generator), adam(critic)
for _ in range(3):
    train(lambda x: critic(generator(x).detach()), judges, 1)
    train(lambda x: critic(generator(x)), makes, 1)
""",
        [({f"{model}.{name}" for model in ("Net", "Critic") for name in NET}, [0, 1, 2])],
    ),
    "the optimizer is made again": (
        "model = Net()\nfor rate in (0.1, 0.01):\n    train(model, torch.optim.SGD(model.parameters(), rate), 2)",
        [(NET, [0, 1, 2, 3])],
    ),
    "cross-validation drops its models": (
        "for fold in range(3):\n    model = Net(); train(model, adam(model), 2)",
        [(NET, [0, 1])] * 3,
    ),
    "cross-validation keeps its models": (
        """
import threading
models = []
for fold in range(5):
    models.append(Net()); train(models[-1], adam(models[-1]), 2)
assert sum(thread.name == "trainmon-worker" for thread in threading.enumerate()) == 2
""",
        [(NET, [0, 1])] * 5,
    ),
    "a trained model becomes part of another": (
        "body = Net(4); train(body, adam(body)); whole = nn.Sequential(body, Net()); train(whole, adam(whole), 2)",
        [(NET, [0, 1, 2]), ({f"{part}.{name}" for part in "01" for name in NET}, [0, 1])],
    ),
    "the model is compiled": (
        "model = Net(); optimizer = adam(model); train(torch.compile(model, backend='aot_eager'), optimizer)",
        [(NET, [0, 1, 2])],
    ),
    "a function that calls it is compiled": (
        "model = Net(); train(torch.compile(lambda x: model(x), backend='aot_eager', fullgraph=True), adam(model))",
        [(NET, [1, 2])],
    ),
    "the script has a monitor": (
        """
import trainmon
model = Net(); optimizer = adam(model)
trainmon.TrainerMon({"targets": "0"}).set_monitor(model, optimizer)
train(model, optimizer)
""",
        [({"0.weight"}, [0, 1, 2])],
    ),
    "the script makes its monitor late": (
        """
model = Net(); optimizer = adam(model)
train(model, optimizer, 1)
import trainmon
trainmon.TrainerMon({"targets": "0"}).set_monitor(model, optimizer)
train(model, optimizer)
other = Net(); train(other, adam(other))
""",
        [(NET, [0]), ({"0.weight"}, [0, 1, 2])],
    ),
}


def found_runs():
    frames = [trainmon.load(OUTPUT, kinds="grad_reduced", run=run.id) for run in find_runs(OUTPUT, [])]
    return [({name for name in frame.name if name.endswith("weight")}, sorted(set(frame.step))) for frame in frames]


@pytest.mark.parametrize("form", SCRIPTS)
def test_each_training_makes_one_run(form, start):
    source, expected = SCRIPTS[form]
    process = start(f"{HEAD}{source}\nassert nn.Module.__call__ is nn.Module._wrapped_call_impl")
    assert process.wait() == 0, process.output
    assert found_runs() == expected
    reports = [analyse(OUTPUT, run.id) for run in find_runs(OUTPUT, [])]
    assert {(report.standing.status, len(report.incidents)) for report in reports} == {("finished", 0)}


def test_tensors_outside_any_module_are_left_alone(start):
    process = start(f"{HEAD}x = torch.ones(4, requires_grad=True); train(lambda y: x * y, torch.optim.SGD([x]))")
    assert (process.wait(), process.output, OUTPUT.exists()) == (0, "", False)


RANKS = """
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = Net()
"""
ENGINES = {
    "DDP": "optimizer = adam(model); train(nn.parallel.DistributedDataParallel(model), optimizer)",
    "ZeroRedundancyOptimizer": """
from torch.distributed.optim import ZeroRedundancyOptimizer
train(nn.parallel.DistributedDataParallel(model), ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
""",
    "FSDP2": """
from torch.distributed.fsdp import fully_shard
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
for part in (model[0], model):
    fully_shard(part, mesh=mesh)
train(model, adam(model))
""",
    "pipeline": """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
rank = torch.distributed.get_rank()
for name in ("0", "1") if rank else ("2",):
    setattr(model, name, nn.Identity())
stage, optimizer = PipelineStage(model, rank, 2, torch.device("cpu")), adam(model)
schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
for _ in range(3):
    optimizer.zero_grad()
    schedule.step(target=torch.randn(4, 2)) if rank else schedule.step(torch.randn(4, 4))
    optimizer.step()
""",
}


@pytest.mark.parametrize("engine", ENGINES)
def test_the_ranks_of_an_engine_make_one_run(engine, start):
    process = start(f"{HEAD}{RANKS}torch.manual_seed(int(os.environ['RANK'])){chr(10)}{ENGINES[engine]}", torchrun=2)
    assert process.wait() == 0, process.output
    report = analyse(OUTPUT)
    assert (found_runs(), report.ranks, report.incidents) == ([(NET, [0, 1, 2])], {0, 1}, [])


@pytest.mark.parametrize(("config", "budget"), [({"ndigits": 5}, 0.02), ({"budget": None}, None)])
def test_a_config_keeps_the_budget_unless_it_sets_one(config, budget, start):
    setting = f"open('c.json', 'w').write({json.dumps(config)!r}); os.environ['TRAINMON_RUN'] = 'c.json'"
    assert start(f"{HEAD}{setting}; model = Net(); train(model, adam(model))").wait() == 0
    assert find_runs(OUTPUT, [])[0].folders[0].metadata.config["budget"] == budget


def test_a_bad_config_ends_the_script_with_one_line_before_its_first_forward(start):
    process = start(f"{HEAD}os.environ['TRAINMON_RUN'] = 'lite'; model = Net(); train(model, adam(model))")
    assert process.wait() == 1
    assert process.output == "trainmon: error: config lite: no such file or preset; did you mean 'light'?\n"
