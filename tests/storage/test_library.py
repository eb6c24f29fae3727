"""Storage as users have it: boxes of any dimensions and type, held to h5py."""

import contextlib
import itertools
import os
import subprocess
import tracemalloc

import h5py
import ml_dtypes
import numpy as np
import pytest

from mpitrain import storage
from mpitrain.comm import mpi
from mpitrain.errors import InputError
from mpitrain.storage import blocks, reader, writer
from tests.launch import ROOT
from tests.storage.sparse import allow_gaps

TYPES = [*"?bHiLefdFD", ml_dtypes.bfloat16]


def random_boxes(random, shape):
    """They tile the shape, and some are empty."""
    cuts = [itertools.pairwise([0, *np.sort(random.integers(length + 1, size=1)), length]) for length in shape]
    return [tuple(slice(*part) for part in box) for box in itertools.product(*cuts)]


@pytest.mark.parametrize("seed", range(22))
def test_any_boxes_from_any_ranks_read_back_as_h5py_reads_them(comm, common_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    for module, name, value in [
        (blocks, "BLOCK_BYTES", 500),
        (writer, "ROUND_BYTES", 60_000),
        (writer, "STEP_BYTES", 20_000),
    ]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(writer, "ROUNDS_A_TABLE", 2)
    shape = [(), (9001,), (37, 300), (2, 0, 3), (50, 4, 3), (3, 70, 80), (2, 3, 2, 5), (2, 2, 4100)][seed % 8]
    whole = random.integers(0, 100, shape).astype(TYPES[seed % len(TYPES)])
    boxes = random_boxes(random, shape)
    boxes = [boxes[index] for index in random.permutation(len(boxes))]
    with storage.create(common_path / "x.h5", {"a/x": (shape, whole.dtype)}, comm=comm) as file:
        for first in range(0, len(boxes), comm.size):
            if first + comm.rank < len(boxes):
                box = boxes[first + comm.rank]
                file.write("a/x", whole[box], at=[part.start for part in box])
            else:
                file.write("a/x", [])
    with h5py.File(common_path / "x.h5", locking=False) as plain, storage.open(common_path / "x.h5", comm) as file:
        assert np.array_equal(plain["a/x"][()], whole)
        indices = [*random_boxes(random, shape), (), ..., *([-1, (..., 1), np.s_[1:]] if shape and whole.size else [])]
        for index in indices:
            np.testing.assert_array_equal(file.read("a/x", index), whole[index], strict=True)
        file.verify(comm)


def test_attributes_other_libraries_arrays_and_an_mpi4py_communicator(comm, common_path):
    torch = pytest.importorskip("torch", reason="oracle: needs PyTorch")
    attributes = {"units": "m", "origin": np.array([0.5, 2]), "step": np.int64(3), "more": {"a": None}}
    datasets = {"x": ((2, comm.size), ml_dtypes.bfloat16)}
    with storage.create(common_path / "x.h5", datasets, mpi.COMM_WORLD, attributes) as file:
        file.write("x", torch.full((2, 2), comm.rank + 0.5, dtype=torch.bfloat16)[:, :1], at=(0, comm.rank))
    with storage.open(common_path / "x.h5", mpi.COMM_WORLD) as file, h5py.File(file.path, locking=False) as plain:
        assert file.attributes == {"units": "m", "origin": [0.5, 2], "step": 3, "more": {"a": None}}
        assert (plain.attrs["units"], plain.attrs["step"]) == ("m", 3)
        assert file.read("x", 1).tolist() == [rank + 0.5 for rank in range(comm.size)]


@pytest.mark.parametrize(
    ("dtype", "writes", "complaint"),
    [
        ("u2", [([1, 2, 3], 0)], "x got 3 of 4 values: some were never written"),
        ("u2", [([1, 2, 3], 0), ([3, 4], 2)], "x got 5 of 4 values: some were written twice"),
        ("u2", [([1, 2], 0), ([2, 3], 1)], "the boxes of x overlap"),
        ("u2", [([1, 2], 3)], r"box of \(2,\) at \(3,\) does not fit in x"),
        ("u2", [([1, 2], -2)], "does not fit in x, of shape"),
        ("u2", [([[1, 2], [3, 4]], 0)], "does not fit in x, of shape"),
        ("u2", [([1, 70_000, 3, 4], 0)], "the value 70000 does not fit in x, of type uint16"),
        ("u8", [([1, -1, 3, 4], 0)], "the value -1 does not fit"),
        ("i4", [([1, 2.5, 3, 4], 0)], "the value 2.5 does not fit"),
        ("f2", [([1, np.inf, 1e9, 4], 0)], "the value 1000000000.0 does not fit"),
        ("f4", [([1j] * 4, 0)], "complex128 do not fit"),
        ("U3", [], "cannot have the type"),
    ],
)
def test_a_fault_on_one_rank_is_an_error_on_all_and_publishes_nothing(comm, common_path, dtype, writes, complaint):
    with (
        pytest.raises(InputError, match=rf"cannot write \S+/x\.h5: .*{complaint}"),
        storage.create(common_path / "x.h5", {"x": (4, dtype)}, comm) as file,
    ):
        for turn, (values, at) in enumerate(writes):
            file.write("x", values if comm.rank == (turn - 1) % comm.size else [], at)
    comm.barrier()
    assert not os.listdir(common_path)


def test_an_error_that_was_caught_still_publishes_nothing(comm, common_path):
    with (
        pytest.raises(InputError, match="no dataset 'y'"),
        storage.create(common_path / "x.h5", {}, comm) as file,
        contextlib.suppress(InputError),
    ):
        file.write("y", [1])


def test_ranks_must_declare_the_same_datasets(comm, common_path):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    with (
        pytest.raises(InputError, match="rank 1 declares other datasets"),
        storage.create(common_path / "x.h5", {"x": (comm.rank + 1, "f4")}, comm),
    ):
        pass


def test_a_strided_view_is_written_without_a_whole_copy(solo, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ROUND_BYTES", 1 << 20)
    field = np.ones((4002, 1002))[1:-1, 1:-1]
    tracemalloc.start()
    with storage.create(tmp_path / "x.h5", {"x": (field.shape, "f8")}, solo) as file:
        file.write("x", field)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < field.nbytes / 4


def test_of_a_trillion_values_only_the_blocks_that_are_read_are_checked(solo, tmp_path, monkeypatch):
    allow_gaps(monkeypatch)
    path, far = tmp_path / "x.h5", 10**12 - 50_000
    with storage.create(path, {"x": (10**12, "u2")}, solo) as file:
        file.write("x", np.arange(40_000), at=far)
    with h5py.File(path, "r+", locking=False) as plain:
        plain["x"][far + 30_000] = plain["x"][5] = 7
    with storage.open(path) as file:
        file.verify_for_reading(solo)
        assert file.gather("x", np.array([10**9, far + 1]), np.array([1, 2])).tolist() == [0, 1, 2]
        for read in (lambda: file.read("x", far + 30_001), lambda: file.gather("x", np.array([0]), np.array([1]))):
            with pytest.raises(storage.DamagedError, match="x fails its checksum in the block from element"):
                read()
        with h5py.File(path, "r+", locking=False) as plain:
            plain["x"][far + 1] = 7
        os.utime(path, (0, 0))
        with pytest.raises(storage.ChangedError):
            file.read("x", far + 1)


def test_a_file_from_before_blocks_is_verified_whole_whatever_its_size(solo, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "SMALL_BYTES", 0)
    path = tmp_path / "x.h5"
    path.write_bytes((ROOT / "tests/formats/corpus-v1.h5").read_bytes())
    storage.open(path).verify_for_reading(solo)
    with h5py.File(path, "r+", locking=False) as plain:
        plain["train/tokens"][0] += 1
    with pytest.raises(storage.DamagedError):
        storage.open(path).verify_for_reading(solo)


@pytest.mark.cluster
def test_a_full_disk_is_one_error_on_all_ranks_and_publishes_nothing(launch, tmp_path):
    if os.geteuid():
        pytest.skip("mounting needs root")
    script = """
import sys
import numpy as np
from mpitrain import errors, storage
from mpitrain.comm import world
try:
    with storage.create(sys.argv[1], {"x": ((2, 100_000), float)}) as file:
        file.write("x", np.ones((1, 100_000)), at=(world().rank, 0))
except errors.MpitrainError as error:
    print(error)
"""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], check=True)
    try:
        assert launch.python(2, "-c", script, tmp_path / "x.h5").stdout.count(f"cannot write {tmp_path}/x.h5") == 2
        assert not os.listdir(tmp_path)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
