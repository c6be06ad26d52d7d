import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import reference
from trainmon.schema import records
from trainmon.stats import launch_plan, torch_kernel
from trainmon.stats.results import Transfer
from trainmon.stats.table import Samples, StatTable
from trainmon.stats.views import sample_plan

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INF, NAN = math.inf, math.nan

pytestmark = pytest.mark.usefixtures("kernel")


def rows_of(table):
    return [dict(zip(records.STATS, row, strict=False)) for row in Transfer([table]).wait()]


def check(tensor, scale=None, eps=1e-8):
    table = StatTable(eps)
    divisor = None if scale is None else torch.tensor(scale)
    table.read(tensor, divisor)
    table.read_many([tensor], divisor)
    for row in rows_of(table):
        reference.assert_statistics(row, tensor if scale is None else tensor.double() / scale, eps=eps)
    assert not table.unobservable


SHAPED = {
    "plain": lambda x: x,
    "0-d": lambda x: x[3, 4, 5],
    "empty": lambda x: x[:, :0],
    "one past a block": lambda x: x.flatten()[: 2**14 + 1],
    "misaligned": lambda x: x.flatten()[1:9000],
    "transposed": lambda x: x.permute(2, 0, 1),
    "every third": lambda x: x[::2, 1:, ::3],
    "columns": lambda x: x[..., 10:30],
    "aligned columns": lambda x: x.view(-1, 120)[:, 32:104],
    "long lines": lambda x: x.view(3, -1)[:, 8:9016],
    "misaligned lines": lambda x: x.view(3, -1)[:, 3:9011],
    "aligned and overlapping": lambda x: x.flatten()[:5000].unfold(0, 40, 8),
    "misaligned, with a NaN": lambda x: x.flatten().index_fill(0, torch.tensor([5000]), NAN)[3:],
    "expanded": lambda x: x[:, :1].expand(3, 20, 7, 50),
    "expanded number": lambda x: x[0, 0, 0].expand(100, 100),
    "overlapping": lambda x: x.flatten()[:500].unfold(0, 40, 3),
    "negated view": lambda x: torch._neg_view(x),
    "all NaN": lambda x: x * NAN,
    "one NaN": lambda x: x.flatten().index_fill(0, torch.tensor([20_000]), NAN),
    "part +Inf": lambda x: x.masked_fill(x > 2, INF),
    "part -Inf": lambda x: x.masked_fill(x > 2, -INF),
    "both Infs": lambda x: x.masked_fill(x > 2, INF).masked_fill(x < -2, -INF),
    "Inf and NaN": lambda x: x.masked_fill(x > 2, INF).masked_fill(x < -3.5, NAN),
    "all Inf": lambda x: torch.full_like(x, INF),
    "zeros": lambda x: x * 0,
    "constant": lambda x: torch.full_like(x, 0.1),
    "half zeros": lambda x: x.relu(),
    "sparse": lambda x: (x - 1).relu().to_sparse(),
    "sparse rows": lambda x: x[0].abs().to_sparse(1),
    "sparse and empty": lambda x: (x * 0).to_sparse(),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("form", SHAPED)
def test_statistics_equal_the_float64_reference(form, dtype):
    check(SHAPED[form](torch.randn(20, 30, 50).to(dtype)))


@pytest.mark.large
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("offset", [0.0, 3.0])
def test_sixteen_million_elements(dtype, offset):
    check((torch.randn(1 << 24) + offset).to(dtype))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        *[(dtype, size) for dtype in (torch.float32, torch.bfloat16) for size in (1e-40, 1e-30, 1e-20, 1e30, 5e37)],
        *[(torch.float64, size) for size in (1e-300, 1e-160, 1e160, 1e300)],
        (torch.float16, 1e-7),
        (torch.float16, 1e4),
    ],
    ids=str,
)
def test_finite_values_give_no_false_zero_or_infinity(dtype, size):
    values = (torch.randn(10_000, dtype=torch.float64) * size).to(dtype)
    assert values.isfinite().all()
    check(values)
    check(torch.cat([torch.zeros(5000, dtype=dtype), values, torch.randn(5000).to(dtype), values]))


@given(value=st.floats(1, 2, width=32), share=st.sampled_from([0.48, 0.74]))
@settings(max_examples=10)
def test_rounding_that_leans_one_way_stays_small(value, share):
    """Adding the same number again and again is the worst case of a float32 sum."""
    check(value * (torch.rand(1 << 15) < share))


def test_a_small_spread_around_a_large_mean():
    check(1 + 1e-5 * torch.randn(100_000))
    check(torch.cat([torch.tensor([1e4]), 1e-3 * torch.randn(10_000)]))
    check(torch.linspace(1000, 1001, 50_000))


@pytest.mark.parametrize(
    "dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.uint16], ids=str
)
def test_integers_and_bools(dtype):
    values = torch.randint(-100, 100, (90, 70)).relu() if dtype is torch.bool else torch.randint(-100, 100, (90, 70))
    check(values.to(dtype))
    check(values.to(dtype)[:, ::2])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8(dtype):
    check(torch.randn(5000).to(dtype))
    check(torch.tensor([1.0, NAN]).to(dtype))
    every, table = torch.arange(256).to(torch.uint8).view(dtype), StatTable(1e-8)
    table.read_many(every.split(1))
    torch.testing.assert_close(
        torch.tensor([row["max"] for row in rows_of(table)]).float(), every.float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_uncoalesced_and_compressed_sparse_tensors():
    check(torch.sparse_coo_tensor([[1, 1, 7]], torch.randn(3, 4), (10**3, 4), check_invariants=True))
    check(torch.randn(30, 30).relu().to_sparse_csr())


def test_a_scale_divides_values_before_zeros_are_counted():
    check(torch.randn(10_000) * 1e-8 * 1024, scale=1024.0)


def test_zeros_is_exact_at_the_threshold():
    edge = torch.tensor(0.1)
    around = torch.stack([edge.nextafter(torch.tensor(0.0)), edge, edge.nextafter(torch.tensor(1.0))])
    check(around, eps=0.1)
    check(torch.zeros(4), eps=0.0)


@given(
    dtype=st.sampled_from(FLOATS),
    shape=st.lists(st.integers(0, 24), max_size=4),
    exponent=st.integers(-36, 30),
    offset=st.sampled_from([0, 0, 1, -30, 1000]),
    specials=st.lists(st.sampled_from([0.0, INF, -INF, NAN, 1e4]), max_size=2),
    hop=st.integers(1, 3),
    seed=st.integers(0, 2**16),
)
def test_any_tensor(dtype, shape, exponent, offset, specials, hop, seed):
    torch.manual_seed(seed)
    tensor = ((torch.randn(shape, dtype=torch.float64) + offset) * 10.0**exponent).to(dtype)
    for special in specials if tensor.numel() else ():
        tensor.view(-1)[torch.randint(tensor.numel(), ())] = special
    if shape:
        tensor = tensor.permute(torch.randperm(len(shape)).tolist())[..., ::hop]
    check(tensor)


@given(
    dtype=st.sampled_from(FLOATS),
    length=st.sampled_from([8, 24, 1000, 1001, 4096, 4104, 20_000]),
    gap=st.sampled_from([0, 0, 4, 8, 64]),
    start=st.integers(0, 8),
    special=st.sampled_from([0.0, 0.0, NAN, -INF, 1e4]),
    seed=st.integers(0, 2**16),
)
@settings(max_examples=25)
def test_lines_at_any_alignment_and_nothing_between_them(dtype, length, gap, start, special, seed):
    torch.manual_seed(seed)
    lines = 1 + 15_000 // length
    memory = torch.full((start + lines * (length + gap) + 8,), 6e4, dtype=dtype)
    tensor = memory.as_strided((lines, length), (length + gap, 1), start).normal_()
    tensor[seed % lines, seed % length] = special
    check(tensor)


@pytest.mark.parametrize(
    "dtype", [*FLOATS, torch.int8, torch.int16, torch.int32, torch.int64, torch.float8_e4m3fn], ids=str
)
def test_checksum_follows_its_definition_and_sees_one_bit_or_a_swap(dtype, monkeypatch):
    monkeypatch.setattr(torch_kernel, "chunk_size", lambda device: 3000)
    weight = (10 * torch.randn(100, 90)).to(dtype)
    flipped = weight.clone()
    flipped.view(torch.uint8)[57, 3] ^= 1
    tensors = [weight, flipped, weight.float().flip(0).to(dtype), weight[:, ::2], weight.flatten()[1:]]
    tensors.append(weight.view(-1, 120)[:, 16:88])
    table = StatTable(1e-8)
    table.read_many(tensors, checksum=True)
    found = [row["checksum"] for row in rows_of(table)]
    assert found == [reference.checksum(tensor) for tensor in tensors]
    assert len(set(found)) == len(tensors)


def test_change_is_that_of_a_fixed_sample_relative_to_its_norm():
    weights = [torch.randn(30), torch.randn(512, 256), torch.zeros(5), torch.ones(64, dtype=torch.bfloat16)]
    before = [weight.clone() for weight in weights]
    samples = Samples(weights)
    for weight in weights:
        weight += 1e-3 * torch.randn(weight.shape).to(weight.dtype) / 8
    table = StatTable(1e-8)
    table.read_changes(samples, weights)
    small, large, from_zero, rounded_away = rows_of(table)

    reference.assert_statistics(small, (weights[0].double() - before[0]) / before[0].norm())
    hop, size = sample_plan(512 * 256)
    chosen = [index * hop % (512 * 256) for index in range(size)]
    old, new = before[1].flatten()[chosen].double(), weights[1].flatten()[chosen]
    reference.assert_statistics(large, (new - old) / old.norm())
    assert len({index % 256 for index in chosen}) == 256
    assert len({index // 256 for index in chosen}) > 400
    assert from_zero["numel"] == 0
    assert (rounded_away["norm"], rounded_away["zeros"]) == (0, 1)


CHANGES = {
    "dtype": lambda x: x.half(),
    "size": lambda x: x[:3],
    "strides": lambda x: torch.randn(8, 12)[:, ::2],
    "sign bit": torch._neg_view,
    "layout": lambda x: x.to_sparse(),
    "address": lambda x: x * 2,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_list_is_read_as_it_is_now_not_as_one_like_it_was(change):
    tensors = [torch.randn(8, 6), torch.randn(8, 6)]
    table = StatTable(1e-8)
    for listed in (tensors, [tensors[0], CHANGES[change](tensors[1])], tensors):
        rows, shapes, dtypes = table.read_many(listed)
        assert (shapes, dtypes) == ([one.shape for one in listed], [one.dtype for one in listed])
        for row, tensor in zip(rows, listed, strict=True):
            reference.assert_statistics(rows_of(table)[row], tensor)


def test_unreadable_tensors_give_their_reason():
    freed = torch.randn(100)[10:]
    StatTable(1e-8).read_many([freed])
    freed.untyped_storage().resize_(0)
    table = StatTable(1e-8)
    table.read_many([freed])
    table.read_many([torch.ones(3, device="meta"), torch.ones(3).cpu().to_mkldnn(), freed, torch.ones(3)])
    assert [reason.split()[-1] for reason in table.unobservable.values()] == ["freed", "values", "layout", "freed"]
    assert rows_of(table)[4]["numel"] == 3


def test_a_tensor_at_a_low_address_is_located_like_any_other(monkeypatch):
    real, freed = torch.randn(100)[10:], torch.randn(100)[10:]
    freed.untyped_storage().resize_(0)
    usual = launch_plan.locate(real), launch_plan.locate_strided(real)
    monkeypatch.setattr(launch_plan, "_SURELY_REAL", 1 << 63)
    assert (launch_plan.locate(real), launch_plan.locate_strided(real)) == usual
    assert (launch_plan.locate(freed), launch_plan.locate_strided(freed)) == (None, None)


def test_torch_kernel_needs_no_float64_no_sync_and_no_large_temporary(monkeypatch):
    monkeypatch.setattr(torch_kernel, "chunk_size", lambda device: 1000)
    results = []

    class Listen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results.append((op, op(*args, **(kwargs or {}))))
            return results[-1][1]

    tensor = torch.randn(100, 200).bfloat16()[:, :150]
    with Listen():
        list(torch_kernel.measure([tensor], 1e-8, torch.tensor(2.0), True))
    made = [result for op, result in results if isinstance(result, torch.Tensor) and not op.is_view]
    assert max(result.numel() for result in made) <= 1000
    assert torch.float64 not in {result.dtype for result in made}
    assert torch.ops.aten._local_scalar_dense.default not in {op for op, _ in results}


@given(
    sizes=st.lists(st.sampled_from([1, 2, 63, 64, 700, 2999, 3000, 7001]), min_size=2, max_size=9),
    seed=st.integers(0, 99),
)
@settings(max_examples=15)
def test_the_tensors_of_a_list_do_not_mix(sizes, seed):
    torch.manual_seed(seed)
    tensors = [(torch.randn(size) + 50) * 10.0 ** int(torch.randint(-20, 20, ())) for size in sizes]
    tensors[0][0] *= 1000
    tensors[seed % len(sizes)][-1] = [NAN, INF, 0.0][seed % 3]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_kernel, "chunk_size", lambda device: 3000)
        table = StatTable(1e-8)
        table.read_many(tensors, torch.tensor(4.0), checksum=True)
    for row, tensor in zip(rows_of(table), tensors, strict=True):
        reference.assert_statistics(row, tensor.double() / 4)
        assert row["checksum"] == reference.checksum(tensor)


@pytest.mark.large
def test_a_longer_list_takes_no_more_ops():
    def count_ops(length):
        tensors, table = [torch.randn(3, 5 + index % 7) for index in range(length)], StatTable(1e-8)
        for _ in range(2):
            with profile(activities=[ProfilerActivity.CPU]) as profiled:
                table.read_many(tensors, checksum=True)
                table.read_changes(Samples(tensors), tensors)
        outermost = [event.name for event in profiled.events() if event.cpu_parent is None]
        if tensors[0].is_cuda:  # A GPU's profile has calls to the driver too, and a long list needs larger buffers.
            outermost = [name for name in outermost if name.startswith("aten::") and name != "aten::empty"]
        return sum(name not in ("aten::reshape", "aten::slice") for name in outermost)

    assert count_ops(14) == count_ops(280) < 150
