"""Trains with each fault and with none, and prints the scores as Markdown."""

import argparse
from collections import Counter
from functools import partial

from scoring.healthy import HEALTHY, STEPS
from scoring.peers import PEERS
from scoring.trials import Trial, process_pool, run_trial
from trainmon.demo.faults import FAULTS


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_faults(trials: list[Trial]) -> None:
    print_head("Fault", "Seed", "From", "First incident", "Its step", "Told at", "trainmon", *PEERS)
    for trial in trials:
        first = next(([f"{one.rule} at {one.name}", one.step] for one in trial.incidents), ["none", ""])
        verdicts = "right" if trial.is_right else "wrong", *map(trial.verdict_on, PEERS)
        print_row(trial.name, trial.seed, trial.start, *first, trial.told, *verdicts)
    counts = (dict(Counter(trial.verdict_on(peer) for trial in trials)) for peer in PEERS)
    print_row(f"Of {len(trials)}", *[""] * 5, sum(trial.is_right for trial in trials), *counts)


def print_healthy(trials: list[Trial], steps: int) -> None:
    print_head("Healthy run", "Seed", "Critical", "Warnings", *(f"{peer}: steps with an alarm" for peer in PEERS))
    counts = [
        [
            *(sum(one.severity == severity for one in trial.incidents) for severity in ("critical", "warning")),
            *(len({step for step, _ in trial.alarms[peer]}) for peer in PEERS),
        ]
        for trial in trials
    ]
    for trial, row in zip(trials, counts, strict=True):
        print_row(f"{trial.name}: {HEALTHY[trial.name].__doc__}", trial.seed, *row)
    print_row(f"In {steps * len(trials):,} steps", "", *map(sum, zip(*counts, strict=True)))
    for trial in trials:
        for incident in trial.incidents:
            print(f"\n{trial.name}, seed {trial.seed}: {incident}")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/score.sh", description=__doc__)
    parser.add_argument("runs", nargs="*", help=f"by default all: {', '.join([*FAULTS, *HEALTHY])}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100], help="the rules were tuned on seeds under 100")
    parser.add_argument("--budget", type=float, help="monitor under this budget, such as the 0.02 of `auto`")
    parser.add_argument("--steps", type=int, default=STEPS, help="the length of each healthy run")
    arguments = parser.parse_args()
    if unknown := set(arguments.runs) - {*FAULTS, *HEALTHY}:
        parser.error(f"no run {unknown.pop()!r}")
    names = arguments.runs or [*HEALTHY, *FAULTS]
    jobs = [(name, seed, arguments.steps if name in HEALTHY else None) for name in names for seed in arguments.seeds]
    with process_pool() as pool:
        trials = list(pool.map(partial(run_trial, budget=arguments.budget), *zip(*jobs, strict=True)))
    if faulty := [trial for trial in trials if trial.name in FAULTS]:
        print_faults(faulty)
    if healthy := [trial for trial in trials if trial.name in HEALTHY]:
        print_healthy(healthy, arguments.steps)
    differing = [f"{trial.name} (seed {trial.seed})" for trial in trials if not trial.is_same_in_rescan]
    print(f"\nA rescan gave other incidents in: {', '.join(differing) or 'no run'}")


if __name__ == "__main__":
    main()
