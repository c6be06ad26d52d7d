"""The names in an output folder, and the version of its format."""

import re

VERSION = "0.1.0"
FORMAT_VERSION = 1
RUN_FILE = "run.json"
JOURNAL_FILE = "anomalies.jsonl"

# Spelt out, because `%b` follows the locale.
MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
STAMP = re.compile(rf"({'|'.join(MONTHS)})(\d\d)_(\d\d)-(\d\d)-(\d\d)")
RANK_FOLDER = re.compile(rf"(?P<stamp>{STAMP.pattern})-rank(?P<rank>\d+)-(?P<id>[0-9a-f]{{8}})")
CSV_FILE = re.compile(r"(?P<kind>\w+)_(?P<first>\d+)-(?P<last>\d+)\.csv")

# A spreadsheet takes a cell that starts with one of these for a formula. An apostrophe in front keeps it text.
_FORMULA = re.compile(r"'*\s*[=+\-@]")


def sharding_key(vpp_stage: int, name: str) -> str:
    return f"{vpp_stage}:{name}"


def escape_cell(name: str) -> str:
    return "'" + name if _FORMULA.match(name) else name


def unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def stamp_key(stamp: str) -> tuple[int, ...]:
    """A stamp such as `Dec25_13-19-03` as numbers that sort. ValueError for any other text."""
    found = STAMP.fullmatch(stamp)
    if found is None:
        raise ValueError(f"{stamp!r} is not a stamp like Dec25_13-19-03")
    return MONTHS.index(found[1]) + 1, *map(int, found.groups()[1:])


def stamp_within(stamp: str, start: str | None, end: str | None) -> bool:
    """Stamps have no year, so a range that ends before it starts runs over New Year."""
    key = stamp_key(stamp)
    low, high = stamp_key(start) if start else (0,), stamp_key(end) if end else (13,)
    return low <= key <= high if low <= high else key >= low or key <= high
