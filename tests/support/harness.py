"""Runs a training loop three times: plainly, under the monitor, and with plain hooks that keep whole tensors.

A loop is `loop(model, optimizer, run)`. It calls `run.backward(loss)` and `run.update(optimizer)` where it would
call `loss.backward()` and `optimizer.step()`, which is all that those do in the first two runs.
"""

import contextlib
from collections import Counter

import pandas as pd
import torch

import trainmon
from tests.support import ALL_OPS, OUTPUT
from tests.support.reference import assert_statistics

ACTIVATIONS = ("actv", "actv_grad")


class Plain:
    monitor = None

    def __init__(self):
        self.trace = []

    def backward(self, loss, scaler=None, **arguments):
        self.trace.append(loss.detach().clone())
        (scaler.scale(loss) if scaler else loss).backward(**arguments)

    def update(self, optimizer, step=None, ends_step=True):
        (step or optimizer.step)()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.trace += [parameter.grad.to_dense().clone() for parameter in parameters if parameter.grad is not None]

    def evaluating(self):
        return contextlib.nullcontext()


class Keeper(Plain):
    """`kept` maps (kind, name, step, micro step, call) to a tensor. Only lone inputs and outputs are kept."""

    def __init__(self, model, prefixes):
        super().__init__()
        self._prefixes = prefixes
        self.kept, self.step, self.micro_step, self.scale = {}, 0, 0, 1.0
        self._calls, self._is_evaluating, self._unreduced = Counter(), False, {}
        self._models = model if isinstance(model, dict) else {"": model}
        for prefix, root in self._models.items():
            for name, module in root.named_modules(prefix=prefix):
                if name.startswith(prefixes):
                    self._hook(name, module)

    def _hook(self, name, module):
        open_calls = []

        def before(module, args, kwargs):
            open_calls.append(self._calls[name])
            self._calls[name] += not self._is_evaluating
            given = [value for value in (*args, *kwargs.values()) if value is not None]
            if len(given) == 1:
                self._keep(f"{name}.input", open_calls[-1], given[0])

        module.register_forward_pre_hook(before, with_kwargs=True)
        module.register_forward_hook(
            lambda module, args, output: self._keep(f"{name}.output", open_calls.pop(), output)
        )

    def _keep(self, name, call, tensor):
        if isinstance(tensor, torch.Tensor) and not self._is_evaluating:
            key = (name, self.step, self.micro_step, call)
            self.kept[("actv", *key)] = tensor.detach().clone()
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: self._keep_gradient(key, gradient))

    def _keep_gradient(self, key, gradient):
        if gradient is not None and key[1:3] == (self.step, self.micro_step):
            self.kept[("actv_grad", *key)] = gradient.detach().double() / self.scale

    def _named(self):
        named = (item for prefix, root in self._models.items() for item in root.named_parameters(prefix=prefix))
        return [(name, parameter) for name, parameter in named if name.startswith(self._prefixes)]

    def _keep_weight(self, kind, name, tensor):
        self.kept[kind, name, self.step, None, None] = tensor.detach().double().clone()

    def backward(self, loss, scaler=None, **arguments):
        self.scale = scaler.get_scale() if scaler else 1.0
        super().backward(loss, scaler, **arguments)
        self._unreduced = {name: p.grad.double() / self.scale for name, p in self._named() if p.grad is not None}
        self.micro_step += 1
        self._calls.clear()

    def update(self, optimizer, step=None, ends_step=True):
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        weights = [(name, parameter) for name, parameter in self._named() if id(parameter) in held]
        before = {name: parameter.detach().double().clone() for name, parameter in weights}
        (step or optimizer.step)()
        for name, parameter in weights:
            self._keep_weight("param_origin", name, before[name])
            if parameter.grad is not None:
                self._keep_weight("grad_unreduced", name, self._unreduced[name])
                self._keep_weight("grad_reduced", name, parameter.grad)
            if parameter.requires_grad:
                self._keep_weight("param_updated", name, parameter)
                if before[name].numel() <= 1024 and before[name].any():
                    self._keep_weight("update", name, (parameter - before[name]) / before[name].norm())
            for kind, state in optimizer.state.get(parameter, {}).items():
                if isinstance(state, torch.Tensor) and state.dim():
                    self._keep_weight(kind, name, state)
        if ends_step:
            self.step, self.micro_step = self.step + 1, 0

    @contextlib.contextmanager
    def evaluating(self):
        self._is_evaluating = True
        yield
        self._is_evaluating = False


def _outcome(model, optimizer, run):
    models = model.values() if isinstance(model, dict) else [model]
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    states = [value for one in optimizers for state in one.state.values() for value in state.values()]
    tensors = [*run.trace, *(t for one in models for t in one.state_dict().values()), *states, torch.get_rng_state()]
    tensors += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [tensor.detach().to_dense() for tensor in tensors if isinstance(tensor, torch.Tensor)]


def run_plain_and_monitored(build, loop, config=None):
    """Gives what the plain run and the monitored one ended with: losses, gradients, weights, state and RNG."""
    outcomes = []
    for is_monitored in (False, True):
        torch.manual_seed(0)
        model, optimizer = build()
        run = Plain()
        if is_monitored:
            run.monitor = trainmon.TrainerMon({"ops": ALL_OPS, **(config or {})}).set_monitor(model, optimizer)
        with run.monitor or contextlib.nullcontext():
            loop(model, optimizer, run)
        outcomes.append(_outcome(model, optimizer, run))
    return outcomes


def assert_harmless(build, loop, config=None):
    """Training is the same, bit for bit, with the monitor on. Gives what it recorded."""
    for plain, monitored in zip(*run_plain_and_monitored(build, loop, config), strict=True):
        assert torch.equal(plain.flatten().view(torch.uint8), monitored.flatten().view(torch.uint8))
    return trainmon.load(OUTPUT)


def keep(build, loop, prefixes=""):
    torch.manual_seed(0)
    model, optimizer = build()
    keeper = Keeper(model, prefixes)
    loop(model, optimizer, keeper)
    return keeper.kept


def rows_by_key(frame):
    rows = {}
    for row in frame[~frame.kind.isin(["scalars", "batch"])].to_dict("records"):
        place = [None if pd.isna(row.get(column)) else row[column] for column in ("micro_step", "call")]
        rows[(row["kind"], row["name"], row["step"], *place)] = row
    return rows


def assert_true(frame, kept, is_complete=True, rtol=1e-5):
    """Each kept tensor has its row, with its statistics. If `is_complete`, there is no other row either."""
    rows = rows_by_key(frame)
    assert kept
    assert sorted(kept.keys() - rows.keys(), key=str) == []
    if is_complete:
        assert sorted(rows.keys() - kept.keys(), key=str) == []
    for key, tensor in kept.items():
        assert_statistics(rows[key], tensor, key, rtol=rtol)
        assert key[0] == "update" or rows[key]["shape"] == str(list(tensor.shape)), key


def check(build, loop, twin=None, is_complete=True, config=None):
    """`twin` builds the same model in a form that plain hooks can follow: nothing in place, no checkpoints."""
    frame = assert_harmless(build, loop, config)
    assert_true(frame, keep(twin or build, loop), is_complete)
    return frame


def simple_loop(steps=3, micro_steps=1, shape=(5, 4), clip=None):
    def loop(model, optimizer, run):
        for _ in range(steps):
            optimizer.zero_grad()
            for _ in range(micro_steps):
                run.backward(model(torch.randn(shape)).square().mean())
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            run.update(optimizer)

    return loop


def with_adamw(make_model):
    def build():
        model = make_model()
        return model, torch.optim.AdamW(model.parameters(), lr=1e-2)

    return build


def scalar(frame, name):
    """Step to value."""
    rows = frame[(frame.kind == "scalars") & (frame.name == name)]
    return dict(zip(rows.step, rows.value, strict=True))
