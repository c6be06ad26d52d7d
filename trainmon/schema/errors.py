"""The errors that trainmon raises. Each message is one line that names the cause."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainmon.schema.findings import Incident


# Loading a saved state of another shape raises one of these.
STATE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)


class TrainmonError(Exception):
    """Base of trainmon's own errors."""


class ConfigError(TrainmonError, ValueError):
    """A bad config or argument, raised at set-up."""


class InputError(TrainmonError, ValueError):
    """A path, file or filter that cannot be read as monitor output."""


class TrainingAnomaly(TrainmonError, RuntimeError):
    """Raised by the action `stop`, in place of an optimizer step that is not finite."""

    def __init__(self, incident: "Incident", bundle: Path | None = None) -> None:
        super().__init__(incident, bundle)
        self.incident, self.bundle = incident, bundle

    def __str__(self) -> str:
        captured = f" The step is captured in {self.bundle}." if self.bundle else ""
        return f"{self.incident} Try: {self.incident.advice} The optimizer has not run.{captured}"


def suggest(word: str, known: Iterable[str], count: int = 1) -> str:
    """A "did you mean" clause to end a message with, or the known words when none is near."""
    choices = list(known)
    near = difflib.get_close_matches(word, choices, n=count)
    if near:
        return f"; did you mean {' or '.join(map(repr, near))}?"
    if not choices:
        return ""
    return f"; known: {', '.join(choices[:12])}{', ...' if len(choices) > 12 else ''}"
