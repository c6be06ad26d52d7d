"""This module defines the content of `run.json`, which describes one rank's attempt."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field, SkipValidation, TypeAdapter

from trainmon.schema import names

# The keys of these sections of a set-up are the names of modules or parameters.
NAMED_SECTIONS = ("modules", "parameters")
MAX_CONFIG_CHANGES = 100


@dataclass(frozen=True)
class Topology:
    """A `Topology` describes a rank's position among the ranks of its job."""

    rank: int
    world_size: int
    pp_stage: int
    pp_ranks: list[int]
    tp_ranks: list[int] | None = None
    dp_ranks: list[int] | None = None
    virtual_stages: int = 1
    # This field lists the lowest rank of each group with which the rank shares a model.
    shares_model_with: list[int] = field(default_factory=list)
    # An engine averages gradients over ranks that are meant to get different batches.
    is_data_parallel: bool = False


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """A `RunMetadata` is one version of `run.json`, whose keys docs/output.md describes.

    Instances are never changed in place, so threads may share them. During training, `Session` makes new versions.
    """

    format_version: int = names.FORMAT_VERSION
    run_id: Annotated[str, Field(pattern=r"^\w+$")]
    attempt: int = 0
    resumed_from: str | None = None
    attempt_id: str
    start_time: str
    stamp: str
    first_step: int = 0
    rank: int
    topology: Topology
    versions: dict[str, Any] = field(default_factory=dict)
    # A large model has tens of thousands of entries here, so the reader checks each one as it uses it.
    sharding: Annotated[dict[str, Any], SkipValidation] = field(default_factory=dict)
    setup: dict[str, Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    # Each entry has the `step` from which another config held, and the earlier values of its keys as `before`.
    config_changes: list[dict[str, Any]] | None = None
    tensorboard_tags: str | None = None
    collectives_counted_from: list[int] | None = None
    grad_unreduced_covers: str | None = None
    closed: bool | None = None
    not_observed: list[dict[str, Any]] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)

    @property
    def step_interval(self) -> int:
        interval = self.config.get("step_interval")
        return interval if type(interval) is int and interval > 0 else 1

    @property
    def start_step(self) -> int:
        start = self.config.get("start_step")
        return start if type(start) is int else 0

    @property
    def may_stop_early(self) -> bool:
        """Return whether the rank's config lets it stop observing or writing while training goes on."""
        monitoring, msprobe = self.config.get("module_ranks"), self.config.get("msprobe")
        is_left_out = isinstance(monitoring, list) and bool(monitoring) and self.rank not in monitoring
        is_dynamic = isinstance(msprobe, dict) and msprobe.get("dynamic_on") is not None
        is_capped = any(self.config.get(key) is not None for key in ("collect_times", "max_gb"))
        return is_capped or is_left_out or is_dynamic

    @property
    def has_had_budget(self) -> bool:
        configs = self.config, *(change.get("before") for change in self.config_changes or ())
        return any(isinstance(config, dict) and config.get("budget") is not None for config in configs)

    def with_config(self, config: dict[str, Any], step: int) -> "RunMetadata":
        """Return the metadata with `config` in force from `step`, and with a record of what that changes."""
        before = {key: value for key, value in self.config.items() if config.get(key) != value}
        changes = [*(self.config_changes or ()), *([{"step": step, "before": before}] if before else ())]
        return replace(self, config=config, config_changes=changes[-MAX_CONFIG_CHANGES:] or None)

    def is_observed(self, step: int) -> bool:
        """Return whether `step_interval` selects `step`."""
        return (step - self.start_step) % self.step_interval == 0

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `run.json`, without the keys that do not apply."""
        content = {key: value for key, value in vars(self).items() if value is not None or key == "resumed_from"}
        return {**content, "topology": {key: value for key, value in vars(self.topology).items() if key != "rank"}}

    def flat_setup(self, rename: Callable[[str], str] = str) -> dict[str, Any]:
        """Return the versions and the set-up by dotted key, with `rename` applied to module and parameter names."""
        setup = {"versions": self.versions, **(self.setup or {})}
        for section in (name for name in NAMED_SECTIONS if isinstance(setup.get(name), Mapping)):
            setup[section] = {rename(name) or "(model)": value for name, value in setup[section].items()}
        return dict(_leaves(setup, ""))


_METADATA = TypeAdapter(RunMetadata)


def parse_metadata(content: Any) -> RunMetadata:
    """Rebuild metadata from the result of `to_dict`. Damaged content raises ValueError, KeyError or TypeError."""
    # The stamp is validated because, like the run id, it becomes a component of a path.
    names.stamp_key(content["stamp"])
    datetime.fromisoformat(content["start_time"])
    return _METADATA.validate_python({**content, "topology": {**content["topology"], "rank": content["rank"]}})


def _leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]
