"""Whether the host or the device bounds a step, as the timed launches tell it."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from trainmon.stats import device_time, streams
from trainmon.stats.results import Transfer
from trainmon.stats.table import StatTable

KERNEL = 0.00002


class Device:
    """Stands in for a stream, its stopwatch and the host's clock. The times are in seconds."""

    device = None

    def __init__(self):
        self.now = self.busy_until = 0.0

    def enqueue(self, seconds):
        self.busy_until = max(self.busy_until, self.now) + seconds

    def query(self):
        return self.now >= self.busy_until

    def stamp(self):
        due = self.busy_until
        return SimpleNamespace(due=due, query=lambda: self.now >= due)

    def seconds(self, spans):
        return sum(end.due - start.due for start, end in spans)


@pytest.mark.parametrize(
    ("host", "queued", "waits", "keeps_up"),
    [
        pytest.param(0.002, 0.0, False, True, id="idle"),
        pytest.param(0.002, 0.0008, False, True, id="busy at each launch, but never far behind"),
        pytest.param(0.0002, 0.0001, False, True, id="the same, with many launches"),
        pytest.param(0.001, 0.003, False, False, id="ever further behind"),
        pytest.param(0.001, 0.02, True, False, id="behind, and waited for after each launch"),
    ],
)
def test_only_a_device_that_lags_behind_is_held_up(host, queued, waits, keeps_up, monkeypatch):
    device, timer, timings = Device(), device_time.LaunchTimer(), []
    monkeypatch.setattr(streams, "Stopwatch", lambda _: device)
    monkeypatch.setattr(device_time, "time", Mock(perf_counter=lambda: device.now))
    launches = 100 * device_time.TIMED_LAUNCHES
    for _ in range(launches):
        device.now += host
        device.enqueue(queued)
        timing = timer.begin(device, False)
        device.enqueue(KERNEL)
        if timing:
            timing.end()
            timings.append(timing)
        device.now = max(device.now, device.busy_until * waits)
    seconds, host_share = device_time.total_of(timings)
    assert (seconds / (launches * KERNEL), host_share) == pytest.approx((0, 1) if keeps_up else (1, 0), abs=0.02)


def test_only_a_launch_on_a_busy_device_counts_as_its_time(monkeypatch):
    monkeypatch.setattr(streams, "Stopwatch", lambda device: Mock(seconds=lambda spans: 0.25))
    table = StatTable(1e-8)
    for weight, is_idle in ((13, False), (1, False), (26, True)):
        table.timings.append(timing := device_time.Timing(Mock(query=Mock(return_value=is_idle)), weight))
        timing.end()
    (transfer := Transfer([table])).wait()
    assert transfer.device_time == (14 * 0.25, 26 / 40)


@pytest.mark.cuda
@pytest.mark.triton
@pytest.mark.parametrize("is_busy", [False, True])
def test_the_timed_launches_tell_a_busy_device_from_an_idle_one(kernel, is_busy):
    table, tensor = StatTable(1e-8), torch.ones(9)
    for _ in range(3 * device_time.TIMED_LAUNCHES):
        torch.cuda._sleep(10**8) if is_busy else torch.cuda.synchronize()
        table.read(tensor)
    (transfer := Transfer([table])).wait()
    assert (transfer.device_time.host_share, transfer.device_time.seconds > 0) == (not is_busy, is_busy)
