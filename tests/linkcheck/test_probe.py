"""`trainmon probe`, on gloo ranks and on transports that lose or scramble data."""

import json
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from trainmon.linkcheck import checks
from trainmon.linkcheck.devices import probe_devices
from trainmon.linkcheck.ranks import probe_ranks

CPU = torch.device("cpu")
COLLECTIVES = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]


def no_memory(target, source):
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize(
    ("copy", "verdict", "status"),
    [
        (torch.Tensor.copy_, "intact", 0),
        (lambda target, source: None, "never written", 1),
        (lambda target, source: target[:100].copy_(source[:100]), "partly written", 1),
        (lambda target, source: target.copy_(source.flip(0)), "written wrong", 1),
        (lambda target, source: target.copy_(source)[-1].bitwise_xor_(len(source) > 16), "written wrong", 1),
        (lambda target, source: threading.Event().wait(), "no answer", 1),
        (no_memory, "not tested", 2),
        (
            lambda target, source: (no_memory if len(source) > 16 else torch.Tensor.copy_)(target, source),
            "not tested",
            2,
        ),
    ],
)
def test_every_ordered_pair_gets_its_verdict(copy, verdict, status):
    results = probe_devices([CPU] * 3, [64, 4096, 64], 2, 0.01 if verdict == "no answer" else 60, copy)
    assert ([result.verdict for result in results], checks.exit_status(results)) == ([verdict] * 6, status)


def test_an_empty_run_never_passes(cli):
    assert checks.exit_status(probe_devices([CPU], [64], 1, 60)) == 2
    with mock.patch("trainmon.cli.probe.accelerators", list):
        assert cli("probe")[:2] == (2, "Nothing was tested: 0 accelerators here. Under torchrun it tests ranks.\n")
    assert cli("probe", "--sizes", "1T")[0] == 2


def probe_with(rank, trouble):
    exchange, reduce = dist.batch_isend_irecv, dist.all_reduce

    def lossy(operations):
        if rank == 1:
            operations[1].tensor = operations[1].tensor.clone()
        return exchange(operations)

    def scrambling(tensor):
        reduce(tensor)
        tensor[3] ^= rank << 20

    changes = {
        None: {"all_reduce": reduce},
        "drops": {"batch_isend_irecv": lossy},
        "scrambles": {"all_reduce": scrambling},
        "hangs": {"broadcast": lambda *_: threading.Event().wait()},
    }
    with mock.patch.multiple(dist, **changes[trouble]):
        results = probe_ranks(CPU, [64, 100_000], 2, 3 if trouble == "hangs" else 60)
    return {result.what: result.verdict for result in results}, checks.exit_status(results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "failures"),
    [
        (None, {}),
        ("drops", {"rank 0 to 1": "never written"}),
        ("scrambles", {"all_reduce": "written wrong"}),
        ("hangs", {"broadcast": "no answer", **dict.fromkeys(COLLECTIVES[2:], "not tested")}),
    ],
)
def test_each_rank_learns_of_every_link_and_collective(two, trouble, failures):
    expected = {**dict.fromkeys(["rank 0 to 1", "rank 1 to 0", *COLLECTIVES], "intact"), **failures}
    assert two(probe_with, trouble) == [(expected, int(bool(failures)))] * 2


@pytest.mark.slow
def test_under_torchrun_with_three_ranks():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "3", "--rdzv-backend", "c10d"]
    command = [*torchrun, "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "trainmon", "probe"]
    printed = subprocess.check_output([*command, "--sizes", "1K", "--json"], text=True)
    links = json.loads(printed[printed.index("{") :])["links"]
    assert (len(links), {link["verdict"] for link in links}) == (6 + 5, {"intact"})
