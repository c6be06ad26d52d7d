"""Runs a function in a process of its own, or on real gloo ranks."""

import datetime
import multiprocessing
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks fork from a server that has torch imported and no threads.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "pandas", "trainmon.monitor", "trainmon.stats.cpu_kernel"])


def _start_in(working_folder, function, arguments):
    os.chdir(working_folder)
    function(*arguments)


def fresh_process(function, *arguments):
    """A started process that runs `function(*arguments)` in this working folder."""
    process = _context.Process(target=_start_in, args=(Path.cwd(), function, arguments))
    process.start()
    return process


def _enter(function, rank, world_size, folder, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size, rank)
    torch.save(function(rank, *arguments), Path(folder) / f"result{rank}")
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(function, *arguments, world_size=2):
    """What `function(rank, *arguments)` returned on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [fresh_process(_enter, function, rank, world_size, folder, arguments) for rank in range(world_size)]
        try:
            for process in ranks:
                process.join(180)
                assert process.exitcode == 0
        finally:
            for process in ranks:
                process.kill()
        return [torch.load(Path(folder) / f"result{rank}", weights_only=False) for rank in range(world_size)]
