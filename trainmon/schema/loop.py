"""What the training loop did with each parameter in one step. Rules see it live, and no file holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import TypeAdapter

# A parameter: its name and virtual stage.
Key = tuple[str, int]


class MissingGradStreak(NamedTuple):
    """The observed steps in a row at which a trainable parameter of an optimizer got no gradient."""

    since: int
    steps: int
    # In how many of them its module ran, and whether that module has no others within it.
    calls: int
    is_in_leaf: bool
    has_had_gradient: bool
    # Whether it lies in one of several modules of a list or dict between which the model chooses.
    is_alternative: bool


@dataclass(eq=False, frozen=True)
class Groups:
    """The same object for as long as the optimizers hold the same parameters."""

    # As in the scalars `lr_<number>`.
    numbers: Mapping[Key, int]
    # By number; 0 for an optimizer that divides by no second moment.
    eps: Sequence[float]


@dataclass
class LoopFacts:
    """Parameters come in the order in which a backward reaches them."""

    groups: Groups
    # Those that get gradients and are in no optimizer, and since which step.
    unheld: Mapping[Key, int] = field(default_factory=dict)
    missing_grads: Mapping[Key, MissingGradStreak] = field(default_factory=dict)
    # The norms of gradients that the last step had used and that were still there when this one's were added.
    carried: dict[Key, float] = field(default_factory=dict)
    # Those of an optimizer whose gradients were all gone when it stepped.
    cleared: Sequence[Key] = ()
    # Those whose gradients were all gone before each further backward of the step.
    discarded: Sequence[Key] = ()

    def note_carried(self, key: Key, norm: float) -> None:
        """One that was zero when any backward began had been cleared."""
        self.carried[key] = min(norm, self.carried.get(key, norm))


class LoopHistory(NamedTuple):
    """The history is what the checks of the loop have counted so far. It outlasts a change of config and a resume."""

    streaks: Sequence[tuple[Key, MissingGradStreak]] = ()
    # These parameters have had a gradient.
    fed: Sequence[Key] = ()
    # In these lists and dicts of modules, by stage and name, the model has been seen to switch between members.
    switching: Sequence[tuple[int, str]] = ()
    unheld: Sequence[tuple[Key, int]] = ()
    # An optimizer has used these parameters' gradients, and they have not been seen to be cleared.
    uncleared: Sequence[Key] = ()


LOOP_HISTORY = TypeAdapter(LoopHistory)
