"""Trains each case of a set with its mistake and without, and prints the verdicts."""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", GLOO_SOCKET_IFNAME="lo", TRAINMON_STRICT="1")

from mistakes.case import Case, cases_of
from mistakes.runner import Outcome, run_variant
from trainmon.schema.findings import lead_of

SETS = sorted(path.parent.name for path in Path(__file__).parent.glob("*/__init__.py"))


def grade(case: Case, has_mistake: bool, outcome: Outcome) -> str:
    """Grade the incident that the verdict leads with, which is the first of the most severe."""
    lead = lead_of(outcome.incidents)
    if not has_mistake:
        return "quiet" if lead is None or lead.severity == "info" else "false alarm"
    if lead is None:
        return "silent"
    return "to be read" if not case.rules else "named" if lead.rule in case.rules else "other rule"


def score(case: Case, has_mistake: bool, seed: int, arguments: argparse.Namespace) -> str:
    config = None if arguments.plain else {"budget": arguments.budget}
    outcome = run_variant(case, has_mistake, seed, config, arguments.keep)
    result = "error" if outcome.error else "ran" if arguments.plain else grade(case, has_mistake, outcome)
    if arguments.bits and not outcome.error and run_variant(case, has_mistake, seed, None).bits != outcome.bits:
        result = "other bits"
    figures = ", ".join(f"{name} {value:.4g}" for name, value in outcome.figures.items())
    print(f"  {'mistake' if has_mistake else 'twin'}, seed {seed}: {result} ({outcome.seconds:.0f} s) {figures}")
    for incident in outcome.incidents[:4]:
        print(f"    {incident}\n      Try: {incident.advice}")
    print(outcome.error[-1500:], end="", flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser("scripts/mistakes.sh", description=__doc__)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("cases", nargs="*", help="by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100])
    parser.add_argument("--only", choices=["mistake", "twin"])
    parser.add_argument("--budget", type=float, help="monitor under this budget, such as the 0.02 of `auto`")
    parser.add_argument("--plain", action="store_true", help="train without the monitor")
    parser.add_argument("--bits", action="store_true", help="train without the monitor too, and compare the weights")
    parser.add_argument("--keep", type=Path, help="keep the monitor's output in this folder")
    arguments = parser.parse_args()
    cases, results = cases_of(arguments.set), Counter[str]()
    if unknown := set(arguments.cases) - cases.keys():
        parser.error(f"no case {unknown.pop()!r}; there are {', '.join(cases)}")
    for case in map(cases.__getitem__, arguments.cases or cases):
        print(f"{case.name} ({case.source}){f': {case.mistake} Fix: {case.fix}' if case.mistake else ''}", flush=True)
        for variant in ("mistake", "twin") if case.mistake else ("twin",):
            if arguments.only in (None, variant):
                results.update(score(case, variant == "mistake", seed, arguments) for seed in arguments.seeds)
    print(", ".join(f"{result}: {count}" for result, count in results.items()))
    return bool(results["error"] or results["other bits"])


if __name__ == "__main__":
    sys.exit(main())
