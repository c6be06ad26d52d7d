"""This module notices edits to the config file of a live run, and takes part in msProbe's `dynamic_on` cycle."""

import os
import re
from pathlib import Path

from trainmon.config import ConfigSource, MonitorConfig, load_config
from trainmon.config.files import is_preset
from trainmon.schema.errors import logger
from trainmon.utils.files import replace_file
from trainmon.utils.signal_handlers import SuppressOwn

_SWITCHED_ON = re.compile(rb"""(\bdynamic_on["']?\s*:\s*)(?:true|True|TRUE|yes|on)\b""")


def is_dynamic() -> bool:
    """Return whether the environment variable `DYNAMIC_MONITOR` turns on msProbe's dynamic mode."""
    return os.environ.get("DYNAMIC_MONITOR", "").strip().lower() in ("true", "1")


def is_switched_off(config: MonitorConfig) -> bool:
    return is_dynamic() and config.msprobe.dynamic_on is False


def watch_of(source: ConfigSource) -> "ConfigWatch | None":
    """Return a `ConfigWatch` if `source` is a file. Call this before reading the file, so that no edit is missed."""
    if isinstance(source, str | os.PathLike) and not is_preset(os.fspath(source)):
        return ConfigWatch(Path(source).expanduser().absolute())
    return None


class ConfigWatch:
    """A `ConfigWatch` detects edits to a config file by polling the file's times, size and inode."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._state = self._stat()

    def _stat(self) -> object:
        with SuppressOwn(OSError, ValueError):
            stat = self._path.stat()
            return stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size, stat.st_ino
        return None

    def poll(self) -> MonitorConfig | None:
        """Return the config if the file has changed since the last call. Raise ConfigError, once, for a bad edit."""
        state = self._stat()
        if state == self._state:
            return None
        self._state = state
        return load_config(self._path)

    def switch_off(self) -> None:
        """Set `dynamic_on` to false in the file, so that setting it to true again starts the next round."""
        try:
            if self._stat() == self._state:  # An edit that the user has made since the last poll is kept.
                target = self._path.resolve()
                data, mode = target.read_bytes(), target.stat().st_mode
                replace_file(target, _SWITCHED_ON.sub(rb"\1false", data))
                target.chmod(mode)
        except OSError as error:
            logger.warning("trainmon: cannot set dynamic_on to false in %s: %s", self._path, error.strerror)
