"""`trainmon anomaly-analyse --follow` prints a live run's incidents as they appear."""

import json
import sys
import time
from collections.abc import Callable

from trainmon.analysis.report import Report
from trainmon.cli.printing import print_incident
from trainmon.schema.errors import InputError

POLL_SECONDS = 2.0


def follow(look: Callable[[], Report], as_json: bool, is_enough: Callable[[Report], bool]) -> Report:
    """Poll `look` and print each incident once. Return the report when the run ends or `is_enough` accepts it."""
    printed: set[str] = set()
    seen: set[str] = set()
    trouble = ""
    while True:
        started = time.monotonic()
        try:
            report = look()
        except InputError as error:
            if trouble != (trouble := str(error)):
                print(f"waiting: {trouble}", file=sys.stderr, flush=True)
        else:
            # An incident must appear in two polls, since a rank that writes a moment later may be the true origin.
            is_settled = report.is_closed or {incident.id for incident in report.incidents} <= seen
            for incident in report.incidents:
                if incident.id not in printed and (report.is_closed or incident.id in seen):
                    printed.add(incident.id)
                    if as_json:
                        print(json.dumps(incident.to_dict(), allow_nan=False))
                    else:
                        print_incident(len(printed), incident)
                        print()
                    sys.stdout.flush()
            is_dead = report.standing.status in ("crashed", "killed")
            if report.is_closed or (is_settled and (is_dead or is_enough(report))):
                return report
            seen = {incident.id for incident in report.incidents}
        time.sleep(max(POLL_SECONDS, time.monotonic() - started))
