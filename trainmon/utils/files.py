"""This module replaces files atomically, and reads files within limits, so that a damaged one cannot fill memory."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

MAX_LINE_BYTES = 16 << 20
MAX_JSON_BYTES = 256 << 20


class TooLarge(ValueError):
    """`TooLarge` reports a file or a line that is over its limit."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, then move that file to `path` atomically."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def replace_file(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def read_json_bytes(path: Path) -> bytes:
    """Return the content of a file that is parsed as a whole. Raise `TooLarge` if it is over `MAX_JSON_BYTES`."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise TooLarge(f"it is over the limit of {MAX_JSON_BYTES >> 20} MiB")
    return path.read_bytes()


def read_lines(file: BinaryIO, size: int) -> bytes:
    """Read `size` bytes of lines. Raise `TooLarge` at the first stretch of `MAX_LINE_BYTES` that has no line end."""
    chunks = []
    while chunk := file.read(min(size, MAX_LINE_BYTES)):
        if len(chunk) == MAX_LINE_BYTES and b"\n" not in chunk and b"\r" not in chunk:
            raise TooLarge(f"a line is over the limit of {MAX_LINE_BYTES >> 20} MiB")
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)
