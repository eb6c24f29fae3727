"""What only a device back end asks of the trainer, simulated on the host: filler rows, replay and offload."""

import numpy as np
import pytest

from tests import tiny
from tests.kernels.emulator.replaying import ReplayingKernels

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("translator", {"micro_batches": 2, "offload": "host"}),
        ("marian", {"recompute": True}),
        ("llama", {"zero": 1}),
        ("translator", {"pp": "all", "micro_batches": 2}),
        ("t5", {"cp": "all"}),
        ("translator", {"tp": "all", "sequence_parallel": True}),
        ("gpt2", {"tp": "all", "recompute": True}),
        ("translator", {"zero": 3, "micro_batches": 2}),
        ("llama", {"zero": 2}),
        ("translator", {"pp": "all", "schedule": "zero-bubble", "micro_batches": 4}),
    ],
)
def test_a_replaying_back_end_gives_the_same_numbers(comm, solo, corpora, common_path, monkeypatch, family, layout):
    corpora, kernels = comm.broadcast_object(corpora), ReplayingKernels()
    expected = comm.on_root(lambda: tiny.train(solo, corpora, common_path / "plain", family, steps=6))
    monkeypatch.setattr("mpitrain.parallel.devices.host_kernels", lambda *_: kernels)
    layout = {key: comm.size if value == "all" else value for key, value in layout.items()}
    run = tiny.train(comm, corpora, common_path / "replayed", family, layout, steps=6)
    np.testing.assert_allclose(tiny.curve(run), tiny.curve(expected), rtol=1e-9)
    assert all(comm.gather_objects(kernels.replays))
