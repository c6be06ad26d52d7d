"""This module holds the table of kinds. A kind is a family of rows, such as `actv`, with a CSV file of its own.

A kind's entry holds everything that collectors, rules, the merge and the writers need to know about the kind.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial


class Phase(IntEnum):
    """A `Phase` is a stage of a step, in causal order. Stored findings hold these numbers, so do not renumber them."""

    WEIGHTS = 0
    EVALUATION = 3
    TRANSFER = 5
    FORWARD = 10
    BUFFERS = 15
    LOSS = 20
    BACKWARD = 30
    WEIGHT_GRADIENT = 40
    REDUCTION = 50
    GRADIENT_NORM = 55
    OPTIMIZER = 60
    LOGGED = 70


@dataclass(frozen=True)
class KindSpec:
    """A `KindSpec` describes one kind. The defaults describe a tensor of optimizer state."""

    phase: Phase = Phase.OPTIMIZER
    # Messages refer to a row with this phrase.
    subject: str = "{kind} of {name}"
    # A signal's name enables the kind in the config's `collect`, and is the name of its module in `collect/signals`.
    signal: str | None = None
    # A signal has these columns in place of the statistics.
    measures: tuple[str, ...] = ()
    # Pooling takes the maximum of these measures, and the mean of the others.
    peak_measures: tuple[str, ...] = ()
    # These columns hold labels, which identify a row and are not measured.
    labels: tuple[str, ...] = ()
    # These rows serve only to locate a NaN in the kind named here, so they are kept only in steps that have one.
    explains: str | None = None
    has_checksum: bool = False
    is_gradient: bool = False
    # Each row is a single number.
    is_value: bool = False
    # There is a row for each micro step and call.
    is_per_call: bool = False
    # The ranks' rows describe shards or replicas of one tensor, so a reader can merge them.
    is_mergeable: bool = True
    # The rows describe the model, not the job around it. Single-rank rules judge only these kinds.
    is_of_model: bool = True
    # The rows are computed from the gradients, so they overflow when the gradients do under a `GradScaler`.
    follows_gradients: bool = False
    # Unless the kind belongs to a signal, this entry of the config's `collect` gives its rows.
    collected_by: str = "optimizer"

    @property
    def source(self) -> str:
        return self.signal or self.collected_by

    @property
    def merges_micro_steps(self) -> bool:
        """Return whether a budget writes one row for a step's micro steps. A checksum cannot be pooled."""
        return self.is_per_call and not (self.has_checksum or self.explains)

    @property
    def is_histogram(self) -> bool:
        return BIN_COLUMNS[0] in self.measures

    @property
    def is_auxiliary(self) -> bool:
        """Return whether the rows only supplement the model's tensors and scalars, as signals and timings do."""
        return bool(self.measures or self.explains) or not self.is_of_model


# The TensorBoard tab lists kinds in this order.
KINDS: dict[str, KindSpec] = {}
_OPTIMIZER_STATE = KindSpec()


def spec(kind: str) -> KindSpec:
    """Return the entry of `kind`. An unlisted kind is optimizer state, named by its key in the optimizer's state."""
    return KINDS.get(kind, _OPTIMIZER_STATE)


def where(condition: Callable[[KindSpec], object]) -> list[str]:
    """List the kinds in the table that meet `condition`."""
    return [kind for kind, entry in KINDS.items() if condition(entry)]


def _add(kind: str, entry: KindSpec) -> str:
    KINDS[kind] = entry
    return kind


# A histogram has this many bins over [-1, 1], and one more on each side for values outside that range.
BINS = 30
BIN_COLUMNS = tuple(f"bin_{number}" for number in range(BINS + 2))
CALL_LABELS = ("op", "group", "sequence", "bytes", "site")

_local = partial(KindSpec, is_mergeable=False)
_gradient = partial(_local, subject="the gradient of {name}", is_gradient=True, collected_by="gradients")
_of_activations = partial(_gradient, Phase.BACKWARD, is_per_call=True, collected_by="activation_gradients")
_weights = partial(KindSpec, collected_by="parameters")
_in_forward = partial(_local, Phase.FORWARD, is_per_call=True)
_of_job = partial(_local, Phase.LOGGED, is_of_model=False)
_histogram = _local(signal="adam", measures=("min", "max", *BIN_COLUMNS))
_REDUCED = "the gradient of {name} that the optimizer got"
_ADAM = ("mg_direction", "gradient_to_moment", "under_eps")
_ATTENTION = ("max_logit", "entropy", "relative_entropy", "softmax_max")
_MOE = ("router_entropy", "load_imbalance", "load_spread", "router_weight_similarity")
_PRECISION = (
    *(f"{name}_{way}" for way in ("underflow", "overflow") for name in ("fp16", "e4m3", "e5m2")),
    *("e4m3_scaled_underflow", "e5m2_scaled_underflow"),
)
_precision = partial(_local, subject="{name}", signal="precision", measures=_PRECISION)

ACTV = _add("actv", _in_forward("{name}", collected_by="activations"))
ACTV_GRAD = _add("actv_grad", _of_activations())
GRAD_UNREDUCED = _add("grad_unreduced", _gradient(Phase.WEIGHT_GRADIENT))
GRAD_REDUCED = _add("grad_reduced", _gradient(Phase.REDUCTION, subject=_REDUCED, is_mergeable=True))
ACTV_GRAD_PART = _add("actv_grad_part", _of_activations(explains=ACTV_GRAD))
GRAD_UNREDUCED_EARLIER = _add(
    "grad_unreduced_earlier", _gradient(Phase.WEIGHT_GRADIENT, is_per_call=True, explains=GRAD_UNREDUCED)
)
GRAD_UNCLIPPED = _add(
    "grad_unclipped", _gradient(Phase.WEIGHT_GRADIENT, subject="the reduced gradient of {name}", explains=GRAD_REDUCED)
)
PARAM_ORIGIN = _add("param_origin", _weights(Phase.WEIGHTS, "{name}", has_checksum=True))
PARAM_UPDATED = _add("param_updated", _weights(subject="{name} after the update", has_checksum=True))
UPDATE = _add("update", _weights(subject="the update of {name}", follows_gradients=True))
PARAM_SCALE = _add(
    "param_scale", _local(Phase.WEIGHTS, "the fp8 scale of {name}", collected_by="parameters", is_of_model=False)
)
BATCH = _add("batch", _in_forward("{name}", has_checksum=True, is_of_model=False, collected_by="batches"))
BUFFER = _add("buffer", _local(Phase.BUFFERS, "the buffer {name}", explains="buffer", collected_by="buffers"))
EVALUATION = _add(
    "evaluation", _local(Phase.EVALUATION, "{name} in evaluation", explains="evaluation", collected_by="evaluation")
)
COLLECTIVES = _add("collectives", _of_job(labels=CALL_LABELS, has_checksum=True, collected_by="collectives"))
SCALARS = _add("scalars", KindSpec(Phase.LOGGED, "{name}", is_value=True))
TIMING = _add("timing", _of_job("the phase {name}", is_value=True, collected_by="timing"))
ADAM = _add("adam", _local(signal="adam", measures=_ADAM, follows_gradients=True))
ADAM_UPDATE = _add("adam_update", _histogram)
ADAM_RATIO = _add("adam_ratio", _histogram)
ATTENTION = _add("attention", _in_forward("the attention in {name}", "attention", _ATTENTION, ("max_logit",)))
SPECTRUM = _add("spectrum", _local(Phase.WEIGHTS, signal="spectrum", measures=("spectral_norm", "stable_rank")))
MOE = _add("moe", _in_forward("{name}", "moe", _MOE))
PRECISION_ACTV = _add("precision_actv", _precision(Phase.FORWARD, is_per_call=True))
PRECISION_ACTV_GRAD = _add("precision_actv_grad", _precision(Phase.BACKWARD, is_per_call=True, follows_gradients=True))
PRECISION_PARAM = _add("precision_param", _precision(Phase.WEIGHTS))
PRECISION_GRAD = _add("precision_grad", _precision(Phase.REDUCTION, follows_gradients=True))

SIGNALS = tuple(dict.fromkeys(entry.signal for entry in KINDS.values() if entry.signal))


def has_tensors(names: Iterable[str]) -> bool:
    """Return whether any of these kinds describes tensors, unlike the scalars and the timing."""
    return any(not spec(name).is_value for name in names)
