import json

import pytest

from tests.support.processes import Server


@pytest.fixture(scope="session")
def process_server():
    server = Server()
    yield server
    server.close()


@pytest.fixture
def start(process_server):
    """Starts a script in a real process, which ends with the test at the latest."""
    yield process_server.start
    process_server.end_all()


@pytest.fixture
def verdict(cli):
    """Gives `anomaly-analyse --json`, with its exit status under `--fail-on critical` as `exit`."""

    def look(*arguments):
        status, out, err = cli("anomaly-analyse", "monitor_output", "--json", "--fail-on", "critical", *arguments)
        report = json.loads(out) if out else {"status": err, "incidents": []}
        return {**report, "exit": status, "found": [(one["rule"], one["severity"]) for one in report["incidents"]]}

    return look
