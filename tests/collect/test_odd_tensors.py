"""Tensors of every sort are recorded rightly, or named once as not observed."""

import json
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from tests.support import rank_folder, reference
from tests.support.harness import assert_harmless, rows_by_key, with_adamw
from tests.support.models import train_step
from trainmon import TrainerMon
from trainmon.schema import records
from trainmon.stats.results import Transfer
from trainmon.stats.table import StatTable


class Tagged(torch.Tensor):
    pass


class Carrying(nn.Linear):
    def forward(self, x, odd):
        return super().forward(x)


VALUES = torch.tensor([[1.0, -2.0], [0.0, 4.0]])
jagged = partial(torch.nested.nested_tensor_from_jagged, VALUES)
READABLE = {
    "fp8": lambda: VALUES.to(torch.float8_e4m3fn),
    "subclass": lambda: VALUES.as_subclass(Tagged),
    "complex": lambda: torch.view_as_complex(VALUES),
    "conjugate": lambda: torch.view_as_complex(VALUES).conj().resolve_conj().conj(),
    "jagged": lambda: jagged(torch.tensor([0, 1, 2])),
    "sparse": VALUES.to_sparse,
    "nested": lambda: torch.nested.nested_tensor([VALUES.flatten()[:1], VALUES.flatten()[1:]]),
}
UNREADABLE = {
    "meta": (lambda: VALUES.to("meta"), "meta"),
    "fake": (lambda: FakeTensorMode().from_tensor(VALUES), "FakeTensor"),
    "wrapper subclass": (lambda: TwoTensor(VALUES, VALUES), "TwoTensor"),
    "jagged with gaps": (lambda: jagged(torch.tensor([0, 1, 2]), lengths=torch.tensor([1, 0])), "NestedTensor"),
    "oneDNN": (VALUES.to_mkldnn, "oneDNN"),
}


def rows_with(make_odd):
    def loop(model, optimizer, run):
        for _ in range(3):
            optimizer.zero_grad()
            run.backward(model(torch.randn(3, 4), make_odd()).sum())
            run.update(optimizer)

    return rows_by_key(assert_harmless(with_adamw(lambda: Carrying(4, 2)), loop))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("sort", READABLE)
def test_readable(sort, caplog):
    reference.assert_statistics(rows_with(READABLE[sort])["actv", ".input_1", 2, 0, 0], VALUES)
    assert [record for record in caplog.records if record.name == "trainmon"] == []


@pytest.mark.parametrize("sort", UNREADABLE)
def test_unreadable(sort, caplog):
    make_odd, reason = UNREADABLE[sort]
    rows = rows_with(make_odd)
    assert ("actv", ".input_0", 2, 0, 0) in rows and ".input_1" not in {key[1] for key in rows}
    (message,) = [record.getMessage() for record in caplog.records if record.name == "trainmon"]
    (entry,) = json.loads((rank_folder() / "run.json").read_text())["not_observed"]
    assert entry["name"] == "actv/.input_1" and reason in entry["reason"] and reason in message


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("sort", [*READABLE, *UNREADABLE])
def test_in_the_place_of_a_plain_tensor_in_a_list(sort):
    table = StatTable(1e-8)
    table.read_many([VALUES])
    (row,) = table.read_many([READABLE[sort]() if sort in READABLE else UNREADABLE[sort][0]()]).rows
    norm = Transfer([table]).wait()[row, records.NORM]
    assert (row in table.unobservable, norm) == ((False, pytest.approx(21**0.5)) if sort in READABLE else (True, 0))


def test_a_complex_parameter_has_its_true_norm_and_counts_in_grad_norm():
    model = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2, dtype=torch.cfloat)])
    optimizer = torch.optim.Adam(model.parameters())
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        model[1](model[0](VALUES).cfloat()).abs().sum().backward()
        optimizer.step()
    rows = monitor.latest().set_index(["kind", "name"])
    assert rows.norm["param_updated", "1.weight"] == pytest.approx(model[1].weight.norm().item())
    total = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert rows.value["scalars", "grad_norm"] == pytest.approx(total.item())


@pytest.mark.parametrize("place", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_a_whole_training_without_values(place, caplog):
    with place():
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with TrainerMon().set_monitor(model, optimizer) as monitor:
            for _ in range(2):
                monitor.log(loss=train_step(model, optimizer))
    assert set(monitor.latest().name) == {"lr_0", "skipped", "wall_time", "host_memory"}
    assert caplog.text.count("not observed") == 1


def test_lazy_modules_and_torch_func():
    model = nn.Sequential(nn.LazyLinear(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with TrainerMon().set_monitor(model, optimizer) as monitor:
        for _ in range(2):
            train_step(model, optimizer)
            jacobians = torch.func.vmap(torch.func.jacrev(model))(torch.randn(3, 4))
    assert torch.equal(jacobians[0], model[0].weight)
    rows = rows_by_key(monitor.latest())
    reference.assert_statistics(rows["grad_unreduced", "0.weight", 1, None, None], model[0].weight.grad)
    assert rows["actv", "0.input", 1, 0, 0]["shape"] == "[16, 4]"
