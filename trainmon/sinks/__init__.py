"""This package holds the sinks, which take each judged step out of the process."""

from trainmon.sinks.anomaly_dump import AnomalyDumpSink
from trainmon.sinks.folder import FolderSink
from trainmon.sinks.sink import Sink

SINKS: list[type[Sink]] = [FolderSink, AnomalyDumpSink]
