"""This module applies the `--map` rules, which translate the names in run or checkpoint A into the names in B."""

import re
from collections.abc import Sequence

from trainmon.schema.errors import InputError
from trainmon.utils.patterns import PatternError, Regex


class Renaming:
    """A `Renaming` rewrites a name by applying each of its rules in turn.

    The rule `OLD=NEW` renames a module together with its children, and `re:PATTERN=REPLACEMENT` substitutes a regular
    expression.
    """

    def __init__(self, rules: Sequence[str] = ()) -> None:
        self._rules = []
        self._unused = dict(enumerate(rules))
        for rule in rules:
            old, mark, new = rule.rpartition("=")
            if not (mark and old):
                raise InputError(f"--map: {rule!r} is not of the form OLD=NEW")
            try:
                is_pattern = old.startswith("re:")
                end = "(?=[.]|$)" if new else "[.]"
                pattern = Regex(old[3:] if is_pattern else f"^{re.escape(old)}{end}")
                self._rules.append((pattern, new if is_pattern else new.replace("\\", r"\\")))
                re.sub(pattern.expression, self._rules[-1][1], "")  # Unlike `regex`, `re` checks the replacement now.
            except (re.error, PatternError, IndexError) as error:
                raise InputError(f"--map: {rule!r}: {error}") from None

    def __call__(self, name: str) -> str:
        for number, (pattern, replacement) in enumerate(self._rules):
            name, count = pattern.subn(replacement, name)
            if count:
                self._unused.pop(number, None)
        return name

    def notes(self) -> list[str]:
        """Return a note for each rule that has matched no name so far."""
        return [f"--map {rule!r} matches no name of A's" for rule in self._unused.values()]
