"""This module ranks the incidents of a stored run.

It uses the stored findings for the steps that were checked live, and runs the rules on the CSV files for the rest.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainmon.analysis import coverage, msprobe_findings
from trainmon.analysis.cross_rank import CrossRankRunner
from trainmon.analysis.standing import Standing, rank_state
from trainmon.config.alerts import AlertConfig, default_rules
from trainmon.detect.incidents import fold, group_episodes
from trainmon.detect.lifecycle.killed import Killed
from trainmon.detect.lifecycle.rule import LifecycleRule, lifecycle_episodes
from trainmon.detect.registry import RULES
from trainmon.detect.runner import RuleRunner
from trainmon.schema import kinds, names, records
from trainmon.schema.errors import InputError
from trainmon.schema.findings import Episode, Finding, Incident, current_episodes, lead_of, of_attempt, reaches
from trainmon.store import msprobe_anomalies
from trainmon.store.journal import Journal, read_journal
from trainmon.store.reader import RecordReader, Selection
from trainmon.store.runs import RankFolder, Run, choose_run, find_runs, nothing_found, output_folder
from trainmon.utils.progress import file_progress

TOP = 8
# This many steps are read before the first unchecked step, so that the rules can rebuild their baselines.
_RUN_UP = 500


@dataclass
class Report:
    """A `Report` holds the ranked incidents of one run, and says how it stands and what was checked.

    The incidents of abandoned steps follow the others. `is_closed` is true if no rank of the last attempt has a
    monitor that was left open.
    """

    folder: Path
    run: str = ""
    label: str = ""
    name: str | None = None
    other_runs: list[str] = field(default_factory=list)
    rules: set[str] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)
    first_step: float = math.inf
    last_step: float = -math.inf
    is_closed: bool = False
    attempts: list[Standing] = field(default_factory=list)
    not_checked: list[tuple[str, str]] = field(default_factory=list)
    not_observed: list[Any] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    origins: list[Finding] = field(default_factory=list)
    # Each rule that has flagged anything maps to the first incident that holds its findings, as origin or consequence.
    flagged: dict[str, Incident] = field(default_factory=dict)
    group_mates: dict[int, list[int]] = field(default_factory=dict)

    def cover(self, first: float, last: float) -> None:
        """Widen the range of checked steps to include the steps `first` to `last`."""
        if first <= last:
            self.first_step, self.last_step = min(self.first_step, first), max(self.last_step, last)

    @property
    def steps(self) -> dict[str, int] | None:
        return {"first": int(self.first_step), "last": int(self.last_step)} if self.last_step >= 0 else None

    @property
    def standing(self) -> Standing:
        """Return how the last attempt stands, which is how the run stands."""
        return self.attempts[-1] if self.attempts else Standing(0, "", [])

    def has_incident(self, least: str | None) -> bool:
        """Return whether an incident is at least as severe as `least`, which none is if that is None."""
        return least is not None and any(reaches(incident, least) for incident in self.incidents)

    def to_dict(self, top: int = TOP) -> dict[str, Any]:
        lead = lead_of(self.incidents)
        return {
            "format_version": names.FORMAT_VERSION,
            "run": self.run,
            "status": self.standing.status,
            "summary": self.standing.summary,
            "cost": self.standing.cost,
            "ranks": self.standing.to_dict()["ranks"],
            "attempts": [attempt.to_dict() for attempt in self.attempts],
            "other_runs": self.other_runs,
            "checked": {"rules": sorted(self.rules), "steps": self.steps, "ranks": sorted(self.ranks)},
            "not_checked": [{"name": name, "reason": reason} for name, reason in self.not_checked],
            "not_observed": self.not_observed,
            "notes": self.notes,
            "total_incidents": len(self.incidents),
            "lead": lead and lead.to_dict(),
            "incidents": [incident.to_dict() for incident in self.incidents[:top]],
        }

    def msprobe_json(self, top: int) -> bytes:
        """Return the origins of the first `top` incidents in the format of msProbe's `anomaly.json`."""
        mates = self.group_mates
        entries = (msprobe_anomalies.entry_of(o, mates.get(o.rank, [o.rank]), self.run) for o in self.origins[:top])
        return msprobe_anomalies.as_json(dict(entries))


def analyse(
    path: str | Path,
    run: str | None = None,
    rescan: bool = False,
    steps: Sequence[range] = (),
    runners: dict[str, CrossRankRunner] | None = None,
    stored_only: bool = False,
) -> Report:
    """Rank the incidents of the newest run under `path`, or of the run named `run`.

    `rescan` runs the rules on the CSV files again. `steps` keeps only the incidents that overlap one of its ranges. To
    follow a live run, pass the same `runners` dict each time, so that the cross-rank rules check only new steps.
    `stored_only` gives a quick first result, for which no CSV file is opened.
    """
    report = Report(output_folder(path))
    runs = find_runs(report.folder, report.notes)
    if runs:
        chosen = choose_run(runs, run)
        report.run, report.label, report.name = chosen.id, chosen.label, chosen.name
        report.other_runs = [other.label for other in reversed(runs) if other is not chosen]
        # The statuses are read first, so that the files are complete for an attempt that is said to be over.
        ended = _from_statuses(chosen, report)
        episodes = _from_run(chosen, rescan, stored_only, runners is not None, report)
        episodes += [] if stored_only else _across_ranks(chosen, runners, report)
        report.rules -= _idle_rules(chosen) - {episode.origin.rule for episode in episodes}
        report.is_closed = report.standing.is_closed or all(f.metadata.closed for f in chosen.attempts[-1].described)
        # msProbe empties its findings at every start, so they belong to its newest run.
        if not rescan and chosen is next((r for r in reversed(runs) if not r.attempts[0].lead.has_run_file), None):
            episodes += _beside_csv(chosen, report)
        has_steps, has_status = report.steps is not None, any(rank.status for rank in report.standing.ranks)
        if not (has_steps or stored_only or has_status):
            raise InputError(report.notes[0] if report.notes else f"run {chosen.label} has recorded no step yet")
        _note_gaps(chosen, stored_only, report)
        current, abandoned = _split(chosen, episodes, ended)
    else:
        current, abandoned = _from_findings_alone(run, rescan, report), []

    last = max([report.last_step, *(episode.origin.step for episode in current)])
    if runs and steps and report.steps and not any(s.start <= last and report.first_step < s.stop for s in steps):
        raise InputError(f"run {report.label} has steps {report.first_step} to {report.last_step} only")
    groups = [(group, False) for group in group_episodes(current)]
    groups += [(group, True) for of_one_attempt in abandoned for group in group_episodes(of_one_attempt)]
    for group, is_abandoned in groups:
        incident = fold(group, is_abandoned)
        if not steps or any(span.start <= incident.last_step and incident.step < span.stop for span in steps):
            report.incidents.append(incident)
            report.flagged = {**{episode.origin.rule: incident for episode in group}, **report.flagged}
            report.origins += [] if is_abandoned else [group[0].origin]
    if len(report.incidents) < len(groups):
        report.notes.append(f"the chosen steps leave out {len(groups) - len(report.incidents)} of the run's incidents")
    report.notes = list(dict.fromkeys(report.notes))
    return report


def _split(run: Run, episodes: list[Episode], ended: list[Episode]) -> tuple[list[Episode], list[list[Episode]]]:
    """Return the current episodes, and those of each attempt that a later attempt has abandoned.

    `ended` has the episodes about processes. A crash or a kill is over once a later attempt has begun.
    """
    current: list[Episode] = []
    abandoned = []
    for number, attempt in enumerate(run.attempts):
        own = [episode for episode in episodes if episode.attempt == number]
        ends = [episode for episode in ended if episode.attempt == number]
        is_last = attempt is run.attempts[-1]
        current += current_episodes(own, attempt.abandoned_from) + (ends if is_last else [])
        abandoned.append([one for one in own if one.origin.step >= attempt.abandoned_from] + ([] if is_last else ends))
    return current, abandoned


def _from_statuses(run: Run, report: Report) -> list[Episode]:
    """Note how each attempt stands, and return the episodes of its stalls and of its end."""
    episodes: list[Episode] = []
    for number, attempt in enumerate(run.attempts):
        alert = _alerts_of(attempt.lead, report.notes)
        rules = [rule for rule in alert.build_rules() if isinstance(rule, LifecycleRule)]
        seconds = next(rule.args.seconds for rule in rules if isinstance(rule, Killed))
        ranks = [rank_state(folder, seconds, report.notes) for folder in attempt.described]
        report.attempts.append(Standing(number, attempt.lead.id, ranks))
        muted = alert.build_mutes().silenced_rules
        rules = [rule for rule in rules if rule.name not in muted]
        found = lifecycle_episodes(rules, ranks, is_resumed=attempt is not run.attempts[-1])
        episodes += of_attempt(found, number)
        report.rules.update(rule.name for rule in rules if any(rank.status for rank in ranks))
        report.rules.update(episode.origin.rule for episode in found)
        for folder, state in zip(attempt.described, ranks, strict=True):
            report.notes += coverage.losses_on_disk(folder, state)
    return episodes


def _note_gaps(run: Run, stored_only: bool, report: Report) -> None:
    has_steps, alert = report.steps is not None, _alerts_of(run.attempts[-1].lead, [])
    report.not_checked += coverage.unchecked_steps(run, has_steps, not stored_only)
    report.not_checked += () if stored_only else coverage.unchecked_rules(run, report.rules, alert, has_steps)


def _from_run(run: Run, rescan: bool, stored_only: bool, is_following: bool, report: Report) -> list[Episode]:
    # The monitor of a running rank judges its latest steps itself, so a follower need not read them.
    live = {rank.rank for rank in report.standing.ranks if is_following and rank.status and rank.state == "running"}
    episodes: list[Episode] = []
    numbers = {folder: number for number, attempt in enumerate(run.attempts) for folder in attempt.folders}
    files = sum(len(folder.csv_files) for folder in run.folders)
    with file_progress("judging", files) as on_file:
        read = (lambda *_: iter(())) if stored_only else RecordReader(report.notes, on_file).read
        for rank in run.ranks:
            earlier = None
            for folder, stop in run.stretches(rank):
                runner = RuleRunner(folder.rank, folder.pp_stage)
                alert = _alerts_of(folder, report.notes)
                runner.configure(alert.build_rules(), alert.build_mutes())
                if earlier is not None:
                    runner.load_state_dict({**earlier.state_dict(), "step": folder.metadata.first_step})
                earlier = runner
                is_live = rank in live and numbers[folder] == report.standing.attempt
                found = _from_folder(folder, stop, runner, read, rescan, is_live, report)
                episodes += of_attempt(found, numbers[folder])
                _note_metadata(folder, report)
    return episodes


def _across_ranks(run: Run, runners: dict[str, CrossRankRunner] | None, report: Report) -> list[Episode]:
    episodes: list[Episode] = []
    runner, known = None, {} if runners is None else runners
    for attempt, standing in zip(run.attempts, report.attempts, strict=True):
        if len(attempt.described) < 2:
            continue
        failed = {rank.rank for rank in standing.ranks if rank.is_dead or rank.state == "stalled"}
        runner = known.get(attempt.lead.id) or CrossRankRunner(_alerts_of(attempt.lead, report.notes), runner)
        known[attempt.lead.id] = runner
        found = runner.compare(attempt, failed, attempt is run.attempts[-1], runners is not None, report.notes)
        report.rules.update(rule.name for rule in runner.rules if rule.has_compared)
        episodes += of_attempt(found, standing.attempt)
    return episodes


def _idle_rules(run: Run) -> set[str]:
    """Return the names of the rules that were muted entirely or had no rows to check."""
    kind_names = {file.kind for folder in run.folders for file in folder.csv_files}
    lacking = {name for name, rule in RULES.items() if kind_names and rule.needs and kind_names.isdisjoint(rule.needs)}
    return lacking | _alerts_of(run.attempts[-1].lead, []).build_mutes().silenced_rules


def _alerts_of(folder: RankFolder, notes: list[str]) -> AlertConfig:
    """Return the run's own mutes and rules plus the default rules, less the rules that work only live."""
    try:
        stored = folder.metadata.config.get("alert", {})
        rules = [rule for rule in stored.get("rules", ()) if rule["rule_name"] in RULES]
        mutes = [mute for mute in stored.get("mute", ()) if mute["rule"] in (None, *RULES)]
        args = {name: given for name, given in stored.get("args", {}).items() if name in RULES}
        alert = AlertConfig.model_validate({"rules": rules, "mute": mutes, "args": args})
    except (ValidationError, AttributeError, KeyError, TypeError):
        notes.append(f"{folder.path}: its alert settings cannot be used here; the default rules judge it")
        alert = AlertConfig()
    chosen = {rule.rule_name: rule for rule in (*default_rules(), *alert.rules)}
    offline = tuple(rule for name, rule in chosen.items() if RULES[name].needs_live != "wholly")
    args = {name: given for name, given in alert.args.items() if RULES[name].needs_live != "wholly"}
    return alert.model_copy(update={"rules": offline, "args": args})


def _for_rescan(journal: Journal, folder: RankFolder, stop: float, notes: list[str]) -> Journal:
    """Keep only the findings that the folder's CSV files cannot reproduce."""
    if folder.csv_files:
        kept = journal.of_rules(lambda name: name not in RULES or RULES[name].needs_live != "never")
        # Abandoned steps are not judged again.
        kept.numbered.update((number, one) for number, one in journal.numbered.items() if one.origin.step >= stop)
        return kept
    if journal.judged:
        notes.append(f"{folder.path}: has no CSV files to rescan, so its stored findings are used")
    return journal


def _from_folder(
    folder: RankFolder,
    stop: float,
    runner: RuleRunner,
    read: Callable[..., Any],
    rescan: bool,
    is_live: bool,
    report: Report,
) -> list[Episode]:
    stored = read_journal(folder.path / names.JOURNAL_FILE, report.notes)
    journal = _for_rescan(stored, folder, stop, report.notes) if rescan else stored
    for first, last in journal.judged.values():
        report.cover(first, min(last, stop - 1))
    runner.rules = [rule for rule in runner.rules if rule.needs_live == "never" or rule.name not in journal.judged]

    spans = [journal.judged.get(rule.name, (math.inf, -1)) for rule in runner.rules]
    began = min((first for first, _ in journal.judged.values()), default=0)
    unjudged = min(last + 1 if first <= began else 0 for first, last in spans)
    if not unjudged or (not is_live and next(read(folder, Selection(unjudged, stop)), None) is not None):
        for record in read(folder, Selection(max(0, unjudged - _RUN_UP), stop)):
            records.derive_stats(record.values, record.present)
            has_only_scalars = record.layout.rows_by_kind.keys() == {kinds.SCALARS}
            record.is_observed = not has_only_scalars or folder.metadata.is_observed(record.step)
            record.is_thinned = record.is_observed and not kinds.has_tensors(record.layout.rows_by_kind)
            judged = [rule for rule, (first, last) in journal.judged.items() if first <= record.step <= last]
            runner.judge(record, learn_only=judged)
            report.cover(record.step, record.step)
            report.rules.update(rule.name for rule in runner.rules)
    report.rules.update(journal.judged)

    # An episode that began just before a crash is in both lists. The runner's copy wins, as it has the later steps.
    both = [*journal.numbered.values(), *runner.episodes]
    episodes = {(episode.origin.rule, episode.origin.step): episode for episode in both}
    for episode in current_episodes(episodes.values(), stop):
        report.cover(episode.origin.step, episode.last_step)
    report.notes += coverage.lost_in_rescan(stored.numbered.values(), episodes.values()) if rescan else ()
    return list(episodes.values())


def _note_metadata(folder: RankFolder, report: Report) -> None:
    report.ranks.add(folder.rank)
    report.group_mates[folder.rank] = folder.metadata.topology.pp_ranks
    report.not_observed += [entry for entry in folder.metadata.not_observed if entry not in report.not_observed]


def _stored_findings(report: Report) -> list[list[msprobe_findings.StoredFinding]]:
    read = (msprobe_findings.read_findings(path, report.notes) for path in msprobe_findings.find_files(report.folder))
    return [findings for findings in read if findings is not None]


def _beside_csv(run: Run, report: Report) -> list[Episode]:
    """Return the episodes of the findings that msProbe stored for `run`.

    If the run has CSV rows, stored NaNs are dropped, because only the rows distinguish a NaN from a placeholder.
    """
    has_rows = report.steps is not None
    findings = [
        stored._replace(pp_stage=0) if has_rows else stored
        for file in _stored_findings(report)
        for stored in file
        if stored.run is None and stored.rank in run.ranks and not (has_rows and math.isnan(stored.value or 0))
    ]
    return _episodes_of(findings, report)


def _from_findings_alone(run: str | None, rescan: bool, report: Report) -> list[Episode]:
    files = _stored_findings(report)
    if not files:
        raise nothing_found(report.folder, report.notes)
    if rescan:
        raise InputError(f"{report.folder}: holds no CSV files to rescan")
    found = list(dict.fromkeys(stored.run or msprobe_anomalies.FOLDER for file in files for stored in file))
    if run is not None and run not in found:
        raise InputError(f"no run {run!r} in {report.folder}")
    report.run = report.label = run or (found[-1] if found else msprobe_anomalies.FOLDER)
    report.other_runs = [other for other in found if other != report.run]
    report.notes.append("there are no CSV files, so only the stored findings are ranked")
    findings = [stored for file in files for stored in file if (stored.run or msprobe_anomalies.FOLDER) == report.run]
    return _episodes_of(findings, report)


def _episodes_of(findings: list[msprobe_findings.StoredFinding], report: Report) -> list[Episode]:
    for stored in findings:
        report.cover(stored.step, stored.step)
        report.rules.add(stored.rule)
        report.ranks.add(stored.rank)
    return msprobe_findings.episodes_of(findings)
