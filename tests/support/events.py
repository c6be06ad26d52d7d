"""Reads event files with TensorBoard's own code."""

import contextlib
import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def events_in(folder):
    files = sorted(folder.glob("*tfevents*"))
    return [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]


def points_in(folder):
    """Tag to (step, value) pairs, in the order of the files."""
    points = {}
    for event in events_in(folder):
        for value in event.summary.value:
            points.setdefault(value.tag, []).append((event.step, value.simple_value))
    return points


class Server:
    def __init__(self, url):
        self.url = url

    def get(self, route, **query):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}{route}?{urllib.parse.urlencode(query)}", timeout=30) as response:
            return json.load(response)

    def points(self, run, tag, until):
        """A tag's (step, value) pairs, once `until` holds of them or a minute has passed."""
        points, deadline = [], time.monotonic() + 60
        while time.monotonic() < deadline and not (points and until(points)):
            time.sleep(0.2)
            try:
                if tag in self.get("data/plugin/scalars/tags").get(run, ()):
                    found = self.get("data/plugin/scalars/scalars", run=run, tag=tag)
                    points = [(step, float(value)) for _, step, value in found]
            except urllib.error.HTTPError as error:
                # TensorBoard's Python loader lists a tag before it has a value for it, and answers 500 in between.
                if error.code != 500:
                    raise
        return points


@contextlib.contextmanager
def tensorboard(options, environment=None):
    options = [*map(str, options), "--host", "127.0.0.1", "--port", "0", "--reload_interval", "1"]
    command = [sys.executable, "-m", "tensorboard.main", *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        try:
            found = next(match for line in process.stdout if (match := re.search(r"http://127.0.0.1:\d+/\S*", line)))
            yield Server(found[0])
        finally:
            # TensorBoard may swallow SIGTERM while it accepts a request. Its data server ends when it does.
            process.kill()
