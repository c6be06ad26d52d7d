"""`trainmon compare` prints where two runs or two checkpoints differ, and exits with 1 if they do."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from trainmon.cli.printing import print_notes, print_table
from trainmon.compare.renaming import Renaming
from trainmon.schema.errors import InputError
from trainmon.schema.findings import strict_json
from trainmon.schema.names import FORMAT_VERSION
from trainmon.utils.text import abridged, counted, printable

LINES_SHOWN = 30


def run(arguments: Namespace) -> int:
    paths, rename = [Path(path).expanduser() for path in (arguments.a, arguments.b)], Renaming(arguments.map)
    for path in (path for path in paths if not path.exists()):
        raise InputError(f"{path}: no such file or folder")
    if paths[0].is_dir() != paths[1].is_dir():
        raise InputError("one is a file and one a folder; give two output folders or two checkpoints")
    if paths[0].is_dir():
        from trainmon.compare.runs import compare_runs

        result, show = compare_runs(paths, [arguments.run_a, arguments.run_b], rename, arguments.rtol), _print_runs
    else:
        from trainmon.compare.checkpoints import compare_checkpoints

        result, show = compare_checkpoints(paths, rename, arguments.rtol), _print_checkpoints
    result["notes"] += rename.notes()
    print_notes(result["notes"])
    if arguments.json:
        print(json.dumps(strict_json({"format_version": FORMAT_VERSION, **result}), indent=2))
    else:
        print(printable(f"A: {result['a']}") + "\n" + printable(f"B: {result['b']}"))
        show(result)
    return int(result["differ"])


def _print_some(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> None:
    print_table(header, rows[:LINES_SHOWN])
    if len(rows) > LINES_SHOWN:
        print(f"  and {len(rows) - LINES_SHOWN:,} more; --json has all")


def _print_runs(result: dict[str, Any]) -> None:
    print("\nThe set-up differs:" if result["setup"] else "\nNo difference is known in the set-up.")
    _print_some(("", "A", "B"), [(one["key"], one["a"], one["b"]) for one in result["setup"]])
    for side in ("a", "b"):
        if names := result[f"only_in_{side}"]:
            shown = abridged(names, 8)
            print("\n" + printable(f"{counted(len(names), 'parameter')} only in {side.upper()}: {shown}"))
    steps, first = result["steps"], result["first"]
    extent = f"{counted(result['rows'], 'row')} of steps {steps['first']} to {steps['last']}"
    print("\n" + printable(f"Compared {extent}: {', '.join(result['kinds'])}."))
    if first is None:
        print(f"No tensor parts by more than {result['rtol']:g}; the largest gap is {result['largest_gap']:.2g}.")
        return
    name = f"(model){first['name']}" if first["name"].startswith(".") else first["name"]
    place = f"step {first['step']}{', micro step ' + str(first['micro_step']) if first['micro_step'] else ''}"
    print(printable(f"First to part: {first['kind']} {name} at {place}, rank {first['rank']}."))
    print(f"Its {first['op']} is {first['a']:.7g} in A and {first['b']:.7g} in B, a gap of {first['gap']:.2g}.\n")
    rows = [
        (one["step"], f"{one['parted']:,} of {one['rows']:,}", one["gap"], f"{one['kind']} {one['name']}")
        for one in result["growth"]
    ]
    print_table(("Step", "Rows parted", "Largest gap", "In"), rows)


def _distances(row: dict[str, Any]) -> tuple[Any, ...]:
    cosine = f"{row['cosine']:.8f}" if "cosine" in row else ""
    return cosine, row.get("relative_l2", ""), row.get("largest_difference", "")


def _print_checkpoints(result: dict[str, Any]) -> None:
    def remark(row: dict[str, Any]) -> str:
        forms = ("{} to {}".format(*pair) for pair in map(row.get, ("shapes", "dtypes")) if pair and pair[0] != pair[1])
        counts = ["{:,} in A, {:,} in B".format(*row["non_finite"])] if any(row.get("non_finite", ())) else []
        alike = ", in both alike" if counts and not row["differs"] else ""
        return "; ".join([row["verdict"] + alike, *counts, *forms])

    tensors = result["tensors"]
    differing = sum(row["differs"] for row in tensors)
    print(f"\nTensors that differ: {differing:,} of {len(tensors):,}, with rtol {result['rtol']:g}.")
    shown = [row for row in tensors if row["verdict"] != "same"]
    shown.sort(key=lambda row: (row["verdict"] in ("differs", "close"), -row.get("relative_l2", 0)))
    rows = [(row["name"], *_distances(row), remark(row)) for row in shown]
    _print_some(("Tensor", "Cosine", "Relative L2", "Largest difference", "Verdict"), rows)
