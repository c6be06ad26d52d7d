"""This module finds the output folders under TensorBoard's log folders, from folder names alone."""

import os
from collections.abc import Iterator
from pathlib import Path

from trainmon.schema.names import RANK_FOLDER

# An output folder may lie at most this many levels below a log folder.
DEPTH = 3


def roots_of(logdir: str, spec: str) -> list[Path]:
    """Return the log folders of `--logdir`, or else of `--logdir_spec`, which lists `[name:]path` between commas."""

    def path_of(part: str) -> str:
        is_named = ":" in part and part[0] != "/" and "://" not in part and not os.path.splitdrive(part)[0]
        return part.partition(":")[2] if is_named else part

    given = [logdir] if logdir else [path_of(part) for part in spec.split(",") if part]
    return list(dict.fromkeys(Path(path).expanduser().resolve() for path in given))


def output_folders(root: Path, depth: int = DEPTH) -> Iterator[Path]:
    """Yield the folders at or below `root` that hold rank folders, or only `root` if it is itself a rank folder."""
    try:
        with os.scandir(root) as entries:
            children = [entry for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
        if depth == DEPTH and RANK_FOLDER.fullmatch(root.name):
            yield root
            return
    except OSError:
        return
    others = [child for child in children if not RANK_FOLDER.fullmatch(child.name)]
    if len(others) < len(children):
        yield root
    for child in sorted(others, key=lambda entry: entry.name) if depth else ():
        if not child.is_symlink():
            yield from output_folders(Path(child.path), depth - 1)


def leads_out(folder: Path, roots: list[Path]) -> bool:
    """Return whether `folder`, or a symlink directly in it, resolves to a path outside all of `roots`."""
    links = [folder]
    if folder.is_dir():
        with os.scandir(folder) as entries:
            links += [Path(entry.path) for entry in entries if entry.is_symlink()]
    return not all(any(link.resolve().is_relative_to(root) for root in roots) for link in links)
