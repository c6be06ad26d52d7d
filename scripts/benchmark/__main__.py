"""Runs the sections of the benchmark, and prints their tables as Markdown."""

import argparse
import os
import platform

import torch

from benchmark import budget, commands, evidence, footprint, kernels, memory, overhead, tab

SECTIONS = (
    *(budget.auto_deep, budget.auto_wide, budget.auto_llama, footprint.launches, footprint.disk, evidence.evidence),
    *(
        overhead.deep,
        overhead.deep_on_gpu,
        overhead.wide,
        overhead.llama,
        overhead.unobserved,
        overhead.routing,
        overhead.evaluation,
        overhead.scaling,
        kernels.cpu_kernel,
        kernels.fallback_ops,
        memory.memory,
    ),
    *(commands.csv2tb, commands.large_run, commands.many_ranks, commands.start_up, tab.tab),
)


def main() -> None:
    by_name = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser("scripts/benchmark.sh", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(by_name)}; by default all")
    parser.add_argument("--rounds", type=int, default=10, help="how often each contender has its turns (default: 10)")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - by_name.keys():
        parser.error(f"no section {unknown.pop()!r}")
    chosen = [by_name[name] for name in arguments.sections] or SECTIONS
    hardware = torch.backends.cpu.get_cpu_capability()
    print(f"{platform.machine()}, {hardware}, {os.cpu_count()} cores")
    print(f"Python {platform.python_version()}, torch {torch.__version__}")
    for section in chosen:
        section(arguments.rounds)


main()
