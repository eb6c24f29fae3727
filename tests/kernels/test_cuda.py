"""The CUDA back end's Python side, with neither a GPU nor a compiler."""

import inspect
import os
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from mpitrain.config import Layout
from mpitrain.errors import InputError
from mpitrain.kernels import Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.kernels.cuda import CudaKernels, gpu_count, graphs
from mpitrain.kernels.cuda.kernels import DeviceKernels
from mpitrain.parallel import devices
from tests.kernels.emulator.counting import CountingDevice


@pytest.fixture
def idle():
    return DeviceKernels("bfloat16", CountingDevice())


def cupy_that_counts(count):
    return SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=count)))


def failing(status):
    def count():
        error = RuntimeError(f"status {status}")
        error.status = status
        raise error

    return count


@pytest.mark.parametrize(
    "cupy, advice",
    [
        (None, "CuPy, which is not installed: run `make install CUDA=13`"),
        (cupy_that_counts(failing(35)), r"no NVIDIA driver .*\(status 35\)"),
        (cupy_that_counts(failing(100)), "CUDA_VISIBLE_DEVICES"),
        (cupy_that_counts(lambda: 0), "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_without_a_gpu_the_message_says_what_to_change(monkeypatch, cupy, advice):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    assert gpu_count() == 0
    with pytest.raises(InputError, match=advice):
        CudaKernels("bfloat16")


def test_a_broken_cupy_counts_as_no_gpu(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise OSError('libcudart.so:\\n no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    assert gpu_count() == 0
    with pytest.raises(InputError, match=r"does not load \(libcudart.so: no such file\)"):
        CudaKernels("float16")


@pytest.mark.parametrize("driver", [False, True])
def test_a_gpu_node_does_not_fall_back_on_its_cpu_in_silence(comm, monkeypatch, driver):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(devices, "has_driver", lambda: driver)
    said = []
    kernels = devices.choose_kernels(comm, Layout(precision="float16"), SimpleNamespace(say=said.append))
    assert not isinstance(kernels, DeviceKernels)
    assert ["Using the CPU" in line and "CuPy, which is not installed" in line for line in said] == [True] * driver


@pytest.mark.parametrize("variable", ["SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS"])
def test_a_job_that_was_allotted_gpus_needs_them_unless_it_asks_for_the_cpu(comm, monkeypatch, variable):
    def choose(**layout):
        return devices.choose_kernels(comm, Layout(**layout), SimpleNamespace(say=print))

    monkeypatch.setitem(sys.modules, "cupy", None)
    if comm.rank == comm.size - 1:
        monkeypatch.setenv(variable, "1")
    with pytest.raises(InputError, match=r"allotted GPUs, but cannot use them: .*CuPy, which is not installed"):
        choose()
    with pytest.raises(InputError, match="allotted GPUs, but float64"):
        choose(precision="float64")
    assert not choose(device="cpu", precision="float64").on_device


def test_any_error_of_a_card_at_the_start_is_one_message_with_the_cure(comm, monkeypatch):
    def broken(precision, index):
        if comm.rank == comm.size - 1:
            raise RuntimeError("Failed to find CUDA headers.\nPlease install them")
        return SimpleNamespace(self_check=lambda: None)

    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("mpitrain.kernels.cuda.CudaKernels", broken)
    with pytest.raises(InputError, match=r"Failed to find CUDA headers\. Please.*pip install"):
        devices.choose_kernels(comm, Layout(device="cuda"), SimpleNamespace(say=print))


def test_cupys_cache_goes_to_the_node_where_the_home_cannot_hold_it(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    environment = {"XDG_CACHE_HOME": str(tmp_path / "file"), "TMPDIR": str(tmp_path)}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setitem(sys.modules, "cupy", cupy_that_counts(lambda: 1))
    assert gpu_count() == 1
    assert environment["CUPY_CACHE_DIR"] == str(tmp_path / f"mpitrain-{os.getuid()}" / "cupy")


def test_bad_choices_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy_that_counts(lambda: 2))
    assert gpu_count() == 2
    with pytest.raises(InputError, match="no GPU 2: 2 can be seen"):
        CudaKernels("float32", 2)
    with pytest.raises(InputError, match="no float64 kernels"):
        CudaKernels("float64")


def test_capacities_are_few_and_waste_little(idle):
    rows = np.arange(70_000)
    capacities = np.array([idle.capacity(count) for count in range(70_000)])
    assert (rows <= capacities).all() and (capacities <= rows * 1.0625).all()
    assert len(set(capacities[16_385:32_769])) == 16


def test_work_runs_once_is_captured_once_and_is_then_replayed(idle):
    x, seen = idle.empty(8, np.float32), []
    for _ in range(4):
        idle.replay("key", lambda: idle.copy(x, None))
        seen.append((idle.device.counts.launches, idle.device.counts.captures))
    assert seen == [(1, 0), (1, 1), (1, 1), (1, 1)]


def test_a_first_run_leaves_no_array_behind_and_a_growing_arena_frees_its_old_block(idle):
    arena = Arena(idle)

    def step(count):
        array = idle.replay((count, arena.graph_key()), lambda: arena.take(count))
        memory = weakref.ref(array.base)
        del array
        arena.clear()
        return memory

    assert step(1000)() is None, "it was lent while the arena was too small"
    block, _, replayed = (step(1000) for _ in range(3))
    assert block() is replayed() is not None and idle.device.counts.captures == 1
    unrelated = Arena(idle)
    unrelated.take(10)
    unrelated.clear()
    assert step(1000)() is block() and idle.device.counts.captures == 1, "only an arena that graphs use drops them"
    step(2000)
    assert block() is None and idle.device.live_bytes == 0


def test_a_call_between_graphs_runs_in_its_place_at_every_replay(idle):
    x, calls = idle.empty(8, np.float32), []

    def note():
        calls.append(idle.device.counts.graph_launches)

    def work():
        idle.between_graphs(note)
        idle.copy(x, None)
        idle.between_graphs(note)
        idle.copy(x, None)

    for _ in range(3):
        idle.replay("key", work)
    assert calls == [0, 0, 0, 1, 2, 3], "a stretch without launches makes no graph"


def test_the_least_recently_used_captures_are_dropped(idle, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_LAUNCHES", 9)
    x = idle.empty(8, np.float32)
    for key in range(50):
        for each in key, key, "frequent":
            idle.replay(each, lambda: idle.copy(x, None))
    assert list(idle.launch.graphs.by_key) == [47, 48, 49, "frequent"]
    assert idle.device.counts.captures == 51


def test_what_a_graph_cannot_repeat_is_refused(idle):
    x = idle.empty(8, np.float32)
    for work in lambda: idle.upload(x, np.ones(8)), lambda: idle.download(x), idle.synchronize:
        idle.replay(work, work)
        with pytest.raises(RuntimeError, match="cannot be replayed"):
            idle.replay(work, work)
        work()


def test_arrays_that_a_kernel_would_misread_are_refused(idle):
    x = idle.empty(64, idle.dtype).reshape(8, 8)
    with pytest.raises(ValueError, match="contiguous"):
        idle.residual(x[:, :4], None, x[:, 4:], None, None)
    with pytest.raises(ValueError, match="neighbours"):
        idle.matmul(x[:4, :4], x[::2, ::2], x[:4, :4])
    with pytest.raises(ValueError, match="cannot multiply"):
        idle.matmul(x, x[:, :4], x)


def test_no_kernel_is_inherited_from_the_host():
    """CuPy would run NumPy's expression on another stream, and outside any graph."""
    kernels = {name for name, _ in inspect.getmembers(Kernels, inspect.isfunction) if not name.startswith("_")}
    inherited = {name for name in kernels if getattr(DeviceKernels, name) is getattr(Kernels, name)}
    only_call_matmul = {"grouped_matmul", "grouped_weight_gradient"}
    only_for_bitwise = {"add_as_fixed_point", "from_fixed_point"}  # which a GPU refuses
    assert inherited == {"row_stride", *only_call_matmul, *only_for_bitwise}
