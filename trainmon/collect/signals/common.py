"""This module holds the helpers that the signals share, and the base of the signals that measure a forward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from trainmon.collect.buffers import Finish, StepBuffer, measure_key
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.events import StepEnd
from trainmon.collect.forward import Forward
from trainmon.collect.model_index import ModuleInfo
from trainmon.config import MonitorConfig
from trainmon.engines import compiler
from trainmon.engines.autograd import unintercepted
from trainmon.engines.dtensor import arrived
from trainmon.engines.float8 import decoded
from trainmon.engines.module_hooks import ModuleHooks
from trainmon.schema.records import Series
from trainmon.stats.streams import refuse_capture
from trainmon.stats.views import PLAIN_TYPES, Unobservable
from trainmon.utils.patterns import Patterns
from trainmon.utils.signal_handlers import raise_if_from_handler


def named_by(config: MonitorConfig, *features: Any) -> Patterns:
    """Return the patterns that msProbe's `l2_targets` gives for `features`. If there are none, `targets` applies."""
    return Patterns(name for feature in features for name in config.msprobe.l2_targets.get(feature, ()))


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of `tensor` as a detached dense tensor, or raise Unobservable."""
    refuse_capture(tensor.device)
    tensor = decoded(arrived(tensor))
    if type(tensor) not in PLAIN_TYPES or tensor.is_nested or tensor.is_meta or tensor.is_complex():
        raise Unobservable("its tensors are not plain ones of real numbers")
    if tensor.layout is not torch.strided:
        raise Unobservable("its tensors are sparse")
    return tensor.detach()


class ForwardSignal(Collector):
    """A `ForwardSignal` adds rows to the running training forward. It does not see into compiled code.

    A subclass sets `kind`, and `absence`, the phrase that says why a step may have no row.
    """

    kind: str
    absence: str
    needs_full_steps = True

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._forward: Forward | None = None
        self._modules: list[ModuleInfo] = []
        self._hooks: list[ModuleHooks] = []
        self._has_rows = False

    def begin_forward(self, forward: Forward) -> None:
        if self._modules is not self._index.modules:
            self._unhook()
            self._modules = self._index.modules
            self.follow([info for info in self._modules if not info.is_wrapper])
        self._forward = forward

    def end_forward(self) -> None:
        self._forward = None

    def follow(self, modules: Sequence[ModuleInfo]) -> None:
        """Choose and hook the modules to measure. This method runs again whenever the model's modules change."""
        raise NotImplementedError

    def hook(self, info: ModuleInfo, on_call: Callable[[ModuleInfo, Any, Any], None]) -> None:
        """Call `on_call(info, args, output)` after each eager call of the module within an observed forward."""
        guarded = self._errors.hook(self.component, on_call)

        def after(module: nn.Module, args: Any, output: Any) -> None:
            if not torch.compiler.is_compiling() and self._forward is not None and output is not None:
                guarded(info, args, output)

        compiler.never_compile(after.__code__)
        self._hooks += [ModuleHooks(info.module, _nothing, after)] if info.takes_hooks else []

    def add(
        self, info: ModuleInfo, measure: Callable[[], torch.Tensor | None], finish: Finish, name: str | None = None
    ) -> Series | None:
        """Add a row for the module to the running forward. `measure` runs now, and `finish` later on the host."""
        forward, name = self._forward, info.name if name is None else name
        numbers = self.measured(measure, self.kind, name)
        if forward is None or numbers is None:
            return None
        series = Series(self.kind, name, info.stage, 0)
        call = forward.calls.get(measure_key(series), 0)
        forward.calls[measure_key(series)], self._has_rows = call + 1, True
        forward.rows.add_measures(series := series._replace(call=call), numbers, finish)
        return series

    def measured(self, measure: Callable[[], torch.Tensor | None], kind: str, name: str) -> torch.Tensor | None:
        """Return the result of `measure`. If torch refuses it, note why the series is missing and return None."""
        try:
            with unintercepted():
                return measure()
        except RuntimeError as reason:
            raise_if_from_handler(reason)
            self._errors.not_observed(str(reason).partition("\n")[0], f"{kind}/{name}")
            return None

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        self.end_forward()
        if not self._has_rows and self._steps.has_work:
            self._errors.not_observed(f"{self.absence}, or only in compiled code, which it cannot see into", self.kind)

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def detach(self) -> None:
        self.end_forward()
        self._unhook()


def _nothing(*_: Any) -> None: ...
