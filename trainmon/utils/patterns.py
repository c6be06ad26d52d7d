"""This module matches module and parameter names against patterns: names, globs and regular expressions."""

import fnmatch
import re
from collections.abc import Iterable

# Wrappers insert these components at any depth of a name.
WRAPPER_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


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
            try:
                self._search = re.compile(body[3:]).search
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"{text!r} is not a valid regular expression: {error}") from None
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
