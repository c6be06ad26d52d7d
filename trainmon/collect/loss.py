"""This module records the loss from the root of each backward, and in some steps what its graph shows."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
import torch

from trainmon.collect.buffers import LOSS_TERM, RowBuffer, StepBuffer
from trainmon.collect.collector import Collector, CollectorContext
from trainmon.collect.criteria import sample_term
from trainmon.collect.events import Backward, StepEnd, StepListener
from trainmon.collect.forward import Forward
from trainmon.collect.model_index import ModuleInfo
from trainmon.collect.slots import Slots
from trainmon.collect.strays import find_strays
from trainmon.collect.tokens import end_token_of, sample_tokens, token_inputs
from trainmon.engines.autograd import next_node_number, unintercepted
from trainmon.engines.engine import AnyOptimizer
from trainmon.engines.loss_graph import LossGraph, read_graph, watch_roots
from trainmon.engines.patches import Patches
from trainmon.schema import records
from trainmon.schema.evidence import REGRESSION, SAMPLED_ROWS, Evidence
from trainmon.schema.records import Series
from trainmon.stats import streams
from trainmon.stats.table import StatTable

MAX_TERMS = 4


class _Root(NamedTuple):
    """A `_Root` is the start of a backward that may yet turn out not to reach the parameters."""

    value: torch.Tensor
    graph: LossGraph | None
    samples: RowBuffer | None


class LossCollector(Collector):
    """The `LossCollector` sums the roots of the backward passes that lead up to each optimizer's step.

    The sum is named `loss`. If several optimizers have a loss of their own, the first one's is `loss_0`, and so on.
    """

    component = "the loss"

    def __init__(self, context: CollectorContext, logged_names: Container[str]) -> None:
        super().__init__(context)
        self._logged_names = logged_names
        self._root: _Root | None = None
        # These roots wait for an optimizer. Those that one has consumed follow, for each optimizer in turn.
        self._waiting: list[RowBuffer] = []
        self._waiting_grade = 0
        self._objectives: dict[object, list[RowBuffer]] = {}
        self._has_objectives = self._has_spread = self._has_critic = False
        # In the early steps, these describe the forwards since the last backward.
        self._tokens: Slots = []
        self._end_token: int | None = None
        self._nodes: list[range] = []
        self._patches = Patches()
        watch_roots(self._patches, self._errors.hook(self.component, self._on_root))

    def _on_root(self, root: torch.Tensor | None) -> None:
        # With several forwards, it is not known which one's tokens belong to the loss.
        self._root, nodes, tokens = None, self._nodes, self._tokens if len(self._nodes) == 1 else []
        self._nodes, self._tokens = [], []
        self._steps.dispatch(StepListener.before_backward)
        if root is None or not self._steps.observing or streams.is_capturing(root.device):
            return
        graph = samples = None
        with unintercepted():
            if self._steps.is_sampled and not self._waiting:
                graph, samples = read_graph(root), RowBuffer(StatTable(self._config.eps))
                for term in graph.terms[:MAX_TERMS]:
                    sample_term(samples, term)
                sample_tokens(samples, tokens, graph.terms, self._end_token)
                if nodes and not self._steps.has_ended_a_step:
                    evidence = self._steps.buffer.evidence
                    evidence.strays = evidence.strays or find_strays(root, self._index, nodes)
                self._has_critic = graph.has_other_terms and any(term.name == REGRESSION for term in graph.terms)
                graph.terms.clear()  # The terms hold the logits, which the backward must be free to release.
            self._root = _Root(root.detach(), graph, samples)

    def on_inputs(self, forward: Forward, module: ModuleInfo, inputs: Slots) -> None:
        if self._steps.is_early:
            self._tokens, self._end_token = token_inputs(inputs), end_token_of(module.module)
            self._nodes.append(range(next_node_number(), 0))

    def on_outputs(self, forward: Forward, outputs: Slots) -> None:
        if self._nodes:
            self._nodes[-1] = range(self._nodes[-1].start, next_node_number())
        if self._has_spread or not self._steps.is_sampled:
            return
        batched = (one for _, one in outputs if type(one) is torch.Tensor and not one.is_nested and one.ndim)
        output = next((one for one in batched if one.requires_grad and one.is_floating_point()), None)
        if output is None or len(output) < 4 or output.layout is not torch.strided or output.is_meta:
            return
        if output.numel() and not streams.is_capturing(output.device):
            self._has_spread = True
            with unintercepted():
                strides = (slice(None, None, -(-size // 3)) for size in output.shape[1:])
                sample = output[(slice(SAMPLED_ROWS), *strides)].float()
                forward.rows.add_note(torch.stack([sample.var(0).mean(), sample.square().mean()]), _note_spread)

    def end_backward(self, backward: Backward) -> None:
        root, self._root = self._root, None
        if root is None:
            return
        buffer = self._steps.buffer
        # An attack in eval mode may call `backward`. The loop clears those gradients, so their roots are no loss.
        if backward.grade > self._waiting_grade and buffer.evidence.has_discarded:
            self._waiting = []
        self._waiting_grade = max(backward.grade, self._waiting_grade) if self._waiting else backward.grade
        self._read_root(root.value, backward.scale)
        if root.graph is not None and root.samples is not None:
            buffer.row_buffers.append(root.samples)
            buffer.evidence.has_graph = True
            buffer.evidence.misuses.update(root.graph.misuses)
            buffer.evidence.has_other_terms |= root.graph.has_other_terms

    def after_replay(self, root: torch.Tensor, scale: torch.Tensor | None) -> None:
        self._read_root(root, scale)

    def _read_root(self, root: torch.Tensor, scale: torch.Tensor | None) -> None:
        rows = RowBuffer(self._steps.buffer.table)
        rows.add(Series(LOSS_TERM, records.LOSS), rows.table.read(root, scale), (), None)
        self._waiting.append(rows)

    def consume_gradients(self, optimizer: AnyOptimizer) -> None:
        self._consume(optimizer)

    def skip_update(self, optimizer: AnyOptimizer) -> None:
        self._consume(optimizer)

    def _consume(self, consumer: object) -> None:
        """Add the waiting roots to the step. If a closure runs many times, only its last run is kept."""
        if not self._waiting:
            return
        for rows in self._objectives.get(consumer, ()):
            rows.keep([])
        self._objectives[consumer], self._waiting = self._waiting, []
        self._has_objectives |= len(self._objectives) > 1
        # A loop that logs its loss only now and then would otherwise get two different losses in one series.
        if self._has_objectives or records.LOSS not in self._logged_names:
            self._steps.buffer.row_buffers += self._objectives[consumer]
        optimizers = self._setup.optimizers
        for one, roots in self._objectives.items() if self._has_objectives else ():
            number = next((number for number, listed in enumerate(optimizers) if listed is one), len(optimizers))
            for rows in roots:
                rows.series[:] = [Series(LOSS_TERM, f"{records.LOSS}_{number}")]

    def end_step(self, buffer: StepBuffer, end: StepEnd) -> None:
        if end is not StepEnd.SPLIT:
            self._consume(None)
        buffer.evidence.has_objectives = self._has_objectives
        buffer.evidence.has_moving_targets = self._has_objectives or self._has_critic
        self._objectives, self._root, self._has_spread = {}, None, False
        self._nodes, self._tokens = [], []

    def detach(self) -> None:
        self._patches.remove()


def _note_spread(evidence: Evidence, moments: np.ndarray) -> None:
    variance, square = moments
    evidence.output_spread = float(np.sqrt(variance / square)) if square else 0.0
