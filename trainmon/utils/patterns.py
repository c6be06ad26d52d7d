"""This module matches module and parameter names against patterns: names, globs and regular expressions."""

import fnmatch
import math
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

import regex

# Wrappers insert these components at any depth of a name.
WRAPPER_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# A regular expression may spend this long in all on names that each take it more than `_SLOW_SECONDS`.
MATCH_SECONDS = 1.0
_SLOW_SECONDS = 0.002
# The `regex` library unrolls counted repeats, so the product of the counts bounds its memory.
MAX_REPEATS = 100_000
_TYPICAL_NAME = "language_model.encoder.layers.10.self_attention.query_key_value.weight"


class PatternError(ValueError):
    """A `PatternError` reports a regular expression that is not valid, or that takes too long."""


class Regex:
    """A `Regex` is a user's regular expression, whose matching is bounded in time. Messages call it `shown`."""

    def __init__(self, expression: str, shown: str | None = None) -> None:
        self.expression, self._shown, self._seconds_left = expression, shown or expression, MATCH_SECONDS
        try:
            re.compile(expression)
            if math.prod(int(count) or 1 for count in re.findall(r"\{(\d+)(?:,\d*)?\}", expression)) > MAX_REPEATS:
                raise OverflowError(f"its counted repeats multiply to more than {MAX_REPEATS:,}")
            self._compiled = regex.compile(expression)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise PatternError(f"{self._shown!r} is not a valid regular expression: {error}") from None
        self.search(_TYPICAL_NAME)

    def search(self, text: str) -> Any:
        return self._bounded(self._compiled.search, text)

    def subn(self, replacement: str, text: str) -> tuple[str, int]:
        return self._bounded(self._compiled.subn, replacement, text)

    def _bounded(self, method: Callable[..., Any], *args: str) -> Any:
        start = time.thread_time()
        try:
            if self._seconds_left > 0:
                return method(*args, timeout=MATCH_SECONDS, concurrent=False)
        except TimeoutError:
            self._seconds_left = 0
        finally:
            if (spent := time.thread_time() - start) > _SLOW_SECONDS:
                self._seconds_left -= spent
        raise PatternError(f"{self._shown!r} takes over {MATCH_SECONDS:g} s to match; avoid a repeat within a repeat")


def drop_wrapper_names(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


class Pattern:
    """A `Pattern` selects modules or parameters by name, together with their descendants.

    A name or glob must match a whole name. A regular expression, prefixed with `re:`, may match anywhere in a name.
    A leading number, as in `1:`, selects a virtual stage.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        prefix = re.match(r"(\d{1,9}):", text)
        self._stage = int(prefix[1]) if prefix else None
        body = text[prefix.end() :] if prefix else text
        if body.startswith("re:"):
            self._search: Callable[[str], Any] = Regex(body[3:], text).search
        else:
            # Users paste names as a DDP wrapper prints them.
            names = {body, drop_wrapper_names(body).removeprefix("module.")}
            self._search = re.compile("|".join(map(fnmatch.translate, names))).match

    def matches(self, name: str, vpp_stage: int = 0) -> bool:
        if self._stage not in (None, vpp_stage):
            return False
        while self._search(name) is None:
            if not name:
                return False
            name = name.rpartition(".")[0]
        return True


class Patterns:
    """`Patterns` matches a name if any of its patterns does."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.patterns = [Pattern(text) for text in texts]

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def matches(self, name: str, vpp_stage: int = 0) -> bool:
        return any(pattern.matches(name, vpp_stage) for pattern in self.patterns)
