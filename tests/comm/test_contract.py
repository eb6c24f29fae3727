"""What every algorithm must do, on any number of ranks and hosts."""

import time

import ml_dtypes
import numpy as np
import pytest

from tests.comm.cases import CHECKS, REDUCE, Case


def placing_in(arena):
    """Puts arrays one after the other, at the same places on all ranks for as long as their sizes agree."""
    used = 64

    def put(x):
        nonlocal used
        placed = arena[used : used + x.nbytes].view(x.dtype).reshape(x.shape)
        placed[...] = x
        used += -(-x.nbytes // 8) * 8
        return placed

    return put


@pytest.mark.parametrize("check", CHECKS)
def test_any_length_type_and_order_of_arrival(each, check):
    arena = each.allocate(5 << 20, np.uint8)
    for seed, length in enumerate([0, 1, each.size - 1, each.size + 1, 100, 1001, 20_011, 300_007]):
        check(Case(each, seed, length))
        check(Case(each, seed + 101, length, placing_in(arena)))


@pytest.mark.parametrize("check", CHECKS)
def test_with_the_piece_limit_lowered_to_7(each, check):
    arena = each.allocate(4096, np.uint8)
    each._group.piece_limit = 7
    for seed, length in enumerate([7, 8, 59]):
        check(Case(each, seed, length))
        check(Case(each, seed + 101, length, placing_in(arena)))


@pytest.mark.parametrize("length", [67, 4200])
def test_every_type_and_operation_gives_numpys_answer(each, length):
    """Whole numbers span their type, so that sums wrap round and the top bit decides comparisons."""
    random = np.random.default_rng(length)
    for dtype in map(np.dtype, [*"?bBhHiIlLefdgFD", ml_dtypes.bfloat16]):
        if dtype.kind in "iu":
            inputs = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (each.size, length), dtype, True)
        else:
            inputs = (random.integers(-1, 9, (each.size, length)) * each.size).astype(dtype)
        operations = {"b": ["max", "min"], "c": ["sum", "mean"]}.get(dtype.kind, REDUCE)
        for op in (op for op in operations if op != "mean" or dtype.kind not in "iu"):
            wide = inputs if dtype.kind in "biuc" else inputs.astype(np.float64)
            expected = REDUCE[op](wide, axis=0).astype(dtype)
            x, share = inputs[each.rank].copy(), np.array_split(expected, each.size)[each.rank]
            each.reduce_scatter(out := np.empty_like(share), x, op)
            each.all_reduce(x, op)
            assert np.allclose(x, expected, 1e-6, 0) if dtype.kind == "c" else np.array_equal(x, expected), (dtype, op)
            assert np.array_equal(out, np.array_split(x, each.size)[each.rank]), (dtype, op)


def test_a_list_of_long_and_short_arrays_is_reduced_and_broadcast_in_place(each):
    arrays = [np.full(length, each.rank + 1.0) for length in (3, 140_000, 0, *[110_000] * 6)]
    calls = each._group.calls
    each.reduce(arrays, root=each.size - 1)
    assert each.rank == each.size - 1 or all((x == each.rank + 1).all() for x in arrays)
    each.broadcast(tuple(arrays), root=each.size - 1)
    each.all_reduce([])
    assert all((x == sum(range(each.size + 1))).all() for x in arrays)
    assert each._group.calls - calls == 3 * (each.size > 1)


def test_arrays_of_many_chunks(each):
    pattern = np.arange(2_500_003, dtype=np.float32) % 1009
    for x in (np.empty_like(pattern), each.allocate(pattern.size, np.float32)):
        np.add(pattern, each.rank, x)
        each.all_reduce(x, wait=False).wait()
        assert np.array_equal(x, pattern * each.size + sum(range(each.size)))
    share = np.array_split(pattern, each.size)[each.rank]
    each.scatter(out := np.empty_like(share), pattern)
    assert np.array_equal(out, share)


def test_only_some_ranks_pass_shared_memory_or_at_different_places(each):
    arena = each.allocate(30_000 + each.rank, np.float64)
    for x in (arena[each.rank :][:20_000], arena[:20_000] if each.rank else np.empty(20_000)):
        x[:] = np.arange(20_000) * (each.rank + 1)
        each.all_reduce(x)
        assert np.array_equal(x, np.arange(20_000) * sum(range(each.size + 1)))


@pytest.mark.parametrize("length", [5, 100_003])
def test_the_same_bits_on_all_ranks_in_all_runs_and_in_any_memory(each, length):
    values = np.random.default_rng(each.rank).standard_normal(length, np.float32)
    results = []
    for late, x in enumerate([np.empty_like(values), np.empty_like(values), each.allocate(length, np.float32)]):
        x[:] = values
        time.sleep(0.003 * (each.rank == late))
        each.all_reduce(x)
        results += each.gather_objects(x.tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("op", ["sum", "max", "min"])
def test_a_nan_on_any_rank_reaches_all(each, op):
    x = np.full(each.size + 1, -2.0)
    x[each.rank] = np.nan
    each.all_reduce(x, op)
    assert np.isnan(x[:-1]).all()
    assert x[-1] == (-2 * each.size if op == "sum" else -2)


@pytest.mark.parametrize(("dtype", "small"), [(ml_dtypes.bfloat16, 2**-8), (np.float16, 2**-11)])
def test_sixteen_bit_floats_are_rounded_once(each, dtype, small):
    x = np.full(9, small if each.rank else 1, dtype)  # added in 16 bits, one at a time, they would all vanish
    each.all_reduce(x)
    assert (x == dtype(1 + small * (each.size - 1))).all()


def test_a_mean_does_not_overflow_float16(each):
    x = np.full(3, 60_000, np.float16)
    each.all_reduce(x, "mean")
    assert (x == 60_000).all()


def test_shapes_booleans_complex_numbers_and_records(each):
    scalar, flags, waves = np.array(1.5), np.arange(3) == each.rank, np.full((2, 3), 1j)
    records = np.array([(each.rank, b"ab")] * 2, "i2,S3")
    each.all_reduce(scalar)
    each.all_reduce(flags, "max")
    each.all_reduce(waves, "mean")
    each.broadcast(records, root=each.size - 1)
    assert scalar == 1.5 * each.size
    assert flags.tolist() == [rank < each.size for rank in range(3)]
    assert np.allclose(waves, 1j)
    assert records.tolist() == [(each.size - 1, b"ab")] * 2


def test_nobody_leaves_a_barrier_before_the_last_has_come(each):
    barrier = each.barrier(wait=False) if each.rank else None
    early = barrier and barrier.done()
    token = np.zeros(1)
    if each.rank:
        each.send(token, to=0)
    else:
        for source in range(1, each.size):
            each.receive(token, source)
    (barrier or each.barrier(wait=False)).wait()
    assert not early


def test_outstanding_calls_on_two_communicators_in_any_order(each, comm):
    arrays = [np.full(length, each.rank + 1.0) for length in (3, 50_000, 0, 200_000) * 2]
    halves = [(each, arrays[:4]), (comm, arrays[4:])][:: 1 if each.rank % 2 else -1]
    pending = [owner.all_reduce(x, wait=False) for owner, some in halves for x in some]
    between = np.ones(2)
    each.all_reduce(between)
    for index in np.random.default_rng(each.rank).permutation(len(pending)):
        pending[index].wait()
    assert (between == each.size).all()
    assert all((x == sum(range(each.size + 1))).all() for x in arrays)


def test_progress_without_any_call(each):
    x = np.ones(400_000)
    pending = each.all_reduce(x, wait=False)
    deadline = time.monotonic() + 60
    while not pending.finished() and time.monotonic() < deadline:  # unlike `done`, this drives nothing
        time.sleep(0.002)
    assert (x == each.size).all()


def test_objects(each):
    each._group.piece_limit = 7
    assert each.broadcast_object({"from": each.rank}, root=each.size - 1) == {"from": each.size - 1}
    assert each.gather_objects("é" * each.rank) == ["é" * rank for rank in range(each.size)]
