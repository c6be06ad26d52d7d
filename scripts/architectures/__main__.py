"""Makes a layer faulty in each architecture of transformers that trains at a tiny size, and prints what was said."""

import argparse
from collections import Counter
from functools import partial

from scoring.trials import process_pool

from architectures.models import NAMES
from architectures.trials import CONFIGS, FAULTS, HEALTHY, run_trial


def main() -> None:
    parser = argparse.ArgumentParser("scripts/architectures.sh", description=__doc__)
    parser.add_argument("names", nargs="*", help="such as causal:llama or seq2seq:t5; by default all")
    parser.add_argument("--seed", type=int, default=100, help="chooses the weights, the batches and the faulty layers")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no architecture {unknown.pop()!r}")
    names, outcomes = arguments.names or NAMES, Counter[tuple[str, str, str]]()
    with process_pool() as pool:
        for name, grades in zip(names, pool.map(partial(run_trial, seed=arguments.seed), names), strict=True):
            outcomes.update(grade[:3] for grade in grades)
            for grade in (grade for grade in grades if grade.outcome not in ("right", "quiet")):
                print(name, *grade, sep=" | ", flush=True)
    for case in (*FAULTS, HEALTHY):
        for config in CONFIGS:
            print(f"{case}, {config}:", {key[2]: count for key, count in outcomes.items() if key[:2] == (case, config)})


if __name__ == "__main__":
    main()
