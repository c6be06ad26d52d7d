"""The beginnings of the training scripts that these tests run."""

import json

ALONE = """
import json, os, signal, sys, threading, time, torch
from tests.support.models import mlp_and_adamw, train_step
from trainmon import TrainerMon

model, optimizer = mlp_and_adamw()
monitor = TrainerMon(json.loads(sys.argv[1]) if sys.argv[1:] else {}).set_monitor(model, optimizer)

def train(steps=3):
    for _ in range(steps):
        train_step(model, optimizer)

def fail(*_):
    raise KeyError("out of luck")

def say_and_sleep(*_):
    print("asleep", flush=True)
    time.sleep(600)
"""

RANKS = """
import datetime, json, os, signal, sys, time, torch, torch.distributed as dist
from tests.support.models import mlp_and_adamw, train_step
from trainmon import TrainerMon

dist.init_process_group("gloo")
rank = dist.get_rank()
inner, optimizer = mlp_and_adamw()
model = torch.nn.parallel.DistributedDataParallel(inner)
monitor = TrainerMon(json.loads(sys.argv[1]) if sys.argv[1:] else {}).set_monitor(model, optimizer)

def train(steps=3):
    for _ in range(steps):
        train_step(model, optimizer)
"""


def stall_after(seconds, **args):
    return json.dumps({"alert": {"args": {"stalled": {"seconds": seconds, **args}}}})
