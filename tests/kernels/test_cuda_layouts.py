"""Emulated GPUs equal one process: each optimizer, each schedule and each transport, with tp and ZeRO."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

from mpitrain.comm import device_path
from tests import tiny
from tests.comm.test_device import LOGGED
from tests.kernels.emulator import emulated_card

pytestmark = pytest.mark.slow

RANKS = 8
TRAINING = {"adamw": {}, "muon": {"optimizer": "muon"}, "lora": {"lora_rank": 2, "lora_dropout": 0.1}}
TRAINING["delta"] = {"model.delta_layers": [0]}
TRAINING["experts"] = {"family": "switch"}
SMALLEST = {"model.encoder_layers": 1, "model.decoder_layers": 1, "model.heads": 2, "batch_tokens": 50, "steps": 2}
TP = {"tp": 2}
SP = {"tp": 2, "sequence_parallel": True}
ROWS = [
    ("nccl", "muon", TP | {"pp": 2, "schedule": "1f1b", "zero": 1}),
    ("nccl", "lora", SP | {"pp": 2, "schedule": "gpipe", "zero": 3}),
    ("nccl", "adamw", TP | {"pp": 2, "schedule": "interleaved", "zero": 2}),
    ("nccl", "adamw", SP | {"pp": 2, "schedule": "zero-bubble", "zero": 3}),
    ("nccl", "lora", {"pp": 4, "schedule": "1f1b", "zero": 2}),
    ("nccl", "adamw", {"pp": 4, "schedule": "gpipe", "zero": 1, "cp": 2}),
    ("nccl", "muon", {"pp": 4, "schedule": "interleaved", "zero": 3}),
    ("nccl", "adamw", TP | {"pp": 4, "schedule": "zero-bubble"}),
    ("nccl", "delta", {"pp": 2, "cp": 2, "zero": 2}),
    ("nccl", "experts", {"pp": 2, "ep": 2, "zero": 3}),
    ("staged", "adamw", SP | {"pp": 2, "zero": 3}),
    ("direct", "muon", {"pp": 2, "cp": 2, "zero": 1, "offload": "host"}),
]


@pytest.fixture(scope="module")
def one_process(comm, solo, corpora, tmp_path_factory):
    """A run's settings, and that run in float64."""
    folder, corpora = tmp_path_factory.mktemp("one"), comm.broadcast_object(corpora)

    @functools.cache
    def run(training):
        changes = SMALLEST | TRAINING[training] | {"data": corpora.pairs}
        if training == "lora":
            changes["init"] = run("adamw")[1]
        return changes, comm.on_root(lambda: tiny.train(solo, corpora, folder / training, **changes))

    return run


@pytest.mark.parametrize("transport, training, layout", ROWS, ids=lambda value: str(value).replace("'", ""))
def test_a_layout(comm, card, cupy, one_process, common_path, monkeypatch, capfd, transport, training, layout):
    if comm.size < RANKS:
        pytest.skip(f"needs {RANKS} ranks")
    changes, expected = one_process(training)
    monkeypatch.setattr(device_path, "mpi_is_cuda_aware", lambda: True)
    monkeypatch.setenv("MPITRAIN_DEVICE_PATH", transport)
    synchronizations = []
    watch = SimpleNamespace(on_step=lambda run, metrics: synchronizations.append(card.device_synchronizations))
    layout = layout | {"device": "cuda", "precision": "float32", "micro_batches": layout["pp"] + 1}
    run = tiny.train(comm, None, common_path, layout=layout, callbacks=[watch], **changes)
    np.testing.assert_allclose(tiny.curve(run), tiny.curve(expected), rtol=1e-4)
    assert comm.rank > 0 or LOGGED[transport] in capfd.readouterr().err
    assert (cupy.cuda.nccl.launched > 0) == (transport == "nccl")
    assert len(set(synchronizations)) == 1, "a step waited for the whole device"


def test_all_layouts(launch):
    emulated_card()
    done = launch.python(RANKS, "-m", "pytest", "-m", "slow", f"{__file__}::test_a_layout", timeout=280)
    assert f"{len(ROWS)} passed" in done.stdout
