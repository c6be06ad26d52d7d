"""`trainmon anomaly-analyse` prints a run's ranked incidents, and writes them to a file in msProbe's format."""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path

from trainmon.analysis.report import Report, analyse
from trainmon.cli.follow import follow
from trainmon.cli.printing import print_notes, print_report
from trainmon.schema.errors import InputError
from trainmon.schema.findings import SEVERITIES
from trainmon.utils.files import replace_file

RESULT_FILE = "anomaly_analyse.json"


def run(arguments: Namespace) -> int:
    path = arguments.data_path if arguments.path is None else arguments.path
    failing = SEVERITIES[: SEVERITIES.index(arguments.fail_on) + 1] if arguments.fail_on else ()

    def has_failed(report: Report) -> bool:
        return any(incident.severity in failing and not incident.abandoned for incident in report.incidents)

    look = partial(analyse, path, arguments.run, arguments.rescan, arguments.steps)
    report = follow(partial(look, {}), arguments.json, has_failed) if arguments.follow else look()
    folder = report.folder if arguments.output is None else Path(arguments.output).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(folder / RESULT_FILE, report.msprobe_json(arguments.topk))
    except OSError as error:
        trouble = f"cannot write {folder / RESULT_FILE}: {error.strerror or error}"
        if arguments.output is not None:
            raise InputError(trouble) from None
        report.notes.append(f"{trouble}; -o chooses another folder")

    print_notes(report.notes)
    if not arguments.json:
        print_report(report, 0 if arguments.follow else arguments.topk)
    elif not arguments.follow:
        print(json.dumps(report.to_dict(arguments.topk), indent=2, allow_nan=False))
    return int(has_failed(report))
