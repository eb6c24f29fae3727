"""The device transports, driven by host arrays that pose as device arrays, and by real ones on a GPU."""

import time

import numpy as np
import pytest

from mpitrain.comm import CommError, device_path
from mpitrain.comm.transports import memory
from tests.comm.cases import CHECKS, Case

LOGGED = {"staged": "staged through pinned", "direct": "straight to CUDA-aware MPI", "nccl": "through NCCL"}


@pytest.fixture(params=LOGGED)
def on_path(request, cupy, several, monkeypatch):
    monkeypatch.setattr(device_path, "mpi_is_cuda_aware", lambda: request.param == "direct")
    monkeypatch.setattr(cupy.cuda.nccl, "available", request.param == "nccl")
    assert LOGGED[request.param] in several.use_device()
    launched = cupy.cuda.nccl.launched
    yield several
    assert (cupy.cuda.nccl.launched > launched) == (request.param == "nccl")


def test_contract(on_path, cupy):
    for check in CHECKS:
        for seed, length in enumerate([0, 1, 12 * on_path.size, 1001, 20_011, 200_003]):
            check(Case(on_path, seed, length, cupy.asarray, lambda x: x.get()))
    on_path._group.piece_limit = 7
    for check in CHECKS:
        check(Case(on_path, 0, 30, cupy.asarray, lambda x: x.get()))


def test_a_slow_kernel_on_another_stream_is_waited_for(on_path, cupy):
    with cupy.cuda.Stream():
        x = cupy.asarray(np.ones(50_000))
        pending = on_path.all_reduce(x, wait=False)
    pending.wait()
    with cupy.cuda.Stream():
        y = cupy.asarray(np.ones(50_000))
    on_path.all_reduce(y)
    assert (x.get() == on_path.size).all() and (y.get() == on_path.size).all()


def test_the_callers_stream_stays_current_and_is_waited_for(on_path, cupy):
    (stream := cupy.cuda.Stream()).use()
    for _ in range(2):
        x = cupy.empty(50_000, np.float32)
        x.set(np.ones(50_000, np.float32), stream)
        on_path.all_reduce(x, wait=False).wait()
        assert cupy.cuda.get_current_stream() is stream and (x.get() == on_path.size).all()


def test_the_background_thread_keeps_to_this_ranks_gpu(several, cupy):
    cupy.index = 3
    cupy.cuda.Device(3).use()
    x = cupy.asarray(np.ones(50_000))
    pending = several.all_reduce(x, wait=False)
    while not pending.finished():
        time.sleep(0.01)
    assert cupy.selected == {3} and (x.get() == several.size).all()


def test_a_fault_of_the_gpu_ends_a_wait(several, cupy):
    cupy.fault = 700 if several.rank == 0 else 0
    with pytest.raises((RuntimeError, CommError), match="700"):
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


def test_a_plain_mpi_never_gets_a_device_pointer(several, cupy, monkeypatch):
    monkeypatch.setattr(device_path, "mpi_is_cuda_aware", lambda: several.rank > 0)
    monkeypatch.delattr(memory.DeviceMemory, "_pointer")
    cupy.card = "the only card"
    line = several.use_device()
    assert "staged through pinned memory (this MPI is not CUDA-aware)" in line
    assert ("no NCCL (ranks share a GPU)" in line) == (len(set(several.hosts)) < several.size)


def test_paths_that_fail_their_check_on_one_rank_are_dropped_by_all(several, cupy, monkeypatch):
    def broken(*_):
        raise RuntimeError("no driver")

    monkeypatch.setattr(device_path, "mpi_is_cuda_aware", lambda: True)
    monkeypatch.setattr(cupy.cuda.nccl, "NCCL_SUM", np.maximum)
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


@pytest.mark.gpu
@pytest.mark.parametrize("path", device_path.PATHS)
def test_contract_on_a_real_gpu(fresh, monkeypatch, path):
    import cupy

    from mpitrain.placement import choose_gpu

    cupy.cuda.Device(choose_gpu(fresh, cupy.cuda.runtime.getDeviceCount())[0]).use()
    monkeypatch.setenv("MPITRAIN_DEVICE_PATH", path)
    assert "self-check" not in fresh.use_device()
    for check in CHECKS:
        for seed, length in enumerate([0, 1, 1001, 20_011, 2_000_003]):
            check(Case(fresh, seed, length, cupy.asarray, cupy.asnumpy))
