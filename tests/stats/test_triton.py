"""What only the Triton kernel does. `test_triton_builds.py` runs these in the interpreter."""

import itertools
import logging
import time
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import trainmon
from tests.support import OUTPUT, reference
from tests.support.depths import SPARSE, full_steps_at
from tests.support.harness import ACTIVATIONS, Plain, assert_harmless, assert_true, keep, simple_loop
from tests.support.kernels import forget_kernels
from tests.support.loops import Apply
from tests.support.models import Faulty, fault_at, mlp_and_adamw, monitored_run, train_step
from trainmon import TrainerMon
from trainmon.analysis.report import analyse
from trainmon.schema import records
from trainmon.stats import gpu, streams
from trainmon.stats.results import Transfer
from trainmon.stats.table import StatTable

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("kernel")]


@pytest.fixture
def launches(kernel, monkeypatch):
    """The name and program count of each launch."""
    found, launch = [], gpu.GpuKernel._launch

    def counted(self, function, programs, *arguments):
        found.append((function.__name__, programs))
        launch(self, function, programs, *arguments)

    monkeypatch.setattr(gpu.GpuKernel, "_launch", counted)
    return found


def assert_rows(table, tensors):
    for row, tensor in zip(Transfer([table]).wait(), tensors, strict=True):
        reference.assert_statistics(dict(zip(records.STATS, row, strict=False)), tensor)


@pytest.fixture
def short_spans(monkeypatch):
    """Makes the number of programs the same on any device."""
    monkeypatch.setattr(gpu, "LONGEST_SPAN", gpu.SHORTEST_SPAN)


def test_a_list_of_mixed_dtypes_and_sizes_is_one_launch(launches, short_spans):
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool]
    dtypes += [torch.int16, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2]
    tensors = [(9 * torch.randn(size)).to(dtype) for size in (1, 700, 5001) for dtype in dtypes]
    table = StatTable(1e-8)
    table.read_many(tensors, checksum=True)
    assert launches == [("measure", 40)]
    assert_rows(table, tensors)
    assert Transfer([table]).wait()[:, records.CHECKSUM].tolist() == [reference.checksum(one) for one in tensors]


def test_more_parts_than_one_round_of_the_merge_takes(launches, short_spans):
    tensor = torch.linspace(-1, 5, 130 * gpu.SHORTEST_SPAN + 7)
    table = StatTable(1e-8)
    table.read(tensor)
    assert launches == [("measure", 131)]
    assert_rows(table, [tensor])


def test_rows_outgrow_their_buffer_and_the_workspace_its_size(monkeypatch):
    monkeypatch.setattr(gpu, "SPARE_LINES", 2)
    tensors, table = [torch.randn(9) for _ in range(12)], StatTable(1e-8)
    monkeypatch.setattr(kernel := gpu.load_kernel(tensors[0].device), "_wave", 1)
    kernel._workspaces.clear()
    for tensor in tensors[:5]:
        table.read(tensor)
    table.read_many(tensors[5:])
    assert len(table.on_device) == 3
    assert_rows(table, tensors)


@pytest.mark.parametrize(("room", "uploads"), [(gpu.KEPT_TABLE_BYTES, 2), (0, 4)])
def test_a_job_table_is_sent_once_while_there_is_room_and_its_tensors_are_read_anew(room, uploads, monkeypatch):
    tensors = [torch.randn(size) for size in (9, 700)]
    kernel = gpu.load_kernel(tensors[0].device)
    monkeypatch.setattr(gpu, "KEPT_TABLE_BYTES", room)
    monkeypatch.setattr(kernel, "_tables", {})
    monkeypatch.setattr(kernel, "_table_bytes", 0)
    monkeypatch.setattr(kernel, "_upload", upload := Mock(wraps=kernel._upload))
    shorter = [one[:5] for one in tensors]
    for listed in (tensors, shorter) * 2:
        tensors[1].normal_()
        (table := StatTable(1e-8)).read_many(listed)
        assert_rows(table, listed)
    assert upload.call_count == uploads


def test_the_same_tensor_gives_the_same_bits():
    tensor, table = torch.randn(5 * gpu.SHORTEST_SPAN + 3), StatTable(1e-8)
    for _ in range(4):
        table.read(tensor)
    assert len(np.unique(Transfer([table]).wait(), axis=0)) == 1


def _ops_of_a_step(layers, is_monitored, logs_late=False):
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(layers)], nn.Linear(4, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    with TrainerMon({"format": "api"}) as monitor:
        if is_monitored:
            monitor.set_monitor(model, optimizer)
        loss = torch.ones(())
        register = optimizer.register_step_post_hook if logs_late else optimizer.register_step_pre_hook
        register(lambda *_: monitor.log(loss=loss))
        train_step(model, optimizer)
        monitor.flush()
        with profile(activities=[ProfilerActivity.CPU]) as profiled:
            train_step(model, optimizer)
            monitor.flush()
    return Counter(event.name for event in profiled.events() if event.name.startswith("aten::"))


def test_a_step_has_no_sync_one_copy_and_no_op_per_tensor(launches, monkeypatch):
    copies, start = [], streams.HostCopy.__init__
    monkeypatch.setattr(streams.HostCopy, "__init__", lambda *given: copies.append(1) or start(*given))
    added, launched = [], []
    for layers in (1, 5):
        plain = _ops_of_a_step(layers, False)
        launches.clear()
        added.append(_ops_of_a_step(layers, True) - plain)
        launched.append(len(launches) / 2)
    # Each launch for a list has its table of jobs, which a GPU is sent.
    sending = ["pin_memory", "_pin_memory", "is_pinned", "set_", "to", "_to_copy", "copy_", "empty", "empty_strided"]
    for ops, name in itertools.product(added, ["lift_fresh", *sending * torch.empty(0).is_cuda]):
        del ops[f"aten::{name}"]
    assert added[0] == added[1]
    # The copy's is the only one, but for those that build the evidence of an early step.
    joins = 1 + added[0]["aten::stack"]
    assert added[0]["aten::cat"] == joins
    assert added[0].keys().isdisjoint({"aten::item", "aten::_local_scalar_dense", "aten::nonzero", "aten::equal"})
    assert len(copies) == 4
    # Seven lists, the loss and the model's input; then each Linear's output and its gradient, with a trial of each.
    assert launched[1] - launched[0] == 4 * 4
    # The step's copy has begun by the time that a value is logged after it, so that value takes a copy of its own.
    assert (_ops_of_a_step(1, True, logs_late=True) - _ops_of_a_step(1, False))["aten::cat"] == joins + 1


class _Overwrite(torch.autograd.Function):
    """Doubles its input, and later its gradient, in place and with no new version, as custom kernels do."""

    @staticmethod
    def forward(ctx, x):
        x.data.mul_(2)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.data.mul_(2)


def _stack(change):
    def block():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), Apply(lambda _, x: change(x)), nn.Linear(4, 4))

    model = nn.Sequential(block(), block())
    return model, torch.optim.SGD(model.parameters(), 0.1)


def _launches_by_step(launches, counts, steps):
    def loop(model, optimizer, run):
        for _ in range(steps):
            launches.clear()
            simple_loop(1)(model, optimizer, run)
            if run.monitor:
                run.monitor.flush()
                counts.append(len(launches))

    return loop


@pytest.mark.parametrize(("change", "eager"), [(lambda x: 2 * x, 0), (lambda x: x.mul_(2), 2), (_Overwrite.apply, 4)])
def test_a_block_is_read_in_one_launch_and_what_changes_in_place_stays_true(launches, change, eager):
    counts = []
    loop = _launches_by_step(launches, counts, 4)
    config = {"collect": ["activations", "activation_gradients"]}
    frame = assert_harmless(lambda: _stack(change), loop, config)
    kept = keep(lambda: _stack(lambda x: 2 * x), loop)
    assert_true(frame, {key: tensor for key, tensor in kept.items() if key[0] in ACTIVATIONS}, rtol=1e-4)
    # The loss, each block's forward, and the backward up to each block's output and to the end.
    assert counts[-1] == 1 + 2 + 3 + eager


def test_a_sentinel_step_reads_the_models_outputs_and_its_loss_in_one_launch(launches):
    def forward(module, x):
        hidden = module.blocks(x)
        return {"loss": hidden.square().mean(), "logits": 2 * hidden, "hidden": 3 * hidden}

    model, counts = Apply(forward, blocks=_stack(lambda x: x)[0]), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with full_steps_at({0, 1, 2}), TrainerMon(SPARSE).set_monitor(model, optimizer) as monitor:
        for _ in range(4):
            launches.clear()
            (output := model(torch.randn(5, 4)))["loss"].backward()
            counts.append(len(launches))
            optimizer.step()
            optimizer.zero_grad()
            monitor.flush()
    # The batch, the first block's input, each block's output, the model's outputs, the gradients and the root.
    assert counts[-1] == 1 + 1 + 2 + 1 + 1 + 1
    rows = monitor.latest().set_index("name")
    assert rows.value["loss"] == pytest.approx(output["loss"].item())
    for name in ("logits", "hidden"):
        assert rows.norm[f".output_{name}"] == pytest.approx(output[name].norm().item(), rel=1e-5)


def test_a_sentinel_step_sees_a_nan_that_the_next_block_mends_in_place():
    def mend(_, x):
        return x if x.isfinite().all() else x.nan_to_num_()

    def make_model():
        return nn.Sequential(nn.Linear(4, 4), Faulty(4, 4), Apply(mend), nn.Linear(4, 2))

    with full_steps_at({0}):
        monitored_run(SPARSE, 12, fault_at(11, "1", "forward"), make_model)
    assert trainmon.load(OUTPUT, kinds="actv", names="1.output").nans.tolist() == [0] * 11 + [1]


def test_a_tensor_that_changes_in_place_against_expectation_has_no_row_in_that_step(launches):
    calls = itertools.count()
    loop = _launches_by_step(launches, [], 5)
    with TrainerMon({"collect": "activations"}) as monitor:
        model, optimizer = _stack(lambda x: x.mul_(2) if next(calls) >= 6 else 2 * x)
        run = Plain()
        run.monitor = monitor.set_monitor(model, optimizer)
        loop(model, optimizer, run)
    assert list(trainmon.load(OUTPUT, kinds="actv", names="0.1.output").step) == [0, 1, 2, 4]
    assert "changed in place" in analyse(OUTPUT).not_observed[0]["reason"]


@pytest.fixture
def unloaded(kernel, monkeypatch):
    monkeypatch.setattr(gpu, "_kernels", {})
    monkeypatch.setattr(gpu, "_failures", {})
    forget_kernels()


def _break_launches(monkeypatch):
    monkeypatch.setattr(gpu.GpuKernel, "_launch", lambda *_: 1 / 0)


def _spoil_results(monkeypatch):
    monkeypatch.setattr(gpu, "_rounded_up", lambda eps: 2 * eps)


def _spoil_aligned_slices(monkeypatch):
    read = gpu.GpuKernel.read_strided

    def without_gaps(self, rows, row, elements, *rest):
        length = elements.sizes[-1]
        return read(self, rows, row, elements if length % 8 else elements._replace(strides=(length, 1)), *rest)

    monkeypatch.setattr(gpu.GpuKernel, "read_strided", without_gaps)


def _spoil_long_spans(monkeypatch):
    measure = gpu.GpuKernel._measure

    def scaled(self, rows, owners, programs, what, scale, checksum):
        is_long = what[-1] > gpu.SHORTEST_SPAN and scale is not None
        measure(self, rows, owners, programs, what, 2 * scale if is_long else scale, checksum)

    monkeypatch.setattr(gpu.GpuKernel, "_measure", scaled)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (_break_launches, "ZeroDivisionError"),
        (_spoil_results, "zeros of case"),
        (_spoil_aligned_slices, "of case 10"),
        (_spoil_long_spans, "of case 0"),
    ],
)
def test_a_kernel_that_fails_or_disagrees_gives_way_to_torch_ops(spoil, reason, unloaded, monkeypatch, caplog):
    spoil(monkeypatch)
    model, optimizer = mlp_and_adamw()
    with TrainerMon({"format": "api"}).set_monitor(model, optimizer) as monitor:
        train_step(model, optimizer)
        (row,) = monitor.latest().query("kind == 'grad_reduced' and name == 'fc1.weight'").to_dict("records")
    reference.assert_statistics(row, model.fc1.weight.grad)
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "the Triton kernel is unusable" in warning
    assert reason in warning


def test_a_kernel_that_lacked_memory_is_tried_again(unloaded, launches, monkeypatch):
    tensors, table = [torch.randn(9), torch.randn(5)], StatTable(1e-8)
    with monkeypatch.context() as patch:
        patch.setattr(gpu.GpuKernel, "_empty", Mock(side_effect=torch.OutOfMemoryError))
        table.read_many(tensors)
    table.read_many(tensors)
    assert launches == []
    later = time.monotonic() + gpu.RETRY_SECONDS[0]
    monkeypatch.setattr(gpu, "time", Mock(monotonic=lambda: later))
    table.read_many(tensors)
    assert launches[-1] == ("measure", 2)
    assert_rows(table, 3 * tensors)
