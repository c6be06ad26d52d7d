"""This module decides which tensors a config's `alert.mute` hides from which rule."""

import logging
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from trainmon.schema.errors import log
from trainmon.schema.records import Layout
from trainmon.utils.patterns import Pattern, PatternError


class Mutes:
    """A `Mutes` matches tensors against (rule, pattern) pairs, in which None stands for any rule or any name."""

    def __init__(self, pairs: Iterable[tuple[str | None, str | None]] = ()) -> None:
        pairs = list(pairs)
        self.silenced_rules = {rule for rule, name in pairs if rule and name is None}
        self.patterns = [(rule, Pattern(name or "*")) for rule, name in pairs]
        self.is_muted = lru_cache(maxsize=1 << 16)(self._is_muted)
        self.unmuted_rows = lru_cache(maxsize=64)(self._unmuted_rows)

    def _is_muted(self, rule: str, name: str, vpp_stage: int = 0) -> bool:
        for muted, pattern in list(self.patterns):
            try:
                if muted in (None, rule) and pattern.matches(name, vpp_stage):
                    return True
            except PatternError as error:
                self.patterns.remove((muted, pattern))
                log(logging.WARNING, f"alert.mute: {error}; it mutes nothing more")
        return False

    def _unmuted_rows(self, rule: str, layout: Layout) -> np.ndarray:
        return np.array([not self.is_muted(rule, row.name, row.vpp_stage) for row in layout.series], bool)
