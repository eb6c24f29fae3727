"""The examples of the communicator and of storage give one process's results on any ranks."""

import re
import runpy

import numpy as np
import pytest

from mpitrain import storage
from mpitrain.comm import mpi
from tests.launch import ROOT


def example(name):
    return runpy.run_path(ROOT / f"examples/{name}.py")


def names_after_running(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        exec(code, names)
    return names


def test_pytorch_data_parallel(comm, solo):
    pytest.importorskip("torch", reason="oracle: needs PyTorch")
    names = example("pytorch_data_parallel")
    if names["BATCH"] % comm.size:
        pytest.skip("the ranks must divide the batch")
    losses = names["train"](comm, 5)
    assert losses == pytest.approx(names["train"](solo, 5), rel=1e-5)
    assert losses[4] < losses[0]


def test_the_heat_simulation(comm, common_path, tmp_path):
    simulate = example("heat_simulation")["simulate"]
    simulate(mpi.COMM_WORLD, common_path / "heat.h5")
    simulate(mpi.COMM_SELF, tmp_path / "heat.h5")
    with storage.open(common_path / "heat.h5") as together, storage.open(tmp_path / "heat.h5") as alone:
        assert together.digest() == alone.digest()
        assert (np.diff(together.read("temperature").sum(axis=(1, 2))) > 0).all()


def test_the_communicators_page(comm):
    names = names_after_running("communicator.md")
    assert (names["gradient"] == (comm.size - 1) / 2).all()
    assert (names["incoming"] == (comm.rank - 1) % comm.size).all()
    assert names["total"] == len(range(comm.rank % 2, comm.size, 2))


def test_storages_page(comm, common_path, monkeypatch):
    monkeypatch.chdir(common_path)
    names = names_after_running("storage.md")
    assert (names["last"] == comm.size - 1).all() and names["units"] == "m"


def test_the_plugins_page(comm, common_path):
    names_after_running("testing.md")["test_every_rank_sees_the_sum"](comm, common_path)
