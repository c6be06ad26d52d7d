import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
OUTPUT = Path("monitor_output")
ALL_OPS = ["min", "max", "mean", "norm", "zeros", "nans", "std", "rms", "absmax"]


def with_path(*folders):
    """The environment for a Python that is to look in `folders` first."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join([*map(str, folders), os.environ["PYTHONPATH"]])}


def rank_folders(output=OUTPUT):
    return sorted(Path(output).glob("*-rank*-*"), key=lambda folder: folder.stat().st_ctime_ns)


def rank_folder(output=OUTPUT):
    (folder,) = rank_folders(output)
    return folder


# This config is for a test that resumes the monitor alone, with a new model and optimizer.
UNRESTORED = {"alert": {"mute": "state_reset"}}
