"""This module defines the rules on the attention and moe signals.

They are `logit_growth`, `entropy_collapse` and `router_collapse`.
"""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from trainmon.detect.rule import NOTHING, Flags, StepRule
from trainmon.detect.rules import streaks
from trainmon.schema import kinds
from trainmon.schema.records import StepRecord
from trainmon.schema.validation import Number, Positive, Settings

# A series' first values say what is usual for it: a pretrained model may have large logits and sharp heads.
WARM_UP = 10
SEEN, START = streaks.WIDTH, streaks.WIDTH + 1


class SignalRule(StepRule):
    """A `SignalRule` flags a series whose `measure` stays beyond a limit for `args.steps` steps in a row.

    A limit may depend on the series' start, which is the highest of its first `WARM_UP` values.
    """

    is_lasting = needs_full_steps = True
    baseline_width = START + 1
    measure: ClassVar[str]

    def beyond(self, values: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the values that are beyond their limit, and the limits. `start` is each series' start."""
        raise NotImplementedError

    def is_suspicious(self, record: StepRecord) -> bool:
        return not record.is_sentinel and streaks.is_under_way(self.baselines)

    def judge(self, record: StepRecord, usable: np.ndarray) -> Flags:
        rows = record.layout.rows_by_kind.get(self.needs[0])
        if rows is None or self.measure not in record.columns:
            return NOTHING
        column = record.columns.index(self.measure)
        rows = rows[usable[rows] & record.present[rows, column] & np.isfinite(record.values[rows, column])]
        slots = self.baselines.slots(record.layout)[rows]
        state, values = self.baselines.table[slots], record.values[rows, column]
        state[:, SEEN] += 1
        state[:, START] = np.maximum(state[:, START], values * (state[:, SEEN] <= WARM_UP))
        holds, limits = self.beyond(values, state[:, START])
        streaks.extend(state, holds, record.step, values, record.follows_gap)
        self.baselines.table[slots] = state
        return streaks.flags_of(rows, state, state[:, streaks.LENGTH] >= self.args.steps, column, limits, "")


class LogitGrowth(SignalRule):
    """`LogitGrowth` flags attention whose largest logit stays too high."""

    name = "logit_growth"
    needs, measure = (kinds.ATTENTION,), "max_logit"
    follows = ("entropy_collapse",)
    symptoms: ClassVar = {"": "has logits of up to {value:.4g}, where at most {expected:.4g} was expected"}
    advice: ClassVar = {
        "": "Normalise the queries and keys, or cap the logits. Check the scale of 1/sqrt(head size), lower the "
        "learning rate, or add weight decay on the projections."
    }
    # A logit over this value is too high whatever the series' start was.
    DIVERGING = 1e4

    class Args(Settings):
        """`max_logit` must exceed `max(limit, min(ratio * start, DIVERGING))` for `steps` steps in a row."""

        limit: Annotated[Number, Field(gt=0)] = 100.0
        ratio: Annotated[Number, Field(gt=1)] = 5.0
        steps: Positive = 5

    def beyond(self, values: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        limits = np.maximum(self.args.limit, np.minimum(self.args.ratio * start, self.DIVERGING))
        return values > limits, limits


class EntropyCollapse(SignalRule):
    """`EntropyCollapse` flags attention that has collapsed onto single keys."""

    name = "entropy_collapse"
    needs, measure = (kinds.ATTENTION,), "relative_entropy"
    follows = ("logit_growth",)
    symptoms: ClassVar = {
        "": "has collapsed onto single keys: its entropy is {value:.2%} of an even spread's, where over "
        "{expected:.2%} was expected"
    }
    advice = LogitGrowth.advice
    # An entropy under this value has collapsed whatever the series' start was.
    COLLAPSED = 0.01

    class Args(Settings):
        """`relative_entropy` must be under `max(share * start, COLLAPSED)` for `steps` steps in a row."""

        share: Annotated[Number, Field(gt=0, lt=1)] = 0.1
        steps: Positive = 10

    def beyond(self, values: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        limits = np.maximum(self.args.share * start, self.COLLAPSED)
        return values < limits, limits


class RouterCollapse(SignalRule):
    """`RouterCollapse` flags a router that sends nearly all tokens to the same experts."""

    name = "router_collapse"
    needs, measure = (kinds.MOE,), "load_spread"
    symptoms: ClassVar = {
        "": "routes nearly all tokens to the same experts: its load_spread is {value:.3f}, where over {expected:.3g} "
        "was expected and 1 is even"
    }
    advice: ClassVar = {
        "": "Add a load-balancing loss or raise its weight, check its sign and that it reaches the backward, and lower "
        "the router's learning rate."
    }

    class Args(Settings):
        """`load_spread` must be under `share` for `steps` steps in a row."""

        share: Annotated[Number, Field(gt=0, lt=1)] = 0.1
        steps: Positive = 30

    def beyond(self, values: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values < self.args.share, np.full(len(values), self.args.share)
