"""This module describes what the training loop did with each parameter. Only rules in a live run see this data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import TypeAdapter

# A key identifies a parameter by its name and virtual stage.
Key = tuple[str, int]


class MissingGradStreak(NamedTuple):
    """A `MissingGradStreak` counts consecutive observed steps at which an optimized parameter got no gradient.

    `calls` counts the steps of the streak in which the parameter's module ran. `is_in_leaf` means that the module has
    no children. `is_alternative` means that the module is in a list or dict of modules among which the model chooses.
    """

    since: int
    steps: int
    calls: int
    is_in_leaf: bool
    has_had_gradient: bool
    is_alternative: bool


@dataclass(eq=False, frozen=True)
class Groups:
    """`Groups` describes the optimizers' parameter groups. One object is reused until their parameters change."""

    # Each parameter maps to the number of its group, as in the scalars `lr_<number>`.
    numbers: Mapping[Key, int]
    # `eps[number]` is the group's eps, or 0 if its optimizer does not divide by a second moment.
    eps: Sequence[float]


@dataclass
class LoopReport:
    """`LoopReport` records what the training loop did with parameters and gradients in one step.

    Parameters are listed in the order in which the backward pass reaches them.
    """

    groups: Groups
    # These parameters get gradients but are in no optimizer. Each maps to the step since which that has been so.
    unheld: Mapping[Key, int] = field(default_factory=dict)
    missing_grads: Mapping[Key, MissingGradStreak] = field(default_factory=dict)
    # These are the norms of gradients that the previous step used and that this step accumulated onto.
    carried: dict[Key, float] = field(default_factory=dict)
    # These parameters belong to an optimizer whose gradients had all been cleared when it stepped.
    cleared: Sequence[Key] = ()
    # These parameters' gradients had all been cleared before each further backward of the step.
    discarded: Sequence[Key] = ()

    def note_carried(self, key: Key, norm: float) -> None:
        """Keep the smallest norm seen for `key`: a gradient that was zero when any backward began had been cleared."""
        self.carried[key] = min(norm, self.carried.get(key, norm))


class LoopHistory(NamedTuple):
    """A `LoopHistory` holds what the loop checks have counted so far. It survives a config change and a resume."""

    streaks: Sequence[tuple[Key, MissingGradStreak]] = ()
    # These parameters have had a gradient.
    with_gradient: Sequence[Key] = ()
    # The model has been seen to switch between the children of these module lists and dicts, given as (stage, name).
    switching: Sequence[tuple[int, str]] = ()
    unheld: Sequence[tuple[Key, int]] = ()
    # An optimizer has used these parameters' gradients, and nothing has been seen to clear them since.
    uncleared: Sequence[Key] = ()


LOOP_HISTORY = TypeAdapter(LoopHistory)
