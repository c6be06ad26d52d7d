"""Order between streams, and between the device and the host. The tests marked `cuda` need `--cuda`."""

import contextlib
import itertools
import threading
from unittest.mock import Mock

import pytest
import torch

import trainmon
from tests.support import OUTPUT, kernels, reference
from tests.support.models import mlp_and_adamw, train_step
from trainmon import TrainerMon
from trainmon.analysis.report import analyse
from trainmon.collect import timing
from trainmon.config import DEFAULT_SOURCES
from trainmon.demo.trainings import Experts
from trainmon.schema import kinds, records
from trainmon.stats import gpu, streams, torch_kernel
from trainmon.stats.results import Transfer
from trainmon.stats.table import StatTable


class Stream(contextlib.AbstractContextManager):
    """Stands in for a device's stream, and for the event that it records."""

    def __init__(self):
        self.calls, self.is_done = [], threading.Event()

    def __enter__(self):
        self.calls.append("enter")

    def __exit__(self, *_):
        self.calls.append("exit")

    def wait_stream(self, other):
        self.calls.append(other)

    def record_event(self):
        self.calls.append("record")
        return self

    def query(self):
        self.calls.append("query")
        if self.calls.count("query") == 3:
            self.is_done.set()
        return self.is_done.is_set()


def test_the_copy_waits_for_other_streams_on_its_own_and_is_not_read_before_it_is_done(monkeypatch):
    main, side, own = Stream(), Stream(), Stream()
    monkeypatch.setattr(streams, "current", lambda device: main)
    monkeypatch.setattr(streams, "_copy_stream", lambda device: own)

    copy = streams.HostCopy([torch.ones(1, 2), torch.zeros(1, 2)], {main, side})
    assert (set(own.calls[:2]), own.calls[2:], main.calls, side.calls) == (
        {main, side},
        ["enter", "record", "exit"],
        [],
        [],
    )
    assert copy.wait().tolist() == [[1, 1], [0, 0]]
    assert own.is_done.is_set()

    streams.HostCopy([torch.ones(1, 2)], {main})
    assert main.calls == ["record"]


def test_a_devices_time_is_asked_of_its_events_only_once_the_last_has_passed(monkeypatch):
    class Event(Stream):
        def elapsed_time(self, end):
            assert spans[-1][1].is_done.is_set()
            return 250.0

    stream = Stream()
    stream.record_event = lambda event: event
    monkeypatch.setattr(streams, "current", lambda device: stream)
    monkeypatch.setattr(torch, "Event", lambda device, enable_timing: Event())
    watch = streams.Stopwatch(torch.device("cpu"))
    spans = [(watch.stamp(), watch.stamp()) for _ in range(2)]
    assert [event.calls for span in spans for event in span] == [[]] * 4
    assert watch.seconds(spans) == 0.5


@pytest.mark.parametrize(("lag", "most_kept"), [(0, 8), (1000, 102)])
def test_a_long_steps_events_are_added_up_only_once_the_device_has_passed_them(lag, most_kept, monkeypatch):
    class Event:
        def __init__(self, device, enable_timing):
            self.second = Event.latest = next(seconds)

        def query(self):
            return self.second <= Event.latest - lag

        def elapsed_time(self, end):
            return 1000.0 * (end.second - self.second)

    seconds = itertools.count()
    monkeypatch.setattr(streams, "current", lambda device: Mock(record_event=lambda event: event))
    monkeypatch.setattr(streams, "time", Mock(monotonic=lambda: pytest.fail("a wait for the device")))
    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(timing, "KEPT_STAMPS", 4)
    timer = timing.PhaseTimer(Mock(), torch.device("cpu"))
    for is_entering in [True, False] * 50:
        timer.on_phase(records.COMMUNICATION, is_entering)
    assert len(timer._stamps) < most_kept
    totals, lag = timer._totals_so_far(), 0
    assert {phase: total() for phase, total in totals.items()} == {"between_steps": 51, "communication": 50}


def test_a_step_within_a_capture_runs_no_op_of_ours_and_later_ones_are_whole(kernel, monkeypatch):
    model, optimizer = mlp_and_adamw()
    with TrainerMon({"format": "api"}).set_monitor(model, optimizer) as monitor:
        train_step(model, optimizer)
        whole = monitor.latest()[["kind", "name"]]
        with monkeypatch.context() as patch:
            patch.setattr(streams, "is_capturing", lambda device: True)
            patch.setattr(gpu.GpuKernel, "_launch", lambda *_: pytest.fail("a launch"))
            patch.setattr(torch_kernel, "widened", lambda _: pytest.fail("a torch op"))
            train_step(model, optimizer)
        # Numba runs on the host, so no capture concerns it.
        assert set(monitor.latest().kind) == (set(whole.kind) if kernel == "numba" else {"scalars"})
        train_step(model, optimizer)
        assert monitor.latest()[["kind", "name"]].equals(whole)


@pytest.mark.parametrize("ending", ["flush", "close", "raise"])
def test_a_stream_that_is_stuck_holds_up_no_flush_or_close(ending, monkeypatch):
    stream = Stream()
    stream.query = stream.is_done.is_set
    stream.is_done.set()
    monkeypatch.setattr(streams.HostCopy, "_done", property(lambda _: stream, lambda *_: None), raising=False)
    monkeypatch.setattr(streams, "DEVICE_SECONDS", 0.2)
    model, optimizer = mlp_and_adamw()
    with (
        kernels.using("torch ops", False),
        contextlib.suppress(KeyError),
        TrainerMon().set_monitor(model, optimizer) as monitor,
    ):
        train_step(model, optimizer)
        monitor.flush()
        stream.is_done.clear()
        train_step(model, optimizer)
        model(torch.ones(4))
        if ending == "raise":
            raise KeyError
        if ending == "flush":
            monitor.flush()
            stream.is_done.set()
            train_step(model, optimizer)
    report = analyse(OUTPUT)
    assert set(trainmon.load(OUTPUT).step) == ({0, 2} if ending == "flush" else {0})
    assert report.standing.status == ("crashed" if ending == "raise" else "finished")
    assert [note["name"] for note in report.not_observed] == ["some steps"]


def test_a_scale_on_the_host_reaches_a_device_once_and_with_no_copy():
    device = torch.device("meta")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "current", lambda device: None)
        patch.setattr(torch.Tensor, "to", Mock(side_effect=AssertionError))
        first, again, other = (streams.on_device(torch.tensor(scale), device) for scale in (8.0, 8.0, 4.0))
    assert (first is again, first is other, first.device) == (True, False, device)


@pytest.mark.cuda
def test_reads_on_busy_side_streams(kernel):
    table, tensors = StatTable(1e-8), []
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            tensors.append(torch.randn(1 << 22))
            table.read(tensors[-1])
    rows = Transfer([table]).wait()
    torch.cuda.synchronize()
    for row, tensor in zip(rows, tensors, strict=True):
        reference.assert_statistics(dict(zip(records.STATS, row, strict=False)), tensor)


@pytest.mark.cuda
def test_the_signals_add_no_sync(on_gpu):
    training = Experts()
    # The model's own syncs depend on its routing, which stays the same at a rate of zero.
    optimizer = torch.optim.AdamW(training.model.parameters(), 0.0, fused=True)

    def step():
        torch.manual_seed(0)
        training.loss(*torch.randint(256, (2, 8, 64))).backward()
        optimizer.step()

    plain = [kernels.count_syncs(step) for _ in range(3)]
    with TrainerMon({"format": "api", "collect": [*kinds.SIGNALS]}).set_monitor(training.model, optimizer) as monitor:
        assert [kernels.count_syncs(step) for _ in range(3)][-1] == plain[-1]
        assert {"attention", "adam", "moe", "spectrum", "precision_grad"} <= set(monitor.latest().kind)


@pytest.mark.cuda
def test_training_is_clean_in_sync_debug_mode(kernel):
    model, _ = mlp_and_adamw()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with TrainerMon({"format": "api", "collect": [*DEFAULT_SOURCES, "timing"]}).set_monitor(
        model, optimizer
    ) as monitor:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(3):
                monitor.log(loss=train_step(model, optimizer))
            monitor.flush()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        # A sync would raise, and its tensor be named as not observed.
        assert monitor._session.errors.listing() == []
        assert {"actv", "actv_grad", "update", "exp_avg", "timing"} <= set(monitor.latest().kind)
