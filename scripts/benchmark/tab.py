"""This section of the benchmark times the routes of the TensorBoard tab under a real TensorBoard."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmark.generated import generate
from benchmark.support import ENVIRONMENT, print_table, verdict

_SIZES = {"8 ranks x 2,100 steps x 600 series": (8, 2100, 600), "1 rank x 500 steps x 20,000 series": (1, 500, 20_000)}


class _Server:
    def __init__(self, url: str, pid: int) -> None:
        self._url, self._pid = url, pid

    def fetch(self, route: str, **query: Any) -> tuple[float, bytes]:
        start, opener = time.perf_counter(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self._url}data/plugin/trainmon/{route}?{urllib.parse.urlencode(query)}") as response:
            content = response.read()
        return time.perf_counter() - start, content

    def seconds_until(self, job: str, start: float) -> float:
        while json.loads(self.fetch("report")[1])[job]["is_running"]:
            time.sleep(0.4)
        return time.perf_counter() - start

    def peak_mib(self) -> float:
        return int(Path(f"/proc/{self._pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


@contextmanager
def _tensorboard(folder: str) -> Iterator[_Server]:
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
        try:
            found = (re.search(r"http://127.0.0.1:\d+/", line) for line in process.stderr or ())
            yield _Server(next(filter(None, found))[0], process.pid)
        finally:
            process.terminate()


def _views(server: _Server, incident: str) -> list[float]:
    """Return the seconds that each of the tab's views takes. No heat map repeats a statistic, so none is cached."""
    views: list[tuple[str, dict[str, Any]]] = [("timeline", {}), ("chain", {"incident": incident})]
    views.append(("series", {"kind": "actv", "op": "rms", "name": "blocks.3.mlp.output", "rank": 0}))
    for scale, op in {"value": "max", "log": "min", "history": "norm", "peers": "mean"}.items():
        for kind, x, y in (("actv", "step", "layer"), ("actv_grad", "step", "rank"), ("param_origin", "rank", "layer")):
            views.append(("heatmap", {"kind": kind, "op": op, "scale": scale, "x": x, "y": y, "height": 180}))
    return [server.fetch(route, **query)[0] for route, query in views]


def tab(rounds: int) -> None:
    rows = []
    for name, size in _SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            generate(Path(folder), *size, nan_at=size[1] // 2)
            with _tensorboard(folder) as server:
                start = time.perf_counter()
                server.fetch("runs")
                (incident,) = json.loads(server.fetch("report")[1])["incidents"]
                first = time.perf_counter() - start
                indexed, judged = server.seconds_until("indexing", start), server.seconds_until("judging", start)
                views, peak = _views(server, incident["id"]), server.peak_mib()
            with _tensorboard(folder) as server:
                again = server.seconds_until("indexing", time.perf_counter())
        met = verdict(first < 2 and max(views) < 0.5 and peak < 1900, "2 s, 0.5 s and 2 GB")
        seconds = first, indexed, judged, again, statistics.median(views), max(views)
        rows.append((name, *(f"{one:.2f}" for one in seconds), f"{peak:,.0f}", met))
    header = (
        "Run",
        "Stored incidents, s",
        "Indexed",
        "Also judged",
        "Indexed at a restart",
        "Median view",
        "Slowest view",
    )
    print_table("The TensorBoard tab", (*header, "Peak, MiB", "Target"), rows)
