"""The errors that trainmon raises on bad input. Each message is one line that names the cause."""

import difflib
from collections.abc import Iterable


class TrainmonError(Exception):
    """Base of trainmon's own errors."""


class ConfigError(TrainmonError, ValueError):
    """A bad config or argument, raised at set-up."""


class InputError(TrainmonError, ValueError):
    """A path, file or filter that cannot be read as monitor output."""


def suggest(word: str, known: Iterable[str], count: int = 1) -> str:
    """A "did you mean" clause to end a message with, or the known words when none is near."""
    choices = list(known)
    near = difflib.get_close_matches(word, choices, n=count)
    if near:
        return f"; did you mean {' or '.join(map(repr, near))}?"
    if not choices:
        return ""
    return f"; known: {', '.join(choices[:12])}{', ...' if len(choices) > 12 else ''}"
