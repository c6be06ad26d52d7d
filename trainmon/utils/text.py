"""This module decodes text as editors and spreadsheets save it, and formats text for messages."""

import codecs
import re

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def decode(data: bytes) -> str:
    """Decode `data` by its byte order mark or as UTF-8, falling back to cp1252. Raise ValueError for binary data."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError("it is not a text file")
    return text


def printable(text: str) -> str:
    """Return `text` on one line, with control characters escaped."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    """Format a number with its noun, as in "1 rank" or "1,024 ranks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def abridged(items: list[str], limit: int) -> str:
    """Join the first `limit` items with commas, and end with an ellipsis if there are more."""
    return ", ".join([*items[:limit], "..."] if len(items) > limit else items)
