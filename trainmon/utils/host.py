"""This module asks the operating system about processes and their memory."""

import contextlib
import os
import socket
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
# For each version of cgroups, these are the files of the limit and the usage, and the key of the reclaimable cache.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
_V2 = "memory.max", "memory.current", "inactive_file"


@dataclass(frozen=True)
class Process:
    """A `Process` identifies a process for good, although process ids are used again."""

    host: str
    # Process ids mean the same only within one `pid_space`, which stands for a boot and a container.
    pid_space: str
    pid: int
    seconds_after_boot: float

    @classmethod
    def current(cls) -> "Process":
        return cls(socket.gethostname(), _pid_space(), os.getpid(), _seconds_after_boot(psutil.Process()))

    def is_alive(self) -> bool | None:
        """Return whether the process still runs, or None if that cannot be seen from here."""
        if (self.host, self.pid_space) != (socket.gethostname(), _pid_space()):
            return None
        try:
            if psutil.POSIX:
                os.kill(self.pid, 0)  # This sends no signal. Unlike /proc, it tells a hidden process from a dead one.
            found = psutil.Process(self.pid)
            is_same = abs(_seconds_after_boot(found) - self.seconds_after_boot) < 2
            return is_same and found.status() != psutil.STATUS_ZOMBIE
        except (ProcessLookupError, psutil.NoSuchProcess, ValueError, OverflowError):
            return False
        except (PermissionError, psutil.Error):
            return None


def _seconds_after_boot(process: psutil.Process) -> float:
    """Return when `process` began, in a way that setting the clock does not change."""
    return process.create_time() - psutil.boot_time()


@cache
def _pid_space() -> str:
    with contextlib.suppress(OSError):  # Only Linux has these files.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').stat().st_ino}"
    return ""


_process = lru_cache(maxsize=1)(psutil.Process)
_latest_limit: list[int] = []


def host_memory(is_fresh: bool = False) -> tuple[int, int]:
    """Return the bytes that this process holds, without mapped files, and the most that it could hold.

    The limit is slower to read and changes little, so it is read again only if `is_fresh` is true.
    """
    info = _process(os.getpid()).memory_info()
    used = info.rss - getattr(info, "shared", 0)
    if is_fresh or not _latest_limit:
        _latest_limit[:] = [used + _free_memory()]
    return used, _latest_limit[0]


def _free_memory() -> int:
    """Return the bytes left on the machine or under a cgroup's limit."""
    free = [psutil.virtual_memory().available]
    for folder, (limit, usage, cache_key) in _limited_cgroups():
        with contextlib.suppress(OSError, ValueError, KeyError):
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            free.append(int((folder / limit).read_text()) - int((folder / usage).read_text()) + int(stats[cache_key]))
    return max(0, min(free))


@cache
def _limited_cgroups() -> list[tuple[Path, tuple[str, str, str]]]:
    """Return this process's cgroups and their ancestors that limit memory, as containers and Slurm jobs do."""
    found, listing = [], Path("/proc/self/cgroup")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        files, own = _V1 if controllers else _V2, Path(name.lstrip("/"))
        for folder in (_CGROUPS / controllers / part for part in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # A missing file or the word `max` means no limit.
                if int((folder / files[0]).read_text()) < psutil.virtual_memory().total:
                    found.append((folder, files))
    return found
