"""Trains once for each private name of torch in the arguments, in a child that imported trainmon without that name.

Torch needs the name itself, so it comes back after the import. Each child leaves `<number>.json`.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import sys
import traceback
import types
from pathlib import Path

import numba
import pandas  # noqa: F401
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

SOURCES = ["activations", "activation_gradients", "gradients", "parameters", "optimizer", "batches", "attention"]


@contextlib.contextmanager
def removed(name):
    module, _, path = name.partition(":")
    *owners, last = path.removesuffix(".__code__").split(".")
    owner = pkgutil.resolve_name(".".join([module, *owners]))
    if isinstance(owner, type | types.ModuleType) and last in vars(owner) and not module.endswith("config"):
        kept = vars(owner)[last]
        with contextlib.suppress(AttributeError, TypeError):
            delattr(owner, last)
            yield
            setattr(owner, last, kept)
            return
    # Python cannot remove a member of an enum, a native type or a config module.
    resolve, pkgutil.resolve_name = pkgutil.resolve_name, lambda one: resolve(f"{one}_gone" if one == name else one)
    yield
    pkgutil.resolve_name = resolve


class Net(nn.Module):
    def __init__(self, compiles):
        super().__init__()
        self.attention, self.head = nn.MultiheadAttention(4, 2), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        if compiles:
            self.head = torch.compile(self.head, backend="aot_eager")

    def forward(self, x):
        return self.head(checkpoint(lambda x: self.attention(x, x, x)[0], x, use_reentrant=False))


def train(compiles, monitor=None):
    torch.manual_seed(0)
    model = Net(compiles)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 4.0)
    with monitor.set_monitor(model, optimizer) if monitor else contextlib.nullcontext():
        for batch in DataLoader(torch.randn(6, 3, 4), 2):
            scaler.scale(model(batch).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return [one.detach() for one in model.parameters()]


def outcome(name, compiles, plain):
    with removed(name):
        engines = importlib.import_module("trainmon.engines")
        for module in pkgutil.walk_packages(engines.__path__, "trainmon.engines."):
            importlib.import_module(module.name)
    import trainmon

    monitor = trainmon.TrainerMon({"collect": SOURCES, "format": "api", "output_dir": f"output{os.getpid()}"})
    is_same = all(map(torch.equal, train(compiles, monitor), plain))
    notes = {note["name"]: note["reason"] for note in monitor._last_results.supervisor._errors.listing()}
    return {"is_same": is_same, "notes": notes, "kinds": sorted(set(monitor.latest().kind))}


if __name__ == "__main__":
    torch.set_num_threads(1)
    wanted = json.loads(sys.argv[1])
    for name in wanted:
        pkgutil.resolve_name(name)
    plain = {compiles: train(compiles) for compiles in (False, True)}
    numba.njit(lambda: 0)()  # Numba loads most of itself at the first compilation.
    gc.freeze()  # Each child's collector would otherwise walk all of torch.
    for number, (name, compiles) in enumerate(wanted.items()):
        if not os.fork():
            try:
                result = outcome(name, compiles, plain[compiles])
            except BaseException:
                result = {"error": traceback.format_exc()}
            Path(f"{number}.json").write_text(json.dumps(result))
            os._exit(0)
        os.wait()
