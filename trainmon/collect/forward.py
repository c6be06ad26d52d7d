"""This module describes an outermost forward and its module calls, whose rows count once a backward reaches it."""

from typing import Any

from torch import nn

from trainmon.collect.buffers import OWN_SCALAR, ModuleKey, RowBuffer, seq_counter
from trainmon.collect.model_index import ModuleInfo
from trainmon.config import MonitorConfig
from trainmon.config.msprobe import selects_slot
from trainmon.schema import kinds, records
from trainmon.schema.records import Series
from trainmon.stats.table import StatTable
from trainmon.utils.patterns import Pattern

LOSS_FIELD = Series(OWN_SCALAR, records.LOSS)
_SOURCES = {kinds.ACTV: "activations", **dict.fromkeys((kinds.ACTV_GRAD, kinds.ACTV_GRAD_PART), "activation_gradients")}


class HookedModule:
    """A `HookedModule` pairs a module with the series under which its slots are recorded."""

    def __init__(self, info: ModuleInfo, config: MonitorConfig) -> None:
        self.info = info
        self.key: ModuleKey = (info.stage, info.name)
        self._kinds = [kind for kind, source in _SOURCES.items() if info.is_target and source in config.collect]
        self.is_recorded = bool(self._kinds)
        # A sentinel step reads the output of each block, and the inputs of each that follows no other.
        self.is_block = self.is_first_block = False
        # A backward has entered a forward at this module's output, so a sentinel step hooks that output's gradient too.
        self.is_anchor = False
        self.is_linear = getattr(info.module.forward, "__func__", None) is nn.Linear.forward
        chosen = () if config.msprobe.all_xy else config.msprobe.slots.items()
        self._slots = [slots for target, slots in chosen if Pattern(target).matches(info.name, info.stage)]
        self._series: dict[tuple[str, str, int], Series | None] = {}

    def series(self, kind: str, slot: str, call: int) -> Series | None:
        """Return the series for a slot of a call, or None if the config does not ask for that series."""
        try:
            return self._series[kind, slot, call]
        except KeyError:
            selected = (selects_slot(slots, slot, kind != kinds.ACTV) for slots in self._slots)
            wanted = kind in self._kinds and (not self._slots or any(selected))
            series = Series(kind, f"{self.info.name}.{slot}", self.info.stage, 0, call) if wanted else None
            self._series[kind, slot, call] = series
            return series


class Call:
    """A `Call` is one call of a module. The autograd nodes that it made have numbers in `[first_node, end_node)`."""

    __slots__ = ("end_node", "first_node", "hooked", "index")

    def __init__(self, hooked: HookedModule, index: int | None, first_node: int) -> None:
        self.hooked = hooked
        # In a recomputation, the index is None until a gradient shows which original call this one repeats.
        self.index = index
        self.first_node = self.end_node = first_node


class Forward:
    """A `Forward` holds the rows of one outermost call of the model.

    The hooks on its outputs keep it alive, so a forward that no backward can reach is freed with its graph,
    once a few others have followed it.
    """

    def __init__(self, stage: int, eps: float, is_full: bool, training: bool) -> None:
        self.is_full, self.training = is_full, training
        self.seq = next(seq_counter)
        self.rows = RowBuffer(StatTable(eps), stage)
        self.calls: dict[ModuleKey, int] = {}
        # These calls' gradients may arrive through a recomputation, as under a reentrant checkpoint.
        self.awaiting: dict[HookedModule, list[int]] = {}
        # The batch's tensors, by id, have these rows, which the outermost module's inputs share.
        self.batch_rows: dict[int, int] = {}
        self.is_counted = False
        self.has_failed = False
        # The output has a `loss` field that could get a gradient, and has got none so far.
        self.has_unused_loss = False
        self.backward_number = -1
        self.gradients = self.rows
        self.leaf_hooks: list[Any] = []

    def gradient_series(self, kind: str, call: Call, slot: str) -> Series | None:
        """Return the series for a slot's gradient, if it has one. Match a recomputed call to its original first."""
        if call.index is None and call.hooked in self.awaiting:
            # Gradients arrive in the reverse order of the calls.
            waiting = self.awaiting[call.hooked]
            call.index = waiting.pop() if waiting else 0
        return None if call.index is None else call.hooked.series(kind, slot, call.index)
