"""What only a device back end asks of the trainer, simulated on the host: filler rows, replay and offload."""

import numpy as np
import pytest

import mpitrain
from mpitrain.decode.constraints import Constraints
from mpitrain.decode.defaults import ModelDefaults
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
    layout = {key: min(comm.size, 4) if value == "all" else value for key, value in layout.items()}
    run = tiny.train(comm, corpora, common_path / "replayed", family, layout, steps=6)
    np.testing.assert_allclose(tiny.curve(run), tiny.curve(expected), rtol=1e-9)
    assert all(comm.gather_objects(kernels.replays))


@pytest.mark.parametrize(
    ("family", "layout"), [("t5", {}), ("translator", {"pp": 2, "tp": 2}), ("gemma3", {"pp": 2}), ("gpt2", {"tp": 2})]
)
def test_replayed_decoding_gives_the_same_text(comm, solo, corpora, common_path, monkeypatch, family, layout):
    """Sequences end at different times, and with a penalty each draw depends on all before it."""
    corpora, kernels = comm.broadcast_object(corpora), ReplayingKernels()
    run = comm.on_root(lambda: tiny.train(solo, corpora, common_path, family, steps=10))
    lines = ["The dog.", "She sings a song.", "A"] * 4

    def texts(comm, **layout):
        model = mpitrain.load(run, comm=comm, precision="float64", **layout)
        if tiny.model_config(family).is_encoder_decoder:
            return model.translate(lines, beam=3, max_tokens=14), model.translate(lines, top_p=0.9, max_tokens=14)
        return model.generate(lines, temperature=1, max_tokens=12, stop="e", samples=2)

    rules = Constraints(repetition_penalty=1.3, no_repeat_ngram_size=2, min_new_tokens=2)
    monkeypatch.setattr("mpitrain.api.loading.model_defaults", lambda *_, **__: ModelDefaults(constraints=rules))
    expected = comm.on_root(lambda: texts(solo))
    monkeypatch.setattr("mpitrain.parallel.devices.host_kernels", lambda *_: kernels)
    assert texts(comm, **(layout if comm.size > 1 else {})) == expected
    assert all(comm.gather_objects(kernels.replays))
