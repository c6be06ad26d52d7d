"""Real Python processes that start quickly: a server imports torch once, and forks one for each script.

Unlike multiprocessing's, such a process leaves through the interpreter's own exit: `sys.excepthook`, then `atexit`.
"""

import contextlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support import ROOT, with_path


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


class Process:
    def __init__(self, server, pid, log):
        self.pid, self._server, self._log, self._status = pid, server, log, None

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        wait_for(lambda: text in self.output or self.poll() is not None)
        assert text in self.output, self.output

    def poll(self):
        if self._status is None:
            self._status = self._server.ask(poll=self.pid)
        return self._status

    def wait(self, seconds=120):
        wait_for(lambda: self.poll() is not None, seconds)
        return self._status

    def send(self, number):
        os.kill(self.pid, number)

    def kill(self):
        if self.poll() is None:
            for process in [*psutil.Process(self.pid).children(recursive=True), psutil.Process(self.pid)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        return self.wait()


class Server:
    def __init__(self):
        command = [sys.executable, "-m", "tests.support.processes"]
        self._process = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=with_path(ROOT), cwd=ROOT)
        self._started = []

    def ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def start(self, source, *arguments, torchrun=0):
        """Runs `source` as train.py in the working directory, alone or on `torchrun` ranks."""
        script, log = Path("train.py").absolute(), Path(f"process {len(self._started)}.log").absolute()
        script.write_text(source)
        log.touch()
        pid = self.ask(argv=[str(script), *map(str, arguments)], log=str(log), torchrun=torchrun)
        self._started.append(Process(self, pid, log))
        return self._started[-1]

    def end_all(self):
        while self._started:
            self._started.pop().kill()

    def close(self):
        self._process.communicate()


def serve():
    """Answers requests until it is a forked child, and then returns that child's request."""
    import torch.distributed.run  # noqa: F401

    from tests.support.models import mlp_and_adamw, train_step
    from trainmon import TrainerMon

    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Beside a GPU, a backward starts threads that a fork would lack.
        model, optimizer = mlp_and_adamw()
        with TrainerMon({"format": "api"}).set_monitor(model, optimizer):
            train_step(model, optimizer)
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif not (answer := os.fork()):
            return request
        print(json.dumps(answer), flush=True)
    os._exit(0)


if __name__ == "__main__":
    import gc

    job = serve()
    gc.freeze()  # Collecting all of torch would take most of the time that the process needs to exit.
    os.chdir(Path(job["log"]).parent)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (1, 2):
        os.dup2(os.open(job["log"], os.O_WRONLY | os.O_APPEND), number)
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background inherits an ignored SIGINT.
    sys.argv = job["argv"]
    if job["torchrun"]:
        from torch.distributed.run import main

        main(["--standalone", "--nproc-per-node", str(job["torchrun"]), *job["argv"]])
    else:
        runpy.run_path(job["argv"][0], run_name="__main__")
