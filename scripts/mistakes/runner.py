"""This module runs one variant of a case in processes of its own, and reads the verdict from the stored run."""

import datetime
import hashlib
import logging
import multiprocessing
import os
import pickle
import random
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from mistakes.case import Case, Run
from trainmon import Incident
from trainmon.analysis.report import analyse


@dataclass
class Outcome:
    """An `Outcome` holds what one training gave. `bits` is a digest of its final weights and of torch's generator."""

    figures: dict[str, float] = field(default_factory=dict)
    bits: str = ""
    error: str = ""
    seconds: float = 0.0
    incidents: list[Incident] = field(default_factory=list)


def _train(case: Case, has_mistake: bool, run: Run) -> Outcome:
    if case.ranks > 1:
        os.environ.update(RANK=str(run.rank), LOCAL_RANK=str(run.rank), WORLD_SIZE=str(case.ranks))
        store = f"file://{run.folder}/store"
        dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), case.ranks, run.rank)
    for seed_with in (random.seed, np.random.seed, torch.manual_seed):
        seed_with(run.seed)
    stepped: dict[torch.optim.Optimizer, None] = {}
    register_optimizer_step_post_hook(lambda optimizer, *_: stepped.setdefault(optimizer))
    figures = dict(case.train(run, has_mistake))
    run.close()
    digest = hashlib.sha256(torch.get_rng_state().numpy().tobytes())
    for weight in (weight for one in stepped for group in one.param_groups for weight in group["params"]):
        if type(weight) is torch.nn.Parameter:
            digest.update(weight.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    if case.ranks > 1:
        dist.barrier()
    return Outcome(figures, digest.hexdigest())


def _run_rank(case: Case, has_mistake: bool, run: Run) -> None:
    os.chdir(run.folder)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("trainmon").setLevel(logging.CRITICAL)
    with Path(f"output{run.rank}").open("w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    try:
        outcome = _train(case, has_mistake, run)
    except Exception:
        outcome = Outcome(error=traceback.format_exc())
    Path(f"outcome{run.rank}").write_bytes(pickle.dumps(outcome))


def run_variant(
    case: Case, has_mistake: bool, seed: int, config: dict[str, Any] | None, kept_in: Path | None = None
) -> Outcome:
    """Train in forked processes, which inherit the imports, and without a monitor if `config` is None.

    `kept_in` is a folder for the monitor's output.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder, began = Path(scratch), time.monotonic()
        output = (kept_in or folder).absolute() / f"{case.name}-{'mistake' if has_mistake else 'twin'}-{seed}"
        config = None if config is None else {**config, "output_dir": str(output), "format": "csv"}
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=_run_rank, args=(case, has_mistake, Run(config, folder, seed, rank))
            )
            for rank in range(case.ranks)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            return Outcome(error=(folder / "output0").read_text()[-2000:] or "the process died")
        outcomes: list[Outcome] = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("outcome*"))]
        outcome = next((one for one in outcomes if one.error), outcomes[0])
        outcome.seconds = time.monotonic() - began
        if config and not outcome.error:
            outcome.incidents = analyse(output).incidents
        return outcome
