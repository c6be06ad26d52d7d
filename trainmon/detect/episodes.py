"""This module turns the rows that a rule flagged in one step into findings and a new episode.

An episode is what one rule found on one rank over a range of steps. It is the unit that is stored.
"""

from dataclasses import dataclass, replace

import numpy as np

from trainmon.detect import blame as blaming
from trainmon.detect import order
from trainmon.detect.blame import Blame
from trainmon.detect.rule import Flags, Rule
from trainmon.schema import kinds, records
from trainmon.schema.findings import MAX_CANDIDATES, MAX_CHAIN, Episode, Finding, Severity
from trainmon.schema.kinds import Phase
from trainmon.schema.records import StepRecord
from trainmon.utils.text import listed_with_count

_ANY_ADVICE = "Look at how this tensor changed over the steps before."
_SENTINEL = "This was a sentinel step, which shows no more than the block."
_UNREAD = "Nor does it show what runs between two blocks, or the weights, which an earlier update may have spoilt."
_FROM_TENSORS = records.LOSS, records.GRAD_NORM
_PLACES = {
    "data": "It came in with the batch.",
    "loss": "It began in the loss.",
    "weights": "The optimizer's step had not yet run.",
    "reduction": "It began between this rank's backward and the optimizer.",
    "beyond": "It came from beyond the model's output: the loss, or the next pipeline stage.",
    "unobserved": "What led up to it was not observed.",
    "collective": "It came from another rank.",
    "optimizer": "It began in the optimizer's step.",
}


@dataclass(eq=False)
class StepFindings:
    """A `StepFindings` holds what one rule flagged in one step of one rank.

    `unmuted` marks the rows that are not muted for the rule. `unobserved` is the range of steps between the previous
    observed step and this one.
    """

    rule: type[Rule]
    record: StepRecord
    flags: Flags
    rank: int
    pp_stage: int
    unmuted: np.ndarray | None = None
    unobserved: range = range(0)

    def __len__(self) -> int:
        return len(self.flags.rows)

    @property
    def reaches_next_step(self) -> bool:
        """Return whether this fault can explain faults in later steps, because it may have reached the weights."""
        if self.rule.patience:
            return True
        phase = self.record.layout.derive(order.phases)
        lasting = ~np.isin(phase, (Phase.EVALUATION, Phase.FORWARD, Phase.LOSS, Phase.BACKWARD, Phase.LOGGED))
        return bool((lasting if lasting.any() else phase != Phase.LOGGED)[self.flags.rows].any())

    @property
    def severity(self) -> Severity:
        return self.flags.severity or self.rule.severity

    def listed(self, limit: int) -> list[Finding]:
        """Return the first `limit` findings in causal order."""
        places = order.positions(self.record, self.pp_stage)
        return [self._finding(row, places) for row in order.in_order(self.flags.rows, places)[:limit].tolist()]

    def start_episode(self) -> Episode:
        """Build an episode that begins with these findings, with its origin, message and advice. Its count is 0."""
        places = order.positions(self.record, self.pp_stage)
        flagged = order.in_order(self.flags.rows, places).tolist()
        if self.flags.since is not None:
            flagged.sort(key=dict(zip(self.flags.rows.tolist(), self.flags.since.tolist(), strict=True)).__getitem__)
        if self.flags.cause is not None:
            blame = Blame(flagged[0], self.flags.cause, blaming.module_of(self.record.layout.series[flagged[0]]))
        else:
            flagged = blaming.demote_borrowed_loss(self.record, flagged)
            flagged = blaming.demote_evaluation(self.record, flagged, places, self.pp_stage)
            blame = self._blame(flagged, places)
        origin, step = self._finding(blame.row, places), self.record.step
        advice = self.rule.advice.get(blame.cause) or self.rule.advice.get("", _ANY_ADVICE)
        return Episode(
            origin=origin,
            severity=self.severity,
            module=blame.module,
            inherited=blame.inherited,
            candidates=list(blame.candidates[:MAX_CANDIDATES]),
            chain=[self._finding(row, places) for row in _outline(self.record, flagged)],
            message=self._describe(origin, blame) + _spoilt_buffers(self.record, flagged, blame),
            advice=advice,
            count=0,
            last_step=step,
            open_until=step + (1 + self.rule.patience) * self.reaches_next_step,
            explains=self.flags.diagnosis.explains if self.flags.diagnosis else (),
        )

    def _blame(self, flagged: list[int], places: np.ndarray) -> Blame:
        record, first, gap = self.record, flagged[0], self.unobserved
        if not record.is_observed and record.layout.series[first].name in _FROM_TENSORS:
            return Blame(first, "unobserved steps", source="This step's tensors were not observed.")
        if blaming.came_through_collective(record, first):
            return Blame(first, "collective", inherited=True)
        if self.unmuted is not None and (muted := blaming.muted_source(record, first, self.unmuted)):
            return Blame(first, "muted", inherited=True, source=f"It came from {muted.name}, which is muted.")
        blame = blaming.find_origin(record, flagged, places, self.pp_stage)
        if record.is_sentinel and not self.rule.is_gradual:
            blame = blaming.with_outstanding_block(record, blame, self._rises())
        if gap and not self.rule.is_gradual and blaming.points_to_weights(record, blame):
            source = f"It began after step {gap.start - 1}, the last that was observed."
            return replace(blame, cause="unobserved steps", module=None, source=source)
        return blaming.with_unseen(record, blame)

    def _rises(self) -> dict[int, float]:
        rows, stats, expected = self.flags[:3]
        with np.errstate(all="ignore"):
            return dict(zip(rows.tolist(), (self.record.values[rows, stats] / expected).tolist(), strict=True))

    def _describe(self, origin: Finding, blame: Blame) -> str:
        if self.flags.diagnosis is not None:
            return self.flags.diagnosis.message
        name = f"the model's {origin.name[1:]}" if origin.name.startswith(".") else origin.name or "the model"
        subject = kinds.spec(origin.kind).subject.format(kind=origin.kind, name=name)
        template = self.rule.symptoms.get(blame.cause) or self.rule.symptoms.get("")
        if template is None:
            symptom = self.rule.symptom(origin.op, origin.value, origin.expected)
        else:
            symptom = template.format(op=origin.op, value=origin.value, expected=origin.expected)
            symptom = symptom.replace(" value ", " ") if origin.op == "value" else symptom
        if self.flags.cause is None:
            is_placeless = self.rule.is_gradual and blame.module is None and blame.cause != "data"
            sentences = [] if is_placeless else _whereabouts(origin, blame)
            if self.record.is_sentinel and blame.module is not None:
                is_sudden_in_forward = blame.cause == "forward" and not self.rule.is_gradual
                sentences += [_SENTINEL, _UNREAD] if is_sudden_in_forward else [_SENTINEL]
            return " ".join([f"{subject} {symptom}.", *sentences])
        others = len({self.record.layout.series[row].name for row in self.flags.rows.tolist()}) - 1
        more = f" The same goes for {others:,} more." if others else ""
        return f"{subject} {symptom}.{more}{self.flags.remark}"

    def _finding(self, row: int, places: np.ndarray) -> Finding:
        record, index = self.record, int(np.searchsorted(self.flags.rows, row))
        series, stat, expected = record.layout.series[row], self.flags.stats[index], self.flags.expected[index]
        since, first_values = self.flags.since, self.flags.first_values
        value = record.values[row, stat] if first_values is None else first_values[index]
        return Finding(
            rule=self.rule.name,
            step=record.step if since is None else int(since[index]),
            micro_step=series.micro_step,
            rank=self.rank,
            pp_stage=self.pp_stage,
            vpp_stage=series.vpp_stage,
            kind=series.kind,
            name=series.name,
            op="value" if kinds.spec(series.kind).is_value else record.columns[stat],
            value=float(value) if record.present[row, stat] else None,
            expected=None if np.isnan(expected) else float(expected),
            place=tuple(places[row].tolist()),
        )


def _outline(record: StepRecord, flagged: list[int]) -> list[int]:
    """Choose at most `MAX_CHAIN` flagged rows for an episode's chain, in causal order.

    The earliest rows show how the fault began, and the first row of each kind shows how far it propagated.
    """
    firsts: dict[str, int] = {}
    for row in flagged:
        firsts.setdefault(record.layout.series[row].kind, row)
    chosen = list(dict.fromkeys([*flagged[:3], *firsts.values(), *flagged[:MAX_CHAIN]]))[:MAX_CHAIN]
    return [row for row in flagged if row in chosen]


def _spoilt_buffers(record: StepRecord, flagged: list[int], blame: Blame) -> str:
    """Name the flagged buffers, which stay bad even if a scaler skips the step."""
    series = (record.layout.series[row] for row in flagged if row != blame.row)
    names = [one.name for one in series if one.kind == kinds.BUFFER]
    return f" It has spoilt these buffers for good: {listed_with_count(names)}." if names else ""


def _whereabouts(origin: Finding, blame: Blame) -> list[str]:
    sentences = []
    if blame.source:
        sentences.append(blame.source)
    elif blame.module is not None:
        where = f"the {blame.cause} of {blame.module or 'the model'}"
        sentences.append(f"It began in {where}{', outside its observed children' if blame.between else ''}.")
    elif blame.cause in _PLACES and not (blame.cause == "loss" and origin.kind == kinds.SCALARS):
        sentences.append(_PLACES[blame.cause])
    elif blame.inherited:
        sentences.append("It came from outside the observed modules.")
    if blame.candidates and not blame.source:
        sentences.append(f"It is one of {len(blame.candidates)} candidates that cannot be told apart.")
    return sentences
