"""The device transports, driven by CuPy's arrays on an emulated card, and on a real one."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from mpitrain.comm import CommError, device_path, gpus, launcher
from mpitrain.comm.transports import memory
from tests.comm import cases
from tests.comm.cases import CHECKS, Case
from tests.comm.nodes import on_pretend_nodes
from tests.comm.test_dlpack import Foreign

LOGGED = {"staged": "staged through pinned", "direct": "straight to CUDA-aware MPI", "nccl": "through NCCL"}


@pytest.fixture(params=[*LOGGED, *(f"{path} ordered" for path in LOGGED)])
def on_path(request, cupy, several, monkeypatch):
    path, _, ordered = request.param.partition(" ")
    monkeypatch.setattr(device_path, "mpi_is_cuda_aware", lambda: path != "staged")
    if path != "direct":
        monkeypatch.delattr(memory.DeviceMemory, "_pointer")
    monkeypatch.setattr(cupy.cuda.nccl, "available", path == "nccl")
    assert LOGGED[path] in several.use_device(stream_ordered=bool(ordered))
    launched = cupy.cuda.nccl.launched
    yield several
    assert (cupy.cuda.nccl.launched > launched) == (path == "nccl")


def test_contract(on_path, cupy):
    for check in CHECKS:
        for seed, length in enumerate([0, 1, 12 * on_path.size, 1001, 20_011, 200_003]):
            check(Case(on_path, seed, length, cupy.asarray, lambda x: x.get()))
    on_path._group.piece_limit = 7
    for check in CHECKS:
        check(Case(on_path, 0, 30, cupy.asarray, lambda x: x.get()))


def test_an_all_to_all_in_two_levels(on_path, cupy):
    pairs = on_pretend_nodes(on_path, 2)
    for seed, length in enumerate([0, 12, 20_011]):
        for check in (cases.all_to_all, cases.uneven_all_to_all):
            check(Case(pairs, seed, length, cupy.asarray, lambda x: x.get()))


def test_another_librarys_arrays_on_the_gpu(on_path, cupy):
    arrays = [cupy.asarray(np.ones((2, 3), dtype)) for dtype in (np.float32, ml_dtypes.bfloat16)]
    on_path.all_reduce([Foreign(x) for x in arrays])
    assert all((x.get() == on_path.size).all() for x in arrays)


def test_a_slow_kernel_on_another_stream_is_waited_for(on_path, cupy):
    with cupy.cuda.Stream():
        x = cupy.asarray(np.ones(50_000))
        pending = on_path.all_reduce(x, wait=False)
    pending.wait()
    with cupy.cuda.Stream() as stream:
        y = cupy.asarray(np.ones(50_000))
    if on_path._group.transports.device(0).stream_ordered:  # Then only the current stream is followed.
        cupy.cuda.get_current_stream().wait_event(stream.record())
    on_path.all_reduce(y)
    assert (x.get() == on_path.size).all() and (y.get() == on_path.size).all()


def test_the_callers_stream_stays_current_and_is_waited_for(on_path, cupy):
    (stream := cupy.cuda.Stream()).use()
    for _ in range(2):
        x = cupy.empty(50_000, np.float32)
        x.set(np.ones(50_000, np.float32), stream)
        on_path.all_reduce(x, wait=False).wait()
        assert cupy.cuda.get_current_stream() is stream and (x.get() == on_path.size).all()


def test_the_background_thread_keeps_to_this_ranks_gpu(several, cupy, card):
    cupy.cuda.Device(3).use()
    card.selected.clear()
    x = cupy.asarray(np.ones(50_000))
    pending = several.all_reduce(x, wait=False)
    while not pending.finished():
        time.sleep(0.01)
    assert card.selected == {3} and (x.get() == several.size).all()


def test_so_does_a_thread_that_saves(several, cupy):
    """It drives all operations while it waits for its own."""
    cupy.cuda.Device(3).use()
    several.use_device()
    background = several.for_background()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: background.gather_objects(None) and cupy.cuda.Device().id).result() == 3


def test_a_fault_of_the_gpu_ends_a_wait(several, cupy, card):
    card.fault = 700 if several.rank == 0 else 0
    with pytest.raises((RuntimeError, CommError), match="cudaErrorIllegalAddress"):
        several.all_reduce(cupy.asarray(np.ones(50_000)), wait=False).wait()


@pytest.mark.parametrize(("from_device", "to_device"), [(True, True), (True, False), (False, True)])
def test_remote_access_has_host_or_device_at_either_end(fresh, cupy, from_device, to_device):
    values = np.arange(300_000.0)
    x = cupy.asarray(values + fresh.rank) if from_device else values + fresh.rank
    out = cupy.asarray(values * 0) if to_device else values * 0
    source = (fresh.rank - 1) % fresh.size
    for pending in [fresh.post("key", x, (fresh.rank + 1) % fresh.size), fresh.fetch("key", out, source)]:
        pending.wait()
    assert np.array_equal(out.get() if to_device else out, values + source)


def test_a_plain_mpi_never_gets_a_device_pointer(several, cupy, card, monkeypatch):
    monkeypatch.setattr(device_path, "mpi_is_cuda_aware", lambda: several.rank > 0)
    monkeypatch.delattr(memory.DeviceMemory, "_pointer")
    monkeypatch.setattr(cupy.cuda.nccl, "available", False)  # With a rank on each host, it would serve.
    card.bus_id = "the only card"
    line = several.use_device()
    assert "staged through pinned memory (this MPI is not CUDA-aware)" in line
    assert ("no NCCL (ranks share a GPU)" in line) == (len(set(several.hosts)) < several.size)


def test_paths_that_fail_their_check_on_one_rank_are_dropped_by_all(several, cupy, monkeypatch):
    def broken(*_):
        raise RuntimeError("no driver")

    monkeypatch.setattr(device_path, "mpi_is_cuda_aware", lambda: True)
    monkeypatch.setattr(cupy.cuda.nccl, "NCCL_SUM", cupy.cuda.nccl.NCCL_MAX)
    if several.rank == 0:
        monkeypatch.setattr(memory.DeviceMemory, "_pointer", broken)
    line = several.use_device()
    assert "staged through pinned memory (its self-check gave RuntimeError('no driver'))" in line
    assert "no NCCL (its self-check gave a wrong sum)" in line


def test_the_path_can_be_forced(several, cupy, monkeypatch):
    monkeypatch.setenv("MPITRAIN_DEVICE_PATH", "staged" if several.rank else "nccl")
    assert several.use_device().count("ruled out by MPITRAIN_DEVICE_PATH") == 2
    monkeypatch.setenv("MPITRAIN_DEVICE_PATH", "fast")
    with pytest.raises(CommError, match="one of nccl, direct, staged"):
        several.use_device()


def test_host_and_device_arrays_disagree_in_a_collective(several, cupy):
    with pytest.raises(CommError, match="on a GPU"):
        several.all_reduce(cupy.asarray(np.ones(3)) if several.rank else np.ones(3))


def test_subgroups_and_transfers_in_any_order(on_path, cupy):
    x = cupy.asarray(np.full(50_000, float(on_path.rank)))
    for group in on_path.split(on_path.rank % 2, key=-on_path.rank), on_path:
        group.all_reduce(x, "max")
        assert (x.get() == group.all_reduce_object(on_path.rank, max)).all()
    transfers = [(peer, length) for peer in range(on_path.size) for length in (1, 700, 3000)]
    outs = {transfer: cupy.asarray(np.zeros(transfer[1])) for transfer in transfers}
    actions = [(posts, *transfer) for posts in (True, False) for transfer in transfers]
    pending = []
    for posts, peer, length in np.random.default_rng(on_path.rank).permutation(actions).tolist():
        if posts:
            pending.append(on_path.post(length, cupy.asarray(np.full(length, on_path.rank + 0.5)), to=peer))
        else:
            pending.append(on_path.fetch(length, outs[peer, length], source=peer))
    for each in pending:
        each.wait()
    assert all((out.get() == peer + 0.5).all() for (peer, _), out in outs.items())


def test_under_nccl_transfers_are_served_by_mpi(several, cupy):
    assert "NCCL" in several.use_device()
    to, source = (several.rank + 1) % several.size, (several.rank - 1) % several.size
    out = np.zeros(3)
    for pending in [several.post(1, cupy.asarray(np.ones(3)), to), several.fetch(1, out, source)]:
        pending.wait()
    assert (out == 1).all()
    for pending in [several.post(2, cupy.asarray(np.ones(3)), to), several.fetch(2, cupy.asarray(out[1:]), source)]:
        with pytest.raises(CommError, match="offers 3 float64"):
            pending.wait()


def test_on_nccl_the_host_runs_ahead_and_sums_travel_in_16_bits(several, cupy, card):
    several.use_device(stream_ordered=True, half_sums=True)
    x = cupy.asarray(np.ones(50_000, ml_dtypes.bfloat16))
    card.counts.waits = cupy.cuda.nccl.bytes_given = 0
    several.all_reduce(x)
    several.all_reduce(x, wait=False).wait()
    assert (card.counts.waits, cupy.cuda.nccl.bytes_given) == (0, 2 * x.nbytes)
    assert (x.get() == several.size**2).all()


@pytest.mark.parametrize("one_order", [True, False])
def test_the_stand_in_for_nccl_deadlocks_unless_ranks_launch_in_one_order(several, cupy, one_order):
    """Each call has its own communicator and stream, which NCCL's manual says is no protection."""
    nccl, calls = cupy.cuda.nccl, []
    nccl.patience = nccl.patience if one_order else 0.1
    for _ in range(2):
        handle = nccl.NcclCommunicator(several.size, several.broadcast_object(nccl.get_unique_id()), several.rank)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            calls.append((handle, stream, cupy.asarray(np.ones(1))))
    for handle, stream, x in calls if one_order or several.rank else calls[::-1]:
        handle.allReduce(x.data.ptr, x.data.ptr, 1, nccl.NCCL_FLOAT64, nccl.NCCL_SUM, stream.ptr)
    cupy.cuda.Device().synchronize()
    if one_order:
        assert [x.get()[0] for _, _, x in calls] == [several.size] * 2
    assert several.all_reduce_object("deadlock" in (nccl.async_error or ""), max) != one_order


def test_a_slow_start_of_nccl_holds_up_no_other_communicator(several, comm, cupy, monkeypatch):
    several.use_device()
    make, may_start = cupy.cuda.nccl.NcclCommunicator, threading.Event()
    monkeypatch.setattr(cupy.cuda.nccl, "NcclCommunicator", lambda *given: may_start.wait(60) and make(*given))
    x = cupy.asarray(np.ones(9))
    pending = several.all_reduce(x, wait=False)
    while several._group.nccl.memory is None:
        comm._group.engine.nudge()
    comm.barrier()
    assert not pending.done()
    may_start.set()
    pending.wait()
    assert (x.get() == several.size).all()


def test_an_asynchronous_error_of_nccl_is_raised_on_all(several, cupy):
    several.use_device()
    several.all_reduce(cupy.asarray(np.ones(9)))
    cupy.cuda.nccl.async_error = "remote process exited" if several.rank == 0 else None
    with pytest.raises(CommError, match=r"rank 0 .* NCCL failed: remote process exited"):
        several.fetch("never", np.ones(1), source=0).wait()


def test_a_freed_group_gives_its_nccl_communicators_back(several, comm, cupy):
    several.use_device()
    several.all_reduce(cupy.asarray(np.ones(9)))
    assert cupy.cuda.nccl.live > 0
    several.free()
    comm.split(None)
    assert cupy.cuda.nccl.live == 0


@pytest.mark.parametrize("variable", launcher.LOCAL_RANKS)
def test_the_card_is_opened_by_the_launchers_local_rank_before_mpi(monkeypatch, variable):
    calls = []
    runtime = SimpleNamespace(getDeviceCount=lambda: 4, free=lambda _: calls.append("context"))
    cuda = SimpleNamespace(runtime=runtime, Device=lambda index: SimpleNamespace(use=lambda: calls.append(index)))
    modules = {"cupy": SimpleNamespace(cuda=cuda)}
    monkeypatch.setitem(sys.modules, "cupy", modules["cupy"])
    monkeypatch.setattr(gpus, "sys", SimpleNamespace(modules=modules))
    monkeypatch.setattr(gpus, "ctypes", SimpleNamespace(CDLL=str))
    monkeypatch.setattr(launcher, "os", SimpleNamespace(environ={variable: "6", "PMI_SIZE": "8"}))
    gpus.open_before_mpi()
    modules["mpi4py.MPI"] = None
    gpus.open_before_mpi()
    assert calls == [2, "context"]


@pytest.mark.gpu
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("path", device_path.PATHS)
def test_contract_on_a_real_gpu(fresh, monkeypatch, path, ordered):
    import cupy

    from mpitrain.placement import choose_gpu

    cupy.cuda.Device(choose_gpu(fresh, cupy.cuda.runtime.getDeviceCount())[0]).use()
    monkeypatch.setenv("MPITRAIN_DEVICE_PATH", path)
    assert "self-check" not in fresh.use_device(stream_ordered=ordered)
    for check in CHECKS:
        for seed, length in enumerate([0, 1, 1001, 20_011, 2_000_003]):
            check(Case(fresh, seed, length, cupy.asarray, cupy.asnumpy))
