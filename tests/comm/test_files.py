"""Collective writes."""

import errno
import fcntl
import os
from pathlib import Path

import numpy as np
import pytest

from mpitrain.comm import files
from mpitrain.errors import MpitrainError
from tests.comm.nodes import on_pretend_nodes


@pytest.mark.parametrize(
    ("runs", "longest", "limit"),
    [(0, 1, None), (1, 9, 7), (3000, 40, None), (200, 3, 70), (9, 300_000, None)],
)
def test_ranks_fill_their_runs_and_nothing_else(fresh, common_path, runs, longest, limit):
    random, path = np.random.default_rng(runs), common_path / "a b:c.bin"
    lengths = random.integers(longest + 1, size=runs)
    offsets, owners = np.cumsum(lengths) - lengths, random.integers(-1, max(1, fresh.size - 1), size=runs)
    contents, owner_of_byte = random.integers(1, 256, lengths.sum(), np.uint8), np.repeat(owners, lengths)
    fresh.on_root(lambda: path.write_bytes(bytes(contents.size)))
    fresh._group.piece_limit = limit or fresh._group.piece_limit
    with fresh.open_file(path) as file:
        mine = owners == fresh.rank
        file.write_all(offsets[mine], lengths[mine], contents[owner_of_byte == fresh.rank])
        file.sync()
    assert path.read_bytes() == np.where(owner_of_byte < 0, 0, contents).tobytes()


def test_a_file_that_one_rank_cannot_see_fails_on_all(comm, common_path):
    comm.on_root((common_path / "here").touch)
    path = common_path / ("elsewhere" if comm.rank == comm.size - 1 else "here")
    with pytest.raises(MpitrainError, match="elsewhere: No such file"), comm.open_file(path):
        pass


@pytest.mark.parametrize(("offsets", "lengths"), [([0], [3]), ([4, 0], [2, 2]), ([0, 1], [2, 2]), ([-1], [4])])
def test_bad_runs_on_one_rank_fail_on_all(comm, common_path, offsets, lengths):
    comm.on_root((common_path / "file").touch)
    runs = ([], [], np.zeros(0)) if comm.rank else (offsets, lengths, np.zeros(4, np.uint8))
    with (
        pytest.raises(MpitrainError, match=r"do not describe|must ascend"),
        comm.open_file(common_path / "file") as file,
    ):
        file.write_all(*runs)


def test_on_nfs_no_page_is_written_without_its_lock(comm, common_path, monkeypatch):
    nodes = on_pretend_nodes(comm, 1)
    if nodes.size == 1:
        pytest.skip("needs two ranks")
    path = common_path / "file"
    held = []
    writes = []
    lockf, pwrite = fcntl.lockf, os.pwrite

    def watched_lock(descriptor, kind, length, start):
        lockf(descriptor, kind, length, start)
        held[:] = [range(start, start + length)] if kind == fcntl.LOCK_EX else []

    def watched_write(descriptor, data, offset):
        writes.append(offset // 4096 * 4096 in held[0] and (offset + len(data) - 1) | 4095 in held[0])
        return pwrite(descriptor, data[:20_000], offset)

    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(files, "file_system", lambda _: "nfs4")
    monkeypatch.setattr(fcntl, "lockf", watched_lock)
    monkeypatch.setattr(os, "pwrite", watched_write)
    nodes.on_root(path.touch)
    runs = (np.arange(3) * nodes.size + nodes.rank) * 30_001, np.full(3, 30_001), np.full(90_003, nodes.rank, np.uint8)
    with nodes.open_file(path) as file:
        file.write_all(*runs)
        file.sync()
        monkeypatch.setattr(fcntl, "lockf", refuse)
        with pytest.raises(MpitrainError, match="on NFS only with locks"):
            file.write_all(*runs)
    assert writes == [True] * 6
    assert path.read_bytes() == np.repeat(np.tile(np.arange(nodes.size, dtype=np.uint8), 3), 30_001).tobytes()


def test_the_kind_of_a_file_system():
    assert files.file_system(Path("/proc/self")) == "proc"
    assert files.file_system(Path("/no/such")) == ""


@pytest.mark.parametrize("name", ["folder/file", f"{'a' * 200}/{'b' * 250}/{'c' * 200}"], ids=["short", "long"])
def test_any_path_works_and_nothing_appears_beside_the_file(comm, common_path, name):
    path = common_path / name
    comm.on_root(lambda: path.parent.mkdir(parents=True) or path.touch())
    with comm.open_file(path) as file:
        file.write_all(np.array([comm.rank]), np.array([1]), np.array([7], np.uint8))
        assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"\7" * comm.size
