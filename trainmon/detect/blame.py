"""Finds the origin among a step's flagged rows: the tensor, and the module that made it bad."""

from dataclasses import dataclass

import numpy as np

from trainmon.schema import kinds, records
from trainmon.schema.kinds import Phase
from trainmon.schema.records import Series, StepRecord, is_inside, split_slot


@dataclass(frozen=True)
class Blame:
    """`cause` is a key of a rule's advice. `between` says that the module's own code did it, not a child's."""

    row: int
    cause: str
    module: str | None = None
    between: bool = False
    inherited: bool = False
    candidates: tuple[str, ...] = ()
    # Where it came from, if that takes a sentence of its own.
    source: str = ""


_CAUSES = {
    Phase.WEIGHTS: "weights",
    Phase.LOSS: "loss",
    Phase.WEIGHT_GRADIENT: "backward",
    Phase.REDUCTION: "reduction",
    Phase.GRADIENT_NORM: "reduction",
    Phase.OPTIMIZER: "optimizer",
    Phase.LOGGED: "logged",
}
# A fault is a phase's own only if what feeds that phase was seen to be clean.
_FED_BY = {Phase.LOSS: kinds.ACTV, Phase.WEIGHT_GRADIENT: kinds.ACTV_GRAD, Phase.REDUCTION: kinds.GRAD_UNREDUCED}


def module_of(series: Series) -> str | None:
    """The module that a row belongs to."""
    if (entry := kinds.spec(series.kind)).is_value:
        return None
    return series.name if entry.measures and entry.is_per_call else series.name.rpartition(".")[0]


def demote_borrowed_loss(record: StepRecord, flagged: list[int]) -> list[int]:
    """A loss whose own backward was clean is not this rank's: the loop has logged an average over the ranks."""
    backward = record.layout.mask(kinds.ACTV_GRAD, kinds.GRAD_UNREDUCED)
    is_first = flagged[0] == record.layout.scalar_rows.get(records.LOSS)
    if is_first and backward.any() and not backward[flagged].any():
        return [*flagged[1:], flagged[0]]
    return flagged


def came_through_collective(record: StepRecord, row: int) -> bool:
    """Whether a call that this rank gave nothing bad has brought it non-finite values right before a row."""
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
    """The row right before a non-finite one, if that is non-finite too, and muted."""
    kind, non_finite = record.layout.series[row].kind, record.non_finite()
    earlier = np.flatnonzero(record.layout.mask(kind) & (record.seq < record.seq[row]))
    if kind not in (kinds.ACTV, kinds.ACTV_GRAD) or not (non_finite[row] and len(earlier)):
        return None
    last = earlier[record.seq[earlier].argmax()]
    return record.layout.series[last] if non_finite[last] and not unmuted[last] else None


def find_origin(record: StepRecord, flagged: list[int], places: np.ndarray, pp_stage: int) -> Blame:
    """`flagged` is in causal order, and `places` is what `order.positions` gave."""
    first = flagged[0]
    series, phase = record.layout.series, Phase(places[first, 1])
    if phase == Phase.FORWARD:
        return _forward(record, first, is_first_stage=not (pp_stage or series[first].vpp_stage))
    if phase == Phase.BACKWARD:
        return _backward(record, flagged, places)
    is_unobserved = phase in _FED_BY and _FED_BY[phase] not in record.layout.rows_by_kind
    cause = "unobserved" if is_unobserved else _CAUSES[phase]
    if phase in (Phase.LOSS, Phase.WEIGHT_GRADIENT):
        return Blame(first, cause, None if is_unobserved else module_of(series[first]), inherited=is_unobserved)
    # Tensors of one kind are read in no causal order here, so the first is no guiltier than the others.
    alike = tuple(series[row].name for row in flagged if series[row].kind == series[first].kind)
    return Blame(first, cause, inherited=phase == Phase.REDUCTION, candidates=alike if len(alike) > 1 else ())


def _modules(record: StepRecord, like: int) -> set[str]:
    """The modules that have activation rows in the stage of a row."""
    stage = record.layout.series[like].vpp_stage
    return {
        split_slot(series.name)[0]
        for series in record.layout.series
        if series.kind in (kinds.ACTV, kinds.ACTV_GRAD) and series.vpp_stage == stage
    }


def _parent(children: list[str], modules: set[str]) -> str | None:
    """The innermost observed module that holds all of `children`."""
    holders = [module for module in modules if all(is_inside(child, module) for child in children)]
    return max(holders, key=len, default=None)


def _forward(record: StepRecord, row: int, is_first_stage: bool) -> Blame:
    if record.layout.series[row].kind != kinds.ACTV:
        return Blame(row, "forward", module_of(record.layout.series[row]))
    module, side = split_slot(record.layout.series[row].name)
    modules = _modules(record, row)
    if side == "output":
        return Blame(row, "forward", module, between=any(is_inside(other, module) for other in modules))
    parent = _parent([module], modules)
    if parent is not None:
        return Blame(row, "forward", parent, between=True)
    if not module and is_first_stage:
        return Blame(row, "data")
    return Blame(row, "forward", inherited=True)


def _backward(record: StepRecord, flagged: list[int], places: np.ndarray) -> Blame:
    series = record.layout.series
    same_pass = [row for row in flagged if (places[row, :3] == places[flagged[0], :3]).all()]
    totals = [row for row in same_pass if series[row].kind == kinds.ACTV_GRAD] or same_pass
    first = totals[0]
    module, side = split_slot(series[first].name)
    if side == "output":
        parent = _parent([module], _modules(record, first))
        if parent is not None:
            return _in_parent(record, parent, totals)
        # It came from outside the model: from the loss, or from the next pipeline stage.
        loss = record.layout.scalar_rows.get(records.LOSS)
        if loss is not None and loss in flagged:
            return Blame(loss, "loss")
        return Blame(first, "backward" if module else "beyond", inherited=True)

    rows, modules = _takers(record, totals), _modules(record, first)
    takers = dict(rows)
    parts = {
        series[row]._replace(kind=kinds.ACTV_GRAD): row in flagged
        for row in record.layout.rows_by_kind.get(kinds.ACTV_GRAD_PART, np.empty(0, int)).tolist()
    }
    if any(series[row] in parts for _, row in rows):
        suspects = {module: row for module, row in rows if parts.get(series[row])}
    else:
        suspects = {module: row for module, row in takers.items() if not any(is_inside(m, module) for m in takers)}
    if not suspects:  # the part of each module that took the tensor was clean
        parent = _parent(list(takers), modules)
        return Blame(first, "backward", inherited=True) if parent is None else _in_parent(record, parent, totals)
    module, row = next(iter(suspects.items()))
    if len(suspects) > 1:
        return Blame(row, "backward", candidates=tuple(series[row].name for row in suspects.values()))
    return Blame(row, "backward", module, any(is_inside(other, module) for other in modules))


def _takers(record: StepRecord, totals: list[int]) -> list[tuple[str, int]]:
    """The modules that took the first flagged tensor as an input, with their rows, which are adjacent and equal."""
    takers: list[tuple[str, int]] = []
    for row in totals:
        module, side = split_slot(record.layout.series[row].name)
        if takers and (side != "input" or not np.array_equal(record.values[row], record.values[totals[0]], True)):
            break
        takers.append((module, row))
    return takers


def _in_parent(record: StepRecord, parent: str, totals: list[int]) -> Blame:
    """A fault between modules is named by their parent's input gradient, where it has one."""
    own = (row for row in totals if split_slot(record.layout.series[row].name) == (parent, "input"))
    return Blame(next(own, totals[0]), "backward", parent, between=True)
