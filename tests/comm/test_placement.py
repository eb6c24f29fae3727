"""Threads and GPUs for each rank."""

import os
from fractions import Fraction

import pytest

from mpitrain import placement
from mpitrain.errors import InputError
from mpitrain.system import cgroups, topology

EIGHT = set(range(8))


@pytest.mark.parametrize(
    ("ranks", "threads"),
    [
        ([("a", EIGHT, {})], 8),
        ([("a", EIGHT, {})] * 3, 2),
        ([("a", EIGHT, {})] * 20, 1),
        ([("a", EIGHT, {}), ("b", EIGHT, {})], 8),
        ([("a", {0, 1, 2}, {}), ("a", {3, 4, 5}, {})], 3),
        ([("a", EIGHT, {"job": Fraction(9, 2)})] * 2, 2),
        ([("a", EIGHT, {"task 0": Fraction(3)}), ("a", EIGHT, {"task 1": Fraction(3)})], 3),
    ],
)
def test_ranks_times_threads_stays_within_the_cores(ranks, threads):
    assert placement.fair_threads(ranks) == threads


def test_quotas_of_both_cgroup_versions(tmp_path):
    files = {
        "proc/self/cgroup": "3:memory:/old\n2:cpu,cpuacct:/old\n0::/job/step\n",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
        "sys/fs/cgroup/job/cpu.max": "250000 100000\n",
        "sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_quota_us": "400000\n",
        "sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cgroups.cpu_quotas(tmp_path).values()) == [2.5, 4]


def test_the_users_thread_count_wins(comm, monkeypatch):
    monkeypatch.setattr(placement, "allowed_cores", lambda: {0})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert placement.default_threads(comm) == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "5,2")
    assert placement.default_threads(comm) == 5
    monkeypatch.setenv("OMP_NUM_THREADS", "1" if comm.rank else "many")
    with pytest.raises(InputError, match=r"OMP_NUM_THREADS .* 'many'"):
        placement.default_threads(comm)


@pytest.mark.parametrize(
    ("ranks", "dealt"),
    [
        ([("a", ["x", "y"]), ("b", ["x", "y"])] * 2, [(0, 1), (0, 1), (1, 1), (1, 1)]),
        ([("a", ["x"]), ("a", ["y"])], [(0, 1), (0, 1)]),
        ([("a", ["x", "y"])] * 3, [(0, 2), (1, 1), (0, 2)]),
        ([("a", ["x", "y"]), ("a", ["x"])], [(1, 1), (0, 1)]),
    ],
    ids=["sees all", "sees one", "too few", "sees different ones"],
)
def test_each_rank_gets_the_right_card(ranks, dealt):
    assert placement.deal_cards(ranks) == dealt


def test_cards_are_told_apart_although_all_have_index_0(comm, card):
    assert placement.choose_gpu(comm, 1) == (0, 1)
    card.bus_id = "the only card"
    assert placement.choose_gpu(comm, 1) == (0, comm.local_size)
    with pytest.raises(InputError, match=r"rank 0 on \S+ sees no GPU"):
        placement.choose_gpu(comm, min(comm.rank, 1))


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Linux's account of 2 sockets with 2 caches of 2 cores, whose second hardware threads are numbered last.

    Returns what the rank is bound to.
    """
    for cpu in range(16):
        core = cpu % 8
        lists = {
            "cache/index0/shared_cpu_list": f"{core},{core + 8}",
            "cache/index3/shared_cpu_list": f"{core & 6}-{core | 1},{(core & 6) + 8}-{(core | 1) + 8}",
            "topology/thread_siblings_list": f"{core},{core + 8}",
            f"node{core // 4}/cpulist": "",
        }
        for name, text in lists.items():
            path = tmp_path / f"cpu{cpu}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
    bound = set(range(16))
    monkeypatch.setattr(topology, "CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(bound))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: bound.intersection_update(cores))
    return bound


def test_unbound_ranks_divide_a_node_along_its_sockets_and_caches(comm, two_sockets):
    expected = {
        1: [set(range(16))],
        2: [{0, 1, 2, 3, 8, 9, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}],
        3: [{0, 8, 1, 9, 2}, {10, 3, 11, 4, 12}, {5, 13, 6, 14, 7, 15}],
        4: [{0, 1, 8, 9}, {2, 3, 10, 11}, {4, 5, 12, 13}, {6, 7, 14, 15}],
    }
    if comm.size not in expected:
        pytest.skip("needs at most 4 ranks")
    here = comm.hosts.count(comm.hosts[comm.rank])
    most_sockets = max(1 + comm.hosts.count(host) % 2 for host in comm.hosts)
    for _ in range(2):  # A second model in the same job changes nothing.
        assert placement.bind_to_near_cores(comm, 16 // here) == most_sockets
        assert two_sockets == expected[here][comm.local_rank]


def test_a_rank_is_not_bound_to_fewer_cores_than_it_has_threads(comm, two_sockets):
    assert placement.bind_to_near_cores(comm, 9) == 2 and len(two_sockets) == 16
