"""This module describes the evidence for mistakes that make no bad number. Only rules in a live run see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainmon.schema.loop import Key

CROSS_ENTROPY = "cross-entropy"
BINARY_CROSS_ENTROPY = "binary cross-entropy"
BINARY_WITH_LOGITS = "binary cross-entropy with logits"
REGRESSION = "regression"
# A label of this value does not count, by the default of torch's losses.
IGNORED = -100
# A sample of a batch has at most this many rows.
SAMPLED_ROWS = 32


class Criterion(NamedTuple):
    """A `Criterion` describes a term of the loss that compares predictions with targets, from a sample of its rows.

    `matched` is the sample's loss. `mismatched` is its loss if each prediction is held against the other rows' targets,
    which is the same if the predictions say nothing of their own targets. Both are None if the targets do not vary.
    """

    name: str
    # A model that ignores its input can reach this loss: ln(classes), or the variance of the targets.
    chance: float | None = None
    matched: float | None = None
    mismatched: float | None = None
    # Of the term's `rows`, this many have a label that is not ignored.
    labels: int | None = None
    rows: int = 0
    # All sampled rows have this label.
    only_label: float | None = None
    # The loop weighs the term row by row, as with a mask or with advantages.
    is_weighted: bool = False


class EvalSubtree(NamedTuple):
    """An `EvalSubtree` is a module with children that is in eval mode and has trainable weights."""

    name: str
    stage: int
    # These are the class names of its layers that the mode affects, such as `Dropout`.
    affected: Sequence[str]


class ImpureEvaluation(NamedTuple):
    """An `ImpureEvaluation` is an occasional call without grad that drew random numbers or changed a buffer.

    `cause` is `train mode`, `dropout`, `noise`, `random` or `buffer`. `culprit` names the module or the buffer.
    """

    cause: str
    culprit: str
    stage: int


class Loader(NamedTuple):
    """A `Loader` describes the `DataLoader` that gave a batch. `batches` is None for a dataset without a length."""

    batches: int | None
    workers: int
    # The loader has given at most this many batches in its current pass.
    drawn: int
    batch_size: int | None = None
    is_shuffled: bool = False
    # A `DistributedSampler` draws its order from this number.
    epoch: int | None = None


class OddLayer(NamedTuple):
    """An `OddLayer` has a setting that is often a mistake. `cause` is a key of the advice of `layer_setup`."""

    cause: str
    name: str
    stage: int
    value: float = 0.0


class Strays(NamedTuple):
    """`Strays` counts the weights that get gradients but that neither the model nor any optimizer holds."""

    number: int
    largest_shape: tuple[int, ...]
    is_in_forward: bool


@dataclass
class Evidence:
    """`Evidence` holds what one step showed of the loss, the data, the modes and the optimizer's state."""

    # The step is the first since `set_monitor` or `load_state_dict`.
    is_first: bool = False
    backwards: int = 0
    # The loop has cleared all gradients between two backward passes.
    has_discarded: bool = False
    optimizers: int = 0
    updates: int = 0
    # These count the elements of the model's weights, and of those that require grad and that an optimizer holds.
    weights: int = 0
    trainable: int = 0

    # The graph of the loss is read only in some steps. Each misuse maps its cause to the shapes that show it.
    has_graph: bool = False
    criteria: list[Criterion] = field(default_factory=list)
    misuses: dict[str, str] = field(default_factory=dict)
    # The loss has a term that is no known criterion, as in reinforcement learning.
    has_other_terms: bool = False
    # The step has backward passes for several optimizers in turn, as a GAN's has.
    has_objectives: bool = False
    # The loss is not meant to fall steadily: there are several objectives, or a critic's regression beside a policy.
    has_moving_targets: bool = False
    # This is the standard deviation of the model's output over the batch, relative to the output's RMS.
    output_spread: float | None = None

    # These modules may have run without being observed, so a fault may have begun in any of them.
    unseen: set[Key] = field(default_factory=set)

    loader: Loader | None = None
    in_eval: Sequence[EvalSubtree] | None = None
    odd_layers: Sequence[OddLayer] = ()
    strays: Strays | None = None
    # Each sampled input of an evaluation has its name, its mean and its standard deviation.
    evaluation_inputs: list[tuple[str, float, float]] = field(default_factory=list)
    impure_evaluation: ImpureEvaluation | None = None

    # The optimizers, whose class names these are, hold state for `states` parameters and made it anew for `new_states`.
    optimizer_names: str = ""
    states: int = 0
    new_states: list[Key] = field(default_factory=list)
    # At least half of `new_states` had no state in the previous step, as when the training moves on to another block.
    has_other_states: bool = False
    # After the previous step, the gradient of this parameter was scaled in place, and not to zero.
    scaled_late: Key | None = None
