"""Splitting, shared memory, and shared decisions."""

import operator
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from mpitrain.comm import CommError, world
from mpitrain.comm.transports import mapping
from mpitrain.errors import InputError, MpitrainError
from tests.comm.nodes import on_pretend_nodes


def mapped_regions():
    return Path("/proc/self/maps").read_text().count("/mpitrain-array-")


def test_there_is_one_world(comm):
    assert world() is comm
    assert comm.hosts[: comm.rank].count(comm.hosts[comm.rank]) == comm.local_rank
    assert comm.hosts.count(comm.hosts[comm.rank]) == comm.local_size
    with pytest.raises(CommError, match="cannot be freed"):
        comm.free()


def test_split_by_color_and_key(comm):
    half = comm.split(comm.rank % 2, key=-comm.rank)
    members = list(range(comm.rank % 2, comm.size, 2))[::-1]
    assert half.gather_objects(comm.rank) == members
    x, posted = np.zeros(1, int), half.post("key", np.array([comm.rank]), to=(half.rank + 1) % half.size)
    half.fetch("key", x, source=(half.rank - 1) % half.size).wait()
    posted.wait()
    assert x == members[half.rank - 1]
    rest = comm.split("rest" if comm.rank else None)
    assert rest is None if comm.rank == 0 else (rest.rank, rest.size) == (comm.rank - 1, comm.size - 1)


def test_freeing_waits_for_nobody_and_gives_resources_back(comm):
    groups = comm._group.registry.groups
    before = len(groups)
    for _ in range(10):
        child = comm.split(0)
        x = child.allocate(10, np.float32)
        pending = child.all_reduce(x, wait=False)
        child.free()
        pending.wait()
        x += 1
        with pytest.raises(CommError, match="freed"):
            child.all_reduce(x)
    assert len(groups) <= before + 1


@pytest.mark.parametrize("ending", ["abort", "drop"])
def test_aborted_and_dropped_communicators_return_what_they_held(comm, ending):
    def held():
        comm.split(None)
        return psutil.Process().num_fds(), len(comm._group.registry.groups)

    before = held()
    aborted = []
    for _ in range(20):
        child = comm.split(0)
        child.all_reduce(np.ones(3))
        comm.barrier()
        if ending == "abort":
            child.abort()
            aborted.append(child)
    del child
    after = held()
    assert after[0] <= before[0] and after[1] <= before[1]


def test_allocated_memory_is_zero_serves_subgroups_and_goes_with_its_array(comm):
    before = mapped_regions()
    x = comm.allocate(100_000, np.float32)
    assert (x.shape, x.dtype, x.any()) == ((100_000,), np.float32, False)
    assert mapped_regions() == before + (len(set(comm.hosts)) < comm.size)
    half = comm.split(comm.rank % 2, key=-comm.rank)
    x += comm.rank
    half.all_reduce(x[10:90_000])
    assert (x[10:90_000] == sum(range(comm.rank % 2, comm.size, 2))).all()
    assert (x[:10] == comm.rank).all() and (x[90_000:] == comm.rank).all()
    del x
    assert mapped_regions() == before


def test_all_fall_back_when_one_rank_finds_shared_memory_full(comm, monkeypatch, tmp_path):
    before = mapped_regions()
    if comm.rank == comm.size - 1:
        monkeypatch.setattr(mapping, "SHARED_FOLDER", str(tmp_path / "none"))
    for group in (comm, comm.split(0)):
        x = group.allocate(100_000, np.float32)
        x += 1
        group.all_reduce(x)
        assert (x == comm.size).all()
        assert mapped_regions() == before


def test_waiting_is_counted_and_leaves_the_core_free(several):
    several.barrier()
    waited, used = several.waited_seconds, time.process_time()
    began = time.monotonic()
    time.sleep(0.3 * (several.rank == 0))
    several.barrier()
    elapsed = time.monotonic() - began
    assert 0 < several.waited_seconds - waited <= elapsed - 0.3 * (several.rank == 0)
    assert time.process_time() - used < 0.15


def test_together_raises_the_lowest_failing_ranks_error(comm):
    with pytest.raises(InputError, match=f"rank {comm.size // 2} objects"), comm.together():
        if comm.rank >= comm.size // 2:
            raise InputError(f"rank {comm.rank} objects")
    with pytest.raises(MpitrainError, match="/no/such: No such file"), comm.together():
        if comm.rank == comm.size - 1:
            Path("/no/such").read_text()


def test_on_root_shares_the_result_or_the_error(comm):
    assert comm.on_root(lambda: ("ran on", comm.rank)) == ("ran on", 0)
    with pytest.raises(MpitrainError, match="/no/such"):
        comm.on_root(Path("/no/such").read_text)


def test_an_unexpected_failure_inside_a_collective_releases_the_others(several, monkeypatch):
    def no_memory(*_):
        raise MemoryError("none left")

    several.algorithm = "ring"
    if several.rank == 0:
        monkeypatch.setattr(several._group.transports.host, "empty", no_memory)
    with pytest.raises(CommError if several.rank else MemoryError, match="none left"):
        several.all_reduce(np.ones(100))


def test_a_job_ends_although_its_ranks_number_their_windows_differently(launch):
    script = """
from mpitrain.comm import world
comm = world()
pair = comm.split(0 if comm.rank < 2 else None)
first = comm.split(0)
if pair:
    pair.free()
second = comm.split(0)  # takes the pair's place in MPI's table, on two ranks only
print("ending")
"""
    assert launch.python(3, "-c", script, timeout=20).stdout.count("ending") == 3


def test_objects_are_combined_in_rank_order_gathered_and_scattered(each):
    each._group.piece_limit = 7
    assert each.all_reduce_object([each.rank], operator.add) == list(range(each.size))
    texts = each.gather_to_root("é" * each.rank)
    assert texts == (None if each.rank else ["é" * rank for rank in range(each.size)])
    assert each.scatter_from_root(texts) == "é" * each.rank
    with pytest.raises(CommError, match="scatter_from_root of"):
        each.scatter_from_root([None] * (each.size + 1))


def test_pretend_nodes_have_names_and_communicators_of_their_own(comm):
    pairs = on_pretend_nodes(comm, 2)
    assert pairs.hosts[comm.rank] == f"{comm.hosts[comm.rank]}/{comm.local_rank // 2}"
    assert (pairs.node_count, pairs.ranks_per_node) == (len(set(pairs.hosts)), min(comm.ranks_per_node, 2))
    neighbours = [rank for rank, host in enumerate(pairs.hosts) if host == pairs.hosts[comm.rank]]
    assert pairs.split_by_node().gather_objects(comm.rank) == neighbours


def test_a_background_thread_and_the_main_one_do_not_hold_each_other_up(comm, common_path):
    background = comm.for_background()
    path = common_path / "file"
    main_is_done = threading.Event()

    def save():
        background.on_root(lambda: main_is_done.wait(60) and path.touch(), bounded=True)
        with background.open_file(path) as file:
            file.write_all(np.array([comm.rank]), np.array([1]), np.array([comm.rank + 1], np.uint8))

    thread = threading.Thread(target=save)
    thread.start()
    for step in range(40):
        x = np.ones(50_000)
        comm.all_reduce(x)
        assert (x == comm.size).all()
        if step == 20:
            main_is_done.set()
    thread.join()
    assert path.read_bytes() == bytes(range(1, comm.size + 1))


def test_ranks_with_separate_shared_memory_folders_get_right_sums(comm, monkeypatch, tmp_path):
    before = mapped_regions()
    monkeypatch.setattr(mapping, "SHARED_FOLDER", str(tmp_path))
    apart = comm.split(0)
    assert not apart.shares_memory
    for group in (comm, apart):
        x = group.allocate(100_000, np.float32)
        x += comm.rank
        group.all_reduce(x)
        assert (x == sum(range(comm.size))).all()
    assert mapped_regions() == before
    assert not list(tmp_path.iterdir())
