import sys

import pytest

from tests.comm import fake_cupy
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


@pytest.fixture
def cupy(request, comm, monkeypatch):
    """Each rank has a card of its own: under `cardless` with the real CuPy, and otherwise with the stand-in."""
    if request.config.pluginmanager.has_plugin("cardless"):
        module = request.getfixturevalue("real_cupy")
    else:
        module = fake_cupy.FakeCupy(card=f"card {comm.rank}")
        monkeypatch.setitem(sys.modules, "cupy", module)
        monkeypatch.setitem(sys.modules, "cupy.cuda", module.cuda)
    monkeypatch.setattr(comm._group.transports, "devices", {})
    monkeypatch.setattr(comm._group.transports, "nccl_ranks", ())
    monkeypatch.setattr(comm._group.engine, "select_gpu", lambda: None)
    yield module
    comm.barrier()  # The stand-in's sends move only while MPI is called.
