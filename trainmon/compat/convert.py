"""This module offers `trainmon csv2tb` as a function with msProbe's name and arguments."""

import os

from trainmon.schema.errors import InputError, logger
from trainmon.store.csv2tb import convert


def csv2tensorboard_by_step(
    monitor_path: str | os.PathLike[str],
    time_start: str | None = None,
    time_end: str | None = None,
    process_num: int = 1,
    data_type_list: list[str] | None = None,
    output_dirpath: str | os.PathLike[str] | None = None,
) -> None:
    """Convert the CSV files under `monitor_path` into TensorBoard events, by default in its `csv2tb` folder."""
    if not isinstance(process_num, int) or process_num < 1:
        raise InputError(f"process_num must be a whole number of 1 or more, not {process_num!r}")
    kinds = [data_type_list] if isinstance(data_type_list, str) else data_type_list or None
    output = None if output_dirpath is None else os.fspath(output_dirpath)
    for note in convert(os.fspath(monitor_path), output, kinds, time_start, time_end, process_num).notes:
        logger.warning("trainmon: %s", note)
