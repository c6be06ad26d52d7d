"""Each training here has a fault of its process, not of its numbers: it dies, hangs, leaks or slows down."""

import os
import signal
import time
from typing import Any, ClassVar

import torch

from trainmon.demo.faults import LATER, Fault, fault
from trainmon.demo.trainings import Language, Shapes

PROCESS_FAULTS: dict[str, Fault] = {}


@fault("crash", LATER, PROCESS_FAULTS)
class TokenOutOfRange(Language):
    """A batch holds a token that the embedding does not have."""

    is_fatal = True

    def batch(self) -> Any:
        inputs, targets = super().batch()
        return inputs + 256 * (self.step == LATER), targets


@fault("out-of-memory", LATER, PROCESS_FAULTS)
class UncappedBatch(Shapes):
    """The loader has no cap on a batch's size, and one batch is far too large to fit."""

    is_fatal = True

    def batch(self) -> Any:
        inputs, targets = super().batch()
        # The batch is a view and the first layer's output fits no address space, so no real memory is at stake.
        return inputs[:1].expand(2**42, *inputs.shape[1:]) if self.step == LATER else inputs, targets


@fault("killed", LATER, PROCESS_FAULTS)
class KilledInBackward(Language):
    """The process is killed in the middle of a backward, as by the out-of-memory killer."""

    is_fatal = True

    def backward(self) -> torch.Tensor:
        if self.step == LATER:
            self.model.head.weight.register_hook(self._die)
        return super().backward()

    def _die(self, _: torch.Tensor) -> None:
        time.sleep(1.5)  # A real step is long enough for a heartbeat to fall within it.
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


@fault("stall", LATER, PROCESS_FAULTS)
class HungStorage(Language):
    """Reading one batch hangs for a while. The demo sets the rule's limit to 3 seconds."""

    rule_args: ClassVar = {"stalled": {"seconds": 3}}

    def batch(self) -> Any:
        time.sleep(5 if self.step == LATER else 0)
        return super().batch()


@fault("memory-leak", 0, PROCESS_FAULTS)
class KeptGraphs(Language):
    """The loop keeps each step's predictions for a later metric, together with their graphs."""

    def build(self) -> Any:
        self._predictions: list[torch.Tensor] = []
        return super().build()

    def train_step(self) -> torch.Tensor:
        loss = super().train_step()
        self._predictions.append(self.model(self.batch()[0]))
        return loss


@fault("slowdown", LATER, PROCESS_FAULTS)
class SlowStorage(Language):
    """The data's cache runs out, and each batch now comes from slow storage."""

    steps = LATER + 30

    def batch(self) -> Any:
        time.sleep(0.4 if self.step >= LATER else 0)
        return super().batch()
