"""What a rank's work is in a large job: counted on the launched ranks, and by arithmetic on 4,096."""

import math
from collections import Counter

import numpy as np
import pytest

from mpitrain.comm import runtime
from mpitrain.comm.algorithms.portions import deal
from mpitrain.comm.buffers import edges_from, even_edges
from mpitrain.comm.supervision.limits import TURN_SECONDS, turn_to_speak
from mpitrain.comm.topology import NodeMap, relays
from mpitrain.cost import collectives
from tests.comm.nodes import on_pretend_nodes

COLLECTIVES = ["all_reduce", "reduce_scatter", "all_gather"]


def topology_of(nodes):
    return NodeMap(np.arange(len(nodes)), np.array(nodes), np.array(nodes, object))


def counted(call):
    before = runtime.traffic()
    call()
    return runtime.traffic() - before


@pytest.mark.parametrize("per_node", [1, 2, 4])
@pytest.mark.parametrize("wait", [False, True])
def test_the_planners_counts_are_what_runs(comm, per_node, wait):
    nodes = on_pretend_nodes(comm, per_node)
    if nodes.size != nodes.node_count * nodes.ranks_per_node:
        pytest.skip("the planner takes nodes to be equal")
    shape = {"nodes": nodes.node_count, "ranks_per_node": nodes.ranks_per_node}
    blocking = comm.all_reduce_object(wait and not comm._group.engine.crowded, min)
    for share in (8, 100_000, 300_000):
        x = np.zeros(share * nodes.size, np.float32)
        own = x[:share].copy()
        calls = {"all_reduce": [x], "reduce_scatter": [own, x], "all_gather": [x, own], "broadcast": [x], "barrier": []}
        calls["all_to_all"] = [x.copy(), x]
        for name, arrays in calls.items():
            before = runtime.traffic()
            getattr(nodes, name)(*arrays, wait=wait).wait()
            planned = collectives.traffic_of(collectives.phases(name, x.nbytes, blocking=blocking, **shape))
            assert comm.broadcast_object(runtime.traffic() - before) == planned, (name, share)


def test_a_transfers_count(comm):
    x = np.zeros(700_000, np.float32)

    def pass_on():
        posted = comm.post("x", x, to=(comm.rank + 1) % comm.size)
        comm.fetch("x", x.copy(), source=(comm.rank - 1) % comm.size).wait()
        posted.wait()

    found = counted(pass_on)
    assert found.messages == collectives.transfer(x.nbytes).messages
    assert found.bytes == pytest.approx(collectives.transfer(x.nbytes).bytes, abs=100)


def test_only_the_root_hears_from_every_rank(comm):
    def fail_together():
        with pytest.raises(Exception, match="No such file"), comm.together():
            open("/no/such").close()

    calls = [fail_together, lambda: comm.all_reduce_object(1, max), lambda: comm.gather_to_root(bytes(50_000))]
    for call in calls:
        found = counted(call)
        assert found.messages <= 4 + 2 * math.ceil(math.log2(comm.node_count))
        assert found.bytes < 60_000


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_on_4096_ranks_hops_are_logarithmic_and_a_byte_leaves_a_node_once(collective):
    nbytes = 4 << 20
    passes = 2 if collective == "all_reduce" else 1
    stages = collectives.phases(collective, nbytes, nodes=128, ranks_per_node=32)
    _, between = (stage for stage in stages if stage.between_nodes)
    assert between.hops == 7 * passes
    assert between.bytes * 32 == passes * nbytes * 127 // 128
    assert collectives.traffic_of(stages).messages <= 7 + 8 * passes


@pytest.mark.parametrize("path", ["host", "nccl"])
def test_an_all_to_all_sends_all_that_is_for_other_nodes_in_a_message_for_each(path):
    *_, between = collectives.phases("all_to_all", 8 << 20, nodes=8, ranks_per_node=8, path=path)
    assert (between.between_nodes, between.bytes, between.messages) == (True, 7 << 20, 7 if path == "host" else 1)


def test_an_uneven_all_to_all_sends_no_message_inside_a_node(comm):
    pairs = on_pretend_nodes(comm, 2)
    sent, expected = np.arange(pairs.size) + 1, np.full(pairs.size, pairs.rank + 1)
    found = counted(lambda: pairs.all_to_all(np.empty(expected.sum()), np.ones(sent.sum()), sent, expected))
    assert found.messages <= pairs.node_count - 1 + math.ceil(math.log2(pairs.node_count))


def test_the_algorithm_between_nodes_follows_the_size_of_a_share():
    def between(nbytes, blocking=False):
        return collectives.phases("reduce_scatter", nbytes, nodes=8, ranks_per_node=4, blocking=blocking)[-1].algorithm

    assert [between(4 << 20), between(64 << 20), between(4 << 20, blocking=True)] == ["halving", "ring", "mpi"]


def test_even_shares_of_4096_ranks_are_copied_in_a_few_strides():
    portions = deal(topology_of(np.arange(4096) // 32), 100, even_edges(1_000_003, 4096))
    assert max(map(len, portions.rows)) <= 2


@pytest.mark.parametrize("seed", range(20))
def test_portions_hold_every_share_once_on_any_nodes(seed):
    random = np.random.default_rng(seed)
    topology = topology_of(random.integers(4, size=14))
    counts = random.choice([0, 3, 3, 4], 14)
    owners = np.repeat(np.arange(14), counts)
    portions = deal(topology, 0, edges_from(counts.tolist()))
    found = [rows.of(owners).reshape(-1) for portion in portions.rows for rows in portion]
    assert Counter(np.concatenate(found).tolist()) == Counter(owners.tolist())
    own = np.concatenate(found)[: portions.edges[1]]
    assert topology.nodes[own].tolist() == np.repeat(range(topology.node_count), np.diff(portions.node_edges)).tolist()


def test_news_reaches_4096_ranks_with_12_messages_from_each():
    heard = {1234}
    for _ in range(12):
        heard |= {relay for rank in heard for relay in relays(rank, 4096)}
    assert len(heard) == 4096
    assert len(relays(0, 4096)) == 12


@pytest.mark.parametrize("troubled", [range(4096), range(2048, 4096), range(1, 4096, 8), range(4000, 4096)])
def test_few_of_the_ranks_that_wait_or_fail_address_all_the_others(troubled):
    turns = sorted(turn_to_speak(rank, 4096) for rank in troubled)
    assert sum(turn < turns[0] + 2 * TURN_SECONDS for turn in turns) <= 12
    assert turns[-1] < 3
