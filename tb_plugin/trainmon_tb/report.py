"""This module builds a page that holds the tab's views of one run, with all the answers that they ask for."""

import base64
import html
import json
import math
import posixpath
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from trainmon.reading import InputError, Run, rank_table, strict_json
from trainmon_tb import series
from trainmon_tb.run_state import RunState

MOST_INCIDENTS = 200
# The answers take about this much at most, so that the page can be attached to a message.
MOST_BYTES = 4_000_000
_IMPORT = re.compile(r'(?<=from ")\.[^"]+')
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src data: 'unsafe-inline'; style-src 'unsafe-inline'">
<title>trainmon: {title}</title>
<!-- {licences} -->
<style>{style}</style>
<body>
<noscript>This report needs JavaScript. The run's status: {summary}.</noscript>
<script type="application/json" id="answers">{answers}</script>
<script type="importmap">{imports}</script>
<script type="module">import "report.js";</script>
</html>
"""

# An answer is stored with its route and the parameters of its request.
_Answer = tuple[str, dict[str, Any], Any]


def make_report(folder: Path, run: Run) -> bytes:
    state = RunState(run.id, folder, run, {folder: ""})
    state.finish()
    stored, size = [], 0
    for answer in _answers(state):
        text = json.dumps(strict_json(answer), separators=(",", ":")).replace("<", "\\u003c")
        if answer[0] in ("chain", "series") and size + len(text) > MOST_BYTES:
            break
        stored.append(text)
        size += len(text)
    page = _PAGE.format(
        title=html.escape(str(run.name or run.label)),
        summary=html.escape(state.report().standing.summary),
        licences="".join(_read(f"vendor/{name}.LICENSE.txt") for name in ("preact", "uplot", "htm")).replace(
            "--", "- "
        ),
        style=_read("vendor/uplot.css") + _read("style.css"),
        answers=f"[{','.join(stored)}]",
        imports=json.dumps({"imports": dict(_modules("report.js", set()))}),
    )
    return page.encode(errors="backslashreplace")


def _answers(state: RunState) -> Iterator[_Answer]:
    """Yield the answers, the most telling first."""
    yield "runs", {}, {"runs": [state.listing()], "logdirs": [], "notes": []}
    yield "report", {}, state.summary(MOST_INCIDENTS)
    yield "ranks", {}, rank_table(state.report())
    yield "facts", {}, state.facts()
    yield "timeline", {}, series.timeline(state.cubes, (0, math.inf))
    if "loss" in state.cubes.layers("scalars")[1]:  # An incident without a series of its own shows the loss.
        yield _series(state, {"kind": "scalars", "line": {"op": "value", "name": "loss"}, "rank": None}, (0, math.inf))
    later = []
    for incident in state.report().incidents[:MOST_INCIDENTS]:
        yield "chain", {"incident": incident.id}, (links := state.chain(incident, state.report()))
        for link in (link for link in links if link.get("line")):
            if link["state"] == "origin":
                yield _series(state, link, link["around"])
            later.append((link, (0, math.inf) if link["state"] == "origin" else link["around"]))
    yield from (_series(state, link, span) for link, span in later)


def _series(state: RunState, link: dict[str, Any], span: tuple[float, float]) -> _Answer:
    wanted = {"kind": link["kind"], "op": link["line"]["op"], "name": link["line"]["name"], "rank": link["rank"]}
    try:
        answer = series.series(state.cubes, wanted["kind"], wanted["op"], wanted["name"], wanted["rank"], span)
    except InputError as error:
        answer = {"error": str(error)}
    return "series", {**wanted, "first": span[0], "last": span[1]}, answer


def _read(path: str) -> str:
    return resources.files("trainmon_tb").joinpath(f"static/{path}").read_text("utf-8")


def _modules(path: str, seen: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and a data URL of the script `path`, and of each that it imports.

    A relative import has no base within a data URL, so each is replaced by the name.
    """
    seen.add(path)

    def name_of(relative: str) -> str:
        return posixpath.normpath(posixpath.join(posixpath.dirname(path), relative))

    source = _read(path)
    renamed = _IMPORT.sub(lambda found: name_of(found[0]), source)
    yield path, f"data:text/javascript;base64,{base64.b64encode(renamed.encode()).decode()}"
    for name in map(name_of, _IMPORT.findall(source)):
        yield from () if name in seen else _modules(name, seen)
