"""What only a device back end asks of the trainer, simulated on the host: filler rows, replay and offload."""

import numpy as np
import pytest

from mpitrain.kernels import Kernels
from mpitrain.kernels.reference import ReferenceKernels
from tests import tiny


class Replaying(ReferenceKernels):
    """Like a CUDA graph, a replay repeats the recorded calls on the recorded buffers and runs no other Python."""

    on_device = True
    memory_bytes = 1 << 34

    def __init__(self):
        super().__init__()
        self.graphs, self.results, self.recording, self.replays = {}, {}, None, 0
        for name in (*Kernels.__abstractmethods__, "copy", "add", "scale"):
            setattr(self, name, self.recorded(getattr(self, name)))

    def recorded(self, kernel):
        def call(*arguments, **options):
            recording, self.recording = self.recording, None
            if recording is not None:
                recording.append(lambda: kernel(*arguments, **options))
            kernel(*arguments, **options)
            self.recording = recording

        return call

    def empty(self, count, dtype):
        assert self.recording is None, "a recording cannot allocate"
        return np.full(count * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype)  # NaN, until it is written

    def capacity(self, rows):
        return rows + -rows % 128

    def replay(self, key, work):
        if self.graphs.get(key):
            self.replays += isinstance(key[0], tuple)  # a unit's pass
            for call in self.graphs[key]:
                call()
        else:
            self.recording = self.graphs[key] = [] if key in self.graphs else None
            self.results[key] = work()
            self.recording = None
        return self.results[key]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("translator", {"micro_batches": 2, "offload": "host"}),
        ("marian", {"recompute": True}),
        ("llama", {"zero": 1}),
        ("translator", {"pp": "all", "micro_batches": 2}),
        ("t5", {"cp": "all"}),
    ],
)
def test_a_replaying_back_end_gives_the_same_numbers(comm, solo, corpora, common_path, monkeypatch, family, layout):
    corpora, kernels = comm.broadcast_object(corpora), Replaying()
    expected = comm.on_root(lambda: tiny.train(solo, corpora, common_path / "plain", family, steps=10))
    monkeypatch.setattr("mpitrain.parallel.devices.host_kernels", lambda *_: kernels)
    layout = {key: comm.size if value == "all" else value for key, value in layout.items()}
    run = tiny.train(comm, corpora, common_path / "replayed", family, layout, steps=10)
    np.testing.assert_allclose(tiny.curve(run), tiny.curve(expected), rtol=1e-9)
    assert any(comm.gather_objects(kernels.replays)) == (layout.get("cp", 1) == 1)
