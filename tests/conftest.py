"""The suite runs alone or as `mpiexec -n N python -m pytest`.

Under a launcher, tests that take `comm` run on all ranks together, tests that take `launch` are skipped
(launchers do not nest), and the others are dealt out among the ranks.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.launch import SHARED_DATA, Launcher

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
LAUNCHED = any(int(os.environ.get(name, 1)) > 1 for name in SIZES)


def world():
    from mpitrain.comm import world

    return world(timeout=280)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "comm" in item.fixturenames:
            item.add_marker("ranks")
        elif LAUNCHED and "launch" in item.fixturenames:
            item.add_marker(pytest.mark.skip(reason="starts its own ranks; run it without mpiexec"))
    yield
    if LAUNCHED:
        together = [item for item in items if item.get_closest_marker("ranks")]
        apart = [item for item in items if not item.get_closest_marker("ranks")]
        items[:] = together + apart[world().rank :: world().size]


def pytest_runtest_logreport(report):
    if LAUNCHED and report.failed and "ranks" in report.keywords:  # the others would wait for this rank
        print(f"\n{report.nodeid} failed on rank {world().rank}\n{report.longreprtext}", file=sys.__stderr__)
        sys.__stderr__.flush()
        os._exit(1)


def pytest_terminal_summary(terminalreporter):
    """A run without the peers passes, and must not be taken for one that has checked the maths against them."""
    skipped = [report for report in terminalreporter.stats.get("skipped", []) if "oracle:" in str(report.longrepr)]
    if skipped:
        terminalreporter.section(f"{len(skipped)} ORACLE TEST(S) SKIPPED", red=True, bold=True)
        for report in skipped:
            terminalreporter.line(f"{report.nodeid}: {report.longrepr[2].partition('oracle:')[2].strip()}")


@pytest.fixture(scope="session")
def comm():
    """All launched ranks."""
    return world()


@pytest.fixture(scope="session")
def _alone():
    return world().split(world().rank)


@pytest.fixture(scope="session", autouse=LAUNCHED)
def solo(_alone):
    """A communicator of this rank alone. Splitting is collective, so launched ranks do it first of all."""
    return _alone


@pytest.fixture
def common_path(comm):
    """A temporary folder that is the same on every rank. Across nodes, TMPDIR must be shared."""
    path = Path(comm.broadcast_object(tempfile.mkdtemp() if comm.rank == 0 else None))
    yield path
    comm.barrier()
    if comm.rank == 0:
        shutil.rmtree(path)


@pytest.fixture
def narrow_arrays(monkeypatch):
    """On a CPU, bfloat16 then runs the reference, whose arrays have 16 bits as a GPU's do."""
    from tests.kernels.narrow import narrow_kernels

    monkeypatch.setattr("mpitrain.parallel.devices.host_kernels", narrow_kernels)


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
