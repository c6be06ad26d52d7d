"""Runs a function in a process of its own, or on real ranks of gloo or NCCL."""

import datetime
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks fork from a server that has torch imported and no threads.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "pandas", "pytest", "trainmon.monitor", "trainmon.stats.cpu_kernel"]
)


def _start_in(working_folder, function, arguments):
    gc.freeze()  # A pass of the collector over the server's libraries would copy all their pages.
    os.chdir(working_folder)
    function(*arguments)


def fresh_process(function, *arguments):
    """A started process that runs `function(*arguments)` in this working folder."""
    process = _context.Process(target=_start_in, args=(Path.cwd(), function, arguments))
    process.start()
    return process


def share_a_gpu(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for two machines. They then talk over the loopback."""
    os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(0)
    torch.set_default_device("cuda")


def _serve(rank, world_size, folder, connection, set_up, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    if backend == "nccl":
        share_a_gpu(rank)
    dist.init_process_group(backend, f"file://{folder}/store", datetime.timedelta(seconds=120), world_size, rank)
    if set_up is not None:
        set_up()
    gc.freeze()  # An engine's modules stay too.
    while task := pickle.loads(connection.recv_bytes()):
        working_folder, function, arguments = task
        os.chdir(working_folder)
        try:
            answer = None, function(rank, *arguments)
        except Exception:
            answer = f"rank {rank}: {traceback.format_exc()}", None
        connection.send_bytes(pickle.dumps(answer))
    dist.barrier()
    dist.destroy_process_group()


class Ranks:
    """Ranks that serve one test after another, since an engine takes seconds to import. A failure ends them."""

    def __init__(self, world_size=2, set_up=None, backend="gloo"):
        self.world_size, self._set_up, self._backend, self._processes = world_size, set_up, backend, []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._connections, theirs = zip(*(_context.Pipe() for _ in range(self.world_size)), strict=True)
        for rank, connection in enumerate(theirs):
            self._processes.append(
                fresh_process(_serve, rank, self.world_size, self._folder.name, connection, self._set_up, self._backend)
            )
            connection.close()

    def __call__(self, function, *arguments):
        """What `function(rank, *arguments)` returned on each rank."""
        if not self._processes:
            self._start()
        results = {}
        try:
            for connection in self._connections:
                connection.send_bytes(pickle.dumps((Path.cwd(), function, arguments)))
            while waiting := [connection for connection in self._connections if connection not in results]:
                ready = multiprocessing.connection.wait(waiting, 300)
                assert ready, "the ranks hang"
                error, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                if error:
                    raise AssertionError(error)
        except BaseException:
            self._kill()
            raise
        return [results[connection] for connection in self._connections]

    def _kill(self):
        while self._processes:
            self._processes.pop().kill()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._processes:
            for connection in self._connections:
                connection.send_bytes(pickle.dumps(None))
            for process in self._processes:
                process.join(180)
            codes = [process.exitcode for process in self._processes]
            self._kill()
            assert codes == [0] * self.world_size


def on_ranks(function, *arguments, world_size=2):
    """The same on new ranks, which end before it returns."""
    with Ranks(world_size) as ranks:
        return ranks(function, *arguments)
