"""This module provides the callback for Hugging Face transformers: `Trainer(..., callbacks=[TrainmonCallback()])`."""

import base64
import copy
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from transformers import TrainerCallback, TrainerState

from trainmon.config import ConfigSource
from trainmon.engines.patches import Patches
from trainmon.integrations.checkpoint import lineage_of, pack, resume, save_rank_state, unpack
from trainmon.integrations.metrics import chosen_metrics
from trainmon.monitor import TrainerMon

__all__ = ["TrainmonCallback"]

_STATE_KEY = "trainmon"


class TrainmonCallback(TrainerCallback):
    """This callback monitors a transformers `Trainer`. Its `monitor` is the `TrainerMon` that is made from `config`."""

    def __init__(self, config: ConfigSource = None) -> None:
        self.monitor = TrainerMon(config)
        self._patches = Patches()
        self._loss: torch.Tensor | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()  # An earlier `train()` that raised has left its patches and hooks in place.
        saved = state.stateful_callbacks.get(_STATE_KEY) or {}
        saved = unpack(base64.b64decode(saved["packed"])) if "packed" in saved else saved
        resume(self.monitor, saved, state.global_step)
        self.monitor.set_monitor(kwargs["model"], kwargs["optimizer"], start_iteration=state.global_step)
        # The trainer saves this table with each checkpoint, and loads it on a resume.
        state.stateful_callbacks[_STATE_KEY] = lineage_of(self.monitor.state_dict())
        self._patches.wrap(TrainerState, "save_to_json", self._save_to_json)
        # No callback gets a step's loss, so it is summed from what the trainer passes to `backward`.
        self._patches.wrap(Accelerator, "backward", self._backward)

    def _save_to_json(self, method: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
        """Save the trainer's state with the monitor's in it, packed into one line so that the file stays readable."""
        packed = base64.b64encode(pack(own := self.monitor.state_dict())).decode()
        saved = copy.copy(state)
        saved.stateful_callbacks = {**state.stateful_callbacks, _STATE_KEY: {**lineage_of(own), "packed": packed}}
        return method(saved, *args, **kwargs)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        save_rank_state(self.monitor)

    def _backward(self, method: Callable[..., Any], accelerator: Any, loss: torch.Tensor, **kwargs: Any) -> Any:
        # The sum is a new tensor, since a CUDA graph overwrites its output at the next micro step.
        self._loss = loss.detach() + (0 if self._loss is None else self._loss)
        return method(accelerator, loss, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loss, self._loss = self._loss, None
        if loss is not None:
            self.monitor.log(loss=loss)
        self.monitor._on_trainer_step(state.global_step)  # noqa: SLF001

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs and "train_runtime" not in logs:  # The last entry sums up the whole run.
            self.monitor.log(**chosen_metrics(logs))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()

    def _end(self) -> None:
        self._patches.remove()
        self._loss = None
        self.monitor.close()
