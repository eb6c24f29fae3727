"""The suite runs alone or as `mpiexec -n N python -m pytest`.

Under a launcher, every rank runs every test, but for those that take `launch`: launchers do not nest.
The fixtures `comm` and `common_path` come from the plugin that users have too.
"""

import os
import sys

import pytest
from hypothesis import settings

from mpitrain.comm import launcher
from tests.kernels import emulator
from tests.launch import SHARED_DATA, Launcher

pytest_plugins = ["mpitrain.testing"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

LAUNCHED = launcher.launch().size > 1


def world():
    from mpitrain.comm import world

    return world(timeout=280)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "comm" in item.fixturenames:
            item.add_marker("ranks")
        elif LAUNCHED and "launch" in item.fixturenames:
            item.add_marker(pytest.mark.skip(reason="starts its own ranks; run it without mpiexec"))


def pytest_collection_finish(session):
    """Any test may import CuPy, which then keeps the runtime that it has found."""
    wants_real_card = any(item.get_closest_marker("gpu") for item in session.items)
    if emulator.can_emulate() and not wants_real_card and "cupy" not in sys.modules:
        emulator.redirected()


def pytest_terminal_summary(terminalreporter):
    """A run without the peers passes, and must not be taken for one that has checked the maths against them."""
    skipped = [report for report in terminalreporter.stats.get("skipped", []) if "oracle:" in str(report.longrepr)]
    if skipped:
        terminalreporter.section(f"{len(skipped)} ORACLE TEST(S) SKIPPED", red=True, bold=True)
        for report in skipped:
            terminalreporter.line(f"{report.nodeid}: {report.longrepr[2].partition('oracle:')[2].strip()}")


@pytest.fixture(scope="session")
def _alone():
    return world().split(world().rank)


@pytest.fixture(scope="session", autouse=LAUNCHED)
def solo(_alone):
    """A communicator of this rank alone. Splitting is collective, so launched ranks do it first of all."""
    return _alone


@pytest.fixture
def narrow_arrays(monkeypatch):
    """On a CPU, bfloat16 then runs the reference, whose arrays have 16 bits as a GPU's do."""
    from tests.kernels.narrow import narrow_kernels

    monkeypatch.setattr("mpitrain.parallel.devices.host_kernels", narrow_kernels)


@pytest.fixture
def card(monkeypatch):
    """An emulated GPU, which `device="cuda"` finds, under the real CuPy. Its kernels are checked by other tests."""
    card = emulator.emulated_card()
    for name, value in {"present": True, "bus_id": card.bus_id, "fault": 0, "selected": set()}.items():
        monkeypatch.setattr(card, name, value)
    monkeypatch.setattr("mpitrain.kernels.cuda.kernels.DeviceKernels.self_check", lambda self: None)
    import cupy

    stream = cupy.cuda.get_current_stream()
    with cupy.cuda.Device(0):
        yield card
    stream.use()


@pytest.fixture
def cupy(comm, card, monkeypatch):
    """CuPy, where each rank has a card of its own and NCCL's stand-in joins them."""
    import cupy

    from tests.kernels.emulator.nccl import Nccl

    monkeypatch.setattr(cupy.cuda, "nccl", Nccl(card))
    monkeypatch.setattr(comm._group.transports, "devices", {})
    monkeypatch.setattr(comm._group.transports, "nccl_ranks", ())
    monkeypatch.setattr(comm._group.engine, "select_gpu", lambda: None)
    yield cupy
    comm.barrier()  # The stand-in's sends move only while MPI is called.


@pytest.fixture(scope="session")
def launch():
    return Launcher()


@pytest.fixture(scope="session")
def real_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("set MPITRAIN_DATA to a folder of real corpora")
    return SHARED_DATA


@pytest.fixture(scope="session")
def corpora(solo, tmp_path_factory):
    """A tiny corpus of pairs and one of text. Every rank makes its own, with the same content."""
    from tests.tiny import Corpora

    return Corpora(solo, tmp_path_factory.mktemp("corpora"))
