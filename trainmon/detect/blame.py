"""This module finds the origin among a step's flagged rows: the tensor, and the module that made it bad."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from trainmon.schema import kinds, records
from trainmon.schema.kinds import Phase
from trainmon.schema.records import Series, StepRecord, is_inside, split_slot
from trainmon.utils.text import listed_with_count


@dataclass(frozen=True)
class Blame:
    """A `Blame` names the row in which a fault began and, if it is known, the module that is responsible.

    `cause` is a key of the rule's advice. `between` means that the module's own code is responsible, not a child's.
    `inherited` means that the fault came from outside the observed tensors. `candidates` names the tensors that are
    equally likely origins. `source`, if set, is the sentence that says where the fault came from.
    """

    row: int
    cause: str
    module: str | None = None
    between: bool = False
    inherited: bool = False
    candidates: tuple[str, ...] = ()
    source: str = ""


_CAUSES = {
    Phase.WEIGHTS: "weights",
    Phase.EVALUATION: "evaluation",
    Phase.BUFFERS: "buffer",
    Phase.LOSS: "loss",
    Phase.WEIGHT_GRADIENT: "backward",
    Phase.REDUCTION: "reduction",
    Phase.OPTIMIZER: "optimizer",
    Phase.LOGGED: "logged",
}
_AFTER_THE_WEIGHTS = "beyond the last layer that is trained: the loss, frozen layers or the next pipeline stage"
_ANY_RANK = " Any rank may have made it, since the gradients were read after their reduction."
_ANY_PASS = " Any block that ran several times may have made it too, since its passes share their weight gradients."
_NOT_RECORDED = (
    "No gradient that this rank recorded stands out, so it may have come by the reduction, or from a weight that "
    "is no target."
)
# Two norms that are this close are the same, allowing for the digits that files keep.
_SAME_NORM = 1e-3
# A block stands out if its gradients have risen this many times more than all others.
_OUTSTANDING = 8
# A gradient may rise this many times without being flagged.
_UNFLAGGED_RISE = 8
# A phase is blamed only if the kind of tensor that feeds it was observed and was clean.
_FED_BY = {
    Phase.LOSS: kinds.ACTV,
    Phase.WEIGHT_GRADIENT: kinds.ACTV_GRAD,
    **dict.fromkeys((Phase.REDUCTION, Phase.GRADIENT_NORM), kinds.GRAD_UNREDUCED),
}


def module_of(series: Series) -> str | None:
    """Return the name of the module that a row belongs to, or None for a plain value such as the loss."""
    if (entry := kinds.spec(series.kind)).is_value:
        return None
    return series.name if entry.measures and entry.is_per_call else series.name.rpartition(".")[0]


def demote_borrowed_loss(record: StepRecord, flagged: list[int]) -> list[int]:
    """Move a flagged loss from the front of `flagged` to the end if this rank's backward was clean.

    Such a loss is not this rank's own: the training loop has logged an average over the ranks.
    """
    backward = record.layout.mask(kinds.ACTV_GRAD, kinds.GRAD_UNREDUCED)
    is_first = flagged[0] == record.layout.scalar_rows.get(records.LOSS)
    if is_first and backward.any() and not backward[flagged].any():
        return [*flagged[1:], flagged[0]]
    return flagged


def demote_evaluation(record: StepRecord, flagged: list[int], places: np.ndarray, pp_stage: int) -> list[int]:
    """Move an evaluation's rows to the end of `flagged` if a module then made the fault anew in training's forward.

    An evaluation shows only its outputs, whereas that forward names the module.
    """
    evaluated = [row for row in flagged if places[row, 1] == Phase.EVALUATION]
    rest = [row for row in flagged if places[row, 1] != Phase.EVALUATION]
    is_forward = evaluated and rest and places[rest[0], 1] == Phase.FORWARD
    return rest + evaluated if is_forward and _forward(record, rest[0], pp_stage).module is not None else flagged


def points_to_weights(record: StepRecord, blame: Blame) -> bool:
    """Return whether the weights look to have been spoilt before this step.

    A sentinel step reads no weights. There the sign is a forward that is not finite from its first module on.
    """
    if not (record.is_sentinel and blame.cause == "forward" and record.non_finite()[blame.row]):
        return blame.cause == "weights"
    earlier = np.flatnonzero(record.layout.mask(kinds.ACTV) & (record.seq < record.seq[blame.row]))
    return all(split_slot(record.layout.series[row].name)[1] == "input" for row in earlier.tolist())


def came_through_collective(record: StepRecord, row: int) -> bool:
    """Return whether a collective just before `row` gave non-finite output although this rank's input was finite."""
    is_call = record.layout.mask(kinds.COLLECTIVES)
    earlier = record.seq < record.seq[row]
    is_recent = record.seq > record.seq[earlier & ~is_call].max(initial=-1)
    non_finite = record.non_finite()
    given = {record.layout.series[one] for one in np.flatnonzero(is_call & non_finite)}
    brought = (record.layout.series[one] for one in np.flatnonzero(is_call & earlier & is_recent & non_finite))
    return any(
        series.name.endswith(".output") and series._replace(name=series.name.replace(".output", ".input")) not in given
        for series in brought
    )


def muted_source(record: StepRecord, row: int, unmuted: np.ndarray) -> Series | None:
    """Return the muted series from which the activation or activation gradient `row` inherited non-finite values.

    That series is the previous row of the same kind, if it is non-finite and muted. Otherwise the result is None.
    """
    kind, non_finite = record.layout.series[row].kind, record.non_finite()
    earlier = np.flatnonzero(record.layout.mask(kind) & (record.seq < record.seq[row]))
    if kind not in (kinds.ACTV, kinds.ACTV_GRAD) or not (non_finite[row] and len(earlier)):
        return None
    last = earlier[record.seq[earlier].argmax()]
    return record.layout.series[last] if non_finite[last] and not unmuted[last] else None


def find_origin(record: StepRecord, flagged: list[int], places: np.ndarray, pp_stage: int) -> Blame:
    """Find where the fault began. `flagged` must be in causal order, and `places` comes from `order.positions`."""
    first = flagged[0]
    series, phase = record.layout.series, Phase(places[first, 1])
    if phase == Phase.FORWARD:
        return _forward(record, first, pp_stage)
    if phase == Phase.BACKWARD:
        return _backward(record, flagged, places)
    if phase == Phase.WEIGHT_GRADIENT and record.is_sentinel:
        return _block_backward(record, flagged)
    is_unobserved = phase in _FED_BY and _FED_BY[phase] not in record.layout.rows_by_kind
    if phase in (Phase.REDUCTION, Phase.GRADIENT_NORM) and not is_unobserved:
        if (own := _own_backward(record, first)) is not None:
            return own
        if phase == Phase.GRADIENT_NORM:
            return Blame(first, "unrecorded", source=_NOT_RECORDED)
    cause = "unobserved" if is_unobserved else _CAUSES[phase]
    if phase in (Phase.LOSS, Phase.WEIGHT_GRADIENT):
        return Blame(first, cause, None if is_unobserved else module_of(series[first]), inherited=is_unobserved)
    # In these phases the tensors of a kind are read in no causal order, so each flagged one is a candidate.
    alike = tuple(series[row].name for row in flagged if series[row].kind == series[first].kind)
    return Blame(first, cause, inherited=phase == Phase.REDUCTION, candidates=alike if len(alike) > 1 else ())


def _own_backward(record: StepRecord, row: int) -> Blame | None:
    """Blame the backward for a reduced gradient, or the norm of all, that is as large as the backward left it.

    Each series is judged by its own history, so such a row may be flagged although no local gradient is.
    """
    layout, is_total = record.layout, record.layout.series[row].kind == kinds.SCALARS
    rows = [one for key, one in layout.rows_by_key(kinds.GRAD_UNREDUCED).items() if is_total or key == layout.keys[row]]
    norms, size = record.values[rows, records.NORM], record.values[row, records.MEAN if is_total else records.NORM]
    if not (size > 0 and math.isclose(records.total_norm(norms.tolist()), size, rel_tol=_SAME_NORM)):
        return None
    source = "This rank's backward made it."
    if is_total:
        name = layout.series[rows[norms.argmax()]].name
        source += f" The largest gradient is that of {name}, with a norm of {norms.max():.4g}."
    return Blame(row, "gradients", source=source)


def with_outstanding_block(record: StepRecord, blame: Blame, rises: Mapping[int, float]) -> Blame:
    """Blame the one block whose gradients have jumped, if a sentinel step has shown nothing at the blocks' outputs.

    A few huge activations, as trained language models have, hide a jump in the rest of an output. `rises` maps each
    flagged row to its value over the expected one.
    """
    series, is_gradient = record.layout.series, record.layout.mask(kinds.GRAD_UNREDUCED, kinds.GRAD_UNCLIPPED)
    rows = [row for row, rise in rises.items() if is_gradient[row] and rise > _UNFLAGGED_RISE]
    if not rows or not (blame.between or blame.cause in ("loss", "backward", "beyond")):
        return blame
    top = max(rows, key=rises.__getitem__)
    block = _block_of(record, top)
    if block is None or block == blame.module or series[top].vpp_stage != series[blame.row].vpp_stage:
        return blame
    others = max((rises[row] for row in rows if not is_inside(series[row].name, block)), default=_UNFLAGGED_RISE)
    if rises[top] < _OUTSTANDING * others or (blame.between and not is_inside(block, blame.module or "")):
        return blame
    source = f"It began in {block}, whose gradients rose up to {rises[top]:,.0f} times, far more than all others."
    if not is_gradient[blame.row]:  # The loss or an output has jumped, so the fault is in this rank's forward.
        return Blame(blame.row, "forward", block, source=source)
    if series[top].kind == kinds.GRAD_UNCLIPPED:
        return Blame(top, "backward", block, inherited=True, source=source + _ANY_RANK)
    return Blame(top, "backward", block, source=source)


def with_unseen(record: StepRecord, blame: Blame) -> Blame:
    """Add to the candidates the modules that were not observed, and in which the fault may as well have begun."""
    if record.evidence is None or blame.cause not in ("forward", "backward", "loss", "beyond", "unobserved"):
        return blame
    stage, outer = record.layout.series[blame.row].vpp_stage, blame.module
    unseen = {name for name, of in record.evidence.unseen if of == stage and (outer is None or is_inside(name, outer))}
    names = sorted(name or "the model" for name in unseen if not any(is_inside(name, other) for other in unseen))
    if not names:
        return blame
    seen = "the loss" if outer is None else f"the own code of {outer or 'the model'}"
    source = f"It began in {seen}, or in what was not observed: {listed_with_count(names)}."
    candidates = *(blame.candidates or ([] if outer is None else [outer or "the model"])), *names
    return Blame(blame.row, "unseen", inherited=blame.inherited, candidates=candidates, source=source)


def _modules(record: StepRecord, like: int) -> set[str]:
    """Return the modules that have activation or activation gradient rows in the virtual stage of the row `like`."""
    stage = record.layout.series[like].vpp_stage
    own = (one for one in record.layout.series if one.kind in (kinds.ACTV, kinds.ACTV_GRAD) and one.vpp_stage == stage)
    return {split_slot(series.name)[0] for series in own}


def _parent(children: list[str], modules: set[str]) -> str | None:
    """Return the innermost of `modules` that contains all of `children`, or None."""
    holders = [module for module in modules if all(is_inside(child, module) for child in children)]
    return max(holders, key=len, default=None)


def _block_of(record: StepRecord, row: int) -> str | None:
    """Return the innermost observed module, other than the root, that holds the weight of the gradient `row`."""
    return _parent([record.layout.series[row].name], _modules(record, row) - {""})


def _forward(record: StepRecord, row: int, pp_stage: int) -> Blame:
    if record.layout.series[row].kind != kinds.ACTV:
        return Blame(row, "forward", module_of(record.layout.series[row]))
    module, side = split_slot(record.layout.series[row].name)
    modules = _modules(record, row)
    if side == "output":
        return Blame(row, "forward", module, between=any(is_inside(other, module) for other in modules))
    parent = _parent([module], modules)
    if parent is not None:
        return Blame(row, "forward", parent, between=True)
    if records.is_batch(record.layout.series[row], pp_stage):
        return Blame(row, "data")
    return Blame(row, "forward", inherited=True)


def _backward(record: StepRecord, flagged: list[int], places: np.ndarray) -> Blame:
    series = record.layout.series
    same_pass = [row for row in flagged if (places[row, :3] == places[flagged[0], :3]).all()]
    totals = [row for row in same_pass if series[row].kind == kinds.ACTV_GRAD] or same_pass
    first, rows, modules = totals[0], _takers(record, totals), _modules(record, totals[0])
    is_returned, takers = split_slot(series[first].name)[1] == "output", dict(rows)
    parts = {
        series[row]._replace(kind=kinds.ACTV_GRAD): row in flagged
        for row in record.layout.rows_by_kind.get(kinds.ACTV_GRAD_PART, np.empty(0, int)).tolist()
    }
    if any(series[row] in parts for _, row in rows):
        suspects = {module: row for module, row in rows if parts.get(series[row])}
    else:
        suspects = {module: row for module, row in takers.items() if not any(is_inside(m, module) for m in takers)}
        if suspects and is_returned:  # The gradient may as well have come from whatever got the tensor as a result.
            return Blame(first, "backward", candidates=tuple(series[row].name for row in (first, *suspects.values())))
    if not suspects and is_returned:
        return _after_output(record, totals, flagged, modules)
    if not suspects:  # Every module that took the tensor added a clean gradient to it.
        parent = _parent(list(takers), modules)
        return Blame(first, "backward", inherited=True) if parent is None else _in_parent(record, parent, totals)
    module, row = next(iter(suspects.items()))
    if len(suspects) > 1:
        return Blame(row, "backward", candidates=tuple(series[row].name for row in suspects.values()))
    return Blame(row, "backward", module, any(is_inside(other, module) for other in modules))


def _after_output(record: StepRecord, totals: list[int], flagged: list[int], modules: set[str]) -> Blame:
    """Blame the code that used the module's output whose gradient is the first of `totals`."""
    module = split_slot(record.layout.series[totals[0]].name)[0]
    parent = _parent([module], modules)
    if parent is not None:
        return _in_parent(record, parent, totals)
    # The gradient came from outside the model: from the loss, or from the next pipeline stage.
    loss = record.layout.scalar_rows.get(records.LOSS)
    if loss is not None and loss in flagged:
        return Blame(loss, "loss")
    return Blame(totals[0], "backward" if module else "beyond", inherited=True)


def _first_bad_gradient(record: StepRecord, flagged: list[int]) -> tuple[int, bool]:
    """Return the flagged weight gradient that the backward made first, and whether it made none before that one.

    A compiled backward gives all its gradients at once. That shows if they do not come against the blocks' order.
    """
    series, first = record.layout.series, flagged[0]
    # A step with several optimizers has several backward passes, between which lie rows of other kinds.
    runs = groupby(record.seq.argsort().tolist(), lambda row: series[row].kind)
    alike = next(rows for rows in (list(run) for _, run in runs) if first in rows)
    outputs = sorted(record.layout.rows_by_kind.get(kinds.ACTV, ()), key=record.seq.__getitem__)
    slots = (split_slot(series[row].name) for row in outputs if series[row].vpp_stage == series[first].vpp_stage)
    blocks = list(dict.fromkeys(module for module, side in slots if module and side == "output"))
    # A block around others has weights both before and after theirs.
    innermost = {block for block in blocks if not any(is_inside(other, block) for other in blocks)}
    owners = ((row, _parent([series[row].name], innermost)) for row in alike)
    places = {row: blocks.index(block) for row, block in owners if block is not None}
    order, bad = list(places.values()), set(flagged)
    if _runs_backward(order) or bad.isdisjoint(places):
        return first, first == alike[0]
    return max((row for row in places if row in bad), key=places.__getitem__), bad.issuperset(alike)


def _runs_backward(order: list[int]) -> bool:
    """Return whether `order` descends from its top. Gradients from earlier micro steps may follow, ascending."""
    turn = next((index for index in range(1, len(order)) if order[index] > order[index - 1]), len(order))
    return order[:1] == sorted(order)[-1:] and order[turn:] == sorted(order[turn:])


def _leads_repeated_blocks(record: StepRecord, row: int) -> bool:
    """Return whether `row` is the first gradient that the backward made in the modules that ran several times.

    If one pass feeds the next, a fault anywhere in the later pass spoils all gradients of the earlier one.
    """
    series, own = record.layout.series, record.layout.series[row]
    again = (one for one in series if one.kind == kinds.ACTV and one.call and one.vpp_stage == own.vpp_stage)
    repeated = {split_slot(one.name)[0] for one in again}
    so_far = np.flatnonzero(record.layout.mask(own.kind) & (record.seq <= record.seq[row])).tolist()
    return [one for one in so_far if _parent([series[one].name], repeated) is not None] == [row]


def _block_backward(record: StepRecord, flagged: list[int]) -> Blame:
    """Blame the block whose weight was the first to get a bad gradient, since a sentinel step shows no more."""
    row, is_first = _first_bad_gradient(record, flagged)
    kind, name = record.layout.series[row][:2]
    layer = name.rpartition(".")[0]
    block = _block_of(record, row) or layer
    is_reduced = kind == kinds.GRAD_UNCLIPPED
    doubts = (_ANY_PASS if _leads_repeated_blocks(record, row) else "") + (_ANY_RANK if is_reduced else "")
    if is_first and block == layer:
        return Blame(row, "beyond", inherited=True, source=f"It came from {_AFTER_THE_WEIGHTS}.{doubts}")
    other = f"came from {_AFTER_THE_WEIGHTS}" if is_first else "between it and the next layer that is trained"
    source = f"It began in the backward of {block or 'the model'}, or {other}.{doubts}"
    return Blame(row, "backward", block, inherited=is_first or is_reduced, source=source)


def _takers(record: StepRecord, totals: list[int]) -> list[tuple[str, int]]:
    """Return (module, row) for each module that took the first flagged tensor as an input.

    The rows of one tensor are recognised by being adjacent in `totals` and having equal statistics. Before the takers
    come the modules around them that return the tensor, as a model returns its hidden states.
    """
    takers: list[tuple[str, int]] = []
    returners: list[str] = []
    for row in totals:
        module, side = split_slot(record.layout.series[row].name)
        if not np.array_equal(record.values[row], record.values[totals[0]], True):
            break
        if side == "output" and not takers:
            returners.append(module)
        elif side == "input" and all(is_inside(module, outer) for outer in returners):
            takers.append((module, row))
        else:
            break
    return takers


def _in_parent(record: StepRecord, parent: str, totals: list[int]) -> Blame:
    """Blame the own code of `parent`. The origin is its input gradient if that is flagged, else the first row."""
    own = (row for row in totals if split_slot(record.layout.series[row].name) == (parent, "input"))
    return Blame(next(own, totals[0]), "backward", parent, between=True)
