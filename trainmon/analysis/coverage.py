"""This module says what a verdict does not cover: the rules that could not run, and the steps that were not seen."""

import re
from collections.abc import Collection, Iterable, Iterator

from trainmon.config.alerts import AlertConfig
from trainmon.detect.cross_rank.rule import CrossRankRule
from trainmon.detect.lifecycle.rule import LifecycleRule
from trainmon.detect.registry import RULES
from trainmon.detect.rule import Rule
from trainmon.schema import kinds, records
from trainmon.schema.findings import Episode
from trainmon.schema.status import RankState
from trainmon.store.reader import Selection, read_file
from trainmon.store.runs import RankFolder, Run
from trainmon.utils.text import abridged

# Each gap is the name of what was not checked, and the reason.
Gap = tuple[str, str]


def unchecked_rules(run: Run, checked: set[str], alert: AlertConfig, has_steps: bool) -> Iterator[Gap]:
    """Yield each default rule that is not in `checked`. Rules across ranks do not apply to a job of one rank."""
    lead, muted = run.attempts[-1].lead, alert.build_mutes().silenced_rules
    for name, rule in RULES.items():
        is_moot = issubclass(rule, CrossRankRule) and max(lead.metadata.topology.world_size, len(run.ranks)) == 1
        if rule.is_default and name not in checked and not is_moot:
            yield name, "it is muted" if name in muted else _why_idle(rule, run, has_steps)


def _why_idle(rule: type[Rule], run: Run, has_steps: bool) -> str:
    if issubclass(rule, LifecycleRule):
        return "the run stored no heartbeat"
    if not has_steps:
        return "no step was observed"
    sources = rule.needs or getattr(rule, "reads", ())
    if sources and {file.kind for folder in run.folders for file in folder.csv_files}.isdisjoint(sources):
        return f"the run did not collect {' or '.join(sorted({kinds.spec(kind).source for kind in sources}))}"
    if issubclass(rule, CrossRankRule):
        return "no two ranks stored anything that it can compare"
    return "it runs only during training, and stored no result"


def unchecked_steps(run: Run, has_steps: bool, has_read_csv: bool) -> Iterator[Gap]:
    """Yield the steps, ranks and values that the last attempt did not observe."""
    attempt = run.attempts[-1]
    metadata = attempt.lead.metadata
    config = metadata.config
    if not has_steps:
        yield "all steps", "no step was observed"
    if metadata.step_interval > 1:
        yield "steps in between", f"tensors are observed only every {metadata.step_interval} steps (step_interval)"
    if metadata.start_step > metadata.first_step:
        yield f"steps before {metadata.start_step}", "start_step leaves them out"
    if config.get("budget") is not None:
        yield "inner layers in sentinel steps", "under a budget, most steps show only the blocks and the gradients"
    if (times := config.get("collect_times")) is not None:
        yield "later steps", f"observing ends after {times} steps (collect_times)"
    size, present = metadata.topology.world_size, {folder.rank for folder in attempt.folders}
    if absent := [str(rank) for rank in range(min(size, len(present) + 9)) if rank not in present]:
        yield f"ranks {abridged(absent, 8)}", "they have no folder here"
    if has_steps and has_read_csv and _lacks_loss(attempt.described):
        yield "the loss", "no backward began at a single number; pass the loss to log(loss=...)"


def _lacks_loss(folders: list[RankFolder]) -> bool:
    """Return whether the newest scalars lack the loss. In a pipeline, only the last stage has it."""
    for folder in sorted(folders, key=lambda folder: -folder.pp_stage)[:1]:
        selection = Selection(kinds=[kinds.SCALARS])
        tables = [read_file(folder, file, selection, []) for file in selection.files(folder)[-2:]]
        names = (name for rows in tables if rows for name in rows.texts["name"].words)
        return any(tables) and not any(re.fullmatch(rf"{records.LOSS}(_\d+)?", name) for name in names)
    return False


def lost_in_rescan(stored: Iterable[Episode], found: Collection[Episode]) -> Iterator[str]:
    """Yield a note on the first of the live run's warnings in whose steps a rescan has found nothing as severe."""
    spans = [(one.origin.step, one.last_step) for one in found if one.severity != "info"]
    for episode in (one for one in stored if one.severity != "info"):
        if not any(first <= episode.last_step and episode.origin.step <= last for first, last in spans):
            yield (
                f"the live run found {episode.origin.rule} at step {episode.origin.step}, which this rescan does not; "
                "it has only the rows that were written, and the config that was last in force"
            )
            return


def losses_on_disk(folder: RankFolder, state: RankState) -> Iterator[str]:
    """Yield a note for each sign that rows of `folder` are missing."""
    status, config = state.status, folder.metadata.config
    if lost := (status and status.unwritten) or folder.metadata.dropped:
        verb = "dropped" if folder.metadata.closed else "has not written"
        yield f"{folder.path}: the run could not write everything, and {verb} {lost}"
    if status is None or "csv" not in str(config.get("format")) or folder.metadata.may_stop_early:
        return
    # Every observed step has scalars, and a step's rows reach the disk within seconds.
    reached, interval = status.position.step - 1, folder.metadata.step_interval
    expected = max(state.last_step + interval, folder.metadata.first_step + interval - 1, folder.metadata.start_step)
    if reached >= expected and (status.is_closed or status.unwritten):
        end = f"end at step {state.last_step}" if state.last_step >= 0 else "hold no step"
        yield f"{folder.path}: the run reached step {reached}, but its CSV files {end}"
