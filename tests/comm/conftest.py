import pytest

from tests.comm.nodes import dealt_round_nodes, on_pretend_nodes


@pytest.fixture(scope="session")
def _topologies(comm):
    return {"": comm.split(0), "pairs": on_pretend_nodes(comm, 2), "two nodes in turn": dealt_round_nodes(comm, 2)}


@pytest.fixture(params=["auto", "mpi", "ring", "halving", "shared", "auto on pairs", "shared on two nodes in turn"])
def each(request, comm, _topologies):
    """A communicator for every algorithm; on pretend nodes, `shared` has both its levels."""
    algorithm, _, topology = request.param.partition(" on ")
    if comm.size == 1 and request.param != "auto":
        pytest.skip("one rank uses no algorithm")
    chosen = _topologies[topology]
    chosen.algorithm, limit = algorithm, chosen._group.piece_limit
    yield chosen
    chosen._group.piece_limit = limit


@pytest.fixture
def fresh(comm):
    """A communicator that the test may ruin."""
    made = comm.split(0)
    yield made
    made.free()


@pytest.fixture
def several(comm, fresh):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    return fresh
