"""This module validates each request's parameters, and passes them to the plain functions that compute the answer."""

import json
import math
import struct
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tensorboard.backend.http_util import Respond
from werkzeug.wrappers import Request

from trainmon.reading import TOP, InputError, Span, TrainmonError, analyse, rank_table, strict_json, suggest
from trainmon_tb import heatmap, layers, series
from trainmon_tb.logdirs import name_in_tensorboard, output_folders
from trainmon_tb.registry import RunRegistry
from trainmon_tb.run_state import RunState

MOST_CELLS_ALONG = 2000
_MOST_BODY_BYTES = 1 << 16


class Refusal(TrainmonError):
    """A `Refusal` rejects a request with a specific HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Routes:
    """`Routes` answers the tab's requests, with one method for each route."""

    def __init__(self, roots: dict[Path, str]) -> None:
        self._registry = RunRegistry(roots)

    def answer(self, name: str, request: Request) -> Any:
        """Call the method for the route `name`, and turn its result or its error into an HTTP response."""
        try:
            if request.method not in (("GET", "HEAD", "POST") if name == "convert" else ("GET", "HEAD")):
                raise Refusal(405, f"{request.method} is not allowed here")
            content, status = getattr(self, name)(request), 200
        except (TrainmonError, OSError) as error:
            content, status = {"error": str(error)}, getattr(error, "status", 400)
        if isinstance(content, bytes):
            return Respond(request, content, "application/octet-stream")
        return Respond(request, json.dumps(strict_json(content)), "application/json", code=status)

    def _state(self, request: Request, is_fresh: bool = False) -> RunState:
        return self._registry.choose(request.args.get("run"), is_fresh)

    def runs(self, request: Request) -> Any:
        runs = [one.listing() for one in self._registry.look()]
        return {"runs": runs, "logdirs": list(map(str, self._registry.roots)), "notes": self._registry.notes}

    def incidents(self, request: Request) -> Any:
        """Return the report that `trainmon anomaly-analyse --json` prints."""
        top, roots = _number(request, "k", TOP, least=1), list(self._registry.roots)
        if len(roots) == 1 and not any(output_folders(roots[0])):  # The folder may hold only msProbe's findings.
            return analyse(roots[0], request.args.get("run")).to_dict(top)
        state = self._state(request, True)
        return analyse(state.folder, state.run.id).to_dict(top)

    def report(self, request: Request) -> Any:
        """Start the background jobs on any new data, and return their progress with the incidents so far."""
        state = self._state(request, True)
        state.refresh()
        return state.summary()

    def timeline(self, request: Request) -> Any:
        return series.timeline(self._state(request).cubes, _span(request))

    def series(self, request: Request) -> Any:
        kind, op, name = (_text(request, key) for key in ("kind", "op", "name"))
        return series.series(self._state(request).cubes, kind, op, name, _rank(request), _span(request))

    def heatmap(self, request: Request) -> bytes:
        """Return the length of a JSON header as a uint32, then the header, then the arrays of `heat_map`."""
        x, y = _choice(request, "x", heatmap.AXES, "step"), _choice(request, "y", heatmap.AXES, "layer")
        if x == y:
            raise InputError(f"x and y: both are {x!r}")
        scale, search = _choice(request, "scale", heatmap.SCALES, "log"), request.args.get("search", "")
        rows = slice(_number(request, "first_layer", 0), _number(request, "last_layer", 1 << 40) + 1)
        size = (min(_number(request, key, 400, least=1), MOST_CELLS_ALONG) for key in ("width", "height"))
        view = heatmap.View(
            _text(request, "kind"),
            _text(request, "op"),
            x,
            y,
            scale,
            _span(request),
            search,
            rows,
            _rank(request),
            *size,
        )
        cube = self._state(request).cubes.get(view.kind, view.op, view.span)
        about, arrays = heatmap.heat_map(cube, view)
        header = json.dumps(about).encode()
        header += b" " * (-len(header) % 4)
        return b"".join([struct.pack("<I", len(header)), header, *(array.tobytes() for array in arrays)])

    def chain(self, request: Request) -> Any:
        """Return the requested incident's tensors in execution order, from the last good tensors to the bad."""
        state, wanted = self._state(request), _text(request, "incident")
        report = state.report()
        incident = next((one for one in report.incidents if one.id == wanted), None)
        if incident is None:
            raise InputError(f"incident: the run has no {wanted!r}")
        return state.chain(incident, report)

    def layers(self, request: Request) -> Any:
        state = self._state(request)
        onsets = [one.step for one in state.report().incidents if not one.abandoned]
        return layers.profiles(state.cubes, state.index.ops(), _number(request, "step", None), _rank(request), onsets)

    def ranks(self, request: Request) -> Any:
        return rank_table(self._state(request).report())

    def facts(self, request: Request) -> Any:
        return self._state(request).facts()

    def convert(self, request: Request) -> Any:
        """Return the progress or result of the run's latest conversion. A POST first starts a new conversion."""
        if request.method == "POST":
            _require_same_origin(request)
            run, kinds = _order(request)
            state = self._registry.choose(run, True)
            if not state.start_conversion(kinds):
                raise Refusal(409, "this run is being converted already")
        else:
            state = self._state(request)
        progress, result = state.converting.state(), state.converted
        if result is None:
            return progress
        runs = (name_in_tensorboard(folder, self._registry.roots) for folder in (*result.converted, *result.up_to_date))
        return {**progress, "runs": sorted(runs), "up_to_date": len(result.up_to_date), "notes": result.notes}


def _require_same_origin(request: Request) -> None:
    """Refuse a request from another site. TensorBoard checks no origins, so any page could otherwise post here.

    `Sec-Fetch-Site` takes precedence over `Origin`, which need not match the host behind a proxy.
    """
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin", "")
    try:
        is_own = site == "same-origin" if site else urlsplit(origin).netloc == request.host
    except ValueError:
        is_own = False
    if not is_own:
        raise Refusal(403, "a conversion needs a POST from TensorBoard's own page")


def _order(request: Request) -> tuple[str | None, list[str] | None]:
    try:
        body = json.loads(request.stream.read(_MOST_BODY_BYTES)) if request.is_json else None
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise InputError('the body must be JSON, as in {"run": "1a2b3c4d", "kinds": ["actv"]}')
    run, kinds = body.get("run"), body.get("kinds")
    if not isinstance(run, str | None):
        raise InputError("run: must be a run's id")
    if kinds is not None and not (isinstance(kinds, list) and kinds and all(isinstance(one, str) for one in kinds)):
        raise InputError("kinds: must be a list of one or more kinds")
    return run, kinds


def _text(request: Request, key: str) -> str:
    if key not in request.args:
        raise InputError(f"{key}: is missing")
    return request.args[key]


def _choice(request: Request, key: str, choices: Collection[str], default: str) -> str:
    if (text := request.args.get(key, default)) not in choices:
        raise InputError(f"{key}: unknown value {text!r}{suggest(text, choices)}")
    return text


def _number(request: Request, key: str, default: Any, least: int = 0) -> Any:
    text = request.args.get(key, "")
    if text and not (text.isdecimal() and len(text) < 19 and int(text) >= least):
        raise InputError(f"{key}: {text!r} is not a whole number of {least} or more")
    return int(text) if text else default


def _rank(request: Request) -> int | None:
    return _number(request, "rank", None)


def _span(request: Request) -> Span:
    first, last = _number(request, "first", 0), _number(request, "last", math.inf)
    if last < first:
        raise InputError(f"last: step {last} is before the first, {first}")
    return first, last
