"""This module folds the episodes of all rules and ranks into incidents, ranked by what broke first."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

from trainmon.detect.cross_rank.rule import CrossRankRule
from trainmon.detect.folding import MAX_EPISODES
from trainmon.detect.registry import RULES
from trainmon.detect.rule import Rule
from trainmon.schema import kinds, records
from trainmon.schema.findings import MAX_CANDIDATES, MAX_CHAIN, SEVERITIES, Episode, Finding, Incident
from trainmon.schema.kinds import Phase
from trainmon.utils.text import counted


class _Group:
    """A `_Group` collects an incident's episodes, and tracks up to which step the incident can explain new ones.

    Up to the step `_open_to_any`, it explains any rule's episodes. `_going_on` holds its own rules' last open steps,
    and `_explained` those of the rules that its episodes name as their symptoms.
    """

    def __init__(self, first: Episode, is_habit: bool) -> None:
        self.episodes: list[Episode] = []
        self.level = _level(first)
        self._open_to_any = -1
        self._going_on: dict[str, int] = {}
        self._explained: dict[str, int] = {}
        self.add(first, is_habit)

    def add(self, episode: Episode, is_habit: bool) -> None:
        """Add `episode`. A habit is what has passed without harm at this tensor before, and explains nothing."""
        self.episodes.append(episode)
        if is_habit:
            return
        for name in episode.explains:
            self._explained[name] = max(self._explained.get(name, -1), episode.open_until)
        # A lesser symptom that lingers must not keep the incident open for the next fault.
        if _level(episode) == self.level:
            rule, name, until = _rule_of(episode), episode.origin.rule, episode.open_until
            self._going_on[name] = max(self._going_on.get(name, -1), until)
            onset = episode.origin.step + 1 + rule.patience
            self._open_to_any = max(self._open_to_any, min(until, onset) if rule.is_lasting else until)

    def is_over(self, step: int) -> bool:
        return step > max([*self._going_on.values(), *self._explained.values()], default=-1)

    def explains(self, episode: Episode) -> bool:
        rule, step = _rule_of(episode), episode.origin.step
        if step <= self._explained.get(episode.origin.rule, -1):
            return True
        if any(step <= self._going_on.get(name, -1) for name in (episode.origin.rule, *rule.follows)):
            return True
        return self.level <= _level(episode) and step <= self._open_to_any and not rule.is_mistake


def group_episodes(episodes: Iterable[Episode]) -> list[list[Episode]]:
    """Group the episodes by incident, earliest first.

    An episode joins an incident that can explain it, or else begins one. The first episode of a group is the origin.
    """
    rules, episodes = list(RULES), list(episodes)
    order_of = _order_among(episodes)

    def precedence(episode: Episode) -> tuple[Any, ...]:
        name, rule = episode.origin.rule, _rule_of(episode)
        # Within a step and severity, the turns are: 0, a mistake in the loop; 1, a lasting fault or a bad batch, either
        # of which explains a spike; 2, any other fault; 3, a mistake that another fault may explain.
        goes_first = rule.is_lasting or _is_of_the_batch(episode.origin)
        turn = (3 if rule.follows else 0) if rule.is_mistake else 1 if goes_first and _level(episode) else 2
        number = rules.index(name) if name in rules else len(rules)
        return episode.origin.step, not episode.explains, _level(episode), turn, order_of(episode), number

    groups: list[list[Episode]] = []
    # The open incidents are sorted by severity and then newest first, and the first that fits takes the episode.
    hosts: list[_Group] = []
    # A fault that stays in one tensor may be cut in two, by a resume or by the end of the stored findings.
    by_tensor: dict[object, list[Episode]] = {}
    job_wide: dict[object, list[Episode]] = {}
    harmless_at: set[object] = set()
    for episode in sorted(episodes, key=precedence):
        if _rule_of(episode).stands_alone:
            # Each scalar is a resource of its own, whereas one slowdown shows in other phases on other ranks.
            subject = episode.tensor if episode.origin.kind == kinds.SCALARS else episode.origin.rule
            group = job_wide.get(subject)
            if group and any(episode.origin.step <= other.last_step for other in group):
                group.append(episode)
                # A rank whose trouble has passed, or that only waits for the others, is not the origin.
                group.sort(key=lambda one: (one.severity == "info", one.origin.name == records.COMMUNICATION))
            else:
                groups.append([episode])
                job_wide[subject] = groups[-1] if _rule_of(episode).is_job_wide else []
            continue
        earlier = by_tensor.get(episode.tensor) if episode.open_until <= episode.last_step else None
        if earlier and any(episode.origin.step <= other.last_step + 1 for other in earlier):
            earlier.append(episode)
            continue
        hosts = [host for host in hosts if not host.is_over(episode.origin.step)]
        host = next((host for host in hosts if host.explains(episode)), None)
        is_harmless = _rule_of(episode).is_harmless(episode.severity)
        is_habit = is_harmless and episode.tensor in harmless_at
        if is_harmless:
            harmless_at.add(episode.tensor)
        if host is None:
            host = _Group(episode, is_habit)
            hosts = sorted([host, *hosts], key=lambda one: one.level)
            groups.append(host.episodes)
            if not is_habit:
                by_tensor[episode.tensor] = host.episodes
        else:
            host.add(episode, is_habit)
    return _merge_passed(groups)


def _order_among(episodes: list[Episode]) -> Callable[[Episode], tuple[Any, ...]]:
    """Return a causal sort key that allows for weight gradients, which are sums over unknown micro steps.

    Such a sum is placed after the last micro step if it is held against other ranks or pipeline stages. So is a fault
    that a backward has brought in from that sum's stage, which may have had a sentinel step and so shows nothing else.
    """
    is_piped = any(episode.origin.pp_stage for episode in episodes)
    last_micro_steps: dict[int, int] = {}
    # These are the stages of each step whose fault shows first in such a sum. A later stage has a lower key.
    summing: dict[int, set[tuple[int, int]]] = {}
    for step, micro_step, phase, virtual_stage, stage, *_ in (episode.order for episode in episodes):
        last_micro_steps[step] = max(micro_step, last_micro_steps.get(step, micro_step))
        if is_piped and phase == Phase.WEIGHT_GRADIENT:
            summing.setdefault(step, set()).add((virtual_stage, stage))

    def order_of(episode: Episode) -> tuple[Any, ...]:
        step, micro_step, phase, virtual_stage, stage, *rest = episode.order
        has_later_sum = any(other < (virtual_stage, stage) for other in summing.get(step, ()))
        if phase == Phase.BACKWARD and episode.inherited and has_later_sum:
            phase = Phase.WEIGHT_GRADIENT
        if phase >= Phase.WEIGHT_GRADIENT and (is_piped or issubclass(_rule_of(episode), CrossRankRule)):
            micro_step = last_micro_steps[step]
        return step, micro_step, phase, virtual_stage, stage, *rest

    return order_of


def _is_of_the_batch(finding: Finding) -> bool:
    return records.is_batch(records.Series(finding.kind, finding.name, finding.vpp_stage), finding.pp_stage)


def _merge_passed(groups: list[list[Episode]]) -> list[list[Episode]]:
    """Merge the groups of each rule that passed without harm into the first of them."""
    firsts: dict[str, list[Episode]] = {}
    merged = []
    for group in groups:
        has_passed = all(_rule_of(group[0]).is_harmless(episode.severity) for episode in group)
        if has_passed and (first := firsts.setdefault(group[0].origin.rule, group)) is not group:
            first += group
        else:
            merged.append(group)
    return merged


def _rule_of(episode: Episode) -> type[Rule]:
    """Return the episode's rule, or the base `Rule` for a stored finding of a user's or a later version's rule."""
    return RULES.get(episode.origin.rule, Rule)


def rank_incidents(episodes: Iterable[Episode]) -> list[Incident]:
    """Fold the episodes into incidents, earliest first."""
    return [fold(group) for group in group_episodes(episodes)]


def _level(episode: Episode) -> int:
    """Return the episode's severity as a number, where 0 is the most severe.

    A spike that passed has its rule's level, since it may still be what began a worse fault.
    """
    return SEVERITIES.index(rule.severity if (rule := _rule_of(episode)).may_pass else episode.severity)


def _how_it_passed(group: list[Episode]) -> str:
    steps = sorted({episode.origin.step for episode in group})
    times, last = counted(len(steps) - 1, "time"), max(episode.last_step for episode in group)
    times = f"at least {times}" if len(steps) >= MAX_EPISODES else times
    return f" It did not last, and came back {times}, last at step {last}." if len(steps) > 1 else " It did not last."


def _link(finding: Finding) -> dict[str, Any]:
    return {key: value for key, value in vars(finding).items() if key != "place"}


def fold(group: list[Episode], is_abandoned: bool = False) -> Incident:
    """Merge one group from `group_episodes` into an incident."""
    # An episode that went on after a resume has the severity and the message of its latest part.
    latest = {episode.identity: episode for episode in sorted(group, key=lambda episode: episode.attempt)}
    first = group[0]
    origin = first.origin
    identity: tuple[Any, ...] = (origin.rule, origin.step, origin.rank, origin.vpp_stage, origin.kind, origin.name)
    # An abandoned step is done again, and may well have the same fault again.
    identity += (first.attempt,) if is_abandoned else ()
    # The incident's chain is the first episode's chain plus the origins of the other episodes, up to a limit.
    links: dict[tuple[Any, ...], Finding] = {}
    origins = {episode.identity: episode.origin for episode in group if episode.identity != first.identity}
    for finding in [*first.chain, *origins.values()][: 2 * MAX_CHAIN]:
        key = (finding.step, finding.rank, finding.kind, finding.vpp_stage, finding.name, finding.micro_step)
        links.setdefault(key, finding)
    place = first.tensor, first.order[:-1]
    tied = sorted({other.origin.rank for other in group if (other.tensor, other.order[:-1]) == place})
    at_once = f" It showed there on {len(tied):,} ranks at once." if len(tied) > 1 else ""
    candidates = first.candidates or [f"{origin.name} on rank {rank}" for rank in tied[:MAX_CANDIDATES] if at_once]
    severity = min((episode.severity for episode in latest.values()), key=SEVERITIES.index)
    passed = _how_it_passed(group) if _rule_of(first).is_harmless(severity) else ""
    return Incident(
        id=hashlib.sha256(ascii(identity).encode()).hexdigest()[:12],
        severity=severity,
        **_link(origin),
        module=first.module,
        candidates=list(candidates),
        last_step=max(episode.last_step for episode in group),
        ranks=sorted({link.rank for episode in group for link in (episode.origin, *episode.chain)}),
        count=sum(episode.count for episode in group),
        chain=[_link(finding) for finding in sorted(links.values(), key=lambda finding: finding.order)],
        message=latest[first.identity].message + at_once + passed,
        advice=first.advice,
        attempt=first.attempt,
        abandoned=is_abandoned,
    )
