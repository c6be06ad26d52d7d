"""This module finds and parses a config file or preset. `MonitorConfig` validates the content."""

import json
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import json5
import yaml

from trainmon.schema.errors import ConfigError, suggest
from trainmon.utils.text import decode

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 100_000


def preset_names() -> list[str]:
    files = resources.files("trainmon.presets").iterdir()
    return sorted(file.name.removesuffix(".json") for file in files if file.name.endswith(".json"))


def is_preset(source: str | Path) -> bool:
    """Return whether `source` names a preset. An existing file of that name takes precedence."""
    return str(source) in preset_names() and not Path(source).is_file()


def read_config_file(source: str | Path) -> Any:
    """Return the parsed content of the file `source`, or of the preset of that name if there is no such file."""
    path = Path(source).expanduser()
    try:
        if is_preset(source):
            data = resources.files("trainmon.presets").joinpath(f"{source}.json").read_bytes()
        else:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(f"no such file or preset{suggest(str(source), preset_names())}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return _parse(decode(data), path.suffix.lower())
    except RecursionError:
        raise ConfigError(f"is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise ConfigError(f"is not valid YAML: line {line}: {error.problem}") from None
    except (ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).replace("<string>:", "line ").split())
        raise ConfigError(f"cannot be parsed: {reason}") from None


def _parse(text: str, suffix: str) -> Any:
    if not text.strip():
        raise ValueError("the file is empty; write {} for the defaults")
    if suffix in (".yaml", ".yml") or (suffix != ".json" and not text.lstrip().startswith(("{", "/"))):
        return yaml.load(text, _YamlLoader)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError:  # The JSON5 parser is far slower, so it is only the fallback.
        return json5.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: Any) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        _without_repeats((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: Any) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MAX_VALUES:  # Merge keys can double a mapping's size with each line.
            raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values")


# YAML 1.1 reads 1e-8 as a string, so this resolver makes it a float.
_EXPONENT = re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$")
_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))


def check_size(content: Any) -> None:
    """Raise `ConfigError` if `content` is nested too deeply or holds too many values.

    A YAML alias counts each time it is used, so a cycle is refused too.
    """
    pending, count = [(content, 1)], 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, Mapping | list | tuple):
            count += len(value)
            if depth > MAX_DEPTH:
                raise ConfigError(f"is nested deeper than the limit of {MAX_DEPTH} levels")
            if count > MAX_VALUES:
                raise ConfigError(f"holds more than the limit of {MAX_VALUES:,} values")
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value)]
