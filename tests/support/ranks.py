"""Runs a function on real gloo ranks."""

import datetime
import multiprocessing
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks fork from a server that has torch imported and no threads.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "pandas", "trainmon.monitor"])


def _enter(function, rank, world_size, folder, working_folder, arguments):
    os.chdir(working_folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size, rank)
    torch.save(function(rank, *arguments), Path(folder) / f"result{rank}")
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(function, *arguments, world_size=2):
    """What `function(rank, *arguments)` returned on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _context.Process(target=_enter, args=(function, rank, world_size, folder, Path.cwd(), arguments))
            for rank in range(world_size)
        ]
        for process in ranks:
            process.start()
        try:
            for process in ranks:
                process.join(180)
                assert process.exitcode == 0
        finally:
            for process in ranks:
                process.kill()
        return [torch.load(Path(folder) / f"result{rank}", weights_only=False) for rank in range(world_size)]
