"""What differs between two set-ups, as `run.json` holds them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

# Their keys are the names of modules or parameters.
NAMED = ("modules", "parameters")


def flat_setup(facts: Mapping[str, Any], rename: Callable[[str], str] = str) -> dict[str, Any]:
    """By dotted key. Empty for msProbe's output."""
    given = facts.get("setup")
    setup = {"versions": facts.get("versions", {}), **(given if isinstance(given, Mapping) else {})}
    for section in (name for name in NAMED if isinstance(setup.get(name), Mapping)):
        setup[section] = {rename(name) or "(model)": value for name, value in setup[section].items()}
    return dict(_leaves(setup, ""))


def _leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Only in the sections that both have. A package that one run had not imported has no known version there."""
    sections = {key.partition(".")[0] for key in first} & {key.partition(".")[0] for key in second}
    keys = (key for key in {**first, **second} if key.partition(".")[0] in sections)
    keys = (key for key in keys if not key.startswith("packages.") or (key in first and key in second))
    return [
        {"key": key, "a": first.get(key), "b": second.get(key)} for key in keys if first.get(key) != second.get(key)
    ]
